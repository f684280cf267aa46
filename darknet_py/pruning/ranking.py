"""How much each channel matters, and what is left of it once it is removed."""

import copy
from collections.abc import Iterable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ..network.network import Network, summed_loss
from ..sections.channels import Channels
from ..sections.spec import Shape
from ..training.loader import MiniBatch
from .groups import PerLayer

_CPU = torch.device("cpu")


def by_scale(network: Network) -> PerLayer:
    """Network Slimming's measure (arXiv 1708.06519): batch norm's scale, which is how much a channel varies.

    With no batch norm, the length of the filter says that too, for inputs that vary by 1.
    """
    importance = {}
    for node, layer in zip(network.graph.nodes, network.layers, strict=True):
        names = {param.name for param in node.params}
        if "bias" in names and node.spec.ties(*map(_numbered, (node.shape, *node.input_shapes))):
            spread = layer.scale.abs() if "scale" in names else layer.weight.flatten(1).norm(dim=1)
            importance[node.index] = spread.detach().numpy()
    return importance


def _numbered(shape: Shape) -> Channels:
    return np.arange(shape.channels)


def by_loss(network: Network, mini_batches: Iterable[MiniBatch]) -> PerLayer:
    """The change in a picture's loss if a channel became constant at its mean, to first order and squared.

        importance = sum over pictures of (sum over pixels of (x - mean) * gradient) ** 2

    This is Molchanov and others' Taylor measure (arXiv 1906.10771), for a channel that is folded and not zeroed.
    """
    network, importance = with_batch_statistics(network).requires_grad_(False), by_scale(network)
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
