"""The layers with filters: [convolutional], and the [connected] and [local] with which YOLOv1 ends.

One [convolutional] is three steps, which other frameworks keep as three layers:

    y = activation(bn(conv(x)))         with batch_normalize=1
    y = activation(conv(x) + bias)      without it

With batch norm, `bias` is the shift that follows the normalisation, and the convolution has none of its own.
"""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..sections import convolutional as specs
from ..sections.spec import Node, Spec
from .batch_norm import BATCH_NORM_PATHS, CrossBatchMoments, CrossBatchNorm2d, fold_batch_norm, make_batch_norm
from .elementwise import make_activation
from .layer import Layer, as_parameter


class Convolutional(Layer[specs.Convolutional]):
    """Maps (N, C, H, W) to (N, filters, H', W'). `weight` is (filters, C / groups, size, size)."""

    def __init__(self, node: Node[specs.Convolutional], values: Mapping[str, Tensor]) -> None:
        spec = node.spec
        super().__init__(node, values, _paths(node, "conv"))
        self.conv = (XnorConv2d if spec.xnor else nn.Conv2d)(
            node.input_shapes[0].channels,
            spec.filters,
            spec.size,
            stride=spec.window_strides,
            padding=spec.effective_padding * spec.effective_dilation,
            dilation=spec.effective_dilation,
            groups=spec.group_count,
            bias=False,
            device="meta",  # so that no time goes into initial values which are replaced at once
        )
        self.bn = make_batch_norm(values, spec.has_cross_batch_norm) if "scale" in self.paths else None
        self.activation = make_activation(spec.activation, inplace=True)
        self.blur = Blur(spec, spec.filters) if spec.antialiasing else None
        self._moments = CrossBatchMoments()
        if spec.share_index is None:
            _adopt(self.conv, values, has_bias=self.bn is None)
            self._lend_moments()

    def link(self, layers: Sequence[Layer[Spec]], is_routed: bool) -> None:
        if self.spec.share_index is not None:
            # It keeps its own stride and dilation, but shares the batch norm too (fuse_conv_batchnorm).
            owner = layers[self.spec.share_index]
            assert isinstance(owner, Convolutional)
            self.conv.weight = owner.conv.weight
            self.conv.bias = owner.conv.bias
            self.bn = owner.bn
            self.paths = {f"shared.{name.removeprefix('shared.')}": path for name, path in owner.paths.items()}
        # C drops the activation where it expects the next layer to take only the signs (calculate_binary_weights).
        if self.spec.xnor and self.spec.bin_output and not is_routed:
            self.activation = nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        if self.spec.xnor:
            x = self.conv(x, self.bn)
        elif self.bn is None:
            x = self.conv(x)
        else:
            if self.training:
                self._lend_moments()
            x = self.bn(self.conv(x))
        x = self.activation(x)
        return x if self.blur is None else self.blur(x)

    def for_inference(self) -> nn.Module:
        """One convolution with the batch norm folded into it, unless a program has changed the layer."""
        if self.spec.xnor or self.is_changed:
            return super().for_inference()
        conv = FusedConv(self)
        return conv if self.blur is None else nn.Sequential(conv, copy.deepcopy(self.blur))

    def folded(self) -> tuple[Tensor, Tensor]:
        """The weight and bias of a plain convolution that equals this one followed by its batch norm."""
        return fold_batch_norm(self.conv.weight, self.conv.bias, self.bn)

    def _lend_moments(self) -> None:
        """Tell a cross mini-batch norm where the update stands."""
        if isinstance(self.bn, CrossBatchNorm2d):
            self._moments.mini_batch = self.progress.mini_batch
            self.bn.moments = self._moments


class FusedConv(nn.Module):
    """A layer's convolution, batch norm and activation for inference, in operations that run and export anywhere."""

    weight: Tensor
    bias: Tensor

    def __init__(self, layer: Convolutional) -> None:
        super().__init__()
        weight, bias = layer.folded()
        self.register_buffer("weight", weight.detach().clone())
        self.register_buffer("bias", bias.detach().clone())
        self.geometry: Any = layer.conv.stride, layer.conv.padding, layer.conv.dilation, layer.conv.groups
        self.activation = copy.deepcopy(layer.activation)

    def forward(self, x: Tensor) -> Tensor:
        return self.activation(F.conv2d(x, self.weight, self.bias, *self.geometry))


