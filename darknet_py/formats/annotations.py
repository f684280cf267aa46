"""Boxes as labelling tools store them: in pixels, and with their class's name."""

import unicodedata
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple


class NamedBox(NamedTuple):
    name: str
    corners: tuple[float, float, float, float]  # left, top, right and bottom
    is_difficult: bool  # VOC's `difficult`, or COCO's `iscrowd`: neither trained on nor scored


@dataclass(frozen=True)
class Annotation:
    """One picture's boxes. `size` is the picture's as the `file` states it, with 0 for a side that it does not."""

    file: Path
    picture: str  # as written
    size: tuple[float, float]
    boxes: list[NamedBox] = field(default_factory=list)


def class_name(written: object) -> str:
    """A name with single spaces and composed accents, so that the files of two tools do not make two classes of it."""
    return unicodedata.normalize("NFC", " ".join(("" if written is None else str(written)).split()))
