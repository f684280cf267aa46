"""From a model's files to a network on a device."""

from collections.abc import Iterable, Iterator
from itertools import chain, repeat
from pathlib import Path

import torch
from torch import Tensor

from ..base.errors import UnfitDeviceError, warn
from ..base.files import StrPath
from ..base.machine import fall_back_to_cpu
from ..base.types import Device, Size
from ..formats.weights import Header, Param
from ..model.graph import Graph
from ..model.model import Model, open_model
from ..model.weights import Arrays, Weights, require_valid_values
from ..sections.spec import Node, Spec
from .device_check import prove_network
from .devices import pick_device
from .in_memory import NetworkWeights
from .network import Network
from .pickling import Origin


def load(
    model: StrPath,
    weights: StrPath | None = None,
    *,
    device: Device | None = None,
    size: Size | None = None,
    partial: bool = False,
) -> Network:
    """Open a cfg, a bundled one by name, or a .safetensors file as a torch module in eval mode.

    Without `weights` it has Darknet's initial values. `device` defaults to CUDA, then MPS, then the CPU,
    and `size`, as (width, height), to the cfg's. With `partial`, the weights may be a backbone or for another number of
    classes, and the layers that they lack have initial values.
    """
    opened = open_model(model, weights, size)
    if partial and not opened.weights.covers_all_layers(opened.graph):
        network = build_partly(
            opened.graph, opened.weights.path, *opened.weights.to_train_from(opened.graph), variance=1
        ).eval()
        opened = Model(opened.graph, NetworkWeights(network))
    else:
        network = build(opened)
        network.origin = Origin(opened.weights.path, opened.weights.class_names)
    try:
        chosen = pick_device(device)
        prove_network(opened, network, chosen)
    except UnfitDeviceError as error:
        fall_back_to_cpu(error, is_named=device is not None)
        return network
    return network.to(chosen)


def build(model: Model) -> Network:
    """Build the model as a new network on the CPU, in float32 and eval mode. It shares nothing with the model."""
    graph = model.graph
    weights = model.weights
    if isinstance(weights, NetworkWeights):
        network = weights.copy_for(graph)
    else:
        weights.require_match(graph)
        network = Network(graph, _checked_tensors(weights, graph), weights.header, Origin(weights.path))
    return network.cpu().eval()


def build_partly(graph: Graph, path: Path | None, layers: Iterable[Arrays], seen: int, variance: float) -> Network:
    """Build a network from the arrays of its first layers. The rest take initial values, with this `variance`."""

    def tensors(node: Node[Spec], arrays: Arrays) -> dict[str, Tensor]:
        require_valid_values(path, node, arrays)
        values = tensors_of(node, arrays)
        for param in node.params:
            if param.is_variance and param.name not in arrays:
                values[param.name].fill_(variance)
        return values

    return Network(graph, map(tensors, graph.nodes, chain(layers, repeat({}))), Header(seen=seen), Origin())


def _checked_tensors(weights: Weights, graph: Graph) -> Iterator[dict[str, Tensor]]:
    """Yield each layer's tensors in turn, and raise at the first that holds NaN or another impossible value."""
    for node, arrays in zip(graph.nodes, weights.layers(graph), strict=True):
        require_valid_values(weights.path, node, arrays)
        if weights.content and node.stored_params != node.params:
            warn(f"{node} has dontload or dontloadscales, so it keeps initial values, as in C")
        yield tensors_of(node, arrays)


def tensors_of(node: Node[Spec], arrays: Arrays) -> dict[str, Tensor]:
    """A tensor for each of the layer's params: its array, or else Darknet's initial values."""
    return {
        param.name: torch.from_numpy(arrays[param.name]) if param.name in arrays else _initial(param)
        for param in node.params
    }


def _initial(param: Param) -> Tensor:
    values = torch.empty(param.shape, dtype=torch.float32)
    return values.uniform_(param.initial - param.spread, param.initial + param.spread)
