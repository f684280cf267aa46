"""Darknet's activation functions, with its constants."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

_NORMALIZE_EPSILON = 0.0001


def activate(x: Tensor, name: str) -> Tensor:
    """Apply the activation that a cfg calls `name` to `x`, of shape (N, C, H, W)."""
    return _FUNCTIONS[name](x)


def _clamped_with_slope(x: Tensor, low: float, high: float, slope: float) -> Tensor:
    """The identity between `low` and `high`, which goes on with a gentle `slope` outside them."""
    inside = x.clamp(low, high)
    return inside + slope * (x - inside)


def _stair(x: Tensor) -> Tensor:
    """A staircase: flat from each even number to the next odd one, and rising with slope 1 from there."""
    step = (x / 2).floor()
    return step + (x - 2 * step - 1).relu()


def _normalize_channels(x: Tensor) -> Tensor:
    """Divide by the sum over the channels, so that each pixel's values add up to about 1."""
    return x / (x.sum(1, keepdim=True) + _NORMALIZE_EPSILON)


_FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "linear": lambda x: x,
    "leaky": lambda x: F.leaky_relu(x, 0.1),
    "revleaky": lambda x: F.leaky_relu(x, 0.1),  # differs from leaky in its gradient alone
    "relie": lambda x: F.leaky_relu(x, 0.01),
    "ramp": lambda x: x.relu() + 0.1 * x,
    "relu": F.relu,
    "relu6": F.relu6,
    "elu": F.elu,
    "selu": lambda x: 1.0507 * F.elu(x, 1.6732),
    "gelu": lambda x: F.gelu(x, approximate="tanh"),
    "logistic": torch.sigmoid,
    "loggy": lambda x: 2 * x.sigmoid() - 1,
    "tanh": torch.tanh,
    "hardtan": F.hardtanh,
    "lhtan": lambda x: _clamped_with_slope(x, 0, 1, 0.001),
    "plse": lambda x: _clamped_with_slope(0.125 * x + 0.5, 0, 1, 0.01 / 0.125),
    "stair": _stair,
    "swish": F.silu,
    "mish": F.mish,
    "hard_mish": lambda x: x * (x / 2 + 1).clamp(0, 1),
    "normalize_channels": lambda x: _normalize_channels(x.relu()),
    "normalize_channels_softmax": lambda x: _normalize_channels(x.exp()),
    "normalize_channels_softmax_maxval": lambda x: _normalize_channels((x - x.amax(1, keepdim=True)).exp()),
}
