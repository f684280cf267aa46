"""Intersection over union (IoU): the one measure of overlap, for losses, NMS, scoring and anchors alike.

A box is its centre x, centre y, width and height along the last dimension. The other dimensions broadcast, so
`iou(a[:, None], b)` compares every pair. Each function takes NumPy arrays or torch tensors, and imports no torch.
"""

import sys
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from ..base.types import Floats

if TYPE_CHECKING:
    from torch import Tensor

Array = TypeVar("Array", Floats, "Tensor")

_TINY = 1e-30  # two boxes with no area have an IoU of 0, not of 0 / 0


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
    xp, (a_left, a_top, a_right, a_bottom), (b_left, b_top, b_right, b_bottom) = _library(a), _edges(a), _edges(b)
    width = (xp.minimum(a_right, b_right) - xp.maximum(a_left, b_left)).clip(min=0)
    height = (xp.minimum(a_bottom, b_bottom) - xp.maximum(a_top, b_top)).clip(min=0)
    shared = width * height
    return shared, a[..., 2] * a[..., 3] + b[..., 2] * b[..., 3] - shared


def enclosing_size(a: Array, b: Array) -> tuple[Array, Array]:
    """The width and height of the smallest box that holds both."""
    xp, (a_left, a_top, a_right, a_bottom), (b_left, b_top, b_right, b_bottom) = _library(a), _edges(a), _edges(b)
    width = xp.maximum(a_right, b_right) - xp.minimum(a_left, b_left)
    return width, xp.maximum(a_bottom, b_bottom) - xp.minimum(a_top, b_top)


def distance_penalty(a: Array, b: Array) -> Array:
    """DIoU's d^2 / c^2, where d is the distance of the centres and c the diagonal of the enclosing box."""
    width, height = enclosing_size(a, b)
    distance: Any = (a[..., 0] - b[..., 0]) ** 2 + (a[..., 1] - b[..., 1]) ** 2
    return distance / (width**2 + height**2)


def _edges(box: Any) -> tuple[Any, Any, Any, Any]:
    """Left, top, right and bottom."""
    x, y, half_width, half_height = box[..., 0], box[..., 1], box[..., 2] / 2, box[..., 3] / 2
    return x - half_width, y - half_height, x + half_width, y + half_height


def _library(array: object) -> Any:
    return np if isinstance(array, np.ndarray) else sys.modules["torch"]
