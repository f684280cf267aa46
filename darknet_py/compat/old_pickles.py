"""Opening what earlier releases pickled, such as `torch.save(net)`. Those files name modules that have since moved.

Each old name imports as an empty module. Its classes are plain records of whatever the pickle holds, except that the
public ones lead to today's classes, and that a network is rebuilt from its records' cfg and tensors.
"""

import sys
from functools import cache, partial
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from ..base.errors import DarknetError

_OLD_PACKAGES = ("_network", "_graph", "_formats", "_ops", "_sections", "_results", "_media", "_metrics", "_accuracy",
                 "_convert", "_errors", "ops")  # fmt: skip
_OLD_MODULES = ("evaluation.accuracy", "pruning.figures")

# Results and errors keep their fields, so they need only their new homes.
_MOVED = {
    "Accuracy": "evaluation.scorers",
    "Candidates": "base.boxes",
    "Classifications": "predict.results",
    "Conversion": "conversion.convert",
    "DarknetError": "base.errors",
    "DarknetWarning": "base.errors",
    "Detections": "predict.results",
    "Evaluation": "evaluation.average_precision",
    "Frame": "media.pictures",
    "Pruning": "pruning.prune",
}


class _OldModules:
    """The finder and the loader of the old names. Python asks it last, and it answers for no other package."""

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        package, _dot, inner = name.partition(".")
        is_old = package == "darknet_py" and (inner.partition(".")[0] in _OLD_PACKAGES or inner in _OLD_MODULES)
        return ModuleSpec(name, self, is_package=True) if is_old else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = partial(_old_class, module.__name__)


def install() -> None:
    """Let `pickle` import the old names."""
    sys.meta_path.append(_OldModules())


class _Record:
    """Takes the fields of any old dataclass or module as attributes, and those of a named tuple as `items`."""

    def __new__(cls, *items: object) -> Any:
        record = super().__new__(cls)
        vars(record)["items"] = items
        return record


def _old_class(module: str, name: str) -> type:
    """The class that pickle gets when it looks `name` up in an old module."""
    if not name[0].isupper():
        raise AttributeError(f"{module} was private, and is gone; only pickles of its classes still open")
    if name in _MOVED:
        return getattr(import_module(f"darknet_py.{_MOVED[name]}"), name)
    return _old_network() if name == "Network" else _Record


@cache
def _old_network() -> type:
    """A class whose instances turn into today's Network once the pickle has handed over their state."""
    from ..network.network import Network

    class OldNetwork(Network):
        def __setstate__(self, old: dict[str, Any]) -> None:
            self.__class__ = Network  # type: ignore[assignment]
            Network.__setstate__(self, _as_version_1(old))

    return OldNetwork


def _as_version_1(old: dict[str, Any]) -> dict[str, Any]:
    """Turn the attributes of an old network into version 1 of what `Network.__getstate__` gives."""
    from torch import nn

    from ..network.pickling import added_attributes

    network = nn.Module()
    vars(network).update(old)
    graph = old["_graph"]
    layers = list(old["_modules"]["layers"]._modules.values())
    source = graph.net_section.source
    _channels, height, width = graph.input_shape.items
    own = {"_graph", "_header", "_origin", "_steps", "_outputs", "_part", "layers"}
    return {
        "version": 1,
        "cfg_name": source.name,
        "cfg": "\n".join(source.text.lines),
        "files": {name: "\n".join(text.lines) for name, text in source.linked.items()},
        "size": (width, height),
        "net": {key: getattr(graph.net, key) for key in ("batch", "subdivisions", "max_batches")},
        "header": {key: getattr(old["_header"], key) for key in ("major", "minor", "revision", "seen")},
        "origin": old["_origin"],
        "tensors": [_tensors(layer) for layer in layers],
        "training": [module.training for module in (network, *layers)],
        "attributes": added_attributes(network, own),
    }


def _tensors(layer: Any) -> dict[str, Any]:
    """An old layer's tensors by name, with those of a recurrent layer's inner layers under dotted names."""
    if not isinstance(layer, _Record):
        raise DarknetError(f"a layer of this network was replaced by a {type(layer).__name__}, so it cannot be rebuilt")
    found: dict[str, Any] = vars(layer)
    inner = {
        f"{name}.{key}": tensor for name, part in found["_modules"].items() for key, tensor in _tensors(part).items()
    }
    return found | found["_parameters"] | found["_buffers"] | inner
