"""Darknet's resize as machine code, straight from bytes. media/resize.py says which pixels it blends.

It is the one function that takes its sizes as arguments, since pictures come in any. So its bounds are not proved as
it is written. They are checked on the tables of each new size instead.
"""

import ctypes
from functools import cache, lru_cache

import numpy as np

from ..base.types import Fit, Floats, Pixels, Size
from ..media.resize import LETTERBOX_GREY, Sampling, sampling
from .ir import Code, Index, Pointer, Region, Vector
from .plan import join_functions
from .program import Library
from .targets import Target

_BYTES = 16  # converted at a time
_TO_RGB = {1: (0,), 3: (2, 1, 0), 4: (2, 1, 0, 3)}
_PARAMETERS = (
    "i8* %picture, i64 %row_bytes, float* %blended, i64* %rows, float* %row_weights, i64 %height, "
    "i64* %columns, float* %column_weights, i64 %width, float* %output, i64 %output_row"
)
_Function = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 11)


class NativeResize:
    """It is called like media.resize.fitted, and threads may share it."""

    def __init__(self, target: Target) -> None:
        self._library = Library(target, "resize", lambda: write_resize(target))
        self._functions = {channels: _Function(self._library.address(f"resize{channels}")) for channels in _TO_RGB}

    def __call__(self, pixels: Pixels, size: Size, fit: Fit) -> Floats:
        height, width, channels = pixels.shape
        plan = sampling((height, width, channels), size, fit)
        if width * channels < _BYTES:
            return plan(pixels)
        pixels = np.ascontiguousarray(pixels, np.uint8)
        output = np.empty((size[1], size[0], channels), np.float32)
        covered = output[plan.area]
        if covered.shape != output.shape:
            output.fill(LETTERBOX_GREY)
        tables, blended = tables_of(plan, height, width), np.zeros(width * channels + 1, np.float32)
        rows, row_weights, columns, column_weights = (table.ctypes.data for table in tables)
        self._functions[channels](
            *(pixels.ctypes.data, width * channels, blended.ctypes.data),
            *(rows, row_weights, covered.shape[0]),
            *(columns, column_weights, covered.shape[1]),
            *(covered.ctypes.data, size[0] * channels),
        )
        return output


@cache
def native_resize(target: Target) -> NativeResize:
    return NativeResize(target)


@lru_cache(maxsize=4)
def tables_of(plan: Sampling, height: int, width: int) -> list[np.ndarray]:
    """For each new row, and then for each new column, the offsets of its two neighbours and their weights."""
    tables: list[np.ndarray] = []
    for taps, count, stride, scale in (
        (plan.rows, height, width * plan.channels, 255),
        (plan.columns, width, plan.channels, 1),
    ):
        if not 0 <= taps.places.min() <= taps.places.max() < count:
            raise IndexError("a resize would read outside the picture")
        tables += [
            np.array(taps.places.T * stride, np.int64, order="C"),
            np.array(taps.weights.T / scale, np.float32, order="C"),
        ]
    return tables


def write_resize(target: Target) -> str:
    return join_functions({f"resize{channels}": _write(target, channels) for channels in _TO_RGB}, _PARAMETERS)


def _write(target: Target, channels: int) -> Code:
    """For each new row: blend two rows of bytes into one of floats, and then two of its pixels into each new one."""
    code, lanes = Code(target), 1 if channels == 1 else 4
    row_bytes, height, width, output_row = (
        Index(code, f"%{name}", 1, 2**40) for name in ("row_bytes", "height", "width", "output_row")
    )
    blended, row_weights, column_weights, output = (
        Pointer(code, f"%{name}", Region()) for name in ("blended", "row_weights", "column_weights", "output")
    )

    def entry(table: str, number: Index) -> Index:
        return Index(
            code,
            code.value(f"load i64, i64* {code.value(f'getelementptr i64, i64* %{table}, i64 {number.name}')}"),
            0,
            2**40,
        )

    def picture_bytes(offset: Index) -> Vector:
        address, kind = code.value(f"getelementptr i8, i8* %picture, i64 {offset.name}"), f"<{_BYTES} x i8>"
        loaded = code.value(f"load {kind}, {kind}* {code.value(f'bitcast i8* {address} to {kind}*')}, align 1")
        return Vector(code, code.value(f"uitofp {kind} {loaded} to <{_BYTES} x float>"), _BYTES)

    for y in code.loop(height):
        above, below = entry("rows", y * 2), entry("rows", y * 2 + 1)
        upper, lower = ((row_weights + y * 2 + side).broadcast(_BYTES) for side in (0, 1))
        for step in code.loop((row_bytes + (_BYTES - 1)) // _BYTES):
            start = (step * _BYTES).at_most(row_bytes - _BYTES)  # the last step overlaps the one before
            (blended + start).store(picture_bytes(above + start) * upper + picture_bytes(below + start) * lower)
        for x in code.loop(width):
            left, right = (
                (blended + entry("columns", x * 2 + side)).load(lanes)
                * (column_weights + x * 2 + side).broadcast(lanes)
                for side in (0, 1)
            )
            (output + y * output_row + x * channels).store((left + right).shuffled(_TO_RGB[channels]))
    return code
