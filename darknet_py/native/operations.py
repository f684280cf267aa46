"""What a graph is lowered to: a list of operations, each of them one kernel on some tensors.

`simplified` then saves passes over memory. It fuses neighbouring operations, and removes the copies of routes.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from ..base.types import Floats
from ..model.weights import Arrays
from ..sections.spec import Shape
from .kernels.convolution import Convolution, Direct
from .kernels.depthwise import Depthwise, Expansion
from .kernels.kernel import Kernel
from .kernels.maps import Elementwise, Resample

_LARGE_MAP = 50_000  # floats. A smaller one stays in the cache, and computing some of its rows twice would not pay


@dataclass(eq=False)
class Tensor:
    """A map of features for one picture. With a `parent`, it is some of that one's channels, and costs no copy."""

    shape: Shape
    parent: "Tensor | None" = None
    first_channel: int = 0

    def channels(self, first: int, count: int) -> "Tensor":
        return self if count == self.shape.channels else Tensor(self.shape._replace(channels=count), self, first)

    @property
    def root(self) -> "Tensor":
        """The tensor that owns the memory."""
        return self._path()[-1]

    @property
    def offset(self) -> int:
        """Its first channel within the root."""
        return sum(tensor.first_channel for tensor in self._path())

    def _path(self) -> list["Tensor"]:
        path = [self]
        while path[-1].parent:
            path.append(path[-1].parent)
        return path


@dataclass(frozen=True)
class Packing:
    """Gives a kernel its weights. `values` turns one layer's arrays into what the kernel's `pack` takes."""

    layer: int
    kernel: Kernel
    values: Callable[[Arrays], Sequence[Floats]]
    offset: int = 0  # within the operation's weights


@dataclass(frozen=True, eq=False)
class Operation:
    kernel: Kernel
    inputs: tuple[Tensor, ...]
    output: Tensor
    layers: tuple[int, ...]  # those of the cfg that it computes, or helps to
    packings: tuple[Packing, ...] = ()


@dataclass(frozen=True)
class Lowered:
    operations: list[Operation]
    source: Tensor  # what the first operation reads, which fits a picture to the input
    input: Tensor
    outputs: list[Tensor]  # what the heads receive


Fusion = Callable[[Operation, Operation], Operation | None]


def simplified(lowered: Lowered) -> Lowered:
    lowered = _fused(lowered, _with_shortcut)
    lowered = _fused(lowered, _as_expansion)
    return _without_copies(lowered)


def _fused(lowered: Lowered, fusion: Fusion) -> Lowered:
    """Offer `fusion` every two operations in a row of which the second is the only reader of the first."""
    readers = Counter(tensor.root for operation in lowered.operations for tensor in operation.inputs)
    readers.update(tensor.root for tensor in lowered.outputs)
    operations = lowered.operations[:1]
    for operation in lowered.operations[1:]:
        last = operations[-1]
        is_only_reader = last.output is operation.inputs[0] and readers[last.output] == 1
        both = fusion(last, operation) if is_only_reader else None
        if both:
            operations[-1] = replace(both, output=operation.output, layers=last.layers + operation.layers)
        else:
            operations.append(operation)
    return replace(lowered, operations=operations)


def _with_shortcut(first: Operation, second: Operation) -> Operation | None:
    """A convolution that a plain sum follows adds the other term itself, while its results are in registers."""
    match first.kernel, second.kernel:
        case Convolution(shortcut=None) as conv, Elementwise(
            sources=(_, _), is_product=False, is_weighted=False
        ) as add:
            return replace(
                first, kernel=replace(conv, shortcut=add.activation), inputs=(*first.inputs, second.inputs[1])
            )
    return None


def _as_expansion(first: Operation, second: Operation) -> Operation | None:
    """A large 1x1 convolution and the depthwise one after it become one kernel."""
    match first.kernel, second.kernel:
        case (
            Direct(window=(1, 1), strides=(1, 1), padding=0, shortcut=None, works_by_rows=True) as pointwise,
            Depthwise(dilation=1, shortcut=None) as depthwise,
        ) if pointwise.shape.size >= _LARGE_MAP:
            kernel = Expansion(shape=depthwise.shape, pointwise=pointwise, depthwise=depthwise)
            moved = (replace(packing, offset=kernel.depthwise_offset) for packing in second.packings)
            return replace(first, kernel=kernel, packings=(*first.packings, *moved))
    return None


def _without_copies(lowered: Lowered) -> Lowered:
    """A tensor that is copied whole, and lives nowhere else yet, is computed where its copy would be."""
    operations = []
    for operation in lowered.operations:
        source = operation.inputs[0]
        is_copy = operation.kernel == Resample(shape=source.shape)
        if is_copy and source.parent is None and source is not lowered.input:
            source.parent = operation.output
        else:
            operations.append(operation)
    return replace(lowered, operations=operations)
