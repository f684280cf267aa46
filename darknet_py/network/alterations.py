"""Whether a program has changed a network in a way that its cfg and its tensors' values do not describe."""

from collections.abc import Mapping, Sequence
from operator import attrgetter

import torch
from torch import Tensor, nn

from ..layers.layer import Layer
from ..layers.registry import build_layers
from ..model.graph import Graph

_HOOKS = [name for name in vars(nn.Module()) if name.endswith("_hooks")]
_SET_WHILE_RUNNING = {"progress", "_compiled_call_impl"}


def find_alteration(network: nn.Module, graph: Graph, layers: Sequence[nn.Module]) -> str | None:
    """The first difference from a network that is built afresh on the same tensors, in words, or None."""
    if _has_hooks(network) or dict(network.named_buffers(recurse=False)):
        return "the network has hooks or buffers of its own"
    if len(layers) != len(graph.nodes):
        return f"the network has {len(layers)} layers, and its cfg {len(graph.nodes)}"
    for node, layer in zip(graph.nodes, layers, strict=True):
        if not isinstance(layer, Layer) or layer.spec != node.spec:
            return f"{node} was replaced"
        if any(map(_has_hooks, layer.modules())):
            return f"{node} has hooks"
        shapes = {name: tensor.shape for name, tensor in layer.state_dict().items()}
        if any(shapes.get(param.name) != param.shape for param in node.params):
            return f"{node} has other tensors than its cfg gives"
    fresh = nn.ModuleList(build_layers(graph.nodes, layer_tensors(graph, layers), graph.routed_layers))
    move_constants(fresh)
    changed = (node for node, *pair in zip(graph.nodes, layers, fresh, strict=True) if not _are_alike(*pair))
    return next((f"{node} was changed" for node in changed), None)


def has_forward_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def _has_hooks(module: nn.Module) -> bool:
    return any(getattr(module, name) for name in _HOOKS)


def layer_tensors(graph: Graph, layers: Sequence[nn.Module]) -> list[dict[str, Tensor]]:
    """Each layer's own tensors by name. They are not copies, so an optimiser pickled with them still holds them."""
    return [
        {param.name: attrgetter(param.name)(layer) for param in node.params}
        for node, layer in zip(graph.nodes, layers, strict=True)
    ]


def move_constants(module: nn.Module) -> None:
    """Move the buffers that are built from the cfg to the device and the float type of the first parameter."""
    if (like := next(module.parameters(), None)) is None:
        return
    for name, buffer in _constants(module).items():
        owner, _, attribute = name.rpartition(".")
        moved = buffer.to(like.device, like.dtype if buffer.is_floating_point() else None)
        setattr(module.get_submodule(owner), attribute, moved)


def _constants(module: nn.Module) -> Mapping[str, Tensor]:
    """The buffers that no file stores: the anchors, the blur kernels and a tree's indices."""
    stored = module.state_dict().keys()
    return {name: buffer for name, buffer in module.named_buffers() if name not in stored}


def _are_alike(layer: nn.Module, fresh: nn.Module) -> bool:
    def outline(module: nn.Module) -> list[object]:
        parts = [(type(part), vars(part).keys() - _SET_WHILE_RUNNING) for part in module.modules()]
        types = {name: buffer.dtype for name, buffer in _constants(module).items()}
        return [parts, types, set(module.state_dict()), getattr(module, "activation", None)]

    pairs = zip(_constants(layer).values(), _constants(fresh).values(), strict=False)
    return outline(layer) == outline(fresh) and all(
        ours.is_meta or torch.equal(ours, theirs.to(ours.device)) for ours, theirs in pairs
    )
