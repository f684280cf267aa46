"""Decoding [region], the head of YOLOv2 and YOLO9000: from the raw map to boxes and scores.

A prediction's entries are tx, ty, tw, th, the objectness and the classes. Most methods take any number of them, as
(..., entries). Boxes are centre x, centre y, width and height, as shares of the input. The loss is in loss.py.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from ...base.types import Size
from ...ops.word_tree import WordTree
from ..heads.grid import relative
from ..heads.module import HeadLayer
from ..heads.predictions import Predictions
from ..heads.truth import Truth
from ..spec import Node
from . import spec
from .loss import region_loss

_SURE = 0.5  # the path probability that AlexeyAB's rule asks of a class


class Region(HeadLayer[spec.Region]):
    def __init__(self, node: Node[spec.Region], values: Mapping[str, Tensor]) -> None:
        super().__init__(node, values)
        self.tree = WordTree(self.spec.tree) if self.spec.tree else None

    def forward(self, x: Tensor) -> Tensor:
        """C's buffer is in the order of the predictions, though it keeps the map's dimensions."""
        return self.activated(self.predictions(x)).reshape(x.shape)

    def activated(self, predictions: Tensor) -> Tensor:
        """The objectness goes through the logistic, and the classes through a softmax if the cfg asks for one.

        tx and ty stay raw here, and the objectness is entry 4 whatever `coords` says, as in forward_region_layer.
        """
        end = 5 + self.spec.classes
        classes = predictions[..., 5:end]
        if self.tree:
            classes = self.tree.softmax(classes)
        elif self.spec.softmax:
            classes = classes.softmax(-1)
        parts = [predictions[..., :4], predictions[..., 4:5].sigmoid(), classes]
        return torch.cat([*parts, predictions[..., end:]] if self.spec.coords > 4 else parts, dim=-1)

    def boxes(self, activated: Tensor, cells: Tensor, anchors: Tensor, grid: Size, size: Size) -> Tensor:
        """Decode (..., 4) boxes, given each one's cell and its anchor, which is measured in cells (get_region_box).

        centre         = (cell + logistic(t)) / grid
        width, height  = anchor * exp(t) / grid
        """
        xy, wh = cells + activated[..., :2].sigmoid(), activated[..., 2:4].exp() * anchors
        return torch.cat([relative(xy, grid), relative(wh, grid)], dim=-1)

    def scores(self, activated: Tensor) -> Tensor:
        """(..., classes): score = objectness * the class's probability.

        In a WordTree, a class's *path* probability is the product of its own and its ancestors'. Then the score is:

            with `scored`:  objectness * path for the listed classes
            by default:     path for the deepest class whose path exceeds 0.5
            with `hier`:    objectness for the class reached by taking the likeliest child while path exceeds `hier`

        The other classes score 0. By default the objectness only gates a box, as in get_region_boxes.
        """
        objectness, classes = self._counted(activated[..., 4:5]), activated[..., 5:]
        if not self.tree:
            return objectness * classes
        paths, numbers = self.tree.path_products(classes), torch.arange(self.spec.classes, device=classes.device)
        if self.spec.scored:
            is_listed = (numbers[:, None] == numbers.new_tensor(self.spec.scored)).any(1)
            return objectness * paths * is_listed
        if self.spec.hier is None:
            return paths * _deepest(paths > _SURE, numbers)
        is_reached = (paths > self.spec.hier) | self.tree.is_root
        return objectness * _deepest((self.tree.is_on_best_path(classes) > 0) & is_reached, numbers)

    def joint_scores(self, activated: Tensor) -> Tensor:
        """`scores`, times the objectness in the one case where they leave it out."""
        lacks_objectness = self.tree and self.spec.hier is None and not self.spec.scored
        return self.scores(activated) * activated[..., 4:5] if lacks_objectness else self.scores(activated)

    def objectness(self, predictions: Tensor) -> Tensor:
        objectness = predictions[..., 4:5].sigmoid()
        return self._counted(objectness) if self.tree else objectness

    def _counted(self, objectness: Tensor) -> Tensor:
        """With classfix=-1, an objectness below 0.5 counts as 0 (get_region_boxes)."""
        return objectness * (objectness >= 0.5) if self.spec.classfix == -1 else objectness

    def delta(self, x: Tensor, truth: Truth, size: Size, seen: int) -> tuple[Tensor, Tensor]:
        grid = self.grid(x)
        predictions = Predictions.split(*self.every_box(x, size), [grid], grid.size, self.spec.classes)
        delta, cost = region_loss(self.spec, predictions, truth, self.tree, seen)
        return self.as_map(delta, x), cost


def _deepest(is_chosen: Tensor, numbers: Tensor) -> Tensor:
    """True for the highest-numbered chosen class alone. Children come after their parents, so it is the deepest."""
    ranks = numbers + 1  # so that 0 can mean that no class is chosen
    return ranks == (is_chosen.float() * ranks).amax(-1, keepdim=True)
