"""The torch engine on any device. Batch norm is folded into the convolutions."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ....base.errors import DarknetError
from ....base.types import Floats, RecurrentState
from ....network.network import Network, decode, run
from ....ops.candidates import Candidates
from ....ops.fused_conv import FusedConv
from ....ops.layout import layout_for
from ....ops.precision import DTYPES, computing_in, require_precision, warn_if_a_cpu_emulates
from ...engine import Engine

Forward = Callable[[Tensor], tuple[Tensor, ...]]


class TorchEngine(Engine):
    """Runs its own copy of the layers, so later changes to the network do not reach it."""

    def __init__(self, network: Network, device: torch.device, precision: str = "fp32", compiled: bool = False) -> None:
        graph = network.graph
        super().__init__("compile" if compiled else "torch", graph)
        self.device, self._precision, self._dtype = device, precision, DTYPES[precision]
        self._layout = layout_for(device, precision)
        require_precision(precision, device)
        if device.type == "cpu":
            warn_if_a_cpu_emulates(precision)
        self._layers: list[Callable[..., Tensor]] = [nn.Identity()] * len(graph.nodes)
        for index, *_ in graph.steps:
            # The layers that feed the heads stay in float32: bf16 cannot place a box to the pixel.
            dtype = torch.float32 if index in graph.outputs else self._dtype
            layer = network.layers[index].for_inference().to(device, dtype)
            if graph.nodes[index].state_shapes:
                self._layers[index] = layer.to(dtype=self._dtype)
                continue
            if isinstance(layer, FusedConv):
                layer.weight = layer.weight.contiguous(memory_format=self._layout)
            self._layers[index] = layer.forward if dtype == self._dtype else partial(_in_float32, layer.forward)
        self._forward: Forward = self._run
        if compiled:
            self._forward = _compiled(self._run, self._example_input(), precision)

    def as_input(self, x: Floats) -> Tensor:
        return torch.from_numpy(x).to(self.device).permute(0, 3, 1, 2)

    def forward(self, x: Tensor, state: RecurrentState | None = None) -> tuple[Tensor, ...]:
        with self._inferring(), computing_in(self._precision, self.device):
            x = x.contiguous(memory_format=self._layout)
            return self._run(x, state) if self.graph.recurrent else self._forward(x)

    def head_inputs(self, outputs: Sequence[Tensor]) -> list[Floats]:
        return [output.float().cpu().numpy() for output in outputs]

    def _run(self, x: Tensor, state: RecurrentState | None = None) -> tuple[Tensor, ...]:
        return run(self._layers, self.graph.steps, self.graph.outputs, x.to(self._dtype), state)

    def _example_input(self, batch: int = 1) -> Tensor:
        return torch.zeros(batch, *self.graph.input_shape, device=self.device).contiguous(memory_format=self._layout)

    def _inferring(self) -> AbstractContextManager[object]:
        """A context with no autograd, and without any autocast that the caller has turned on."""
        stack = ExitStack()
        stack.enter_context(torch.inference_mode())
        stack.enter_context(torch.autocast(self.device.type, enabled=False))
        return stack


class OwnHeadsEngine(TorchEngine):
    """Decodes with the network's own head modules: on a GPU, or where a program may have changed them."""

    def __init__(self, network: Network, device: torch.device, precision: str = "fp32", compiled: bool = False) -> None:
        super().__init__(network, device, precision, compiled)
        self._heads: list[Any] = [network.layers[head.index].for_inference().to(device) for head in self.graph.heads]

    def decode(self, outputs: Sequence[Tensor]) -> list[Floats]:
        with self._inferring():
            return [part.cpu().numpy() for part in decode(self._heads, outputs, self.graph.size, as_c=True)]

    def candidates(self, outputs: Sequence[Tensor], thresh: float) -> list[Candidates]:
        pictures, *parts = (part.cpu().numpy() for part in self._candidates_on_device(outputs, thresh))
        return [Candidates(*(part[pictures == number] for part in parts)) for number in range(len(outputs[0]))]

    def _candidates_on_device(self, outputs: Sequence[Tensor], thresh: float) -> list[Tensor]:
        """The batch's candidates: their pictures' numbers (n,), boxes (n, 4), scores (n, classes) and objectness (n,).

        The predictions that objectness rules out are never decoded.
        """
        with self._inferring():
            found = [
                head.decode_candidates(x, self.graph.size, thresh) for head, x in zip(self._heads, outputs, strict=True)
            ]
            return [torch.cat(parts) for parts in zip(*found, strict=True)]


def _in_float32(forward: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    return forward(*(x.float() for x in inputs))


def _compiled(forward: Forward, example: Tensor, precision: str) -> Forward:
    """Compile `forward` as one graph. It is run once on `example`, so that a failure shows at the start."""

    def whole(x: Tensor) -> tuple[Tensor, ...]:
        return forward(x)

    # torch counts recompilations by code object, and would give up after a few engines that shared one.
    whole.__code__ = whole.__code__.replace()
    compiled = torch.compile(whole, fullgraph=True, options={"freezing": True})
    try:
        with torch.inference_mode(), computing_in(precision, example.device):
            compiled(example)
    except RuntimeError as error:
        needs = "Triton" if example.is_cuda else "a C++ compiler, such as g++"
        raise DarknetError(
            f"torch.compile failed, and it needs {needs}: {str(error).strip().splitlines()[0]}"
        ) from error
    return compiled
