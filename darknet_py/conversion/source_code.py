"""Writes a network as the source of a PyTorch module that does not import darknet-py.

Turns a layer's forward pass into lines of Python, for standalone.py.

torch.fx records the calls that the layer makes, and each is written out as an expression. So a section needs no code of
its own to be exported.
"""

import inspect
import io
import operator
import pprint
import runpy
import textwrap
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from ..base.errors import Report
from ..base.types import Floats
from ..network.network import Network
from .export import Check, Export, Runner
from .program import input_names

_LONGEST_EXPRESSION = 64
_INFIX = {
    operator.add: "+", operator.sub: "-", operator.mul: "*", operator.truediv: "/", operator.floordiv: "//",
    operator.mod: "%", operator.pow: "**", operator.gt: ">", operator.ge: ">=", operator.eq: "==", operator.and_: "&",
    operator.or_: "|",
}  # fmt: skip


class Members:
    """The submodules, parameters and buffers of the generated module.

    `lines` is the body of its constructor, and `state` is its state dict.
    """

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.state: dict[str, Tensor] = {}
        self.originals: dict[str, Tensor] = {}  # the network's own tensors, of which `state` has copies
        self._made: dict[int, tuple[str, Tensor]] = {}

    def module(self, name: str, constructor: str, **tensors: Tensor | None) -> str:
        """Add a torch.nn module that holds these tensors, and return the expression for it, such as "self.conv3"."""
        present = {f".{key}": tensor for key, tensor in tensors.items() if tensor is not None}
        return self._add(name, f"self.{{}} = nn.{constructor}", present)

    def tensor(self, name: str, tensor: Tensor) -> str:
        """Add a parameter or a buffer, and return the expression for it."""
        if isinstance(tensor, nn.Parameter):
            return self._add(name, f"self.{{}} = nn.Parameter(torch.zeros({tuple(tensor.shape)}))", {"": tensor})
        dtype = "" if tensor.dtype == torch.float32 else f", dtype={tensor.dtype}"
        return self._add(name, f'self.register_buffer("{{}}", torch.zeros({tuple(tensor.shape)}{dtype}))', {"": tensor})

    def _add(self, name: str, line: str, tensors: dict[str, Tensor]) -> str:
        """Add a member, unless its first tensor has one already, so that layers that share weights still do."""
        first = next(iter(tensors.values()))
        if id(first) not in self._made:
            name = _unused_name(name, [made for made, _ in self._made.values()])
            self._made[id(first)] = name, first
            self.lines.append(line.format(name))
            self.originals |= {name + key: tensor for key, tensor in tensors.items()}
            self.state |= {name + key: tensor.detach().clone() for key, tensor in tensors.items()}
        return f"self.{self._made[id(first)][0]}"


