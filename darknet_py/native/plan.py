"""The plan of a forward pass: its buffers, its functions and the calls of each stage. It holds no weights.

Grouping operations into stages. The threads share out a stage's tasks, and wait for each other only at its end.

Memory planning: which buffer holds each tensor, and how it lies there.

A map is stored by row, pixel and channel, inside a border of zeros. Nothing ever writes to a border, so a buffer can
serve another tensor of the same layout once its last reader is done.

From a plan to LLVM's assembly language, with the proof that it stays in its buffers, and on to machine code.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

import llvmlite.binding as llvm

from ..model.graph import Graph
from ..sections.spec import Shape
from .ir import Code, Index, Pointer, Region
from .kernels.kernel import LINE, Arguments, Border, Kernel, Map, Strides, round_up
from .lowering import lower
from .operations import Lowered, Operation, Tensor, simplified
from .targets import Target

Stage = list[Operation]

_CACHED_WEIGHTS = 100_000  # floats: each task goes through all of its stage's weights


def in_stages(operations: Sequence[Operation]) -> list[Stage]:
    """A row goes through all the operations of a stage while it is in the cache.

    In a MobileNet block, for one, a stage is the depthwise convolution, the projection, and often the next expansion.
    """
    stages: list[Stage] = []
    for operation in operations:
        if stages and _can_join(stages[-1], operation):
            stages[-1].append(operation)
        else:
            stages.append([operation])
    return stages


def _can_join(stage: Stage, operation: Operation) -> bool:
    """Another task may not have written its row yet, so whatever the stage computes may be read only row by row."""
    kernels = [*(member.kernel for member in stage), operation.kernel]
    written = {member.output.root for member in stage}
    return (
        all(kernel.works_by_rows and kernel.tasks == operation.kernel.tasks for kernel in kernels)
        and sum(kernel.weight_floats for kernel in kernels) <= _CACHED_WEIGHTS
        and sum(kernel.scratch_floats > 0 for kernel in kernels) <= 1  # it is kept from one task to the next
        and all(
            operation.kernel.reads_own_row(number)
            for number, tensor in enumerate(operation.inputs)
            if tensor.root in written
        )
    )


class Buffer(NamedTuple):
    floats: int
    is_per_thread: bool = False


class Address(NamedTuple):
    buffer: int
    offset: int = 0  # in floats


class Place(NamedTuple):
    """Where a tensor's first value is, and the way to its others."""

    address: Address
    strides: Strides


@dataclass
class Memory:
    buffers: list[Buffer] = field(default_factory=list)
    roots: dict[Tensor, Place] = field(default_factory=dict)

    def add(self, buffer: Buffer) -> int:
        self.buffers.append(buffer)
        return len(self.buffers) - 1

    def place(self, tensor: Tensor) -> Place:
        (buffer, offset), strides = self.roots[tensor.root]
        return Place(Address(buffer, offset + tensor.offset), strides)


def plan_memory(lowered: Lowered, stages: Sequence[Stage]) -> Memory:
    borders: dict[Tensor, Border] = defaultdict(Border)
    first_use: dict[Tensor, int] = {}
    last_use: dict[Tensor, int] = {}
    for number, stage in enumerate(stages):
        for operation in stage:
            source = operation.inputs[0].root
            borders[source] = Border(*map(max, borders[source], operation.kernel.border))
            for tensor in (*operation.inputs, operation.output):
                first_use.setdefault(tensor.root, number)
                last_use[tensor.root] = number
    last_use |= {tensor.root: len(stages) for tensor in lowered.outputs}

    memory, given = Memory(), lowered.input.shape  # the caller's picture has no gaps and no border
    memory.roots[lowered.input] = Place(
        Address(memory.add(Buffer(given.size))), Strides(given.width * given.channels, given.channels)
    )
    del first_use[lowered.input]
    pools: dict[tuple[object, ...], dict[int, int]] = defaultdict(dict)  # by layout: each buffer's last use so far
    for root, first in first_use.items():
        (channels, height, width), border = root.shape, borders[root]
        pixel = _pixel_stride(channels)
        row = round_up((border.left + width + border.right) * pixel, LINE)
        # What lives within one stage is needed a row at a time, so each thread has one row of it, which stays cached.
        is_one_row = first == last_use[root] and border == Border() and len(stages[first]) > 1
        buffer = Buffer(row, True) if is_one_row else Buffer((border.top + height + border.bottom) * row)
        pool = pools[buffer, height, width, pixel, border]
        free = [number for number, used in pool.items() if used < first]
        number = max(free, key=pool.__getitem__) if free else memory.add(buffer)  # the latest is likeliest cached
        pool[number] = last_use[root]
        origin = Address(number, border.top * row + border.left * pixel)
        memory.roots[root] = Place(origin, Strides(0 if is_one_row else row, pixel))
    return memory


def _pixel_stride(channels: int) -> int:
    """Wide pixels start on a cache line, but not a large power of two apart, or they would share the cache's sets."""
    if channels <= LINE:
        return channels
    stride = round_up(channels, LINE)
    return stride + LINE if stride % 256 == 0 else stride


