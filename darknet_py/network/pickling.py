"""A network as plain data: its cfg and its tensors. A pickle holds this, so that it names none of our private modules.

The data is a dict of strings, numbers and tensors, which is all that `torch.load(weights_only=True)` accepts.
Each `network` here is a `Network`, whose methods call this module.
"""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn

from ..base.errors import muting, require_known_version
from ..base.files import Text
from ..formats.cfg import CfgSource
from ..formats.weights import Header
from ..layers.layer import constants_of
from ..model.graph import Graph, open_graph
from .alterations import layer_tensors

PICKLE_VERSION = 1

_OWN_ATTRIBUTES = {"graph", "header", "origin", "mini_batch_index", "layers", "_steps", "_outputs"}


class Origin(NamedTuple):
    """The file that a network's weights came from, and the class names that it held."""

    path: Path | None = None
    class_names: list[str] | None = None


def as_plain_data(network: Any) -> dict[str, Any]:
    graph = network.graph
    path, class_names = network.origin
    return {
        "version": PICKLE_VERSION,
        "cfg_name": graph.source.name,
        "cfg": str(graph.source.text),
        "files": {name: str(text) for name, text in graph.source.linked.items()},
        "size": graph.size,
        "net": graph.overrides,
        "header": network.header._asdict(),
        "origin": path and str(path),
        "tensors": layer_tensors(graph, network.layers),
        "training": [module.training for module in (network, *network.layers)],
        "inner_training": {name: module.training for name, module in network.named_modules()},
        "attributes": added_attributes(network, _OWN_ATTRIBUTES) | {"stored_names": class_names},
    }


def added_attributes(module: nn.Module, own: set[str]) -> dict[str, Any]:
    """The attributes that a program has added to a module, such as `net.names`. `own` names those that it did not."""
    everything = vars(module) | module._modules | module._parameters | module._buffers
    usual = own | vars(nn.Module()).keys() | {"_compiled_call_impl"}
    return {name: value for name, value in everything.items() if name not in usual}


def constructor_arguments(data: Mapping[str, Any]) -> tuple[Graph, Any, Header, Origin]:
    """What `Network` takes, from plain data. The cfg's warnings are not repeated."""
    require_known_version("this pickled network", data["version"], PICKLE_VERSION)
    linked = {name: Text.of(text) for name, text in data["files"].items()}
    with muting():
        graph = open_graph(CfgSource(data["cfg_name"], Text.of(data["cfg"]), None, linked), data["size"])
    graph = replace(graph, net=replace(graph.net, **data["net"]))
    origin = Origin(data["origin"] and Path(data["origin"]), data["attributes"].get("stored_names"))
    return graph, data["tensors"], Header(**data["header"]), origin


def restore_settings(network: Any, data: Mapping[str, Any]) -> None:
    """Give a network that was just built from `data` its device and dtype, its modes and its added attributes."""
    _move_constants(network)
    for module, is_training in zip((network, *network.layers), data["training"], strict=True):
        module.train(is_training)
    for name, value in data["attributes"].items():
        if name != "stored_names":
            setattr(network, name, value)
    for name, is_training in data.get("inner_training", {}).items():
        with suppress(AttributeError):  # another release may build its layers of other modules
            network.get_submodule(name).train(is_training)


def _move_constants(network: nn.Module) -> None:
    """Move the buffers that are built from the cfg to the device and the float type of the first parameter."""
    like = next(network.parameters(), None)
    if like is None:
        return
    for name, constant in constants_of(network).items():
        owner, _, attribute = name.rpartition(".")
        moved = constant.to(like.device, like.dtype if constant.is_floating_point() else None)
        setattr(network.get_submodule(owner), attribute, moved)
