"""Detecting in a large picture tile by tile, so that small objects keep their pixels. C has nothing like it.

The network sees the whole picture, for the large objects, and then a grid of overlapping tiles. Each of these is a
view. Their boxes are merged so that each object has one. Plain NMS would not do: a tile's edge cuts an object, and the
piece has a low IoU with the whole box. So two boxes are compared only within the area that both of their views show.
There, two sightings of one object agree, however they were cut.

An object that only showed in pieces gets a second look, in a tile of its own. Pieces are the main source of false
boxes, so one that this tile does not confirm is dropped if it is weak, or lies inside a whole object of its class.

Boxes and views are (n, 4) of left, top, right and bottom, in the picture's pixels.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from math import ceil
from numbers import Integral, Real
from typing import Self

import numpy as np
from numpy.typing import NDArray

from ..base import limits
from ..base.boxes import from_xyxy, overlapping_pairs
from ..base.errors import DarknetError
from ..base.types import Floats, Indices, Size
from ..media.pictures import Frame
from .options import Tile
from .results import Detections, with_rows

_MOST_OVERLAP = 0.9
_SURE = 0.5  # a piece with this score is kept even if no other view confirms it
_SAME_OBJECT = 0.45  # the IoU, within what both views show, past which two boxes are of one object
_CUT = 0.02  # of a view's side. A box that ends this near to a seam is taken to be cut by it
_CLEAR = 0.05  # and one that stays this far from the seams is in full view
_INSIDE = 0.9  # a box with this share of its area in another lies inside it
_OUTWARD = np.array([-1, -1, 1, 1], np.float32)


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
        views = self._grid(frame)
        by_view = detect_in([frame])
        if len(views) == 1:
            return by_view[0]
        by_view += detect_in(_cut(frame, views[1:]))
        found, is_pieced = _merged(by_view, views, is_agnostic)
        more = _second_looks(found.xyxy[is_pieced], views)
        views = np.vstack([views, more])
        by_view += detect_in(_cut(frame, more))
        found, is_pieced = _merged(by_view, views, is_agnostic)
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
    picture = views[0]
    size = views[1, 2:] - views[1, :2]
    added = views[:0]
    for box in pieced:
        start = ((box[:2] + box[2:] - size) / 2).clip(0, picture[2:] - size).round().astype(np.intp)
        tile = np.hstack([start, start + size])[None]
        if _is_in_full_view(box, tile, picture) and not _is_in_full_view(box, added, picture):
            added = np.vstack([added, tile])
    return added[: len(views) - 1]


def _false_pieces(
    found: Detections, is_pieced: NDArray[np.bool_], views: Indices, is_agnostic: bool
) -> NDArray[np.bool_]:
    """Which pieces to drop. A small object that really lies inside a large one is whole in some tile, so it stays."""
    is_false = np.zeros_like(is_pieced)
    for row in np.flatnonzero(is_pieced):
        box = found.xyxy[row]
        is_alike = is_agnostic | (found.class_id == found.class_id[row])
        is_doubted = found.score[row] < _SURE or _lies_inside(box, found.xyxy[is_alike & ~is_pieced])
        is_false[row] = is_doubted and _is_in_full_view(box, views[1:], views[0])
    return is_false


def _cut(frame: Frame, views: Indices) -> Iterator[Frame]:
    """A frame for each view. They share the picture's memory."""
    for left, top, right, bottom in views:
        area = np.s_[top:bottom, left:right]
        yield replace(frame, image=frame.image[area], pixels=frame.pixels[area])


