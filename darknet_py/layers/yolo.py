"""[yolo], the head of YOLOv3 and later: from the raw map to boxes and scores.

Each cell of the grid makes one prediction for each anchor in the head's `mask`. A prediction has these entries:

    tx, ty, tw, th, objectness, class 0, class 1, ...

tx and ty place the box's centre within the cell, and tw and th scale the anchor. The methods take any number of
predictions, as (..., entries). Boxes are centre x, centre y, width and height, as shares of the input. What the head
learns is in yolo_loss.py.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Self

import torch
from torch import Tensor

from ..base.types import Size
from ..sections import heads as specs
from .head import HeadLayer, Predictions, relative
from .truth import Truth
from .yolo_loss import adversarial_delta, yolo_loss


class Yolo(HeadLayer[specs.Yolo]):
    """Decodes and trains one grid. A network has several, and the finer ones take the smaller anchors."""

    # Decoding

    def activated(self, predictions: Tensor) -> Tensor:
        """tx and ty become offsets in the cell, and the objectness and classes probabilities. tw and th stay raw."""
        offsets = self.offsets(predictions[..., :2])
        probabilities = self.logistic(predictions[..., 4:])
        return torch.cat([offsets, predictions[..., 2:4], probabilities], dim=-1)

    def offsets(self, logits: Tensor) -> Tensor:
        """Where in its cell a box's centre is, from 0 at one edge to 1 at the other.

            offset = scale_x_y * logistic(t) - (scale_x_y - 1) / 2

        The logistic alone never reaches 0 or 1. YOLOv4 stretches it, so that a centre can lie on an edge.
        """
        scale = self.spec.scale_x_y
        offsets = self.logistic(logits)
        return offsets if scale == 1 else offsets * scale - (scale - 1) / 2

    def boxes(self, activated: Tensor, cells: Tensor, anchors: Tensor, grid: Size, size: Size) -> Tensor:
        """Decode (..., 4) boxes, given each one's cell as a column and row, and its anchor in pixels (get_yolo_box).

        centre         = (cell + offset) / grid
        width, height  = anchor * exp(t) / size,   or with new_coords   anchor * (2 * t)^2 / size
        """
        centres = relative(cells + activated[..., :2], grid)
        t = activated[..., 2:4]
        ratios = 4 * t * t if self.spec.new_coords else t.exp()
        return torch.cat([centres, relative(ratios * anchors, size)], dim=-1)

    def scores(self, activated: Tensor) -> Tensor:
        """Each of the (..., classes) scores is the objectness times the class's probability."""
        return activated[..., 4:5] * activated[..., 5:]

    def objectness(self, predictions: Tensor) -> Tensor:
        place = self.spec.box_entries
        return self.logistic(predictions[..., place : place + 1])

    def logistic(self, logits: Tensor) -> Tensor:
        """With new_coords, the convolution before the head has applied it already (forward_yolo_layer)."""
        return logits if self.spec.new_coords else logits.sigmoid()

    def forward(self, x: Tensor) -> Tensor:
        """The layer's output as C holds it: the map (N, anchors * entries, H, W) with each entry activated."""
        entries_last = x.unflatten(1, (-1, self.spec.entries)).movedim(2, -1)
        return self.activated(entries_last).movedim(-1, 2).flatten(1, 2)

    # Training

    @property
    def loss_group(self) -> object:
        return self.spec.without_own_keys()

    def deltas(
        self, heads: Sequence[Self], maps: Sequence[Tensor], truth: Truth, size: Size, seen: int
    ) -> tuple[list[Tensor], Tensor]:
        """Take the heads as one head with all their anchors and predictions. C goes through them one by one."""
        mask = tuple(index for head in heads for index in head.spec.anchor_indices)
        predictions = _joined_predictions(heads, maps, size)
        delta, cost = self.loss(mask, predictions, truth)
        by_head = delta.split([grid.count for grid in predictions.grids], dim=1)
        return [head._normalized_map(own, x) for head, own, x in zip(heads, by_head, maps, strict=True)], cost

    def loss(self, mask: tuple[int, ...], predictions: Predictions, truth: Truth) -> tuple[Tensor, Tensor]:
        """The delta and the cost of a head like this one, but with the anchors in `mask`."""
        return yolo_loss(replace(self.spec, mask=mask), predictions, truth)

    def adversarial_delta(self, x: Tensor, size: Size, seen: int) -> Tensor:
        predictions = _joined_predictions([self], [x], size)
        misleads = isinstance(self.spec, specs.Yolo)
        return self._normalized_map(adversarial_delta(self.spec, predictions, misleads), x)

    def _normalized_map(self, delta: Tensor, x: Tensor) -> Tensor:
        """The delta in the shape of `x`, times delta_normalizer, which the cost does not include."""
        factor = self.spec.delta_normalizer
        return self.as_map(delta if factor == 1 else delta * factor, x)


def _joined_predictions(heads: Sequence[Yolo], maps: Sequence[Tensor], size: Size) -> Predictions:
    """The decoded predictions of all these heads, one head after another."""
    activated, boxes = zip(*(head.every_box(x, size) for head, x in zip(heads, maps, strict=True)), strict=True)
    grids = [head.grid(x) for head, x in zip(heads, maps, strict=True)]
    return Predictions.split(torch.cat(activated, dim=1), torch.cat(boxes, dim=1), grids, size, heads[0].spec.classes)
