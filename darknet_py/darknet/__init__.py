"""A stand-in for AlexeyAB's darknet.py, with its names, arguments and quirks: `from darknet_py import darknet`.

It has both his interfaces: today's, around `load_network`, and that from before mid-2020, around `performDetect`.

A box is its centre x, centre y, width and height. An IMAGE holds RGB floats in [0, 1], as (C, H, W). Some arguments,
such as `batch_size` when loading, `clear`, `hier` and `map`, are taken only so that old scripts run.
"""

import os
import random
from collections.abc import Mapping, Sequence
from ctypes import POINTER, c_char_p, c_float, c_int, pointer
from typing import Any

from ..base.boxes import non_max_suppression as _nms
from ..base.errors import DarknetError
from ..base.limits import checked_fraction as _fraction
from ..compat import c_calls as _older
from ..compat import handle as _c
from ..compat.c_calls import Box as _Box
from ..compat.c_calls import CPath as _Path
from ..compat.c_calls import Found as _Found
from ..compat.c_calls import (
    array_to_image,
    c_array,
    copy_image_from_bytes,
    do_nms_obj,
    do_nms_sort,
    free_batch_detections,
    free_detections,
    free_image,
    free_network_ptr,
    free_ptrs,
    get_network_boxes,
    init_cpu,
    letterbox_image,
    load_image,
    load_meta,
    load_net,
    load_net_custom,
    make_image,
    network_height,
    network_predict,
    network_predict_batch,
    network_width,
    predict,
    predict_image,
    predict_image_letterbox,
    reset_rnn,
    rgbgr_image,
    set_gpu,
)
from ..compat.handle import BOX, DETECTION, DETNUMPAIR, IMAGE, METADATA
from ..compat.handle import Handle as _Handle
from ..media import drawing as _drawing
from . import pjreddie

__all__ = [
    "BOX",
    "DETECTION",
    "DETNUMPAIR",
    "IMAGE",
    "METADATA",
    "POINTER",
    "DETECTIONPtr",
    "DETNUMPAIRPtr",
    "FloatPtr",
    "IntPtr",
    "array_to_image",
    "bbox2points",
    "c_array",
    "c_char_p",
    "c_float",
    "c_int",
    "class_colors",
    "classify",
    "copy_image_from_bytes",
    "decode_detection",
    "detect",
    "detect_image",
    "do_nms_obj",
    "do_nms_sort",
    "draw_boxes",
    "free_batch_detections",
    "free_detections",
    "free_image",
    "free_network_ptr",
    "free_ptrs",
    "get_network_boxes",
    "init_cpu",
    "letterbox_image",
    "load_image",
    "load_meta",
    "load_net",
    "load_net_custom",
    "load_network",
    "make_image",
    "network_height",
    "network_predict",
    "network_predict_batch",
    "network_width",
    "performDetect",
    "pjreddie",
    "pointer",
    "predict",
    "predict_image",
    "predict_image_letterbox",
    "print_detections",
    "remove_negatives",
    "remove_negatives_faster",
    "reset_rnn",
    "rgbgr_image",
    "set_gpu",
]  # fmt: skip

FloatPtr, IntPtr = POINTER(c_float), POINTER(c_int)
DETECTIONPtr, DETNUMPAIRPtr = POINTER(DETECTION), POINTER(DETNUMPAIR)
_USUAL_WEIGHTS = "yolov4.weights"

# The older interface's state, which scripts read and reset. While `altNames` is None, names are the metadata's bytes.
netMain: _Handle | None = None
metaMain: METADATA | None = None
altNames: list[str] | None = None


def load_network(
    config_file: _Path, data_file: _Path, weights: _Path, batch_size: int = 1
) -> tuple[_Handle, list[str], dict[str, tuple[int, ...]]]:
    """Load a network, and give it with its class names and a colour for each."""
    network = load_net(config_file, weights)
    names = network.model.names(os.fsdecode(data_file))
    return network, names, class_colors(names)


def detect_image(
    network: _Handle,
    class_names: Sequence[str] | METADATA,
    image: IMAGE,
    thresh: float = 0.5,
    hier_thresh: float = 0.5,
    nms: float = 0.45,
    debug: bool = False,
) -> list[_Found]:
    """Detect objects, each as its name, its percentage as a string, and its box in pixels of `image`.

    As in the original, they are sorted by that string, and the cfg's letter_box and nms_kind are ignored. Given
    METADATA for the names, it answers as the older interface did: a name in bytes and a float score, best first.
    """
    is_older = isinstance(class_names, METADATA)
    if isinstance(class_names, METADATA):
        class_names = _older.names_of(class_names, network, altNames)
    if len(class_names) < network.graph.classes:
        raise DarknetError(f"there are only {len(class_names)} names for {network.graph.classes} classes")
    predict_image(network, image)
    [(boxes, scores, _)] = network.candidates((image.w, image.h), thresh, relative=False, letterbox=False)
    kept = zip(*_nms(boxes, scores, thresh, _fraction("nms", nms or 0), None), strict=True)
    found = [(class_names[label], float(scores[row, label]), tuple(boxes[row].tolist())) for row, label in kept]
    if is_older:
        return sorted(found, key=lambda detection: -detection[1])
    return sorted(decode_detection(found), key=lambda detection: detection[1])


