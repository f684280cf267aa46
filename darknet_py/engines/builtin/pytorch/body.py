"""The layers before the heads, made ready for inference, and compiled if that is asked for."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from ....base.errors import DarknetError
from ....base.types import RecurrentState
from ....network.devices import first_line
from ....network.network import Network, run
from ....ops.fused_conv import FusedConv
from ....ops.layout import layout_for
from ....ops.precision import DTYPES

Forward = Callable[[Tensor], tuple[Tensor, ...]]


class Body:
    """A copy of the layers on a device and in a precision, with batch norm folded into the convolutions."""

    def __init__(self, network: Network, device: torch.device, precision: str) -> None:
        graph = network.graph
        self._steps, self._outputs = graph.steps, graph.outputs
        self._dtype, self.layout = DTYPES[precision], layout_for(device, precision)
        self._layers: list[Callable[..., Tensor]] = [nn.Identity()] * len(graph.nodes)
        for index, *_ in graph.steps:
            # The layers that feed the heads stay in float32: bf16 cannot place a box to the pixel.
            dtype = torch.float32 if index in graph.outputs else self._dtype
            layer = network.layers[index].for_inference().to(device, dtype)
            if graph.nodes[index].state_shapes:
                self._layers[index] = layer.to(dtype=self._dtype)
                continue
            if isinstance(layer, FusedConv):
                layer.weight = layer.weight.contiguous(memory_format=self.layout)
            self._layers[index] = layer.forward if dtype == self._dtype else partial(_in_float32, layer.forward)

    def __call__(self, x: Tensor, state: RecurrentState | None = None) -> tuple[Tensor, ...]:
        return run(self._layers, self._steps, self._outputs, x.to(self._dtype), state)

    def compiled(self, example: Tensor) -> Forward:
        """The same as one compiled graph. It is run once on `example`, so that a failure shows at the start."""

        def whole(x: Tensor) -> tuple[Tensor, ...]:
            return self(x)

        # torch counts recompilations by code object, and would give up after a few engines that shared one.
        whole.__code__ = whole.__code__.replace()
        compiled = torch.compile(whole, fullgraph=True, options={"freezing": True})
        try:
            compiled(example.contiguous(memory_format=self.layout))
        except RuntimeError as error:
            needs = "Triton" if example.is_cuda else "a C++ compiler, such as g++"
            raise DarknetError(f"torch.compile failed, and it needs {needs}: {first_line(error)}") from error
        return compiled


def _in_float32(forward: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    return forward(*(x.float() for x in inputs))
