"""From what the heads receive to detections, in machine code. `Detector` and the C library both call its `find`.

That has three steps. `collect` decodes each prediction whose objectness passes into a row of floats: its box
relative to the picture, its objectness, and each class's score, which is 0 unless it passes too. `suppress` is the NMS
of base/boxes.py on those rows. Last, the survivors are written out in the picture's pixels.
"""

import ctypes
import math
from collections.abc import Sequence
from enum import IntEnum

import numpy as np

from ..base.boxes import Candidates, Survivors
from ..base.types import Floats, Size
from ..model.graph import Graph
from .decoding import Received, boxes
from .ir import Array, Code, Module, Scalar
from .kernels.kernel import Strides
from .program import Program
from .targets import LoadedCode

DETECTION = np.dtype([("xyxy", "f4", 4), ("score", "f4"), ("class_id", "i4")])  # the struct of the C library's header
_WITH_ROW = np.dtype([*DETECTION.descr, ("row", "i4")])
_FIRST_SCORE = 5  # in a row
_MOST_COMPARISONS = 10_000_000  # past which NumPy's NMS is quicker, since its classes share their overlaps
_WORD = 2**32

_Find = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_void_p] * 8, *[ctypes.c_float] * 4)


class Failure(IntEnum):
    """What is returned in place of a count."""

    BAD_ARGUMENT = -1
    NO_MEMORY = -2
    OVERFLOW = -3
    CROWDED = -4  # never from the C library


class Finder:
    """`find` on a program's memory, for `Program.run` to call. Little is left to Python, which is slow after a pass."""

    def __init__(self, graph: Graph, program: Program) -> None:
        target = program.plan.target
        strides = [place.strides for _, place in program.plan.outputs]
        heads = [(head.spec, head.input_shapes) for head in graph.heads]
        description = repr((heads, strides, graph.size))
        self._code = LoadedCode(target, description, lambda: str(write_find(Module(target), graph, strides, _WITH_ROW)))
        self._find = _Find(self._code.address("find"))
        self._heads = (ctypes.c_int64 * len(heads))(*(output.ctypes.data for output in program.memory.outputs))
        self._rows = np.empty(room_for_rows(graph), np.float32)  # of which little is ever touched
        self._count = (ctypes.c_int64 * 1)()
        # Short of a crowd, scores * rows <= _MOST_COMPARISONS. As scores <= rows * classes, this holds all that pass.
        self._found = np.empty(math.isqrt(_MOST_COMPARISONS * graph.classes), _WITH_ROW)
        self._results = self._rows.ctypes.data, self._count, self._found.ctypes.data, len(self._found)

    def __call__(
        self, size: Size, covered: Sequence[float], thresholds: Floats, lowest: float, nms: float
    ) -> Survivors | Candidates | None:
        """The picture has that `size`, and `covered` such shares of the input's sides. None stands for an overflow.

        The compiled NMS compares each box with its class's survivors. Where so many scores pass that this would take
        long, the candidates come back as they are.
        """
        kept = self._find(self._heads, thresholds.tobytes(), *self._results, *size, lowest, nms, *covered)
        if kept == Failure.NO_MEMORY:
            raise MemoryError
        if kept == Failure.OVERFLOW:
            return None
        rows = self._rows[: self._count[0]].copy()
        candidates = Candidates(rows[:, :4], rows[:, _FIRST_SCORE:], rows[:, 4])
        if kept == Failure.CROWDED:
            return candidates
        found = self._found[:kept]
        classes = found["class_id"].astype(np.int64)
        return Survivors(candidates, found["row"].astype(np.intp), classes, found["xyxy"].copy(), found["score"].copy())

    def __deepcopy__(self, memo: object) -> "Finder":
        return self


def room_for_rows(graph: Graph) -> tuple[int, int]:
    """The shape of the floats that `collect` needs: a row for each prediction, and a last one to work in."""
    predictions = sum(head.spec.prediction_count(head.input_shapes[0]) for head in graph.box_heads)
    return predictions + 1, _FIRST_SCORE + graph.classes


