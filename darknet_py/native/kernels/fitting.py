"""Darknet's resize, from a picture's bytes straight into the network's input. media/resize.py has its rules.

It is the one kernel whose sizes are not all constants, since pictures come in any. So its reads are not proved to stay
within the picture. Each place that it reads is clamped to the picture instead.
"""

from dataclasses import dataclass
from typing import NamedTuple

from ...media.resize import LETTERBOX_GREY
from ..ir import Array, Code, Int, Pointer, Scalar, Vector
from .kernel import Arguments, Kernel, ceil_div

_TO_RGB = {1: (0,), 3: (2, 1, 0), 4: (2, 1, 0, 3)}
_LANES = 8  # enough for two neighbouring pixels
_COLUMN_FLOATS = _LANES + 2  # their weights, and the offset of the first as a 64-bit integer


class Source(NamedTuple):
    """The kernel's input, which is these 64-bit words."""

    pixels: Int  # the address of the first byte
    width: Int
    height: Int
    row_bytes: Int
    resized_width: Int  # before any border is added or anything is cropped
    resized_height: Int
    is_letterboxed: Int


@dataclass(frozen=True, kw_only=True)
class Fitting(Kernel):
    """A thread's first task works out which pixels each column blends, and keeps that in its scratch."""

    @property
    def works_by_rows(self) -> bool:
        return False  # so that it is a stage of its own, which a pass leaves out if its input has been fitted already

    @property
    def scratch_floats(self) -> int:
        return self.shape.width * _COLUMN_FLOATS

    def write(self, code: Code, given: Arguments) -> None:
        channels, height, width = self.shape
        if channels not in _TO_RGB:  # no picture has so many
            return
        words = given.inputs[0].origin.as_array("i64")
        source = Source(*(words[number] for number in range(len(Source._fields))))
        with code.when(given.previous_task.equals(self.tasks)):
            self._write_columns(code, source, given.scratch)

        y = given.task
        row = y + (source.resized_height - height) // 2
        inside = row.at_least(0).at_most(source.resized_height - 1)
        before, after, fraction = _tap(inside, source.height, source.resized_height)
        is_last = inside.equals(source.resized_height - 1) & (code.number(source.height) > 1)
        upper = (1 - fraction) / 255
        lower = code.choose(is_last, 0.0, fraction) / 255
        above, below = (self._row(code, source, number) for number in (before, after))

        def blended(offset: Int, count: int, weights: list[Vector]) -> Vector:
            first, second = (_load_bytes(row + offset, count, weights[0].lanes) for row in (above, below))
            return first * weights[0] + second * weights[1]

        order = _TO_RGB[channels]
        has_the_width = code.number(source.width).equals(width) & code.number(source.resized_width).equals(width)
        with code.when(has_the_width):  # then no columns are blended, and several pixels go at once
            run = min(_LANES, width)
            weights = [upper.splat(run * channels), lower.splat(run * channels)]
            for step in code.loop(ceil_div(width, run)):
                x = (step * run).at_most(width - run)
                pixels = blended(x * channels, run * channels, weights)
                given.output.at(y, x).store(
                    pixels.shuffled([at * channels + lane for at in range(run) for lane in order])
                )
        with code.when(~has_the_width):
            weights = [upper.splat(_LANES), lower.splat(_LANES)]
            for x in code.loop(width):
                column = given.scratch + x * _COLUMN_FLOATS
                pair = blended((column + _LANES).as_array("i64")[0], 2 * channels, weights) * column.load(_LANES)
                left, right = (pair.shuffled([first + lane for lane in order]) for first in (0, channels))
                given.output.at(y, x).store(left + right)

        with code.when(code.number(source.is_letterboxed) > 0):
            for x in code.loop(width):
                place = x + (source.resized_width - width) // 2
                with code.when(row.differs(inside) | (place < 0) | (place >= source.resized_width)):
                    given.output.at(y, x).store(code.constant(LETTERBOX_GREY, channels))

    def _write_columns(self, code: Code, source: Source, table: Pointer) -> None:
        channels, _, width = self.shape
        for x in code.loop(width):
            place = (x + (source.resized_width - width) // 2).at_least(0).at_most(source.resized_width - 1)
            before, _, fraction = _tap(place, source.width, source.resized_width)
            before = code.choose(place.equals(source.resized_width - 1), source.width - 1, before)
            left = before.at_most(source.width - 2).at_least(0)  # so the last pixel is the right one of its pair
            fraction = code.choose(before.equals(source.width - 1), 1.0, fraction)
            column = table + x * _COLUMN_FLOATS
            column.store(fraction.splat(_LANES))
            column.store((1 - fraction).splat(channels))
            (column + _LANES).as_array("i64")[0] = left * channels

    def _row(self, code: Code, source: Source, number: Scalar) -> Scalar:
        """A row's address. Pixels are read in pairs, so a row of one is replaced by a copy that has it twice."""
        channels = self.shape.channels
        row = source.pixels + number * source.row_bytes
        twice = code.array("i8", 2 * channels)
        for byte in range(2 * channels):
            twice[byte] = Array(row, "i8")[byte % channels]
        return code.choose(code.number(source.width).equals(1), twice.address, row)


def _load_bytes(address: Scalar, count: int, lanes: int) -> Vector:
    """So many bytes as floats, in the first of the lanes. No other byte is read."""
    code = address.code
    loaded = code.value(f"i{8 * count}", f"load i{8 * count}, {address.to(f'i{8 * count}*')}, align 1")
    if count < lanes:
        loaded = code.value(f"i{8 * lanes}", f"zext {loaded} to i{8 * lanes}")
    as_bytes = code.value(f"<{lanes} x i8>", f"bitcast {loaded} to <{lanes} x i8>")
    return code.vector(lanes, f"uitofp {as_bytes} to <{lanes} x float>")


def _tap(number: Scalar, old: Int, new: Int) -> tuple[Scalar, Scalar, Scalar]:
    """The two old pixels that the new one blends, and the second's weight."""
    place = number * ((old - 1) / number.code.number(new - 1).at_least(1))
    before = place.to("i64").at_most(old - 1)
    return before, (before + 1).at_most(old - 1), place - before
