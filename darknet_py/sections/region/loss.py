"""The loss of [region], the head of YOLOv2 and YOLO9000 (arXiv 1612.08242).

A *delta* stands for minus the gradient at a value that the head receives. The box and objectness losses are squared
errors, so unlike [yolo]'s deltas, these include the slope of the logistic.

There are N pictures, K predictions in each, and C classes. Boxes are centre x, centre y, width and height, as shares
of the input. Where two truths share a prediction, the later one replaces the earlier (forward_region_layer).
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from ...ops.iou import iou, shape_iou
from ...ops.word_tree import WordTree
from ..heads.classes import focal_factor, one_hot
from ..heads.cost import squared_parts
from ..heads.grid import relative
from ..heads.pairs import Pairs
from ..heads.predictions import Predictions
from ..heads.truth import Truth
from .spec import Region

_EARLY_PICTURES = 12_800
_EARLY_SCALE = 0.01
_ASSUMED_IOU = 0.3


def region_loss(
    spec: Region, predictions: Predictions, truth: Truth, tree: WordTree | None, seen: int
) -> tuple[Tensor, Tensor]:
    """The (N, K, 4 + 1 + C) delta, and the parts of the cost that C prints, which is sum(delta^2)."""
    positives = assign(spec, predictions, truth)
    best_iou, nearest = truth.nearest(predictions.boxes)
    box = box_delta(spec, predictions, positives, seen)
    objectness = objectness_delta(spec, predictions, positives, best_iou)
    others = _classfix_delta(spec, predictions, best_iou, nearest, tree) if spec.classfix > 0 else 0
    classes = class_delta(spec, predictions, positives, tree, others)
    delta = torch.cat([box, objectness, classes], dim=-1)
    if tree and truth.class_only:
        is_class_only = truth.class_only.is_real[..., None]
        delta = torch.where(is_class_only, class_only_delta(spec, predictions, truth.class_only, tree), delta)
    return delta, squared_parts(delta, spec.classes)


def assign(spec: Region, predictions: Predictions, truth: Truth) -> Pairs:
    """Give each truth one positive: of the A predictions in the cell of its centre, the one of the nearest shape.

        positive = argmax shape_iou(size, truth's size)

    With bias_match the size is that of the prediction's anchor, and without it that of the predicted box.
    """
    [grid] = predictions.grids
    in_cell = grid.in_cell_of(truth.boxes[..., :2])  # (N, T, A)
    if spec.bias_match:
        sizes = relative(grid.anchors, grid.size)
    else:
        sizes = predictions.boxes[:, None, :, 2:].take_along_dim(in_cell[..., None], 2)  # (N, T, A, 2)
    best = shape_iou(sizes, truth.boxes[..., None, 2:]).argmax(-1, keepdim=True)
    return Pairs(truth, in_cell.gather(-1, best)[..., 0], predictions.boxes.shape[1])


def box_delta(spec: Region, predictions: Predictions, positives: Pairs, seen: int) -> Tensor:
    """Move each positive's (N, K, 4) entries toward those that would decode to its truth.

        delta of tx, ty = coord_scale * (offset in the cell - s) * s * (1 - s),   s = logistic(t)
        delta of tw, th = coord_scale * (ln(truth's size / anchor) - t)

    The others' deltas are 0, except for the first 12,800 pictures `seen`. Until then each is pulled toward its anchor,
    in the middle of its cell, with 0.01 in place of coord_scale.
    """
    entries, truths = predictions.box_entries, positives.truth.boxes
    offsets, ratios = predictions.encode(truths[..., :2], truths[..., 2:], positives.numbers)
    others = _EARLY_SCALE * _box_error(entries, offsets=0.5, log_ratios=0) if seen < _EARLY_PICTURES else 0
    return positives.overwrite(others, spec.coord_scale * _box_error(positives.gather(entries), offsets, ratios.log()))


def objectness_delta(spec: Region, predictions: Predictions, positives: Pairs, best_iou: Tensor) -> Tensor:
    """Push the (N, K, 1) objectness o up for a positive, and down for a negative.

        positive:  object_scale * (target - o) * o * (1 - o),   target = IoU with its truth if rescore, else 1
        ignored:   0, where `best_iou`, the highest with any truth, exceeds thresh
        negative:  noobject_scale * (0 - o) * o * (1 - o)

    With classfix=-1 none is ignored, and a negative's target is its best IoU.
    """
    o = predictions.objectness
    if spec.classfix == -1:
        others = spec.noobject_scale * _logistic_error(best_iou, o)
    else:
        others = torch.where(best_iou > spec.thresh, 0, spec.noobject_scale * _logistic_error(0, o))
    target = iou(positives.gather(predictions.boxes), positives.truth.boxes)[..., None] if spec.rescore else 1
    return positives.overwrite(others, spec.object_scale * _logistic_error(target, positives.gather(o)))


def class_delta(
    spec: Region, predictions: Predictions, positives: Pairs, tree: WordTree | None, others: Tensor | float = 0
) -> Tensor:
    """Push each positive's (N, K, C) class probabilities p toward its truth's class. The rest keep `others`.

        delta = class_scale * (y - p),   y = 1 for the true class, else 0

    That is minus the gradient of cross-entropy at the softmax's input. In a WordTree, y is 1 for the class's ancestors
    too, and only their groups of siblings learn (delta_region_class).
    """
    delta, is_learning = _class_error(spec, positives.gather(predictions.classes), positives.truth.classes, tree)
    return positives.overwrite(others, delta, is_learning)


def class_only_delta(spec: Region, predictions: Predictions, truth: Truth, tree: WordTree) -> Tensor:
    """YOLO9000's joint training: the whole (N, K, 4 + 1 + C) delta of pictures that have a class and no box.

        positive = argmax of objectness * the product of p along the tree's path to the class

    Only that prediction learns. It learns the class, and an objectness of at least 0.3, since the paper assumes that
    its box overlaps the object that much. AlexeyAB's code lacks the objectness term.
    """
    count = predictions.boxes.shape[1]
    path = tree.paths[truth.classes].expand(-1, count, -1)  # (N, K, depth), padded with C
    on_path = predictions.classes.gather(-1, path.clamp(max=spec.classes - 1)).where(path < spec.classes, 1)
    scores = predictions.objectness[..., 0] * on_path.prod(-1)
    positives = Pairs(truth, scores.argmax(1, keepdim=True), count)
    objectness = spec.object_scale * _logistic_error(_ASSUMED_IOU, positives.gather(predictions.objectness)).relu()
    classes, _ = _class_error(spec, positives.gather(predictions.classes), truth.classes, tree)
    return positives.sum(F.pad(torch.cat([objectness, classes], dim=-1), (4, 0)))  # the box's deltas are 0


def _classfix_delta(
    spec: Region, predictions: Predictions, best_iou: Tensor, nearest: Truth, tree: WordTree | None
) -> Tensor:
    """With classfix above 0, an ignored prediction learns its nearest truth's class; with 2, times its objectness."""
    delta, _ = _class_error(spec, predictions.classes, nearest.classes, tree)
    return torch.where(best_iou > spec.thresh, delta * predictions.objectness if spec.classfix == 2 else delta, 0)


def _class_error(spec: Region, p: Tensor, classes: Tensor, tree: WordTree | None) -> tuple[Tensor, Tensor | None]:
    """class_scale * (y - p) for (..., C) probabilities. With a tree, also a mask of the classes that learn."""
    y = one_hot(classes, spec.classes).float()
    if tree:
        y = tree.with_ancestors(y)
        is_learning = tree.group_totals(y) > 0
        return torch.where(is_learning, spec.class_scale * (y - p), 0), is_learning
    delta = spec.class_scale * (y - p)
    return delta * focal_factor(p, classes) if spec.focal_loss else delta, None


def _box_error(entries: Tensor, offsets: Tensor | float, log_ratios: Tensor | float) -> Tensor:
    """The two equations of `box_delta` without their scale, for (..., 4) entries."""
    return torch.cat([_logistic_error(offsets, entries[..., :2].sigmoid()), log_ratios - entries[..., 2:]], dim=-1)


def _logistic_error(target: Tensor | float, s: Tensor) -> Tensor:
    """Minus the gradient of (target - s)^2 / 2 at the logit t, where s = logistic(t)."""
    return (target - s) * s * (1 - s)
