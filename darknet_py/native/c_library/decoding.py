"""Decoding each kind of head, one prediction at a time. The equations are those of the sections' decoding.py."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import singledispatch
from typing import NamedTuple

import numpy as np

from ...base.errors import DarknetError
from ...base.types import Size
from ...formats.tree import Tree
from ...sections.heads import AnchorHead, Detection, GaussianYolo, Region, Softmax, Yolo
from ...sections.spec import Shape, Spec
from ..kernels.kernel import Strides
from .scalar import Array, Function, Number, Value


@dataclass(frozen=True)
class Received:
    """What a head receives, in the function that is being written. `name` tells its tables from other heads'."""

    code: Function
    name: str
    values: Array
    shape: Shape
    strides: Strides
    size: Size  # of the network's input

    def flat(self, index: Value) -> Value:
        """By its place in C's order, which has the channels first."""
        _, height, width = self.shape
        row, column = index // width % height, index % width
        return self.values[row * self.strides.row + column * self.strides.pixel + index // (width * height)]

    def table(self, name: str, values: object, kind: type[np.generic]) -> Array:
        self.code.module.table(name := f"{self.name}_{name}", np.array(values, kind))
        return Array(self.code.address(name), "float" if kind is np.float32 else "i64")


class Prediction(NamedTuple):
    """`finish` is written only for where the objectness passes. It fills in the classes' scores, and gives the box."""

    objectness: Value
    finish: Callable[[Array], tuple[Value, Value, Value, Value]]


@singledispatch
def predictions(spec: Spec, head: Received) -> Iterator[Prediction]:
    """Write the loops over a head's predictions, by row, column and anchor."""
    raise DarknetError(f"a C library cannot decode [{spec.names[0]}]")


@predictions.register
def _yolo(spec: Yolo, head: Received) -> Iterator[Prediction]:
    squashed = (lambda x: x) if spec.new_coords else _logistic
    ratio = (lambda x: 4 * x * x) if spec.new_coords else _exp

    def prediction(entries: Array, cell: tuple[Value, Value], anchor: Array) -> Prediction:
        def finish(scores: Array) -> tuple[Value, Value, Value, Value]:
            for label in head.code.range(spec.classes):
                scores[label] = objectness * squashed(entries[label + 5])
            x, y = ((cell[at] + _widened(squashed(entries[at]), spec.scale_x_y)) / _grid(head)[at] for at in (0, 1))
            width, height = (ratio(entries[2 + at]) * anchor[at] / head.size[at] for at in (0, 1))
            return x, y, width, height

        return Prediction(objectness := squashed(entries[4]), finish)

    return (prediction(*each) for each in _by_anchor(spec, head))


@predictions.register
def _gaussian_yolo(spec: GaussianYolo, head: Received) -> Iterator[Prediction]:
    def prediction(entries: Array, cell: tuple[Value, Value], anchor: Array) -> Prediction:
        def finish(scores: Array) -> tuple[Value, Value, Value, Value]:
            first, *others = (_logistic(entries[at]) for at in (1, 3, 5, 7))
            certainty = 1 - sum(others, first) / 4
            for label in head.code.range(spec.classes):
                scores[label] = objectness * _logistic(entries[label + 9]) * certainty
            x, y = (
                (cell[at] + _widened(_logistic(entries[2 * at]), spec.scale_x_y)) / _grid(head)[at] for at in (0, 1)
            )
            width, height = (_exp(entries[4 + 2 * at]) * anchor[at] / head.size[at] for at in (0, 1))
            return x + spec.to_centre * width, y + spec.to_centre * height, width, height

        return Prediction(objectness := _logistic(entries[8]), finish)

    return (prediction(*each) for each in _by_anchor(spec, head))


@predictions.register
def _region(spec: Region, head: Received) -> Iterator[Prediction]:
    code = head.code

    def prediction(entries: Array, cell: tuple[Value, Value], anchor: Array) -> Prediction:
        def finish(scores: Array) -> tuple[Value, Value, Value, Value]:
            for label in code.range(spec.classes):
                scores[label] = entries[label + 5]
            if spec.tree:
                _path_products(head, spec.tree, scores)
                _keep_the_deepest(code, scores, spec.classes)
            else:
                _scaled(code, scores, spec.classes, counted, after_softmax=spec.softmax)
            x, y = ((cell[at] + _logistic(entries[at])) / _grid(head)[at] for at in (0, 1))
            width, height = (_exp(entries[2 + at]) * anchor[at] / _grid(head)[at] for at in (0, 1))
            return x, y, width, height

        counted = objectness = _logistic(entries[4])
        if spec.classfix == -1:
            counted = code.choose(objectness < 0.5, 0.0, objectness)
        return Prediction(counted if spec.tree else objectness, finish)

    return (prediction(*each) for each in _by_anchor(spec, head))


@predictions.register
def _detection(spec: Detection, head: Received) -> Iterator[Prediction]:
    code, cells = head.code, spec.side**2

    def prediction(number: Value) -> Prediction:
        def finish(scores: Array) -> tuple[Value, Value, Value, Value]:
            for label in code.range(spec.classes):
                scores[label] = head.flat(cell * spec.classes + label)
            _scaled(code, scores, spec.classes, objectness, after_softmax=spec.softmax)
            x, y, width, height = (head.flat(4 * number + cells * (spec.classes + spec.num) + at) for at in range(4))
            if spec.sqrt:
                width, height = width * width, height * height
            return (cell % spec.side + x) / spec.side, (cell // spec.side + y) / spec.side, width, height

        cell = number // spec.num
        return Prediction(objectness := head.flat(number + cells * spec.classes), finish)

    return map(prediction, code.range(cells * spec.num))


def probabilities(spec: Spec, head: Received, output: Array) -> None:
    """Write a classifier's."""
    if not isinstance(spec, Softmax):
        raise DarknetError(f"a C library cannot decode [{spec.names[0]}]")
    code, classes = head.code, head.shape.size
    for label in code.range(classes):
        output[label] = head.flat(label) / float(spec.temperature)
    if spec.tree:
        _path_products(head, spec.tree, output)
        return
    for group in code.range(spec.groups):
        _softmax(code, output.after(group * (classes // spec.groups)), classes // spec.groups)


def _by_anchor(spec: AnchorHead, head: Received) -> Iterator[tuple[Array, tuple[Value, Value], Array]]:
    """Each prediction's entries, its column and row, and its anchor."""
    code, anchors = head.code, head.table("anchors", spec.anchor_sizes, np.float32)
    for row in code.range(head.shape.height):
        for column in code.range(head.shape.width):
            for number in code.range(len(spec.anchor_sizes)):
                start = row * head.strides.row + column * head.strides.pixel + number * spec.entries
                yield head.values.after(start), (column, row), anchors.after(2 * number)


def _grid(head: Received) -> Size:
    return head.shape.width, head.shape.height


def _exp(x: Value) -> Value:
    return x.code.call("float", "expf", x)


def _logistic(x: Value) -> Value:
    return 1 / (1 + _exp(0 - x))


def _widened(offset: Value, scale_x_y: float) -> Value:
    return offset * float(scale_x_y) - (scale_x_y - 1) / 2


def _softmax(code: Function, values: Array, count: Number) -> None:
    highest, total = code.variable(values[0]), code.variable(0.0)
    for number in code.range(count):
        highest[0] = highest[0].at_least(values[number])
    for number in code.range(count):
        values[number] = _exp(values[number] - highest[0])
        total[0] += values[number]
    for number in code.range(count):
        values[number] /= total[0]


def _scaled(code: Function, scores: Array, classes: int, objectness: Value, after_softmax: bool) -> None:
    if after_softmax:
        _softmax(code, scores, classes)
    for label in code.range(classes):
        scores[label] *= objectness


def _path_products(head: Received, tree: Tree, values: Array) -> None:
    """From logits to each class's probability among its siblings, times those of its ancestors."""
    code = head.code
    groups = head.table("groups", [(group[0], len(group)) for group in tree.groups], np.int64)
    for group in code.range(len(tree.groups)):
        _softmax(code, values.after(groups[2 * group]), groups[2 * group + 1])
    parents = head.table("parents", tree.parents, np.int64)
    for label in code.range(len(tree.parents)):  # a parent comes before its children
        with code.when(parents[label] >= 0):
            values[label] *= values[parents[label]]


def _keep_the_deepest(code: Function, scores: Array, classes: int) -> None:
    """Only the last class with a probability above 0.5 keeps it. A product keeps any NaN, which is then reported."""
    deepest = code.variable(-1)
    for label in code.range(classes):
        deepest[0] = code.choose(scores[label] > 0.5, label, deepest[0])
    for label in code.range(classes):
        scores[label] *= label.equals(deepest[0]).to("i64")
