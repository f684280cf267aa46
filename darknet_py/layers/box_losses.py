"""The IoU family of box losses: how much two boxes overlap, and the direction in which Darknet moves one to raise that.

A box is its centre x, centre y, width and height along the last dimension. The other dimensions broadcast. GIoU is from
arXiv 1902.09630, and DIoU and CIoU are from arXiv 1911.08287.
"""

import math

import torch
from torch import Tensor

from ..base.boxes import distance_penalty, enclosing_size, intersection_and_union, iou

_DISTANCE_EXPONENT = 0.6


def overlap(a: Tensor, b: Tensor, kind: str) -> Tensor:
    """IoU less a penalty that goes on growing as the boxes part, where IoU itself stays at 0.

        giou = IoU - (E - union) / E        E is the area of the smallest box that encloses both
        diou = IoU - (d^2 / c^2)^0.6        d is the distance of the centres, and c the enclosing box's diagonal
        ciou = IoU - d^2 / c^2 - alpha * v  v = (2 / pi * the difference of the boxes' arctan(w / h))^2

    The paper's DIoU has no exponent, but C's has (box_diou).
    """
    plain = iou(a, b)
    if kind == "iou":
        return plain
    if kind == "giou":
        width, height = enclosing_size(a, b)
        _, union = intersection_and_union(a, b)
        return plain - 1 + union / (width * height)
    if kind == "diou":
        return plain - distance_penalty(a, b) ** _DISTANCE_EXPONENT
    v = (2 / math.pi * _angle_between(a, b)) ** 2
    return plain - distance_penalty(a, b) - _alpha(v, plain) * v


def centred(sizes: Tensor) -> Tensor:
    """(..., 2) widths and heights as boxes at the origin, to compare shapes alone."""
    return torch.cat([torch.zeros_like(sizes), sizes], dim=-1)


def overlap_delta(box: Tensor, truth: Tensor, kind: str) -> Tensor:
    """What C takes for the (..., 4) gradient of an overlap with respect to `box` (dx_box_iou).

    With I the intersection, U the union, E the enclosing area, and ' the change as one edge of the box moves outward:

        IoU'   = (U * I' - I * U') / U^2
        GIoU'  = IoU' + (E * U' - U * E') / E^2
        DIoU'  = IoU' + `_distance_delta`
        CIoU'  = DIoU' + `_aspect_delta`

    Autograd would give other numbers, because C's are not the true gradient; each helper says how. C also lets I go
    unclamped for disjoint boxes, so this cannot call `iou`. Plain IoU uses that I, and the others drop IoU' there.
    """
    sizes = box[..., 2:].masked_fill(box[..., 2:] == 0, 1)  # as delta_yolo_box does, to avoid 0 / 0
    box = torch.cat([box[..., :2], sizes], dim=-1)
    edges = _outward_edges(box)
    truth_edges = _outward_edges(truth)
    is_inside = (edges < truth_edges).float()
    is_outside = (edges > truth_edges).float()
    shared_size = torch.minimum(edges, truth_edges).sum(-2)
    hull_size = torch.maximum(edges, truth_edges).sum(-2)  # of the enclosing box
    shared = _area(shared_size)
    union = _area(sizes) + _area(truth[..., 2:]) - shared

    # As an edge moves outward, each area that it bounds grows by the length of that side.
    d_shared = is_inside * _side_lengths(shared_size)
    d_union = _side_lengths(sizes) - d_shared
    d_iou = _by_centre_and_size(((union * d_shared - shared * d_union) / union**2).where(union > 0, 0))
    if kind == "iou":
        return d_iou

    if kind == "giou":
        hull = _area(hull_size)
        d_hull = is_outside * _side_lengths(hull_size)
        d_penalty = _by_centre_and_size((hull * d_union - union * d_hull) / hull**2)
    else:
        d_penalty = _distance_delta(box, truth, hull_size, is_outside)
    if kind == "ciou":
        d_penalty = d_penalty + _aspect_delta(box, truth, (shared / union)[..., 0, 0])
    do_intersect = (shared_size > 0).all(-1, keepdim=True)
    return d_penalty + d_iou.where(do_intersect, 0)


def _distance_delta(box: Tensor, truth: Tensor, hull_size: Tensor, is_outside: Tensor) -> Tensor:
    """C's gradient of -d^2 / c^2. With W the enclosing box's width, and likewise for y and h:

        by x:  2 * (truth's x - x) / c^2 - 2 * W * (dW/dx) * d^2 / c^4
        by w:  2 * W * (dW/dw) * d^2 / c^4

    The second term for x has the wrong sign, as in dx_box_iou.
    """
    offset = truth[..., :2] - box[..., :2]
    c_squared = hull_size.square().sum(-1, keepdim=True)
    by_hull = hull_size * offset.square().sum(-1, keepdim=True) / c_squared**2
    near, far = is_outside.unbind(-2)  # 1 for each edge of the box that is also the enclosing box's
    return torch.cat([2 * (offset / c_squared - (far - near) * by_hull), (far + near) * by_hull], dim=-1)


def _aspect_delta(box: Tensor, truth: Tensor, iou: Tensor) -> Tensor:
    """C's gradient of -alpha * v with alpha held fixed, which is alpha * 8 / pi^2 * angle * (0, 0, h, -w).

    The true one is also divided by w^2 + h^2. The CIoU paper drops that factor on purpose, and so does dx_box_iou.
    """
    angle = _angle_between(box, truth)
    factor = _alpha((2 / math.pi * angle) ** 2, iou) * 8 / math.pi**2 * angle
    return centred(torch.stack([factor * box[..., 3], -factor * box[..., 2]], dim=-1))


def _outward_edges(box: Tensor) -> Tensor:
    """(..., 2, 2) as ((-left, -top), (right, bottom)). Each grows outward, and a column sums to the width or height."""
    centre = box[..., :2]
    half = box[..., 2:] / 2
    return torch.stack([half - centre, half + centre], dim=-2)


def _area(size: Tensor) -> Tensor:
    """Width times height, as (..., 1, 1) to broadcast over the four edges."""
    return size.prod(-1)[..., None, None]


def _side_lengths(size: Tensor) -> Tensor:
    """(..., 1, 2): the left and right sides are as long as the height, and the top and bottom as the width."""
    return size.flip(-1)[..., None, :]


def _by_centre_and_size(by_edge: Tensor) -> Tensor:
    """Turn a (..., 2, 2) gradient by the outward edges into a (..., 4) one by x, y, w and h.

    An edge moves by only half of a change in size. C omits that half, so its size terms are twice the true ones.
    """
    near, far = by_edge.unbind(-2)
    return torch.cat([far - near, far + near], dim=-1)


def _angle_between(box: Tensor, truth: Tensor) -> Tensor:
    """The angle between the boxes' diagonals, which is 0 if their aspect ratios are equal."""
    return (truth[..., 2] / truth[..., 3]).atan() - (box[..., 2] / box[..., 3]).atan()


def _alpha(v: Tensor, iou: Tensor) -> Tensor:
    """CIoU's weight v / (1 - IoU + v), by which the aspect ratio matters more as the overlap improves."""
    return v / (1 - iou + v + 1e-6)
