"""Decoding each kind of head, one prediction at a time. The equations are those of engines/decoding.py."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass

import numpy as np

from ..base.errors import UnsuitedError
from ..base.types import Size
from ..formats.cfg import Tree
from ..sections.heads import AnchorHead, Detection, GaussianYolo, Head, Region, Softmax, Yolo
from ..sections.spec import Shape, Spec
from .ir import Array, Code, Int, Scalar
from .kernels.kernel import Strides

# Centre x, centre y, width and height, relative to the input, and then the objectness.
Box = tuple[Scalar, Scalar, Scalar, Scalar, Scalar]


@dataclass(frozen=True)
class Received:
    """What a head receives, in the function that is being written. `name` tells its tables from other heads'."""

    code: Code
    name: str
    values: Array
    shape: Shape
    strides: Strides
    size: Size  # of the network's input

    def flat(self, index: Scalar) -> Scalar:
        """By its place in C's order, which has the channels first."""
        _, height, width = self.shape
        row, column = index // width % height, index % width
        return self.values[row * self.strides.row + column * self.strides.pixel + index // (width * height)]

    def table(self, name: str, values: object, kind: type[np.generic]) -> Array:
        name = f"{self.name}_{name}"
        self.code.module.table(name, np.array(values, kind).tobytes())
        return Array(self.code.address(name), "float" if kind is np.float32 else "i64")


def boxes(spec: Spec, head: Received, thresh: Scalar, scores: Array) -> Iterator[Box]:
    """Write the loops over a head's predictions, by row, column and anchor.

    The caller's loop runs only where the objectness passes `thresh`. There, `scores` holds the classes' scores.
    """
    if type(spec) not in _DECODERS:
        raise UnsuitedError(f"the engine native cannot decode [{spec.names[0]}]")
    return _DECODERS[type(spec)](spec, head, thresh, scores)


def _yolo(spec: Yolo, head: Received, thresh: Scalar, scores: Array) -> Iterator[Box]:
    squashed = (lambda x: x) if spec.new_coords else _logistic
    ratio = (lambda x: 4 * x * x) if spec.new_coords else _exp
    for entries, cell, anchor in _by_anchor(spec, head):
        objectness = squashed(entries[4])
        with _when_passing(spec, objectness, thresh):
            for label in head.code.loop(spec.classes):
                scores[label] = objectness * squashed(entries[label + 5])
            x, y = ((cell[at] + _widened(squashed(entries[at]), spec.scale_x_y)) / _grid(head)[at] for at in (0, 1))
            width, height = (ratio(entries[2 + at]) * anchor[at] / head.size[at] for at in (0, 1))
            yield x, y, width, height, objectness


def _gaussian_yolo(spec: GaussianYolo, head: Received, thresh: Scalar, scores: Array) -> Iterator[Box]:
    for entries, cell, anchor in _by_anchor(spec, head):
        objectness = _logistic(entries[8])
        with _when_passing(spec, objectness, thresh):
            certainty = 1 - sum(_logistic(entries[at]) for at in (1, 3, 5, 7)) / 4
            for label in head.code.loop(spec.classes):
                scores[label] = objectness * _logistic(entries[label + 9]) * certainty
            offsets = [_widened(_logistic(entries[2 * at]), spec.scale_x_y) for at in (0, 1)]
            x, y = ((cell[at] + offsets[at]) / _grid(head)[at] for at in (0, 1))
            width, height = (_exp(entries[4 + 2 * at]) * anchor[at] / head.size[at] for at in (0, 1))
            yield x + spec.to_centre * width, y + spec.to_centre * height, width, height, objectness


def _region(spec: Region, head: Received, thresh: Scalar, scores: Array) -> Iterator[Box]:
    code = head.code
    for entries, cell, anchor in _by_anchor(spec, head):
        objectness = _logistic(entries[4])
        counted = code.choose(objectness < 0.5, 0.0, objectness) if spec.classfix == -1 else objectness
        with _when_passing(spec, counted if spec.tree else objectness, thresh):
            for label in code.loop(spec.classes):
                scores[label] = entries[label + 5]
            if spec.tree:
                _path_products(head, spec.tree, scores)
                _keep_the_deepest(code, scores, spec.classes)
            else:
                _scaled(code, scores, spec.classes, counted, after_softmax=spec.softmax)
            x, y = ((cell[at] + _logistic(entries[at])) / _grid(head)[at] for at in (0, 1))
            width, height = (_exp(entries[2 + at]) * anchor[at] / _grid(head)[at] for at in (0, 1))
            yield x, y, width, height, objectness


def _detection(spec: Detection, head: Received, thresh: Scalar, scores: Array) -> Iterator[Box]:
    code = head.code
    cells = spec.side**2
    for number in code.loop(cells * spec.num):
        cell = number // spec.num
        objectness = head.flat(number + cells * spec.classes)
        with _when_passing(spec, objectness, thresh):
            for label in code.loop(spec.classes):
                scores[label] = head.flat(cell * spec.classes + label)
            _scaled(code, scores, spec.classes, objectness, after_softmax=spec.softmax)
            x, y, width, height = (head.flat(4 * number + cells * (spec.classes + spec.num) + at) for at in range(4))
            if spec.sqrt:
                width, height = width * width, height * height
            yield (cell % spec.side + x) / spec.side, (cell // spec.side + y) / spec.side, width, height, objectness


_DECODERS: dict[type[Spec], Callable[..., Iterator[Box]]] = {
    Yolo: _yolo,
    GaussianYolo: _gaussian_yolo,
    Region: _region,
    Detection: _detection,
}


def probabilities(spec: Spec, head: Received, output: Array) -> None:
    """Write the code that puts a classifier's probabilities into `output`."""
    if not isinstance(spec, Softmax):
        raise UnsuitedError(f"the engine native cannot decode [{spec.names[0]}]")
    code = head.code
    classes = head.shape.size
    for label in code.loop(classes):
        output[label] = head.flat(label) / float(spec.temperature)
    if spec.tree:
        _path_products(head, spec.tree, output)
        return
    for group in code.loop(spec.groups):
        _softmax(code, output.after(group * (classes // spec.groups)), classes // spec.groups)


def _by_anchor(spec: AnchorHead, head: Received) -> Iterator[tuple[Array, tuple[Scalar, Scalar], Array]]:
    """Each prediction's entries, its column and row, and its anchor."""
    code = head.code
    anchors = head.table("anchors", spec.anchor_sizes, np.float32)
    for row in code.loop(head.shape.height):
        for column in code.loop(head.shape.width):
            for number in code.loop(len(spec.anchor_sizes)):
                start = row * head.strides.row + column * head.strides.pixel + number * spec.entries
                yield head.values.after(start), (column, row), anchors.after(2 * number)


def _when_passing(spec: Head, objectness: Scalar, thresh: Scalar) -> AbstractContextManager[None]:
    """NaN passes too, to be reported."""
    return objectness.code.when(~(objectness <= (thresh if spec.needs_objectness else -np.inf)))


def _grid(head: Received) -> Size:
    return head.shape.width, head.shape.height


def _exp(x: Scalar) -> Scalar:
    return x.code.call("float", "expf", x)


def _logistic(x: Scalar) -> Scalar:
    return 1 / (1 + _exp(0 - x))


def _widened(offset: Scalar, scale_x_y: float) -> Scalar:
    return offset * float(scale_x_y) - (scale_x_y - 1) / 2


def _softmax(code: Code, values: Array, count: Int) -> None:
    highest = code.variable(values[0])
    total = code.variable(0.0)
    for number in code.loop(count):
        highest[0] = highest[0].at_least(values[number])
    for number in code.loop(count):
        values[number] = _exp(values[number] - highest[0])
        total[0] += values[number]
    for number in code.loop(count):
        values[number] /= total[0]


def _scaled(code: Code, scores: Array, classes: int, objectness: Scalar, after_softmax: bool) -> None:
    if after_softmax:
        _softmax(code, scores, classes)
    for label in code.loop(classes):
        scores[label] *= objectness


def _path_products(head: Received, tree: Tree, values: Array) -> None:
    """From logits to each class's probability among its siblings, times those of its ancestors."""
    code = head.code
    groups = head.table("groups", [(group[0], len(group)) for group in tree.groups], np.int64)
    for group in code.loop(len(tree.groups)):
        _softmax(code, values.after(groups[2 * group]), groups[2 * group + 1])
    parents = head.table("parents", tree.parents, np.int64)
    for label in code.loop(len(tree.parents)):  # a parent comes before its children
        with code.when(parents[label] >= 0):
            values[label] *= values[parents[label]]


def _keep_the_deepest(code: Code, scores: Array, classes: int) -> None:
    """Only the last class with a probability above 0.5 keeps it. A product keeps any NaN, which is then reported."""
    deepest = code.variable(-1)
    for label in code.loop(classes):
        deepest[0] = code.choose(scores[label] > 0.5, label, deepest[0])
    for label in code.loop(classes):
        scores[label] *= code.choose(label.equals(deepest[0]), 1.0, 0.0)
