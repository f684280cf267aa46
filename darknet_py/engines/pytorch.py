"""The engines `torch`, which runs one layer at a time, and `compile`, which goes through torch.compile.

They run on any device. NMS is always on the host, as in the other engines. The end of this file has what a GPU must
show before it is trusted: that its resize, its network and its decoding give the CPU's numbers.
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
from ..network.devices import (
    Comparison,
    check_against_cpu,
    compare_outputs,
    first_line,
    pick_device,
    seeded_input,
    taking_turns,
)
from ..network.load import build
from ..network.network import Network, decode, head_layers, run
from .cuda import CudaGraphs, Forward, fitted_on
from .engine import Engine
from .spec import InferenceOptions

_PICTURE_SIZE = (320, 240)  # of those that a GPU is checked on


def start(model: Model, options: InferenceOptions, compiled: bool) -> Engine:
    """Build the network on its device. A GPU must then pass its check against the CPU."""
    device = pick_device(model.weights.device if options.device is None else options.device)
    kind: type[TorchEngine]
    if model.weights.alteration:
        kind = AlteredEngine
    else:
        kind = {"cpu": TorchEngine, "cuda": CudaEngine}.get(device.type, OwnHeadsEngine)
    with taking_turns(torch.device(model.weights.device or "cpu")):
        network = build(model)
        # An AlteredEngine moves the network itself to the device, so the check needs a second one on the CPU.
        on_cpu = build(model) if kind is AlteredEngine and device.type != "cpu" else network
    with taking_turns(device):
        engine = kind(network, device, options, compiled)
    job = "compiled inference" if compiled else "inference"
    check_against_cpu(
        job, model, device, options.precision, lambda: _compare_with_cpu(engine, on_cpu, options.precision)
    )
    return engine


class Body:
    """A copy of the layers on a device and in a precision, with batch norm folded into the convolutions."""

    def __init__(self, network: Network, device: torch.device, precision: str) -> None:
        graph = network.graph
        self._steps = graph.steps
        self._outputs = graph.outputs
        self._dtype = DTYPES[precision]
        self.layout = layout_for(device, precision)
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


class AlteredBody(Body):
    """Calls the network itself, so that hooks run, and so does any module that a program has put into it."""

    def __init__(self, network: Network, device: torch.device, precision: str) -> None:
        self._network = network.to(device)
        self._dtype = DTYPES[precision]
        self.layout = torch.contiguous_format

    def __call__(self, x: Tensor, state: RecurrentState | None = None) -> tuple[Tensor, ...]:
        with torch.autocast(x.device.type, self._dtype, enabled=self._dtype != torch.float32):
            return tuple(self._network(x) if state is None else self._network(x, state))


def _in_float32(forward: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    return forward(*(x.float() for x in inputs))


class TorchEngine(Engine):
    """Runs its own copy of the layers, so later changes to the network do not reach it."""

    body_class = Body

    def __init__(self, network: Network, device: torch.device, options: InferenceOptions, compiled: bool) -> None:
        super().__init__("compile" if compiled else "torch", network.graph)
        self.device = device
        self._precision = options.precision
        require_precision(options.precision, device)
        if device.type == "cpu":
            warn_if_a_cpu_emulates(options.precision)
        self._body = self.body_class(network, device, options.precision)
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


class AlteredEngine(OwnHeadsEngine):
    """Runs a network that a program has changed, just as it is. A CUDA graph would replay it without its hooks."""

    body_class = AlteredBody


class CudaEngine(OwnHeadsEngine):
    """It also resizes on the GPU, and replays the network as a CUDA graph."""

    batch = 16

    def __init__(self, network: Network, device: torch.device, options: InferenceOptions, compiled: bool) -> None:
        super().__init__(network, device, options, compiled)
        self._forward = CudaGraphs(self._forward, device, tunes=options.is_size_fixed)

    def prepare(self, pictures: Sequence[Pixels], fit: Fit) -> Tensor:
        return fitted_on(self.device, pictures, self.graph.input_shape, fit)


def _compare_with_cpu(engine: Engine, network: Network, precision: str) -> Iterator[Comparison]:
    """A batch runs other kernels, on other strides, than a single picture. Compiling for it would take minutes more."""
    if engine.batch > 1 and engine.name != "compile":
        yield from _compare_batch(engine, network, precision, 2)
    yield from _compare_batch(engine, network, precision, 1)


@torch.no_grad()
def _compare_batch(engine: Engine, network: Network, precision: str, count: int) -> Iterator[Comparison]:
    """Run seeded pictures through the engine, and through the same network as it is on the CPU."""
    graph = network.graph
    in_float32 = PRECISIONS["fp32"].on_a_gpu
    assert in_float32
    channels = graph.input_shape.channels
    if channels in CHANNEL_COUNTS:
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
