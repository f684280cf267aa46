"""Batch norm's running statistics in training: sharing them among processes, and measuring them afresh.

Each mini-batch moves them by only 1%. After 130 mini-batches, over a quarter of each is still what the run started
with: another data set's values, or zeros. The rest trails behind weights that change fast. Training does not notice,
since it normalises with each mini-batch's own statistics, but detection does. Measuring them again with the weights as
they are now can take a model from useless to good.
"""

import copy
import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor

from ..base.errors import DarknetError
from ..base.process_group import ProcessGroup
from ..layers.batch_norm import BATCH_NORM_MOMENTUM
from ..network.network import Network
from .loader import MiniBatches

YOUNG_UNDER = 500  # mini-batches, after which less than 1% is left of the start
_PICTURES = 256


def statistics_of(network: Network) -> dict[str, Tensor]:
    """The running means and variances themselves, under names such as "3.mean"."""
    return {
        f"{node.index}.{param.name}": layer.get_buffer(param.name)
        for node, layer in zip(network.graph.nodes, network.layers, strict=True)
        for param in node.params
        if param.is_statistic
    }


def set_statistics(network: Network, values: Mapping[str, Tensor]) -> None:
    """Copy in what `statistics_of` gave. One that is missing keeps its value."""
    for name, tensor in statistics_of(network).items():
        if name in values:
            if values[name].shape != tensor.shape:
                raise DarknetError("the .state file does not fit this cfg; delete it to go on from the weights alone")
            tensor.copy_(values[name])


@contextmanager
def merging_statistics(statistics: list[Tensor], group: ProcessGroup, per_process: int) -> Iterator[None]:
    """On leaving, set the statistics as if one process had taken all the mini-batches in order.

    A running average shrinks its old value by a fixed factor with each mini-batch. So the change that a process made to
    it counts for less by that factor for each mini-batch of the processes after it.
    """
    if group.world_size == 1 or not statistics:
        yield
        return
    before = torch.cat(statistics)
    yield
    kept = (1 - BATCH_NORM_MOMENTUM) ** per_process
    merged = before + group.all_reduce((torch.cat(statistics) - before) * kept ** (group.world_size - 1 - group.rank))
    torch._foreach_copy_(statistics, merged.split([len(tensor) for tensor in statistics]))


@torch.no_grad()
def refreshed(network: Network, mini_batches: MiniBatches, age: int, layout: torch.memory_format) -> Network:
    """A copy whose statistics are the plain mean over some mini-batches, or the network itself if it needs none.

    `age` counts the mini-batches that the run has trained on. Frozen layers stay in eval mode, and so keep theirs.
    """
    graph = network.graph
    learns = any(param.is_statistic for node in graph.nodes[graph.frozen_layer_count :] for param in node.params)
    if not (learns and 0 < age < YOUNG_UNDER):
        return network
    fresh = copy.deepcopy(network).train()
    device = next(fresh.buffers()).device
    pictures = min(len(mini_batches.samples.dataset), _PICTURES)
    numbers = range(min(math.ceil(pictures / graph.net.mini_batch), age))
    inputs = (mini_batches.at_the_cfgs_size(number).input(device) for number in numbers)
    measure_statistics(fresh, (x.contiguous(memory_format=layout) for x in inputs))
    return fresh


@torch.no_grad()
def measure_statistics(network: Network, inputs: Iterable[Tensor]) -> None:
    """Give each layer that is in training mode the plain mean of its statistics over these inputs."""
    network.mini_batch_index = 0
    norms = [module for module in network.modules() if isinstance(module, torch.nn.BatchNorm2d)]
    for number, x in enumerate(inputs):
        for norm in norms:
            norm.momentum = 1 / (number + 1)
        torch.manual_seed(number)  # for dropout. Each of a run's own mini-batches seeds it again
        network(x)
    for norm in norms:
        norm.momentum = BATCH_NORM_MOMENTUM
