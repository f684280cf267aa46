"""Plain PyTorch, with batch norm folded and activations channels-last."""

import torch
from torch import Tensor

from .._network import Network, run


class EagerEngine:
    """It copies what it needs, so later changes to the network do not reach it."""

    def __init__(self, network: Network) -> None:
        self._graph = network._graph
        self._layers = [layer.for_inference() for layer in network._layers]

    def __call__(self, x: Tensor) -> tuple[Tensor, ...]:
        x = x.contiguous(memory_format=torch.channels_last)
        return run(self._layers, self._graph.steps, self._graph.outputs, x)
