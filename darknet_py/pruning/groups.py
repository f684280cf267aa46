"""Which channels must be removed together, and the network without them.

Each section states its own `ties`, which are followed here from layer to layer.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ..base.errors import muting
from ..base.types import Floats, Indices
from ..model.graph import Graph
from ..model.weights import Arrays
from ..network.load import build_partly
from ..network.network import Network, layer_arrays
from ..sections.spec import Channels, Kept, Ties

PerLayer = dict[int, Floats]  # a value for each output channel, by layer

WHOLE = 0  # the group of all the channels that cannot go


@dataclass(frozen=True)
class Groups:
    """A group is a set of channels, often of many layers, that can go only all at once."""

    of_layer: dict[int, Indices]  # the group of each output channel. The network's input is layer -1
    importance: NDArray[np.float64]  # of each group: the mean over those of its channels that were ranked
    mixing: set[int]  # the layers whose work is the product of their inputs and outputs

    def __len__(self) -> int:
        return len(self.importance)


def find_groups(graph: Graph, importance: PerLayer) -> Groups:
    counts = [graph.input_shape.channels, *(node.shape.channels for node in graph.nodes)]
    starts = np.cumsum([1, *counts])  # 0 is no channel. It stands for staying whole
    channels = {index - 1: np.arange(starts[index], starts[index + 1]) for index in range(len(counts))}
    sets = _Sets(starts[-1])
    for index, values in importance.items():
        sets.values[channels[index]] = values
        sets.is_ranked[channels[index]] = True

    ties: dict[int, Ties] = {}
    whole = {-1, *graph.outputs}
    for node in graph.nodes:
        own = node.spec.ties(channels[node.index], *(channels[source] for source in node.sources))
        if own is None or own.shares_with is not None:
            whole |= {node.index, *node.sources}
        if own and own.shares_with is not None:
            whole |= {own.shares_with, *graph.nodes[own.shares_with].sources}
        ties[node.index] = own or Ties()
    for index in whole:
        sets.roots[channels[index]] = WHOLE
    for own in ties.values():
        for pair in own.together:
            sets.join(*pair)
    for own in ties.values():
        for x, count in own.equal_parts:
            if count > 1:
                sets.balance(np.split(x, count))

    roots, numbers = np.unique(sets.roots, return_inverse=True)
    of_layer = {index: numbers[own] for index, own in channels.items()}
    return Groups(of_layer, sets.importance()[roots], {index for index, own in ties.items() if own.mixes})


class _Sets:
    """Sets of channels. Each is known by its root, which is its lowest channel."""

    def __init__(self, count: int) -> None:
        self.roots = np.arange(count)
        self.values = np.zeros(count)
        self.is_ranked = np.zeros(count, bool)

    def importance(self) -> NDArray[np.float64]:
        """For each channel, the mean value of those in its set that were ranked."""
        means = np.bincount(self.roots, self.values) / np.bincount(self.roots, self.is_ranked).clip(min=1)
        return np.where(self.roots == WHOLE, np.inf, means[self.roots])

    def join(self, first: Channels, second: Channels) -> None:
        """Put channel i of the one into a set with channel i of the other. A chain of sets takes several passes."""
        while (self.roots[first] != self.roots[second]).any():
            low, high = np.sort([self.roots[first], self.roots[second]], axis=0)
            renamed = np.arange(len(self.roots))
            np.minimum.at(renamed, high, low)
            self.roots = renamed[self.roots]

    def balance(self, parts: list[Channels]) -> None:
        """Keep the parts equal, at the least cost: the least important channel of each goes with the others' least."""
        importance = self.importance()
        ordered = [part[np.lexsort([self.roots[part], importance[part]])] for part in parts]
        self.join(np.tile(ordered[0], len(parts)), np.concatenate(ordered))


def without_groups(network: Network, groups: Groups, stays: NDArray[np.bool_], means: PerLayer) -> Network:
    """A new network of the groups that stay. Each section cuts its own params, and folds in the others' `means`."""
    edits = {}
    layers = []
    for node, arrays in zip(network.graph.nodes, arrays_of(network), strict=True):
        source = (*node.sources, -1)[0]
        output, x = (stays[groups.of_layer[index]] for index in (node.index, source))
        if not (output.all() and x.all()):
            kept = Kept(output, x, means.get(source, np.zeros(len(x), np.float32)))
            edits[node.section.line] = node.spec.pruned_keys(kept)
            arrays = node.spec.pruned_arrays(arrays, kept)
        layers.append(arrays)
    return rebuilt(network.graph.edited(edits), layers)


def arrays_of(network: Network) -> list[Arrays]:
    with muting():
        return list(layer_arrays(network, Path("the pruned model")))


def rebuilt(graph: Graph, layers: Iterable[Arrays]) -> Network:
    """It has seen no pictures, so that training starts at iteration 0."""
    copies = ({name: np.array(array, order="C") for name, array in arrays.items()} for arrays in layers)
    return build_partly(graph, None, copies, seen=0, variance=1).eval()
