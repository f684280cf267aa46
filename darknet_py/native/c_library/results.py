"""`detect` and `classify`: from a picture to results, through the resize, the forward pass, the decoding and NMS.

The resize follows the rules that media/resize.py explains, and NMS those of base/boxes.py.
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
from ..ir import Array, Code, Module, Scalar
from ..resizing import BYTES
from .decoding import Received, boxes, probabilities
from .handle import Handle, Layout

_FIRST_ROOM = 256  # for so many rows of results


class Failure(IntEnum):
    """What `detect` and `classify` return in place of a count."""

    BAD_ARGUMENT = -1
    NO_MEMORY = -2
    OVERFLOW = -3


class Picture(NamedTuple):
    pixels: Scalar
    width: Scalar
    height: Scalar
    row_bytes: Scalar

    def is_bad(self, channels: int) -> Scalar:
        return self.pixels.equals(0) | (self.width < 1) | (self.height < 1) | (self.row_bytes < self.width * channels)


def _resized_size(code: Code, picture: Picture, size: Size, fit: Fit) -> tuple[Scalar, Scalar]:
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
    channels = shape.channels
    size = shape.width, shape.height
    with module.function("fit", "i64", *["i64"] * 5) as code:
        address, *given = code.arguments
        picture = Picture(*given)
        canvas = Handle(address, layout).floats.after(layout.place(place.address))
        resized = _resized_size(code, picture, size, fit)
        width, height = resized if fit == "letterbox" else map(code.number, size)
        if fit == "letterbox":
            for number in code.loop(shape.size):
                canvas[number] = LETTERBOX_GREY

        # One block has the two tables of taps, a blended row, and room to copy a picture whose rows are too short.
        used = picture.width * channels
        row_bytes = used.at_least(BYTES)
        taps = 2 * (size[0] + size[1])
        copy_bytes = code.choose(used < BYTES, picture.height * BYTES, 0)
        block = code.call("i64", "calloc", 12 * taps + 4 * (row_bytes + 1) + copy_bytes, 1)
        code.finish_if(block.equals(0), Failure.NO_MEMORY)
        rows = _Taps(Array(block, "i64"), Array(block + 8 * taps, "float"))
        columns = _Taps(rows.offsets.after(2 * size[1]), rows.weights.after(2 * size[1]))
        blended = rows.weights.after(taps)
        picture = _with_long_rows(code, picture, used, blended.after(row_bytes + 1).address)

        for y in code.loop(height):
            number = (y + (resized[1] - height) // 2).at_least(0).at_most(resized[1] - 1)
            before, after, fraction = _tap(number, picture.height, resized[1])
            lower = code.choose(number.equals(resized[1] - 1) & (picture.height > 1), 0.0, fraction)
            rows.store(2 * y, before * picture.row_bytes, (1 - fraction) / 255)
            rows.store(2 * y + 1, after * picture.row_bytes, lower / 255)
        for x in code.loop(width):
            number = x + (resized[0] - width) // 2
            before, after, fraction = _tap(number, picture.width, resized[0])
            is_last = number.equals(resized[0] - 1)
            before = code.choose(is_last, picture.width - 1, before)
            fraction = code.choose(is_last, 0.0, fraction)
            columns.store(2 * x, before * channels, 1 - fraction)
            columns.store(2 * x + 1, after * channels, fraction)

        corner = canvas.after(((size[1] - height) // 2 * size[0] + (size[0] - width) // 2) * channels)
        code.call(
            "void",
            f"resize{channels}",
            *(picture.pixels, row_bytes, blended.address),
            *(rows.offsets.address, rows.weights.address, height),
            *(columns.offsets.address, columns.weights.address, width),
            *(corner.address, size[0] * channels),
        )
        code.call("void", "free", block)
        code.finish(0)


def _with_long_rows(code: Code, picture: Picture, used: Scalar, room: Scalar) -> Picture:
    """The resize reads whole vectors, so a picture with shorter rows is copied into `room`."""
    is_short = used < BYTES
    for y in code.loop(code.choose(is_short, picture.height, 0)):
        code.call("i64", "memcpy", room + y * BYTES, picture.pixels + y * picture.row_bytes, used)
    pixels = code.choose(is_short, room, picture.pixels)
    return picture._replace(pixels=pixels, row_bytes=code.choose(is_short, BYTES, picture.row_bytes))


def _tap(number: Scalar, old: Scalar, new: Scalar) -> tuple[Scalar, Scalar, Scalar]:
    """The two old pixels that the new one blends, and the second's weight."""
    place = number * ((old - 1) / (new - 1).at_least(1))
    before = place.to("i64").at_most(old - 1)
    return before, (before + 1).at_most(old - 1), place - before