def write_find(module: Module, graph: Graph, strides: Sequence[Strides], struct: np.dtype[np.void]) -> Module:
    """`find` writes the best `capacity` detections as such structs, and gives the count of all, or a failure."""
    classes = graph.classes
    _write_collect(module, graph, strides)
    _write_suppress(module, classes, graph.nms_rule.exponent)
    with module.function("find", "i64", *["i64"] * 8, *["float"] * 4) as code:
        heads, thresholds, room, collected, found, capacity, width, height, lowest, nms, *covered = code.arguments
        count = Array(collected, "i64")[0] = code.call("i64", "collect", heads, thresholds, room, lowest, *covered)
        rows = Array(room, "float")
        passed = code.variable(0)
        for number in code.loop(count):
            scores = rows.after(number * (_FIRST_SCORE + classes) + _FIRST_SCORE)
            for label in code.loop(classes):
                code.finish_if(~is_finite(scores[label]), Failure.OVERFLOW)
                passed[0] += code.choose(scores[label] > 0, 1, 0)

        if struct is _WITH_ROW:
            code.finish_if(passed[0] * count > _MOST_COMPARISONS, Failure.CROWDED)
        work = Array(code.call("i64", "malloc", 8 * (3 * passed[0] + classes)), "i64")
        code.finish_if(work.address.equals(0), Failure.NO_MEMORY)
        result = code.variable(code.call("i64", "suppress", room, count, passed[0], work.address, nms))
        for rank in code.loop(result[0]):
            number, label = work[rank], work[passed[0] + rank]
            row = rows.after(number * (_FIRST_SCORE + classes))
            corners = [edge * side for pair in _edges(row) for edge, side in zip(pair, (width, height), strict=True)]
            with code.when(~is_finite(sum(corners[1:], corners[0]))):
                result[0] = Failure.OVERFLOW
            with code.when(rank < capacity):
                words = [*corners, row[label + _FIRST_SCORE], label, number][: struct.itemsize // 4]
                for place, word in enumerate(words):
                    Array(found + rank * struct.itemsize, "float" if word.type == "float" else "i32")[place] = word
        code.call("void", "free", work.address)
        code.finish(result[0])
    return module


def is_finite(value: Scalar) -> Scalar:
    return (value - value).equals(0)


def _write_collect(module: Module, graph: Graph, strides: Sequence[Strides]) -> None:
    """It takes the heads' addresses, each class's threshold, the room for the rows, the lowest threshold, and the
    shares of the input's width and height that the picture covers. It gives the count of rows.
    """
    with module.function("collect", "i64", "i64", "i64", "i64", "float", "float", "float") as code:
        addresses, thresholds, room, lowest, *covered = code.arguments
        count = code.variable(0)
        scores = Array(room, "float").after(math.prod(room_for_rows(graph)) - graph.classes)
        for number, (head, own) in enumerate(zip(graph.heads, strides, strict=True)):
            values = Array(Array(addresses, "i64")[number], "float")
            received = Received(code, f"head{head.index}", values, head.input_shapes[0], own, graph.size)
            for box in boxes(head.spec, received, lowest, scores):
                row = Array(room, "float").after(count[0] * (_FIRST_SCORE + graph.classes))
                for axis, share in enumerate(covered):
                    row[axis] = (box[axis] - (1 - share) / 2) / share
                    row[2 + axis] = box[2 + axis] / share
                row[4] = box[4]
                for label in code.loop(graph.classes):  # a product, so that NaN stays to be reported
                    passes = scores[label] > Array(thresholds, "float")[label]
                    row[label + _FIRST_SCORE] = scores[label] * code.choose(passes, 1.0, 0.0)
                count[0] += 1
        code.finish(count[0])


def _write_suppress(module: Module, classes: int, exponent: float | None) -> None:
    """It takes the rows, their count, the count of their scores that are not 0, room to work in, and NMS's threshold.

    The room has three words for each such score, and one for each class. The function gives the count of survivors. It
    leaves their rows in the first third of the room, best first, and their classes in the second.
    """
    with module.function("ascending", "i32", "i64", "i64") as code:
        first, second = (Array(address, "i64")[0] for address in code.arguments)
        code.finish(code.choose(first < second, -1, 1))

    with module.function("suppress", "i64", "i64", "i64", "i64", "i64", "float") as code:
        address, count, passed, room, nms = code.arguments
        kept_rows, kept_classes, keys, last_kept = (Array(room, "i64").after(part * passed) for part in range(4))

        def row_at(number: Scalar) -> Array:
            return Array(address, "float").after(number * (_FIRST_SCORE + classes))

        # A key is a score and its place in one integer, so that one sort puts the best first and breaks any ties.
        total = code.variable(0)
        for number in code.loop(count):
            scores = row_at(number).after(_FIRST_SCORE)
            for label in code.loop(classes):
                with code.when(scores[label] > 0):  # the bits of positive floats are in the order of their values
                    bits = Array(scores.address, "i32")[label]
                    keys[total[0]] = (2**31 - 1 - bits) * _WORD + number * classes + label
                    total[0] += 1
        code.call("void", "qsort", keys.address, total[0], 8, code.address("ascending"))

        # The survivors of a class form a chain, from `last_kept` on. Its links replace the keys that are done with.
        for label in code.loop(classes):
            last_kept[label] = -1
        kept = code.variable(0)
        for rank in code.loop(total[0]):
            place = keys[rank] % _WORD
            number, label = place // classes, place % classes
            better = code.variable(code.choose(nms > 0, last_kept[label], -1))
            with code.forever():
                code.leave_if(better[0] < 0)
                code.leave_if(_overlaps(code, row_at(kept_rows[better[0]]), row_at(number), nms, exponent))
                better[0] = keys[better[0]]
            with code.when(better[0] < 0):
                kept_rows[kept[0]] = number
                kept_classes[kept[0]] = label
                keys[kept[0]] = last_kept[label]
                last_kept[label] = kept[0]
                kept[0] += 1
        code.finish(kept[0])


def _overlaps(code: Code, a: Array, b: Array, nms: Scalar, exponent: float | None) -> Scalar:
    """Whether two boxes overlap by more than `nms`. With an exponent, that is by DIoU-NMS's measure."""
    (a_low, a_high), (b_low, b_high) = _edges(a), _edges(b)
    width, height = ((a_high[at].at_most(b_high[at]) - a_low[at].at_least(b_low[at])).at_least(0) for at in (0, 1))
    shared = width * height
    overlap = code.variable(shared / (a[2] * a[3] + b[2] * b[3] - shared))
    if exponent is not None:
        with code.when(overlap[0] > nms):
            across, down = (a_high[at].at_least(b_high[at]) - a_low[at].at_most(b_low[at]) for at in (0, 1))
            dx, dy = (a[at] - b[at] for at in (0, 1))
            distance = (dx * dx + dy * dy) / (across * across + down * down)
            overlap[0] -= code.call("float", "powf", distance, float(exponent))
    return overlap[0] > nms


def _edges(box: Array) -> tuple[list[Scalar], list[Scalar]]:
    """Left and top, and right and bottom."""
    halves = [box[2 + at] / 2 for at in (0, 1)]
    return [box[at] - halves[at] for at in (0, 1)], [box[at] + halves[at] for at in (0, 1)]
