"""The loss of [yolo], the head of YOLOv3 (arXiv 1804.02767) and YOLOv4 (arXiv 2004.10934).

Darknet differentiates no loss. It writes a *delta* for each value that the head receives: the direction in which that
value should move, which stands for minus the gradient. That takes two steps:

1. Each prediction gets a role. It is a *positive* if a truth is assigned to it. Otherwise it is *ignored* if it
   overlaps some truth well all the same, and a *negative* if not.
2. A positive learns its truth's box and class, and an objectness of 1. A negative learns an objectness of 0.

There are N pictures, each with K predictions, T truths and P pairs of the two, and there are C classes. Boxes are
centre x, centre y, width and height, as shares of the input. A network's heads come as one wherever their keys allow: K
then counts the predictions of them all, and `spec.mask` has all their anchors.

docs/how-yolo-works.md derives the equations. The C source is forward_yolo_layer and process_batch.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..base.boxes import shape_iou
from ..sections.heads import MaskedHead, Yolo
from .box_losses import centred, overlap, overlap_delta
from .head import Predictions, constant, relative
from .truth import Pairs, Truth, focal_factor, one_hot, squared_parts

CLASS_THRESH = 0.25  # fixed in C, whatever the cfg says


def yolo_loss(spec: Yolo, predictions: Predictions, truth: Truth) -> tuple[Tensor, Tensor]:
    """The (N, K, 4 + 1 + C) delta, and the three parts of the cost that C prints."""
    assignment = assign(spec, predictions, truth, points=truth.boxes[..., :2])
    box = box_delta(spec, predictions, assignment.positives)
    objectness = objectness_delta(spec, predictions.objectness, assignment)
    classes = class_delta(spec, predictions.classes, assignment.positives, focal_loss=spec.focal_loss)
    if spec.objectness_smooth:
        objectness = smooth_objectness_delta(spec, predictions.objectness, assignment)
        classes = smooth_class_delta(spec, predictions.classes, assignment, classes)
    if spec.iou_thresh < 1:
        box = averaged(box, classes)
    delta = torch.cat([box, objectness, classes], dim=-1)
    return delta, cost(spec, predictions, assignment.by_anchor, delta)


# Step 1: which predictions learn which truths


@dataclass(frozen=True)
class Assignment:
    """The role of each of the K predictions of N pictures."""

    positives: Pairs
    is_ignored: Tensor  # (N, K, 1); it has no effect on a positive
    by_anchor: Pairs  # the same as `positives`, unless truth_thresh adds to those
    best_iou: Tensor  # (N, K, 1): each predicted box's highest IoU with a truth
    nearest: Truth  # (N, K): the truth that gives it


def assign(spec: MaskedHead, predictions: Predictions, truth: Truth, points: Tensor) -> Assignment:
    """Sort the predictions into positives, ignored ones and negatives.

        positive:  chosen by `assign_anchors`, or best_iou > truth_thresh (off by default)
        ignored:   best_iou > ignore_thresh, and some class has a probability above 0.25

    The test of the classes is not in the YOLOv3 paper. C adds it (compare_yolo_class).
    """
    by_anchor = assign_anchors(spec, predictions, truth, points)
    best_iou, nearest = truth.nearest(predictions.boxes)
    has_a_class = predictions.classes.amax(-1, keepdim=True) > CLASS_THRESH
    is_ignored = (best_iou > spec.ignore_thresh) & has_a_class
    positives = by_anchor
    if spec.truth_thresh < 1:
        by_overlap = Pairs.one_each(nearest.where(best_iou[..., 0] > spec.truth_thresh))
        positives = by_overlap.followed_by(by_anchor)
    return Assignment(positives, is_ignored, by_anchor, best_iou, nearest)


def assign_anchors(spec: MaskedHead, predictions: Predictions, truth: Truth, points: Tensor) -> Pairs:
    """Match each truth to anchors by shape alone, in the cell that holds its point.

        YOLOv3:  the anchor with the highest shape_iou(anchor, truth), of all the heads' anchors
        YOLOv4:  also each anchor with shape_iou(anchor, truth) > iou_thresh

    `points` is (N, T, 2), usually the truths' centres. The predictions have only the A anchors in `mask`, so a truth
    whose best anchor is another gets no pair for it. The result has T * A pairs, of which the matches are real.
    """
    all_anchors = constant(tuple(spec.anchor(index) for index in range(spec.num)), points.device)
    anchors = relative(all_anchors, predictions.size)  # (num, 2)
    mask = constant(tuple(spec.anchor_indices), points.device, torch.long)  # (A,)
    sizes = truth.boxes[..., None, 2:]  # (N, T, 1, 2)

    best_anchor = shape_iou(anchors, sizes).argmax(-1, keepdim=True)  # (N, T, 1)
    is_match = best_anchor == mask  # (N, T, A)
    if spec.iou_thresh < 1:
        is_match |= overlap(centred(anchors[mask]), centred(sizes), spec.iou_thresh_kind) > spec.iou_thresh
    numbers = predictions.in_cell_of(points)  # (N, T, A)
    matched = truth.repeated(len(mask)).where(is_match.flatten(1))
    return Pairs(matched, numbers.flatten(1), predictions.boxes.shape[1])


# Step 2: what they learn


def objectness_delta(spec: MaskedHead, objectness: Tensor, assignment: Assignment) -> Tensor:
    """Push the (N, K, 1) objectness o toward 1 for a positive and toward 0 for a negative.

        delta = obj_normalizer * (target - o),   or 0 if the prediction is ignored

    No slope of the logistic is missing: target - o is minus the gradient of binary cross-entropy at the logit.
    """
    is_positive = assignment.positives.is_paired
    target = is_positive.float()
    delta = spec.obj_normalizer * (target - objectness)
    if spec.counters_per_class:
        delta = delta * objectness_weight(spec, assignment.by_anchor)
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
        delta = weighted_class_delta(spec, delta, p, positives.truth.classes, counts, focal_loss)
    return positives.first(delta)  # once for each prediction, however many truths it has


def box_delta(spec: Yolo, predictions: Predictions, positives: Pairs) -> Tensor:
    """Move each positive's box toward its truth, by `iou_loss`. The (N, K, 4) deltas of several truths add up."""
    weight = spec.iou_normalizer * class_weight(spec, positives.truth.classes)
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
    sizes = ratios.sqrt() / 2 if spec.new_coords else ratios.log()
    target = torch.cat([offsets, sizes], dim=-1)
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
    ratios = positives.gather(predictions.box_entries[..., 2:]).exp()
    return torch.cat([delta[..., :2], delta[..., 2:] * ratios], dim=-1)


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
    kind = "giou" if spec.iou_loss == "giou" else "iou"
    losses = 1 - overlap(pairs.gather(predictions.boxes), truth.boxes, kind)  # (N, P)
    is_own_head = one_hot(predictions.head_of(pairs.numbers), len(predictions.grids))
    is_counted = is_own_head & truth.is_real[..., None]  # (N, P, heads)
    totals = losses[..., None].where(is_counted, 0).sum((0, 1))
    means = totals / is_counted.sum((0, 1)).clamp(min=1)
    return torch.cat([spec.iou_normalizer * means.sum(0, keepdim=True), spec.obj_normalizer * squares[1:]])


