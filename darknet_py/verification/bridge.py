"""Runs a Darknet library on one picture. It is a script for a process of its own, since C may exit or crash.

It reads request.json, model.cfg, model.weights, picture.npy and ours.npy (the picture as we resize it) from the working
directory. There it writes layer<index>.npy, where the input is layer -1, found.npy and, last of all, fork.txt.
"""

import ctypes
import json
import sys
from contextlib import suppress
from ctypes import POINTER, c_float, c_int, c_void_p
from pathlib import Path
from typing import Any

import numpy as np

NOT_DARKNET = 77  # the exit status for a library that does not load, or is not Darknet

# hank-ai's fork is C++, so these have mangled names there.
_MANGLED = {
    "get_network_image_layer": "_Z23get_network_image_layerRN7Darknet7NetworkEi",
    "resize_image": "_ZN7Darknet12resize_imageERK12DarknetImageii",
    "letterbox_image": "_ZN7Darknet15letterbox_imageERK12DarknetImageii",
}
_NMS_KINDS = {"default": 0, "greedynms": 1, "diounms": 2, "cornersnms": 3}


class Image(ctypes.Structure):
    """C's `image`: floats as (C, H, W)."""

    _fields_ = [("w", c_int), ("h", c_int), ("c", c_int), ("data", POINTER(c_float))]

    def array(self) -> Any:
        return np.ctypeslib.as_array(self.data, (self.c, self.h, self.w))


class NetworkByValue(ctypes.Structure):
    """Stands for C's `network` where a function takes it by value.

    It is larger than the real structure. A function ignores the surplus, so the layout need not be known.
    """

    _fields_ = [("bytes", ctypes.c_uint64 * 256)]


class Darknet:
    """A loaded library with model.cfg and model.weights open in it, behind one interface for the three forks."""

    def __init__(self, library: ctypes.CDLL) -> None:
        self.library = library
        if self.has("darknet_version_string"):
            self.fork = "hank-ai"
        elif self.has("load_network_custom"):
            self.fork = "AlexeyAB"
        else:
            self.fork = "pjreddie"
        is_alexeyabs = self.fork == "AlexeyAB"
        if is_alexeyabs and not self.has("network_predict_gpu"):
            # C's main() sets this too. At 0, a build without CUDA packs xnor weights for a GPU (binary_align_weights).
            with suppress(ValueError):
                c_int.in_dll(library, "gpu_index").value = -1
        files = b"model.cfg", b"model.weights"
        if self.fork == "pjreddie":
            self.net = c_void_p(self.call("load_network", c_void_p, *files, 0))
        else:
            self.net = c_void_p(self.call("load_network_custom", c_void_p, *files, 0, 1))  # it fuses batch norm
        # For the functions that take the network by value in AlexeyAB's fork, and by address in the others.
        self.network_argument = NetworkByValue.from_address(self.net.value or 0) if is_alexeyabs else self.net
        if self.has("calculate_binary_weights"):
            self.call("calculate_binary_weights", None, self.network_argument)

    def has(self, name: str) -> bool:
        return hasattr(self.library, name) or hasattr(self.library, _MANGLED.get(name, name))

    def call(self, name: str, result: Any, *arguments: Any) -> Any:
        """Call a C function whose return type is `result`. Under a mangled name it takes images by reference."""
        if not hasattr(self.library, name):
            name = _MANGLED[name]
            arguments = tuple(ctypes.byref(each) if isinstance(each, Image) else each for each in arguments)
        function = getattr(self.library, name)
        function.restype = result
        return function(*arguments)

    def fitted(self, picture: Any, fit: str, width: int, height: int) -> Any:
        """Resize a (C, H, W) picture with C's own functions. Give None if this build does not export them."""
        image = Image(*picture.shape[::-1], picture.ctypes.data_as(POINTER(c_float)))
        name = {"stretch": "resize_image", "letterbox": "letterbox_image", "crop": "resize_min"}[fit]
        if not self.has(name):
            return None
        image = self.call(name, Image, image, width, height)
        if fit == "crop":
            corner = int((image.w - width) / 2), int((image.h - height) / 2)
            image = self.call("crop_image", Image, image, *corner, width, height)
        if (image.c, image.h, image.w) != (len(picture), height, width):
            sys.exit("its image structure is not laid out as expected")
        return image.array()

    def predict(self, x: Any) -> Any:
        """Run the network on (C, H, W) floats, and give a pointer to its last output."""
        name = "network_predict" if self.fork == "pjreddie" else "network_predict_ptr"
        return self.call(name, POINTER(c_float), self.net, x.ctypes.data_as(c_void_p))

    def layer(self, index: int) -> Any:
        """A layer's flat output from the last prediction, or None if C does not show it."""
        if not self.has("get_network_image_layer"):
            return None
        image = self.call("get_network_image_layer", Image, self.network_argument, index)
        return image.array().ravel() if image.data else None

    def detections(self, request: dict[str, Any], width: int, height: int, is_letterboxed: bool) -> Any:
        """C's detections after NMS, as (n, 6): class, score, and relative centre x, centre y, width and height."""
        count = c_int()
        classes = request["classes"]
        nms = c_float(request["nms"])
        if request["has_pixel_boxes"]:  # [detection] ignores `relative` (get_detection_detections)
            width = height = 1
        where = width, height, c_float(request["thresh"]), c_float(0.5), None, 1
        start = self.call("get_network_boxes", c_void_p, self.net, *where, ctypes.byref(count), int(is_letterboxed))
        if not count.value:
            return np.empty((0, 6))
        if request["nms_kind"] == "default" or not self.has("diounms_sort"):
            self.call("do_nms_sort", None, c_void_p(start), count, classes, nms)
        else:
            kind = _NMS_KINDS[request["nms_kind"]], c_float(request["beta_nms"])
            self.call("diounms_sort", None, c_void_p(start), count, classes, nms, *kind)
        rows: list[list[Any]] = []
        for found in _detection_records(start, count.value, classes):
            scores = np.ctypeslib.as_array(ctypes.cast(int(found["scores"]), POINTER(c_float)), (classes,))
            rows += ([label, scores[label], *found["box"]] for label in np.flatnonzero(scores > request["thresh"]))
        return np.array(rows).reshape(-1, 6)


