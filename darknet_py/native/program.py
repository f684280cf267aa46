"""A plan with its machine code, its memory, its weights and its threads, ready to run."""

import ctypes
import os
import sys
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from itertools import accumulate
from queue import SimpleQueue
from typing import NamedTuple, Self

import numpy as np
from numpy.lib.stride_tricks import as_strided

from ..base.types import Floats, StageTime
from ..model.weights import Arrays
from ..sections.spec import Shape
from .ir import Module, Pointer
from .kernels.kernel import LINE, round_up
from .plan import Place, Plan, write_module
from .scheduler import COUNTER_WORDS
from .targets import LoadedCode, Target

_PEAK_ROUNDS = 2_000_000
_PEAK_TRIES = 10

Job = Callable[[], object]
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
        self._plan = plan
        lengths = [buffer.floats for buffer in plan.buffers for _ in range(plan.copies(buffer))]
        fresh = iter(allocate(lengths))
        copies = [[next(fresh) for _ in range(plan.copies(buffer))] for buffer in plan.buffers]
        self.arrays = [[arrays[thread % len(arrays)] for arrays in copies] for thread in range(plan.threads)]
        self.input = self._view(*plan.input)
        self.outputs = [self._view(*output) for output in plan.outputs]

    def fill(self, layers: Iterable[Arrays]) -> None:
        """Pack the weights into their buffers."""
        with np.errstate(all="ignore"):  # what overflows here is reported by the results
            for kernel, values, (buffer, offset) in self._plan.packings(layers):
                kernel.pack(self.arrays[0][buffer][offset : offset + kernel.weight_floats], *values)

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
        self._code = LoadedCode(plan.target, plan.description(), lambda: str(write_module(plan)))
        self._memory = Buffers(plan, allocate)
        self._memory.fill(layers)
        self._run = _Run(self._code.address("run"))

        # The tables that scheduler.py describes. Each thread has its own arguments, and so its own calls.
        self._stages = np.array(plan.stage_table, np.int64)
        functions = [self._code.address(f"kernel{call.function}") for call in plan.calls]
        self._arguments = []
        self._calls = []
        for arrays in self._memory.arrays:
            starts = [array.ctypes.data for array in arrays]
            arguments = [
                np.array([starts[buffer] + 4 * offset for buffer, offset in call.arguments], np.int64)
                for call in plan.calls
            ]
            self._arguments.append(arguments)
            self._calls.append(np.column_stack([functions, [own.ctypes.data for own in arguments]]).astype(np.int64))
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
            jobs = [partial(self._take_part, this_pass, thread) for thread in range(1, self.plan.threads)]
            _helpers(process).offer(jobs)
            self._take_part(this_pass, 0, after_stage)
            del self._unfinished[process]
            return [output.copy() for output in self._memory.outputs]

    def __deepcopy__(self, memo: object) -> Self:
        """Copies share it, as threads may. Its tables hold addresses, which no copy of them would own."""
        return self

    def _take_part(self, this_pass: _Pass, thread: int, after_stage: Callable[[], object] | None = None) -> None:
        callback = ctypes.CFUNCTYPE(None)(after_stage) if after_stage else None
        hook = ctypes.cast(callback, ctypes.c_void_p).value if callback else 0
        counters = this_pass.counters.ctypes.data
        self._run(*self._tables[thread], counters, thread, self.plan.threads, _yield_address(), hook)


class _Helpers:
    """The threads that all programs of a process share. They sleep until there is a pass to help with."""

    def __init__(self) -> None:
        self._jobs: SimpleQueue[Job] = SimpleQueue()
        self._lock = threading.Lock()
        self._started = 0

    def offer(self, jobs: Sequence[Job]) -> None:
        """Nobody waits for these jobs. One that starts late finds that its pass is over, and does nothing."""
        with self._lock:
            while self._started < len(jobs):
                try:
                    threading.Thread(target=self._serve, name="darknet-py native", daemon=True).start()
                except RuntimeError:  # the system allows no more, or Python is shutting down
                    break
                self._started += 1
        for job in jobs[: self._started]:
            self._jobs.put(job)

    def _serve(self) -> None:
        while True:
            self._jobs.get()()


@cache
def _helpers(process: int) -> _Helpers:
    """Threads do not survive a fork, so the child gets new ones."""
    return _Helpers()


@cache
def _yield_address() -> int:
    """The system's function that lets another thread have this core."""
    if sys.platform == "win32":
        function = ctypes.windll.kernel32.SwitchToThread
    else:
        function = ctypes.CDLL(None).sched_yield
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def time_stages(program: Program, x: Floats, seconds: float) -> list[StageTime]:
    """For `bench --per-layer`: each stage's median time, over that many seconds of passes on an (H, W, C) picture."""
    passes: list[list[float]] = []
    end = time.perf_counter() + seconds
    while len(passes) < 3 or time.perf_counter() < end:
        passes.append([time.perf_counter()])
        program(x, lambda: passes[-1].append(time.perf_counter()))
    plan = program.plan
    peak = _peak_multiplications(plan.target, plan.threads)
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
    code = LoadedCode(target, "peak", lambda: _write_peak(target, count))
    function = ctypes.CFUNCTYPE(None, ctypes.c_int64)(code.address("peak"))
    arrays = np.zeros((threads, count * target.lanes), np.float32)
    times = []
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(_PEAK_TRIES):
            started = time.perf_counter()
            list(pool.map(function, [array.ctypes.data for array in arrays]))
            times.append(time.perf_counter() - started)
    return arrays.size * _PEAK_ROUNDS / min(times)


def _write_peak(target: Target, count: int) -> str:
    module = Module(target)
    with module.function("peak", "void", "float*") as code:
        places = [Pointer(code.arguments[0]) + number * target.lanes for number in range(count)]
        sums = [place.load(target.lanes) for place in places]
        factor = sums[0]
        for _ in code.loop(_PEAK_ROUNDS, sums):
            sums[:] = [value * factor + factor for value in sums]
        for place, value in zip(places, sums, strict=True):
            place.store(value)
    return str(module)
