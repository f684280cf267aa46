import torch
from torch import Tensor

from ..base import Size
from ..head_layer import HeadLayer
from ..layout import relative
from ..truth import Truth
from . import spec
from .loss import RegionLoss


class Region(HeadLayer[spec.Region]):
    def forward(self, x: Tensor) -> Tensor:
        """C's buffer is in the order of the predictions, though it keeps the map's dimensions."""
        return self.activated(self.predictions(x)).reshape(x.shape)

    def activated(self, predictions: Tensor) -> Tensor:
        # Objectness is entry 4 whatever `coords` says, and x and y stay raw (forward_region_layer).
        end = 5 + self.spec.classes
        classes = predictions[..., 5:end].softmax(-1) if self.spec.softmax else predictions[..., 5:end]
        parts = [predictions[..., :4], predictions[..., 4:5].sigmoid(), classes]
        return torch.cat([*parts, predictions[..., end:]] if self.spec.coords > 4 else parts, dim=-1)

    def boxes(self, activated: Tensor, cells: Tensor, anchors: Tensor, grid: Size, size: Size) -> Tensor:
        xy, wh = cells + activated[..., :2].sigmoid(), activated[..., 2:4].exp() * anchors
        return torch.cat([relative(xy, grid), relative(wh, grid)], dim=-1)

    def scores(self, activated: Tensor) -> Tensor:
        objectness = activated[..., 4:5]
        if self.spec.classfix == -1:  # get_region_boxes
            objectness = objectness * (objectness >= 0.5)
        return objectness * activated[..., 5:]

    def objectness(self, predictions: Tensor) -> Tensor:
        return predictions[..., 4:5].sigmoid()

    def delta(self, x: Tensor, truth: Truth, size: Size, seen: int) -> tuple[Tensor, Tensor]:
        delta, cost = RegionLoss(self.spec, *self.every_box(x, size), self.layout(x))(truth, seen)
        return self.as_map(delta, x), cost
