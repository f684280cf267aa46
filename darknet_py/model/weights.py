"""The source of a model's values. `Weights` is what every source offers, and `WeightsFile` is Darknet's own."""

import copy
from collections.abc import Iterable, Iterator, Mapping
from itertools import accumulate
from pathlib import Path

import numpy as np

from ..base.errors import DarknetError, log, option, warn
from ..base.file_kinds import SNIFF_BYTES, FileKind
from ..base.files import Snapshot
from ..base.types import Device, Floats
from ..formats.weights import BATCH_NORM_EPSILON, FLOAT_BYTES, Header, Param
from ..sections.spec import Node, Spec
from .catalogue import Published, identify
from .graph import Graph, prediction_layers

Arrays = Mapping[str, Floats]  # one layer's values, by the names of its params


class Weights:
    """The base of the sources of weights: `WeightsFile`, `SafetensorsFile`, `NetworkWeights` and the like."""

    header: Header = Header()
    path: Path | None = None  # the file that the values came from, even if a network holds them now
    content: Snapshot | None = None  # the bytes of a file with exactly these values, which caches are keyed on
    class_names: list[str] | None = None  # the names that are stored with the weights
    letterbox: bool | None = None  # whether the file asks for letterboxed pictures; None leaves that to the cfg
    device: Device | None = None  # where the values are already, if they are in memory
    brings_its_cfg = False  # the cfg came with the weights, so the user has no file of it

    @property
    def published(self) -> Published | None:
        """The published file that these weights are, whatever it is called now."""
        return identify(self.content) if self.content else None

    @property
    def alteration(self) -> str | None:
        """How a network in memory differs from what its cfg describes, if it does."""
        return None

    def frozen(self) -> "Weights":
        """The values as they are now, which later changes to their source do not affect."""
        return self

    def require_match(self, graph: Graph) -> None:
        """Raise, with the likely cause, unless there are values for exactly this graph."""

    def layers(self, graph: Graph) -> Iterator[Arrays]:
        """Each layer's arrays in turn. A param that is left out takes its initial values."""
        raise NotImplementedError

    def checked_layers(self, graph: Graph) -> Iterator[Arrays]:
        """As `layers`, but it raises at the first that holds NaN or another impossible value."""
        for node, arrays in zip(graph.nodes, self.layers(graph), strict=True):
            require_valid_values(self.path, node, arrays)
            if self.content and node.stored_params != node.params:
                warn(f"{node} has dontload or dontloadscales, so it keeps initial values, as in C")
            yield arrays

    def complete_layers(self, graph: Graph) -> Iterator[Arrays]:
        """A checked array for every param of every layer, for an engine that builds no Network."""
        for node, stored in zip(graph.nodes, self.checked_layers(graph), strict=True):
            left_out = (param for param in node.params if param.name not in stored)
            initial = {param.name: np.full(param.shape, param.initial, np.float32) for param in left_out}
            yield {**initial, **stored}

    def covers_all_layers(self, graph: Graph) -> bool:
        """Whether every layer has values. A backbone or weights for another class count can only be trained from."""
        return True

    def to_train_from(self, graph: Graph) -> tuple[Iterable[Arrays], int]:
        """The arrays of as many layers as there are values for, and the count of pictures seen to resume from."""
        self.require_match(graph)
        return self.layers(graph), self.header.seen


class RandomWeights(Weights):
    """No values at all: every layer takes Darknet's initial ones. Only `load`, `train` and `bench` accept this."""

    def layers(self, graph: Graph) -> Iterator[Arrays]:
        return ({} for _ in graph.nodes)


