"""A stand-in for AlexeyAB's darknet.py, with its names, arguments and quirks: `from darknet_py import darknet`.

It has today's API, around `load_network`, and the legacy API from before mid-2020, around `performDetect`.

A box is its centre x, centre y, width and height. An IMAGE holds RGB floats in [0, 1], as (C, H, W). Some arguments,
such as `batch_size` when loading, `clear`, `hier` and `map`, are taken only so that old scripts run.
"""

import os
import random
from collections.abc import Mapping, Sequence
from ctypes import POINTER, Structure, c_char_p, c_int, cast, string_at
from typing import Any

import numpy as np

from ..base.boxes import non_max_suppression
from ..base.errors import DarknetError, warn
from ..base.limits import checked_fraction
from ..compat import c_api
from ..compat.c_api import *  # noqa: F403
from ..compat.c_api import IMAGE, METADATA, Box, CPath, FloatPtr, Found, Handle, get_network_boxes, remove_negatives
from ..media import drawing, pictures, window
from . import pjreddie

__all__ = [
    "DETNUMPAIR", "DETECTIONPtr", "DETNUMPAIRPtr", "FloatPtr", "IntPtr", "array_to_image", "bbox2points",
    "class_colors", "classify", "copy_image_from_bytes", "decode_detection", "detect", "detect_image", "draw_boxes",
    "free_batch_detections", "free_network_ptr", "get_network_boxes", "init_cpu", "load_net_custom", "load_network",
    "network_height", "network_predict_batch", "network_width", "performDetect", "pjreddie", "predict_image",
    "predict_image_letterbox", "print_detections", "remove_negatives", "remove_negatives_faster",
]  # fmt: skip
__all__ += c_api.__all__

IntPtr = POINTER(c_int)
DETECTIONPtr = POINTER(c_api.DETECTION)


class DETNUMPAIR(Structure):
    _fields_ = (("num", c_int), ("dets", DETECTIONPtr))


DETNUMPAIRPtr = POINTER(DETNUMPAIR)
predict_image_letterbox = c_api.predict_image_letterbox
free_batch_detections = free_network_ptr = init_cpu = c_api.nothing_to_do

_USUAL_WEIGHTS = "yolov4.weights"

# The legacy API's state, which scripts read and reset. While `altNames` is None, names are the metadata's bytes.
netMain: Handle | None = None
metaMain: METADATA | None = None
altNames: list[str] | None = None


def load_network(
    config_file: CPath, data_file: CPath, weights: CPath, batch_size: int = 1
) -> tuple[Handle, list[str], dict[str, tuple[int, ...]]]:
    """Load a network, and give it with its class names and a colour for each."""
    network = c_api.load_net(config_file, weights)
    names = network.model.names(os.fsdecode(data_file))
    return network, names, class_colors(names)


def load_net_custom(cfg: CPath, weights: CPath, clear: int, batch: int) -> Handle:
    return c_api.load_net(cfg, weights)


def network_width(net: Handle) -> int:
    return net.graph.size[0]


def network_height(net: Handle) -> int:
    return net.graph.size[1]


def copy_image_from_bytes(image: IMAGE, data: bytes | c_char_p) -> None:
    """Fill `image` from interleaved RGB bytes of exactly its size."""
    planes = c_api.planes_of(image)
    pixels = np.frombuffer(string_at(data, planes.size) if isinstance(data, c_char_p) else data, np.uint8)
    if pixels.size != planes.size:
        raise DarknetError(
            f"an image of {image.w}x{image.h}x{image.c} takes {planes.size} bytes, not {pixels.size}; resize first"
        )
    np.multiply(pictures.planes(pixels.reshape(image.h, image.w, image.c)), np.float32(1 / 255), out=planes)


def predict_image(network: Handle, image: IMAGE) -> Any:
    """Stretch the image to the network's size and run it.

    Gives a pointer to a classifier's probabilities. A detector's results come from `get_network_boxes`.
    """
    return network.predict_image(image, "stretch")


