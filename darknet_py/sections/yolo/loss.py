"""The loss of [yolo], the head of YOLOv3 (arXiv 1804.02767) and YOLOv4 (arXiv 2004.10934).

Darknet differentiates no loss. It writes a *delta* for each value that the head receives: the direction in which that
value should move, which stands for minus the gradient. docs/how-yolo-works.md derives the equations below.

There are N pictures, K predictions in each, and C classes. Boxes are centre x, centre y, width and height, as shares
of the input. A network's heads come as one wherever their keys allow: K then counts the predictions of them all, and
`spec.mask` has all their anchors. The C source is forward_yolo_layer and process_batch.
"""

import torch
from torch import Tensor

from ...ops.boxes import overlap, overlap_delta
from ..heads.classes import one_hot
from ..heads.cost import squared_parts
from ..heads.pairs import Pairs
from ..heads.predictions import Predictions
from ..heads.truth import Truth
from . import rare_keys
from .assignment import Assignment, assign
from .spec import MaskedHead, Yolo


def yolo_loss(spec: Yolo, predictions: Predictions, truth: Truth) -> tuple[Tensor, Tensor]:
    """The (N, K, 4 + 1 + C) delta, and the three parts of the cost that C prints."""
    assignment = assign(spec, predictions, truth, points=truth.boxes[..., :2])
    box = box_delta(spec, predictions, assignment.positives)
    objectness = objectness_delta(spec, predictions.objectness, assignment)
    classes = class_delta(spec, predictions.classes, assignment.positives, focal_loss=spec.focal_loss)
    if spec.objectness_smooth:
        objectness = rare_keys.smooth_objectness_delta(spec, predictions.objectness, assignment)
        classes = rare_keys.smooth_class_delta(spec, predictions.classes, assignment, classes)
    if spec.iou_thresh < 1:
        box = averaged(box, classes)
    delta = torch.cat([box, objectness, classes], dim=-1)
    return delta, cost(spec, predictions, assignment.by_anchor, delta)


def objectness_delta(spec: MaskedHead, objectness: Tensor, assignment: Assignment) -> Tensor:
    """Push the (N, K, 1) objectness o toward 1 for a positive and toward 0 for a negative.

        delta = obj_normalizer * (target - o),   or 0 if the prediction is ignored

    No slope of the logistic is missing: target - o is minus the gradient of binary cross-entropy at the logit.
    """
    is_positive = assignment.positives.is_paired
    delta = spec.obj_normalizer * (is_positive.float() - objectness)
    if spec.counters_per_class:
        delta = delta * rare_keys.objectness_weight(spec, assignment.by_anchor)
    return delta.where(is_positive | ~assignment.is_ignored, 0)


def class_delta(spec: MaskedHead, probabilities: Tensor, positives: Pairs, focal_loss: bool = False) -> Tensor:
    """Push a positive's (N, K, C) class probabilities p toward its truths' classes. The others' deltas are 0.

        delta = target - p,   target = y * (1 - label_smooth_eps) + label_smooth_eps / 2

    Here y is 1 for the class of each truth that is assigned to the prediction, and 0 for the other classes. Each class
    has a binary cross-entropy of its own, so a prediction with two truths learns both classes (delta_yolo_class).
    """
    is_own_class = one_hot(positives.truth.classes, spec.classes)
    counts = positives.gather(positives.sum(is_own_class.float()))  # of the prediction's truths, in each class
    target = counts.clamp(max=1) * (1 - spec.label_smooth_eps) + spec.label_smooth_eps / 2
    p = positives.gather(probabilities)
    delta = target - p
    if focal_loss or spec.counters_per_class:
        delta = rare_keys.weighted_class_delta(spec, delta, p, positives.truth.classes, counts, focal_loss)
    return positives.first(delta)  # once for each prediction, however many truths it has