def require_valid_values(path: Path | None, node: Node[Spec], arrays: Arrays) -> None:
    """Raise if a layer's arrays hold values that no healthy network has. `path` is the file to blame."""
    for param in node.params:
        if param.name not in arrays:
            continue
        values = arrays[param.name]
        if not np.isfinite(values).all():
            trouble = f"NaN or infinite values in its {param.name} array"
        elif param.is_variance and values.min() + np.float32(BATCH_NORM_EPSILON) <= 0:  # published files have -7e-44
            trouble = "a negative variance"
        else:
            continue
        raise DarknetError(
            f"{path}: {node} has {trouble}. Training diverged, or these weights are damaged or belong to "
            "another cfg; try an earlier checkpoint"
        )


class WeightsFile(Weights):
    """The weights in a .weights file, which is read once, when this is made.

    The format has no names or shapes, so only the file's size can show whether it fits a graph.
    """

    path: Path
    content: Snapshot

    def __init__(self, path: Path, graph: Graph | None = None) -> None:
        """The `graph` is needed to tell the header that PyTorch ports write from Darknet's old one."""
        self.path = path
        self.content = Snapshot.of(path, FileKind.WEIGHTS)
        self.header = Header.parse(bytes(self.content.read(0, 20)), path)
        self.size = self.content.size  # the bytes that count, which are fewer in a `backbone`
        if graph is not None and self._has_header_of_ports(graph):
            self.header = Header(seen=self.header.seen)
            warn(
                f"{path} has version 0 in a header of 20 bytes, as PyTorch ports write it. C Darknet would take 16 "
                "and misread every weight; `darknet-py convert` writes a .weights file that C reads"
            )

    def require_match(self, graph: Graph) -> None:
        expected = expected_size(graph, self.header)
        if self.size != expected:
            raise DarknetError(
                f"{self.path}: {graph.file} needs {expected:,} bytes of weights, but this file has "
                f"{self.size:,}. {self._why_unfit(graph, expected)}"
            )

    def layers(self, graph: Graph, classes: int | None = None) -> Iterator[Arrays]:
        """Yield each layer's stored arrays in turn, for as long as the file holds whole layers.

        `classes` is the number that the file was trained for, if it differs from the graph's. The arrays of the layers
        that feed the heads then have a row for each of the outputs that they had.
        """
        position = self.header.size
        for params in _stored_params(graph, classes):
            if position + FLOAT_BYTES * sum(param.size for param in params) > self.size:
                return
            arrays = {}
            for param in params:
                arrays[param.name] = param.parse(self.content.read(position, FLOAT_BYTES * param.size), self.header)
                position += FLOAT_BYTES * param.size
            yield arrays

    def covers_all_layers(self, graph: Graph) -> bool:
        return self.layers_covered(graph) == len(graph.nodes)

    def backbone(self, graph: Graph, count: int) -> Weights | None:
        """The weights of the first `count` layers alone, if the later ones do not fit the graph and these surely do."""
        usable = self.layers_covered(graph) or 0
        if not usable and self.classes_that_fit(graph):
            usable = min(layer.index for _, layer in prediction_layers(graph))
        if not 1 <= count <= usable < len(graph.nodes):
            return None
        shorter = copy.copy(self)
        shorter.size = self._layer_ends(graph)[count - 1]
        return shorter

    def to_train_from(self, graph: Graph) -> tuple[Iterable[Arrays], int]:
        if (covered := self.layers_covered(graph)) is not None:
            if any(node.stored_params for node in graph.nodes[covered:]):
                log.info("%s covers layers 0 to %d; the others start from random values", self.path, covered - 1)
            return self.layers(graph), self.header.seen
        if classes := self.classes_that_fit(graph):
            warn(
                f"{self.path} was trained for {classes} classes, not {graph.classes}: all but the layers that feed "
                f"the heads are loaded, and training starts at iteration 0. {option('old_names')} would keep what "
                "those know"
            )
            feeders = {layer.index for _, layer in prediction_layers(graph)}
            return ({} if index in feeders else each for index, each in enumerate(self.layers(graph, classes))), 0
        return super().to_train_from(graph)

    def layers_covered(self, graph: Graph) -> int | None:
        """How many layers the file holds, if it ends where one does."""
        covered = [index + 1 for index, end in enumerate(self._layer_ends(graph)) if end == self.size]
        return covered[-1] if covered else None

    def classes_that_fit(self, graph: Graph) -> int | None:
        """The number of classes with which the graph would fit this file exactly, if there is one.

        Each class adds the same number of floats to the layers that feed the heads, so this solves a linear equation.
        """
        without_classes = expected_size(graph, self.header, classes=0)
        per_class = expected_size(graph, self.header, classes=1) - without_classes
        if not per_class:
            return None
        classes, rest = divmod(self.size - without_classes, per_class)
        return classes if classes > 0 and not rest else None

    @property
    def _is_blank(self) -> bool:
        return not any(self.content.read(0, SNIFF_BYTES))

    def _has_header_of_ports(self, graph: Graph) -> bool:
        """Whether the file starts with the five int32s (0, 0, 0, seen, 0), and fits only if all five are its header."""
        if self.header.size == 20 or self.content.read(16, 4) != bytes(4) or self._is_blank:
            return False
        longer = copy.copy(self)
        longer.header = Header()
        return longer._fits_somehow(graph) and not self._fits_somehow(graph)

    def _fits_somehow(self, graph: Graph) -> bool:
        return bool(self.layers_covered(graph) or self.classes_that_fit(graph))

    def _layer_ends(self, graph: Graph) -> list[int]:
        """The byte offset at which each layer's arrays end."""
        floats = accumulate(sum(param.size for param in node.stored_params) for node in graph.nodes)
        return [self.header.size + FLOAT_BYTES * count for count in floats]

    def _why_unfit(self, graph: Graph, expected: int) -> str:
        """The likeliest reason why the file does not have the `expected` size, with what to do about it."""
        ends = self._layer_ends(graph)
        if self._is_blank:
            return "It starts with nothing but zero bytes, as a crash or an unfinished copy leaves a file"
        if self.size in ends and self.size > self.header.size:
            return (
                f"It ends after {graph.nodes[ends.index(self.size)]}, so these are backbone weights: "
                "they are for training from. To detect, use the weights that training wrote"
            )
        if classes := self.classes_that_fit(graph):
            return (
                f"It would fit with classes={classes} in place of classes={graph.classes}: use the cfg that it "
                "was trained with, or set classes in each head and filters in the layer before"
            )
        if self.size > expected:
            last = next((node for node in reversed(graph.nodes) if node.stored_params), graph.nodes[-1])
            return (
                f"{self.size - expected:,} bytes are left over after {last}: "
                "use the cfg that these weights were trained with"
            )
        node = next(node for node, end in zip(graph.nodes, ends, strict=True) if end > self.size)
        return (
            f"It ends inside {node}: copy or download it again if it was cut short, "
            "or else use the cfg that it was trained with"
        )


def expected_size(graph: Graph, header: Header, classes: int | None = None) -> int:
    """The size in bytes of a whole .weights file for this graph, or for one that had so many `classes`."""
    return header.size + FLOAT_BYTES * sum(param.size for params in _stored_params(graph, classes) for param in params)


def _stored_params(graph: Graph, classes: int | None) -> list[list[Param]]:
    """Each layer's params in a .weights file. Those that feed a head have a row for each of its inputs."""
    stored = [list(node.stored_params) for node in graph.nodes]
    if classes is not None:
        for head, layer in prediction_layers(graph):
            rows = head.spec.input_size_for(classes)
            stored[layer.index] = [param._replace(shape=(rows, *param.shape[1:])) for param in layer.stored_params]
    return stored


def write_weights(path: Path, nodes: Iterable[Node[Spec]], header: Header, layers: Iterable[Arrays]) -> None:
    """Write the header and then each layer's stored arrays. With fewer `layers` than `nodes`, it writes a backbone."""
    with path.open("wb") as file:
        file.write(bytes(header))
        for node, arrays in zip(nodes, layers, strict=False):
            for param in node.stored_params:
                param.write(file, header, arrays[param.name])
