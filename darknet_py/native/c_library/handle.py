"""Opening and closing a handle, and running a forward pass on its threads.

A handle is one mapping of memory: its fields, then the buffers of image.py, then each thread's tables, and last the
scheduler's counters. The helper threads sleep until a pass begins. The caller's thread can finish a pass alone, so a
helper that is late, or that could not be started, does no harm.

What a library holds besides code: its weights, and where each buffer lies in a handle's memory.

That memory is one block. It starts with the buffers that all threads share, and then each thread has its own.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from enum import IntEnum
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from ...base.types import Floats
from ...model.weights import Arrays
from ..ir import Code, Index, Pointer, Region
from ..kernels.kernel import LINE, round_up
from ..kernels.winograd import Winograd
from ..plan import Address, Plan, join_functions
from ..scheduler import COUNTER_WORDS
from ..targets import Target
from .scalar import Array, Function, Module, Number, Value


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
    """Lengths and places are in floats."""

    def __init__(self, plan: Plan) -> None:
        self.plan, self._starts, ends = plan, [], [0, 0]
        for buffer in plan.buffers:
            self._starts.append(ends[buffer.is_per_thread])
            ends[buffer.is_per_thread] += round_up(buffer.floats, LINE)
        self.shared_floats, self.floats_of_a_thread = ends
        self.calls = [call for stage in plan.stages for call in stage]

    def place(self, address: Address) -> int:
        """Within the shared buffers, or within a thread's own."""
        return self._starts[address.buffer] + address.offset

    @property
    def stages(self) -> list[tuple[int, int, int]]:
        """The table that scheduler.py describes."""
        stages = self.plan.stages
        ends = accumulate(map(len, stages))
        return [(self.plan.tasks(stage), end - len(stage), end) for stage, end in zip(stages, ends, strict=True)]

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
        waiting = defaultdict(list)
        operations = (operation for stage in layout.plan.operations for operation in stage)
        for call, operation in zip(layout.calls, operations, strict=True):
            for packing in operation.packings:
                waiting[packing.layer].append((packing, layout.place(call.arguments[0]) + packing.offset))
        with np.errstate(all="ignore"):  # the self-check reports what overflows here
            for index, arrays in enumerate(layers):
                for packing, target in waiting[index]:
                    if isinstance(kernel := packing.kernel, Winograd):
                        self._add_winograd(target, kernel, *packing.values(arrays))
                    else:
                        kernel.pack(packed := np.zeros(kernel.weight_floats, np.float32), *packing.values(arrays))
                        self._add_copy(target, packed)

    def _add_winograd(self, target: int, kernel: Winograd, *values: Floats) -> None:
        weights, biases = values
        self._add_copy(target, biases)
        if kernel.side not in self._matrices:
            self._matrices[kernel.side] = self._store(kernel.transform)
        for number, block in enumerate(kernel.by_block(weights)):
            start = target + len(biases) + number * kernel.places * (length := block.shape[1])
            self.transfers.append(
                Transfer(start, self._store(block), length, kernel.places, self._matrices[kernel.side])
            )

    def _add_copy(self, target: int, values: Floats) -> None:
        self.transfers.append(Transfer(target, self._store(values), values.size))

    def _store(self, values: Floats) -> int:
        self.parts.append(np.ascontiguousarray(values, np.float32).ravel())
        self.floats += values.size
        return self.floats - values.size


_MOST_THREADS = 32
_FIELDS_BYTES = 4096
_READ_AND_WRITE, _PRIVATE_AND_ANONYMOUS, _HUGE_PAGES = 0x3, 0x22, 14  # Linux's numbers for mmap and madvise
_CPU_SET_WORDS = 128
# For each x86 target, the bits that it needs of CPUID leaf 1's ECX, of leaf 7's EBX, and of the system's XCR0.
_X86_NEEDS = {"avx2": (0x38D81001, 0x128, 0x6), "avx512": (0x38D81001, 0xD0030128, 0xE6)}


