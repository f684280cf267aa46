"""The kernels that are not convolutions.

Elementwise           [shortcut], [sam], [scale_channels] and [activation]
Pool                  the maximum or the mean over a window
Resample              copies pixels, for [route], [upsample], [crop] and a [shortcut] from a larger map
Permute               [reorg] and [reorg3d]
Normalize, DepthPool  work across the channels of one pixel. They are rare, so they go one float at a time
"""

import math
from dataclasses import dataclass
from typing import TypeVar

from ...base.types import Floats
from ...sections.spec import Shape
from ..ir import Code, Scalar, Vector
from .kernel import ACTIVATIONS, Arguments, Border, Kernel, exp

Place = TypeVar("Place", int, Scalar)

_LONGEST_UNROLLED = 16


@dataclass(frozen=True, kw_only=True)
class Elementwise(Kernel):
    """An input with one pixel, or with one channel, is repeated to the output's shape."""

    sources: tuple[Shape, ...]
    is_product: bool = False
    is_weighted: bool = False  # `pack` then takes a factor for each input and channel
    activation: str = "linear"

    @property
    def weight_floats(self) -> int:
        return len(self.sources) * self.shape.channels if self.is_weighted else 0

    def reads_own_row(self, input_number: int) -> bool:
        return self.sources[input_number].grid == self.shape.grid

    def write(self, code: Code, given: Arguments) -> None:
        y = given.task
        for x in code.loop(self.shape.width):
            for channel, lanes in code.vectors(self.shape.channels):
                terms = []
                for number, (source, shape) in enumerate(zip(given.inputs, self.sources, strict=True)):
                    pixel = source.at(y, x) if shape.grid == self.shape.grid else source.origin
                    term = pixel.broadcast(lanes) if shape.channels == 1 else (pixel + channel).load(lanes)
                    if self.is_weighted:
                        term *= (given.weights + number * self.shape.channels + channel).load(lanes)
                    terms.append(term)
                result = terms[0]
                for term in terms[1:]:
                    result = result * term if self.is_product else result + term
                given.output.at(y, x, channel).store(ACTIVATIONS[self.activation](result))

    def pack(self, packed: Floats, *values: Floats) -> None:
        packed.reshape(len(self.sources), -1)[:] = values[0]


@dataclass(frozen=True, kw_only=True)
class Pool(Kernel):
    """Pairs are (y, x). Padding does not count: a maximum repeats the edge, and a mean divides by what is inside."""

    source: Shape
    window: tuple[int, int]
    strides: tuple[int, int] = (1, 1)
    padding: tuple[int, int] = (0, 0)  # above and on the left
    is_mean: bool = False

    @property
    def border(self) -> Border:
        if not self.is_mean:
            return Border()
        ends = (
            self._start(self.shape.grid[axis] - 1, axis) + self.window[axis] - self.source.grid[axis] for axis in (0, 1)
        )
        return Border(*self.padding, *(max(end, 0) for end in ends))

    def reads_own_row(self, input_number: int) -> bool:
        return (self.window[0], self.strides[0], self.padding[0]) == (1, 1, 0)

    def write(self, code: Code, given: Arguments) -> None:
        y = given.task
        [source] = given.inputs
        is_short = self.window[0] * self.window[1] <= _LONGEST_UNROLLED
        for x in code.loop(self.shape.width):
            for channel, lanes in code.vectors(self.shape.channels):
                pooled = [code.constant(0 if self.is_mean else -float("inf"), lanes)]
                for tap_y in range(self.window[0]) if is_short else code.loop(self.window[0], pooled):
                    for tap_x in range(self.window[1]) if is_short else code.loop(self.window[1], pooled):
                        row, column = self._start(y, 0) + tap_y, self._start(x, 1) + tap_x
                        if self.is_mean:
                            pooled[0] += source.at(row, column, channel).load(lanes)
                        else:
                            value = source.at(self._inside(row, 0), self._inside(column, 1), channel).load(lanes)
                            pooled[0] = pooled[0].maximum(value)
                if self.is_mean:
                    pooled[0] /= (self._count(y, 0) * self._count(x, 1)).splat(lanes)
                given.output.at(y, x, channel).store(pooled[0])

    def _start(self, place: Place, axis: int) -> Place:
        return place * self.strides[axis] - self.padding[axis]

    def _inside(self, place: Scalar, axis: int) -> Scalar:
        return place.at_least(0).at_most(self.source.grid[axis] - 1)

    def _count(self, place: Scalar, axis: int) -> Scalar:
        """How many of the window's places lie inside the map."""
        start = self._start(place, axis)
        return (start + self.window[axis]).at_most(self.source.grid[axis]) - start.at_least(0)


