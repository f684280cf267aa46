"""The torch engine on any device. It resizes pictures and runs NMS on the host, as the other engines do."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack
from typing import Any

import torch
from torch import Tensor

from ....base.types import Floats, RecurrentState
from ....network.devices import taking_turns
from ....network.network import Network, decode
from ....ops.candidates import Candidates
from ....ops.precision import computing_in, require_precision, warn_if_a_cpu_emulates
from ...engine import Engine
from ...options import InferenceOptions
from .body import Body, Forward


class TorchEngine(Engine):
    """Runs its own copy of the layers, so later changes to the network do not reach it."""

    def __init__(self, network: Network, device: torch.device, options: InferenceOptions, compiled: bool) -> None:
        super().__init__("compile" if compiled else "torch", network.graph)
        self.device, self._precision = device, options.precision
        require_precision(options.precision, device)
        if device.type == "cpu":
            warn_if_a_cpu_emulates(options.precision)
        self._body = Body(network, device, options.precision)
        self._forward: Forward = self._body
        if compiled:
            example = torch.zeros(1, *self.graph.input_shape, device=device)
            with self._inferring(), computing_in(self._precision, device):
                self._forward = self._body.compiled(example)

    def as_input(self, x: Floats) -> Tensor:
        with taking_turns(self.device):
            return torch.from_numpy(x).to(self.device).permute(0, 3, 1, 2)

    def forward(self, x: Tensor, state: RecurrentState | None = None) -> tuple[Tensor, ...]:
        with self._inferring(), computing_in(self._precision, self.device):
            x = x.contiguous(memory_format=self._body.layout)
            return self._body(x, state) if self.graph.recurrent else self._forward(x)

    def head_inputs(self, outputs: Sequence[Tensor]) -> list[Floats]:
        with taking_turns(self.device):
            return [output.float().cpu().numpy() for output in outputs]

    def _inferring(self) -> AbstractContextManager[object]:
        """This thread's turn on the device, with no autograd, and without any autocast that the caller turned on."""
        stack = ExitStack()
        stack.enter_context(taking_turns(self.device))
        stack.enter_context(torch.inference_mode())
        stack.enter_context(torch.autocast(self.device.type, enabled=False))
        return stack


class OwnHeadsEngine(TorchEngine):
    """Decodes with the network's own head modules: on a GPU, or where a program may have changed them."""

    def __init__(self, network: Network, device: torch.device, options: InferenceOptions, compiled: bool) -> None:
        super().__init__(network, device, options, compiled)
        self._heads: list[Any] = [network.layers[head.index].for_inference().to(device) for head in self.graph.heads]

    def decode(self, outputs: Sequence[Tensor]) -> list[Floats]:
        with self._inferring():
            return [part.cpu().numpy() for part in decode(self._heads, outputs, self.graph.size, as_c=True)]

    def candidates(self, outputs: Sequence[Tensor], thresh: float) -> list[Candidates]:
        """Only the predictions that objectness does not rule out are decoded, and the batch's come back in one copy."""
        with self._inferring():
            pairs = zip(self._heads, outputs, strict=True)
            by_head = [head.decode_candidates(x, self.graph.size, thresh) for head, x in pairs]
            pictures, boxes, scores, objectness = (torch.cat(parts) for parts in zip(*by_head, strict=True))
            rows = torch.cat([pictures[:, None], objectness[:, None], boxes, scores], dim=1).cpu().numpy()
        by_picture = (rows[rows[:, 0] == number] for number in range(len(outputs[0])))
        return [Candidates(own[:, 2:6], own[:, 6:], own[:, 1]) for own in by_picture]
