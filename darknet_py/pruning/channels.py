"""Removing channels until a share of the work remains, with pictures to measure on or with none."""

import math

import torch

from ..network.network import Network
from ..network.proof import seeded_input
from ..training.statistics import measure_statistics
from .choosing import choose
from .examples import Examples
from .groups import find_groups
from .ranking import by_loss, by_scale, channel_means, with_batch_statistics
from .removing import without_groups

_SHARE_OF_A_ROUND = 0.75
_PICTURES_TO_RANK, _PICTURES_TO_REFRESH = 64, 128
_CPU = torch.device("cpu")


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