class _Field(IntEnum):
    """By their place among a handle's 64-bit words. Eight words hold a mutex or a condition of any Linux."""

    BYTES = 0
    THREADS = 1
    HELPERS = 2  # that were started
    NUMBERED = 3  # the helpers that have taken a number
    PASSES = 4
    IS_RUNNING = 5
    IS_CLOSING = 6
    BUSY = 7  # the helpers that are within a pass
    TURN = 8  # the mutex that a caller holds throughout
    LOCK = 16  # the mutex for the fields above
    CHANGE = 24  # the condition that tells of them
    HELPER_IDS = 32


class Handle:
    """A handle's parts, within the function that is being written."""

    def __init__(self, address: Value, layout: Layout) -> None:
        self.address, self.fields, self.layout = address, Array(address, "i64"), layout
        self.floats = Array(address + _FIELDS_BYTES, "float")

    def own_floats(self, thread: Number) -> Array:
        return self.floats.after(thread * self.layout.floats_of_a_thread + self.layout.shared_floats)

    def tables(self, thread: Number, threads: Value) -> Array:
        """The thread's table of calls, which its arguments follow. Past the last thread come the counters."""
        words = -(-(2 * len(self.layout.calls) + len(self.layout.arguments)) // COUNTER_WORDS) * COUNTER_WORDS
        return Array(self.own_floats(threads).address, "i64").after(thread * words)

    def counter_bytes(self, threads: Value) -> Value:
        return (threads + 1) * (8 * COUNTER_WORDS * len(self.layout.plan.stages))

    def pthread(self, function: str, *fields: _Field) -> None:
        self.address.code.call("i32", f"pthread_{function}", *(self.fields.after(field).address for field in fields))

    @contextmanager
    def locked(self, mutex: _Field = _Field.LOCK) -> Iterator[None]:
        self.pthread("mutex_lock", mutex)
        yield
        self.pthread("mutex_unlock", mutex)

    @contextmanager
    def in_turn(self) -> Iterator[None]:
        """Keep other callers out of this handle."""
        with self.locked(_Field.TURN):
            yield


def write_handle(module: Module, name: str, layout: Layout, weights: StoredWeights) -> None:
    """`NAME_open`, `NAME_close`, and `forward`, which takes a handle."""
    module.table("stages", np.array(layout.stages, np.int64))
    module.table("arguments", np.array(layout.arguments, np.int64))
    module.table("first_arguments", np.array(layout.first_arguments, np.int64))
    module.table("transfers", np.array(weights.transfers, np.int64))
    for number in range(len(layout.plan.functions)):
        module.know(f"kernel{number}", "void (float**, i64, i64)")
    kernels = ", ".join(f"i64 {module.address_of(f'kernel{call.function}')}" for call in layout.calls)
    module.constant("kernels", f"[{len(layout.calls)} x i64]", f"[{kernels}]")
    module.parts.append(_spreading(layout.plan.target))
    _write_passes(module, layout)
    _write_helper(module, layout)
    _write_open(module, name, layout, len(weights.transfers))
    _write_close(module, name, layout)


def _write_open(module: Module, name: str, layout: Layout, transfers: int) -> None:
    with module.function(f"{name}_open", "i64", "i32") as code:
        [asked] = code.arguments
        code.finish_if(asked < 0, 0)
        _require_instructions(code, layout.plan.target)
        threads = code.choose(asked > 0, asked, _allowed_threads(code)).at_most(_MOST_THREADS)
        nowhere = Handle(code.number(0), layout)
        size = nowhere.tables(threads, threads).address + nowhere.counter_bytes(threads)
        flags = (code.number(number, "i32") for number in (_READ_AND_WRITE, _PRIVATE_AND_ANONYMOUS, -1))
        address = code.call("i64", "mmap", 0, size, *flags, 0)
        code.finish_if(address.equals(-1), 0)
        code.call("i32", "madvise", address, size, code.number(_HUGE_PAGES, "i32"))

        handle = Handle(address, layout)
        fields = handle.fields
        fields[_Field.BYTES], fields[_Field.THREADS] = size, threads
        for kind, field in (("mutex", _Field.TURN), ("mutex", _Field.LOCK), ("cond", _Field.CHANGE)):
            code.call("i32", f"pthread_{kind}_init", fields.after(field).address, 0)
        _unpack_weights(code, handle, transfers)
        for thread in code.range(threads):
            _fill_tables(code, handle, thread, threads)
        for helper in code.range(threads - 1):
            identity = fields.after(helper + _Field.HELPER_IDS).address
            code.leave_if(~code.call("i32", "pthread_create", identity, 0, code.address("helper"), address).equals(0))
            fields[_Field.HELPERS] = helper + 1
        code.finish(address)


def _write_close(module: Module, name: str, layout: Layout) -> None:
    with module.function(f"{name}_close", "void", "i64") as code, code.when(~code.arguments[0].equals(0)):
        handle = Handle(code.arguments[0], layout)
        with handle.locked():
            handle.fields[_Field.IS_CLOSING] = 1
            handle.pthread("cond_broadcast", _Field.CHANGE)
        for helper in code.range(handle.fields[_Field.HELPERS]):
            code.call("i32", "pthread_join", handle.fields[helper + _Field.HELPER_IDS], 0)
        for kind, field in (("mutex", _Field.TURN), ("mutex", _Field.LOCK), ("cond", _Field.CHANGE)):
            handle.pthread(f"{kind}_destroy", field)
        code.call("i32", "munmap", handle.address, handle.fields[_Field.BYTES])


def _write_passes(module: Module, layout: Layout) -> None:
    module.declarations.add("declare void @sched_yield()")
    with module.function("take_part", "void", "i64", "i64") as code:
        handle, thread = Handle(code.arguments[0], layout), code.arguments[1]
        threads = handle.fields[_Field.THREADS]
        addresses = (
            code.address("stages"),
            handle.tables(thread, threads).address,
            handle.tables(threads, threads).address,
        )
        stages, calls, counts = (code.pointer("i64", address) for address in addresses)
        arguments = f"{stages}, i64 {len(layout.plan.stages)}, {calls}, {counts}, {thread}, {threads}"
        code.call_as("void", "@run", f"{arguments}, void ()* @sched_yield, void ()* null")

    with module.function("forward", "void", "i64") as code:
        handle = Handle(code.arguments[0], layout)
        fields, threads = handle.fields, handle.fields[_Field.THREADS]
        with handle.locked():
            with code.loop():  # a helper that was late for the last pass may still be looking at its counters
                code.leave_if(fields[_Field.BUSY].equals(0))
                handle.pthread("cond_wait", _Field.CHANGE, _Field.LOCK)
            counters = handle.tables(threads, threads).address
            code.call("i64", "memset", counters, code.number(0, "i32"), handle.counter_bytes(threads))
            fields[_Field.PASSES] += 1
            fields[_Field.IS_RUNNING] = 1
            handle.pthread("cond_broadcast", _Field.CHANGE)
        code.call("void", "take_part", handle.address, 0)
        with handle.locked():
            fields[_Field.IS_RUNNING] = 0


def _write_helper(module: Module, layout: Layout) -> None:
    with module.function("helper", "i64", "i64") as code:
        handle, joined = Handle(code.arguments[0], layout), code.variable(0)
        fields = handle.fields
        with handle.locked():
            fields[_Field.NUMBERED] = thread = fields[_Field.NUMBERED] + 1
            with code.loop():
                code.leave_if(fields[_Field.IS_CLOSING] > 0)
                has_work = (fields[_Field.IS_RUNNING] > 0) & (joined[0] < fields[_Field.PASSES])
                with code.when(~has_work):
                    handle.pthread("cond_wait", _Field.CHANGE, _Field.LOCK)
                with code.when(has_work):
                    joined[0] = fields[_Field.PASSES]
                    fields[_Field.BUSY] += 1
                    handle.pthread("mutex_unlock", _Field.LOCK)
                    code.call("void", "take_part", handle.address, thread)
                    handle.pthread("mutex_lock", _Field.LOCK)
                    fields[_Field.BUSY] -= 1
                    handle.pthread("cond_broadcast", _Field.CHANGE)
        code.finish(0)


def _fill_tables(code: Function, handle: Handle, thread: Value, threads: Value) -> None:
    layout, calls = handle.layout, handle.tables(thread, threads)
    arguments, stored = calls.after(2 * len(layout.calls)), Array(code.address("arguments"), "i64")
    for number in code.range(len(layout.arguments)):
        start = code.choose(stored[2 * number] > 0, handle.own_floats(thread).address, handle.floats.address)
        arguments[number] = start + 4 * stored[2 * number + 1]
    for number in code.range(len(layout.calls)):
        calls[2 * number] = Array(code.address("kernels"), "i64")[number]
        calls[2 * number + 1] = arguments.after(Array(code.address("first_arguments"), "i64")[number]).address


def _unpack_weights(code: Function, handle: Handle, transfers: int) -> None:
    stored, words = Array(code.address("weights"), "float"), len(Transfer._fields)
    for number in code.range(transfers):
        row = Array(code.address("transfers"), "i64").after(number * words)
        target, source, length, places, matrix = (row[word] for word in range(words))
        with code.when(places.equals(0)):
            code.call("i64", "memcpy", handle.floats.after(target).address, stored.after(source).address, 4 * length)
        for place in code.range(places):
            arrays = (
                handle.floats.after(target + place * length),
                stored.after(source),
                stored.after(matrix + 9 * place),
            )
            pointers = (code.pointer("float", each.address) for each in arrays)
            code.call_as("void", "@spread", f"{', '.join(pointers)}, {length}")


def _spreading(target: Target) -> str:
    """`spread` makes one row of Winograd's filters, as a weighted sum of nine. Its length is a number of vectors."""
    code, lanes = Code(target), target.lanes
    output, rows, factors = (Pointer(code, f"%{name}", Region()) for name in ("output", "rows", "factors"))
    length = Index(code, "%length", lanes, 2**40)
    weights = [(factors + row).broadcast(lanes) for row in range(9)]
    for step in code.loop(length // lanes):
        first, *others = ((rows + (length * row + step * lanes)).load(lanes) * weights[row] for row in range(9))
        (output + step * lanes).store(sum(others, first))
    return join_functions({"spread": code}, "float* %output, float* %rows, float* %factors, i64 %length")


def _allowed_threads(code: Function) -> Value:
    cpus, count = code.array("i64", _CPU_SET_WORDS), code.variable(0)
    if_known = code.call("i32", "sched_getaffinity", code.number(0, "i32"), 8 * _CPU_SET_WORDS, cpus.address).equals(0)
    for word in code.range(code.choose(if_known, _CPU_SET_WORDS, 0)):
        count[0] += code.call("i64", "llvm.ctpop.i64", cpus[word])
    return count[0].at_least(1)


def _require_instructions(code: Function, target: Target) -> None:
    """Return NULL unless the processor has them and the system has turned them on. Every 64-bit Arm has NEON."""
    if not target.is_x86:
        return

    def cpuid(leaf: int, register: int) -> Value:
        constraints = "={ax},={bx},={cx},={dx},{ax},{cx}"
        every = code.value("i32", f'call {{i32, i32, i32, i32}} asm "cpuid", "{constraints}"(i32 {leaf}, i32 0)')
        return code.value("i32", f"extractvalue {{i32, i32, i32, i32}} {every.name}, {register}").to("i64")

    basic, extended, enabled = _X86_NEEDS[target.name]
    code.finish_if((cpuid(0, 0) < 7) | ~(cpuid(1, 2) & basic).equals(basic), 0)
    code.finish_if(~(cpuid(7, 1) & extended).equals(extended), 0)
    state = code.call_as("i32", 'asm sideeffect "xgetbv", "={ax},{cx},~{dx}"', "i32 0")
    code.finish_if(~(state & enabled).equals(enabled), 0)