def _merged(by_view: Sequence[Detections], views: Indices, is_agnostic: bool) -> tuple[Detections, NDArray[np.bool_]]:
    """The objects of all the views, best first and in the picture's own pixels, and which were seen only in pieces.

    An object has the score and class of its best sighting. Its box is the mean of the whole ones, or else what holds
    the pieces.
    """
    view_of = np.repeat(np.arange(len(views)), [len(found) for found in by_view])
    boxes = np.vstack([found.xyxy for found in by_view]) + np.tile(views[view_of, :2], 2).astype(np.float32)
    scores = np.concatenate([found.score for found in by_view])
    classes = np.concatenate([found.class_id for found in by_view])
    is_cut, reach = _cuts(boxes, view_of, views.astype(np.float32))
    compared_classes = np.zeros_like(classes) if is_agnostic else classes
    first, second = _likely_pairs(np.where(is_cut, reach, _clipped(boxes, reach)), compared_classes, reach)
    groups = sorted(_groups(first, second, view_of), key=lambda group: -scores[group].max())

    merged = np.empty((len(groups), 4), np.float32)
    is_pieced = np.zeros(len(groups), bool)
    for row, group in enumerate(groups):
        uncut = group[~is_cut[group].any(axis=1)]
        if len(uncut):
            merged[row] = np.average(boxes[uncut], axis=0, weights=scores[uncut])
        else:
            merged[row] = *boxes[group, :2].min(axis=0), *boxes[group, 2:].max(axis=0)
            is_pieced[row] = True
    best = [group[scores[group].argmax()] for group in groups]
    return with_rows(by_view[0], merged, scores[best], classes[best]), is_pieced


def _cuts(boxes: Floats, view_of: Indices, views: Floats) -> tuple[NDArray[np.bool_], Floats]:
    """Which sides of each box a seam cuts, and how far the box may reach. `view_of` is its row in `views`."""
    is_seam = views != views[0]
    margins = _CUT * _sides(views)
    is_cut = is_seam[view_of] & ((views[view_of] - boxes) * _OUTWARD < margins[view_of])
    # A cut box is taken to go on a little past its seam, so that even tiles with no overlap share a strip.
    return is_cut, np.where(is_seam, views + _OUTWARD * margins, views)[view_of]


def _is_in_full_view(box: Floats, tiles: Indices, picture: Indices) -> bool:
    """Whether one of the tiles shows all of the box, clear of its seams."""
    is_clear = (tiles - box) * _OUTWARD >= _CLEAR * _sides(tiles)
    return bool((is_clear | (tiles == picture)).all(axis=1).any())


def _lies_inside(box: Floats, others: Floats) -> bool:
    """Whether one of the other boxes holds the box, or nearly all of it."""
    return bool((_area(_clipped(others, box[None])) >= _INSIDE * _area(box[None])).any())


def _sides(views: Floats | Indices) -> Floats:
    return np.tile(views[:, 2:] - views[:, :2], 2).astype(np.float32)


def _likely_pairs(boxes: Floats, classes: Indices, views: Floats) -> tuple[Indices, Indices]:
    """The pairs of one class that agree within what both of their `views` show, the surest first."""
    first, second = overlapping_pairs(from_xyxy(boxes), np.float32(0), None)
    a, b = _clipped(boxes[first], views[second]), _clipped(boxes[second], views[first])
    shared = _area(_clipped(a, b))
    agreement = np.where(classes[first] == classes[second], shared / (_area(a) + _area(b) - shared), 0)
    order = np.argsort(-agreement, kind="stable")[: np.count_nonzero(agreement > _SAME_OBJECT)]
    return first[order], second[order]


def _groups(first: Indices, second: Indices, view_of: Indices) -> list[Indices]:
    """Merge the pairs in turn. A group has one box at most of each view, whose own NMS has told its objects apart."""
    group_of = [{view: row} for row, view in enumerate(view_of.tolist())]
    for a, b in zip(first.tolist(), second.tolist(), strict=True):
        if group_of[a].keys().isdisjoint(group_of[b]):
            merged = group_of[a] | group_of[b]
            for row in merged.values():
                group_of[row] = merged
    return [np.array(list(group.values())) for row, group in enumerate(group_of) if row == min(group.values())]


def _clipped(boxes: Floats, bounds: Floats) -> Floats:
    return boxes.clip(np.tile(bounds[:, :2], 2), np.tile(bounds[:, 2:], 2))


def _area(boxes: Floats) -> Floats:
    return (boxes[:, 2:] - boxes[:, :2]).prod(axis=1)
