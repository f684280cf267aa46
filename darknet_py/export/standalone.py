"""Writes a network as the source of a PyTorch module that does not import darknet-py."""

import io
import pprint
import runpy
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import torch

from ..base.errors import Report
from ..base.types import Floats
from ..network.network import Network
from .program import input_names
from .self_check import Runner
from .transcribe import Members, Transcript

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


def write_module(path: Path, weights: Path, network: Network, names: list[str], raw: bool) -> None:
    """Write the module's source to `path`, and its state dict to `weights`. With `raw` it decodes no heads."""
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