class _Taps(NamedTuple):
    """The resize's two tables for one axis."""

    offsets: Array
    weights: Array

    def store(self, number: Scalar, offset: Scalar, weight: Scalar) -> None:
        self.offsets[number] = offset
        self.weights[number] = weight


class _Word(IntEnum):
    """A row is one class of one box, in 32-bit words. The box is relative to the picture."""

    X, Y, WIDTH, HEIGHT, SCORE, CLASS, NUMBER, COUNT = range(8)


class _Rows(NamedTuple):
    """A growing list, as the address of its rows, their count, and the count that there is room for."""

    fields: Array

    @property
    def count(self) -> Scalar:  # type: ignore[override]
        return self.fields[1]

    def floats(self, number: Scalar) -> Array:
        return Array(self.fields[0], "float").after(number * _Word.COUNT)

    def integers(self, number: Scalar) -> Array:
        return Array(self.floats(number).address, "i32")

    def sort(self, order: str) -> None:
        code = self.fields.address.code
        with code.when(self.count > 1):
            code.call("void", "qsort", self.fields[0], self.count, 4 * _Word.COUNT, code.address(order))


def write_class_names(module: Module, name: str, names: Sequence[str]) -> None:
    texts = [each.replace("\0", "?").encode(errors="replace") + b"\0" for each in names]
    module.table("names", b"".join(texts))
    module.table("name_starts", np.array(list(accumulate(map(len, texts), initial=0)), np.int64).tobytes())
    with module.function(f"{name}_class_name", "i64", "i32") as code:
        [label] = code.arguments
        code.finish_if((label < 0) | (label >= len(names)), 0)
        code.finish(code.address("names") + Array(code.address("name_starts"), "i64")[label])


def write_classify(module: Module, name: str, graph: Graph, layout: Layout) -> None:
    with module.function(f"{name}_classify", "i32", "i64", "i64", "i32", "i32", "i32", "i64") as code:
        address, *given, output = code.arguments
        handle = Handle(address, layout)
        picture = Picture(*given)
        results = Array(output, "float")
        is_bad = address.equals(0) | output.equals(0) | picture.is_bad(graph.input_shape.channels)
        code.finish_if(is_bad, Failure.BAD_ARGUMENT)
        with handle.in_turn():
            status = code.call("i64", "fit", address, *picture)
            with code.when(status.equals(0)):
                code.call("void", "forward", address)
                [(spec, received)] = _heads(code, graph, handle)
                probabilities(spec, received, results)
        code.finish_if(status < 0, status)
        for label in code.loop(graph.classes):
            code.finish_if(~_is_finite(results[label]), Failure.OVERFLOW)
        code.finish(0)


def write_detect(module: Module, name: str, graph: Graph, layout: Layout, fit: Fit) -> None:
    _write_orders(module)
    _write_collect(module, graph, layout, fit)
    parameters = "i64", "i64", "i32", "i32", "i32", "float", "float", "i64", "i32"
    with module.function(f"{name}_detect", "i32", *parameters) as code:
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


def _heads(code: Code, graph: Graph, handle: Handle) -> Iterator[tuple[Spec, Received]]:
    for head, (shape, place) in zip(graph.heads, handle.layout.plan.outputs, strict=True):
        values = handle.floats.after(handle.layout.place(place.address))
        yield head.spec, Received(code, f"head{head.index}", values, shape, place.strides, graph.size)


def _write_collect(module: Module, graph: Graph, layout: Layout, fit: Fit) -> None:
    """`collect` adds a row for each score above the threshold, and gives 0 or a failure."""
    with module.function("collect", "i64", "i64", "i64", "i64", "i64", "i64", "float", "i64", "i64") as code:
        address, *given, thresh, room, fields = code.arguments
        scores = Array(room, "float")
        rows = _Rows(Array(fields, "i64"))
        resized = _resized_size(code, Picture(*given), graph.size, fit)
        shares = [side / whole for side, whole in zip(resized, graph.size, strict=True)]
        for spec, received in _heads(code, graph, Handle(address, layout)):
            for x, y, width, height in boxes(spec, received, thresh, scores):
                x, y = ((centre - (1 - share) / 2) / share for centre, share in zip((x, y), shares, strict=True))
                box = x, y, width / shares[0], height / shares[1]
                for label in code.loop(graph.classes):
                    code.finish_if(~_is_finite(scores[label]), Failure.OVERFLOW)
                    with code.when(scores[label] > thresh):
                        _add_row(code, rows, (*box, scores[label]), label)
        code.finish(0)


