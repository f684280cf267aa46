"""`detect` and `classify`: from a picture to results, through the fitting, the forward pass and the decoding.

Fitting the caller's picture to the network's input. media/resize.py explains the rules, which are the same.
"""

from collections.abc import Iterator, Sequence
from enum import IntEnum
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from ...base.types import Fit, Size
from ...media.resize import LETTERBOX_GREY
from ...model.graph import Graph
from ...sections.spec import Spec
from .decoding import Received, predictions, probabilities
from .handle import Handle, Layout
from .header import Failure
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


_FIRST_ROOM = 256  # rows


class _Word(IntEnum):
    """A row is one class of one box, in 32-bit words. The box is relative to the picture."""

    X, Y, WIDTH, HEIGHT, SCORE, CLASS, NUMBER, COUNT = range(8)


class _Rows(NamedTuple):
    """A growing list, as the address of its rows, their count, and the count that there is room for."""

    fields: Array

    @property
    def count(self) -> Value:  # type: ignore[override]
        return self.fields[1]

    def floats(self, number: Value) -> Array:
        return Array(self.fields[0], "float").after(number * _Word.COUNT)

    def integers(self, number: Value) -> Array:
        return Array(self.floats(number).address, "i32")

    def sort(self, order: str) -> None:
        code = self.fields.address.code
        with code.when(self.count > 1):
            code.call("void", "qsort", self.fields[0], self.count, 4 * _Word.COUNT, code.address(order))


def write_class_names(module: Module, name: str, names: Sequence[str]) -> None:
    texts = [each.replace("\0", "?").encode(errors="replace") + b"\0" for each in names]
    module.table("names", b"".join(texts))
    module.table("name_starts", np.array(list(accumulate(map(len, texts), initial=0)), np.int64))
    with module.function(f"{name}_class_name", "i64", "i32") as code:
        [label] = code.arguments
        code.finish_if((label < 0) | (label >= len(names)), 0)
        code.finish(code.address("names") + Array(code.address("name_starts"), "i64")[label])


def write_classify(module: Module, name: str, graph: Graph, layout: Layout) -> None:
    with module.function(f"{name}_classify", "i32", "i64", "i64", "i32", "i32", "i32", "i64") as code:
        address, *given, output = code.arguments
        handle, picture, results = Handle(address, layout), Picture(*given), Array(output, "float")
        is_bad = address.equals(0) | output.equals(0) | picture.is_bad(graph.input_shape.channels)
        code.finish_if(is_bad, Failure.BAD_ARGUMENT)
        with handle.in_turn():
            status = code.call("i64", "fit", address, *picture)
            with code.when(status.equals(0)):
                code.call("void", "forward", address)
                [(spec, received)] = _heads(code, graph, handle)
                probabilities(spec, received, results)
        code.finish_if(status < 0, status)
        for label in code.range(graph.classes):
            code.finish_if(~_is_finite(results[label]), Failure.OVERFLOW)
        code.finish(0)


def write_detect(module: Module, name: str, graph: Graph, layout: Layout, fit: Fit) -> None:
    _write_orders(module)
    _write_collect(module, graph, layout, fit)
    with module.function(
        f"{name}_detect", "i32", "i64", "i64", "i32", "i32", "i32", "float", "float", "i64", "i32"
    ) as code:
        address, *given, thresh, nms, found, capacity = code.arguments
        picture = Picture(*given)
        are_shares = (thresh >= 0) & (thresh <= 1) & (nms >= 0) & (nms <= 1)
        has_no_room = (capacity < 0) | (found.equals(0) & (capacity > 0))
        is_bad = address.equals(0) | picture.is_bad(graph.input_shape.channels) | ~are_shares | has_no_room
        code.finish_if(is_bad, Failure.BAD_ARGUMENT)
        scores = code.call("i64", "malloc", 4 * graph.classes)
        code.finish_if(scores.equals(0), Failure.NO_MEMORY)
        rows = _Rows(code.array("i64", 3))
        for field in range(3):
            rows.fields[field] = 0

        with Handle(address, layout).in_turn():
            status = code.variable(code.call("i64", "fit", address, *picture))
            with code.when(status[0].equals(0)):
                code.call("void", "forward", address)
                status[0] = code.call("i64", "collect", address, *picture, thresh, scores, rows.fields.address)
        with code.when(status[0].equals(0)):
            with code.when(nms > 0):
                _suppress(code, rows, nms, graph.nms_rule.exponent)
            rows.sort("by_score")
            status[0] = _hand_over(code, rows, picture, found, capacity)
        code.call("void", "free", rows.fields[0])
        code.call("void", "free", scores)
        code.finish(status[0])


def _heads(code: Function, graph: Graph, handle: Handle) -> Iterator[tuple[Spec, Received]]:
    for head, (shape, place) in zip(graph.heads, handle.layout.plan.outputs, strict=True):
        values = handle.floats.after(handle.layout.place(place.address))
        yield head.spec, Received(code, f"head{head.index}", values, shape, place.strides, graph.size)


