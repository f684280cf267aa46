"""[region], the head of YOLOv2 and YOLO9000 (arXiv 1612.08242): its decoding, and then its loss.

A prediction's entries are tx, ty, tw, th, the objectness and the classes. There are N pictures, K predictions in each,
and C classes. Boxes are centre x, centre y, width and height, as shares of the input.

A *delta* stands for minus the gradient at a value that the head receives. The box and objectness losses are squared
errors, so unlike [yolo]'s deltas, these include the slope of the logistic. Where two truths share a prediction, the
later one replaces the earlier (forward_region_layer).
"""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from ..base.boxes import iou, shape_iou
from ..base.types import Size
from ..sections import heads as specs
from ..sections.spec import Node
from .head import HeadLayer, Predictions, relative
from .softmax import WordTree
from .truth import Pairs, Truth, focal_factor, one_hot, squared_parts

_SURE = 0.5  # the path probability that AlexeyAB's rule asks of a class
_EARLY_PICTURES = 12_800
_EARLY_SCALE = 0.01
_ASSUMED_IOU = 0.3


class Region(HeadLayer[specs.Region]):
    """Most methods take any number of predictions, as (..., entries)."""

    def __init__(self, node: Node[specs.Region], values: Mapping[str, Tensor]) -> None:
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
        xy = cells + activated[..., :2].sigmoid()
        wh = activated[..., 2:4].exp() * anchors
        return torch.cat([relative(xy, grid), relative(wh, grid)], dim=-1)

    def scores(self, activated: Tensor) -> Tensor:
        """(..., classes): score = objectness * the class's probability.

        In a WordTree, a class's *path* probability is the product of its own and its ancestors'. Then the score is:

            with `scored`:  objectness * path for the listed classes
            by default:     path for the deepest class whose path exceeds 0.5
            with `hier`:    objectness for the class reached by taking the likeliest child while path exceeds `hier`

        The other classes score 0. By default the objectness only gates a box, as in get_region_boxes.
        """
        objectness = self._counted(activated[..., 4:5])
        classes = activated[..., 5:]
        if not self.tree:
            return objectness * classes
        paths = self.tree.path_products(classes)
        numbers = torch.arange(self.spec.classes, device=classes.device)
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


def region_loss(
    spec: specs.Region, predictions: Predictions, truth: Truth, tree: WordTree | None, seen: int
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


def assign(spec: specs.Region, predictions: Predictions, truth: Truth) -> Pairs:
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


def box_delta(spec: specs.Region, predictions: Predictions, positives: Pairs, seen: int) -> Tensor:
    """Move each positive's (N, K, 4) entries toward those that would decode to its truth.

        delta of tx, ty = coord_scale * (offset in the cell - s) * s * (1 - s),   s = logistic(t)
        delta of tw, th = coord_scale * (ln(truth's size / anchor) - t)

    The others' deltas are 0, except for the first 12,800 pictures `seen`. Until then each is pulled toward its anchor,
    in the middle of its cell, with 0.01 in place of coord_scale.
    """
    entries = predictions.box_entries
    truths = positives.truth.boxes
    offsets, ratios = predictions.encode(truths[..., :2], truths[..., 2:], positives.numbers)
    others = _EARLY_SCALE * _box_error(entries, offsets=0.5, log_ratios=0) if seen < _EARLY_PICTURES else 0
    return positives.overwrite(others, spec.coord_scale * _box_error(positives.gather(entries), offsets, ratios.log()))


def objectness_delta(spec: specs.Region, predictions: Predictions, positives: Pairs, best_iou: Tensor) -> Tensor:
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
    spec: specs.Region, predictions: Predictions, positives: Pairs, tree: WordTree | None, others: Tensor | float = 0
) -> Tensor:
    """Push each positive's (N, K, C) class probabilities p toward its truth's class. The rest keep `others`.

        delta = class_scale * (y - p),   y = 1 for the true class, else 0

    That is minus the gradient of cross-entropy at the softmax's input. In a WordTree, y is 1 for the class's ancestors
    too, and only their groups of siblings learn (delta_region_class).
    """
    delta, is_learning = _class_error(spec, positives.gather(predictions.classes), positives.truth.classes, tree)
    return positives.overwrite(others, delta, is_learning)


def class_only_delta(spec: specs.Region, predictions: Predictions, truth: Truth, tree: WordTree) -> Tensor:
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
    spec: specs.Region, predictions: Predictions, best_iou: Tensor, nearest: Truth, tree: WordTree | None
) -> Tensor:
    """With classfix above 0, an ignored prediction learns its nearest truth's class; with 2, times its objectness."""
    delta, _ = _class_error(spec, predictions.classes, nearest.classes, tree)
    return torch.where(best_iou > spec.thresh, delta * predictions.objectness if spec.classfix == 2 else delta, 0)


def _class_error(spec: specs.Region, p: Tensor, classes: Tensor, tree: WordTree | None) -> tuple[Tensor, Tensor | None]:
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