class Transcript:
    """The source code that computes `function(module, *arguments)`, where the arguments are variables' names.

    `result` is the expression for the value, and `lines` are the assignments that must come before it. `index` is the
    layer's number, which ends the names of its members. A value gets a variable if it is used twice or its expression
    is long.
    """

    def __init__(
        self, module: nn.Module, function: Callable[..., Any], arguments: Sequence[str], members: Members, index: int
    ) -> None:
        self._members, self._index, self._root = members, index, _Call(module, function)
        self._texts: dict[fx.Node, str] = {}
        self._taken = {"x", "self", *arguments}
        self.lines: list[str] = []
        graph = _Tracer().trace(self._root, concrete_args=(fx.PH,) * len(arguments))  # type: ignore[arg-type, attr-defined]
        graph.owning_module = None
        graph.eliminate_dead_code()
        placeholders = iter(arguments)
        for node in graph.nodes:
            if node.op == "output":
                self.result = self._unbracketed(node.args[0])
            elif node.op == "placeholder":
                self._texts[node] = next(placeholders)
            elif node.op != "get_attr":
                text = self._texts[node] = self._expression(node)
                if len(node.users) > 1 or len(text) > _LONGEST_EXPRESSION:
                    self._assign(node)

    def _assign(self, node: fx.Node) -> None:
        """Give the node's value a variable, unless it is only returned."""
        if len(node.users) > 1 or next(iter(node.users)).op != "output":
            name = _unused_name("value", self._taken)
            self.lines.append(f"{name} = {self._unbracketed(node)}")
            self._taken.add(name)
            self._texts[node] = name

    def _expression(self, node: fx.Node) -> str:
        """The source of one recorded call. Arithmetic comes in brackets, so that it can be nested."""
        target, args = cast(Any, node.target), node.args
        if node.op == "call_method":
            return f"{self._text(args[0])}.{target}({self._arguments(args[1:], node.kwargs)})"
        if target in _INFIX:
            return f"({self._text(args[0])} {_INFIX[target]} {self._text(args[1])})"
        if target is operator.neg:
            return f"(-{self._text(args[0])})"
        if target is getattr:
            return f"{self._text(args[0])}.{args[1]}"
        if target is operator.getitem:
            return f"{self._text(args[0])}[{self._arguments(args[1] if isinstance(args[1], tuple) else args[1:], {})}]"
        if (layer := self._standard_layer(node)) is not None:
            return f"{layer}({self._unbracketed(args[0])})"
        name = target.__name__.removesuffix("_")  # never in place, so that edits are safe
        home = "F" if hasattr(F, name) else "torch"
        return f"{home}.{name}({self._arguments(args, _without_defaults(target, node.kwargs))})"

    def _standard_layer(self, node: fx.Node) -> str | None:
        """If torch.nn has a module for this call, add that as a member and return the expression for it."""
        given = [self._tensor(arg) if isinstance(arg, fx.Node) and arg.op == "get_attr" else arg for arg in node.args]
        values: list[Any] = [*given, None]
        if node.target is torch.conv2d and isinstance(values[1], nn.Parameter):
            _, weight, bias, *geometry = values
            options = dict(
                zip(("stride", "padding", "dilation", "groups"), map(_collapse_pair, geometry), strict=False)
            )
            usual = {"stride": 1, "padding": 0, "dilation": 1, "groups": 1, "bias": True}
            text = "".join(
                f", {key}={value}"
                for key, value in (options | {"bias": bias is not None}).items()
                if value != usual[key]
            )
            sizes = f"{weight.shape[1] * options['groups']}, {weight.shape[0]}, {weight.shape[2]}"
            return self._members.module(f"conv{self._index}", f"Conv2d({sizes}{text})", weight=weight, bias=bias)
        if node.target is F.linear:
            _, weight, bias, *_ = values
            constructor = f"Linear({weight.shape[1]}, {weight.shape[0]}, bias={bias is not None})"
            return self._members.module(f"linear{self._index}", constructor, weight=weight, bias=bias)
        if node.target is F.batch_norm:
            scale, bias = (self._tensor(cast(fx.Node, node.kwargs[key])) for key in ("weight", "bias"))
            tensors = {
                "weight": scale,
                "bias": bias,
                "running_mean": values[1],
                "running_var": values[2],
                "num_batches_tracked": torch.tensor(0),
            }
            return self._members.module(
                f"norm{self._index}", f"BatchNorm2d({len(scale)}, momentum={node.kwargs['momentum']})", **tensors
            )
        return None

    def _tensor(self, node: fx.Node) -> Tensor:
        """The parameter or buffer that a get_attr node reads."""
        return operator.attrgetter(str(node.target))(self._root)

    def _arguments(self, args: Sequence[Any], kwargs: Any) -> str:
        return ", ".join(
            [*map(self._unbracketed, args), *(f"{key}={self._unbracketed(value)}" for key, value in kwargs.items())]
        )

    def _unbracketed(self, value: Any) -> str:
        """Like `_text`, without the outer brackets of arithmetic."""
        text = self._text(value)
        return text[1:-1] if isinstance(value, fx.Node) and value.target in _INFIX and text.startswith("(") else text

    def _text(self, value: Any) -> str:
        """The source of an argument, which is a recorded value or a Python literal."""
        match value:
            case fx.Node(op="get_attr"):
                name = str(value.target).rpartition(".")[2].replace("_tensor_", "").rstrip("0123456789")
                return self._members.tensor(f"{name}{self._index}", self._tensor(value))
            case fx.Node():
                return self._texts[value]
            case slice():
                ends = (value.start, value.stop, value.step)
                return ":".join("" if end is None else self._text(end) for end in ends).removesuffix(":")
            case list():
                return f"[{self._arguments(value, {})}]"
            case tuple():
                return f"({self._arguments(value, {})}{',' if len(value) == 1 else ''})"
            case float():
                return repr(float(f"{value:.12g}"))
            case str():
                return f'"{value}"'
        return "..." if value is Ellipsis else repr(value)


