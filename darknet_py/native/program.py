"""A plan with its machine code, its memory and its weights, ready to run.

Machine code in this process. It comes from the cache if it was compiled before.

What `bench --per-layer` shows: the time of each stage, and how much arithmetic this processor can do at best.
"""

import ctypes
import os
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import accumulate
from typing import NamedTuple, Self

import llvmlite
import llvmlite.binding as llvm
import numpy as np
from numpy.lib.stride_tricks import as_strided

from ..base import cache
from ..base.types import Floats, StageTime
from ..model.weights import Arrays
from ..sections.spec import Shape
from .ir import Code, Pointer, Region
from .kernels.kernel import LINE, round_up
from .plan import Place, Plan, join_functions, machine_code, target_machine, write_module
from .scheduler import COUNTER_WORDS, offer_to_helpers, write_scheduler, yield_address
from .targets import Target


class Library:
    """`description` must tell apart everything that `write`, which gives the module's text, depends on."""

    def __init__(self, target: Target, description: str, write: Callable[[], str]) -> None:
        key = cache.cache_key("native", llvmlite.__version__, llvm.get_process_triple(), target, description)
        if not (stored := cache.fetch(key)):
            cache.store(key, stored := [machine_code(write(), target)])
        self._loader = llvm.create_mcjit_compiler(llvm.parse_assembly(""), target_machine(target))
        self._loader.add_object_file(llvm.ObjectFileRef.from_data(stored[0]))
        self._loader.finalize_object()

    def address(self, function: str) -> int:
        """It is good for as long as this object lives."""
        if not (address := self._loader.get_function_address(function)):
            raise LookupError(f"the compiled code has no function {function}")
        return int(address)


Allocate = Callable[[Sequence[int]], list[Floats]]  # gives zeroed arrays of these lengths

_Run = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 8)  # ctypes lets go of the GIL for the call


