"""Winograd's 3x3 convolution (Lavin and Gray, "Fast Algorithms for Convolutional Neural Networks").

A square of m x m outputs depends on a patch d of n x n inputs, with n = m + 2. For a filter g,

    outputs = A' [(G g G') * (B' d B)] A

where * is elementwise and ' transposes. That is n * n multiplications in place of 9 * m * m: a quarter for m = 4.
Summed over the channels, each of the n * n places becomes one matrix product of patches by filters.

The matrices come from evaluating polynomials at 0, at pairs of opposite points, and at infinity.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import product

import numpy as np

from ...base.types import Floats
from ..ir import Code, Int, Pointer, Scalar, Vector
from .convolution import Convolution, Tile, multiply
from .kernel import LINE, Arguments, Border, ceil_div, round_up

_PAIRS = (1, 2, 0.5)  # each stands for itself and its negative


@dataclass(frozen=True, kw_only=True)
class Winograd(Convolution):
    """The squares are cut into batches and the filters into blocks, and a task is one batch by one block.

    A thread's next task is mostly the next block of the same batch, so it keeps the batch's patches in its scratch.
    """

    side: int  # m
    tile: Tile  # whose pixels are squares here
    runs: int  # tiles of squares in a batch
    panels: int  # tiles of filters in a block

    @property
    def tasks(self) -> int:
        return self.batches * self.blocks

    @property
    def works_by_rows(self) -> bool:
        return False

    @property
    def border(self) -> Border:
        bottom, right = (round_up(length, self.side) - length + 1 for length in self.shape.grid)
        return Border(1, 1, bottom, right)

    @property
    def weight_floats(self) -> int:
        return (self.places * self.source.channels + 1) * self.shape.channels

    @property
    def scratch_floats(self) -> int:
        return self.places * (self._patch_plane + self._product_plane)

    @property
    def multiplications(self) -> int:
        return self.batches * self.batch * self.places * self.source.channels * self.shape.channels

    @property
    def label(self) -> str:
        return f"winograd {self.side}x{self.side}"

    def write(self, code: Code, given: Arguments) -> None:
        batch, block = given.task // self.blocks, given.task % self.blocks
        patches = given.scratch
        products = given.scratch + self.places * self._patch_plane
        with code.when(batch.differs(given.previous_task // self.blocks)):
            self._transform_patches(code, given, batch, patches)
        self._multiply(code, given, batch, block, patches, products)
        self._transform_products(code, given, batch, block, products)

    def _transform_patches(self, code: Code, given: Arguments, batch: Scalar, patches: Pointer) -> None:
        """patches[place, square, channel] = B' d B. The last batch is filled up with the last square."""
        n = self.side + 2
        row_stride, pixel_stride = given.inputs[0].strides
        for square in code.loop(self.batch):
            y, x = self._corner((batch * self.batch + square).at_most(self.squares - 1))
            for channel, lanes in code.vectors(self.source.channels):
                corner = self.tap(given, y, x, 0, 0, channel)
                target = patches + square * self._patch_row + channel
                columns = [
                    _spread([(corner + (i * row_stride + j * pixel_stride)).load(lanes) for i in range(n)])
                    for j in range(n)
                ]
                for i in range(n):
                    for j, value in enumerate(_spread([column[i] for column in columns])):
                        (target + (i * n + j) * self._patch_plane).store(value)

    def _multiply(
        self, code: Code, given: Arguments, batch: Scalar, block: Scalar, patches: Pointer, products: Pointer
    ) -> None:
        """products[place, square, filter] is the sum over the channels of patches times weights."""
        pixels, vectors = self.tile.pixels, self.tile.vectors
        lanes = self.target.lanes
        channels = self.source.channels
        panel_floats = channels * self._panel_width
        floats_ahead = ceil_div(self._panel_width, self.runs)  # so that the next panel comes in evenly during this one
        for place in code.loop(self.places):
            for panel in code.loop(self.panels):
                number = (block * self.places + place) * self.panels + panel
                weights = given.weights + self.shape.channels + number * panel_floats
                for run in code.loop(self.runs):
                    self._prefetch_maps(
                        code, given, batch * self.batch + run * pixels, place, block * self.panels + panel
                    )
                    sums = [code.constant(0, lanes)] * (pixels * vectors)
                    multiply(
                        code,
                        sums,
                        channels,
                        inputs=patches + place * self._patch_plane + run * (pixels * self._patch_row),
                        pixel_stride=self._patch_row,
                        weights=weights,
                        weight_stride=self._panel_width,
                        vectors=vectors,
                        ahead=weights + panel_floats + run * (channels * floats_ahead),
                        floats_ahead=floats_ahead,
                    )
                    first = products + place * self._product_plane + run * (pixels * self.block_width)
                    first += panel * self._panel_width
                    for index, value in enumerate(sums):
                        (first + (index // vectors * self.block_width + index % vectors * lanes)).store(value)

    def _prefetch_maps(self, code: Code, given: Arguments, square: Scalar, place: Scalar, panel: Scalar) -> None:
        """The transforms would wait for memory. So each place fetches one pixel of a run of squares, or its panel's
        share of that: from this batch's output, and from the next batch's input.
        """
        row, column = place // self.side, place % self.side
        share = round_up(ceil_div(self.source.channels, self.blocks * self.panels), LINE)
        wanted = [(given.output, square, 0, self._panel_width), (given.inputs[0], square + self.batch, 1, share)]
        with code.when(row < self.side):
            for map_, first_square, shift, floats in wanted[: self.batches]:
                y, x = self._corner(first_square)
                first = map_.at(y + row + shift, x + column + shift, panel * floats)
                for pixel, offset in product(range(self.tile.pixels), range(0, floats, LINE)):
                    (first + (pixel * self.side * map_.strides.pixel + offset)).prefetch()

    def _transform_products(
        self, code: Code, given: Arguments, batch: Scalar, block: Scalar, products: Pointer
    ) -> None:
        """outputs = A' products A. A square at the map's edge stores only what lies inside."""
        n = self.side + 2
        lanes = self.target.lanes
        for square in code.loop(self.batch):
            for number in code.when_below(batch * self.batch + square, self.squares):
                top, left = self._corner(number)
                for vector in code.loop(self.block_width // lanes):
                    channel = block * self.block_width + vector * lanes
                    first = products + square * self.block_width + vector * lanes
                    loaded = [[first + (i * n + j) * self._product_plane for i in range(n)] for j in range(n)]
                    columns = [_gather([place.load(lanes) for place in column]) for column in loaded]
                    bias = (given.weights + channel).load(lanes)
                    for i in range(self.side):
                        for y in code.when_below(top + i, self.shape.height):
                            row = [value + bias for value in _gather([column[i] for column in columns])]
                            self._finish_row(code, given, row, y, left, channel)

    def _finish_row(
        self, code: Code, given: Arguments, row: list[Vector], y: Scalar, left: Scalar, channel: Int
    ) -> None:
        always = self.shape.width % self.side or self.side  # the columns that even the last square has
        self.finish_run(given, [[value] for value in row[:always]], y, left, channel)
        if always < self.side:
            for inside in code.when_below(left, self.shape.width - self.side):
                self.finish_run(given, [[value] for value in row[always:]], y, inside + always, channel)

    def pack(self, packed: Floats, *values: Floats) -> None:
        """The biases, and then G g G' by block, place, panel, channel and filter."""
        weights, biases = values
        packed[: len(biases)] = biases
        transform = self.transform
        targets = packed[len(biases) :].reshape(self.blocks, self.places, -1)
        for block, target in zip(self.by_block(weights), targets, strict=True):
            np.matmul(transform, block, out=target)

    def by_block(self, weights: Floats) -> Iterator[Floats]:
        """Each block's filters g, as (9, panel * channel * filter)."""
        by_panel = weights.reshape(self.blocks, self.panels, self._panel_width, self.source.channels, 9)
        return (block.transpose(3, 0, 2, 1).reshape(9, -1) for block in by_panel)

    @property
    def transform(self) -> Floats:
        """The (places, 9) matrix that takes g to G g G'."""
        one_way = _filter_transform(self.side)
        return np.kron(one_way, one_way).astype(np.float32)

    @property
    def places(self) -> int:
        return (self.side + 2) ** 2

    @property
    def squares(self) -> int:
        return ceil_div(self.shape.height, self.side) * ceil_div(self.shape.width, self.side)

    @property
    def batch(self) -> int:
        return self.runs * self.tile.pixels

    @property
    def batches(self) -> int:
        return ceil_div(self.squares, self.batch)

    @property
    def block_width(self) -> int:
        return self.panels * self._panel_width

    @property
    def blocks(self) -> int:
        return self.shape.channels // self.block_width

    @property
    def _panel_width(self) -> int:
        return self.tile.vectors * self.target.lanes

    # Rows and planes are an odd number of cache lines long, so that they do not compete for the same sets.

    @property
    def _patch_row(self) -> int:
        return _odd_lines(self.source.channels)

    @property
    def _patch_plane(self) -> int:
        return _odd_lines(self.batch * self._patch_row)

    @property
    def _product_plane(self) -> int:
        return _odd_lines(self.batch * self.block_width)

    def _corner(self, square: Scalar) -> tuple[Scalar, Scalar]:
        across = ceil_div(self.shape.width, self.side)
        return square // across * self.side, square % across * self.side


def _odd_lines(floats: int) -> int:
    return (ceil_div(floats, LINE) | 1) * LINE


def _points(side: int) -> list[float]:
    return [0, *(sign * point for point in _PAIRS[: side // 2] for sign in (1, -1))]


@cache
def _without_root(side: int, point: float | None) -> list[float]:
    """The coefficients, lowest power first, of the polynomial that is 0 at every point but this one."""
    return np.poly([other for other in _points(side) if other != point])[::-1].tolist()


@cache
def _filter_transform(side: int) -> np.ndarray:
    """G: the filter as a polynomial, at each point."""
    rows = [
        [point**power / np.polyval(_without_root(side, point)[::-1], point) for power in range(3)]
        for point in _points(side)
    ]
    return np.array([*rows, [0, 0, 1]])


def _spread(d: Sequence[Vector]) -> list[Vector]:
    """B' d, for one row or column of a patch. Opposite points share their even and their odd terms."""
    side = len(d) - 2
    results = [_weighted_sum(_without_root(side, 0), d)]
    for point in _PAIRS[: side // 2]:
        coefficients = _without_root(side, point)
        even = _weighted_sum(coefficients[0::2], d[0::2])
        odd = _weighted_sum([value / point for value in coefficients[1::2]], d[1::2])
        results += [even + odd * point, even - odd * point] if point == 1 else [even + odd * point, even + odd * -point]
    return [*results, _weighted_sum(_without_root(side, None), d)]


def _gather(products: Sequence[Vector]) -> list[Vector]:
    """A' products: output i is the sum of each point's product times the point to the power i."""
    side = len(products) - 2
    pairs = list(zip(products[1:-1:2], products[2:-1:2], strict=True))
    by_parity = [[plus + minus for plus, minus in pairs], [plus - minus for plus, minus in pairs]]
    results = [_weighted_sum([point**i for point in _PAIRS], by_parity[i % 2]) for i in range(side)]
    results[0] += products[0]
    results[-1] += products[-1]
    return results


def _weighted_sum(coefficients: Sequence[float], values: Sequence[Vector]) -> Vector:
    """A term whose coefficient is 1 comes first, so that each of the others is one fused multiply and add."""
    terms = [
        (round(weight, 9), value) for weight, value in zip(coefficients, values, strict=False) if abs(weight) > 1e-9
    ]
    (weight, value), *others = sorted(terms, key=lambda term: term[0] != 1)
    total = value * weight
    for weight, value in others:
        total = total - value if weight == -1 else total + value * weight
    return total
