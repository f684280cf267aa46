"""What all convolutions share, and the direct one, which follows the definition.

`Convolution` has the geometry and the last step, and `multiply` is the inner loop on a tile of sums in registers.
`Direct` takes any window, stride, dilation and groups, and serves [connected] and [local] too.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ...base.types import Floats
from ...sections.spec import Shape
from ..ir import Code, Int, Pointer, Scalar, Vector
from ..targets import Target
from .kernel import ACTIVATIONS, LINE, Arguments, Border, Kernel, ceil_div

_LONGEST_UNROLLED = 9  # steps of a sum. A loop this short would cost more than it saves in code
_PRODUCTS_IN_A_ROUND = 48  # of a longer sum's loop, which is unrolled up to that


@dataclass(frozen=True, kw_only=True)
class Convolution(Kernel):
    """Pairs are (y, x). `pack` takes the weights as (filters, channels of a group, y, x), and then the biases."""

    target: Target
    source: Shape
    window: tuple[int, int]
    strides: tuple[int, int] = (1, 1)
    padding: int = 0
    dilation: int = 1
    activation: str = "linear"
    shortcut: str | None = None  # the activation of a [shortcut] that then adds the second input

    @property
    def border(self) -> Border:
        reach = [
            (outputs - 1) * stride + (size - 1) * self.dilation + 1 - self.padding - inputs
            for outputs, inputs, stride, size in zip(
                self.shape.grid, self.source.grid, self.strides, self.window, strict=True
            )
        ]
        return Border(self.padding, self.padding, max(reach[0], 0), max(reach[1], 0))

    def reads_own_row(self, input_number: int) -> bool:
        return input_number == 1 or (self.window[0], self.strides[0], self.padding) == (1, 1, 0)

    def tap(self, given: Arguments, y: Int, x: Int, tap_y: Int, tap_x: Int, channel: Int) -> Pointer:
        """Where output pixel (y, x) reads the input, for one place in its window."""
        row = y * self.strides[0] + tap_y * self.dilation - self.padding
        return given.inputs[0].at(row, x * self.strides[1] + tap_x * self.dilation - self.padding, channel)

    def finish_run(self, given: Arguments, values: Sequence[Sequence[Vector]], y: Int, x: Int, channel: Int) -> None:
        """Activate finished sums, add the shortcut if there is one, and store them.

        `values` has the vectors of neighbouring channels, for each of a run of neighbouring pixels.
        """
        output = given.output.at(y, x, channel)
        residual = given.inputs[-1].at(y, x, channel)
        for vectors in values:
            offset = 0
            for value in map(ACTIVATIONS[self.activation], vectors):
                if self.shortcut:
                    value = ACTIVATIONS[self.shortcut](value + (residual + offset).load(value.lanes))
                (output + offset).store(value)
                offset += value.lanes
            output += given.output.strides.pixel
            residual += given.inputs[-1].strides.pixel


@dataclass(frozen=True)
class Tile:
    """A block of outputs whose sums stay in registers: so many pixels by so many vectors of filters."""

    pixels: int
    vectors: int

    @property
    def cycles(self) -> float:
        """For one step of the sums, on a core that multiplies twice and loads twice in a cycle, with a latency of 4."""
        loads = self.pixels + self.vectors  # which are never quite free
        return max(self.pixels * self.vectors / 2, (self.pixels + 2 * self.vectors) / 2, 4) + loads / 12


def tiles_for(target: Target, pixels: int, vectors: int, most_sums: int = 32) -> list[Tile]:
    """For each number of vectors, the longest tile that fits in the registers and covers the pixels in equal runs."""
    tiles = []
    for count in range(1, min(vectors, 8 if pixels < 4 else 4) + 1):
        if longest := min((target.registers - count - 1) // count, most_sums // count, 16):
            tiles.append(Tile(ceil_div(pixels, ceil_div(pixels, longest)), count))
    return tiles


def multiply(
    code: Code,
    sums: list[Vector],
    depth: int,
    *,
    inputs: Pointer,
    pixel_stride: int,
    weights: Pointer,
    weight_stride: int,
    vectors: int,
    ahead: Pointer,
    floats_ahead: int,
) -> None:
    """The inner loop of a matrix product: sums[pixel, vector] += inputs[pixel, k] * weights[k, vector], over k.

    `sums` is flat, with `vectors` for each pixel. Each step also prefetches `floats_ahead` more floats from `ahead`.
    """
    lanes = sums[0].lanes
    most = max(_PRODUCTS_IN_A_ROUND // len(sums), 1) if vectors > 1 else 1  # or LLVM would run out of registers
    most = depth if depth <= _LONGEST_UNROLLED else most
    steps = max(count for count in range(1, most + 1) if depth % count == 0)
    for round_ in code.loop(depth // steps, sums):
        first = round_ * steps
        round_inputs, round_weights = inputs + first, weights + first * weight_stride
        coming = ahead + first * floats_ahead
        for offset in range(0, steps * floats_ahead, LINE):
            (coming + offset).prefetch()
        for k in range(steps):
            loaded = [(round_weights + (k * weight_stride + vector * lanes)).load(lanes) for vector in range(vectors)]
            for pixel in range(len(sums) // vectors):
                value = (round_inputs + (pixel * pixel_stride + k)).broadcast(lanes)
                for vector, weight in enumerate(loaded):
                    sums[pixel * vectors + vector] += value * weight


@dataclass(frozen=True, kw_only=True)
class Direct(Convolution):
    """The filters of a group are cut into blocks as wide as a tile. A task is one row of the output, for some blocks.

    Tasks go through all the rows before they move on to the next blocks, so the weights are fetched from memory once.
    """

    groups: int = 1
    is_local: bool = False  # each pixel has weights of its own, and `pack` takes them with the pixels as a first axis

    @cached_property
    def tile(self) -> Tile:
        vectors = ceil_div(self._filters, self._lanes)
        width = 1 if self.is_local else self.shape.width

        def cycles(tile: Tile) -> float:
            whole, rest = divmod(vectors, tile.vectors)
            last = Tile(tile.pixels, rest).cycles if rest else 0
            return ceil_div(width, tile.pixels) * (whole * tile.cycles + last)

        # Short sums are unrolled together with their activation, which needs registers too.
        most_sums = self.target.registers // 2 if self._depth <= _LONGEST_UNROLLED else self.target.registers
        return min(tiles_for(self.target, width, vectors, most_sums), key=cycles)

    @property
    def tasks(self) -> int:
        return self._parts * self.shape.height

    @property
    def works_by_rows(self) -> bool:
        return self._parts == 1

    @property
    def weight_floats(self) -> int:
        return self._positions * self._blocks * self._block_floats

    @property
    def multiplications(self) -> int:
        return self.shape.size * self._depth

    @property
    def cycles(self) -> float:
        """An estimate of the time on one core, to choose between kernels by."""
        return self.shape.height * self._runs * self._blocks * self._depth * self.tile.cycles

    def write(self, code: Code, given: Arguments) -> None:
        part, y = given.task // self.shape.height, given.task % self.shape.height
        whole, rest = divmod(self._filters, self._block_width)
        for slot in code.loop(self._blocks_in_a_task):
            for block in code.when_below(part * self._blocks_in_a_task + slot, self._blocks):
                group, number = block // self._blocks_in_a_group, block % self._blocks_in_a_group
                for inside in code.when_below(number, whole):
                    self._write_row(code, given, y, block, group, inside * self._block_width, self._block_width)
                if rest:  # the last block is narrower
                    for _ in code.when_below(whole - number, 1):
                        self._write_row(code, given, y, block, group, whole * self._block_width, rest)

    def _write_row(
        self, code: Code, given: Arguments, y: Scalar, block: Scalar, group: Scalar, first_filter: Int, filters: int
    ) -> None:
        """One row of the output, for one block of filters. The last run of pixels overlaps the one before it."""
        pixels = self.tile.pixels
        lanes = self._lanes
        vectors = ceil_div(filters, lanes)
        channels = self.source.channels // self.groups
        pixel_stride = given.inputs[0].strides.pixel
        # Where the taps of a row lie side by side in memory, they are one longer sum.
        is_row_dense = pixel_stride == channels and self.dilation == 1
        taps_x, depth = (1, self.window[1] * channels) if is_row_dense else (self.window[1], channels)
        for run in code.loop(self._runs):
            x = (run * pixels).at_most(self.shape.width - pixels)
            position = y * self.shape.width + x if self.is_local else 0
            biases = given.weights + (position * self._blocks + block) * self._block_floats
            sums = [(biases + vector * lanes).load(lanes) for vector in range(vectors)] * pixels
            for tap_y in code.loop(self.window[0], sums):
                for tap_x in code.loop(taps_x, sums):
                    done = (tap_y * taps_x + tap_x) * depth
                    # Each run fetches its share of the weights that the next tasks will need.
                    share = ((y * self._runs + run) * self._depth + done) * self._floats_ahead
                    ahead = biases + self._blocks_in_a_task * self._block_floats + share.at_most(self._block_floats)
                    multiply(
                        code,
                        sums,
                        depth,
                        inputs=self.tap(given, y, x, tap_y, tap_x, group * channels),
                        pixel_stride=pixel_stride * self.strides[1],
                        weights=biases + (done + 1) * self._block_width,
                        weight_stride=self._block_width,
                        vectors=vectors,
                        ahead=ahead,
                        floats_ahead=self._floats_ahead,
                    )
            widths = [min(lanes, filters - vector * lanes) for vector in range(vectors)]
            values = [
                [sums[pixel * vectors + vector].shuffled(range(width)) for vector, width in enumerate(widths)]
                for pixel in range(pixels)
            ]
            self.finish_run(given, values, y, x, group * self._filters + first_filter)

    def pack(self, packed: Floats, *values: Floats) -> None:
        """A block holds its biases, and then its weights by tap and channel. Filters past the last stay 0."""
        weights, biases = values
        weights = weights.reshape(self._positions * self.groups, self._filters, -1, self.window[0] * self.window[1])
        biases = biases.reshape(len(weights), self._filters)
        blocks = packed.reshape(len(weights), self._blocks_in_a_group, 1 + self._depth, self._block_width)
        for number, first in enumerate(range(0, self._filters, self._block_width)):
            own = weights[:, first : first + self._block_width]
            blocks[:, number, 0, : own.shape[1]] = biases[:, first : first + self._block_width]
            by_tap = blocks[:, number, 1:].reshape(len(weights), own.shape[3], own.shape[2], self._block_width)
            np.copyto(by_tap[..., : own.shape[1]], own.transpose(0, 3, 2, 1))

    @property
    def _filters(self) -> int:
        """In one group."""
        return self.shape.channels // self.groups

    @property
    def _lanes(self) -> int:
        """Thin layers take narrower vectors."""
        return min(self.target.lanes, 1 << (self._filters - 1).bit_length())

    @property
    def _depth(self) -> int:
        """The terms in the sum for one output."""
        return self.window[0] * self.window[1] * self.source.channels // self.groups

    @property
    def _runs(self) -> int:
        return ceil_div(self.shape.width, self.tile.pixels)

    @property
    def _positions(self) -> int:
        return self.shape.height * self.shape.width if self.is_local else 1

    @property
    def _block_width(self) -> int:
        return self.tile.vectors * self._lanes

    @property
    def _block_floats(self) -> int:
        return (1 + self._depth) * self._block_width

    @property
    def _blocks_in_a_group(self) -> int:
        return ceil_div(self._filters, self._block_width)

    @property
    def _blocks(self) -> int:
        return self.groups * self._blocks_in_a_group

    @property
    def _parts(self) -> int:
        """How many tasks share a row."""
        return ceil_div(self._blocks, self._blocks_in_a_task)

    @property
    def _blocks_in_a_task(self) -> int:
        """A task's weights take a third of the second-level cache at most, so that they stay there."""
        most = max(self.target.cache // 3 // self._block_floats, 1)
        return ceil_div(self._blocks, ceil_div(self._blocks, most))

    @property
    def _floats_ahead(self) -> int:
        """The floats to prefetch at each step. Weights that fit in one task come to the cache once, with no help."""
        if self._parts == 1 or self.shape.grid == (1, 1) or self.is_local:
            return 0
        return ceil_div(self._block_width, self.shape.height * self._runs)