def box_delta(spec: Yolo, predictions: Predictions, positives: Pairs) -> Tensor:
    """Move each positive's box toward its truth, by `iou_loss`. The (N, K, 4) deltas of several truths add up."""
    weight = spec.iou_normalizer * rare_keys.class_weight(spec, positives.truth.classes)
    if spec.iou_loss == "mse":  # max_delta does not limit this kind (delta_yolo_box)
        return positives.sum(weight * squared_error_delta(spec, predictions, positives))
    return positives.sum(clipped(weight * iou_loss_delta(spec, predictions, positives), spec.max_delta))


def squared_error_delta(spec: Yolo, predictions: Predictions, positives: Pairs) -> Tensor:
    """YOLOv3's box loss, as (N, P, 4) for the P pairs. The target is the entries that would decode to the truth.

        delta = (2 - w * h) * (target - entries),   target = (offset in the cell, ln(truth's size / anchor))

    With new_coords, the size's target is sqrt(truth's size / anchor) / 2.
    """
    truths = positives.truth.boxes
    offsets, ratios = predictions.encode(truths[..., :2], truths[..., 2:], positives.numbers)
    target = torch.cat([offsets, ratios.sqrt() / 2 if spec.new_coords else ratios.log()], dim=-1)
    return size_weight(truths) * (target - positives.gather(predictions.box_entries))


def iou_loss_delta(spec: Yolo, predictions: Predictions, positives: Pairs) -> Tensor:
    """YOLOv4's box loss, 1 - overlap(box, truth), as (N, P, 4) for the P pairs. The overlap is IoU, GIoU, DIoU or CIoU.

        delta = (d/dx, d/dy, exp(tw) * d/dw, exp(th) * d/dh) of the overlap

    The chain rule would also bring in the grid, the anchor and the slope of the logistic. C leaves those out, and with
    new_coords it applies no factor at all (delta_yolo_box).
    """
    delta = overlap_delta(positives.gather(predictions.boxes), positives.truth.boxes, spec.iou_loss)
    if spec.new_coords:
        return delta
    return torch.cat([delta[..., :2], delta[..., 2:] * positives.gather(predictions.box_entries[..., 2:]).exp()], -1)


def size_weight(truths: Tensor) -> Tensor:
    """2 - w * h for (..., 4) truths, as (..., 1), so that an error counts up to twice as much in a small box."""
    return 2 - truths[..., 2:].prod(-1, keepdim=True)


def clipped(delta: Tensor, max_delta: float) -> Tensor:
    """Limit a delta to plus or minus `max_delta`. NaN and infinity become 0 (fix_nan_inf)."""
    return delta.nan_to_num(0, 0, 0).clamp(-max_delta, max_delta)


def averaged(box: Tensor, classes: Tensor) -> Tensor:
    """Divide the summed box deltas by the number of classes whose delta is positive.

    That number stands in for the number of truths, so two truths of one class still add up (averages_yolo_deltas).
    """
    return box / (classes > 0).sum(-1, keepdim=True).clamp(min=1)


def cost(spec: Yolo, predictions: Predictions, pairs: Pairs, delta: Tensor) -> Tensor:
    """The number that C prints as the loss, in its three parts. It is not differentiated, and only shows progress.

        mse:       sum(delta^2)
        IoU loss:  obj_normalizer * sum(delta^2 of objectness and classes) + iou_normalizer * mean(1 - IoU of a pair)

    Each head adds a mean of its own. C takes GIoU here for iou_loss=giou, but plain IoU for diou and ciou
    (forward_yolo_layer).
    """
    squares = squared_parts(delta, spec.classes)
    if spec.iou_loss == "mse" or not spec.show_details:
        return squares
    truth = pairs.truth
    overlaps = overlap(pairs.gather(predictions.boxes), truth.boxes, "giou" if spec.iou_loss == "giou" else "iou")
    is_counted = predictions.head_of(pairs.numbers) & truth.is_real[..., None]  # (N, P, heads)
    iou_loss = ((1 - overlaps[..., None]).where(is_counted, 0).sum((0, 1)) / is_counted.sum((0, 1)).clamp(min=1)).sum()
    return torch.cat([spec.iou_normalizer * iou_loss[None], spec.obj_normalizer * squares[1:]])
