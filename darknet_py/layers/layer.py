"""The base of every section's torch module.

A layer is made of ordinary torch modules, such as `conv`, `bn` and `activation`, so that any tool for PyTorch finds
them. Its tensors still go by Darknet's names: `layer.scale` is `layer.bn.weight`, and `state_dict()`,
`named_parameters()` and `named_buffers()` all call it `scale`.
"""

import copy
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import groupby
from operator import attrgetter
from typing import Any, Generic, TypeVar, cast

import torch
from torch import Tensor, nn

from ..sections.spec import Node, Spec, SpecT_co, TrainingProgress

ModuleT = TypeVar("ModuleT", bound=nn.Module)
TensorT = TypeVar("TensorT", bound=Tensor)

# Attributes that change in ordinary use, and say nothing of what a layer computes at inference.
_RUNNING_STATE = {
    "training", "momentum", "progress", "spec", "_as_built", "_prefix_being_loaded", "_compiled_call_impl",
    "_is_full_backward_hook",
}  # fmt: skip
_PLAIN_VALUES = (int, float, str, tuple)


class DarknetNames(nn.Module):
    """A module that lists the tensors of the layers within it under Darknet's names, as its `state_dict()` does.

    With `remove_duplicate=False` the names stay torch's paths. torch.export asks in that way, and expects the same
    answer from a module that it puts around this one.
    """

    def named_parameters(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, nn.Parameter]]:
        if not remove_duplicate:
            return super().named_parameters(prefix, recurse, remove_duplicate)
        return self._renamed(super().named_parameters(recurse=recurse), prefix)

    def named_buffers(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Tensor]]:
        if not remove_duplicate:
            return super().named_buffers(prefix, recurse, remove_duplicate)
        return self._renamed(super().named_buffers(recurse=recurse), prefix)

    def get_buffer(self, target: str) -> Tensor:
        """It takes Darknet's names too. torch's own `get_parameter` does already."""
        where, _, name = target.rpartition(".")
        module = self.get_submodule(where)
        path = module.paths.get(name, name) if isinstance(module, Layer) else name
        return super().get_buffer(_joined(where, path))

    def _renamed(self, members: Iterable[tuple[str, TensorT]], prefix: str) -> Iterator[tuple[str, TensorT]]:
        """Give the members Darknet's names and its order, by which a saved optimiser knows its tensors."""
        # A layer's path has two parts, such as "bn.weight", and what comes before them is the layer's own name.
        for where, group in groupby(members, lambda member: ".".join(member[0].split(".")[:-2])):
            tensors = dict(group)
            module = self.get_submodule(where)
            paths = module.paths if isinstance(module, Layer) else {}
            for name, path in paths.items():
                if _joined(where, path) in tensors:
                    yield _joined(prefix, where, name), tensors.pop(_joined(where, path))
            for name, tensor in tensors.items():
                yield _joined(prefix, name), tensor


def _joined(*names: str) -> str:
    return ".".join(filter(None, names))


class Layer(DarknetNames, Generic[SpecT_co]):
    """The torch module of one layer. Its `forward` takes one tensor for each of the layers that it reads.

    Each param of the spec is an attribute of that name. `paths` says which of them an inner module holds, as in
    {"scale": "bn.weight"}. The others belong to the layer itself, as a buffer if they are a running statistic.
    """

    weight: Tensor
    bias: Tensor
    scale: Tensor
    mean: Tensor
    variance: Tensor
    paths: Mapping[str, str] = {}
    progress = TrainingProgress()

    def __init__(self, node: Node[SpecT_co], values: Mapping[str, Tensor], paths: Mapping[str, str] = {}) -> None:
        super().__init__()
        self.spec = node.spec
        self.paths = dict(paths)
        self._as_built: tuple[str, list[Tensor]] = "", []  # no layer has this outline
        for param in node.params:
            if param.name in paths:
                continue
            if param.is_statistic:
                self.register_buffer(param.name, values[param.name])
            else:
                self.register_parameter(param.name, as_parameter(values[param.name]))
        self._prefix_being_loaded = ""
        self.register_state_dict_post_hook(_save_under_darknets_names)  # type: ignore[no-untyped-call]
        self.register_load_state_dict_post_hook(_report_under_darknets_names)  # type: ignore[no-untyped-call]

    def link(self, layers: Sequence["Layer[Spec]"], is_routed: bool) -> None:
        """Called once all the layers exist, for one that depends on others, such as by sharing their weights.

        `is_routed` is whether a [route] or a layer with several inputs reads this one.
        """

    def for_inference(self) -> nn.Module:
        """An independent module that gives this layer's output in eval mode, as fast as it can."""
        return copy_with_hooks(self).eval()

    def mark_as_built(self) -> None:
        """Remember what the layer is made of, so that `is_changed` can tell."""
        self._as_built = _outline(self), [constant.clone() for constant in constants_of(self).values()]

    @property
    def is_changed(self) -> bool:
        """Whether a program has changed more than the values of its params: its modules, hooks or constants."""
        outline, constants = self._as_built
        if outline != _outline(self):
            return True
        pairs = zip(constants_of(self).values(), constants, strict=True)
        return not all(now.is_meta or torch.equal(now, before.to(now)) for now, before in pairs)

    def extra_repr(self) -> str:
        return self.spec.summary()

    def __getattr__(self, name: str) -> Any:
        if name in self.paths:
            return attrgetter(self.paths[name])(self)
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in self.paths:
            super().__setattr__(name, value)
            return
        where, _, attribute = self.paths[name].rpartition(".")
        module = self.get_submodule(where)
        if attribute in module._parameters:
            module._parameters[attribute] = value  # torch.func.functional_call puts a plain tensor there for a while
        else:
            setattr(module, attribute, value)

    def __delattr__(self, name: str) -> None:
        if name in self.paths:
            where, _, attribute = self.paths[name].rpartition(".")
            delattr(self.get_submodule(where), attribute)
        else:
            super().__delattr__(name)

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        """torch.nn.utils.prune registers `weight_orig`, and then takes `weight` out of this module's own parameters."""
        pruned = name.removesuffix("_orig")
        if pruned != name and pruned in self.paths:
            delattr(self, pruned)
            self._parameters[pruned] = param
        super().register_parameter(name, param)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *others: Any) -> None:
        """torch calls this before it hands the inner modules their entries, which need their names for that."""
        self._prefix_being_loaded = prefix
        for name, path in self.paths.items():
            if prefix + name in state:
                state[prefix + path] = state.pop(prefix + name)
        for name, counter in _batch_counters(self).items():
            state.setdefault(prefix + name, counter)
        super()._load_from_state_dict(state, prefix, *others)


