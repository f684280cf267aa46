"""Decoding [detection], the head of YOLOv1: from one flat vector to boxes and scores.

It has no anchors and no logistic. Decoded boxes are centre x, centre y, width and height, as shares of the input. The
loss is in loss.py.
"""

import torch
from torch import Tensor

from ...base.types import Size
from ..heads.grid import Grid, relative
from ..heads.module import HeadLayer
from ..heads.truth import Truth
from . import spec
from .loss import detection_delta


class Detection(HeadLayer[spec.Detection]):
    def forward(self, x: Tensor) -> Tensor:
        """C's output buffer: the vector as it came, with a softmax over each cell's classes if the cfg asks for one."""
        classes, objectness, boxes = self._parts(x)
        parts = [self._probabilities(classes), objectness, boxes]
        return torch.cat([part.flatten(1) for part in parts], dim=1).reshape(x.shape)

    def predictions(self, x: Tensor) -> Tensor:
        """(N, cells * boxes, entries), laid out as the other heads' are. A cell's boxes each repeat its classes."""
        classes, objectness, boxes = self._parts(x)
        return torch.cat([boxes, objectness, classes.repeat(1, 1, self.spec.num, 1)], dim=-1).flatten(1, 2)

    def grid(self, x: Tensor) -> Grid:
        return Grid((self.spec.side, self.spec.side), self.anchors)

    def activated(self, predictions: Tensor) -> Tensor:
        return torch.cat([predictions[..., :5], self._probabilities(predictions[..., 5:])], dim=-1)

    def boxes(self, activated: Tensor, cells: Tensor, anchors: Tensor, grid: Size, size: Size) -> Tensor:
        """Decode (..., 4) boxes, given each one's cell as a column and row (get_detection_detections).

        centre         = (cell + t) / side
        width, height  = t^2 with sqrt=1, else t
        """
        wh = activated[..., 2:4]
        return torch.cat([relative(cells + activated[..., :2], grid), wh * wh if self.spec.sqrt else wh], dim=-1)

    def scores(self, activated: Tensor) -> Tensor:
        """(..., classes): score = objectness * the class's probability."""
        return activated[..., 4:5] * activated[..., 5:]

    def objectness(self, predictions: Tensor) -> Tensor:
        return predictions[..., 4:5]

    def delta(self, x: Tensor, truth: Truth, size: Size, seen: int) -> tuple[Tensor, Tensor]:
        classes, objectness, boxes = self._parts(x.float())
        parts = detection_delta(self.spec, self._probabilities(classes), objectness, boxes, truth, self.grid(x), seen)
        delta = torch.cat([part.flatten(1) for part in parts], dim=1).view(x.shape)
        return delta, torch.stack([part.square().sum() for part in reversed(parts)])

    def _parts(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The classes (N, cells, 1, classes), objectness (N, cells, boxes, 1) and boxes (N, cells, boxes, coords)."""
        spec, cells, flat = self.spec, self.spec.side**2, x.flatten(1)
        first, second = cells * spec.classes, cells * (spec.classes + spec.num)
        return (
            flat[:, :first].reshape(-1, cells, 1, spec.classes),
            flat[:, first:second].reshape(-1, cells, spec.num, 1),
            flat[:, second:].reshape(-1, cells, spec.num, spec.coords),
        )

    def _probabilities(self, classes: Tensor) -> Tensor:
        return classes.softmax(-1) if self.spec.softmax else classes
