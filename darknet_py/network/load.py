"""From a model to a network on a device, and back: a network that the user holds can be the weights of a model."""

import copy
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from itertools import chain, repeat
from pathlib import Path

import torch
from torch import Tensor, nn

from ..base.errors import DarknetError, UnfitDeviceError
from ..base.files import StrPath
from ..base.machine import fall_back_to_cpu
from ..base.types import Device, Size
from ..formats.weights import Header, Param
from ..layers.layer import copy_with_hooks
from ..model.catalogue import Published
from ..model.graph import Graph
from ..model.model import Model, as_trained, open_model
from ..model.weights import Arrays, Weights, WeightsFile, require_valid_values
from ..sections.spec import Node, Spec
from .alterations import find_alteration, layer_tensors
from .devices import Comparison, check_against_cpu, compare_outputs, pick_device, seeded_input
from .network import Network
from .pickling import Origin

_PARALLEL_FORWARDS = nn.DataParallel.forward, nn.parallel.DistributedDataParallel.forward


def load(
    model: StrPath,
    weights: StrPath | None = None,
    *,
    device: Device | None = None,
    size: Size | None = None,
    partial: bool = False,
) -> Network:
    """Open a cfg, a bundled one by name, a folder or a .safetensors file as a torch module in eval mode.

    A cfg without `weights` has Darknet's initial values. `device` defaults to CUDA, then MPS, then the CPU,
    and `size`, as (width, height), to the cfg's or to the one that `train` was given. With `partial`, the weights may
    be a backbone or for another number of classes, and the layers that they lack have initial values.
    """
    opened = as_trained(open_model(model, weights, size), keeps_size=size is not None)
    if partial and not opened.weights.covers_all_layers(opened.graph):
        layers, seen = opened.weights.to_train_from(opened.graph)
        network = build_partly(opened.graph, opened.weights.path, layers, seen, variance=1).eval()
        opened = Model(opened.graph, NetworkWeights(network))
    else:
        network = build(opened)
        network.origin = Origin(opened.weights.path, opened.weights.class_names)
    try:
        chosen = pick_device(device)
        check_against_cpu("the forward pass", opened, chosen, "fp32", lambda: _compare_with_cpu(network, chosen))
    except UnfitDeviceError as error:
        fall_back_to_cpu(error, is_named=device is not None)
        return network
    return network.to(chosen)


@torch.no_grad()
def _compare_with_cpu(network: Network, device: torch.device) -> Iterable[Comparison]:
    """Run a copy of the network on the device. The network itself is on the CPU, and stays there."""
    x = seeded_input(network.graph, 1)
    on_device = copy.deepcopy(network).to(device)(x.to(device))
    return compare_outputs(network.graph, on_device, network(x), "fp32")


def build(model: Model) -> Network:
    """Build the model as a new network on the CPU, in float32 and eval mode. It shares nothing with the model."""
    graph = model.graph
    weights = model.weights
    if isinstance(weights, NetworkWeights):
        network = weights.copy_for(graph)
    else:
        weights.require_match(graph)
        tensors = map(_tensors_of, graph.nodes, weights.checked_layers(graph))
        network = Network(graph, tensors, weights.header, Origin(weights.path))
    return network.cpu().eval()


def build_partly(graph: Graph, path: Path | None, layers: Iterable[Arrays], seen: int, variance: float) -> Network:
    """Build a network from the arrays of its first layers. The rest take initial values, with this `variance`."""

    def tensors(node: Node[Spec], arrays: Arrays) -> dict[str, Tensor]:
        require_valid_values(path, node, arrays)
        values = _tensors_of(node, arrays)
        for param in node.params:
            if param.is_variance and param.name not in arrays:
                values[param.name].fill_(variance)
        return values

    return Network(graph, map(tensors, graph.nodes, chain(layers, repeat({}))), Header(seen=seen), Origin())


def _tensors_of(node: Node[Spec], arrays: Arrays) -> dict[str, Tensor]:
    """A tensor for each of the layer's params: its array, or else Darknet's initial values."""
    return {
        param.name: torch.from_numpy(arrays[param.name]) if param.name in arrays else _initial(param)
        for param in node.params
    }


def _initial(param: Param) -> Tensor:
    values = torch.empty(param.shape, dtype=torch.float32)
    return values.uniform_(param.initial - param.spread, param.initial + param.spread)


class NetworkWeights(Weights):
    """The weights of a live Network, so that one can be given wherever a model's files can."""

    brings_its_cfg = True

    def __init__(self, network: Network) -> None:
        self._network = network
        self.header = network.header
        self.path = network.origin.path
        self.class_names = network.origin.class_names
        tensors = (*network.parameters(), *network.buffers())
        self.device = next((tensor.device for tensor in tensors), None)

    @property
    def published(self) -> Published | None:
        """Going by the file that the network was loaded from, if that is still there."""
        with suppress(DarknetError):
            return WeightsFile(self.path).published if self.path else None
        return None

    @cached_property
    def alteration(self) -> str | None:
        return find_alteration(self._network)

    def frozen(self) -> "NetworkWeights":
        """The copy is on the CPU, where memory is cheaper, and still names the device that the network was on."""
        frozen = copy.copy(self)
        frozen._network = copy_with_hooks(self._network).cpu()
        return frozen

    def complete_layers(self, graph: Graph) -> Iterator[Arrays]:
        """The values are not tested, since no file is to blame. Any NaN among them is reported with the results."""
        for tensors in layer_tensors(graph, self._network.layers):
            yield {name: tensor.detach().float().cpu().numpy() for name, tensor in tensors.items()}

    def copy_for(self, graph: Graph) -> Network:
        """A float32 copy of the network, so that the user's own is never changed.

        `graph` may differ from the network's in its input size and in how its heads choose among a tree's classes.
        """
        network = copy_with_hooks(self._network).float()
        network.graph = graph
        network.origin = network.origin._replace(class_names=None)  # it may be trained on other classes
        for head in graph.heads:
            network.layers[head.index].spec = head.spec
        return network


def unwrapped(model: object) -> Network:
    """The Network inside torch.compile, DataParallel and DistributedDataParallel, which change none of its results."""
    while not isinstance(model, Network):
        from torch._dynamo import OptimizedModule  # slow to import, unless something was compiled already

        if isinstance(model, OptimizedModule):
            model = model._orig_mod
        elif getattr(type(model), "forward", None) in _PARALLEL_FORWARDS:  # a subclass's own may do anything
            model = model.module  # type: ignore[attr-defined]
        else:
            raise DarknetError(
                "a model must be a cfg's path, a bundled cfg's name, a .safetensors file or a network from load(), "
                f"not {type(model).__name__}"
            )
    return model
