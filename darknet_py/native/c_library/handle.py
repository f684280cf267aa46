"""Opening and closing a handle, and running a forward pass on its threads.

A handle is one mapping of memory. It holds its fields, the buffers that all threads share, each thread's own buffers,
each thread's tables, and last the scheduler's counters. The helper threads sleep until a pass begins. The caller's
thread can finish a pass alone, so a helper that is late, or that could not be started, does no harm.
"""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from enum import IntEnum
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from ...base.types import Floats
from ...model.weights import Arrays
from ..ir import Array, Code, Int, Module, Pointer, Scalar
from ..kernels.kernel import LINE, round_up
from ..kernels.winograd import Winograd
from ..plan import Address, Plan
from ..scheduler import COUNTER_WORDS, MOST_THREADS, Team

_FIELDS_BYTES = 4096
_CPU_SET_WORDS = 128
# Linux's numbers for mmap and madvise.
_READ_AND_WRITE = 0x3
_PRIVATE_AND_ANONYMOUS = 0x22
_HUGE_PAGES = 14
# For each x86 target, the bits that it needs of CPUID leaf 1's ECX, of leaf 7's EBX, and of the system's XCR0.
_X86_NEEDS = {"avx2": (0x38D81001, 0x128, 0x6), "avx512": (0x38D81001, 0xD0030128, 0xE6)}


class Transfer(NamedTuple):
    """How `open` brings some of the stored weights into a handle's memory. Places and lengths are in floats.

    Winograd's filters are two to seven times as large once they are transformed. So they are stored as the 9 rows of
    `length` that they start as, and become `places` rows through the `matrix`. With no `places`, it is a plain copy.
    """

    target: int
    source: int
    length: int
    places: int = 0
    matrix: int = 0


class Layout:
    """Where each of a plan's buffers lies in a handle's memory. Lengths and places are in floats."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.calls = plan.calls
        self.shared_floats = 0
        self.floats_of_a_thread = 0
        self._starts = []
        for buffer in plan.buffers:
            if buffer.is_per_thread:
                self._starts.append(self.floats_of_a_thread)
                self.floats_of_a_thread += round_up(buffer.floats, LINE)
            else:
                self._starts.append(self.shared_floats)
                self.shared_floats += round_up(buffer.floats, LINE)

    def place(self, address: Address) -> int:
        """Within the shared buffers, or within a thread's own."""
        return self._starts[address.buffer] + address.offset

    @property
    def first_arguments(self) -> list[int]:
        """For each call, where its own start among `arguments`."""
        return list(accumulate((len(call.arguments) for call in self.calls[:-1]), initial=0))

    @property
    def arguments(self) -> list[tuple[int, int]]:
        """For each argument of each call: whether it is the thread's own, and its place."""
        addresses = (address for call in self.calls for address in call.arguments)
        return [(self.plan.buffers[address.buffer].is_per_thread, self.place(address)) for address in addresses]


class StoredWeights:
    """The floats that the file holds, in `parts`, with the `transfers` that unpack them."""

    def __init__(self, layout: Layout, layers: Iterable[Arrays]) -> None:
        self.parts: list[Floats] = []
        self.transfers: list[Transfer] = []
        self.floats = 0
        self._matrices: dict[int, int] = {}
        with np.errstate(all="ignore"):  # the self-check reports what overflows here
            for kernel, values, address in layout.plan.packings(layers):
                if isinstance(kernel, Winograd):
                    self._add_winograd(layout.place(address), kernel, *values)
                else:
                    packed = np.zeros(kernel.weight_floats, np.float32)
                    kernel.pack(packed, *values)
                    self._add_copy(layout.place(address), packed)

    def _add_winograd(self, target: int, kernel: Winograd, *values: Floats) -> None:
        weights, biases = values
        self._add_copy(target, biases)
        if kernel.side not in self._matrices:
            self._matrices[kernel.side] = self._store(kernel.transform)
        matrix = self._matrices[kernel.side]
        for number, block in enumerate(kernel.by_block(weights)):
            length = block.shape[1]
            start = target + len(biases) + number * kernel.places * length
            self.transfers.append(Transfer(start, self._store(block), length, kernel.places, matrix))

    def _add_copy(self, target: int, values: Floats) -> None:
        self.transfers.append(Transfer(target, self._store(values), values.size))

    def _store(self, values: Floats) -> int:
        self.parts.append(np.ascontiguousarray(values, np.float32).ravel())
        self.floats += values.size
        return self.floats - values.size


class _Field(IntEnum):
    """By their place among a handle's 64-bit words. Eight words hold a mutex or a condition of any Linux."""

    BYTES = 0
    HELPERS = 2  # that were started
    NUMBERED = 3  # the helpers that have taken a number
    PASSES = 4
    IS_CLOSING = 6
    TURN = 8  # the mutex that a caller holds throughout
    LOCK = 16  # the mutex for the fields above
    CHANGE = 24  # the condition that tells of them
    TEAM = 32  # the scheduler's words
    HELPER_IDS = 40