def _save_under_darknets_names(layer: Layer[Spec], state: dict[str, Any], prefix: str, _metadata: object) -> None:
    for name, path in layer.paths.items():
        if prefix + path in state:  # a tool may have put something else in its place
            state[prefix + name] = state.pop(prefix + path)
    for name in _batch_counters(layer):
        state.pop(prefix + name, None)


def _report_under_darknets_names(layer: Layer[Spec], mismatches: Any) -> None:
    prefix = layer._prefix_being_loaded
    names = {prefix + path: prefix + name for name, path in layer.paths.items()}
    mismatches.missing_keys[:] = [names.get(key, key) for key in mismatches.missing_keys]


def _batch_counters(module: nn.Module) -> dict[str, Tensor]:
    """The count of batches that torch's batch norm keeps. Darknet has none, so it stays out of a state dict."""
    return {name: buffer for name, buffer in module.named_buffers() if name.endswith("num_batches_tracked")}


def as_parameter(tensor: Tensor) -> nn.Parameter:
    """A parameter stays the same object, so that an optimiser which was pickled with it still holds it."""
    return tensor if isinstance(tensor, nn.Parameter) else nn.Parameter(tensor)


def constants_of(module: nn.Module) -> dict[str, Tensor]:
    """The buffers that follow from the cfg, which no file stores: the anchors, a blur's kernel and a tree's tables."""
    return {
        _joined(where, name): getattr(part, name)
        for where, part in module.named_modules()
        for name in sorted(part._non_persistent_buffers_set)
    }


def _outline(layer: nn.Module) -> str:
    """The classes of a layer's modules, with their settings, their hooks and the shapes of their tensors."""
    lines = []
    for where, module in layer.named_modules():
        lines.append(f"{where}: {type(module)}")
        for name, value in vars(module).items():
            if isinstance(value, dict):  # of parameters, buffers, inner modules or hooks
                lines += [f"{where}.{name}.{key}: {_outlined(item)}" for key, item in value.items()]
            elif name not in _RUNNING_STATE:
                lines.append(f"{where}.{name}: {_outlined(value)}")
    return "\n".join(sorted(lines))


def _outlined(value: object) -> object:
    if isinstance(value, _PLAIN_VALUES):
        return value
    if type(value) in (Tensor, nn.Parameter):  # a quantised tensor may be of a subclass
        return cast(Tensor, value).shape
    return type(value)


def for_inference(layer: nn.Module) -> nn.Module:
    """`Layer.for_inference`, or a plain copy of any other module that a program has put in a layer's place."""
    return layer.for_inference() if isinstance(layer, Layer) else copy_with_hooks(layer).eval()


def copy_with_hooks(module: ModuleT) -> ModuleT:
    """A deep copy that calls the original's hooks and not copies of them, so what they record reaches their owner."""
    memo = detached_copies(module)
    for part in module.modules():
        memo |= {id(hook): hook for hook in (*part._forward_pre_hooks.values(), *part._forward_hooks.values())}
    return copy.deepcopy(module, memo)


def detached_copies(module: nn.Module) -> dict[int, Any]:
    """Entries for deepcopy's memo, for tensors that it refuses: computed ones, such as a pruned module's `weight`."""
    values = (value for part in module.modules() for value in vars(part).values())
    return {id(value): value.detach().clone() for value in values if isinstance(value, Tensor) and not value.is_leaf}
