"""What a library holds besides code: its weights, and where each buffer lies in a handle's memory.

That memory is one block. It starts with the buffers that all threads share, and then each thread has its own.
"""

from collections import defaultdict
from collections.abc import Iterable
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from ...base.types import Floats
from ...engines.builtin.native.kernels.kernel import LINE, round_up
from ...engines.builtin.native.kernels.winograd import Winograd
from ...engines.builtin.native.memory import Address
from ...engines.builtin.native.plan import Plan
from ...model.weights import Arrays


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