class Handle:
    """A handle's parts, within the function that is being written."""

    def __init__(self, address: Scalar, layout: Layout) -> None:
        self.address = address
        self.layout = layout
        self.fields = Array(address, "i64")
        self.floats = Array(address + _FIELDS_BYTES, "float")

    def own_floats(self, thread: Int) -> Array:
        return self.floats.after(thread * self.layout.floats_of_a_thread + self.layout.shared_floats)

    def tables(self, thread: Int, threads: Scalar) -> Array:
        """The thread's table of calls, which its arguments follow. Past the last thread come the counters."""
        words = round_up(2 * len(self.layout.calls) + len(self.layout.arguments), COUNTER_WORDS)
        return Array(self.own_floats(threads).address, "i64").after(thread * words)

    def calls(self, thread: Int) -> tuple[Scalar, Scalar]:
        """The scheduler's first two arguments: the team, and this thread's calls."""
        team = self.fields.after(_Field.TEAM)
        return team.address, self.tables(thread, team[Team.THREADS]).address

    def counter_bytes(self, threads: Scalar) -> Scalar:
        return (threads + 1) * (8 * COUNTER_WORDS * len(self.layout.plan.stages))

    def pthread(self, function: str, *fields: _Field) -> None:
        self.address.code.call("i32", f"pthread_{function}", *(self.fields.after(field).address for field in fields))

    @contextmanager
    def locked(self, mutex: _Field = _Field.LOCK) -> Iterator[None]:
        self.pthread("mutex_lock", mutex)
        yield
        self.pthread("mutex_unlock", mutex)

    def in_turn(self) -> AbstractContextManager[None]:
        """Keep other callers out of this handle."""
        return self.locked(_Field.TURN)


def write_handle(module: Module, name: str, layout: Layout, weights: StoredWeights) -> None:
    """Write `NAME_open`, `NAME_close`, and `forward`, which takes a handle."""
    tables = {
        "stages": layout.plan.stage_table,
        "arguments": layout.arguments,
        "first_arguments": layout.first_arguments,
        "transfers": weights.transfers,
    }
    for table, rows in tables.items():
        module.table(table, np.array(rows, np.int64).tobytes())
    kernels = ", ".join(f"i64 {module.address(f'kernel{call.function}')}" for call in layout.calls)
    module.constant("kernels", f"[{len(layout.calls)} x i64]", f"[{kernels}]")
    _write_passes(module, layout)
    _write_helper(module, layout)
    _write_open(module, name, layout, len(weights.transfers))
    _write_close(module, name, layout)


def _write_open(module: Module, name: str, layout: Layout, transfers: int) -> None:
    with module.function(f"{name}_open", "i64", "i32") as code:
        [asked] = code.arguments
        code.finish_if(asked < 0, 0)
        _require_instructions(code)
        threads = code.choose(asked > 0, asked, _allowed_threads(code)).at_most(MOST_THREADS)
        nowhere = Handle(code.number(0), layout)
        size = nowhere.tables(threads, threads).address + nowhere.counter_bytes(threads)
        flags = (code.number(number, "i32") for number in (_READ_AND_WRITE, _PRIVATE_AND_ANONYMOUS, -1))
        address = code.call("i64", "mmap", 0, size, *flags, 0)
        code.finish_if(address.equals(-1), 0)
        code.call("i32", "madvise", address, size, code.number(_HUGE_PAGES, "i32"))

        handle = Handle(address, layout)
        fields = handle.fields
        fields[_Field.BYTES] = size
        team = fields.after(_Field.TEAM)
        team[Team.THREADS] = threads
        team[Team.COUNTERS] = handle.tables(threads, threads).address
        team[Team.YIELD] = code.address("yield_core")
        for kind, field in (("mutex", _Field.TURN), ("mutex", _Field.LOCK), ("cond", _Field.CHANGE)):
            code.call("i32", f"pthread_{kind}_init", fields.after(field).address, 0)
        _unpack_weights(code, handle, transfers)
        for thread in code.loop(threads):
            _fill_tables(code, handle, thread, threads)
        for helper in code.loop(threads - 1):
            identity = fields.after(helper + _Field.HELPER_IDS).address
            status = code.call("i32", "pthread_create", identity, 0, code.address("helper"), address)
            code.leave_if(status.differs(0))
            fields[_Field.HELPERS] = helper + 1
        code.finish(address)


def _write_close(module: Module, name: str, layout: Layout) -> None:
    with module.function(f"{name}_close", "void", "i64") as code, code.when(code.arguments[0].differs(0)):
        handle = Handle(code.arguments[0], layout)
        with handle.locked():
            handle.fields[_Field.IS_CLOSING] = 1
            handle.pthread("cond_broadcast", _Field.CHANGE)
        for helper in code.loop(handle.fields[_Field.HELPERS]):
            code.call("i32", "pthread_join", handle.fields[helper + _Field.HELPER_IDS], 0)
        for kind, field in (("mutex", _Field.TURN), ("mutex", _Field.LOCK), ("cond", _Field.CHANGE)):
            handle.pthread(f"{kind}_destroy", field)
        code.call("i32", "munmap", handle.address, handle.fields[_Field.BYTES])


