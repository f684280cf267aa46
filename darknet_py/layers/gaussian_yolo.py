"""[Gaussian_yolo] (arXiv 1904.04620), a [yolo] that predicts an uncertainty for each of a box's four entries.

The assignment, the objectness and the classes are learned as in yolo_loss.py, whose shapes and words hold here too. The
C source is forward_gaussian_yolo_layer.
"""

import math
from dataclasses import replace

import torch
from torch import Tensor

from ..base.types import Size
from ..sections import heads as specs
from . import yolo_loss
from .box_losses import overlap_delta
from .head import Predictions, relative
from .truth import Pairs, Truth, squared_parts
from .yolo import Yolo

_SIGMA_MARGIN = 0.3  # C adds it to an uncertainty in some terms, and not in others


class GaussianYolo(Yolo):
    """As [yolo], but each of tx, ty, tw and th is a mean, and is followed by its uncertainty."""

    spec: specs.GaussianYolo  # type: ignore[assignment]

    def activated(self, predictions: Tensor) -> Tensor:
        """The means are activated as [yolo]'s box entries are. Every other entry goes through the logistic."""
        means = torch.cat([self.offsets(predictions[..., 0:4:2]), predictions[..., 4:8:2]], dim=-1)
        box = torch.stack([means, predictions[..., 1:8:2].sigmoid()], dim=-1).flatten(-2)
        return torch.cat([box, predictions[..., 8:].sigmoid()], dim=-1)

    def boxes(self, activated: Tensor, cells: Tensor, anchors: Tensor, grid: Size, size: Size) -> Tensor:
        """As [yolo] decodes them, except that with yolo_point the cell predicts a corner in place of the centre."""
        point = relative(cells + activated[..., 0:4:2], grid)
        wh = relative(activated[..., 4:8:2].exp() * anchors, size)
        centre = point + self.spec.to_centre * wh if self.spec.to_centre else point
        return torch.cat([centre, wh], dim=-1)

    def scores(self, activated: Tensor) -> Tensor:
        """(..., classes): score = objectness * the class's probability * (1 - the mean of the four uncertainties)."""
        certainty = 1 - activated[..., 1:8:2].mean(-1, keepdim=True)
        return activated[..., 8:9] * activated[..., 9:] * certainty

    def logistic(self, logits: Tensor) -> Tensor:
        return logits.sigmoid()

    def loss(self, mask: tuple[int, ...], predictions: Predictions, truth: Truth) -> tuple[Tensor, Tensor]:
        return gaussian_loss(replace(self.spec, mask=mask), predictions, truth)


def gaussian_loss(spec: specs.GaussianYolo, predictions: Predictions, truth: Truth) -> tuple[Tensor, Tensor]:
    """The (N, K, 8 + 1 + C) delta, and the parts of the cost that C prints, which is sum(delta^2)."""
    assignment = yolo_loss.assign(spec, predictions, truth, points=_point(spec, truth.boxes))
    box = gaussian_box_delta(spec, predictions, assignment.positives)
    objectness = yolo_loss.objectness_delta(spec, predictions.objectness, assignment)
    if spec.objectness_smooth:
        objectness, classes = _smooth_deltas(spec, predictions, assignment, objectness)
    else:
        classes = yolo_loss.class_delta(spec, predictions.classes, assignment.positives)
    delta = torch.cat([yolo_loss.averaged(box, classes), objectness, classes], dim=-1)
    return delta, squared_parts(delta, spec.classes)


def gaussian_box_delta(spec: specs.GaussianYolo, predictions: Predictions, positives: Pairs) -> Tensor:
    """Raise the likelihood of each target under a Gaussian whose mean and uncertainty sigma the positive predicts.

        z = (target - mean) / sigma
        density = exp(-z^2 / 2) / (sqrt(2 * pi) * (sigma + 0.3))
        k = (2 - w * h) / 2 * density / (density + 1e-9)

        delta of the mean = iou_normalizer * k * z / sigma
        delta of sigma    = uc_normalizer * k * (z^2 / sigma - 1 / (sigma + 0.3))

    The targets are those of [yolo]'s squared error. An IoU loss replaces only the means' deltas, and max_delta limits
    every kind (delta_gaussian_yolo_box). The result is (N, K, 8), with each mean followed by its sigma.
    """
    truths = positives.truth.boxes
    entries = positives.gather(predictions.box_entries)
    means = entries[..., 0::2]
    sigmas = entries[..., 1::2]
    offsets, ratios = predictions.encode(_point(spec, truths), truths[..., 2:], positives.numbers)
    z = (torch.cat([offsets, ratios.log()], dim=-1) - means) / sigmas
    density = (-(z**2) / 2).exp() / (math.sqrt(2 * math.pi) * (sigmas + _SIGMA_MARGIN))
    k = yolo_loss.size_weight(truths) / 2 * density / (density + 1e-9)

    d_sigmas = k * (z**2 / sigmas - 1 / (sigmas + _SIGMA_MARGIN))
    if spec.iou_loss == "mse":
        d_means = k * z / sigmas
    else:
        d_box = overlap_delta(positives.gather(predictions.boxes), truths, spec.iou_loss)
        d_means = torch.cat([_point(spec, d_box), d_box[..., 2:] * means[..., 2:].exp()], dim=-1)
    weight = spec.iou_normalizer * yolo_loss.class_weight(spec, positives.truth.classes)
    delta = torch.stack([weight * d_means, spec.uc_normalizer * d_sigmas], dim=-1).flatten(-2)
    return positives.sum(yolo_loss.clipped(delta, spec.max_delta))


def _point(spec: specs.GaussianYolo, boxes: Tensor) -> Tensor:
    """The (..., 2) point of a box that the head predicts: by yolo_point, its centre or one of two corners."""
    return boxes[..., :2] - spec.to_centre * boxes[..., 2:]


def _smooth_deltas(
    spec: specs.GaussianYolo, predictions: Predictions, assignment: yolo_loss.Assignment, plain: Tensor
) -> tuple[Tensor, Tensor]:
    """The objectness and class deltas with objectness_smooth, from the `plain` objectness delta.

    A prediction that is ignored or above truth_thresh has the objectness target IoU^2, unless it is an anchor's
    positive. An ignored one also learns the class of its nearest truth. C's [yolo] does both differently.
    """
    is_ignored = assignment.is_ignored
    is_smooth = (is_ignored | assignment.positives.is_paired) & ~assignment.by_anchor.is_paired
    smooth = spec.obj_normalizer * (assignment.best_iou**2 - predictions.objectness)
    objectness = torch.where(is_smooth, smooth, plain)
    ignored = Pairs.one_each(assignment.nearest.where(is_ignored[..., 0]))
    classes = yolo_loss.class_delta(spec, predictions.classes, ignored.followed_by(assignment.positives))
    return objectness, yolo_loss.smooth_class_delta(spec, predictions.classes, assignment, classes)