def network_predict_batch(
    network: Handle,
    images: IMAGE,
    batch_size: int,
    w: int,
    h: int,
    thresh: float,
    hier: float,
    map: Any,
    relative: int,
    letter: int,
) -> Any:
    """Run a batch, and give a DETNUMPAIR with what `get_network_boxes` would give for each picture.

    As in C, `images` holds the batch at the network's size, whatever size it states.
    """
    network.predict(np.ctypeslib.as_array(images.data, (batch_size, *network.graph.input_shape)))
    found = network.candidates((w, h), thresh, bool(relative), bool(letter))
    pairs = [DETNUMPAIR(len(each.boxes), c_api.detections_of(each)) for each in found]
    return cast(c_api.c_array(DETNUMPAIR, pairs), DETNUMPAIRPtr)


def detect_image(
    network: Handle,
    class_names: Sequence[str] | METADATA,
    image: IMAGE,
    thresh: float = 0.5,
    hier_thresh: float = 0.5,
    nms: float = 0.45,
    debug: bool = False,
) -> list[Found]:
    """Detect objects, each as its name, its percentage as a string, and its box in pixels of `image`.

    As in the original, they are sorted by that string, and the cfg's letter_box and nms_kind are ignored. Given
    METADATA for the names, it answers as the legacy API did: a name in bytes and a float score, best first.
    """
    names = c_api.names_of(class_names, network, altNames)
    predict_image(network, image)
    [(boxes, scores, _)] = network.candidates((image.w, image.h), thresh, relative=False, letterbox=False)
    kept = zip(*non_max_suppression(boxes, scores, thresh, checked_fraction("nms", nms or 0), None), strict=True)
    found = [(names[label], float(scores[row, label]), tuple(boxes[row].tolist())) for row, label in kept]
    if isinstance(class_names, METADATA):
        return sorted(found, key=lambda detection: -detection[1])
    return sorted(decode_detection(found), key=lambda detection: detection[1])


def remove_negatives_faster(detections: Any, class_names: Sequence[str], num: int) -> list[Found]:
    """As `remove_negatives`, but with only the class that was each box's best before NMS."""
    best = ((found, found.best_class_idx) for found in detections[:num])
    return [(class_names[label], found.prob[label], c_api.box_of(found)) for found, label in best if label >= 0]


def decode_detection(detections: Sequence[Found]) -> list[Found]:
    """Turn each score into a percentage, as a string."""
    return [(str(name), str(round(100 * score, 2)), box) for name, score, box in detections]


def bbox2points(bbox: Box) -> tuple[int, ...]:
    """Turn a centre, width and height into left, top, right and bottom, rounded to whole numbers."""
    x, y, w, h = bbox[:4]
    return round(x - w / 2), round(y - h / 2), round(x + w / 2), round(y + h / 2)


def class_colors(names: Sequence[str]) -> dict[str, tuple[int, ...]]:
    """Give each name a colour from Python's `random`, so that a script's seed gives the colours that it always gave."""
    return {name: tuple(random.randint(0, 255) for _ in "BGR") for name in names}


def print_detections(detections: Sequence[Found], coordinates: bool = False) -> None:
    place = "    (left_x: {:.0f}   top_y:  {:.0f}   width:   {:.0f}   height:  {:.0f})" if coordinates else ""
    print("\nObjects:", *(f"{name}: {score}%{place.format(*box)}" for name, score, box in detections), sep="\n")


def draw_boxes(detections: Sequence[Found], image: Any, colors: Mapping[str, Sequence[int]]) -> Any:
    """Draw the boxes and their labels on the array `image` itself, and return it."""
    for name, score, box in detections:
        drawing.draw_plain_box(image, bbox2points(box), f"{name} [{float(score):.2f}]", colors[name])
    return image


# The legacy API


class BadPathError(DarknetError, ValueError):
    """Scripts catch the ValueError that `performDetect` gave for a missing file."""