def allocate(lengths: Sequence[int]) -> list[Floats]:
    """From one block, which NumPy backs with huge pages. Each array starts on a cache line."""
    ends = list(accumulate((round_up(length, LINE) for length in lengths), initial=0))
    block = np.zeros(ends[-1] + LINE, np.float32)
    block = block[-block.ctypes.data // 4 % LINE :]
    return [block[start : start + length] for start, length in zip(ends, lengths, strict=False)]


class Buffers:
    """A plan's memory. `arrays[thread][buffer]` is the same array for all threads, unless the buffer is per thread."""

    def __init__(self, plan: Plan, allocate: Allocate = allocate) -> None:
        self._plan, threads = plan, plan.threads
        copies = [plan.copies(buffer) for buffer in plan.buffers]
        fresh = iter(
            allocate([buffer.floats for buffer, count in zip(plan.buffers, copies, strict=True) for _ in range(count)])
        )
        owned = [[next(fresh) for _ in range(count)] for count in copies]
        self.arrays = [[arrays[thread % len(arrays)] for arrays in owned] for thread in range(threads)]
        self.input, self.outputs = self._view(*plan.input), [self._view(*output) for output in plan.outputs]

    def fill(self, layers: Iterable[Arrays]) -> None:
        """Pack the weights, taking one layer's arrays at a time so that they are never all in memory twice."""
        waiting: dict[int, list[Callable[[Arrays], None]]] = {}
        for calls, operations in zip(self._plan.stages, self._plan.operations, strict=True):
            for call, operation in zip(calls, operations, strict=True):
                for packing in operation.packings:
                    packed = self.arrays[0][call.arguments[0].buffer]
                    waiting.setdefault(packing.layer, []).append(partial(packing, packed))
        with np.errstate(all="ignore"):  # what overflows here is reported by the results
            for index, arrays in enumerate(layers):
                for pack in waiting.get(index, ()):
                    pack(arrays)

    def _view(self, shape: Shape, place: Place) -> Floats:
        """As (H, W, C)."""
        start = self.arrays[0][place.address.buffer][place.address.offset :]
        return as_strided(start, (*shape.grid, shape.channels), (4 * place.strides.row, 4 * place.strides.pixel, 4))


class _Pass(NamedTuple):
    """What must stay in memory for as long as a thread may still work on a forward pass."""

    counters: np.ndarray
    picture: Floats


class Program:
    """Threads may share it. Their passes take turns, since each uses all of the cores."""

    def __init__(self, plan: Plan, layers: Iterable[Arrays], allocate: Allocate = allocate) -> None:
        self.plan = plan
        self._library = Library(
            plan.target, plan.description(), lambda: write_module(plan) + write_scheduler(plan.target)
        )
        self._memory = Buffers(plan, allocate)
        self._memory.fill(layers)
        self._run = _Run(self._library.address("run"))

        # The tables that scheduler.py describes.
        calls = [call for stage in plan.stages for call in stage]
        ends = list(accumulate(map(len, plan.stages)))
        self._stages = np.array(
            [(plan.tasks(stage), end - len(stage), end) for stage, end in zip(plan.stages, ends, strict=True)], np.int64
        )
        functions = [self._library.address(f"kernel{number}") for number in range(len(plan.functions))]
        self._arguments, self._calls = [], []
        for arrays in self._memory.arrays:
            starts = [array.ctypes.data for array in arrays]
            arguments = [
                np.array([starts[buffer] + 4 * offset for buffer, offset in call.arguments], np.int64) for call in calls
            ]
            self._arguments.append(arguments)
            self._calls.append(
                np.array(
                    [(functions[call.function], own.ctypes.data) for call, own in zip(calls, arguments, strict=True)],
                    np.int64,
                )
            )
        self._tables = [(self._stages.ctypes.data, len(plan.stages), own.ctypes.data) for own in self._calls]
        self._locks: dict[int, threading.Lock] = {}
        self._unfinished: dict[int, _Pass] = {}

    def __call__(self, x: Floats, after_stage: Callable[[], object] | None = None) -> list[Floats]:
        """From one picture to what each head receives, all as (H, W, C)."""
        picture = np.ascontiguousarray(x, np.float32)
        if picture.shape != self._memory.input.shape:
            raise ValueError(f"this program is for a picture of {self._memory.input.shape}, not of {picture.shape}")
        process = os.getpid()  # after a fork, the lock and the pass may belong to a thread that is gone
        with self._locks.setdefault(process, threading.Lock()):
            if process in self._unfinished:  # Ctrl-C came between its start and its end, and helpers may be at it
                self._take_part(self._unfinished[process], 0)
            # Each pass has new counters, so that a helper that is late for one cannot disturb the next.
            counters = np.zeros((len(self.plan.stages), self.plan.threads + 1, COUNTER_WORDS), np.int64)
            for arguments in self._arguments:
                arguments[0][-1] = picture.ctypes.data  # the input of the first call
            this_pass = self._unfinished[process] = _Pass(counters, picture)
            offer_to_helpers([partial(self._take_part, this_pass, thread) for thread in range(1, self.plan.threads)])
            self._take_part(this_pass, 0, after_stage)
            del self._unfinished[process]
            return [output.copy() for output in self._memory.outputs]

    def __deepcopy__(self, memo: object) -> Self:
        """Copies share it, as threads may. Its tables hold addresses, which no copy of them would own."""
        return self

    def _take_part(self, this_pass: _Pass, thread: int, after_stage: Callable[[], object] | None = None) -> None:
        callback = ctypes.CFUNCTYPE(None)(after_stage) if after_stage else None
        hook = ctypes.cast(callback, ctypes.c_void_p).value if callback else 0
        self._run(
            *self._tables[thread], this_pass.counters.ctypes.data, thread, self.plan.threads, yield_address(), hook
        )


_PEAK_ROUNDS, _PEAK_TRIES = 2_000_000, 10


def time_stages(program: Program, x: Floats, seconds: float) -> list[StageTime]:
    """The median of each stage's time, over as many passes on the (H, W, C) picture as fit in that long."""
    passes: list[list[float]] = []
    end = time.perf_counter() + seconds
    while len(passes) < 3 or time.perf_counter() < end:
        passes.append([time.perf_counter()])
        program(x, lambda: passes[-1].append(time.perf_counter()))
    peak, plan = _peak_multiplications(program.plan.target, program.plan.threads), program.plan
    return [
        StageTime(
            layers=sorted({layer for operation in stage for layer in operation.layers}),
            kernels=[operation.kernel.label for operation in stage],
            tasks=stage[0].kernel.tasks,
            ms=1000 * taken,
            share_of_peak=sum(operation.kernel.multiplications for operation in stage) / taken / peak,
        )
        for stage, taken in zip(plan.operations, np.median(np.diff(passes), axis=0).tolist(), strict=True)
    ]


def _peak_multiplications(target: Target, threads: int) -> float:
    """How many multiply-adds the threads do in a second when they do nothing else, and touch no memory."""
    count = target.registers - 2
    library = Library(target, "peak", lambda: _write_peak(target, count))
    function = ctypes.CFUNCTYPE(None, ctypes.c_int64)(library.address("peak"))
    arrays = np.zeros((threads, count * target.lanes), np.float32)
    times = []
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(_PEAK_TRIES):
            started = time.perf_counter()
            list(pool.map(function, [array.ctypes.data for array in arrays]))
            times.append(time.perf_counter() - started)
    return arrays.size * _PEAK_ROUNDS / min(times)


def _write_peak(target: Target, count: int) -> str:
    code = Code(target)
    places = [Pointer(code, "%values", Region()) + number * target.lanes for number in range(count)]
    sums = [place.load(target.lanes) for place in places]
    factor = sums[0]
    for _ in code.loop(_PEAK_ROUNDS, sums):
        sums[:] = [value * factor + factor for value in sums]
    for place, value in zip(places, sums, strict=True):
        place.store(value)
    return join_functions({"peak": code}, "float* %values")
