"""A graph as a torch module.

A cfg's layers are a list, in which each reads the one before it unless it names others. So the forward pass is one
loop, in `run`. It stops before the heads, whose inputs then go either to `decode` for boxes or to `loss` for training.
"""

import copy
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from functools import lru_cache
from itertools import groupby
from numbers import Integral
from pathlib import Path
from typing import Any, Self, cast

import torch
from torch import Tensor, nn
from torch.fx import Proxy

from ..base.errors import DarknetError, warn
from ..base.files import StrPath, as_path
from ..base.limits import checked_size
from ..base.outputs import atomic
from ..base.types import RecurrentState, Size
from ..formats.weights import Header
from ..layers.backends import computing_in, safely_laid_out
from ..layers.head import HeadLayer, inject
from ..layers.layer import DarknetNames, Layer, detached_copies
from ..layers.registry import build_layers
from ..layers.softmax import Softmax
from ..layers.truth import Truth, class_targets
from ..model.graph import Graph, Step
from ..model.weights import Arrays, require_valid_values, write_weights
from ..sections.elementwise import Cost
from ..sections.heads import Head
from ..sections.spec import Spec, TrainingProgress
from .alterations import find_alteration, tensors_to_save
from .devices import adapt_torch_to_process
from .pickling import PICKLE_VERSION, Origin, as_plain_data, constructor_arguments, restore_settings

_resized = lru_cache(maxsize=64)(Graph.resized)

adapt_torch_to_process()


