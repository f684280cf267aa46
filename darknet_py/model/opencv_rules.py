"""What OpenCV 4's Darknet reader does to a head's scores, beyond decoding them."""

from ..formats.keys import leading_float
from ..sections.heads.spec import Head
from ..sections.spec import Node

_YOLO_CUT_OFF, _REGION_CUT_OFF = 0.2, 0.001


def cut_off(head: Node[Head]) -> float:
    """The score up to which OpenCV gives 0. It is the head's `thresh`, a key that C reads only to train [region]."""
    if entry := head.section.entries.get("thresh"):
        return leading_float(entry.value) or 0
    return _REGION_CUT_OFF if head.spec.names[0] == "region" else _YOLO_CUT_OFF
