"""The base of every section's torch module."""

import copy
from collections.abc import Mapping, Sequence
from typing import Generic

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..formats.weights import BATCH_NORM_EPSILON
from ..sections.convolutional import Antialiased
from ..sections.spec import Node, Spec, SpecT_co, TrainingProgress

BATCH_NORM_MOMENTUM = 0.01  # that of C's CUDA build (forward_batchnorm_layer_gpu)


class Layer(nn.Module, Generic[SpecT_co]):
    """The torch module of one layer. Its `forward` takes one tensor for each of the layers that it reads.

    Each param of the spec becomes an attribute of that name: a buffer if it is a running statistic, and otherwise a
    parameter. `scale`, `mean` and `variance` belong to batch norm, which uses `bias` as its shift.
    """

    weight: Tensor
    bias: Tensor
    scale: Tensor
    mean: Tensor
    variance: Tensor
    progress = TrainingProgress()
    momentum = BATCH_NORM_MOMENTUM  # how far a mini-batch moves the running statistics

    def __init__(self, node: Node[SpecT_co], values: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.spec = node.spec
        self.blur: Blur | None = None
        if isinstance(node.spec, Antialiased) and node.spec.antialiasing:
            self.blur = Blur(node.spec, node.shape.channels)
        for param in node.params:
            tensor = values[param.name]
            if param.is_statistic:
                self.register_buffer(param.name, tensor)
            else:
                parameter = tensor if isinstance(tensor, nn.Parameter) else nn.Parameter(tensor)
                self.register_parameter(param.name, parameter)

    def link(self, layers: Sequence["Layer[Spec]"], is_routed: bool) -> None:
        """Called once all the layers exist, for one that depends on others, such as by sharing their weights.

        `is_routed` is whether a [route] or a layer with several inputs reads this one.
        """

    def for_inference(self) -> nn.Module:
        """An independent module that gives this layer's output in eval mode, as fast as it can."""
        return copy.deepcopy(self).eval()

    def batch_norm(self, x: Tensor, training: bool) -> Tensor:
        """Compute scale * (x - mean) / sqrt(variance + epsilon) + bias for each channel.

        In training it uses the batch's own statistics, and moves the running ones toward them.
        """
        return F.batch_norm(
            x, self.mean, self.variance, self.scale, self.bias, training, self.momentum, BATCH_NORM_EPSILON
        )

    def extra_repr(self) -> str:
        return self.spec.summary()


class Blur(nn.Module):
    """The fixed low-pass filter that ends an antialiased layer.

    It blurs each channel and applies the layer's stride.
    """

    kernel: Tensor

    def __init__(self, spec: Antialiased, channels: int) -> None:
        super().__init__()
        taps = torch.tensor(spec.blur_taps)
        self.register_buffer("kernel", torch.outer(taps, taps).repeat(channels, 1, 1, 1), persistent=False)
        self._geometry = spec.strides, spec.blur_padding, 1, channels

    def forward(self, x: Tensor) -> Tensor:
        return F.conv2d(x, self.kernel, None, *self._geometry)