def detect(
    net: Handle,
    meta: METADATA,
    image: CPath,
    thresh: float = 0.5,
    hier_thresh: float = 0.5,
    nms: float = 0.45,
    debug: bool = False,
) -> list[Found]:
    """As `detect_image`, for a picture file."""
    return detect_image(net, meta, c_api.load_image(image), thresh, hier_thresh, nms)


def classify(net: Handle, meta: METADATA, im: IMAGE) -> list[tuple[Any, float]]:
    """Give every class's name and probability for the stretched image, likeliest first."""
    return c_api.ranked(predict_image(net, im), c_api.names_of(meta, net, altNames))


def performDetect(
    imagePath: CPath = "data/dog.jpg",
    thresh: float = 0.25,
    configPath: CPath = "./cfg/yolov4.cfg",
    weightPath: CPath = _USUAL_WEIGHTS,
    metaPath: CPath = "./cfg/coco.data",
    showImage: bool = True,
    makeImageOnly: bool = False,
    initOnly: bool = False,
) -> Any:
    """Load the network on the first call, and give what `detect` does, with names as text.

    With `showImage` it gives a dict of those `detections`, the `image` with their boxes and a `caption`.
    """
    global netMain, metaMain, altNames
    if netMain is None:
        _require_files(configPath, weightPath, metaPath)
        netMain = c_api.load_net(configPath, weightPath)
    elif weightPath != _USUAL_WEIGHTS:
        _require_files(weightPath)
        if not os.path.samefile(str(netMain.model.weights.path), weightPath):
            warn(
                f"{os.fsdecode(weightPath)} is not loaded, since performDetect keeps its first network, as it always "
                "did. To change it, set netMain, metaMain and altNames to None"
            )
    metaMain = metaMain or c_api.load_meta(metaPath)
    altNames = altNames or [name.decode() for name in c_api.names_of(metaMain, netMain)]
    if initOnly:
        print("Initialized detector")
        return None
    _require_files(imagePath)
    found = detect(netMain, metaMain, imagePath, thresh)
    return _illustrated(imagePath, found, not makeImageOnly) if showImage else found


def array_to_image(arr: Any) -> tuple[IMAGE, Any]:
    """Turn RGB values from 0 to 255, as (H, W, C), into an IMAGE. Its flat floats come with it."""
    if np.ndim(arr) != 3:
        raise DarknetError("expected an array (H, W, C); cv2.imread gives None for a file that it cannot read")
    planes = np.ascontiguousarray(np.transpose(arr, (2, 0, 1)), np.float32) / np.float32(255)
    return c_api.image_of(planes), planes.ravel()


def _require_files(*paths: CPath) -> None:
    for path in paths:
        if not isinstance(path, str | bytes | os.PathLike):
            raise BadPathError(f"expected a path, not {type(path).__name__}; for an array, call array_to_image")
        if not os.path.isfile(path):
            raise BadPathError(f"{os.fsdecode(path)}: no such file")


def _illustrated(path: CPath, found: Sequence[Found], is_shown: bool) -> dict[str, Any]:
    """Print the detections, and draw them on the RGB picture: red where they are doubtful and green where sure."""
    image = pictures.as_frame(os.fsdecode(path), 3, as_darknet=True).pixels.copy()
    captions = [f"{name}: {np.rint(100 * score)}%" for name, score, _ in found]
    print(f"*** {len(found)} Results, color coded by confidence ***", *captions, sep="\n")
    for _, score, (x, y, w, h) in found:
        green = int(255 * score**2)
        corners = [int(x - w / 2), int(y - h / 2), int(x + w / 2), int(y + h / 2)]
        drawing.draw_plain_box(image, corners, "", (0, green, 255 - green))
    if is_shown:
        window.show_until_a_key(image, "darknet")
    return {"detections": found, "image": pictures.as_rgb(image), "caption": "\n<br/>".join(captions)}