class XnorConv2d(nn.Conv2d):
    """XNOR-Net's convolution, in which each filter keeps only its signs and its mean magnitude.

        y = conv(sign(x), sign(weight)) * mean(abs(weight)) + bias

    As with C's packed bits, 0 and the padding count as -1, and the batch norm is folded in before the signs are taken.
    """

    def forward(self, x: Tensor, norm: nn.BatchNorm2d | None = None) -> Tensor:
        weight, bias = fold_batch_norm(self.weight, self.bias, norm)
        padded = F.pad(x, [int(self.padding[0])] * 4)
        agreement = F.conv2d(_signs(padded, x.dtype), _signs(weight, x.dtype), None, self.stride)
        magnitude = weight.abs().mean((1, 2, 3))
        return agreement * magnitude[:, None, None] + bias[:, None, None]


def _signs(x: Tensor, dtype: torch.dtype) -> Tensor:
    return (x > 0).to(dtype) * 2 - 1


class Blur(nn.Module):
    """The fixed low-pass filter that ends an antialiased layer. It blurs each channel, with the layer's stride."""

    kernel: Tensor

    def __init__(self, spec: specs.Antialiased, channels: int) -> None:
        super().__init__()
        taps = torch.tensor(spec.blur_taps)
        self.register_buffer("kernel", torch.outer(taps, taps).repeat(channels, 1, 1, 1), persistent=False)
        self.stride = spec.strides
        self.padding = spec.blur_padding
        self.channels = channels

    def forward(self, x: Tensor) -> Tensor:
        return F.conv2d(x, self.kernel, stride=self.stride, padding=self.padding, groups=self.channels)


class Connected(Layer[specs.Connected]):
    """Computes y = activation(weight @ flatten(x) + bias), from (N, C, H, W) to (N, output, 1, 1).

    With batch_normalize=1, a batch norm takes the place of adding the bias.
    """

    def __init__(self, node: Node[specs.Connected], values: Mapping[str, Tensor]) -> None:
        spec = node.spec
        super().__init__(node, values, _paths(node, "linear"))
        self.linear = nn.Linear(node.input_shapes[0].size, spec.output, bias=False, device="meta")
        self.bn = make_batch_norm(values) if spec.batch_normalize else None
        self.activation = make_activation(spec.activation)
        _adopt(self.linear, values, has_bias=self.bn is None)

    def forward(self, x: Tensor) -> Tensor:
        x = self.linear(x.flatten(1))[:, :, None, None]
        if self.bn is not None:
            x = self.bn(x)
        return self.activation(x)


class Local(Layer[specs.Local]):
    """Computes y[:, p] = activation(weight[p] @ patch[p] + bias[:, p]) for each position p of the window.

    `weight` is (positions, filters, C * size * size), and `bias` has the output's shape, (filters, H', W').
    """

    def __init__(self, node: Node[specs.Local], values: Mapping[str, Tensor]) -> None:
        super().__init__(node, values)
        self.unfold = nn.Unfold(self.spec.size, padding=self.spec.pad, stride=self.spec.stride)
        self.activation = make_activation(self.spec.activation)
        self.grid = node.shape.grid

    def forward(self, x: Tensor) -> Tensor:
        x = torch.einsum("nkp,pfk->nfp", self.unfold(x), self.weight)
        return self.activation(x.unflatten(2, self.grid) + self.bias)


def _paths(node: Node[Spec], module: str) -> dict[str, str]:
    """Where each param is, in a layer that has its weight in `module` and may have a batch norm after that."""
    paths = {"weight": f"{module}.weight", "bias": f"{module}.bias"}
    if node.spec.has_batch_norm:
        paths |= BATCH_NORM_PATHS
    parameters_first = sorted(node.params, key=lambda param: param.is_statistic)
    return {param.name: paths[param.name] for param in parameters_first}


def _adopt(module: nn.Conv2d | nn.Linear, values: Mapping[str, Tensor], has_bias: bool) -> None:
    module.weight = as_parameter(values["weight"])
    if has_bias:
        module.bias = as_parameter(values["bias"])
