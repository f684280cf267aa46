"""Joining what overlapping views of one picture found, so that each object has one box. C has nothing like it.

A view is a tile, or the whole picture. Plain NMS would not do: a tile's edge cuts an object, and the piece has a low
IoU with the whole box. So two boxes are compared only within the area that both of their views show. There, two
sightings of one object agree, however they were cut.

Boxes and views are (n, 4) of left, top, right and bottom, in the picture's pixels.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..base.types import Floats, Indices
from .nms import overlapping_pairs

_SAME_OBJECT = 0.45  # the IoU, within what both views show, past which two boxes are of one object
_CUT = 0.02  # of a view's side. A box that ends this near to a seam is taken to be cut by it
_CLEAR = 0.05  # and one that stays this far from the seams is in full view
_INSIDE = 0.9  # a box with this share of its area in another lies inside it
_OUTWARD = np.array([-1, -1, 1, 1], np.float32)


class Joined(NamedTuple):
    """A row for each object, best first."""

    rows: Indices  # of its best sighting
    boxes: Floats
    is_pieced: NDArray[np.bool_]  # whether every sighting was cut, so that the box is only what holds the pieces


def join_views(boxes: Floats, scores: Floats, classes: Indices, view_of: Indices, views: Floats) -> Joined:
    """Join the sightings of each object. `view_of` is each box's row in `views`, whose first is the whole picture."""
    is_seam = views != views[0]
    margins = _CUT * _sides(views)
    is_cut = is_seam[view_of] & ((views[view_of] - boxes) * _OUTWARD < margins[view_of])
    # A cut box is taken to go on a little past its seam, so that even tiles with no overlap share a strip.
    reach = (views + _OUTWARD * margins * is_seam)[view_of]
    first, second = _likely_pairs(np.where(is_cut, reach, _clipped(boxes, reach)), classes, reach)

    groups = sorted(_groups(first, second, view_of), key=lambda group: -scores[group].max())
    joined = Joined(np.empty(len(groups), np.intp), np.empty((len(groups), 4), np.float32), np.empty(len(groups), bool))
    for row, group in enumerate(groups):
        uncut = group[~is_cut[group].any(axis=1)]
        joined.rows[row], joined.is_pieced[row] = group[scores[group].argmax()], not len(uncut)
        if len(uncut):
            joined.boxes[row] = np.average(boxes[uncut], axis=0, weights=scores[uncut])
        else:
            joined.boxes[row] = *boxes[group, :2].min(axis=0), *boxes[group, 2:].max(axis=0)
    return joined


def is_in_full_view(box: Floats, tiles: Indices, picture: Indices) -> bool:
    """Whether one of the tiles shows all of the box, clear of its seams."""
    is_clear = (tiles - box) * _OUTWARD >= _CLEAR * _sides(tiles)
    return bool((is_clear | (tiles == picture)).all(axis=1).any())


def lies_inside(box: Floats, others: Floats) -> bool:
    """Whether one of the other boxes holds the box, or nearly all of it."""
    return bool((_area(_clipped(others, box[None])) >= _INSIDE * _area(box[None])).any())


def _sides(views: Floats | Indices) -> Floats:
    return np.tile(views[:, 2:] - views[:, :2], 2).astype(np.float32)


def _likely_pairs(boxes: Floats, classes: Indices, views: Floats) -> tuple[Indices, Indices]:
    """The pairs of one class that agree within what both of their `views` show, the surest first."""
    centred = np.hstack([(boxes[:, :2] + boxes[:, 2:]) / 2, boxes[:, 2:] - boxes[:, :2]])
    first, second = overlapping_pairs(centred, np.float32(0), None)
    a, b = _clipped(boxes[first], views[second]), _clipped(boxes[second], views[first])
    shared = _area(_clipped(a, b))
    agreement = shared / (_area(a) + _area(b) - shared) * (classes[first] == classes[second])
    order = np.argsort(-agreement, kind="stable")[: np.count_nonzero(agreement > _SAME_OBJECT)]
    return first[order], second[order]


def _groups(first: Indices, second: Indices, view_of: Indices) -> list[Indices]:
    """Join the pairs in turn. A group has one box at most of each view, whose own NMS has told its objects apart."""
    group_of = [{view: row} for row, view in enumerate(view_of.tolist())]
    for a, b in zip(first.tolist(), second.tolist(), strict=True):
        if group_of[a].keys().isdisjoint(group_of[b]):
            joined = group_of[a] | group_of[b]
            for row in joined.values():
                group_of[row] = joined
    return [np.array(list(group.values())) for row, group in enumerate(group_of) if row == min(group.values())]


def _clipped(boxes: Floats, bounds: Floats) -> Floats:
    return boxes.clip(np.tile(bounds[:, :2], 2), np.tile(bounds[:, 2:], 2))


def _area(boxes: Floats) -> Floats:
    return (boxes[:, 2:] - boxes[:, :2]).prod(axis=1)