# What counters_per_class, focal_loss and objectness_smooth change. YOLOv3 and YOLOv4 use none of these keys.


def class_weight(spec: MaskedHead, classes: Tensor) -> Tensor | float:
    """The (..., 1) weights of truths of these (...) classes. They are all 1 without counters_per_class.

    A class weighs min(count of the commonest class / its own count, max_delta).
    """
    return constant(spec.class_multipliers, classes.device)[classes][..., None] if spec.counters_per_class else 1


def objectness_weight(spec: MaskedHead, pairs: Pairs) -> Tensor:
    """(N, K, 1): the weight of each prediction's last truth, or 1 if it has none."""
    weights = constant(spec.class_multipliers, pairs.numbers.device)
    return pairs.overwrite(1, weights[pairs.truth.classes][..., None])


def weighted_class_delta(
    spec: MaskedHead, delta: Tensor, p: Tensor, classes: Tensor, counts: Tensor, focal_loss: bool
) -> Tensor:
    """The plain (N, P, C) class `delta` with focal loss or class weights, taking each pair as its prediction's first.

        focal_loss:              focal_factor * (y - p) for every class, with y of the first truth alone
        otherwise:               weight * cls_normalizer * delta for the first truth's class, and delta for the others
        a later truth's class:   weight * delta, in place of either

    So cls_normalizer does nothing without counters_per_class, and focal loss skips label smoothing. Both are so in C
    (delta_yolo_class). `counts` says how many of the prediction's truths each class has.
    """
    weighted = delta * constant(spec.class_multipliers, delta.device)
    is_own_class = one_hot(classes, spec.classes)
    if focal_loss:
        first = focal_factor(p, classes) * (is_own_class.float() - p)
    else:
        first = torch.where(is_own_class, weighted * spec.cls_normalizer, delta)
    return torch.where(counts > is_own_class, weighted, first)


