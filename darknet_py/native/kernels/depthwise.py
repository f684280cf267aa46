"""The depthwise convolution, in which each channel has its own filter, alone and fused with the layer before it."""

from dataclasses import dataclass, replace

from ...base.types import Floats
from ..ir import Code, Int, Pointer, Scalar, Vector
from .convolution import Convolution, Direct
from .kernel import LINE, Arguments, Kernel, Map, Strides, ceil_div, round_up

_MOST_PIXELS = 10


@dataclass(frozen=True, kw_only=True)
class Depthwise(Convolution):
    """It also serves blurs and [batchnorm].

    A run of pixels is summed at once, so each input is loaded once for all the windows that hold it.
    """

    @property
    def weight_floats(self) -> int:
        return (1 + self.window[0] * self.window[1]) * self._padded_channels

    @property
    def multiplications(self) -> int:
        return self.shape.size * self.window[0] * self.window[1]

    def write(self, code: Code, given: Arguments) -> None:
        y = given.task
        rows, columns = self.window
        width = self.shape.width
        runs = ceil_div(width, max(min(_MOST_PIXELS, self.target.registers - columns - 2), 4))
        pixels = ceil_div(width, runs)
        pixel_stride = given.inputs[0].strides.pixel
        for run in code.loop(runs):
            x = (run * pixels).at_most(width - pixels)
            for channel, lanes in code.vectors(self.shape.channels):
                sums = [(given.weights + channel).load(lanes)] * pixels
                for tap_y in code.loop(rows, sums):
                    row = self.tap(given, y, x, tap_y, 0, channel)
                    first_weight = given.weights + channel + (tap_y * columns + 1) * self._padded_channels
                    weights = [(first_weight + tap_x * self._padded_channels).load(lanes) for tap_x in range(columns)]
                    loaded: dict[int, Vector] = {}
                    for pixel in range(pixels):
                        for tap_x, weight in enumerate(weights):
                            column = pixel * self.strides[1] + tap_x * self.dilation
                            if column not in loaded:
                                loaded[column] = (row + column * pixel_stride).load(lanes)
                            sums[pixel] += loaded[column] * weight
                self.finish_run(given, [[value] for value in sums], y, x, channel)

    def pack(self, packed: Floats, *values: Floats) -> None:
        """The biases, and then a row of channels for each tap."""
        weights, biases = values
        rows = packed.reshape(-1, self._padded_channels)[:, : self.shape.channels]
        rows[0] = biases
        rows[1:] = weights.reshape(self.shape.channels, -1).T

    @property
    def _padded_channels(self) -> int:
        return round_up(self.shape.channels, self.target.lanes)


@dataclass(frozen=True)
class _Ring(Map):
    """Row y of the map lies in place (y + shift) % rows."""

    rows: int
    shift: int

    def at(self, y: Int, x: Int, channel: Int = 0) -> Pointer:
        return super().at((y + self.shift) % self.rows, x, channel)


@dataclass(frozen=True, kw_only=True)
class Expansion(Kernel):
    """The first two layers of a MobileNet block as one: a 1x1 convolution to many channels, and a depthwise one.

    The map between them is the largest of the block, and would not fit in the cache. So each thread keeps only the rows
    under the depthwise window, in a ring. The weights are those of `pointwise`, followed by those of `depthwise`.
    """

    pointwise: Direct
    depthwise: Depthwise

    @property
    def depthwise_offset(self) -> int:
        return round_up(self.pointwise.weight_floats, LINE)

    @property
    def weight_floats(self) -> int:
        return self.depthwise_offset + self.depthwise.weight_floats

    @property
    def scratch_floats(self) -> int:
        return self.depthwise.window[0] * self._strides.row

    @property
    def multiplications(self) -> int:
        return self.pointwise.multiplications + self.depthwise.multiplications

    def write(self, code: Code, given: Arguments) -> None:
        rows = self.depthwise.window[0]
        step = self.depthwise.strides[0]
        padding = self.depthwise.padding
        ring = _Ring(given.scratch + padding * self._strides.pixel, self._strides, rows, padding)
        jump = given.task - given.previous_task - 1
        stale_rows = (jump * jump).at_least(0).at_most(1) * rows  # none if this thread has just done the row above
        for tap in code.loop(rows):
            for _ in code.when_below(rows - 1 - tap - stale_rows, step):
                self._write_row(code, given, ring, given.task * step + tap - padding)
        self.depthwise.write(code, replace(given, inputs=[ring], weights=given.weights + self.depthwise_offset))

    def _write_row(self, code: Code, given: Arguments, ring: _Ring, y: Scalar) -> None:
        """Put row y into the ring, with the zeros that pad it. Above and below the map it is all zeros."""
        height, width = self.pointwise.shape.grid
        border = self.depthwise.border
        pixel = self._strides.pixel
        start = ring.at(y, 0)
        inside = y.at_least(0).at_most(height - 1)
        self.pointwise.write(code, replace(given, task=inside, output=Map(start, Strides(0, pixel))))
        _clear(code, start + -border.left * pixel, border.left * pixel)
        _clear(code, start + width * pixel, border.right * pixel)
        with code.when(y.differs(inside)):
            _clear(code, start, width * pixel)

    @property
    def _strides(self) -> Strides:
        channels, _, width = self.pointwise.shape
        border = self.depthwise.border
        pixel = channels if channels <= LINE else round_up(channels, LINE)
        return Strides(round_up((border.left + width + border.right) * pixel, LINE), pixel)


def _clear(code: Code, start: Pointer, floats: int) -> None:
    for offset, lanes in code.vectors(floats):
        (start + offset).store(code.constant(0, lanes))
