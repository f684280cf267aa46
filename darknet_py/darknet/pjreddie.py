"""A stand-in for pjreddie's darknet.py: `from darknet_py.darknet import pjreddie as darknet`.

It has the same names as AlexeyAB's but gives other results: it always letterboxes, and its NMS goes by objectness.
"""

from ctypes import c_int, pointer
from typing import Any

from ..compat import c_api
from ..compat.c_api import *  # noqa: F403
from ..compat.c_api import IMAGE, METADATA, CPath, Found, Handle
from ..compat.c_api import predict_image_letterbox as predict_image

__all__ = ["classify", "detect", "get_network_boxes", "predict_image"]
__all__ += c_api.__all__


def get_network_boxes(
    net: Handle, w: int, h: int, thresh: float, hier: float, map: Any, relative: int, count: Any
) -> Any:
    """Give the last prediction's DETECTIONs before NMS, for a `w` by `h` picture that was letterboxed."""
    return c_api.get_network_boxes(net, w, h, thresh, hier, map, relative, count, letter=1)


def classify(net: Handle, meta: METADATA, im: IMAGE) -> list[tuple[bytes, float]]:
    """Give every class's name and probability, likeliest first."""
    return c_api.ranked(predict_image(net, im), c_api.names_of(meta, net))


def detect(
    net: Handle, meta: METADATA, image: CPath, thresh: float = 0.5, hier_thresh: float = 0.5, nms: float = 0.45
) -> list[Found]:
    """Give each object in a picture file as its name in bytes, its score and its box in pixels, best first."""
    picture = c_api.load_image(image)
    names = c_api.names_of(meta, net)
    predict_image(net, picture)
    count = c_int()
    boxes = get_network_boxes(net, picture.w, picture.h, thresh, hier_thresh, None, 0, pointer(count))
    if nms:
        c_api.do_nms_obj(boxes, count.value, len(names), nms)
    return sorted(c_api.remove_negatives(boxes, names, count.value), key=lambda found: -found[1])
