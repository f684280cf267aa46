"""Darknet's non-maximum suppression (NMS): greedy, for each class, across all heads (do_nms_sort, diounms_sort).

Of the boxes of one class, the best is kept and those that overlap it too much are dropped, and so on down the scores.
The result here is that of this loop, but it is found with a few operations on whole arrays.
"""

import numpy as np
from numpy.typing import NDArray

from ..base.types import Floats, Indices
from .iou import distance_penalty, iou

_BLOCK = 128  # boxes compared with their neighbours at a time, which bounds the memory


def non_max_suppression(
    boxes: Floats, scores: Floats, thresh: float, nms: float, exponent: float | None
) -> tuple[Indices, Indices]:
    """The row in `boxes` and the class of each detection, best first.

    `boxes` is (n, 4) of centre x, centre y, width and height, and `scores` is (n, classes). A score must exceed
    `thresh`. A box is suppressed by a better one that overlaps it by more than `nms`, unless `nms` is 0. With an
    `exponent` this is DIoU-NMS, where the overlap is IoU - distance_penalty ** exponent.
    """
    is_alive = scores > np.float32(thresh)
    candidates = np.flatnonzero(is_alive.any(axis=1))
    is_alive = np.ascontiguousarray(is_alive[candidates].T)  # (classes, candidates)
    if nms:
        first, second = overlapping_pairs(boxes[candidates], np.float32(nms), exponent)
        if len(first):
            for label in np.flatnonzero(is_alive.sum(axis=1) > 1):
                _suppress(is_alive[label], scores[candidates, label], first, second)
    kept, labels = np.nonzero(is_alive.T)
    order = np.argsort(-scores[candidates[kept], labels], kind="stable")
    return candidates[kept[order]], labels[order]


def agnostic_suppression(
    boxes: Floats, scores: Floats, thresh: float, nms: float, exponent: float | None
) -> tuple[Indices, Indices]:
    """NMS across classes, which C does not have. Each box keeps its best class, and competes with all the others."""
    rows, _ = non_max_suppression(boxes, scores.max(axis=1, keepdims=True), thresh, nms, exponent)
    return rows, scores[rows].argmax(axis=1)


def _suppress(is_alive: NDArray[np.bool_], scores: Floats, first: Indices, second: Indices) -> None:
    """Clear `is_alive` for one class's suppressed boxes, given the pairs of boxes that overlap too much.

    It goes in rounds. A box that no better one overlaps is sure to stay, so it removes the worse ones that it overlaps.
    """
    are_rivals = is_alive[first] & is_alive[second]
    first, second = first[are_rivals], second[are_rivals]
    first_wins = scores[first] >= scores[second]
    better, worse = np.where(first_wins, first, second), np.where(first_wins, second, first)
    while len(better):
        is_contested = np.zeros_like(is_alive)
        is_contested[worse] = True
        is_alive[worse[~is_contested[better]]] = False
        is_undecided = is_alive[better] & is_alive[worse]
        better, worse = better[is_undecided], worse[is_undecided]


def overlapping_pairs(boxes: Floats, limit: np.float32, exponent: float | None) -> tuple[Indices, Indices]:
    """Every pair of boxes that overlaps by more than `limit`, with the lower index first. All classes share them.

    The boxes are swept from left to right, so each is compared only with those that start before it ends.
    """
    left = boxes[:, 0] - boxes[:, 2] / 2
    order = np.argsort(left)
    boxes, left = np.asfortranarray(boxes[order]), left[order]
    # To overlap a box by more than `limit`, a later one must start at least that share of its width before its end.
    reach = left + (1 - np.float32(0.999) * limit) * boxes[:, 2]
    pairs = [np.empty((2, 0), np.intp)]
    for start in range(0, len(boxes), _BLOCK):
        block = slice(start, start + _BLOCK)
        end = np.searchsorted(left, reach[block].max(), side="right")
        with np.errstate(invalid="ignore"):
            overlaps = iou(boxes[block, None], boxes[start:end])
        a, b = np.nonzero(overlaps > limit)
        a, b = a[a < b], b[a < b]
        overlap, a, b = overlaps[a, b], a + start, b + start
        if exponent is not None:
            overlap -= distance_penalty(boxes[a], boxes[b]) ** exponent
        pairs.append(np.stack([a, b])[:, overlap > limit])
    first, second = np.sort(order[np.concatenate(pairs, axis=1)], axis=0)
    return first, second
