"""Networks that a program has changed in a way that their cfg and their tensors' values do not describe.

Hooks, pruning masks, quantised modules and SyncBatchNorm are such alterations. An altered network is run by calling it.
It is saved as Darknet's files only if those would compute the same, which is found out by trying.

Each `network` here is a `Network`, whose methods call this module.
"""

from collections.abc import Sequence
from operator import attrgetter
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..base.errors import DarknetError
from ..layers.layer import Layer, constants_of, copy_with_hooks
from ..layers.registry import build_layers
from ..model.graph import Graph
from ..sections.spec import Node, Spec

_HOOKS = [name for name in vars(nn.Module()) if name.endswith("_hooks")]
_ROUNDING = 1e-5  # as a share of a layer's largest value


def find_alteration(network: Any) -> str | None:
    """The first difference from a network that is built afresh on the same tensors, in words, or None."""
    graph = network.graph
    layers = nn.ModuleList(network.layers)
    if any(getattr(network, name) for name in _HOOKS) or network._buffers:
        return "the network has hooks or buffers of its own"
    if getattr(network.forward, "__module__", None) != f"{__package__}.network":
        return "the network's forward was replaced"
    if len(layers) != len(graph.nodes):
        return f"the network has {len(layers)} layers, and its cfg {len(graph.nodes)}"
    for node, layer in zip(graph.nodes, layers, strict=True):
        if not isinstance(layer, Layer) or layer.spec != node.spec:
            return f"{node} was replaced"
        if layer.is_changed:
            return f"{node} has hooks, or was changed"
    parameters = list(layers.parameters())
    if len(parameters) != sum(not param.is_statistic for node in graph.nodes for param in node.params):
        return "its layers do not share the weights that the cfg says"
    constants = [constant for constant in constants_of(layers).values() if constant.is_floating_point()]
    if parameters and any(constant.dtype != parameters[0].dtype for constant in constants):
        return "its anchors or blurs have another dtype than its weights"
    return None


def layer_tensors(graph: Graph, layers: Sequence[nn.Module]) -> list[dict[str, Tensor]]:
    """Each layer's own tensors by name. They are not copies, so an optimiser pickled with them still holds them."""
    return [
        {param.name: attrgetter(param.name)(layer) for param in node.params}
        for node, layer in zip(graph.nodes, layers, strict=True)
    ]


@torch.no_grad()
def tensors_to_save(network: Any, path: Path) -> list[dict[str, Tensor]]:
    """Each layer's tensors, such that the cfg with them computes what the network does. If none would, this raises.

    A copy of an altered network is run once on noise. That also makes a pruned module apply its mask to its latest
    weights. Then each layer is built afresh from the cfg and its tensors, and must give the same output.
    """
    graph = network.graph
    if not find_alteration(network):
        return layer_tensors(graph, network.layers)

    def refusal(reason: str) -> DarknetError:
        return DarknetError(
            f"{path} is not written, as the cfg could not read it back: {reason}. "
            "Change the cfg to fit, or keep the network with torch.save"
        )

    if len(network.layers) != len(graph.nodes):
        raise refusal(f"the network has {len(network.layers)} layers, and its cfg {len(graph.nodes)}")
    for node, layer in zip(graph.nodes, network.layers, strict=True):
        if misfit := _misfit(node, layer):
            raise refusal(misfit)

    altered = copy_with_hooks(network).cpu().float().eval()
    x = torch.rand(1, *graph.input_shape, generator=torch.Generator().manual_seed(0), device="cpu")
    outputs = [*altered.layer_outputs(x), x]  # so that source -1 is the input
    tensors = layer_tensors(graph, altered.layers)
    plain: list[Any] = [layer.eval() for layer in build_layers(graph, tensors)]
    for node, layer in zip(graph.nodes, plain, strict=True):
        inputs = [outputs[source] for source in node.sources]
        if not _are_close([layer(*inputs)], [outputs[node.index]]):
            raise refusal(f"{node} was changed, and no longer computes what the cfg says")
        if node in graph.heads and network.layers[node.index].is_changed:
            decoded = (head.decode(*inputs, graph.size) for head in (layer, altered.layers[node.index]))
            if not _are_close(*decoded):
                raise refusal(f"{node} was changed, and no longer decodes as the cfg says")
    if not _are_close([outputs[index] for index in graph.outputs], altered(x)):
        raise refusal("a hook or a forward of the network's own changes its outputs")
    return tensors


def _misfit(node: Node[Spec], layer: nn.Module) -> str | None:
    """Which of the cfg's params the layer lacks, or has in another shape or type, in words."""
    if node.spec.predicts and not isinstance(layer, Layer):
        return f"{node} was replaced"
    for param in node.params:
        try:
            tensor = attrgetter(param.name)(layer)
        except AttributeError:
            tensor = None
        if tensor is None or type(tensor) not in (Tensor, nn.Parameter) or not tensor.is_floating_point():
            return f"{node} has no {param.name} of plain floats"
        if tensor.shape != param.shape:
            return f"{node} has a {param.name} of shape {tuple(tensor.shape)}, and the cfg gives {param.shape}"
    return None


def _are_close(expected: Sequence[Tensor], found: Sequence[Tensor]) -> bool:
    if [each.shape for each in expected] != [getattr(each, "shape", None) for each in found]:
        return False
    for ours, theirs in zip(expected, found, strict=True):
        largest = float(ours.nan_to_num(0, 0, 0).abs().max())
        if not torch.allclose(theirs, ours, rtol=0, atol=_ROUNDING * largest, equal_nan=True):
            return False
    return True