class _Call(nn.Module):
    """Makes `function(module, ...)` the forward pass of a module, which is what torch.fx traces."""

    def __init__(self, module: nn.Module, function: Callable[..., Any]) -> None:
        super().__init__()
        self.module, self.function = module, function

    def forward(self, *arguments: Any) -> Any:
        return self.function(self.module, *arguments)


class _Tracer(fx.Tracer):
    """Traces into every submodule, so that only calls of functions and of tensors' methods are recorded."""

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return False


def _unused_name(name: str, taken: Any) -> str:
    """The first of name, name_2, name_3 and so on that is not taken."""
    if name not in taken:
        return name
    return next(f"{name}_{number}" for number in count(2) if f"{name}_{number}" not in taken)


def _collapse_pair(pair: Any) -> Any:
    """Write (2, 2) as 2, and leave anything else as it is."""
    return pair[0] if isinstance(pair, tuple) and pair[0] == pair[1] else pair


def _without_defaults(function: Callable[..., Any], kwargs: Any) -> dict[str, Any]:
    """The keyword arguments that differ from the function's defaults."""
    defaults: dict[str, Any] = {"return_indices": False, "ceil_mode": False, "dilation": 1}
    with suppress(ValueError):  # a built-in has no signature
        defaults |= {name: parameter.default for name, parameter in inspect.signature(function).parameters.items()}
    return {key: value for key, value in kwargs.items() if key not in defaults or value != defaults[key]}


_SOURCE = '''"""A Darknet network as a plain PyTorch module, written by darknet-py. It is yours to edit.

The input is RGB in [0, 1], as (N, C, H, W). A name that ends in a number belongs to that layer of the cfg.
"""

from pathlib import Path

import torch
{imports}from torch import nn

SIZE = {size}  # width and height
WEIGHTS = {weights!r}
NAMES = {names}


class Model(nn.Module):
    def __init__(self):
        super().__init__()
{members}

{methods}


def load(path=None):
    """The model with its weights, in eval mode."""
    model = Model()
    model.load_state_dict(torch.load(path or Path(__file__).with_name(WEIGHTS), weights_only=True))
    return model.eval()
'''


def write_module(export: Export) -> Check:
    """Write the module's source, with its state dict in a .pt file beside it."""
    path, network, raw = export.path, export.network, export.options.raw
    if not raw:
        export.graph.require("decoding", "detection")
    weights = path.with_suffix(".pt")
    names = export.class_names()
    members = Members()
    methods = _methods(network, members, raw)
    body = "\n\n".join(methods)
    source = _SOURCE.format(
        imports="import torch.nn.functional as F\n" if "F." in body else "",
        size=network.size,
        weights=weights.name,
        names=pprint.pformat(names, compact=True).replace("\n", "\n" + " " * len("NAMES = ")),
        members=textwrap.indent("\n".join(members.lines), " " * 8),
        methods=body,
    )
    path.write_text(source, encoding="utf-8")
    saved = io.BytesIO()
    torch.save(members.state, saved)
    weights.write_bytes(saved.getbuffer())
    return Check("PyTorch", export.difference(module_runner(path), raw))


def tensors_by_key(network: Network) -> dict[str, torch.Tensor]:
    """The network's own tensors, under the keys that they have in its export's state dict."""
    _methods(network, members := Members(), raw=bool(Report(network.graph.problems).stopping("decoding")))
    return members.originals


