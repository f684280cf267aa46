"""The torch engine on any device. It resizes pictures and runs NMS on the host, as the other engines do.

The layers before the heads, made ready for inference, and compiled if that is asked for.

What the torch engine must show on a GPU: that its resizing, its network and its decoding give the CPU's numbers.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..base.boxes import Candidates
from ..base.errors import DarknetError, Report
from ..base.types import PRECISIONS, Fit, Floats, Pixels, RecurrentState
from ..layers.backends import DTYPES, computing_in, layout_for, require_precision, warn_if_a_cpu_emulates
from ..layers.convolutional import FusedConv
from ..media.pictures import CHANNEL_COUNTS, seeded_picture
from ..media.resize import fitted
from ..model.model import Model
from ..network.device_check import Comparison, compare_outputs, prove, seeded_input
from ..network.devices import first_line, pick_device, taking_turns
from ..network.load import build
from ..network.network import Network, decode, head_layers, run
from .cuda import CudaGraphs, Forward, fitted_on
from .engine import Engine
from .spec import InferenceOptions


def start(model: Model, options: InferenceOptions, compiled: bool) -> Engine:
    """Build the network on its device. A GPU must then pass its check against the CPU."""
    device = pick_device(model.weights.device if options.device is None else options.device)
    kind: type[TorchEngine] = CudaEngine if device.type == "cuda" else OwnHeadsEngine
    if device.type == "cpu" and not model.weights.alteration:
        kind = TorchEngine
    with taking_turns(torch.device(model.weights.device or "cpu")):
        network = build(model)
    with taking_turns(device):
        engine = kind(network, device, options, compiled)
    job = "compiled inference" if compiled else "inference"
    prove(job, model, device, options.precision, lambda: trial(engine, network, options.precision))
    return engine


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


class CudaEngine(OwnHeadsEngine):
    """It also resizes on the GPU, and replays the network as a CUDA graph."""

    batch = 16

    def __init__(self, network: Network, device: torch.device, options: InferenceOptions, compiled: bool) -> None:
        super().__init__(network, device, options, compiled)
        self._forward = CudaGraphs(self._forward, device, tunes=options.is_size_fixed)

    def prepare(self, pictures: Sequence[Pixels], fit: Fit) -> Tensor:
        return fitted_on(self.device, pictures, self.graph.input_shape, fit)


_PICTURE_SIZE = (320, 240)


def trial(engine: Engine, network: Network, precision: str) -> Iterator[Comparison]:
    """A batch runs other kernels, on other strides, than a single picture. Compiling for it would take minutes more."""
    for pictures in (2, 1) if engine.batch > 1 and engine.name != "compile" else (1,):
        yield from _batch_trial(engine, network, precision, pictures)


@torch.no_grad()
def _batch_trial(engine: Engine, network: Network, precision: str, count: int) -> Iterator[Comparison]:
    """Run seeded pictures through the engine, and through the same network as it is on the CPU."""
    graph, in_float32 = network.graph, PRECISIONS["fp32"].on_a_gpu
    assert in_float32
    if (channels := graph.input_shape.channels) in CHANNEL_COUNTS:
        pictures = [seeded_picture(_PICTURE_SIZE, channels, seed) for seed in range(count)]
        x = engine.prepare(pictures, "stretch")
        expected = torch.from_numpy(np.stack([fitted(picture, graph.size, "stretch") for picture in pictures]))
        yield Comparison("the resized picture", x, expected.permute(0, 3, 1, 2), in_float32)
    else:
        x = engine.as_input(seeded_input(graph, count).permute(0, 2, 3, 1).numpy())

    for _ in range(2):  # so that a CUDA graph is captured on another picture, and then replayed on this one
        engine.forward(torch.zeros_like(x))
    outputs = engine.forward(x)
    yield from compare_outputs(graph, outputs, network(x.cpu()), precision)

    if graph.box_heads and not Report(graph.problems).stopping("decoding"):
        found = map(np.stack, zip(*engine.candidates(outputs, -np.inf), strict=True))
        decoded = decode(head_layers(network), [output.cpu() for output in outputs], graph.size, as_c=True)
        for name, ours, theirs in zip(Candidates._fields, found, decoded, strict=True):
            yield Comparison(
                f"the decoding of the {name}", torch.from_numpy(ours).flatten(), theirs.flatten(), in_float32
            )

        # Most pictures of most videos have no candidate, and empty tensors take other paths through a GPU's library.
        heads: Sequence[Any] = head_layers(network)
        pairs = zip(heads, outputs, strict=True)
        on_cpu = sum(len(head.decode_candidates(output.cpu(), graph.size, np.inf)[0]) for head, output in pairs)
        on_device = sum(len(candidates.boxes) for candidates in engine.candidates(outputs, np.inf))
        yield Comparison(
            "the count of candidates in an empty picture", torch.tensor(on_device), torch.tensor(on_cpu), 0
        )
