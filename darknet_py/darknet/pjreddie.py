"""A stand-in for pjreddie's darknet.py: `from darknet_py.darknet import pjreddie as darknet`.

It has the same names as AlexeyAB's but gives other results: it always letterboxes, and its NMS goes by objectness.
"""

from ctypes import POINTER, c_char_p, c_float, c_int, pointer
from typing import Any

from ..compat import c_calls, c_types
from ..compat.c_calls import (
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
from ..compat.c_types import BOX, DETECTION, IMAGE, METADATA, Found, Handle, c_array

__all__ = [
    "BOX", "DETECTION", "IMAGE", "METADATA", "POINTER", "c_array", "c_char_p", "c_float", "c_int", "classify", "detect",
    "do_nms_obj", "do_nms_sort", "free_detections", "free_image", "free_ptrs", "get_network_boxes", "letterbox_image",
    "load_image", "load_meta", "load_net", "make_image", "network_predict", "pointer", "predict", "predict_image",
    "reset_rnn", "rgbgr_image", "set_gpu",
]  # fmt: skip


def get_network_boxes(
    net: Handle, w: int, h: int, thresh: float, hier: float, map: Any, relative: int, count: Any
) -> Any:
    """Give the last prediction's DETECTIONs before NMS, for a `w` by `h` picture that was letterboxed."""
    return c_calls.get_network_boxes(net, w, h, thresh, hier, map, relative, count, letter=1)


def classify(net: Handle, meta: METADATA, im: IMAGE) -> list[tuple[bytes, float]]:
    """Give every class's name and probability, likeliest first."""
    return c_calls.ranked(predict_image(net, im), c_calls.names_of(meta, net))


def detect(
    net: Handle, meta: METADATA, image: c_calls.CPath, thresh: float = 0.5, hier_thresh: float = 0.5, nms: float = 0.45
) -> list[Found]:
    """Give each object in a picture file as its name in bytes, its score and its box in pixels, best first."""
    picture = load_image(image)
    names = c_calls.names_of(meta, net)
    predict_image(net, picture)
    count = c_int()
    boxes = get_network_boxes(net, picture.w, picture.h, thresh, hier_thresh, None, 0, pointer(count))
    if nms:
        do_nms_obj(boxes, count.value, len(names), nms)
    return sorted(c_types.scored(boxes, names, count.value), key=lambda found: -found[1])