def _methods(network: Network, members: Members, raw: bool) -> list[str]:
    methods = [
        _method("forward", ", ".join(["x", *input_names(network.graph)[1:]]), _forward_lines(network, members, raw))
    ]
    if network.graph.box_heads and not raw:
        for head in network.graph.box_heads:
            arguments = ["x", "width", "height"]
            decoding = Transcript(
                network.layers[head.index],
                lambda layer, x, *size: layer.decode(x, size),
                arguments,
                members,
                head.index,
            )
            methods.append(
                _method(f"decode{head.index}", ", ".join(arguments), [*decoding.lines, f"return {decoding.result}"])
            )
    return methods


def module_runner(path: Path) -> Runner:
    """Import the module that was written, and return a function that runs it."""
    model = runpy.run_path(str(path))["load"]().requires_grad_(False)

    def run(*inputs: Floats) -> Sequence[torch.Tensor]:
        outputs = model(*map(torch.from_numpy, inputs))
        return outputs if isinstance(outputs, tuple) else [outputs]

    return run


def _forward_lines(network: Network, members: Members, raw: bool) -> Iterator[str]:
    """The body of the generated `forward`. The modules and tensors that it uses are added to `members`."""
    graph = network.graph
    heads = () if raw else graph.heads
    if not heads:
        yield '"""What each head receives."""'
    elif graph.box_heads:
        yield '"""Boxes (N, K, 4) as relative centre x, y, width and height, and scores (N, K, classes), before NMS."""'
        yield "height, width = x.shape[2:]"
    else:
        yield '"""The probability of each class."""'
    # A layer's output is called x if only the next step reads it. Otherwise it is numbered, as x12. The input is -1.
    order = [-1, *(step.layer for step in graph.steps)]
    kept = {
        source for before, step in zip(order, graph.steps, strict=False) for source in step.sources if source != before
    }
    names = {index: f"x{index}".replace("-1", "_in") if index in {*kept, *graph.outputs} else "x" for index in order}
    if names[-1] != "x":
        yield f"{names[-1]} = x"
    states = input_names(graph)[1:]
    carried = "".join(f", {state}" for state in states)
    for index, sources, *_ in graph.steps:
        if shapes := graph.nodes[index].state_shapes:
            own, states = states[: len(shapes)], states[len(shapes) :]
            step = Transcript(
                network.layers[index],
                lambda layer, *inputs: layer.step(*inputs),
                [names[sources[0]], *own],
                members,
                index,
            )
            yield f"# {' and '.join(own)}: zeros of shape {(1, *shapes[0])} at first, then what the last call returned"
            yield from [*step.lines, f"{', '.join([names[index], *own])} = {step.result}"]
            continue
        step = Transcript(
            network.layers[index],
            lambda layer, *inputs: layer(*inputs),
            [names[source] for source in sources],
            members,
            index,
        )
        yield from step.lines
        if step.result != names[index]:
            yield f"{names[index]} = {step.result}"
    outputs = [names[index] for index in graph.outputs]
    if not heads:
        comma = "," if len(outputs) == 1 else ""
        yield f"return ({', '.join(outputs)}{carried or comma})"
    elif graph.box_heads:
        yield "decoded = ["
        yield from (f"    self.decode{head.index}({x}, width, height)," for head, x in zip(heads, outputs, strict=True))
        yield "]"
        yield "boxes, scores = (torch.cat(parts, dim=1) for parts in zip(*decoded))"
        yield f"return boxes, scores{carried}"
    else:
        last = Transcript(
            network.layers[heads[0].index], lambda layer, x: layer.probabilities(x), outputs, members, heads[0].index
        )
        yield from [*last.lines, f"return {last.result}{carried}"]


def _method(name: str, arguments: str, lines: Iterable[str]) -> str:
    """The source of one method of the generated class."""
    return f"    def {name}(self, {arguments}):\n" + textwrap.indent("\n".join(lines), " " * 8)
