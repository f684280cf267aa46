"""How much boxes overlap (IoU), and the non-maximum suppression (NMS) that keeps one box for each object.

A box is its centre x, centre y, width and height along the last dimension. The other dimensions broadcast, so
`iou(a[:, None], b)` compares every pair. Losses, NMS, scoring and anchors all use these measures of overlap, which
take NumPy arrays or torch tensors. NMS and the conversions take NumPy arrays.
"""

import sys
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from .types import Floats, Indices

if TYPE_CHECKING:
    from torch import Tensor

Array = TypeVar("Array", Floats, "Tensor")

_TINY = 1e-30  # two boxes with no area have an IoU of 0, not of 0 / 0
_BLOCK = 128  # boxes compared with their neighbours at a time, which bounds the memory


class Candidates(NamedTuple):
    """One picture's boxes before NMS. A box is its centre x, centre y, width and height, relative to the picture."""

    boxes: Floats  # (n, 4)
    scores: Floats  # (n, classes), with 0 for a score that is too low
    objectness: Floats  # (n,)


class Survivors(NamedTuple):
    """What NMS kept of one picture's candidates: a row, a class, corners and a score for each, best first."""

    candidates: Candidates
    rows: Indices
    classes: Indices
    xyxy: Floats  # in the picture's pixels
    scores: Floats


def as_xyxy(boxes: NDArray[Any]) -> NDArray[Any]:
    """Turn centres and sizes into left, top, right and bottom."""
    centres = boxes[..., :2]
    halves = boxes[..., 2:] / 2
    return np.concatenate([centres - halves, centres + halves], axis=-1)


def from_xyxy(xyxy: NDArray[Any]) -> NDArray[Any]:
    """Turn left, top, right and bottom into centres and sizes."""
    low, high = xyxy[..., :2], xyxy[..., 2:]
    return np.concatenate([(low + high) / 2, high - low], axis=-1)


def iou(a: Array, b: Array) -> Array:
    """The area that two boxes share, over the area that they cover together (box_iou)."""
    shared, union = intersection_and_union(a, b)
    return shared / union.clip(min=_TINY)


def shape_iou(a: Array, b: Array) -> Array:
    """The IoU of two (..., 2) widths and heights, as if the boxes had one centre. Anchors are compared so."""
    smaller = _library(a).minimum(a, b)
    shared = smaller[..., 0] * smaller[..., 1]
    return shared / (a[..., 0] * a[..., 1] + b[..., 0] * b[..., 1] - shared).clip(min=_TINY)


def intersection_and_union(a: Array, b: Array) -> tuple[Array, Array]:
    xp = _library(a)
    a_left, a_top, a_right, a_bottom = _edges(a)
    b_left, b_top, b_right, b_bottom = _edges(b)
    width = (xp.minimum(a_right, b_right) - xp.maximum(a_left, b_left)).clip(min=0)
    height = (xp.minimum(a_bottom, b_bottom) - xp.maximum(a_top, b_top)).clip(min=0)
    shared = width * height
    return shared, a[..., 2] * a[..., 3] + b[..., 2] * b[..., 3] - shared


def enclosing_size(a: Array, b: Array) -> tuple[Array, Array]:
    """The width and height of the smallest box that holds both."""
    xp = _library(a)
    a_left, a_top, a_right, a_bottom = _edges(a)
    b_left, b_top, b_right, b_bottom = _edges(b)
    width = xp.maximum(a_right, b_right) - xp.minimum(a_left, b_left)
    height = xp.maximum(a_bottom, b_bottom) - xp.minimum(a_top, b_top)
    return width, height


def distance_penalty(a: Array, b: Array) -> Array:
    """DIoU's d^2 / c^2, where d is the distance of the centres and c the diagonal of the enclosing box."""
    width, height = enclosing_size(a, b)
    distance: Any = (a[..., 0] - b[..., 0]) ** 2 + (a[..., 1] - b[..., 1]) ** 2
    return distance / (width**2 + height**2)


def _edges(box: Any) -> tuple[Any, Any, Any, Any]:
    """Left, top, right and bottom."""
    x, y = box[..., 0], box[..., 1]
    half_width, half_height = box[..., 2] / 2, box[..., 3] / 2
    return x - half_width, y - half_height, x + half_width, y + half_height


def _library(array: object) -> Any:
    """NumPy or torch. Whoever passes a tensor has imported torch, so this module never has to."""
    return np if isinstance(array, np.ndarray) else sys.modules["torch"]


def non_max_suppression(
    boxes: Floats, scores: Floats, thresh: float, nms: float, exponent: float | None
) -> tuple[Indices, Indices]:
    """Darknet's NMS (do_nms_sort, diounms_sort). Gives the row in `boxes` and the class of each survivor, best first.

    Of the boxes of one class, the best is kept and those that overlap it too much are dropped, and so on down the
    scores. The result here is that of this loop, but it is found with a few operations on whole arrays.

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
        overlap = overlaps[a, b]
        a, b = a + start, b + start
        if exponent is not None:
            overlap -= distance_penalty(boxes[a], boxes[b]) ** exponent
        pairs.append(np.stack([a, b])[:, overlap > limit])
    first, second = np.sort(order[np.concatenate(pairs, axis=1)], axis=0)
    return first, second


def labels_in_window(labels: Floats, corner: NDArray[np.floating], size: NDArray[np.floating]) -> Floats:
    """(n, 5) labels as a window of their picture shows them. Its `corner` and `size` are relative to the picture too.

    An object is dropped if under 30% of it shows, since a sliver of it would teach the wrong thing.
    """
    xyxy = (as_xyxy(labels[:, 1:]) - np.tile(corner, 2)) / np.tile(size, 2)
    shown = from_xyxy(xyxy.clip(0, 1))
    is_kept = shown[:, 2:].prod(1) > 0.3 * (labels[:, 3:] / size).prod(1)
    return np.hstack([labels[:, :1], shown])[is_kept].astype(np.float32)
