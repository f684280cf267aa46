"""[convolutional] computes three steps, which other frameworks keep as three layers:

    y = activation(batch_norm(conv(x, weight)))     with batch_normalize=1
    y = activation(conv(x, weight) + bias)          without it

With batch norm, `bias` is the shift that follows the normalisation, and the convolution has none of its own.

The fully and locally connected layers, with which YOLOv1 ends. Later YOLOs use convolutions instead.

Cross mini-batch normalisation (CmBN), from section 3.3 of the YOLOv4 paper.

One update of the weights takes several mini-batches. Plain batch norm normalises each with its own statistics. CmBN
uses those of all the update's mini-batches so far, which are steadier when a mini-batch is small.

A convolution with its bias and activation, for inference.
"""

import copy
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..formats.weights import BATCH_NORM_EPSILON
from ..sections import convolutional as specs
from ..sections.spec import Node, Spec
from .activations import activate
from .layer import Layer


class CrossBatchMoments:
    """Keeps each channel's mean of x and of x ** 2 over the mini-batches of one update.

    In the gradient, the current mini-batch counts for its true share of the statistics. C differentiates as if they
    came from that mini-batch alone (backward_batchnorm_layer_gpu).
    """

    def __init__(self) -> None:
        self._earlier: Tensor | None = None

    def __call__(self, x: Tensor, mini_batch: int) -> tuple[Tensor, Tensor]:
        """Take in `x`, of shape (N, C, H, W), and return the mean and the variance so far, each (C,).

        `mini_batch` is its number within the update, and 0 starts afresh. See fast_v_cbn_kernel in C.
        """
        x = x.float()
        count = x.numel() // x.shape[1]
        moments = torch.stack([x.mean((0, 2, 3)), x.square().sum((0, 2, 3)) / max(count - 1, 1)])
        if mini_batch and self._earlier is not None:
            moments = self._earlier.lerp(moments, 1 / (mini_batch + 1))
        self._earlier = moments.detach()
        return moments[0], (moments[1] - moments[0] ** 2).relu()


class Geometry(NamedTuple):
    """In the order that F.conv2d takes them."""

    strides: tuple[int, int] = (1, 1)
    padding: tuple[int, int] = (0, 0)
    dilation: tuple[int, int] = (1, 1)
    groups: int = 1


class FusedConv(nn.Module):
    """Made of operations that run, compile and export anywhere."""

    weight: Tensor
    bias: Tensor

    def __init__(self, weight: Tensor, bias: Tensor, geometry: Geometry, activation: str) -> None:
        super().__init__()
        self.register_buffer("weight", weight)
        self.register_buffer("bias", bias)
        self.geometry, self.activation = geometry, activation

    def forward(self, x: Tensor) -> Tensor:
        return activate(F.conv2d(x, self.weight, self.bias, *self.geometry), self.activation)


