"""The functions of C's library that every darknet.py binds, under the names that it gives them."""

import os
from collections.abc import Sequence
from ctypes import POINTER, c_char_p, c_float, string_at
from typing import Any

import numpy as np

from ..base.boxes import non_max_suppression
from ..base.errors import DarknetError, Report, warn
from ..base.files import as_path
from ..base.machine import has_cuda
from ..formats.names import names_file, read_names
from ..media import pictures
from . import c_types
from .c_types import DETNUMPAIR, IMAGE, METADATA, Handle, refitted

CPath = str | bytes | os.PathLike[str]

_device: str | None = None  # what `set_gpu` chose


def load_net(cfg: CPath, weights: CPath, clear: int = 0) -> Handle:
    return Handle(os.fsdecode(cfg), os.fsdecode(weights) if weights else None, _device)


def load_net_custom(cfg: CPath, weights: CPath, clear: int, batch: int) -> Handle:
    return load_net(cfg, weights)


def load_meta(data_file: CPath) -> METADATA:
    """Read the class names that a .data file points to."""
    report = Report()
    names = read_names(names_file(as_path(os.fsdecode(data_file)), report), report)
    report.raise_or_warn()
    return METADATA(len(names), c_types.array_pointer(c_char_p, [name.encode() for name in names]))


def set_gpu(index: int) -> None:
    """Choose the GPU for the networks loaded from now on. A negative index is the CPU."""
    global _device
    _device = f"cuda:{index}" if index >= 0 and has_cuda() else "cpu"
    if index >= 0 and _device == "cpu":  # as a C Darknet that was built without CUDA goes on
        warn("there is no CUDA device, so the CPU is used")


def network_width(net: Handle) -> int:
    return net.graph.size[0]


def network_height(net: Handle) -> int:
    return net.graph.size[1]


def reset_rnn(net: Handle) -> None:
    """Make recurrent layers forget the pictures so far."""
    net.state.clear()


def make_image(w: int, h: int, c: int) -> IMAGE:
    return c_types.image_of(np.zeros((c, h, w), np.float32))


def copy_image_from_bytes(image: IMAGE, data: bytes | c_char_p) -> None:
    """Fill `image` from interleaved RGB bytes of exactly its size."""
    planes = c_types.planes_of(image)
    pixels = np.frombuffer(string_at(data, planes.size) if isinstance(data, c_char_p) else data, np.uint8)
    if pixels.size != planes.size:
        raise DarknetError(
            f"an image of {image.w}x{image.h}x{image.c} takes {planes.size} bytes, not {pixels.size}; resize first"
        )
    np.multiply(pictures.planes(pixels.reshape(image.h, image.w, image.c)), np.float32(1 / 255), out=planes)


def load_image(path: CPath, w: int = 0, h: int = 0) -> IMAGE:
    """Read a picture, and stretch it to `w` by `h` if both are given."""
    if not isinstance(path, str | bytes | os.PathLike):
        raise DarknetError(
            f"expected a path, not {type(path).__name__}; for pixels, see array_to_image and detect_image in "
            "darknet_py.darknet, or darknet_py.Detector"
        )
    rgb = pictures.as_rgb(pictures.as_frame(os.fsdecode(path), 3, as_darknet=True).pixels)
    planes = np.divide(pictures.planes(rgb), 255, dtype=np.float32)
    return c_types.image_of(refitted(planes, (w, h), "stretch") if w and h else planes)


def letterbox_image(image: IMAGE, w: int, h: int) -> IMAGE:
    """A copy of the image that is scaled to fit `w` by `h`, keeping its proportions, with grey borders."""
    return c_types.image_of(refitted(c_types.planes_of(image), (w, h), "letterbox").copy())


def rgbgr_image(image: IMAGE) -> None:
    """Swap the red and blue channels in place."""
    planes = c_types.planes_of(image)
    planes[[0, 2]] = planes[[2, 0]]


def predict_image(network: Handle, image: IMAGE) -> Any:
    """Stretch the image to the network's size and run it.

    Gives a pointer to a classifier's probabilities. A detector's results come from `get_network_boxes`.
    """
    return _predicted(network, refitted(c_types.planes_of(image), network.graph.size, "stretch")[None])


