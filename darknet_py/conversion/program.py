"""The network as exporters and runtimes take it: batch norm is folded in, and all inputs and outputs are tensors."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from ..base.types import PRECISIONS, Floats, RecurrentState, Size
from ..layers.layer import for_inference
from ..media.pictures import seeded_picture
from ..model.graph import Graph
from ..network.network import Network, decode, run

# By precision, how far a converted model's outputs may be from the float32 network's.
TOLERANCES = {name: tolerance.outputs for name, tolerance in PRECISIONS.items() if tolerance.outputs}


class Program(nn.Module):
    """An independent copy of the network, on the CPU, that decodes its own heads.

    It takes RGB in [0, 1] as (N, C, H, W). A detector returns boxes (N, K, 4) of relative centre x, centre y, width and
    height, and scores (N, K, classes), before NMS. A classifier returns (N, classes). With `raw`, it returns what each
    head receives instead. Inputs and outputs are float32, whatever `dtype` it computes in.
    """

    def __init__(self, network: Network, raw: bool = False, dtype: torch.dtype = torch.float32) -> None:
        super().__init__()
        graph = network.graph
        if not raw:
            graph.require("decoding", "detection")
        self.layers = nn.ModuleList(map(for_inference, network.layers)).to("cpu", torch.float32)
        for step in graph.steps:
            self.layers[step.layer].to(dtype)
        self._steps = graph.steps
        self._outputs = graph.outputs
        self._dtype = dtype
        self._heads = [] if raw else [head.index for head in graph.heads]
        self._state_owners = _state_owners(graph)
        self.eval().requires_grad_(False)

    def forward(self, images: Tensor, *carried: Tensor) -> tuple[Tensor, ...]:
        """A recurrent network also takes its state, and gives the next one after its other outputs."""
        state = _state_by_layer(self._state_owners, [part.to(self._dtype) for part in carried])
        received = run(list(self.layers), self._steps, self._outputs, images.to(self._dtype), state)
        return *_final_outputs([self.layers[index] for index in self._heads], received, images), *_flat_state(state)


class Body(Program):
    """A runtime engine's model. It takes (N, H, W, C) inputs, and returns what the heads receive."""

    def __init__(self, network: Network) -> None:
        super().__init__(network, raw=True)

    def forward(self, images: Tensor, *carried: Tensor) -> tuple[Tensor, ...]:
        return super().forward(images.permute(0, 3, 1, 2))


class Decoder(nn.Module):
    """Decodes what the heads receive into boxes, scores and objectness, or into probabilities."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.heads = nn.ModuleList(network.layers[head.index].for_inference() for head in network.graph.heads)
        self._size = network.size

    def forward(self, *received: Tensor) -> tuple[Tensor, ...]:
        return decode(list(self.heads), received, self._size, as_c=True)


def input_names(graph: Graph) -> list[str]:
    """The names of an exported model's inputs: the images, and then each tensor of a recurrent state."""
    return ["images", *(f"state{index}" for index in range(len(_state_owners(graph))))]


def output_names(graph: Graph, raw: bool) -> list[str]:
    """The names of an exported model's outputs, in the order that `Program` returns them."""
    decoded = ["boxes", "scores"] if graph.box_heads else ["probabilities"]
    names = [f"head{index}" for index in range(len(graph.outputs))] if raw or not graph.heads else decoded
    return names + [f"next_{name}" for name in input_names(graph)[1:]]


def trial_input(graph: Graph, batch: int, size: Size) -> Floats:
    """A batch of reproducible noise in [0, 1], as (N, C, H, W)."""
    pictures = [seeded_picture(size, graph.input_shape.channels, seed) for seed in range(batch)]
    return np.ascontiguousarray(np.stack(pictures).transpose(0, 3, 1, 2) / np.float32(255))


@torch.no_grad()
def expected_outputs(network: Network, images: Tensor, raw: bool, carried: Sequence[Tensor] = ()) -> tuple[Tensor, ...]:
    """What a Program should return, computed by the plain float32 network."""
    heads = [] if raw else [network.layers[head.index] for head in network.graph.heads]
    state = _state_by_layer(_state_owners(network.graph), carried)
    return *_final_outputs(heads, network(images, state), images), *_flat_state(state)


def blank_state(graph: Graph, batch: int) -> list[Tensor]:
    """The recurrent state before the first frame: zeros, as a flat list. It is empty for most networks."""
    return [torch.zeros(batch, *shape) for node in graph.recurrent for shape in node.state_shapes]


def _state_owners(graph: Graph) -> list[int]:
    """The index of the layer that each tensor of the flat state belongs to."""
    return [node.index for node in graph.recurrent for _ in node.state_shapes]


def _state_by_layer(owners: Sequence[int], carried: Sequence[Tensor]) -> RecurrentState:
    state: RecurrentState = {}
    for owner, part in zip(owners, carried, strict=False):
        state.setdefault(owner, []).append(part)
    return state


def _flat_state(state: RecurrentState) -> list[Tensor]:
    return [part.float().clone() for parts in state.values() for part in parts]


def _final_outputs(heads: Sequence[nn.Module], received: Sequence[Tensor], images: Tensor) -> tuple[Tensor, ...]:
    """Decode what the heads receive or, if no heads are given, return that as float32."""
    if not heads:
        return tuple(x.float() for x in received)
    return decode(heads, received, (images.shape[3], images.shape[2]))
