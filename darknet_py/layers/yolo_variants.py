"""The loss of [Gaussian_yolo] (arXiv 1904.04620), which predicts an uncertainty for each of a box's four entries.

Assignment, objectness and classes are those of [yolo], and so are the shapes and the box convention: see loss.py. The
C source is forward_gaussian_yolo_layer.

The deltas of self-adversarial training (YOLOv4, section 3.4), which point away from the objects that a head finds.

They use no truths, and they change the picture, not the weights. In C they are the branch for `net.adversarial` in
process_batch and forward_gaussian_yolo_layer. The shapes and the box convention are those of loss.py.
"""

import math

import torch
from torch import Tensor

from ..sections.heads import GaussianYolo, MaskedHead
from . import yolo_loss as rare_keys
from .box_losses import overlap_delta
from .head import Predictions
from .truth import Pairs, Truth, squared_parts
from .yolo_loss import CLASS_THRESH, Assignment, assign, averaged, class_delta, clipped, objectness_delta, size_weight

_SIGMA_MARGIN = 0.3  # C adds it to an uncertainty in some terms, and not in others


def gaussian_loss(spec: GaussianYolo, predictions: Predictions, truth: Truth) -> tuple[Tensor, Tensor]:
    """The (N, K, 8 + 1 + C) delta, and the parts of the cost that C prints, which is sum(delta^2)."""
    assignment = assign(spec, predictions, truth, points=_point(spec, truth.boxes))
    box = gaussian_box_delta(spec, predictions, assignment.positives)
    objectness = objectness_delta(spec, predictions.objectness, assignment)
    if spec.objectness_smooth:
        objectness, classes = _smooth_deltas(spec, predictions, assignment, objectness)
    else:
        classes = class_delta(spec, predictions.classes, assignment.positives)
    delta = torch.cat([averaged(box, classes), objectness, classes], dim=-1)
    return delta, squared_parts(delta, spec.classes)


def gaussian_box_delta(spec: GaussianYolo, predictions: Predictions, positives: Pairs) -> Tensor:
    """Raise the likelihood of each target under a Gaussian whose mean and uncertainty sigma the positive predicts.

        z = (target - mean) / sigma
        density = exp(-z^2 / 2) / (sqrt(2 * pi) * (sigma + 0.3))
        k = (2 - w * h) / 2 * density / (density + 1e-9)

        delta of the mean = iou_normalizer * k * z / sigma
        delta of sigma    = uc_normalizer * k * (z^2 / sigma - 1 / (sigma + 0.3))

    The targets are those of [yolo]'s squared error. An IoU loss replaces only the means' deltas, and max_delta limits
    every kind (delta_gaussian_yolo_box). The result is (N, K, 8), with each mean followed by its sigma.
    """
    truths, entries = positives.truth.boxes, positives.gather(predictions.box_entries)
    means, sigmas = entries[..., 0::2], entries[..., 1::2]
    offsets, ratios = predictions.encode(_point(spec, truths), truths[..., 2:], positives.numbers)
    z = (torch.cat([offsets, ratios.log()], dim=-1) - means) / sigmas
    density = (-(z**2) / 2).exp() / (math.sqrt(2 * math.pi) * (sigmas + _SIGMA_MARGIN))
    k = size_weight(truths) / 2 * density / (density + 1e-9)

    d_sigmas = k * (z**2 / sigmas - 1 / (sigmas + _SIGMA_MARGIN))
    if spec.iou_loss == "mse":
        d_means = k * z / sigmas
    else:
        d_box = overlap_delta(positives.gather(predictions.boxes), truths, spec.iou_loss)
        d_means = torch.cat([_point(spec, d_box), d_box[..., 2:] * means[..., 2:].exp()], dim=-1)
    weight = spec.iou_normalizer * rare_keys.class_weight(spec, positives.truth.classes)
    delta = torch.stack([weight * d_means, spec.uc_normalizer * d_sigmas], dim=-1).flatten(-2)
    return positives.sum(clipped(delta, spec.max_delta))


def _point(spec: GaussianYolo, boxes: Tensor) -> Tensor:
    """The (..., 2) point of a box that the head predicts: by yolo_point, its centre or one of two corners."""
    return boxes[..., :2] - spec.to_centre * boxes[..., 2:]


def _smooth_deltas(
    spec: GaussianYolo, predictions: Predictions, assignment: Assignment, plain: Tensor
) -> tuple[Tensor, Tensor]:
    """The objectness and class deltas with objectness_smooth, from the `plain` objectness delta.

    A prediction that is ignored or above truth_thresh has the objectness target IoU^2, unless it is an anchor's
    positive. An ignored one also learns the class of its nearest truth. C's [yolo] does both differently.
    """
    best_iou, is_ignored = assignment.best_iou, assignment.is_ignored
    is_smooth = (is_ignored | assignment.positives.is_paired) & ~assignment.by_anchor.is_paired
    objectness = torch.where(is_smooth, spec.obj_normalizer * (best_iou**2 - predictions.objectness), plain)
    ignored = Pairs.one_each(assignment.nearest.where(is_ignored[..., 0]))
    classes = class_delta(spec, predictions.classes, ignored.followed_by(assignment.positives))
    return objectness, rare_keys.smooth_class_delta(spec, predictions.classes, assignment, classes)


def adversarial_delta(spec: MaskedHead, predictions: Predictions, misleads: bool) -> Tensor:
    """The (N, K, entries) delta that hides objects. A class is *found* if objectness o times its p exceeds 0.25.

        objectness:      -obj_normalizer * o
        a found class:   -p

    [yolo] also `misleads` a prediction that has found some class, which [Gaussian_yolo] does not:

        another class:   1 - p
        box entries:     -entries

    All are multiplied by sqrt(w * h) of the predicted box, so that large objects are attacked more.
    """
    p = predictions.classes
    is_found = p * predictions.objectness > CLASS_THRESH
    if misleads:
        has_object = is_found.any(-1, keepdim=True)
        box, classes = -predictions.box_entries * has_object, torch.where(is_found, -p, 1 - p) * has_object
    else:
        box, classes = torch.zeros_like(predictions.box_entries), -p * is_found
    delta = torch.cat([box, -spec.obj_normalizer * predictions.objectness, classes], dim=-1)
    return delta * predictions.boxes[..., 2:].prod(-1, keepdim=True).sqrt()
