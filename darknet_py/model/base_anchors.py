"""A comment in which `init` records the anchors that a head had in the base cfg.

A weights file does not say which anchors it was trained with, and its box outputs mean nothing without them.
"""

import re
from itertools import islice, takewhile

from ..sections.heads.spec import Head
from ..sections.spec import Node

KEY = "#base_classes_and_anchors"


def comment_for(base: Head) -> str:
    return ",".join(f"{number:g}" for number in (base.classes, *(side for size in base.anchor_sizes for side in size)))


def base_anchors(head: Node[Head], classes: int) -> list[tuple[float, float]] | None:
    """The anchor that each of the head's boxes had, if the base cfg was for this many classes too."""
    after = islice(head.section.source.text.lines, head.section.line, None)
    for line in takewhile(lambda line: not line.lstrip().startswith("["), after):
        if found := re.fullmatch(rf"{KEY}=([0-9]+)((?:,[0-9]+\.?[0-9]*)+)", line.strip()):
            sides = list(map(float, found[2].split(",")[1:]))
            if int(found[1]) == classes and len(sides) == 2 * len(head.spec.anchor_sizes) and min(sides) > 0:
                return list(zip(sides[::2], sides[1::2], strict=True))
    return None