def _write_collect(module: Module, graph: Graph, layout: Layout, fit: Fit) -> None:
    """`collect` adds a row for each score above the threshold, and gives 0 or a failure."""
    with module.function("collect", "i64", "i64", "i64", "i64", "i64", "i64", "float", "i64", "i64") as code:
        address, *given, thresh, room, fields = code.arguments
        scores, rows = Array(room, "float"), _Rows(Array(fields, "i64"))
        resized = resized_size(code, Picture(*given), graph.size, fit)
        shares = [side / whole for side, whole in zip(resized, graph.size, strict=True)]
        for spec, received in _heads(code, graph, Handle(address, layout)):
            for objectness, finish in predictions(spec, received):
                # NaN passes this test, to be reported.
                with code.when(~(objectness <= (thresh if getattr(spec, "needs_objectness", False) else -np.inf))):
                    x, y, width, height = finish(scores)
                    x, y = ((centre - (1 - share) / 2) / share for centre, share in zip((x, y), shares, strict=True))
                    box = x, y, width / shares[0], height / shares[1]
                    for label in code.range(graph.classes):
                        code.finish_if(~_is_finite(scores[label]), Failure.OVERFLOW)
                        with code.when(scores[label] > thresh):
                            _add_row(code, rows, (*box, scores[label]), label)
        code.finish(0)


def _add_row(code: Function, rows: _Rows, floats: Sequence[Value], label: Value) -> None:
    with code.when((number := rows.count).equals(rows.fields[2])):
        room = (2 * number).at_least(_FIRST_ROOM)
        code.finish_if(room > 2**31 - 1, Failure.NO_MEMORY)
        moved = code.call("i64", "realloc", rows.fields[0], room * (4 * _Word.COUNT))
        code.finish_if(moved.equals(0), Failure.NO_MEMORY)
        rows.fields[0], rows.fields[2] = moved, room
    for word, value in enumerate(floats):
        rows.floats(number)[word] = value
    rows.integers(number)[_Word.CLASS], rows.integers(number)[_Word.NUMBER] = label, number
    rows.fields[1] = number + 1


def _write_orders(module: Module) -> None:
    """Two comparisons for qsort. Ties go to the earlier row, so that the order is the same with any libc."""
    for name in ("by_score", "by_class"):
        with module.function(name, "i32", "i64", "i64") as code:
            floats, integers = ([Array(each, kind) for each in code.arguments] for kind in ("float", "i32"))
            keys = [[row[_Word.CLASS] for row in integers]] if name == "by_class" else []
            for first, second in [
                *keys,
                [0 - row[_Word.SCORE] for row in floats],
                [row[_Word.NUMBER] for row in integers],
            ]:
                code.finish_if(first < second, -1)
                code.finish_if(first > second, 1)
            code.finish(0)


def _suppress(code: Function, rows: _Rows, nms: Value, exponent: float | None) -> None:
    """Darknet's NMS, as in base/boxes.py. A suppressed row gets the score 0."""
    rows.sort("by_class")
    for better in code.range(rows.count):
        with code.when(rows.floats(better)[_Word.SCORE] > 0):
            for worse in code.range(rows.count, start=better + 1):
                code.leave_if(rows.integers(worse)[_Word.CLASS] > rows.integers(better)[_Word.CLASS])
                with code.when(rows.floats(worse)[_Word.SCORE] > 0):
                    _suppress_one(code, rows.floats(better), rows.floats(worse), nms, exponent)


def _suppress_one(code: Function, a: Array, b: Array, nms: Value, exponent: float | None) -> None:
    (a_low, a_high), (b_low, b_high) = _edges(a), _edges(b)
    width, height = ((a_high[at].at_most(b_high[at]) - a_low[at].at_least(b_low[at])).at_least(0) for at in (0, 1))
    shared = width * height
    overlap = shared / (a[_Word.WIDTH] * a[_Word.HEIGHT] + b[_Word.WIDTH] * b[_Word.HEIGHT] - shared)
    with code.when(overlap > nms):
        if exponent is not None:
            across, down = (a_high[at].at_least(b_high[at]) - a_low[at].at_most(b_low[at]) for at in (0, 1))
            dx, dy = (a[at] - b[at] for at in (0, 1))
            overlap -= code.call(
                "float", "powf", (dx * dx + dy * dy) / (across * across + down * down), float(exponent)
            )
        with code.when(overlap > nms):
            b[_Word.SCORE] = 0.0


def _hand_over(code: Function, rows: _Rows, picture: Picture, found: Value, capacity: Value) -> Value:
    """Write the best rows as the header's struct, and give the count of all that were not suppressed, or a failure."""
    result = code.variable(0)
    for number in code.range(rows.count):
        row = rows.floats(number)
        code.leave_if(row[_Word.SCORE] <= 0)
        corners = [edge * side for edges in _edges(row) for edge, side in zip(edges, picture[1:3], strict=True)]
        first, *others = corners
        is_finite = _is_finite(sum(others, first))
        result[0] = code.choose(is_finite, number + 1, Failure.OVERFLOW)
        code.leave_if(~is_finite)
        with code.when(number < capacity):
            detection = Array(found, "float").after(6 * number)
            for word, value in enumerate([*corners, row[_Word.SCORE]]):
                detection[word] = value
            Array(detection.address, "i32")[5] = rows.integers(number)[_Word.CLASS]
    return result[0]


def _edges(row: Array) -> tuple[list[Value], list[Value]]:
    """Left and top, and right and bottom."""
    halves = [row[_Word.WIDTH + at] / 2 for at in (0, 1)]
    return [row[at] - halves[at] for at in (0, 1)], [row[at] + halves[at] for at in (0, 1)]


def _is_finite(value: Value) -> Value:
    return (value - value).equals(0)
