"""[detection], the head of YOLOv1 (arXiv 1506.02640): its decoding, and then its loss (forward_detection_layer).

It receives one flat vector, and has no anchors and no logistic. There are N pictures of S * S cells. A cell has B
boxes, each with an objectness (the paper's "confidence"), and one set of C classes. Decoded boxes are centre x, centre
y, width and height, as shares of the input.

The loss is the paper's equation 3, a sum of squared errors. Each *delta*, which stands for minus the gradient, is
scale * (target - output).
"""

import torch
from torch import Tensor

from ..base.boxes import iou
from ..base.types import Size
from ..sections import heads as specs
from .head import Grid, HeadLayer, relative
from .truth import Pairs, Truth, one_hot

_SMALLEST_SIDE = 0.001  # fill_truth_region drops a truth that is thinner
_SMALL_AREA = 0.1
_RANDOM_UNTIL = 64_000  # pictures


class Detection(HeadLayer[specs.Detection]):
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
        spec = self.spec
        cells = spec.side**2
        flat = x.flatten(1)
        first = cells * spec.classes
        second = first + cells * spec.num
        return (
            flat[:, :first].reshape(-1, cells, 1, spec.classes),
            flat[:, first:second].reshape(-1, cells, spec.num, 1),
            flat[:, second:].reshape(-1, cells, spec.num, spec.coords),
        )

    def _probabilities(self, classes: Tensor) -> Tensor:
        return classes.softmax(-1) if self.spec.softmax else classes


def detection_delta(
    spec: specs.Detection, classes: Tensor, objectness: Tensor, boxes: Tensor, truth: Truth, grid: Grid, seen: int
) -> tuple[Tensor, Tensor, Tensor]:
    """The deltas of `classes` (N, cells, 1, C), `objectness` (N, cells, B, 1) and `boxes` (N, cells, B, 4).

        classes:     class_scale * (y - p)          in a cell that has a truth, where y is 1 for its class
        objectness:  object_scale * (target - o)    for the positive, where target is its IoU if rescore, else 1
                     noobject_scale * (0 - o)       for every other box
        box:         coord_scale * (target - box)   for the positive

    A box is its centre's offset within the cell, then its width and height as shares of the picture, or with sqrt=1
    their square roots. The positive is the box that the paper calls "responsible" for the cell's truth.
    """
    offsets, sizes, y = truth_by_cell(spec, truth, grid)
    has_truth = y.any(-1, keepdim=True)

    # For the IoU, C scales the offsets to the picture. Both boxes are in one cell, so its position cancels out.
    truths = torch.cat([offsets / spec.side, sizes], dim=-1)
    predicted = torch.cat([boxes[..., :2] / spec.side, boxes[..., 2:] ** 2 if spec.sqrt else boxes[..., 2:]], dim=-1)
    ious = iou(predicted, truths)
    is_positive = one_hot(assign(spec, predicted, truths, ious, seen), spec.num)[..., None] & has_truth

    box_target = torch.cat([offsets, sizes.sqrt() if spec.sqrt else sizes], dim=-1)
    objectness_target = ious[..., None] if spec.rescore else 1
    as_positive = spec.object_scale * (objectness_target - objectness)
    as_negative = -spec.noobject_scale * objectness
    return (
        torch.where(has_truth, spec.class_scale * (y - classes), 0),
        torch.where(is_positive, as_positive, as_negative),
        torch.where(is_positive, spec.coord_scale * (box_target - boxes), 0),
    )


def assign(spec: specs.Detection, predicted: Tensor, truths: Tensor, ious: Tensor, seen: int) -> Tensor:
    """(N, cells): which of a cell's B boxes is the positive.

    It is the one with the highest of the (N, cells, B) `ious`, or with the least squared error if none overlaps the
    truth. With `random` it is drawn by lot early in training. With `forced`, box 1 takes small truths and 0 the rest.
    """
    if spec.random and seen < _RANDOM_UNTIL:
        return torch.randint_like(ious[..., 0], spec.num, dtype=torch.long)
    if spec.forced:
        return (truths[..., 2:].prod(-1)[..., 0] < _SMALL_AREA).long()
    least_error = (predicted - truths).square().sum(-1).argmin(-1)
    return torch.where(ious.amax(-1) > 0, ious.argmax(-1), least_error)


def truth_by_cell(spec: specs.Detection, truth: Truth, grid: Grid) -> tuple[Tensor, Tensor, Tensor]:
    """Each cell's truth: its offset within the cell, its size and its one-hot class, as (N, cells, 1, 2 or C).

    A cell takes only the first truth whose centre lies in it (fill_truth_region), and is all 0 if there is none.
    """
    truth = truth.where((truth.boxes[..., 2:] >= _SMALLEST_SIDE).all(-1))
    numbers = grid.in_cell_of(truth.boxes[..., :2])[..., 0]
    offsets = truth.boxes[..., :2] * spec.side - grid.place(numbers)[0]
    rows = torch.cat([offsets, truth.boxes[..., 2:], one_hot(truth.classes, spec.classes)], dim=-1)
    cells = Pairs(truth, numbers // spec.num, spec.side**2).first(rows)[:, :, None]
    return cells[..., :2], cells[..., 2:4], cells[..., 4:]