class Convolutional(Layer[specs.Convolutional]):
    """Maps (N, C, H, W) to (N, filters, H', W'). `weight` is (filters, C / groups, size, size)."""

    shared: "Convolutional"

    def __init__(self, node: Node[specs.Convolutional], values: Mapping[str, Tensor]) -> None:
        super().__init__(node, values)
        self.activation: str = self.spec.activation
        self._moments = CrossBatchMoments()

    def link(self, layers: Sequence[Layer[Spec]], is_routed: bool) -> None:
        if self.spec.share_index is not None:
            other = layers[self.spec.share_index]
            assert isinstance(other, Convolutional)
            self.shared = other.owner
        # C drops the activation where it expects the next layer to take only the signs (calculate_binary_weights).
        if self.spec.xnor and self.spec.bin_output and not is_routed:
            self.activation = "linear"

    @property
    def owner(self) -> "Convolutional":
        """The layer that holds the weights and the batch norm: this one, or the one that `share_index` names.

        A layer that shares weights shares their batch norm too (fuse_conv_batchnorm).
        """
        return self if self.spec.share_index is None else self.shared

    def forward(self, x: Tensor) -> Tensor:
        owner = self.owner
        if self.spec.xnor:
            x = self._xnor_conv(x)
        elif not owner.spec.has_batch_norm:
            x = F.conv2d(x, owner.weight, owner.bias, *self._geometry)
        elif self.training and owner.spec.has_cross_batch_norm:
            x = self._cross_batch_norm(F.conv2d(x, owner.weight, None, *self._geometry))
        else:
            x = owner.batch_norm(F.conv2d(x, owner.weight, None, *self._geometry), self.training)
        x = F.leaky_relu_(x, 0.1) if self.activation == "leaky" else activate(x, self.activation)
        return self.blur(x) if self.blur else x

    def for_inference(self) -> nn.Module:
        """One convolution with the batch norm folded into it and the activation fused with it."""
        if self.spec.xnor:
            return super().for_inference()
        weight, bias = (tensor.detach().clone() for tensor in self.owner.folded())
        conv = FusedConv(weight, bias, self._geometry, self.activation)
        return nn.Sequential(conv, copy.deepcopy(self.blur)) if self.blur else conv

    def _xnor_conv(self, x: Tensor) -> Tensor:
        """XNOR-Net's convolution, in which each filter keeps only its signs and its mean magnitude.

            y = conv(sign(x), sign(weight)) * mean(abs(weight)) + bias

        As with C's packed bits, 0 and the padding count as -1, and batch norm is folded in first.
        """
        weight, bias = self.owner.folded()
        signs = (F.pad(x, (self.spec.effective_padding,) * 4) > 0).to(x.dtype) * 2 - 1
        agreement = F.conv2d(signs, (weight > 0).to(x.dtype) * 2 - 1, None, self._geometry.strides)
        return agreement * weight.abs().mean((1, 2, 3))[:, None, None] + bias[:, None, None]

    def _cross_batch_norm(self, x: Tensor) -> Tensor:
        """Batch norm with the statistics of all this update's mini-batches so far, for training."""
        owner = self.owner
        mean, variance = self._moments(x, self.progress.mini_batch)
        with torch.no_grad():
            owner.mean.lerp_(mean, owner.momentum)
            owner.variance.lerp_(variance, owner.momentum)
        gain = owner.scale * (variance + BATCH_NORM_EPSILON).rsqrt()
        return torch.addcmul((owner.bias - mean * gain)[:, None, None], x, gain[:, None, None]).to(x.dtype)

    def folded(self) -> tuple[Tensor, Tensor]:
        """The weights and biases of a plain convolution that equals this one followed by its batch norm.

        gain = scale / sqrt(variance + epsilon)
        weight' = weight * gain
        bias' = bias - mean * gain
        """
        if not self.spec.has_batch_norm:
            return self.weight, self.bias
        gain = self.scale / (self.variance + BATCH_NORM_EPSILON).sqrt()
        return self.weight * gain[:, None, None, None], self.bias - self.mean * gain

    @property
    def _geometry(self) -> Geometry:
        spec = self.spec
        padding = spec.effective_padding * spec.effective_dilation
        return Geometry(
            spec.window_strides,
            (padding, padding),
            (spec.effective_dilation, spec.effective_dilation),
            spec.group_count,
        )


class Connected(Layer[specs.Connected]):
    """Computes y = activation(weight @ flatten(x) + bias), from (N, C, H, W) to (N, output, 1, 1).

    With batch_normalize=1, a batch norm takes the place of adding the bias.
    """

    def forward(self, x: Tensor) -> Tensor:
        if self.spec.batch_normalize:
            x = self.batch_norm(F.linear(x.flatten(1), self.weight)[:, :, None, None], self.training)
        else:
            x = F.linear(x.flatten(1), self.weight, self.bias)[:, :, None, None]
        return activate(x, self.spec.activation)


class Local(Layer[specs.Local]):
    """Computes y[:, p] = activation(weight[p] @ patch[p] + bias[:, p]) for each position p of the window.

    `weight` is (positions, filters, C * size * size), and `bias` has the output's shape, (filters, H', W').
    """

    def forward(self, x: Tensor) -> Tensor:
        patches = F.unfold(x, self.spec.size, padding=self.spec.pad, stride=self.spec.stride)
        x = torch.einsum("nkp,pfk->nfp", patches, self.weight).unflatten(2, (self.bias.shape[1], self.bias.shape[2]))
        return activate(x + self.bias, self.spec.activation)
