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
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np
from numpy.lib.stride_tricks import as_strided

from ..base.types import Fit, Floats, Pixels, StageTime
from ..media.resize import resized_size
from ..model.weights import Arrays
from ..sections.spec import Shape
from .ir import Module, Pointer
from .kernels.fitting import Source
from .kernels.kernel import LINE, round_up
from .plan import Place, Plan, write_module
from .scheduler import COUNTER_WORDS, Team
from .targets import LoadedCode, Target

_PEAK_ROUNDS = 2_000_000
_PEAK_TRIES = 10

T = TypeVar("T")
Job = Callable[[], object]
Allocate = Callable[[Sequence[int]], list[Floats]]  # gives zeroed arrays of these lengths
_Lead = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 5)  # ctypes lets go of the GIL for the call
_Help = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 3)
_Callback = ctypes.CFUNCTYPE(None)


def allocate(lengths: Sequence[int]) -> list[Floats]:
    """From one block, which NumPy backs with huge pages. Each array starts on a cache line."""
    ends = list(accumulate((round_up(length, LINE) for length in lengths), initial=0))
    block = np.zeros(ends[-1] + LINE, np.float32)
    block = block[-block.ctypes.data // 4 % LINE :]
    return [block[start : start + length] for start, length in zip(ends, lengths, strict=False)]


class Picture(NamedTuple):
    """uint8 (H, W, C) in OpenCV's channel order, of any size, and how it is to be brought to the input's."""

    pixels: Pixels
    fit: Fit


class Buffers:
    """A plan's memory. `arrays[thread][buffer]` is the same array for all threads, unless the buffer is per thread."""

    def __init__(self, plan: Plan, allocate: Allocate = allocate) -> None:
        self._plan = plan
        lengths = [buffer.floats for buffer in plan.buffers for _ in range(plan.copies(buffer))]
        fresh = iter(allocate(lengths))
        copies = [[next(fresh) for _ in range(plan.copies(buffer))] for buffer in plan.buffers]
        self.arrays = [[arrays[thread % len(arrays)] for arrays in copies] for thread in range(plan.threads)]
        self.source = self.arrays[0][plan.source.buffer].view(np.int64)[: len(Source._fields)]
        self.input = self._view(*plan.input)
        self.outputs = [self._view(*output) for output in plan.outputs]

    def fill(self, layers: Iterable[Arrays]) -> None:
        """Pack the weights into their buffers."""
        with np.errstate(all="ignore"):  # what overflows here is reported by the results
            for kernel, values, (buffer, offset) in self._plan.packings(layers):
                kernel.pack(self.arrays[0][buffer][offset : offset + kernel.weight_floats], *values)

    def point_to(self, picture: Picture) -> Pixels:
        """Tell the first stage where the picture is. Give the array that must stay in memory for that."""
        pixels = np.ascontiguousarray(picture.pixels, np.uint8)
        height, width, channels = pixels.shape
        if channels != self.input.shape[2] or not pixels.size:
            raise ValueError(f"a picture of {pixels.shape} cannot be fitted to {self.input.shape}")
        resized = resized_size((width, height), self.input.shape[1::-1], picture.fit)
        is_letterboxed = picture.fit == "letterbox"
        words: Any = Source(pixels.ctypes.data, width, height, width * channels, *resized, is_letterboxed)
        self.source[:] = words
        return pixels

    def _view(self, shape: Shape, place: Place) -> Floats:
        """As (H, W, C)."""
        start = self.arrays[0][place.address.buffer][place.address.offset :]
        return as_strided(start, (*shape.grid, shape.channels), (4 * place.strides.row, 4 * place.strides.pixel, 4))


class Program:
    """Threads may share it. Their passes take turns, since each uses all of the cores."""

    def __init__(self, plan: Plan, layers: Iterable[Arrays], allocate: Allocate = allocate) -> None:
        self.plan = plan
        self._code = LoadedCode(plan.target, plan.description(), lambda: str(write_module(plan)))
        self.memory = Buffers(plan, allocate)
        self.memory.fill(layers)
        self._lead = _Lead(self._code.address("lead"))
        self._help = _Help(self._code.address("help"))

        # The tables that scheduler.py describes. Each thread has its own arguments, and so its own calls.
        self._stages = np.array(plan.stage_table, np.int64)
        functions = [self._code.address(f"kernel{call.function}") for call in plan.calls]
        self._arguments = []
        self._calls = []
        for arrays in self.memory.arrays:
            starts = [array.ctypes.data for array in arrays]
            arguments = [
                np.array([starts[buffer] + 4 * offset for buffer, offset in call.arguments], np.int64)
                for call in plan.calls
            ]
            self._arguments.append(arguments)
            self._calls.append(np.column_stack([functions, [own.ctypes.data for own in arguments]]).astype(np.int64))
        calls = self._calls[0].ctypes.data
        self._from_a_picture = calls, self._stages.ctypes.data, len(self._stages)
        self._from_the_input = calls, self._stages[1:].ctypes.data, len(self._stages) - 1
        self._teams: dict[int, _Team] = {}

    def __call__(self, x: Picture | Floats, after_stage: Callable[[], object] | None = None) -> list[Floats]:
        """From a picture, or from the input itself, to what each head receives. All are (H, W, C)."""
        return self.run(x, lambda: [output.copy() for output in self.memory.outputs], after_stage)

    def run(self, x: Picture | Floats, read: Callable[[], T], after_stage: Callable[[], object] | None = None) -> T:
        """Run a pass, and give what `read` takes from the memory before the next can begin."""
        process = os.getpid()  # after a fork, the lock and the pass may belong to a thread that is gone
        team = self._teams.get(process) or self._teams.setdefault(process, _Team(self.plan))
        with team.turn:
            if isinstance(x, Picture):
                _kept_in_memory = self.memory.point_to(x)
                tables = self._from_a_picture
            else:
                self.memory.input[...] = np.reshape(x, self.memory.input.shape)
                tables = self._from_the_input
            for thread, jobs in enumerate(team.helpers, start=1):
                jobs.put(partial(self._join, team, thread))  # one that starts late finds the pass over
            self._lead(team.address, *tables, after_stage and _Callback(after_stage))
            return read()

    def __deepcopy__(self, memo: object) -> Self:
        """Copies share it, as threads may. Its tables hold addresses, which no copy of them would own."""
        return self

    def _join(self, team: "_Team", thread: int) -> None:
        self._help(team.address, self._calls[thread].ctypes.data, thread)


class _Team:
    """What the threads of one process share as they run one program."""

    def __init__(self, plan: Plan) -> None:
        self.turn = threading.Lock()
        # Asked for once, since `cache` may give racing callers different threads, and no two may share a number.
        self.helpers = _helpers(os.getpid(), plan.threads - 1)
        self._counters = np.zeros((len(plan.stages), plan.threads + 1, COUNTER_WORDS), np.int64)
        self._words = np.zeros(Team.WORDS, np.int64)
        self._words[: Team.STAGES] = plan.threads, self._counters.ctypes.data, _yield_address()
        self.address = self._words.ctypes.data


@cache
def _helpers(process: int, count: int) -> list[SimpleQueue[Job]]:
    """The queues of the threads that all programs share. Threads do not survive a fork, so the child gets new ones."""
    if not count:
        return []
    others = _helpers(process, count - 1)
    jobs: SimpleQueue[Job] = SimpleQueue()
    try:
        threading.Thread(target=_serve, args=[jobs], name="darknet-py native", daemon=True).start()
    except RuntimeError:  # the system allows no more, or Python is shutting down
        return others
    return [*others, jobs]


def _serve(jobs: SimpleQueue[Job]) -> None:
    while True:
        while jobs.qsize() > 1:  # those passes are over
            jobs.get()
        jobs.get()()


@cache
def _yield_address() -> int:
    if sys.platform == "win32":
        function = ctypes.windll.kernel32.SwitchToThread
    else:
        function = ctypes.CDLL(None).sched_yield
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def time_stages(program: Program, x: Picture, seconds: float) -> list[StageTime]:
    """For `bench --per-layer`: each stage's median time, over that many seconds of passes."""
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
