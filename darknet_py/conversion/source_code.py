"""Writing a network as the source of a PyTorch module that does not import darknet-py.

torch.fx records the calls that the layers make, and each call is written out as Python. So a section needs no code of
its own to be exported. A layer's output is named after the layer, and the stages of a head's decoding after what they
hold. Any other value that needs a variable is named after the operation that gave it.
"""

import ast
import io
import operator
import pprint
import runpy
import textwrap
from collections.abc import Callable, Container, Mapping, Sequence
from functools import partial
from itertools import chain, count
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.fx.graph import magic_methods

from ..base.errors import Report
from ..network.network import Network
from .export import Check, Export, blank_state, input_names, torch_runner
from .tracing import exporting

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
{methods}


def load(path=None):
    """The model with its weights, in eval mode."""
    model = Model()
    model.load_state_dict(torch.load(path or Path(__file__).with_name(WEIGHTS), weights_only=True))
    return model.eval()
'''

_LONGEST_EXPRESSION = 64
_TENSOR_NAMES = ("weight", "bias", "running_mean", "running_var", "num_batches_tracked")
# What to call the result of an operation whose own name would read badly.
_RESULTS = {
    "add": "total", "sub": "difference", "mul": "product", "truediv": "ratio", "getitem": "part", "cat": "joined",
    "arange": "numbers", "new_zeros": "zeros", "gt": "mask", "ge": "mask", "eq": "mask", "and_": "mask", "or_": "mask",
}  # fmt: skip


def write_module(export: Export) -> Check:
    """Write the module's source, with its state dict in a .pt file beside it."""
    raw = export.options.raw
    if not raw:
        export.graph.require("decoding", "detection")
    weights = export.path.with_suffix(".pt")
    names = pprint.pformat(export.class_names(), compact=True)
    members = _Members()
    methods = textwrap.indent("\n\n".join(_methods(export.network, members, raw)), "    ")
    source = _SOURCE.format(
        imports="import torch.nn.functional as F\n" if "F." in methods else "",
        size=export.graph.size,
        weights=weights.name,
        names=names.replace("\n", "\n" + " " * len("NAMES = ")),
        methods=methods,
    )
    export.path.write_text(source, encoding="utf-8")
    saved = io.BytesIO()  # a file's name would go into its bytes, and a full disk would not give an OSError
    torch.save({key: tensor.detach().clone() for key, tensor in members.tensors.items()}, saved)
    weights.write_bytes(saved.getbuffer())

    model = runpy.run_path(str(export.path))["load"]()
    return Check("PyTorch", export.difference(torch_runner(model), raw))


def tensors_by_key(network: Network) -> dict[str, Tensor]:
    """The network's own tensors, under the keys that they have in its export's state dict."""
    members = _Members()
    _methods(network, members, raw=bool(Report(network.graph.problems).stopping("decoding")))
    return members.tensors


def _methods(network: Network, members: "_Members", raw: bool) -> list[str]:
    """The source of each method of the class. The modules and tensors that they use are added to `members`."""
    graph = network.graph
    box_heads = () if raw else graph.box_heads
    is_classifier = bool(graph.heads and not graph.box_heads and not raw)
    inputs = input_names(graph)

    tracer = _Tracer(network, members)
    lines, results = tracer.transcribe(partial(_forward, tracer, network, is_classifier), inputs)
    if box_heads:
        summary = "Boxes (N, K, 4) as relative centre x, y, width and height, and scores (N, K, classes), before NMS."
        calls = zip(box_heads, results, strict=False)
        lines += ["height, width = images.shape[2:]", "decoded = ["]
        lines += [f"    self.decode{head.index}({x}, width, height)," for head, x in calls]
        lines += ["]", "boxes, scores = (torch.cat(parts, dim=1) for parts in zip(*decoded))"]
        results[: len(box_heads)] = ["boxes", "scores"]
    else:
        summary = "The probability of each class." if is_classifier else "What each head receives."
    states = [
        f"# {name}: zeros of shape {tuple(zeros.shape)} at first, then what the last call returned"
        for name, zeros in zip(inputs[1:], blank_state(graph, 1), strict=True)
    ]
    returned = f"({results[0]},)" if len(results) == 1 and not is_classifier else ", ".join(results)
    methods = [_method("forward", inputs, [f'"""{summary}"""', *states, *lines, f"return {returned}"])]

    for head in box_heads:
        tracer = _Tracer(network, members, head.index)
        arguments = ["x", "width", "height"]
        lines, results = tracer.transcribe(partial(_decode, network.layers[head.index]), arguments)
        methods.append(_method(f"decode{head.index}", arguments, [*lines, f"return {', '.join(results)}"]))
    return [_method("__init__", [], ["super().__init__()", *members.lines]), *methods]


def _method(name: str, arguments: list[str], lines: list[str]) -> str:
    return f"def {name}({', '.join(['self', *arguments])}):\n" + textwrap.indent("\n".join(lines), "    ")


def _forward(tracer: "_Tracer", network: Network, is_classifier: bool, images: Any, *state: Any) -> list[Any]:
    """The forward pass, which tells the tracer where each layer begins. It gives the outputs and the next state."""
    graph = network.graph
    layers: Sequence[Any] = network.layers
    outputs = {-1: images}
    next_state: list[Any] = []
    for index, sources, *_ in graph.steps:
        tracer.layer = index
        inputs = [outputs[source] for source in sources]
        if shapes := graph.nodes[index].state_shapes:
            start = len(next_state)
            outputs[index], *own = layers[index].step(*inputs, *state[start : start + len(shapes)])
            next_state += [_named("carried", part) for part in own]
        else:
            outputs[index] = layers[index](*inputs)
            outputs[index].node.meta["is_output"] = True
    results = [outputs[index] for index in graph.outputs]
    if is_classifier:
        tracer.layer = graph.heads[0].index
        results = [layers[tracer.layer].probabilities(*results)]
    return results + next_state


def _decode(head: Any, x: Any, *size: Any) -> tuple[Any, Any]:
    """The steps of `HeadLayer.decode`, with a name for each result."""
    predictions = _named("predictions", head.predictions(x).float())
    activated = _named("activated", head.activated(predictions))
    grid = head.grid(x)
    _named("columns", grid.size[0])
    _named("rows", grid.size[1])
    cells, anchors = grid.places(x)
    boxes = head.boxes(activated, _named("cells", cells), _named("anchors", anchors), grid.size, size)
    return _named("boxes", boxes), _named("scores", head.joint_scores(activated))


def _named(name: str, value: Any) -> Any:
    """Give a traced value a variable of this name. A constant is not traced, and needs none."""
    if isinstance(value, fx.Proxy):
        value.node.meta["name"] = name
    return value


class _Members:
    """The submodules and tensors of the generated module, and the `lines` of its constructor.

    Their names are the keys of users' checkpoints, so they must stay as they are: the kind of member and its layer's
    number, and then _2, _3 and so on in the order of their first use.
    """

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.tensors: dict[str, Tensor] = {}  # the network's own, by their keys in the state dict
        self._names: dict[nn.Module | Tensor, str] = {}

    def module(self, module: nn.Module, layer: int) -> str:
        """The expression for a convolution, a linear layer or a batch norm, which is added on its first use."""
        if module in self._names:
            return f"self.{self._names[module]}"
        if isinstance(module, nn.BatchNorm2d):
            name = self._add(module, f"norm{layer}")
            self.lines.append(f"self.{name} = nn.BatchNorm2d({module.num_features}, momentum={module.momentum})")
        else:
            name = self._add(module, f"conv{layer}" if isinstance(module, nn.Conv2d) else f"linear{layer}")
            self.lines.append(f"self.{name} = nn.{module!r}")
        for attribute in _TENSOR_NAMES:
            tensor = getattr(module, attribute, None)
            if tensor is None:
                continue
            if tensor in self._names:  # an earlier layer shares it
                self.lines.append(f"self.{name}.{attribute} = self.{self._names[tensor]}")
            self._names.setdefault(tensor, f"{name}.{attribute}")
            self.tensors[f"{name}.{attribute}"] = tensor
        return f"self.{name}"

    def tensor(self, tensor: Tensor, name: str) -> str:
        """The expression for a parameter or a buffer, which is added on its first use."""
        if tensor not in self._names:
            name = self._add(tensor, name)
            self.tensors[name] = tensor
            dtype = "" if tensor.dtype == torch.float32 else f", dtype={tensor.dtype}"
            zeros = f"torch.zeros({tuple(tensor.shape)}{dtype})"
            if isinstance(tensor, nn.Parameter):
                self.lines.append(f"self.{name} = nn.Parameter({zeros})")
            else:
                self.lines.append(f'self.register_buffer("{name}", {zeros})')
        return f"self.{self._names[tensor]}"

    def _add(self, member: nn.Module | Tensor, name: str) -> str:
        self._names[member] = _unused_name(name, self._names.values())
        return self._names[member]


class _Tracer(fx.Tracer):
    """Traces one method of the generated class, and writes it as Python."""

    def __init__(self, network: Network, members: _Members, head: int | None = None) -> None:
        super().__init__()
        self.layer = head or 0  # the number of the layer that is being traced
        self._is_one_layer = head is not None
        self._network = network
        self._members = members
        self._texts: dict[fx.Node, str] = {}

    def transcribe(self, function: Callable[..., Any], arguments: list[str]) -> tuple[list[str], list[str]]:
        """The assignments that compute a function of these variables, and the expression for each of its results."""
        with exporting():
            graph = self.trace(_Root(self._network, function), concrete_args=(fx.PH,) * len(arguments))  # type: ignore[arg-type, attr-defined]
        graph.eliminate_dead_code(is_impure_node=lambda node: node.op in ("placeholder", "output"))
        self._texts = dict(zip(graph.find_nodes(op="placeholder"), arguments, strict=True))
        variables = set(arguments)
        lines = []
        *nodes, output = graph.nodes
        for node in nodes:
            if node.op in ("placeholder", "get_attr"):
                continue
            self._texts[node] = self._expression(node)
            if name := self._variable(node, variables):
                lines.append(f"{name} = {_tidied(self._texts[node])}")
                variables.add(name)
                self._texts[node] = name
        return lines, [_tidied(self._text(result)) for result in output.args[0]]

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        """The modules that become members are recorded whole. Any other is traced into the functions that it calls."""
        return type(m) in (nn.Conv2d, nn.Linear) or isinstance(m, nn.BatchNorm2d)

    def getattr(self, attr: str, attr_val: Any, parameter_proxy_cache: dict[str, Any]) -> Any:
        """Record the arithmetic on running statistics too, as an xnor layer's, so that a checkpoint holds them."""
        self.proxy_buffer_attributes = attr.startswith("running_")
        return super().getattr(attr, attr_val, parameter_proxy_cache)

    def create_node(self, *arguments: Any, **options: Any) -> fx.Node:
        """Note which layer the node belongs to."""
        node = super().create_node(*arguments, **options)
        node.meta["layer"] = self.layer
        return node

    def _variable(self, node: fx.Node, taken: Container[str]) -> str | None:
        """The name of the variable for this value, or None if its expression can stand where it is used."""
        layer = node.meta["layer"]
        if node.meta.get("is_output"):  # it is x if only the next layer reads it, which also frees its memory
            is_passed_on = all(user.meta["layer"] == layer + 1 and user.op != "output" for user in node.users)
            return "x" if is_passed_on else f"x{layer}"
        name = node.meta.get("name")
        if name is None:
            [user, *others] = node.users
            is_short = len(self._texts[node]) <= _LONGEST_EXPRESSION
            if is_short and not others and user.meta["layer"] == layer and user.op != "output":
                return None
            name = _result_name(node)
        return _unused_name(name if self._is_one_layer else f"{name}{layer}", taken)

    def _expression(self, node: fx.Node) -> str:
        """The source of one recorded call. Arithmetic comes in brackets, so that it can be nested."""
        target: Any = node.target
        args = node.args
        if node.op == "call_module":
            module = self._members.module(self.root.get_submodule(target), node.meta["layer"])
            return f"{module}({self._arguments(args)})"
        if node.op == "call_method":
            return f"{self._text(args[0])}.{target}({self._arguments(args[1:], node.kwargs)})"
        if target is getattr:
            return f"{self._text(args[0])}.{args[1]}"
        if target is operator.getitem:
            return f"{self._text(args[0])}[{self._arguments(args[1] if isinstance(args[1], tuple) else args[1:])}]"
        if target.__module__ == "_operator":  # fx has a template for each, such as "{} + {}"
            return f"({magic_methods[target.__name__].format(*map(self._text, args))})"
        name = target.__name__.removesuffix("_")  # never in place, so that edits are safe
        home = "torch" if getattr(torch, name, None) is target else "F"
        return f"{home}.{name}({self._arguments(args, node.kwargs)})"

    def _arguments(self, args: Sequence[Any], kwargs: Mapping[str, Any] = {}) -> str:
        """fx spells out a function's defaults. Those that are None or False are left out again."""
        given = {key: value for key, value in kwargs.items() if value is not None and value is not False}
        given.pop("inplace", None)
        return ", ".join([*map(self._text, args), *(f"{key}={self._text(value)}" for key, value in given.items())])

    def _text(self, value: Any) -> str:
        """The source of a recorded value or of a Python literal."""
        match value:
            case fx.Node(op="get_attr"):
                name = str(value.target).rpartition(".")[2].replace("_tensor_", "").rstrip("0123456789")
                tensor = operator.attrgetter(str(value.target))(self.root)
                return self._members.tensor(tensor, f"{name}{value.meta['layer']}")
            case fx.Node():
                return self._texts[value]
            case slice():
                ends = (value.start, value.stop, value.step)
                return ":".join("" if end is None else self._text(end) for end in ends).removesuffix(":")
            case list():
                return f"[{self._arguments(value)}]"
            case tuple():
                return f"({self._arguments(value)},)"
            case float():
                return repr(float(f"{value:.12g}"))
        return "..." if value is Ellipsis else repr(value)


class _Root(nn.Module):
    """Makes a function of a network's layers the forward pass of a module, which is what torch.fx traces."""

    def __init__(self, network: Network, function: Callable[..., Any]) -> None:
        super().__init__()
        self.layers = network.layers
        self.function = function

    def forward(self, *arguments: Any) -> Any:
        return self.function(*arguments)


def _result_name(node: fx.Node) -> str:
    """A name for a value that has none, after the operation that gave it."""
    if node.op == "call_module":
        return "output"
    if node.target is getattr:
        return str(node.args[1])
    operation = node.target if isinstance(node.target, str) else node.target.__name__
    return _RESULTS.get(operation, operation.strip("_"))


def _tidied(expression: str) -> str:
    """The same expression without the brackets and commas that it does not need."""
    return ast.unparse(ast.parse(expression))


def _unused_name(name: str, taken: Container[str]) -> str:
    """The first of name, name_2, name_3 and so on that is not taken."""
    numbered = (f"{name}_{number}" for number in count(2))
    return next(each for each in chain([name], numbered) if each not in taken)
