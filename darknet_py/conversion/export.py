"""What the writer of a format is given, and how it checks its file: by running it beside the plain float32 network.

`Program` is the network as torch's exporters take it, and so says what an exported model's inputs and outputs are.
"""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ..base.errors import DarknetError
from ..base.types import Fit, Floats, Pixels, RecurrentState, Size
from ..layers.layer import for_inference
from ..media.pictures import seeded_picture
from ..media.resize import fitted
from ..model.converted import ONNX_VERSION
from ..model.graph import Graph
from ..model.model import Model
from ..network.network import Network, decode, head_layers, run

Runner = Callable[..., Sequence[Floats]]  # runs a converted model on NumPy arrays: the images, and then any state


class Check(NamedTuple):
    """The largest difference between the network and a written file, and what ran that file."""

    runtime: str
    difference: float
    remark: str = ""


@dataclass(frozen=True)
class Export:
    """Everything that a writer needs for one conversion."""

    model: Model
    network: Network
    path: Path  # in a scratch folder, where the files that go with it are written too
    options: SimpleNamespace  # the arguments of `convert`
    fit: Fit
    calibration: list[Floats] | None  # for int8: inputs of shape (1, H, W, C)

    @property
    def graph(self) -> Graph:
        return self.network.graph

    @property
    def dtype(self) -> torch.dtype:
        return torch.float16 if self.options.precision == "fp16" else torch.float32

    @property
    def dynamic_axes(self) -> dict[int, str]:
        """The axes of the (N, C, H, W) input that may vary, with their names."""
        batch = {0: "batch"} if self.options.dynamic_batch else {}
        size = {2: "height", 3: "width"} if self.options.dynamic_size else {}
        return batch | size

    def class_names(self) -> list[str]:
        return self.model.names(self.options.names) if self.graph.classes else []

    def metadata(self) -> str:
        """The JSON that is stored with the model, which its user needs to fit pictures, run NMS and name classes."""
        facts = {
            "version": ONNX_VERSION,
            "names": self.class_names(),
            "letterbox": self.fit == "letterbox",
            "nms_kind": self.graph.nms_rule.kind,
            "beta_nms": self.graph.nms_rule.beta,
            "size": self.graph.size,
            "layout": self.options.layout,
        }
        return json.dumps(facts)

    def program(self) -> "Program":
        return Program(self.graph, Folded(self.network, self.dtype), self.options.raw)

    def trial_inputs(self) -> Iterator[Floats]:
        """One input of the network's own shape and, if the batch or the size is dynamic, one that differs in those."""
        yield trial_input(self.graph, 1, self.graph.size)
        if self.dynamic_axes:
            batch = 3 if self.options.dynamic_batch else 1
            size = other_size(self.graph) if self.options.dynamic_size else self.graph.size
            yield trial_input(self.graph, batch, size)

    def difference(self, runner: Runner, raw: bool) -> float:
        """The largest difference between the written model and the network, over the trial inputs."""
        return float(np.max([largest_difference(self.network, runner, x, raw) for x in self.trial_inputs()]))


class Folded(nn.Module):
    """An independent copy of the network on the CPU, with batch norm folded in, that computes in `dtype`."""

    def __init__(self, network: Network, dtype: torch.dtype = torch.float32) -> None:
        super().__init__()
        self._steps = network.graph.steps
        self._outputs = network.graph.outputs
        self._dtype = dtype
        self.layers = nn.ModuleList(map(for_inference, network.layers)).to("cpu", torch.float32)
        for step in self._steps:  # which leaves out the heads
            self.layers[step.layer].to(dtype)
        self.eval().requires_grad_(False)

    def forward(self, images: Tensor, state: RecurrentState) -> tuple[Tensor, ...]:
        for parts in state.values():
            parts[:] = [part.to(self._dtype) for part in parts]
        return run(list(self.layers), self._steps, self._outputs, images.to(self._dtype), state)


class Program(nn.Module):
    """A network with the inputs and outputs of an exported model, which are all float32.

    It takes RGB in [0, 1] as (N, C, H, W). A detector returns boxes (N, K, 4) of relative centre x, centre y, width and
    height, and scores (N, K, classes), before NMS. A classifier returns (N, classes). With `raw`, it returns what each
    head receives instead. A recurrent network also takes its state, and gives the next one after its other outputs.
    """

    def __init__(self, graph: Graph, network: Network | Folded, raw: bool) -> None:
        super().__init__()
        if not raw:
            graph.require("decoding", "detection")
        self.network = network
        self._heads = [] if raw else [head.index for head in graph.heads]
        self._state_owners = [node.index for node in graph.recurrent for _ in node.state_shapes]
        self.eval()

    def forward(self, images: Tensor, *carried: Tensor) -> tuple[Tensor, ...]:
        state: RecurrentState = {}
        for owner, part in zip(self._state_owners, carried, strict=True):
            state.setdefault(owner, []).append(part)
        received = self.network(images, state)
        heads = [self.network.layers[index] for index in self._heads]
        size = images.shape[3], images.shape[2]
        outputs = decode(heads, received, size) if heads else [x.float() for x in received]
        return *outputs, *(part.float().clone() for parts in state.values() for part in parts)


