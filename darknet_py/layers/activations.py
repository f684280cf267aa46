"""Darknet's activation functions, as torch's own modules wherever torch has the same function."""

from collections.abc import Callable
from functools import partial

import torch.nn.functional as F
from torch import Tensor, nn

_LEAKY_SLOPE = 0.1
_NORMALIZE_EPSILON = 0.0001

_MODULES: dict[str, Callable[[], nn.Module]] = {
    "linear": nn.Identity,
    "leaky": partial(nn.LeakyReLU, _LEAKY_SLOPE),
    "revleaky": partial(nn.LeakyReLU, _LEAKY_SLOPE),  # differs from leaky in its gradient alone
    "relie": partial(nn.LeakyReLU, 0.01),
    "relu": nn.ReLU,
    "relu6": nn.ReLU6,
    "elu": nn.ELU,
    "gelu": partial(nn.GELU, approximate="tanh"),
    "logistic": nn.Sigmoid,
    "tanh": nn.Tanh,
    "hardtan": nn.Hardtanh,
    "swish": nn.SiLU,
    "mish": nn.Mish,
}

_FORMULAS: dict[str, Callable[[Tensor], Tensor]] = {
    "ramp": lambda x: x.relu() + 0.1 * x,
    "selu": lambda x: 1.0507 * F.elu(x, 1.6732),  # C rounds both constants
    "loggy": lambda x: 2 * x.sigmoid() - 1,
    "lhtan": lambda x: _clamped_with_slope(x, 0.001),
    "plse": lambda x: _clamped_with_slope(0.125 * x + 0.5, 0.01 / 0.125),
    "stair": lambda x: _stair(x),
    "hard_mish": lambda x: x * (x / 2 + 1).clamp(0, 1),
    "normalize_channels": lambda x: _normalize_channels(x.relu()),
    "normalize_channels_softmax": lambda x: _normalize_channels(x.exp()),
    "normalize_channels_softmax_maxval": lambda x: _normalize_channels((x - x.amax(1, keepdim=True)).exp()),
}


def make_activation(name: str, inplace: bool = False) -> nn.Module:
    """The module for the activation that a cfg calls `name`. With `inplace`, leaky overwrites its input."""
    if name == "leaky" and inplace:
        return nn.LeakyReLU(_LEAKY_SLOPE, inplace=True)
    return _MODULES[name]() if name in _MODULES else Formula(name)


class Formula(nn.Module):
    """An activation that torch has no module for. It takes (N, C, H, W)."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.name = name

    def forward(self, x: Tensor) -> Tensor:
        return _FORMULAS[self.name](x)

    def extra_repr(self) -> str:
        return self.name


def _clamped_with_slope(x: Tensor, slope: float) -> Tensor:
    """The identity between 0 and 1, which goes on with a gentle `slope` outside them."""
    inside = x.clamp(0, 1)
    return inside + slope * (x - inside)


def _stair(x: Tensor) -> Tensor:
    """A staircase: flat from each even number to the next odd one, and rising with slope 1 from there."""
    step = (x / 2).floor()
    return step + (x - 2 * step - 1).relu()


def _normalize_channels(x: Tensor) -> Tensor:
    """Divide by the sum over the channels, so that each pixel's values add up to about 1."""
    return x / (x.sum(1, keepdim=True) + _NORMALIZE_EPSILON)