def _add_row(code: Code, rows: _Rows, floats: Sequence[Scalar], label: Scalar) -> None:
    number = rows.count
    with code.when(number.equals(rows.fields[2])):
        room = (2 * number).at_least(_FIRST_ROOM)
        code.finish_if(room > 2**31 - 1, Failure.NO_MEMORY)
        moved = code.call("i64", "realloc", rows.fields[0], room * (4 * _Word.COUNT))
        code.finish_if(moved.equals(0), Failure.NO_MEMORY)
        rows.fields[0] = moved
        rows.fields[2] = room
    for word, value in enumerate(floats):
        rows.floats(number)[word] = value
    rows.integers(number)[_Word.CLASS] = label
    rows.integers(number)[_Word.NUMBER] = number
    rows.fields[1] = number + 1


def _write_orders(module: Module) -> None:
    """Two comparisons for qsort. Ties go to the earlier row, so that the order is the same with any libc."""
    for name in ("by_score", "by_class"):
        with module.function(name, "i32", "i64", "i64") as code:
            floats, integers = ([Array(each, kind) for each in code.arguments] for kind in ("float", "i32"))
            keys = [[row[_Word.CLASS] for row in integers]] if name == "by_class" else []
            keys.append([-1 * row[_Word.SCORE] for row in floats])
            keys.append([row[_Word.NUMBER] for row in integers])
            for first, second in keys:
                code.finish_if(first < second, -1)
                code.finish_if(first > second, 1)
            code.finish(0)


def _suppress(code: Code, rows: _Rows, nms: Scalar, exponent: float | None) -> None:
    """Darknet's NMS, as in base/boxes.py. A suppressed row gets the score 0."""
    rows.sort("by_class")
    for better in code.loop(rows.count):
        with code.when(rows.floats(better)[_Word.SCORE] > 0):
            for step in code.loop(rows.count - better - 1):
                worse = better + 1 + step
                code.leave_if(rows.integers(worse)[_Word.CLASS] > rows.integers(better)[_Word.CLASS])
                with code.when(rows.floats(worse)[_Word.SCORE] > 0):
                    _suppress_one(code, rows.floats(better), rows.floats(worse), nms, exponent)


def _suppress_one(code: Code, a: Array, b: Array, nms: Scalar, exponent: float | None) -> None:
    (a_low, a_high), (b_low, b_high) = _edges(a), _edges(b)
    width, height = ((a_high[at].at_most(b_high[at]) - a_low[at].at_least(b_low[at])).at_least(0) for at in (0, 1))
    shared = width * height
    overlap = shared / (a[_Word.WIDTH] * a[_Word.HEIGHT] + b[_Word.WIDTH] * b[_Word.HEIGHT] - shared)
    with code.when(overlap > nms):
        if exponent is not None:
            across, down = (a_high[at].at_least(b_high[at]) - a_low[at].at_most(b_low[at]) for at in (0, 1))
            dx, dy = (a[at] - b[at] for at in (0, 1))
            distance = (dx * dx + dy * dy) / (across * across + down * down)
            overlap -= code.call("float", "powf", distance, float(exponent))
        with code.when(overlap > nms):
            b[_Word.SCORE] = 0.0


def _hand_over(code: Code, rows: _Rows, picture: Picture, found: Scalar, capacity: Scalar) -> Scalar:
    """Write the best rows as the header's struct, and give the count of all that were not suppressed, or a failure."""
    result = code.variable(0)
    for number in code.loop(rows.count):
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


def _edges(row: Array) -> tuple[list[Scalar], list[Scalar]]:
    """Left and top, and right and bottom."""
    halves = [row[_Word.WIDTH + at] / 2 for at in (0, 1)]
    return [row[at] - halves[at] for at in (0, 1)], [row[at] + halves[at] for at in (0, 1)]


def _is_finite(value: Scalar) -> Scalar:
    return (value - value).equals(0)