class Network(DarknetNames):
    """A Darknet network, as `load` gives it. `layers[i]` is Darknet's layer i."""

    __module__ = "darknet_py"  # the name that pickles store, which must outlive any move of this file

    def __init__(self, graph: Graph, values: Iterable[Mapping[str, Tensor]], header: Header, origin: Origin) -> None:
        super().__init__()
        self.graph = graph
        self.header = header
        self.origin = origin
        self.mini_batch_index = 0  # which mini-batch of an update the trainer is at
        self.layers = cast("Sequence[Layer[Spec]]", nn.ModuleList(build_layers(graph, values)))
        # Read once, since torch.compile cannot trace the graph's cached properties.
        self._steps = graph.steps
        self._outputs = graph.outputs

    @property
    def size(self) -> Size:
        """The input's width and height."""
        return self.graph.size

    @size.setter
    def size(self, size: Size) -> None:
        self.graph = self.graph.resized(size)

    @property
    def seen(self) -> int:
        """The number of pictures seen in training, which the .weights file stores."""
        return self.header.seen

    @seen.setter
    def seen(self, seen: int) -> None:
        if not isinstance(seen, Integral) or not 0 <= seen < 2**64:
            raise DarknetError(f"seen must be a count of pictures, not {seen!r}")
        header = self.header if seen < 2**32 else Header()  # an old header has only 32 bits for it
        self.header = header._replace(seen=int(seen))

    def forward(self, x: Tensor, state: RecurrentState | None = None) -> tuple[Tensor, ...]:
        """Run the layers before the heads, and return the raw map that each head receives, as (N, C, H, W).

        `x` is RGB in [0, 1], as (N, 3, H, W) for a colour network. Pass the result to `decode` or `loss`. For recurrent
        layers, give the same `state`, a dict that starts empty, with each frame of a sequence.
        """
        self._require_input(x)
        if not self.training:
            return run(list(self.layers), self._steps, self._outputs, x, state)
        progress = TrainingProgress(self._iteration / (self.graph.net.max_batches or 1), self.mini_batch_index)
        for layer in self.layers:
            layer.progress = progress
        detached = self.graph.layers_without_backward(self._iteration)
        return run(list(self.layers), self._steps, self._outputs, x, state, detached)

    def train(self, mode: bool = True) -> Self:
        """Set the mode as torch does. The layers before a stopbackward=1 stay in eval mode, with frozen statistics."""
        super().train(mode)
        for layer in self.layers[: self.graph.frozen_layer_count]:
            layer.eval()
        return self

    def layer_outputs(self, x: Tensor, state: RecurrentState | None = None) -> list[Tensor]:
        """Run every layer, heads included. Entry i of the result, flattened, is the output of C Darknet's layer i."""
        self._require_input(x)
        steps = [Step(node.index, node.sources, (), bool(node.state_shapes)) for node in self.graph.nodes]
        return list(run(list(self.layers), steps, range(len(steps)), x, state))

    def decode(self, outputs: Sequence[Tensor], size: Size | None = None) -> tuple[Tensor, Tensor] | Tensor:
        """A detector's boxes (N, K, 4) and scores (N, K, classes), or a classifier's probabilities.

        Boxes are centre x, y, width and height relative to the input, whose size is `size`.
        """
        size = self._require_outputs(outputs, size)
        self.graph.require("decoding")
        decoded = decode(head_layers(self), outputs, size)
        return (decoded[0], decoded[1]) if self.graph.box_heads else decoded[0]

    def loss(
        self, outputs: Sequence[Tensor], truth: Tensor, size: Size | None = None, reduction: str = "mean"
    ) -> Tensor:
        """The loss that C prints, which is the mean of the heads' costs, with the gradient that C trains on.

        Darknet does not differentiate its cost. Each head writes a delta by hand, the direction in which its input
        should move, and `backward` gives each of `outputs` the negative of that delta as its gradient.

        `truth` has rows of image, class, centre x, y, width and height, relative to the picture; for a
        classifier it is the class numbers. With `reduction="mean"`, cost and deltas are divided by the number of
        pictures; with "sum" they are not.
        """
        if reduction not in ("mean", "sum"):
            raise DarknetError(f'reduction must be "mean" or "sum", not {reduction!r}')
        total, _parts = summed_loss(self, outputs, truth, size)
        return total / len(outputs[0]) if reduction == "mean" else total

    def save_weights(self, path: StrPath) -> None:
        """Write a .weights file that C Darknet loads with the same cfg."""
        target = as_path(path)
        with atomic(target, durable=True) as scratch:
            write_weights(scratch, self.graph.nodes, self.header, layer_arrays(self, target))

    def __getstate__(self) -> dict[str, Any]:
        """A network pickles as its cfg and its tensors, whatever the layout of this package."""
        if alteration := find_alteration(self):
            warn(f"{alteration}, so it is pickled as torch modules, which another release of darknet-py may not open")
            return {"version": PICKLE_VERSION, "module": super().__getstate__()}  # type: ignore[no-untyped-call]
        return as_plain_data(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "module" in state:
            super().__setstate__(state["module"])  # type: ignore[no-untyped-call]
        else:
            Network.__init__(self, *constructor_arguments(state))
            restore_settings(self, state)

    def __copy__(self) -> Self:
        """Copy as torch usually does, and not through `__getstate__`, which reads the cfg again."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), _compiled_call_impl=None)
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        memo.update(detached_copies(self))
        twin = object.__new__(type(self))
        memo[id(self)] = twin
        vars(twin).update(copy.deepcopy(vars(copy.copy(self)), memo))
        return twin

    @property
    def _iteration(self) -> int:
        """The updates done so far. While C trains, `seen` already counts the pictures in hand."""
        return max(self.seen - 1, 0) // self.graph.net.batch_size

    def _require_input(self, x: Tensor) -> None:
        """Raise unless `x` is a float (N, C, H, W) batch of a size that the network can run at."""
        if _is_being_traced() or isinstance(x, Proxy):
            return
        channels = self.graph.input_shape.channels
        if not (isinstance(x, Tensor) and x.is_floating_point() and x.dim() == 4 and x.shape[1] == channels):
            given = f"{x.dtype} of shape {tuple(x.shape)}" if isinstance(x, Tensor) else type(x).__name__
            raise DarknetError(f"the input must be a float tensor of shape (N, {channels}, H, W), not {given}")
        _resized(self.graph, (x.shape[3], x.shape[2]))  # raises if some layer cannot take that size

    def _require_outputs(self, outputs: Sequence[Tensor], size: Size | None) -> Size:
        """Raise unless `outputs` have the shapes that an input of `size` gives. Returns `size`, or else our own."""
        if not self.graph.heads:
            raise DarknetError(f"{self.graph.file} has no head, so its output is all that there is")
        if _is_being_traced():
            return size or self.size
        size = self.size if size is None else checked_size(size)
        expected = [tuple(head.input_shapes[0]) for head in _resized(self.graph, size).heads]
        given = [tuple(output.shape[1:]) for output in outputs]
        if given != expected:
            raise DarknetError(
                f"at {size[0]}x{size[1]} this network's outputs are {expected} for each picture, not {given}; "
                "pass all of them, with the size=(width, height) of the input that gave them"
            )
        return size


def run(
    layers: Sequence[Callable[..., Tensor]],
    steps: Iterable[Step],
    outputs: Iterable[int],
    x: Tensor,
    state: RecurrentState | None = None,
    detached: Container[int] = (),
) -> tuple[Tensor, ...]:
    """The forward pass: call each step's layer on its sources, and return the outputs of the layers in `outputs`.

    An activation is freed after its last reader. No gradient flows back through the layers in `detached`.
    """
    activations = {-1: safely_laid_out(x)}
    with nullcontext() if isinstance(x, Proxy) else computing_in("fp32", x.device):
        for index, sources, last_reads, has_state in steps:
            inputs = [activations[source] for source in sources]
            if has_state and state is not None:
                state[index] = list(state.get(index, ()))  # a new list, which the layer then fills
                output = layers[index](*inputs, state=state[index])
            else:
                output = layers[index](*inputs)
            activations[index] = safely_laid_out(output.detach() if index in detached else output)
            for source in last_reads:
                del activations[source]
    return tuple(activations[index] for index in outputs)


def head_layers(network: Network) -> list[HeadLayer[Head] | Softmax]:
    """The modules of the network's heads, in the order of its outputs."""
    return [cast("HeadLayer[Head] | Softmax", network.layers[head.index]) for head in network.graph.heads]


def decode(heads: Sequence[Any], received: Sequence[Tensor], size: Size, as_c: bool = False) -> tuple[Tensor, ...]:
    """Decode what each head received, and join the heads' predictions.

    A detector gives boxes (N, K, 4), as centre x, centre y, width and height relative to the input, and scores (N, K,
    classes). With `as_c`, the scores are those that C reports and the objectness (N, K, 1) follows. A classifier gives
    its probabilities (N, classes) alone.
    """
    pairs = zip(heads, received, strict=True)
    decoded = [head.decode_as_c(x, size) if as_c else head.decode(x, size) for head, x in pairs]
    if len(decoded) == 1:
        return tuple(decoded[0])
    return tuple(torch.cat(parts, dim=1) for parts in zip(*decoded, strict=True))


def summed_loss(network: Network, outputs: Sequence[Tensor], truth: Tensor, size: Size | None) -> tuple[Tensor, Tensor]:
    """`Network.loss` as a sum over the pictures, and its parts: a detector's for boxes, objectness and classes."""
    size = network._require_outputs(outputs, size)
    network.graph.require("decoding", "detection")
    device = outputs[0].device
    with torch.no_grad(), torch.autocast("cpu" if device.type == "meta" else device.type, enabled=False):
        if network.graph.box_heads:
            deltas, parts = _detector_deltas(network, outputs, truth, size)
        else:
            deltas, parts = _classifier_deltas(network, outputs[0], truth)
    parts = parts / len(outputs)  # C prints the mean over the heads
    return inject(outputs, [safely_laid_out(delta) for delta in deltas], parts.sum()), parts


def _detector_deltas(
    network: Network, outputs: Sequence[Tensor], rows: Tensor, size: Size
) -> tuple[list[Tensor], Tensor]:
    """Each head's delta, in the shape of the output that it belongs to, and the three parts of the heads' costs."""
    graph = network.graph
    truth = Truth.from_rows(rows, len(outputs[0]), graph.classes, outputs[0].device, graph.box_heads[-1].spec)
    pairs = zip(cast("list[HeadLayer[Head]]", head_layers(network)), outputs, strict=True)
    deltas = []
    costs = []
    for _, group in groupby(pairs, lambda pair: pair[0].loss_group):
        heads, maps = zip(*group, strict=True)
        own, cost = heads[0].deltas(heads, maps, truth, size, network.seen)
        deltas += own
        costs.append(cost)
    return deltas, torch.stack(costs).sum(0)


def _classifier_deltas(network: Network, logits: Tensor, labels: Tensor) -> tuple[list[Tensor], Tensor]:
    graph = network.graph
    [softmax] = cast("list[Softmax]", head_layers(network))
    targets = class_targets(labels, len(logits), graph.classes, logits.device)
    cost_scale = next((node.spec.scale for node in graph.nodes if isinstance(node.spec, Cost)), None)
    delta, cost = softmax.delta(logits, targets, graph.net.label_smooth_eps, cost_scale)
    return [delta], cost[None]


def layer_arrays(network: Network, path: Path, instead: Mapping[str, Tensor] = {}) -> Iterator[Arrays]:
    """Each layer's values as float32 arrays, checked for saving as `path`.

    `instead` has tensors that take the place of the network's own, under names such as "3.weight".
    """
    for node, tensors in zip(network.graph.nodes, tensors_to_save(network, path), strict=True):
        if node.stored_params != node.params:
            warn(f"{node} is not saved in full, because C would not read it back; delete its dontload key")
        chosen = {name: instead.get(f"{node.index}.{name}", tensor) for name, tensor in tensors.items()}
        arrays = {name: tensor.detach().float().cpu().numpy() for name, tensor in chosen.items()}
        require_valid_values(path, node, arrays)
        yield arrays


def _is_being_traced() -> bool:
    """Whether torch is compiling or tracing. Checking sizes then would fix those that are meant to stay symbolic."""
    return torch.compiler.is_compiling() or torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call]
