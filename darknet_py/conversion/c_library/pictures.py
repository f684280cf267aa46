"""Fitting the caller's picture to the network's input. media/resize.py explains the rules, which are the same."""

from typing import NamedTuple

from ...base.types import Fit, Size
from ...media.resize import LETTERBOX_GREY
from .handle import Handle
from .header import Failure
from .image import Layout
from .scalar import Array, Function, Module, Number, Value

_SHORTEST_ROW = 16  # the bytes that the engine's resize reads at a time


class Picture(NamedTuple):
    pixels: Value
    width: Value
    height: Value
    row_bytes: Value

    def is_bad(self, channels: int) -> Value:
        return self.pixels.equals(0) | (self.width < 1) | (self.height < 1) | (self.row_bytes < self.width * channels)


def resized_size(code: Function, picture: Picture, size: Size, fit: Fit) -> tuple[Value, Value]:
    """Before any border is added or anything is cropped."""
    width, height = picture.width, picture.height
    if fit == "stretch":
        return code.number(size[0]), code.number(size[1])
    if fit == "crop":
        shorter = width.at_most(height)
        return width * size[0] // shorter, height * size[0] // shorter
    is_wide = size[0] / width < size[1] / height
    return (
        code.choose(is_wide, size[0], (width * size[1] // height).at_least(1)),
        code.choose(is_wide, (height * size[0] // width).at_least(1), size[1]),
    )


def write_fitting(module: Module, layout: Layout, fit: Fit) -> None:
    """`fit` takes a handle and a picture, and gives 0 or a failure."""
    shape, place = layout.plan.input
    channels, size = shape.channels, (shape.width, shape.height)
    with module.function("fit", "i64", *["i64"] * 5) as code:  # type: ignore[arg-type]
        handle, picture = Handle(code.arguments[0], layout), Picture(*code.arguments[1:])
        resized, canvas = resized_size(code, picture, size, fit), handle.floats.after(layout.place(place.address))
        width, height = resized if fit == "letterbox" else map(code.number, size)
        if fit == "letterbox":
            for number in code.range(shape.size):
                canvas[number] = LETTERBOX_GREY

        # One block has the two tables of taps, a blended row, and room to copy a picture whose rows are too short.
        used = picture.width * channels
        row_bytes, taps = used.at_least(_SHORTEST_ROW), 2 * (size[0] + size[1])
        copy_bytes = code.choose(used < _SHORTEST_ROW, picture.height * _SHORTEST_ROW, 0)
        block = code.call("i64", "calloc", 12 * taps + 4 * (row_bytes + 1) + copy_bytes, 1)
        code.finish_if(block.equals(0), Failure.NO_MEMORY)
        places, weights = Array(block, "i64"), Array(block + 8 * taps, "float")
        blended = weights.after(taps)
        picture = _with_long_rows(code, picture, used, blended.after(row_bytes + 1).address)

        rows, columns = (places, weights), (places.after(2 * size[1]), weights.after(2 * size[1]))
        for y in code.range(height):
            number = (y + (resized[1] - height) // 2).at_least(0).at_most(resized[1] - 1)
            before, after, fraction = _tap(number, picture.height, resized[1])
            lower = code.choose(number.equals(resized[1] - 1) & (picture.height > 1), 0.0, fraction)
            _store_tap(
                *rows, y, (before * picture.row_bytes, after * picture.row_bytes), ((1 - fraction) / 255, lower / 255)
            )
        for x in code.range(width):
            before, after, fraction = _tap(number := x + (resized[0] - width) // 2, picture.width, resized[0])
            is_last = number.equals(resized[0] - 1)
            before, fraction = code.choose(is_last, picture.width - 1, before), code.choose(is_last, 0.0, fraction)
            _store_tap(*columns, x, (before * channels, after * channels), (1 - fraction, fraction))

        corner = canvas.after(((size[1] - height) // 2 * size[0] + (size[0] - width) // 2) * channels)
        arguments = [
            code.pointer("i8", picture.pixels), row_bytes, code.pointer("float", blended.address),
            *(code.pointer(table.kind, table.address) for table in rows), height,
            *(code.pointer(table.kind, table.address) for table in columns), width,
            code.pointer("float", corner.address), code.number(size[0] * channels),
        ]  # fmt: skip
        code.call_as("void", f"@resize{channels}", ", ".join(map(str, arguments)))
        code.call("void", "free", block)
        code.finish(0)


def _with_long_rows(code: Function, picture: Picture, used: Value, room: Value) -> Picture:
    is_short = used < _SHORTEST_ROW
    for y in code.range(code.choose(is_short, picture.height, 0)):
        code.call("i64", "memcpy", room + y * _SHORTEST_ROW, picture.pixels + y * picture.row_bytes, used)
    pixels, row_bytes = (
        code.choose(is_short, room, picture.pixels),
        code.choose(is_short, _SHORTEST_ROW, picture.row_bytes),
    )
    return picture._replace(pixels=pixels, row_bytes=row_bytes)


def _tap(number: Value, old: Value, new: Value) -> tuple[Value, Value, Value]:
    """The two old pixels that the new one blends, and the second's weight."""
    place = number * ((old - 1) / (new - 1).at_least(1))
    before = place.to("i64").at_most(old - 1)
    return before, (before + 1).at_most(old - 1), place - before


def _store_tap(
    places: Array, weights: Array, number: Value, offsets: tuple[Value, Value], shares: tuple[Number, Number]
) -> None:
    for side in (0, 1):
        places[2 * number + side], weights[2 * number + side] = offsets[side], shares[side]