@dataclass(frozen=True, kw_only=True)
class Resample(Kernel):
    """output[y, x] = scale * input[top + y * step // zoom, left + x * step // zoom] + shift"""

    zoom: int = 1
    step: int = 1
    corner: tuple[int, int] = (0, 0)
    scale: float = 1
    shift: float = 0

    def reads_own_row(self, input_number: int) -> bool:
        return (self.zoom, self.step, self.corner[0]) == (1, 1, 0)

    def write(self, code: Code, given: Arguments) -> None:
        y = given.task
        [source] = given.inputs
        top, left = self.corner
        channels = self.shape.channels
        if self == Resample(shape=self.shape) and source.strides.pixel == given.output.strides.pixel == channels:
            for place, lanes in code.vectors(self.shape.width * channels):  # the row is one run of floats
                given.output.at(y, 0, place).store(source.at(y, 0, place).load(lanes))
            return
        for x in code.loop(self.shape.width):
            pixel = source.at(y * self.step // self.zoom + top, x * self.step // self.zoom + left)
            for channel, lanes in code.vectors(channels):
                value = (pixel + channel).load(lanes) * self.scale
                given.output.at(y, x, channel).store(value + self.shift if self.shift else value)


@dataclass(frozen=True, kw_only=True)
class Permute(Kernel):
    """In torch's words: input.reshape(dimensions).permute(order).reshape(shape), with channels first as in C."""

    source: Shape
    dimensions: tuple[int, ...]
    order: tuple[int, ...]

    def write(self, code: Code, given: Arguments) -> None:
        y = given.task
        height, width = self.source.grid
        for x in code.loop(self.shape.width):
            for channel in code.loop(self.shape.channels):
                rest = (channel * self.shape.height + y) * self.shape.width + x
                place = code.number(0)
                for axis in reversed(self.order):
                    place += rest % self.dimensions[axis] * math.prod(self.dimensions[axis + 1 :])
                    rest //= self.dimensions[axis]
                value = given.inputs[0].at(place // width % height, place % width, place // (width * height)).load(1)
                given.output.at(y, x, channel).store(value)


@dataclass(frozen=True, kw_only=True)
class Normalize(Kernel):
    """output = f(input) / (epsilon + the sum of f over the channels), where f is relu or else exp(input * factor)."""

    is_softmax: bool
    subtracts_maximum: bool = False
    factor: float = 1
    epsilon: float = 0

    def reads_own_row(self, input_number: int) -> bool:
        return True

    def write(self, code: Code, given: Arguments) -> None:
        y = given.task
        [source] = given.inputs
        channels = self.shape.channels
        for x in code.loop(self.shape.width):
            largest = [code.constant(-float("inf") if self.subtracts_maximum else 0, 1)]
            for channel in code.loop(channels if self.subtracts_maximum else 0, largest):
                largest[0] = largest[0].maximum(source.at(y, x, channel).load(1))
            total = [code.constant(self.epsilon, 1)]
            for channel in code.loop(channels, total):
                total[0] += self._f(source.at(y, x, channel).load(1) - largest[0])
            for channel in code.loop(channels):
                given.output.at(y, x, channel).store(self._f(source.at(y, x, channel).load(1) - largest[0]) / total[0])

    def _f(self, value: Vector) -> Vector:
        return exp(value * self.factor) if self.is_softmax else value.at_least(0)


@dataclass(frozen=True, kw_only=True)
class DepthPool(Kernel):
    """Output channel g is the largest of channels g, g + the number of outputs, and so on."""

    source_channels: int

    def reads_own_row(self, input_number: int) -> bool:
        return True

    def write(self, code: Code, given: Arguments) -> None:
        y = given.task
        outputs = self.shape.channels
        whole, rest = divmod(self.source_channels, outputs)
        for x in code.loop(self.shape.width):
            pixel = given.inputs[0].at(y, x)
            for first, count, rounds in ((0, rest, whole + 1), (rest, outputs - rest, whole)):
                for channel in code.loop(count):
                    largest = [code.constant(-float("inf"), 1)]
                    for round_ in code.loop(rounds, largest):
                        largest[0] = largest[0].maximum((pixel + (round_ * outputs + channel + first)).load(1))
                    given.output.at(y, x, channel + first).store(largest[0])
