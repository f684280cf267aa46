"""A picture with boxes on it. The boxes are SVG over a JPEG, so they stay sharp and their names stay text."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..base.errors import DarknetError
from ..base.types import Floats, Pixels
from ..media.pictures import averaged_down, encoded, read_pixels
from .page import data_uri

_MOST_BOXES, _MOST_LABELS, _LONGEST_LABEL = 500, 24, 28  # of each kind in a picture
_WIDTH = 400  # of every figure, in the units of its boxes


class Boxes(NamedTuple):
    """Boxes that are drawn alike. `kind` is their class in the style sheet."""

    kind: str
    boxes: Floats  # (n, 4) of centre x, centre y, width and height, relative to the picture
    labels: Iterable[str] = ()


@dataclass(frozen=True)
class Figure:
    """What the macro `figure` takes."""

    caption: str
    image: str
    width: int
    height: int
    outlines: list[tuple[str, str]]  # a kind, and the SVG path of its boxes
    labels: list[tuple[str, int, int, str]]  # a kind, x, y and the text


def figure_of(picture: str | Pixels, caption: str, groups: Iterable[Boxes], pixels: int) -> Figure | None:
    """`picture` is a file or BGR pixels, and is shrunk to that many `pixels`. A file that cannot be read gives None."""
    try:
        image = read_pixels(picture, 3) if isinstance(picture, str) else picture
    except DarknetError:
        return None
    height, width = image.shape[:2]
    if (scale := min(math.sqrt(pixels / (width * height)), 2000 / max(width, height))) < 1:
        image = averaged_down(image, (max(round(width * scale), 1), max(round(height * scale), 1)))
    size = _WIDTH, max(round(_WIDTH * height / width), 1)
    outlines, labels = [], []
    for kind, boxes, texts in groups:
        centres, sides = np.hsplit(boxes[:_MOST_BOXES], 2)
        corners = (np.hstack([centres - sides / 2, centres + sides / 2]).clip(0, 1) * (size * 2)).round().astype(int)
        outlines.append((kind, "".join(f"M{x1} {y1}H{x2}V{y2}H{x1}Z" for x1, y1, x2, y2 in corners)))
        for (left, top, _, bottom), text in zip(corners[:_MOST_LABELS].tolist(), texts, strict=False):
            text = text if len(text) <= _LONGEST_LABEL else f"{text[: _LONGEST_LABEL - 7]}…{text[-6:]}"
            baseline = bottom - 3 if kind == "wrong" else top + 10  # so that a missed box's name does not cover it
            labels.append(
                (kind, max(min(left + 2, _WIDTH - 5 * len(text)), 0), min(max(baseline, 10), size[1] - 2), text)
            )
    return Figure(caption, data_uri("jpeg", encoded(image, Path("figure.jpg"), quality=75)), *size, outlines, labels)
