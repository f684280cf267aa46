"""What a GPU must show before it trains: that one small mini-batch gets the CPU's loss and gradients.

End to end, that cannot be told. Batch norm in training magnifies rounding from layer to layer, until yolov4's first
gradients differ by 7% between two right float32 kernels, and by over 100% in bf16. So the device runs the whole network
undisturbed, and the CPU then repeats each layer on the very input and the very gradient that the device had there.
"""

import copy
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..base.errors import DarknetError
from ..base.types import PRECISIONS
from ..layers.backends import DTYPES, computing_in, layout_for
from ..model.graph import Graph
from ..model.model import Model
from ..model.weights import RandomWeights
from ..network.devices import Comparison, check_against_cpu, seeded_input
from ..network.load import build
from ..network.network import Network

_PICTURES = 4
_SIZE = (128, 128)
_LATE = 10**9  # pictures seen, by when no layer is held back and [detection] draws no lots
_LOSS_SCALES = (1, 2**-10)  # the second is for gradients that overflow fp16
# A gradient is rougher than a value: rounding moves a few values across the kink of an activation or a maximum.
_GRADIENTS_IN_FP32 = 0.1
_GRADIENTS_IN_OTHERS = 0.4


def check_training(graph: Graph, device: torch.device, precision: str) -> None:
    """Raise an UnfitDeviceError unless the device trains this cfg rightly. It uses a network of its own."""
    check_against_cpu(
        "training", Model(graph, RandomWeights()), device, precision, partial(_comparisons, graph, device, precision)
    )


@dataclass
class _Pass:
    """What one forward and backward pass gave, by layer. With a `leader`, each layer goes on with that one's values."""

    leader: "_Pass | None" = None
    outputs: dict[int, Tensor] = field(default_factory=dict)
    gradients: dict[int, Tensor] = field(default_factory=dict)  # of the loss, with respect to the outputs
    learned: dict[int, Tensor] = field(default_factory=dict)  # the gradients of all of a layer's parameters, in a row
    statistics: dict[int, Tensor] = field(default_factory=dict)  # batch norm's running ones, likewise

    def run(self, network: Network, device: torch.device, precision: str, loss_scale: float) -> Tensor:
        """Fill this in from a copy of the network, and give the loss."""
        layout = layout_for(device, precision)
        dtype = DTYPES[precision]
        network = copy.deepcopy(network).to(device, memory_format=layout)  # type: ignore[call-overload]
        for index, layer in enumerate(network.layers):
            layer.register_forward_hook(partial(self._after_forward, index))
        x = seeded_input(network.graph, _PICTURES).to(device).contiguous(memory_format=layout)
        with torch.enable_grad(), computing_in(precision, device):
            with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
                outputs = network(x)
            loss = network.loss(outputs, _truth(network.graph))
            if loss.requires_grad:
                (loss * loss_scale).backward()
        for index, layer in enumerate(network.layers):
            if found := [tensor.grad.flatten() for tensor in layer.parameters() if tensor.grad is not None]:
                self.learned[index] = torch.cat(found).cpu()
            if found := [tensor.flatten() for name, tensor in layer.named_buffers() if name in ("mean", "variance")]:
                self.statistics[index] = torch.cat(found).cpu()
        return loss

    def _after_forward(self, index: int, _layer: object, _inputs: object, output: Tensor) -> Tensor:
        self.outputs[index] = output.detach().float().cpu()
        # Either way it is a new tensor, so that a [route] which passes its input on has a gradient of its own.
        output = output - output.detach() + self.leader.outputs[index] if self.leader else output.view_as(output)
        if output.requires_grad:
            output.register_hook(partial(self._before_backward, index))
        return output

    def _before_backward(self, index: int, gradient: Tensor) -> Tensor | None:
        self.gradients[index] = gradient.float().cpu()
        return self.leader.gradients[index] if self.leader else None


def _comparisons(graph: Graph, device: torch.device, precision: str) -> Iterator[Comparison]:
    network = _small_network(graph)
    for scale in _LOSS_SCALES:
        on_device = _Pass()
        loss = on_device.run(network, device, precision, scale)
        if all(gradient.isfinite().all() for gradient in on_device.learned.values()):
            break
    on_cpu = _Pass(leader=on_device)
    expected_loss = on_cpu.run(network, torch.device("cpu"), "fp32", scale)

    for_values: Any = PRECISIONS[precision].on_a_gpu
    for_gradients = _GRADIENTS_IN_FP32 if precision == "fp32" else _GRADIENTS_IN_OTHERS
    for index, output in on_device.outputs.items():
        yield Comparison(f"the output of {graph.nodes[index]}", output, on_cpu.outputs[index], for_values)
    for index, statistics in on_device.statistics.items():
        what = f"the running mean or variance of {graph.nodes[index]}"
        yield Comparison(what, statistics, on_cpu.statistics[index], for_values)
    yield Comparison("the loss", loss, expected_loss, for_values)
    for index, gradient in on_device.gradients.items():
        node = graph.nodes[index]
        yield Comparison(f"the gradient that reaches {node}", gradient, on_cpu.gradients[index], for_gradients)
        if index in on_device.learned:
            learned = on_device.learned[index]
            yield Comparison(f"the gradient of {node}", learned, on_cpu.learned[index], for_gradients)


def _small_network(graph: Graph) -> Network:
    """The network at a small size if it can take one, with seeded initial values and nothing random in its layers."""
    with suppress(DarknetError):
        graph = graph.resized(_SIZE) if min(graph.size) > _SIZE[0] else graph
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        network = build(Model(graph, RandomWeights())).train()
    network.seen = _LATE
    for node, layer in zip(graph.nodes, network.layers, strict=True):
        if not node.params:  # such as [dropout], since a device has random numbers of its own
            layer.eval()
    return network


def _truth(graph: Graph) -> Tensor:
    """Class 0 for every picture. A detector's are boxes of several sizes, so that each head is likely to get one."""
    if not graph.box_heads:
        return torch.zeros(_PICTURES, device="cpu")
    rows = [[image, 0, 0.43, 0.59, side, 1.1 * side] for image in range(_PICTURES) for side in (0.1, 0.3, 0.8)]
    return torch.tensor(rows, device="cpu")
