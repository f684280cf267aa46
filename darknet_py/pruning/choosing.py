"""Which groups of channels to remove, so that a given amount of work remains."""

from collections import defaultdict

import numpy as np
from numpy.typing import NDArray

from ..base.types import Indices
from ..model.graph import Graph
from .groups import WHOLE, Groups

_LEAST_SHARE = 0.1  # of a family. A layer that is cut any further loses what passes through it


def choose(graph: Graph, groups: Groups, flops: float, weighs_work: bool) -> NDArray[np.bool_]:
    """For each group, whether it stays. They go, least important first, until `flops` remain or no more can go.

    A family is the groups that take as many channels from each layer, such as those of one convolution. It loses a
    bundle of groups at a time. With `weighs_work`, a bundle's importance is divided by the work that it saves.
    """
    families, takes = _families(graph, groups)
    work = _Work(graph, groups)
    counts, stays = work.full_counts.copy(), np.ones(len(groups), bool)
    least = [_LEAST_SHARE * len(family) for family in families]
    widths = [int(take[take > 0].min()) for take in takes]  # the channels that a group is, in its narrowest layer

    def next_bundle(number: int) -> Indices:
        count = len(families[number])
        remaining = _next_count(count * widths[number]) // widths[number]
        return families[number][: count - remaining if remaining >= least[number] else 0]

    bundles = [next_bundle(number) for number in range(len(families))]
    while (now := work.of(counts)) > flops and any(map(len, bundles)):
        sizes = np.array([len(bundle) for bundle in bundles])
        saved = now - work.of(counts - sizes[:, None] * takes)
        lost = np.array([groups.importance[bundle].sum() for bundle in bundles])
        if not (saved > 0).any():
            break
        price = np.where(saved > 0, lost / (saved if weighs_work else sizes).clip(min=1), np.inf)
        best = int(price.argmin())
        stays[bundles[best]] = False
        counts -= sizes[best] * takes[best]
        families[best] = families[best][sizes[best] :]
        bundles[best] = next_bundle(best)
    return stays


def _next_count(channels: int) -> int:
    """The next lower count that suits vector units, which take 16 floats with AVX-512, 8 with AVX2 and 4 with NEON."""
    step = 16 if channels > 32 else 8 if channels > 8 else 4
    return (channels - 1) // step * step


def _families(graph: Graph, groups: Groups) -> tuple[list[Indices], Indices]:
    """Each family's groups, least important first, and the (families, layers + 1) channels that one of them takes."""
    layers_of: dict[int, list[int]] = defaultdict(list)
    for index, own in groups.of_layer.items():
        for group in own[own != WHOLE].tolist():
            layers_of[group].append(index + 1)
    members = defaultdict(list)
    for group in sorted(layers_of, key=lambda group: groups.importance[group]):
        members[tuple(layers_of[group])].append(group)
    takes = [np.bincount(layers, minlength=len(graph.nodes) + 1) for layers in members]
    return [np.array(each) for each in members.values()], np.reshape(takes, (-1, len(graph.nodes) + 1))


class _Work:
    """A graph's FLOPs for other counts of channels. Counts are for the network's input and then for each layer."""

    def __init__(self, graph: Graph, groups: Groups) -> None:
        self.full_counts = np.array([len(groups.of_layer[index]) for index in range(-1, len(graph.nodes))])
        self._flops = np.array([node.spec.flops(*node.input_shapes) for node in graph.nodes], float)
        # The network's input never changes, so it stands in where a layer's work does not depend on its input.
        self._inputs = [node.sources[0] + 1 if node.index in groups.mixing else 0 for node in graph.nodes]

    def of(self, counts: Indices) -> NDArray[np.float64]:
        shares = counts / self.full_counts
        return np.asarray((shares[..., 1:] * shares[..., self._inputs]) @ self._flops)