def _write_passes(module: Module, layout: Layout) -> None:
    with module.function("yield_core", "void") as code:
        code.call("i32", "sched_yield")

    with module.function("forward", "void", "i64") as code:
        handle = Handle(code.arguments[0], layout)
        with handle.locked():
            handle.fields[_Field.PASSES] += 1
            handle.pthread("cond_broadcast", _Field.CHANGE)
        code.call("void", "lead", *handle.calls(0), code.address("stages"), len(layout.plan.stages), 0)


def _write_helper(module: Module, layout: Layout) -> None:
    with module.function("helper", "i64", "i64") as code:
        handle = Handle(code.arguments[0], layout)
        joined = code.variable(0)  # the last pass that this thread took part in
        fields = handle.fields
        with handle.locked():
            fields[_Field.NUMBERED] += 1
            thread = fields[_Field.NUMBERED]
            with code.forever():
                code.leave_if(fields[_Field.IS_CLOSING] > 0)
                has_work = joined[0] < fields[_Field.PASSES]
                with code.when(~has_work):
                    handle.pthread("cond_wait", _Field.CHANGE, _Field.LOCK)
                with code.when(has_work):
                    joined[0] = fields[_Field.PASSES]
                    handle.pthread("mutex_unlock", _Field.LOCK)
                    code.call("void", "help", *handle.calls(thread))
                    handle.pthread("mutex_lock", _Field.LOCK)
        code.finish(0)


def _fill_tables(code: Code, handle: Handle, thread: Scalar, threads: Scalar) -> None:
    layout = handle.layout
    calls = handle.tables(thread, threads)
    arguments = calls.after(2 * len(layout.calls))
    stored = Array(code.address("arguments"), "i64")
    for number in code.loop(len(layout.arguments)):
        start = code.choose(stored[2 * number] > 0, handle.own_floats(thread).address, handle.floats.address)
        arguments[number] = start + 4 * stored[2 * number + 1]
    for number in code.loop(len(layout.calls)):
        calls[2 * number] = Array(code.address("kernels"), "i64")[number]
        calls[2 * number + 1] = arguments.after(Array(code.address("first_arguments"), "i64")[number]).address


def _unpack_weights(code: Code, handle: Handle, transfers: int) -> None:
    stored = Array(code.address("weights"), "float")
    words = len(Transfer._fields)
    for number in code.loop(transfers):
        row = Array(code.address("transfers"), "i64").after(number * words)
        target, source, length, places, matrix = (row[word] for word in range(words))
        with code.when(places.equals(0)):
            code.call("i64", "memcpy", handle.floats.after(target).address, stored.after(source).address, 4 * length)
        for place in code.loop(places):
            output = handle.floats.after(target + place * length)
            factors = stored.after(matrix + 9 * place)
            code.call("void", "spread", output.address, stored.after(source).address, factors.address, length)


def write_spread(module: Module) -> None:
    """`spread` makes one row of Winograd's filters, as a weighted sum of nine. Its length is in whole vectors."""
    lanes = module.target.lanes
    with module.function("spread", "void", "i64", "i64", "i64", "i64") as code:
        *addresses, length = code.arguments
        output, rows, factors = (Pointer(address.to("float*")) for address in addresses)
        weights = [(factors + row).broadcast(lanes) for row in range(9)]
        for step in code.loop(length.within(lanes) // lanes):
            first, *others = ((rows + (length * row + step * lanes)).load(lanes) * weights[row] for row in range(9))
            (output + step * lanes).store(sum(others, first))


def _allowed_threads(code: Code) -> Scalar:
    cpus = code.array("i64", _CPU_SET_WORDS)
    count = code.variable(0)
    is_known = code.call("i32", "sched_getaffinity", code.number(0, "i32"), 8 * _CPU_SET_WORDS, cpus.address).equals(0)
    for word in code.loop(code.choose(is_known, _CPU_SET_WORDS, 0)):
        count[0] += code.call("i64", "llvm.ctpop.i64", cpus[word])
    return count[0].at_least(1)


def _require_instructions(code: Code) -> None:
    """Return NULL unless the processor has them and the system has turned them on. Every 64-bit Arm has NEON."""
    if not code.target.is_x86:
        return

    def cpuid(leaf: int, register: int) -> Scalar:
        constraints = "={ax},={bx},={cx},={dx},{ax},{cx}"
        every = code.value("i32", f'call {{i32, i32, i32, i32}} asm "cpuid", "{constraints}"(i32 {leaf}, i32 0)')
        return code.value("i32", f"extractvalue {{i32, i32, i32, i32}} {every.name}, {register}").to("i64")

    basic, extended, enabled = _X86_NEEDS[code.target.name]
    code.finish_if((cpuid(0, 0) < 7) | (cpuid(1, 2) & basic).differs(basic), 0)
    code.finish_if((cpuid(7, 1) & extended).differs(extended), 0)
    state = code.value("i32", 'call i32 asm sideeffect "xgetbv", "={ax},{cx},~{dx}"(i32 0)').to("i64")
    code.finish_if((state & enabled).differs(enabled), 0)