def detect(
    net: _Handle,
    meta: METADATA,
    image: _Path,
    thresh: float = 0.5,
    hier_thresh: float = 0.5,
    nms: float = 0.45,
    debug: bool = False,
) -> list[_Found]:
    """As `detect_image`, for a picture file."""
    return detect_image(net, meta, load_image(image), thresh, hier_thresh, nms)


def classify(net: _Handle, meta: METADATA, im: IMAGE) -> list[tuple[Any, float]]:
    """Give every class's name and probability for the stretched image, likeliest first."""
    return _older.ranked(predict_image(net, im), _older.names_of(meta, net, altNames))


def performDetect(
    imagePath: _Path = "data/dog.jpg",
    thresh: float = 0.25,
    configPath: _Path = "./cfg/yolov4.cfg",
    weightPath: _Path = _USUAL_WEIGHTS,
    metaPath: _Path = "./cfg/coco.data",
    showImage: bool = True,
    makeImageOnly: bool = False,
    initOnly: bool = False,
) -> Any:
    """Load the network on the first call, and give what `detect` does, with names as text.

    With `showImage` it gives a dict of those `detections`, the `image` with their boxes and a `caption`.
    """
    global netMain, metaMain, altNames
    if netMain is None:
        _older.require_files(configPath, weightPath, metaPath)
        netMain = load_net(configPath, weightPath)
    elif weightPath != _USUAL_WEIGHTS:
        _older.require_files(weightPath)
        _older.warn_if_another(netMain, weightPath)
    metaMain = metaMain or load_meta(metaPath)
    altNames = altNames or [name.decode() for name in _older.names_of(metaMain, netMain)]
    if initOnly:
        print("Initialized detector")
        return None
    _older.require_files(imagePath)
    found = detect(netMain, metaMain, imagePath, thresh)
    return _older.illustrated(imagePath, found, not makeImageOnly) if showImage else found


def remove_negatives(detections: Any, class_names: Sequence[str], num: int) -> list[_Found]:
    """List the name, score and box for every score that is not 0."""
    return _c.scored(detections, class_names, num)


def remove_negatives_faster(detections: Any, class_names: Sequence[str], num: int) -> list[_Found]:
    """As `remove_negatives`, but with only the class that was each box's best before NMS."""
    with_class = (found for found in detections[:num] if found.best_class_idx >= 0)
    return [
        (class_names[found.best_class_idx], found.prob[found.best_class_idx], _c.box_of(found)) for found in with_class
    ]


def decode_detection(detections: Sequence[_Found]) -> list[_Found]:
    """Turn each score into a percentage, as a string."""
    return [(str(name), str(round(100 * score, 2)), box) for name, score, box in detections]


def bbox2points(bbox: _Box) -> tuple[int, ...]:
    """Turn a centre, width and height into left, top, right and bottom, rounded to whole numbers."""
    x, y, w, h = bbox[:4]
    return round(x - w / 2), round(y - h / 2), round(x + w / 2), round(y + h / 2)


def class_colors(names: Sequence[str]) -> dict[str, tuple[int, ...]]:
    """Give each name a colour from Python's `random`, so that a script's seed gives the colours that it always gave."""
    return {name: tuple(random.randint(0, 255) for _ in "BGR") for name in names}


def print_detections(detections: Sequence[_Found], coordinates: bool = False) -> None:
    place = "    (left_x: {:.0f}   top_y:  {:.0f}   width:   {:.0f}   height:  {:.0f})" if coordinates else ""
    print("\nObjects:", *(f"{name}: {score}%{place.format(*box)}" for name, score, box in detections), sep="\n")


def draw_boxes(detections: Sequence[_Found], image: Any, colors: Mapping[str, Sequence[int]]) -> Any:
    """Draw the boxes and their labels on the array `image` itself, and return it."""
    for name, score, box in detections:
        _drawing.draw_plain_box(image, bbox2points(box), f"{name} [{float(score):.2f}]", colors[name])
    return image
