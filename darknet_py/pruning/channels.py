"""Pruning channels: how much each matters, and which to remove so that a given amount of work remains."""

import copy
import math
from collections import defaultdict
from collections.abc import Iterable
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..base.types import Indices
from ..model.graph import Graph
from ..network.devices import seeded_input
from ..network.network import Network, summed_loss
from ..training.loader import MiniBatch
from ..training.update import measure_statistics
from .examples import Examples
from .groups import WHOLE, Groups, PerLayer, find_groups, without_groups

_LEAST_SHARE = 0.1  # of a family. A layer that is cut any further loses what passes through it
_CPU = torch.device("cpu")
_SHARE_OF_A_ROUND = 0.75
_PICTURES_TO_RANK = 64
_PICTURES_TO_REFRESH = 128


def slimmed(network: Network, flops: float) -> Network:
    """The network with at most `flops`, without the channels that have the smallest scales."""
    graph = network.graph
    groups = find_groups(graph, by_scale(network))
    stays = choose(graph, groups, flops, weighs_work=False)
    return without_groups(network, groups, stays, channel_means(network, [seeded_input(graph, 2)]))


def pruned_by_loss(network: Network, flops: float, examples: Examples) -> Network:
    """The network with at most `flops`, without the channels that change the loss least, and with new statistics.

    It goes in rounds, since a channel matters more once its near twins are gone.
    """
    full = network.graph.flops
    rounds = math.ceil(math.log(flops / full, _SHARE_OF_A_ROUND))
    for done in range(1, rounds + 1):
        mini_batches = examples.take_labelled(_PICTURES_TO_RANK)
        groups = find_groups(network.graph, by_loss(network, mini_batches))
        stays = choose(network.graph, groups, full * (flops / full) ** (done / rounds), weighs_work=True)
        means = channel_means(network, (each.input(_CPU) for each in mini_batches[:2]))
        network = without_groups(network, groups, stays, means)
    network = with_batch_statistics(network)
    measure_statistics(network, (each.input(_CPU) for each in examples.take(_PICTURES_TO_REFRESH)))
    return network.eval()


def by_scale(network: Network) -> PerLayer:
    """Network Slimming's measure (arXiv 1708.06519): batch norm's scale, which is how much a channel varies.

    With no batch norm, the length of the filter says that too, for inputs that vary by 1.
    """
    importance = {}
    for node, layer in zip(network.graph.nodes, network.layers, strict=True):
        names = {param.name for param in node.params}
        channels = (np.arange(shape.channels) for shape in (node.shape, *node.input_shapes))
        if "bias" in names and node.spec.ties(*channels):
            spread = layer.scale.abs() if "scale" in names else layer.weight.flatten(1).norm(dim=1)
            importance[node.index] = spread.detach().numpy()
    return importance


def by_loss(network: Network, mini_batches: Iterable[MiniBatch]) -> PerLayer:
    """The change in a picture's loss if a channel became constant at its mean, to first order and squared.

        importance = sum over pictures of (sum over pixels of (x - mean) * gradient) ** 2

    This is Molchanov and others' Taylor measure (arXiv 1906.10771), for a channel that is folded and not zeroed.
    """
    importance = by_scale(network)
    network = with_batch_statistics(network).requires_grad_(False)
    totals = {index: np.zeros_like(values) for index, values in importance.items()}

    def watch(index: int, _layer: object, _inputs: object, x: Tensor) -> None:
        def add(gradient: Tensor) -> None:
            change = ((values - values.mean((0, 2, 3), keepdim=True)) * gradient).sum((2, 3))
            totals[index] += change.square().sum(0).numpy()

        values = x.detach()
        if x.requires_grad:
            x.register_hook(add)

    for index in totals:
        network.layers[index].register_forward_hook(partial(watch, index))
    with torch.enable_grad():
        for each in mini_batches:
            summed_loss(network, network(each.input(_CPU).requires_grad_()), each.truth, None)[0].backward()
    return totals


@torch.no_grad()
def channel_means(network: Network, inputs: Iterable[Tensor]) -> PerLayer:
    """The mean of each channel. Batch norm sets that whatever the pictures show, so noise will do for `inputs`."""
    network = with_batch_statistics(network)
    means: dict[int, list[Tensor]] = {node.index: [] for node in network.graph.nodes}
    for index, layer in enumerate(network.layers):
        layer.register_forward_hook(lambda _layer, _inputs, x, index=index: means[index].append(x.mean((0, 2, 3))))
    for x in inputs:
        network(x)
    return {index: torch.stack(each).mean(0).numpy() for index, each in means.items() if each}


def with_batch_statistics(network: Network) -> Network:
    """A copy whose batch norms use each batch's own statistics, since the running ones go stale as channels go.

    All else is in eval mode, so that nothing is dropped out or frozen.
    """
    network = copy.deepcopy(network).eval()
    for node, layer in zip(network.graph.nodes, network.layers, strict=True):
        if any(param.is_statistic for param in node.params):
            layer.train()
    return network


def choose(graph: Graph, groups: Groups, flops: float, weighs_work: bool) -> NDArray[np.bool_]:
    """For each group, whether it stays. They go, least important first, until `flops` remain or no more can go.

    A family is the groups that take as many channels from each layer, such as those of one convolution. It loses a
    bundle of groups at a time. With `weighs_work`, a bundle's importance is divided by the work that it saves.
    """
    families, takes = _families(graph, groups)
    work = _Work(graph, groups)
    counts = work.full_counts.copy()
    stays = np.ones(len(groups), bool)
    least = [_LEAST_SHARE * len(family) for family in families]
    widths = [int(take[take > 0].min()) for take in takes]  # the channels that a group is, in its narrowest layer

    def next_bundle(number: int) -> Indices:
        count = len(families[number])
        remaining = _next_count(count * widths[number]) // widths[number]
        return families[number][: count - remaining if remaining >= least[number] else 0]

    bundles = [next_bundle(number) for number in range(len(families))]
    while work.of(counts) > flops and any(map(len, bundles)):
        sizes = np.array([len(bundle) for bundle in bundles])
        saved = work.of(counts) - work.of(counts - sizes[:, None] * takes)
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
    if channels > 32:
        step = 16
    elif channels > 8:
        step = 8
    else:
        step = 4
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
