"""Which predictions of a [yolo] or [Gaussian_yolo] head learn which truths (process_batch in C's yolo_layer.c).

A prediction is a positive if a truth is assigned to it. Otherwise it is ignored if it overlaps some truth well all the
same, and a negative if not. Boxes are centre x, centre y, width and height, as shares of the input.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from ...ops.boxes import centred, overlap
from ...ops.iou import shape_iou
from ..heads.grid import constant, relative
from ..heads.pairs import Pairs
from ..heads.predictions import Predictions
from ..heads.truth import Truth
from .spec import MaskedHead

CLASS_THRESH = 0.25  # fixed in C, whatever the cfg says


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
    positives = by_anchor = assign_anchors(spec, predictions, truth, points)
    best_iou, nearest = truth.nearest(predictions.boxes)
    is_ignored = (best_iou > spec.ignore_thresh) & (predictions.classes.amax(-1, keepdim=True) > CLASS_THRESH)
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

    is_match = shape_iou(anchors, sizes).argmax(-1, keepdim=True) == mask  # (N, T, A)
    if spec.iou_thresh < 1:
        is_match |= overlap(centred(anchors[mask]), centred(sizes), spec.iou_thresh_kind) > spec.iou_thresh
    numbers = predictions.in_cell_of(points)  # (N, T, A)
    return Pairs(truth.repeated(len(mask)).where(is_match.flatten(1)), numbers.flatten(1), predictions.boxes.shape[1])