def input_names(graph: Graph) -> list[str]:
    """The names of an exported model's inputs: the images, and then each tensor of a recurrent state."""
    return ["images", *(f"state{index}" for index in range(len(blank_state(graph, 0))))]


def output_names(graph: Graph, raw: bool) -> list[str]:
    """The names of an exported model's outputs, in the order that `Program` returns them."""
    decoded = ["boxes", "scores"] if graph.box_heads else ["probabilities"]
    names = [f"head{index}" for index in range(len(graph.outputs))] if raw or not graph.heads else decoded
    return names + [f"next_{name}" for name in input_names(graph)[1:]]


def blank_state(graph: Graph, batch: int) -> list[Tensor]:
    """The recurrent state before the first frame: zeros, as a flat list. It is empty for most networks."""
    return [torch.zeros(batch, *shape) for node in graph.recurrent for shape in node.state_shapes]


def trial_input(graph: Graph, batch: int, size: Size) -> Floats:
    """A batch of reproducible noise in [0, 1], as (N, C, H, W)."""
    pictures = [seeded_picture(size, graph.input_shape.channels, seed) for seed in range(batch)]
    return np.ascontiguousarray(np.stack(pictures).transpose(0, 3, 1, 2) / np.float32(255))


def other_size(graph: Graph) -> Size:
    """A size that the network also runs at, with both sides and their ratio changed. Raises if it finds none."""
    width, height = graph.size
    for step in (32, 64, 128):
        with suppress(DarknetError):
            new_height = height - step if height > 2 * step else height + 2 * step
            return graph.resized((width + step, new_height)).size
    raise DarknetError(f"{graph.file} runs at {width}x{height} alone, so its size cannot be dynamic")


def torch_runner(module: nn.Module) -> Runner:
    @torch.no_grad()
    def runner(*inputs: Floats) -> list[Floats]:
        outputs = module(*map(torch.from_numpy, inputs))
        return [output.numpy(force=True) for output in ([outputs] if isinstance(outputs, Tensor) else outputs)]

    return runner


def plain_runner(network: Network, raw: bool) -> Runner:
    """What a converted model should return, computed by the network as it is."""
    return torch_runner(Program(network.graph, network, raw))


@torch.no_grad()
def plain_decoding(network: Network, picture: Pixels, fit: Fit) -> list[Floats]:
    """What the plain network, with no engine, decodes from one picture. Engines and libraries are held to this.

    A detector gives boxes (K, 4) relative to the input, the scores that C reports (K, classes), and objectness (K, 1).
    A classifier gives its probabilities alone.
    """
    x = torch.from_numpy(fitted(picture, network.size, fit)).permute(2, 0, 1)[None]
    return [part[0].numpy() for part in decode(head_layers(network), network(x), network.size, as_c=True)]


def largest_difference(network: Network, runner: Runner, x: Floats, raw: bool, with_boxes: bool = True) -> float:
    """How far the runner's outputs are from the network's, for the (N, C, H, W) input `x`.

    For a raw head, a difference is relative to the root mean square of the whole output.
    """
    plain = plain_runner(network, raw)
    state: Sequence[Floats] = [zeros.numpy() for zeros in blank_state(network.graph, len(x))]
    if state:  # zeros would hide mistakes, so take the state that an earlier frame leaves
        state = plain(x[:, ::-1].copy(), *state)[-len(state) :]
    ours = plain(x, *state)
    require_finite(ours)

    differences = []
    for name, expected, actual in zip(output_names(network.graph, raw), ours, runner(x, *state), strict=True):
        if actual.shape != expected.shape:
            raise DarknetError(f"the converted model's {name} has the shape {actual.shape}, not {expected.shape}")
        if name.startswith("head"):
            rms = np.sqrt(np.square(expected, dtype=float).mean())
            differences.append(np.abs(actual - expected).max() / max(rms, 1e-30))
        elif with_boxes or name != "boxes":
            differences.append(errors(actual, expected).max())
    return float(np.max(differences))


def errors(actual: Floats, expected: Floats) -> Floats:
    """Each difference: absolute where the expected value is within 1, and relative to that value beyond."""
    return np.abs(actual - expected) / np.abs(expected).clip(min=1)


def require_finite(outputs: Sequence[Floats]) -> None:
    if not all(np.isfinite(output).all() for output in outputs):
        raise DarknetError("the network overflows: its weights are damaged, barely trained, or for another cfg")
