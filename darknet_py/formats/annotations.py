"""Boxes as labelling tools store them: in pixels, and with their class's name."""

import math
import re
import unicodedata
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

Corners = tuple[float, float, float, float]  # left, top, right and bottom

_THOUSANDS = re.compile(r"-?[1-9]\d{0,2},\d{3}")


class NamedBox(NamedTuple):
    name: str
    corners: Corners
    is_difficult: bool  # VOC's `difficult`, or COCO's `iscrowd`: neither trained on nor scored


@dataclass(frozen=True)
class Annotation:
    """One picture's boxes. `size` is the picture's as the `file` states it, with 0 for a side that it does not."""

    file: Path
    picture: str  # as written
    size: tuple[float, float]
    boxes: list[NamedBox] = field(default_factory=list)


def pixel_number(written: object, what: str) -> float:
    """A size or a position, which may have a decimal comma. Raises ValueError for 1,234, which has two meanings."""
    text = str(written).strip()
    try:
        number = float(text.replace(",", "."))
    except ValueError:
        number = math.nan
    if not math.isfinite(number) or _THOUSANDS.fullmatch(text):
        raise ValueError(f"{what} must be a number, such as 1200 or 12.5, not {text[:20]!r}")
    return number


def around_rotated(corners: Corners, degrees: float) -> Corners:
    """The upright box around one that is rotated about its centre. CVAT stores the corners before the rotation."""
    if not degrees:
        return corners
    left, top, right, bottom = corners
    x, y = (left + right) / 2, (top + bottom) / 2
    cos, sin = abs(math.cos(math.radians(degrees))), abs(math.sin(math.radians(degrees)))
    half_width = (abs(right - left) * cos + abs(bottom - top) * sin) / 2
    half_height = (abs(right - left) * sin + abs(bottom - top) * cos) / 2
    return x - half_width, y - half_height, x + half_width, y + half_height


def class_name(written: object) -> str:
    """A name with single spaces and composed accents, so that the files of two tools do not make two classes of it."""
    return unicodedata.normalize("NFC", " ".join(("" if written is None else str(written)).split()))
