"""Decoding in NumPy, for the engines on a CPU. It needs no torch, and spends nothing on unlikely predictions.

The heads' torch modules in layers/ explain the equations, and training and exports use those. The tests hold both to C.
"""

from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from ..base.boxes import Candidates
from ..base.types import Floats, Size
from ..formats.cfg import Tree
from ..sections import heads as specs
from ..sections.heads import Head
from ..sections.spec import Node, Spec

Mask = NDArray[np.bool_]
HeadT = TypeVar("HeadT", bound=Head)


class Decoder(Generic[HeadT]):
    """Decodes one head that predicts boxes. A subclass gives the three steps that differ between heads.

    A prediction is the raw entries of one anchor in one cell. `size` is the network's input size.
    """

    def __init__(self, spec: HeadT, size: Size) -> None:
        self.spec = spec
        self.size = np.array(size, np.float32)
        self._anchors = np.array(spec.anchor_sizes, np.float32)

    def __call__(self, x: Floats, thresh: float) -> Candidates:
        """From one picture's (C, H, W), the predictions that `thresh` does not rule out. NaN stays, to be reported."""
        predictions = self.predictions(x)
        objectness = self.objectness(predictions)
        is_ruled_out = objectness <= np.float32(thresh)
        if not self.spec.needs_objectness:
            is_ruled_out[:] = False
        rows, columns, anchors = chosen = np.nonzero(~is_ruled_out)
        cells = np.array([columns, rows], np.float32).T
        grid = np.array(predictions.shape[1::-1], np.float32)
        predictions, objectness = predictions[chosen], objectness[chosen]
        boxes = self.boxes(predictions, cells, self._anchors[anchors], grid)
        return Candidates(boxes, self.scores(predictions, objectness[:, None]), objectness)

    def predictions(self, x: Floats) -> Floats:
        """(rows, columns, anchors, entries)."""
        return x.reshape(len(self._anchors), -1, *x.shape[1:]).transpose(2, 3, 0, 1)

    def objectness(self, predictions: Floats) -> Floats:
        raise NotImplementedError

    def boxes(self, predictions: Floats, cells: Floats, anchors: Floats, grid: Floats) -> Floats:
        """(n, 4) and relative to the input, for n predictions with their columns and rows, and their anchors."""
        raise NotImplementedError

    def scores(self, predictions: Floats, objectness: Floats) -> Floats:
        """(n, classes), as C reports them."""
        raise NotImplementedError


def logistic(x: Floats) -> Floats:
    return 1 / (1 + np.exp(-x))


def softmax(x: Floats) -> Floats:
    """Along the last axis."""
    grown = np.exp(x - x.max(-1, keepdims=True))
    return grown / grown.sum(-1, keepdims=True)


class Yolo(Decoder[specs.Yolo]):
    def objectness(self, predictions: Floats) -> Floats:
        return self._squashed(predictions[..., 4])

    def boxes(self, predictions: Floats, cells: Floats, anchors: Floats, grid: Floats) -> Floats:
        offsets = _widened(self._squashed(predictions[:, :2]), self.spec.scale_x_y)
        sizes = predictions[:, 2:4]
        ratios: Floats = 4 * sizes * sizes if self.spec.new_coords else np.exp(sizes)
        return np.hstack([(cells + offsets) / grid, ratios * anchors / self.size])

    def scores(self, predictions: Floats, objectness: Floats) -> Floats:
        return objectness * self._squashed(predictions[:, 5:])

    def _squashed(self, entries: Floats) -> Floats:
        return entries if self.spec.new_coords else logistic(entries)


class GaussianYolo(Decoder[specs.GaussianYolo]):
    def objectness(self, predictions: Floats) -> Floats:
        return logistic(predictions[..., 8])

    def boxes(self, predictions: Floats, cells: Floats, anchors: Floats, grid: Floats) -> Floats:
        points = (cells + _widened(logistic(predictions[:, 0:4:2]), self.spec.scale_x_y)) / grid
        sizes = np.exp(predictions[:, 4:8:2]) * anchors / self.size
        return np.hstack([points + self.spec.to_centre * sizes, sizes])

    def scores(self, predictions: Floats, objectness: Floats) -> Floats:
        certainty = 1 - logistic(predictions[:, 1:8:2]).sum(1, keepdims=True) / 4
        return objectness * logistic(predictions[:, 9:]) * certainty


def _widened(offsets: Floats, scale_x_y: float) -> Floats:
    return offsets if scale_x_y == 1 else offsets * scale_x_y - (scale_x_y - 1) / 2


