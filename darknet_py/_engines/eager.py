"""Plain PyTorch, with batch norm folded and activations channels-last."""

import torch
from torch import Tensor, nn

from .._network import Network, run
from .._ops.fused_conv import FusedConv, MatrixConv, OneDnnConv
from .._ops.winograd import WinogradConv
from .._sections.base import Shape


class EagerEngine:
    """It copies what it needs, so later changes to the network do not reach it."""

    def __init__(self, network: Network) -> None:
        self._graph = network._graph
        self._layers = [
            _tuned(layer.for_inference(), node.shape).forward
            for layer, node in zip(network._layers, self._graph.nodes, strict=True)
        ]
        # Once glibc has freed a block this large, it keeps smaller ones for reuse instead of giving each
        # activation's pages back to the system, which costs a small network a quarter of its time.
        torch.empty(33_000_000, dtype=torch.uint8, device="cpu")

    def __call__(self, x: Tensor) -> tuple[Tensor, ...]:
        x = x.contiguous(memory_format=torch.channels_last)
        return run(self._layers, self._graph.steps, self._graph.outputs, x)


def _tuned(layer: nn.Module, shape: Shape) -> nn.Module:
    if not isinstance(layer, FusedConv):
        return layer
    if not (layer.weight.is_cpu and torch.backends.mkldnn.is_available()):
        layer.weight = layer.weight.contiguous(memory_format=torch.channels_last)
        return layer
    for kind in (WinogradConv, MatrixConv):
        if layer.weight.dtype == torch.float32 and kind.pays(layer, shape.height * shape.width):
            return kind(layer)
    return OneDnnConv(layer)
