"""A stand-in for pjreddie's darknet.py: `from darknet_py.darknet import pjreddie as darknet`.

Its names are those of AlexeyAB's, and its results are not. It always letterboxes, and its NMS goes by objectness.
"""

from ctypes import POINTER, c_char_p, c_float, c_int, pointer
from typing import Any

from ..compat import c_calls as _calls
from ..compat import c_calls as _older
from ..compat import handle as _c
from ..compat.c_calls import (
    c_array,
    do_nms_obj,
    do_nms_sort,
    free_detections,
    free_image,
    free_ptrs,
    letterbox_image,
    load_image,
    load_meta,
    load_net,
    make_image,
    network_predict,
    predict,
    reset_rnn,
    rgbgr_image,
    set_gpu,
)
from ..compat.c_calls import predict_image_letterbox as predict_image
from ..compat.handle import BOX, DETECTION, IMAGE, METADATA
from ..compat.handle import Handle as _Handle

__all__ = [
    "BOX", "DETECTION", "IMAGE", "METADATA", "POINTER", "c_array", "c_char_p", "c_float", "c_int", "classify", "detect",
    "do_nms_obj", "do_nms_sort", "free_detections", "free_image", "free_ptrs", "get_network_boxes", "letterbox_image",
    "load_image", "load_meta", "load_net", "make_image", "network_predict", "pointer", "predict", "predict_image",
    "reset_rnn", "rgbgr_image", "set_gpu",
]  # fmt: skip


def get_network_boxes(
    net: _Handle, w: int, h: int, thresh: float, hier: float, map: Any, relative: int, count: Any
) -> Any:
    """Give the last prediction's DETECTIONs before NMS, for a `w` by `h` picture that was letterboxed."""
    return _calls.get_network_boxes(net, w, h, thresh, hier, map, relative, count, letter=1)


def classify(net: _Handle, meta: METADATA, im: IMAGE) -> list[tuple[bytes, float]]:
    """Give every class's name and probability, likeliest first."""
    return _older.ranked(predict_image(net, im), _older.names_of(meta, net))


def detect(
    net: _Handle, meta: METADATA, image: _calls.CPath, thresh: float = 0.5, hier_thresh: float = 0.5, nms: float = 0.45
) -> list[_older.Found]:
    """Give each object in a picture file as its name in bytes, its score and its box in pixels, best first."""
    picture, count, names = load_image(image), c_int(), _older.names_of(meta, net)
    predict_image(net, picture)
    boxes = get_network_boxes(net, picture.w, picture.h, thresh, hier_thresh, None, 0, pointer(count))
    if nms:
        do_nms_obj(boxes, count.value, len(names), nms)
    return sorted(_c.scored(boxes, names, count.value), key=lambda found: -found[1])
