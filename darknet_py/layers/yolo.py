"""Decoding [yolo] and [Gaussian_yolo]: from the raw map to boxes and scores.

A prediction is the entries of one anchor in one cell. Most methods take any number of them, as (..., entries). Boxes
are centre x, centre y, width and height, as shares of the input. The losses are in loss.py and gaussian.py.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import ClassVar, Self, TypeVar

import torch
from torch import Tensor

from ..base.types import Size
from ..sections import heads as specs
from .head import HeadLayer, Predictions, relative
from .truth import Truth
from .yolo_loss import yolo_loss
from .yolo_variants import adversarial_delta, gaussian_loss

MaskedT_co = TypeVar("MaskedT_co", bound=specs.MaskedHead, covariant=True)


class MaskedHead(HeadLayer[MaskedT_co]):
    """What the two heads share. Each predicts with the anchors in its `mask`, which are in pixels of the input."""

    misleads: ClassVar[bool]  # see adversarial_delta
    loss: ClassVar[
        Callable[..., tuple[Tensor, Tensor]]
    ]  # from a spec, predictions and truths to the delta and the cost

    def forward(self, x: Tensor) -> Tensor:
        """C's output buffer: the map (N, anchors * entries, H, W) with each entry activated."""
        by_anchor = x.unflatten(1, (-1, self.spec.entries))
        return self.activated(by_anchor.movedim(2, -1)).movedim(-1, 2).flatten(1, 2)

    def objectness(self, predictions: Tensor) -> Tensor:
        return self.logistic(predictions[..., self.spec.box_entries : self.spec.box_entries + 1])

    @property
    def loss_group(self) -> object:
        return self.spec.without_own_keys()

    @classmethod
    def deltas(
        cls, heads: Sequence[Self], maps: Sequence[Tensor], truth: Truth, size: Size, seen: int
    ) -> tuple[list[Tensor], Tensor]:
        """Take the heads as one head with all their anchors and predictions. C goes through them one by one."""
        as_one = replace(heads[0].spec, mask=tuple(index for head in heads for index in head.spec.anchor_indices))
        predictions = cls._split(heads, maps, size)
        delta, cost = cls.loss(as_one, predictions, truth)
        by_head = delta.split([grid.count for grid in predictions.grids], dim=1)
        return [head._normalized_map(own, x) for head, own, x in zip(heads, by_head, maps, strict=True)], cost

    def adversarial_delta(self, x: Tensor, size: Size, seen: int) -> Tensor:
        return self._normalized_map(adversarial_delta(self.spec, self._split([self], [x], size), self.misleads), x)

    @classmethod
    def _split(cls, heads: Sequence[Self], maps: Sequence[Tensor], size: Size) -> Predictions:
        decoded = [head.every_box(x, size) for head, x in zip(heads, maps, strict=True)]
        activated, boxes = (torch.cat(parts, dim=1) for parts in zip(*decoded, strict=True))
        grids = [head.grid(x) for head, x in zip(heads, maps, strict=True)]
        return Predictions.split(activated, boxes, grids, size, heads[0].spec.classes)

    def _normalized_map(self, delta: Tensor, x: Tensor) -> Tensor:
        """The delta in the shape of `x`, times delta_normalizer, which the cost does not include."""
        return self.as_map(delta if self.spec.delta_normalizer == 1 else delta * self.spec.delta_normalizer, x)

    def logistic(self, logits: Tensor) -> Tensor:
        return logits.sigmoid()

    def offsets(self, logits: Tensor) -> Tensor:
        """Where in its cell a box's centre is, from 0 at one edge to 1 at the other.

            offset = scale_x_y * logistic(t) - (scale_x_y - 1) / 2

        The logistic alone never reaches 0 or 1. YOLOv4 stretches it, so that a centre can lie on an edge.
        """
        scale = self.spec.scale_x_y
        return self.logistic(logits) if scale == 1 else self.logistic(logits) * scale - (scale - 1) / 2


class Yolo(MaskedHead[specs.Yolo]):
    """The head of YOLOv3 and later. A prediction's entries are tx, ty, tw, th, the objectness and the classes."""

    misleads = True
    loss = staticmethod(yolo_loss)

    def logistic(self, logits: Tensor) -> Tensor:
        """With new_coords, the convolution before the head has applied it already (forward_yolo_layer)."""
        return logits if self.spec.new_coords else logits.sigmoid()

    def activated(self, predictions: Tensor) -> Tensor:
        """tx and ty become offsets in the cell, and objectness and classes probabilities. tw and th stay raw."""
        xy, wh, rest = predictions[..., :2], predictions[..., 2:4], predictions[..., 4:]
        return torch.cat([self.offsets(xy), wh, self.logistic(rest)], dim=-1)

    def boxes(self, activated: Tensor, cells: Tensor, anchors: Tensor, grid: Size, size: Size) -> Tensor:
        """Decode (..., 4) boxes, given each one's cell as a column and row, and its anchor (get_yolo_box).

        centre         = (cell + offset) / grid
        width, height  = anchor * exp(t) / size,   or with new_coords   anchor * (2 * t)^2 / size
        """
        xy, wh = activated[..., :2], activated[..., 2:4]
        ratio = 4 * wh * wh if self.spec.new_coords else wh.exp()
        centres = relative(cells + xy, grid)
        in_pixels = ratio * anchors
        sides = relative(in_pixels, size)
        return torch.cat([centres, sides], dim=-1)

    def scores(self, activated: Tensor) -> Tensor:
        """(..., classes): score = objectness * the class's probability."""
        return activated[..., 4:5] * activated[..., 5:]


class GaussianYolo(MaskedHead[specs.GaussianYolo]):
    """As [yolo], but each of tx, ty, tw and th is a mean, and is followed by its uncertainty."""

    misleads = False
    loss = staticmethod(gaussian_loss)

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
