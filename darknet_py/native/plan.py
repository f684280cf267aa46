"""The plan of a forward pass: its buffers, its functions and the calls of each stage. It holds no weights.

A stage is a run of operations whose tasks the threads share out. They wait for each other only at its end.

A map is stored by row, pixel and channel, inside a border of zeros. Nothing ever writes to a border, so a buffer can
serve another tensor of the same layout once its last reader is done.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import NamedTuple

from ..base.types import Floats
from ..model.graph import Graph
from ..model.weights import Arrays
from ..sections.spec import Shape
from .ir import Module, Pointer, Region
from .kernels.kernel import LINE, Arguments, Border, Kernel, Map, Strides, round_up
from .lowering import lower
from .operations import Lowered, Operation, Packing, Tensor, simplified
from .scheduler import write_scheduler
from .targets import Target

Stage = list[Operation]

_CACHED_WEIGHTS = 100_000  # floats: each task goes through all of its stage's weights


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
    source: Address  # of the words that tell the first stage where the picture is
    input: tuple[Shape, Place]
    outputs: list[tuple[Shape, Place]]

    @property
    def calls(self) -> list[Call]:
        return [call for stage in self.stages for call in stage]

    @property
    def stage_table(self) -> list[tuple[int, int, int]]:
        """For the scheduler: each stage's tasks, its first call and the call after its last."""
        ends = accumulate(map(len, self.stages))
        return [(self.tasks(stage), end - len(stage), end) for stage, end in zip(self.stages, ends, strict=True)]

    def packings(self, layers: Iterable[Arrays]) -> Iterator[tuple[Kernel, Sequence[Floats], Address]]:
        """Each kernel that has weights, what its `pack` takes, and where the result belongs.

        It takes one layer's arrays at a time, so that the weights are never all in memory twice.
        """
        by_layer: dict[int, list[tuple[Packing, Address]]] = defaultdict(list)
        operations = [operation for stage in self.operations for operation in stage]
        for call, operation in zip(self.calls, operations, strict=True):
            for packing in operation.packings:
                by_layer[packing.layer].append((packing, Address(call.arguments[0].buffer, packing.offset)))
        for index, arrays in enumerate(layers):
            for packing, address in by_layer[index]:
                yield packing.kernel, packing.values(arrays), address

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


def make_plan(graph: Graph, target: Target, threads: int = 2, outputs: Sequence[int] = ()) -> Plan:
    """Its `outputs` are those of these layers, or else what the heads receive."""
    lowered = simplified(lower(graph, target, threads, outputs or graph.outputs))
    stages = _in_stages(lowered.operations)
    memory = _plan_memory(lowered, stages)
    most_scratch = max((operation.kernel.scratch_floats for operation in lowered.operations), default=0)
    scratch = Address(memory.add(Buffer(most_scratch, is_per_thread=True)))
    functions: dict[Function, int] = {}

    def call(operation: Operation) -> Call:
        places = [memory.place(tensor) for tensor in (operation.output, *operation.inputs)]
        function = Function(operation.kernel, tuple(place.strides for place in places))
        weights = Address(memory.add(Buffer(operation.kernel.weight_floats)))
        number = functions.setdefault(function, len(functions))
        return Call(number, (weights, scratch, *(place.address for place in places)))

    calls = [[call(operation) for operation in stage] for stage in stages]
    picture, *results = [(tensor.shape, memory.place(tensor)) for tensor in (lowered.input, *lowered.outputs)]
    source = memory.place(lowered.source).address
    return Plan(target, threads, memory.buffers, list(functions), calls, stages, source, picture, results)


def _in_stages(operations: Sequence[Operation]) -> list[Stage]:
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
    scratch_users = [kernel for kernel in kernels if kernel.scratch_floats]
    written = {member.output.root for member in stage}
    return (
        all(kernel.works_by_rows and kernel.tasks == operation.kernel.tasks for kernel in kernels)
        and sum(kernel.weight_floats for kernel in kernels) <= _CACHED_WEIGHTS
        and len(scratch_users) <= 1  # the scratch is kept from one task to the next
        and all(
            operation.kernel.reads_own_row(number)
            for number, tensor in enumerate(operation.inputs)
            if tensor.root in written
        )
    )


@dataclass
class _Memory:
    buffers: list[Buffer] = field(default_factory=list)
    roots: dict[Tensor, Place] = field(default_factory=dict)

    def add(self, buffer: Buffer) -> int:
        self.buffers.append(buffer)
        return len(self.buffers) - 1

    def place(self, tensor: Tensor) -> Place:
        (buffer, offset), strides = self.roots[tensor.root]
        return Place(Address(buffer, offset + tensor.offset), strides)


def _plan_memory(lowered: Lowered, stages: Sequence[Stage]) -> _Memory:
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
    last_use |= {tensor.root: len(stages) for tensor in (lowered.source, *lowered.outputs)}

    memory = _Memory()
    pools: dict[tuple[object, ...], dict[int, int]] = defaultdict(dict)  # by layout: each buffer's last use so far
    for root, first in first_use.items():
        channels, height, width = root.shape
        border = borders[root]
        pixel = _pixel_stride(channels)
        row = round_up((border.left + width + border.right) * pixel, LINE)
        # What lives within one stage is needed a row at a time, so each thread has one row of it, which stays cached.
        is_one_row = first == last_use[root] and border == Border() and len(stages[first]) > 1
        buffer = Buffer(row, is_per_thread=True) if is_one_row else Buffer((border.top + height + border.bottom) * row)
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


class OutOfBoundsError(AssertionError):
    """A kernel could touch memory that is not its own. That is a mistake in our code, and it is never run."""


def write_module(plan: Plan) -> Module:
    """Write the scheduler and the plan's functions, and prove that no call of one leaves its buffers.

    Function i of the plan is `void kernel<i>(float **arguments, i64 task, i64 previous_task)`.
    """
    module = Module(plan.target)
    write_scheduler(module)
    regions = [_write_function(module, f"kernel{number}", function) for number, function in enumerate(plan.functions)]
    for call in plan.calls:
        for (buffer, offset), region in zip(call.arguments, regions[call.function], strict=True):
            if offset + region.first < 0 or offset + region.last >= plan.buffers[buffer].floats:
                function = plan.functions[call.function]
                raise OutOfBoundsError(f"{function} reaches {region} from {offset} in {plan.buffers[buffer]}")
    return module


def _write_function(module: Module, name: str, function: Function) -> list[Region]:
    """Gives what the function may touch through each of its arguments."""
    kernel = function.kernel
    with module.function(name, "void", "float**", "i64", "i64") as code:
        arguments, task, previous = code.arguments
        pointers = []
        for number in range(2 + len(function.strides)):
            slot = code.value("float**", f"getelementptr float*, {arguments}, i64 {number}")
            pointers.append(Pointer(code.value("float*", f"load float*, {slot}")))
        weights, scratch, *origins = pointers
        output, *inputs = map(Map, origins, function.strides)
        task = task.within(0, kernel.tasks - 1)
        previous = previous.within(0, kernel.tasks)
        kernel.write(code, Arguments(task, previous, inputs, output, weights, scratch))
    return [pointer.region for pointer in pointers]