def predict_image_letterbox(network: Handle, image: IMAGE) -> Any:
    """As `predict_image`, but the image keeps its proportions and gets grey borders."""
    return _predicted(network, refitted(c_types.planes_of(image), network.graph.size, "letterbox")[None])


def predict(network: Handle, floats: Any) -> Any:
    """As `predict_image`, for a pointer to floats (C, H, W) that have the network's size already."""
    shape = (1, *network.graph.input_shape)
    return _predicted(network, np.ctypeslib.as_array(floats, shape).reshape(shape))


network_predict = predict


def get_network_boxes(
    network: Handle, w: int, h: int, thresh: float, hier: float, map: Any, relative: int, count: Any, letter: int = 0
) -> Any:
    """Give the last prediction's DETECTIONs before NMS, and write how many there are through the pointer `count`.

    Boxes are in pixels of a `w` by `h` picture unless `relative`. `letter` says that the input was letterboxed.
    """
    found = network.candidates((w, h), thresh, bool(relative), bool(letter))[0]
    number = count._obj if hasattr(count, "_obj") else count.contents  # `count` is from byref() or from pointer()
    number.value = len(found.boxes)
    return c_types.detections_of(found)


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
    return c_types.array_pointer(
        DETNUMPAIR, [DETNUMPAIR(len(each.boxes), c_types.detections_of(each)) for each in found]
    )


def do_nms_sort(detections: Any, total: int, classes: int, thresh: float) -> None:
    """Do NMS for each class, in place: a suppressed score becomes 0, and the array is sorted by score as in C."""
    views = [c_types.scores_of(detections[index], classes) for index in range(total)]
    if not views:
        return
    scores = np.stack(views)
    is_kept = np.zeros(scores.shape, bool)
    is_kept[non_max_suppression(_boxes(detections, total), scores, 0, thresh, None)] = True
    for view, kept in zip(views, is_kept, strict=True):
        view[~kept] = 0
    c_types.reorder(detections, np.lexsort(-scores.T).tolist())


def do_nms_obj(detections: Any, total: int, classes: int, thresh: float) -> None:
    """Do NMS by objectness across all classes, in place: a suppressed box loses its objectness and all its scores."""
    objectness = np.array([detections[index].objectness for index in range(total)], np.float32)
    kept, _ = non_max_suppression(_boxes(detections, total), objectness[:, None], 0, thresh, None)
    for index in set(range(total)) - set(kept):
        detections[index].objectness = 0
        c_types.scores_of(detections[index], classes).fill(0)
    c_types.reorder(detections, np.argsort(-objectness, kind="stable").tolist())


def _nothing_to_do(*_: object) -> None:
    """Python owns the memory, and frees it when the last reference goes."""


free_image = free_detections = free_batch_detections = free_ptrs = free_network_ptr = init_cpu = _nothing_to_do


def names_of(meta: METADATA, net: Handle, instead: Sequence[str] | None = None) -> Sequence[Any]:
    """A name for each of the network's classes: those given `instead`, or else the metadata's, which are bytes."""
    names = instead or meta.names[: meta.classes]
    if len(names) < net.graph.classes:
        raise DarknetError(f"there are only {len(names)} names for {net.graph.classes} classes")
    return names[: net.graph.classes]


def ranked(probabilities: Any, names: Sequence[Any]) -> list[tuple[Any, float]]:
    """Each name with its probability, likeliest first, from what `predict_image` gave."""
    if not probabilities:
        raise DarknetError("this network is a detector; call detect, and not classify")
    return sorted(zip(names, probabilities[: len(names)], strict=True), key=lambda pair: -pair[1])


def _predicted(network: Handle, batch: Any) -> Any:
    probabilities = network.predict(batch)
    return POINTER(c_float)() if probabilities is None else c_types.float_pointer(probabilities.copy())


def _boxes(detections: Any, total: int) -> Any:
    return np.array([c_types.box_of(detections[index]) for index in range(total)], np.float32).reshape(-1, 4)
