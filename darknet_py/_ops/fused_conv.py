"""A convolution with its bias and activation, for inference."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .activations import activate

# The activations that oneDNN applies while it writes the output: its name for each, and the arguments.
_ONEDNN_ACTIVATIONS: dict[str, tuple[str, list[float]]] = {
    "linear": ("none", []),
    "leaky": ("leaky_relu", [0.1]),
    "relu": ("relu", []),
    "relu6": ("hardtanh", [0.0, 6.0]),
    "logistic": ("sigmoid", []),
    "swish": ("swish", []),
}


def fused_conv(
    weight: Tensor, bias: Tensor, strides: tuple[int, int], padding: int, dilation: int, groups: int, activation: str
) -> nn.Module:
    on_onednn = weight.is_cpu and weight.dtype == torch.float32 and torch.backends.mkldnn.is_available()
    return (_OneDnnConv if on_onednn else _Conv)(weight, bias, strides, padding, dilation, groups, activation)


class _Conv(nn.Module):
    def __init__(
        self,
        weight: Tensor,
        bias: Tensor,
        strides: tuple[int, int],
        padding: int,
        dilation: int,
        groups: int,
        activation: str,
    ) -> None:
        super().__init__()
        self.weight = weight.contiguous(memory_format=torch.channels_last)
        self.bias = bias
        self.strides, self.padding, self.dilation, self.groups = (strides, (padding,) * 2, (dilation,) * 2, groups)
        self.activation = activation

    def forward(self, x: Tensor) -> Tensor:
        x = F.conv2d(x, self.weight, self.bias, self.strides, self.padding, self.dilation, self.groups)
        return activate(x, self.activation)


class _OneDnnConv(_Conv):
    """F.conv2d puts the weights into oneDNN's order on every call; here that is done on the first."""

    def forward(self, x: Tensor) -> Tensor:
        geometry = self.padding, self.strides, self.dilation, self.groups
        if not (weight := self.weight).is_mkldnn:
            weight = self.weight = torch.ops.mkldnn._reorder_convolution_weight(weight, *geometry, x.shape)
        name, arguments = _ONEDNN_ACTIVATIONS.get(self.activation, ("none", []))
        x = torch.ops.mkldnn._convolution_pointwise.default(x, weight, self.bias, *geometry, name, arguments, "")
        return x if self.activation in _ONEDNN_ACTIVATIONS else activate(x, self.activation)
