"""Detecting in a large picture tile by tile, so that small objects keep their pixels.

The network sees the whole picture, for the large objects, and then a grid of overlapping tiles. An object that only
showed in pieces, at the tiles' edges, gets a second look in a tile of its own. Pieces are the main source of false
boxes, so one that this tile does not confirm is dropped if it is weak, or lies inside a whole object of its class.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from math import ceil
from numbers import Integral, Real
from typing import Self

import numpy as np
from numpy.typing import NDArray

from ..base import limits
from ..base.errors import DarknetError
from ..base.types import Floats, Indices, Size
from ..media.pictures import Frame
from ..ops.seams import is_in_full_view, join_views, lies_inside
from .options import Tile
from .results import Detections, with_rows

_MOST_OVERLAP = 0.9
_SURE = 0.5  # a piece with this score is kept even if no other view confirms it


@dataclass(frozen=True)
class Tiling:
    """How pictures are cut. Those that are within `spared` both ways are taken whole."""

    size: Size
    overlap: float
    spared: Size

    @classmethod
    def of(cls, tile: Tile, overlap: float, network: Size) -> Self:
        """Check the user's options. `network` is the size of its input."""
        if not (isinstance(overlap, Real) and 0 <= overlap <= _MOST_OVERLAP):
            raise DarknetError(f"overlap must be a share of a tile from 0 to {_MOST_OVERLAP}, not {overlap!r}")
        if isinstance(tile, str) and tile == "auto":
            return cls(network, float(overlap), (2 * network[0], 2 * network[1]))
        sides = list(tile) if isinstance(tile, tuple | list) else [tile, tile]
        if len(sides) != 2 or not all(isinstance(side, Integral) and side > 1 for side in sides):
            raise DarknetError(f'tile must be "auto", or a width and a height such as (640, 640), not {tile!r}')
        size = int(sides[0]), int(sides[1])
        return cls(size, float(overlap), size)

    def detect(
        self, frame: Frame, detect_in: Callable[[Iterable[Frame]], list[Detections]], is_agnostic: bool
    ) -> Detections:
        """One result for the picture. If `is_agnostic`, the views may differ on an object's class."""
        views, by_view = self._grid(frame), detect_in([frame])
        if len(views) == 1:
            return by_view[0]
        by_view += detect_in(_cut(frame, views[1:]))
        found, is_pieced = _joined(by_view, views, is_agnostic)
        more = _second_looks(found.xyxy[is_pieced], views)
        views, by_view = np.vstack([views, more]), by_view + detect_in(_cut(frame, more))
        found, is_pieced = _joined(by_view, views, is_agnostic)
        return found[~_false_pieces(found, is_pieced, views, is_agnostic)]

    def _grid(self, frame: Frame) -> Indices:
        """The whole picture and then its tiles, as (n, 4) of left, top, right and bottom."""
        whole = np.array([[0, 0, *frame.size]])
        if np.less_equal(frame.size, self.spared).all():
            return whole
        size = np.minimum(self.size, frame.size)
        # The tiles are spread evenly, so none is a sliver, and they overlap by at least what was asked.
        spans = frame.size - size
        columns, rows = (ceil(steps) + 1 for steps in spans / (size * (1 - self.overlap)))
        if columns * rows > limits.TILES:
            raise DarknetError(
                f"{frame.source or 'this picture'} would have {columns * rows:,} tiles, and the limit is "
                f"{limits.TILES:,}; use a larger tile or less overlap"
            )
        grid = np.meshgrid(np.linspace(0, spans[0], columns), np.linspace(0, spans[1], rows))
        starts = np.stack(grid, axis=-1).reshape(-1, 2).round().astype(np.intp)
        return np.vstack([whole, np.hstack([starts, starts + size])])


def _second_looks(pieced: Floats, views: Indices) -> Indices:
    """A tile centred on each of these boxes that fits into one, unless another new tile shows it already.

    There are at most as many as the grid has, which bounds the time that a very low threshold can cost.
    """
    picture, size = views[0], views[1, 2:] - views[1, :2]
    added = views[:0]
    for box in pieced:
        start = ((box[:2] + box[2:] - size) / 2).clip(0, picture[2:] - size).round().astype(np.intp)
        tile = np.hstack([start, start + size])[None]
        if is_in_full_view(box, tile, picture) and not is_in_full_view(box, added, picture):
            added = np.vstack([added, tile])
    return added[: len(views) - 1]


def _false_pieces(
    found: Detections, is_pieced: NDArray[np.bool_], views: Indices, is_agnostic: bool
) -> NDArray[np.bool_]:
    """Which pieces to drop. A small object that really lies inside a large one is whole in some tile, so it stays."""
    is_false = np.zeros_like(is_pieced)
    for row in np.flatnonzero(is_pieced):
        box, is_alike = found.xyxy[row], is_agnostic | (found.class_id == found.class_id[row])
        is_doubted = found.score[row] < _SURE or lies_inside(box, found.xyxy[is_alike & ~is_pieced])
        is_false[row] = is_doubted and is_in_full_view(box, views[1:], views[0])
    return is_false


def _cut(frame: Frame, views: Indices) -> Iterator[Frame]:
    """A frame for each view. They share the picture's memory."""
    for left, top, right, bottom in views:
        area = np.s_[top:bottom, left:right]
        yield replace(frame, image=frame.image[area], pixels=frame.pixels[area])


def _joined(by_view: Sequence[Detections], views: Indices, is_agnostic: bool) -> tuple[Detections, NDArray[np.bool_]]:
    """The objects of all the views in the picture's own pixels, and which of them were seen only in pieces."""
    view_of = np.repeat(np.arange(len(views)), [len(found) for found in by_view])
    boxes = np.vstack([found.xyxy for found in by_view]) + np.tile(views[view_of, :2], 2).astype(np.float32)
    scores = np.concatenate([found.score for found in by_view])
    classes = np.concatenate([found.class_id for found in by_view])
    rows, boxes, is_pieced = join_views(boxes, scores, classes * (not is_agnostic), view_of, views.astype(np.float32))
    return with_rows(by_view[0], boxes, scores[rows], classes[rows]), is_pieced