def _detection_records(start: int, count: int, classes: int) -> Any:
    """Read C's array of `detection` structures at the address `start`.

    The structure begins alike in every fork but its length varies, so lengths are tried until all records make sense.
    """
    for length in range(48, 160, 8):
        layout = {
            "names": ["box", "classes", "scores"],
            "formats": ["4f4", "i4", "u8"],
            "offsets": [0, 16, 24],
            "itemsize": length,
        }
        records: Any = np.frombuffer(ctypes.string_at(start, count * length), np.dtype(layout))  # type: ignore[call-overload]
        pointers = records["scores"]
        are_pointers = (pointers > 1 << 16).all() and (pointers % 8 == 0).all() and len(set(pointers)) == count
        if are_pointers and np.isin(records["classes"], (0, classes)).all():
            return records
    sys.exit("its detection structure is not laid out as expected")


def main() -> None:
    request = json.loads(Path("request.json").read_text())
    try:
        library = ctypes.CDLL(request["library"])
        library["get_network_boxes"]  # which every fork has
    except (OSError, AttributeError) as error:
        print(error)
        sys.exit(NOT_DARKNET)
    darknet = Darknet(library)
    picture = np.load("picture.npy")
    x = np.load("ours.npy")
    fit = "letterbox" if darknet.fork == "pjreddie" else request["fit"]
    theirs = darknet.fitted(picture, fit, x.shape[2], x.shape[1])
    if theirs is None:
        fit = request["fit"]
    else:
        x = theirs
        np.save("layer-1.npy", x)
    last = darknet.predict(x)
    for index in range(request["layers"]):
        if (output := darknet.layer(index)) is not None:
            np.save(f"layer{index}.npy", output)
    last_file = Path(f"layer{request['last_layer']}.npy")
    if request["detects"]:
        np.save("found.npy", darknet.detections(request, picture.shape[2], picture.shape[1], fit == "letterbox"))
    elif not last_file.exists():
        np.save(last_file, np.ctypeslib.as_array(last, (request["last_size"],)))
    Path("fork.txt").write_text(darknet.fork)


if __name__ == "__main__":
    main()