def smooth_objectness_delta(spec: MaskedHead, objectness: Tensor, assignment: Assignment) -> Tensor:
    """The (N, K, 1) objectness delta of [yolo] with objectness_smooth, where the target follows the box's best IoU.

        delta = obj_normalizer * (target - o),   target = IoU^2 above truth_thresh, else IoU if ignored, else 0

    C pushes an anchor's positive toward 1 only where that delta is exactly 0. So a positive whose box is still poor is
    pushed down like a negative (process_batch).
    """
    best_iou = assignment.best_iou
    pairs = assignment.by_anchor
    target = best_iou.where(assignment.is_ignored, 0)
    if spec.truth_thresh < 1:
        target = torch.where(best_iou > spec.truth_thresh, best_iou**2, target)
    delta = spec.obj_normalizer * (target - objectness)
    weight = spec.obj_normalizer * class_weight(spec, pairs.truth.classes)
    return delta.where(delta != 0, pairs.first(weight * (1 - pairs.gather(objectness))))


def smooth_class_delta(spec: MaskedHead, probabilities: Tensor, assignment: Assignment, delta: Tensor) -> Tensor:
    """The (N, K, C) class `delta` with objectness_smooth, which changes it only above truth_thresh.

        delta = weight * (IoU^2 - p)   for the class of the nearest truth

    A class that the prediction also learns through its anchor keeps the usual delta, as C writes that one later.
    """
    if spec.truth_thresh >= 1:
        return delta
    best_iou = assignment.best_iou
    classes = assignment.nearest.classes
    pairs = assignment.by_anchor
    is_by_anchor = pairs.sum(one_hot(pairs.truth.classes, spec.classes).float()) > 0
    is_smooth = one_hot(classes, spec.classes) & (best_iou > spec.truth_thresh) & ~is_by_anchor
    return torch.where(is_smooth, class_weight(spec, classes) * (best_iou**2 - probabilities), delta)


# Self-adversarial training (YOLOv4, section 3.4), which uses no truths and changes the picture, not the weights


def adversarial_delta(spec: MaskedHead, predictions: Predictions, misleads: bool) -> Tensor:
    """The (N, K, entries) delta that hides objects. A class is *found* if objectness o times its p exceeds 0.25.

        objectness:      -obj_normalizer * o
        a found class:   -p

    [yolo] also `misleads` a prediction that has found some class, which [Gaussian_yolo] does not:

        another class:   1 - p
        box entries:     -entries

    All are multiplied by sqrt(w * h) of the predicted box, so that large objects are attacked more. In C this is the
    branch for `net.adversarial` in process_batch and forward_gaussian_yolo_layer.
    """
    p = predictions.classes
    is_found = p * predictions.objectness > CLASS_THRESH
    if misleads:
        has_object = is_found.any(-1, keepdim=True)
        box = torch.where(has_object, -predictions.box_entries, 0)
        classes = torch.where(is_found, -p, 1 - p).where(has_object, 0)
    else:
        box = torch.zeros_like(predictions.box_entries)
        classes = torch.where(is_found, -p, 0)
    delta = torch.cat([box, -spec.obj_normalizer * predictions.objectness, classes], dim=-1)
    return delta * predictions.boxes[..., 2:].prod(-1, keepdim=True).sqrt()
