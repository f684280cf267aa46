"""The source of a model's values. `Weights` is what every source offers, be it a file or a network in memory."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import numpy as np

from ..base.errors import DarknetError, warn
from ..base.files import Snapshot
from ..base.types import Device, Floats
from ..formats.weights import BATCH_NORM_EPSILON, Header
from ..sections.spec import Node, Spec
from .catalogue import Published, identify
from .graph import Graph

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
        """An array for every param of every layer, for an engine that builds no Network. Bad values are refused."""
        for node, stored in zip(graph.nodes, self.layers(graph), strict=True):
            require_valid_values(self.path, node, stored)
            if node.stored_params != node.params:
                warn(f"{node} has dontload or dontloadscales, so it keeps initial values, as in C")
            left_out = (param for param in node.params if param.name not in stored)
            initial = {param.name: np.full(param.shape, param.initial, np.float32) for param in left_out}
            yield {**initial, **stored}

    def covers_all_layers(self, graph: Graph) -> bool:
        """Whether every layer has values. A backbone or weights for another class count can only be trained from."""
        return True

    def backbone(self, graph: Graph, count: int) -> "Weights | None":
        """The weights of the first `count` layers alone, if the later ones do not fit the graph and these surely do."""
        return None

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