class TreeArrays:
    """A WordTree's probabilities, as (n, classes). Siblings stand side by side, so each softmax is over one slice."""

    def __init__(self, tree: Tree) -> None:
        self._parents = np.array(tree.parents)
        self._starts = [group[0] for group in tree.groups]
        self._lengths = [len(group) for group in tree.groups]
        depths = np.array([len(path) for path in tree.paths])
        self._levels = [np.flatnonzero(depths == depth) for depth in range(2, depths.max() + 1)]
        self.is_root = self._parents < 0

    def softmax(self, logits: Floats) -> Floats:
        grown = np.exp(logits - self._per_group(np.maximum, logits))
        return grown / self._per_group(np.add, grown)

    def path_products(self, values: Floats) -> Floats:
        """Each class's value times those of its ancestors."""
        by_class = values.T.copy()
        for level in self._levels:
            by_class[level] *= by_class[self._parents[level]]
        return by_class.T

    def is_on_best_path(self, probabilities: Floats) -> Mask:
        """True for the classes that are met by always taking the likeliest child."""
        is_best = probabilities == self._per_group(np.maximum, probabilities)
        return self.path_products(is_best.astype(np.float32)) > 0

    def _per_group(self, reduction: np.ufunc, values: Floats) -> Floats:
        """For each class, the reduction over it and its siblings."""
        return reduction.reduceat(values, self._starts, axis=1).repeat(self._lengths, axis=1)


class Region(Decoder[specs.Region]):
    def __init__(self, spec: specs.Region, size: Size) -> None:
        super().__init__(spec, size)
        self._tree = TreeArrays(spec.tree) if spec.tree else None

    def objectness(self, predictions: Floats) -> Floats:
        objectness = logistic(predictions[..., 4])
        return self._counted(objectness) if self._tree else objectness

    def boxes(self, predictions: Floats, cells: Floats, anchors: Floats, grid: Floats) -> Floats:
        return np.hstack([(cells + logistic(predictions[:, :2])) / grid, np.exp(predictions[:, 2:4]) * anchors / grid])

    def scores(self, predictions: Floats, objectness: Floats) -> Floats:
        spec = self.spec
        tree = self._tree
        logits = predictions[:, 5:]
        objectness = self._counted(objectness)
        if tree is None:
            return objectness * (softmax(logits) if spec.softmax else logits)
        conditional = tree.softmax(logits)
        paths = tree.path_products(conditional)
        if spec.scored:
            return _only(np.isin(np.arange(spec.classes), spec.scored), objectness * paths)
        if spec.hier is None:
            return _only(_deepest(paths > 0.5), paths)
        is_chosen = tree.is_on_best_path(conditional) & ((paths > spec.hier) | tree.is_root)
        return _only(_deepest(is_chosen), objectness)

    def _counted(self, objectness: Floats) -> Floats:
        return np.where(objectness < 0.5, np.float32(0), objectness) if self.spec.classfix == -1 else objectness


def _only(is_kept: Mask, scores: Floats) -> Floats:
    """The other scores become 0. It is a product, so that a NaN stays to be reported."""
    return scores * is_kept.astype(np.float32)


def _deepest(is_chosen: Mask) -> Mask:
    """True for the last chosen class alone, since children come after their parents."""
    return is_chosen & (is_chosen[:, ::-1].cumsum(1)[:, ::-1] == 1)


class Detection(Decoder[specs.Detection]):
    def predictions(self, x: Floats) -> Floats:
        """The boxes of a cell share its classes."""
        side, num, classes = self.spec.side, self.spec.num, self.spec.classes
        by_class, confidences, boxes = np.split(x.ravel(), [side**2 * classes, side**2 * (classes + num)])
        parts = boxes.reshape(side, side, num, 4), confidences.reshape(side, side, num, 1)
        return np.concatenate([*parts, by_class.reshape(side, side, 1, classes).repeat(num, 2)], axis=3)

    def objectness(self, predictions: Floats) -> Floats:
        return predictions[..., 4]

    def boxes(self, predictions: Floats, cells: Floats, anchors: Floats, grid: Floats) -> Floats:
        sizes = predictions[:, 2:4]
        return np.hstack([(cells + predictions[:, :2]) / grid, sizes * sizes if self.spec.sqrt else sizes])

    def scores(self, predictions: Floats, objectness: Floats) -> Floats:
        return objectness * (softmax(predictions[:, 5:]) if self.spec.softmax else predictions[:, 5:])


class Softmax:
    """Decodes a classifier's last [softmax]."""

    def __init__(self, spec: specs.Softmax, size: Size) -> None:
        self._spec = spec
        self._tree = TreeArrays(spec.tree) if spec.tree else None

    def __call__(self, x: Floats) -> Floats:
        """From (N, C, H, W) to (N, classes). With a tree, a class's probability includes those of its ancestors."""
        logits = x.reshape(len(x), -1) / self._spec.temperature
        if self._tree:
            return self._tree.path_products(self._tree.softmax(logits))
        return softmax(logits.reshape(len(x), self._spec.groups, -1)).reshape(logits.shape)


_DECODERS: dict[type[Spec], Any] = {
    specs.Yolo: Yolo,
    specs.GaussianYolo: GaussianYolo,
    specs.Region: Region,
    specs.Detection: Detection,
    specs.Softmax: Softmax,
}


def decoder_for(head: Node[Spec], size: Size) -> Any:
    return _DECODERS[type(head.spec)](head.spec, size)
