"""Darknet's resize as machine code, straight from bytes. media/resize.py says which pixels it blends.

It is the one function that takes its sizes as arguments, since pictures come in any. So its bounds are not proved as
it is written. They are checked on the tables of each new size instead.
"""

import ctypes
from functools import cache, lru_cache

import numpy as np

from ..base.types import Fit, Floats, Pixels, Size
from ..media.resize import LETTERBOX_GREY, Sampling, sampling
from .ir import Array, Code, Module, Pointer, Scalar, Vector
from .targets import LoadedCode, Target

BYTES = 16  # converted at a time, so no row of a picture may be shorter
_TO_RGB = {1: (0,), 3: (2, 1, 0), 4: (2, 1, 0, 3)}
_PARAMETERS = 11
_Function = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * _PARAMETERS)


class NativeResize:
    """It is called like media.resize.fitted, and threads may share it."""

    def __init__(self, target: Target) -> None:
        self._code = LoadedCode(target, "resize", lambda: str(write_resize(Module(target))))
        self._functions = {channels: _Function(self._code.address(f"resize{channels}")) for channels in _TO_RGB}

    def __call__(self, pixels: Pixels, size: Size, fit: Fit) -> Floats:
        height, width, channels = pixels.shape
        plan = sampling((height, width, channels), size, fit)
        if width * channels < BYTES:
            return plan(pixels)
        pixels = np.ascontiguousarray(pixels, np.uint8)
        output = np.empty((size[1], size[0], channels), np.float32)
        covered = output[plan.area]
        if covered.shape != output.shape:
            output.fill(LETTERBOX_GREY)
        tables = tables_of(plan, height, width)
        blended = np.zeros(width * channels + 1, np.float32)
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


def write_resize(module: Module) -> Module:
    """Add `resize1`, `resize3` and `resize4`, for so many channels."""
    for channels in _TO_RGB:
        with module.function(f"resize{channels}", "void", *["i64"] * _PARAMETERS) as code:
            _write(code, channels)
    return module


def _write(code: Code, channels: int) -> None:
    """For each new row: blend two rows of bytes into one of floats, and then two of its pixels into each new one."""
    picture, row_bytes, scratch = code.arguments[:3]
    rows, row_weights, height = code.arguments[3:6]
    columns, column_weights, width = code.arguments[6:9]
    output, output_row = code.arguments[9:]
    blended, down, across, resized = (
        Pointer(address.to("float*")) for address in (scratch, row_weights, column_weights, output)
    )
    row_bytes = row_bytes.within(BYTES)
    lanes = 1 if channels == 1 else 4
    for y in code.loop(height.within(1)):
        above, below = (picture + Array(rows, "i64")[y * 2 + side] for side in (0, 1))
        upper, lower = ((down + y * 2 + side).broadcast(BYTES) for side in (0, 1))
        for step in code.loop((row_bytes + (BYTES - 1)) // BYTES):
            start = (step * BYTES).at_most(row_bytes - BYTES)  # the last step overlaps the one before
            (blended + start).store(_load_bytes(above + start) * upper + _load_bytes(below + start) * lower)
        for x in code.loop(width.within(1)):
            left, right = (
                (blended + Array(columns, "i64").after(x * 2)[side]).load(lanes)
                * (across + x * 2 + side).broadcast(lanes)
                for side in (0, 1)
            )
            (resized + y * output_row + x * channels).store((left + right).shuffled(_TO_RGB[channels]))


def _load_bytes(address: Scalar) -> Vector:
    type_ = f"<{BYTES} x i8>"
    loaded = address.code.value(type_, f"load {type_}, {address.to(f'{type_}*')}, align 1")
    return address.code.vector(BYTES, f"uitofp {loaded} to <{BYTES} x float>")
