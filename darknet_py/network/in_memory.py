"""A network that the user holds, as the weights of a model."""

import copy
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property

from torch import nn

from ..base.errors import DarknetError
from ..layers.layer import copy_with_hooks
from ..model.catalogue import Published
from ..model.graph import Graph
from ..model.weights import Arrays, Weights
from ..model.weights_file import WeightsFile
from .alterations import find_alteration, layer_tensors
from .network import Network

_PARALLEL_FORWARDS = nn.DataParallel.forward, nn.parallel.DistributedDataParallel.forward


class NetworkWeights(Weights):
    """The weights of a live Network, so that one can be given wherever a model's files can."""

    brings_its_cfg = True

    def __init__(self, network: Network) -> None:
        self._network = network
        self.header = network.header
        self.path = network.origin.path
        self.class_names = network.origin.class_names
        tensors = (*network.parameters(), *network.buffers())
        self.device = next((tensor.device for tensor in tensors), None)

    @property
    def published(self) -> Published | None:
        """Going by the file that the network was loaded from, if that is still there."""
        with suppress(DarknetError):
            return WeightsFile(self.path).published if self.path else None
        return None

    @cached_property
    def alteration(self) -> str | None:
        return find_alteration(self._network)

    def frozen(self) -> "NetworkWeights":
        """The copy is on the CPU, where memory is cheaper, and still names the device that the network was on."""
        frozen = copy.copy(self)
        frozen._network = copy_with_hooks(self._network).cpu()
        return frozen

    def checked_layers(self, graph: Graph) -> Iterator[Arrays]:
        """The values are not tested, since no file is to blame. Any NaN among them is reported with the results."""
        for tensors in layer_tensors(graph, self._network.layers):
            yield {name: tensor.detach().float().cpu().numpy() for name, tensor in tensors.items()}

    def copy_for(self, graph: Graph) -> Network:
        """A float32 copy of the network, so that the user's own is never changed.

        `graph` may differ from the network's in its input size and in how its heads choose among a tree's classes.
        """
        network = copy_with_hooks(self._network).float()
        network.graph = graph
        network.origin = network.origin._replace(class_names=None)  # it may be trained on other classes
        for head in graph.heads:
            network.layers[head.index].spec = head.spec
        return network


def unwrapped(model: object) -> Network:
    """The Network inside torch.compile, DataParallel and DistributedDataParallel, which change none of its results."""
    while not isinstance(model, Network):
        from torch._dynamo import OptimizedModule  # slow to import, unless something was compiled already

        if isinstance(model, OptimizedModule):
            model = model._orig_mod
        elif getattr(type(model), "forward", None) in _PARALLEL_FORWARDS:  # a subclass's own may do anything
            model = model.module  # type: ignore[attr-defined]
        else:
            raise DarknetError(
                "a model must be a cfg's path, a bundled cfg's name, a .safetensors file or a network from load(), "
                f"not {type(model).__name__}"
            )
    return model
