"""A network's frozen layers are plain inference, so on a CPU the native engine runs them."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import lru_cache, partial

import numpy as np
import torch
from torch import Tensor

from ..base.types import Floats, Size
from ..native import try_compiling
from ..network.load import NetworkWeights
from ..network.network import Network

_WORTH_COMPILING = 1e8  # operations of the frozen layers, for one picture


class FrozenLayers:
    def __init__(self, network: Network) -> None:
        self._network = network
        graph = network.graph
        self._frozen = [step.layer for step in graph.steps if step.layer < graph.frozen_layer_count]
        read = {source for step in graph.steps if step.layer not in self._frozen for source in step.sources}
        self._needed = [layer for layer in self._frozen if layer in read or layer in graph.outputs]
        self._program_for = lru_cache(maxsize=1)(self._compile)  # each size's program has its own copy of the weights

    @contextmanager
    def computed_for(self, x: Tensor) -> Iterator[None]:
        """Within the block, those layers only hand over what they have given for `x`, which is (N, C, H, W)."""
        with ExitStack() as stack:
            if x.is_cpu and (program := self._program_for((x.shape[3], x.shape[2]))):
                by_layer = zip(*map(program, x.permute(0, 2, 3, 1).numpy()), strict=True)
                batches = (torch.from_numpy(np.stack(maps)).permute(0, 3, 1, 2) for maps in by_layer)
                outputs = dict(zip(self._needed, batches, strict=True))
                for index in self._frozen:
                    attributes = vars(self._network.layers[index])
                    attributes["forward"] = partial(lambda output, *_: output, outputs.get(index, x))
                    stack.callback(attributes.pop, "forward")
            yield

    def _compile(self, size: Size) -> Callable[[Floats], list[Floats]] | None:
        graph = self._network.graph.resized(size)
        nodes = [graph.nodes[index] for index in self._frozen]
        if sum(node.spec.flops(*node.input_shapes) for node in nodes) < _WORTH_COMPILING:
            return None
        layers = NetworkWeights(self._network).complete_layers(graph)
        return try_compiling(graph, layers, torch.get_num_threads(), self._needed)