class Function(NamedTuple):
    """A kernel with the strides of its output and then of its inputs: all that its machine code depends on."""

    kernel: Kernel
    strides: tuple[Strides, ...]


class Call(NamedTuple):
    function: int
    arguments: tuple[Address, ...]  # the weights, the scratch, the output, and the inputs


@dataclass(frozen=True)
class Plan:
    target: Target
    threads: int
    buffers: list[Buffer]
    functions: list[Function]
    stages: list[list[Call]]
    operations: list[list[Operation]]  # what each call was made from
    input: tuple[Shape, Place]
    outputs: list[tuple[Shape, Place]]

    def tasks(self, stage: list[Call]) -> int:
        return self.functions[stage[0].function].kernel.tasks

    def copies(self, buffer: Buffer) -> int:
        return self.threads if buffer.is_per_thread else 1

    @property
    def floats(self) -> int:
        """The size of all buffers together."""
        return sum(buffer.floats * self.copies(buffer) for buffer in self.buffers)

    def description(self) -> str:
        """Everything that the machine code and its proof depend on."""
        return repr((self.target, self.buffers, self.functions, self.stages))


def make_plan(graph: Graph, target: Target, threads: int = 2) -> Plan:
    lowered = simplified(lower(graph, target, threads))
    stages = in_stages(lowered.operations)
    memory = plan_memory(lowered, stages)
    most_scratch = max((operation.kernel.scratch_floats for operation in lowered.operations), default=0)
    scratch = Address(memory.add(Buffer(most_scratch, is_per_thread=True)))
    functions: dict[Function, int] = {}

    def call(operation: Operation) -> Call:
        places = [memory.place(tensor) for tensor in (operation.output, *operation.inputs)]
        function = Function(operation.kernel, tuple(place.strides for place in places))
        weights = Address(memory.add(Buffer(operation.kernel.weight_floats)))
        return Call(
            functions.setdefault(function, len(functions)), (weights, scratch, *(place.address for place in places))
        )

    calls = [[call(operation) for operation in stage] for stage in stages]
    first, *last = [(tensor.shape, memory.place(tensor)) for tensor in (lowered.input, *lowered.outputs)]
    return Plan(target, threads, memory.buffers, list(functions), calls, stages, first, last)


class OutOfBoundsError(AssertionError):
    """A kernel could touch memory that is not its own. That is a mistake in our code, and it is never run."""


def write_module(plan: Plan) -> str:
    """Function i of the plan is `void kernel<i>(float **arguments, i64 task, i64 previous_task)`."""
    written = [_write_function(plan.target, function) for function in plan.functions]
    _prove_bounds(plan, [regions for _, regions in written])
    parameters = "float** %arguments, i64 %task, i64 %previous"
    return join_functions({f"kernel{number}": code for number, (code, _) in enumerate(written)}, parameters)


def join_functions(functions: dict[str, Code], parameters: str) -> str:
    declarations = sorted({line for code in functions.values() for line in code.declarations})
    return "\n".join([*declarations, *(code.as_function(name, parameters) for name, code in functions.items()), ""])


def machine_code(module: str, target: Target, triple: str | None = None) -> bytes:
    """An object file: for loading into this process or, with the `triple` of a system, for that system's linker."""
    return target_machine(target, triple).emit_object(llvm.parse_assembly(module))


def target_machine(target: Target, triple: str | None = None) -> llvm.TargetMachine:
    _initialise(for_any_system=triple is not None)
    system = llvm.Target.from_triple(triple or llvm.get_process_triple())
    options = {"reloc": "pic", "codemodel": "small"} if triple else {"jit": True}
    return system.create_target_machine(target.cpu, ",".join(f"+{name}" for name in target.features), opt=2, **options)


@cache
def _initialise(for_any_system: bool) -> None:
    if for_any_system:
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
        llvm.initialize_native_asmparser()  # for inline assembly
    else:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()


def _write_function(target: Target, function: Function) -> tuple[Code, list[Region]]:
    """The code, and what it may touch through each of its arguments."""
    code, kernel = Code(target), function.kernel
    pointers = []
    for number in range(2 + len(function.strides)):
        slot = code.value(f"getelementptr float*, float** %arguments, i64 {number}")
        pointers.append(Pointer(code, code.value(f"load float*, float** {slot}"), Region()))
    weights, scratch, *origins = pointers
    output, *inputs = map(Map, origins, function.strides)
    task, previous = Index(code, "%task", 0, kernel.tasks - 1), Index(code, "%previous", 0, kernel.tasks)
    kernel.write(code, Arguments(task, previous, inputs, output, weights, scratch))
    return code, [pointer.region for pointer in pointers]


def _prove_bounds(plan: Plan, regions: Sequence[Iterable[Region]]) -> None:
    for call in (call for stage in plan.stages for call in stage):
        for (buffer, offset), region in zip(call.arguments, regions[call.function], strict=True):
            if offset + region.first < 0 or offset + region.last >= plan.buffers[buffer].floats:
                raise OutOfBoundsError(
                    f"{plan.functions[call.function]} reaches {region} from {offset} in {plan.buffers[buffer]}"
                )
