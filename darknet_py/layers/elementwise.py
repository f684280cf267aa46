"""The layers whose output has the shape of their input, such as dropout, and the activation functions of all layers."""

from collections.abc import Callable, Mapping
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..sections import elementwise as specs
from ..sections.spec import Node, Spec
from .batch_norm import BATCH_NORM_PATHS, make_batch_norm
from .layer import Layer

_RAMP_ENDS = 0.85  # the share of max_batches after which DropBlock is at full strength
_DEFAULT_BLOCK_SIDE = 7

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


class Empty(Layer[Spec]):
    """Returns its input."""

    def forward(self, x: Tensor) -> Tensor:
        return x


class Activation(Layer[specs.Activation]):
    """Computes y = activation(x)."""

    def __init__(self, node: Node[specs.Activation], values: Mapping[str, Tensor]) -> None:
        super().__init__(node, values)
        self.activation = make_activation(self.spec.activation)

    def forward(self, x: Tensor) -> Tensor:
        return self.activation(x)


class Dropout(Layer[specs.Dropout]):
    """In training it zeroes each value with `probability`, and divides the rest by 1 - probability to keep the mean."""

    def __init__(self, node: Node[specs.Dropout], values: Mapping[str, Tensor]) -> None:
        super().__init__(node, values)
        self.dropout = None if self.spec.dropblock else FastDropout(self.spec.probability)

    def forward(self, x: Tensor) -> Tensor:
        if self.dropout is not None:
            return self.dropout(x)
        return self._drop_block(x) if self.training else x

    def _drop_block(self, x: Tensor) -> Tensor:
        """DropBlock: zero at most one square in each channel, and scale each picture up for what it lost.

        The squares get larger and likelier as training goes on (forward_dropout_layer_gpu).
        """
        spec = self.spec
        batch, channels, height, width = x.shape
        ramp = min(self.progress.fraction / _RAMP_ENDS, 1)
        shorter_side = min(height, width)
        absolute = min(int(spec.dropblock_size_abs), shorter_side)
        largest = absolute or spec.dropblock_size_rel * shorter_side or _DEFAULT_BLOCK_SIDE  # the first that is set
        side = min(max(int(largest * ramp), 1), shorter_side)
        chance = 1 - (1 - spec.probability * ramp / side**2) ** (height * width)
        is_hit = torch.rand(batch, channels, 1, 1, device=x.device) < chance
        is_dropped = is_hit & _random_span(is_hit, height, side).mT & _random_span(is_hit, width, side)
        kept_share = 1 - is_dropped.float().mean((1, 2, 3), keepdim=True)
        return (x.masked_fill(is_dropped, 0) / kept_share.clamp(min=1e-6)).to(x.dtype)


def _random_span(like: Tensor, length: int, side: int) -> Tensor:
    """A mask of `length` along the last dimension, true for `side` places in a row, for each element of `like`.

    The start is random. A span that would overhang the end starts near 0 instead.
    """
    room = length - side
    start = torch.randint(length, like.shape, device=like.device)
    start = start.where(start <= room, start - room).clamp(max=room)
    places = torch.arange(length, device=like.device)
    return (places >= start) & (places < start + side)


class FastDropout(nn.Dropout):
    """On the CPU torch draws one number at a time, which is slow. Here each 64-bit draw serves as four of 16 bits."""

    def forward(self, x: Tensor) -> Tensor:
        if not self.training:
            return x
        if not (isinstance(x, Tensor) and x.is_cpu and self.p < 1):
            return super().forward(x)
        draws = torch.empty((x.numel() + 3) // 4, dtype=torch.int64).random_(-(2**63), None).view(torch.int16)
        cutoff = min(round(self.p * 2**16), 2**16 - 1) - 2**15  # that share of all int16 values lies below it
        is_kept = draws[: x.numel()].view(x.permute(0, 2, 3, 1).shape) >= cutoff  # laid out channels-last
        return x * is_kept.to(x.dtype).div_(1 - self.p).permute(0, 3, 1, 2)


class Batchnorm(Layer[specs.Batchnorm]):
    """Computes y = scale * (x - mean) / sqrt(variance + epsilon) + bias for each channel."""

    def __init__(self, node: Node[specs.Batchnorm], values: Mapping[str, Tensor]) -> None:
        super().__init__(node, values, BATCH_NORM_PATHS)
        self.bn = make_batch_norm(values)

    def forward(self, x: Tensor) -> Tensor:
        return self.bn(x)


class Lrn(Layer[specs.Lrn]):
    """AlexNet's local response normalisation, which damps a value where the channels around it are large.

        y = x / (kappa + alpha * sum of x ** 2 over `size` neighbouring channels) ** beta

    Unlike torch's `local_response_norm`, it does not divide alpha by `size`.
    """

    def forward(self, x: Tensor) -> Tensor:
        size = self.spec.size
        channels = x.shape[1]
        squares = x * x
        padded = F.pad(squares, (0, 0, 0, 0, (size - 1) // 2, size // 2))
        # C's running sum never adds channel size // 2, yet later takes it off (forward_normalization_layer).
        missed = squares.narrow(1, size // 2, 1)
        sums = sum((padded.narrow(1, shift, channels) for shift in range(size)), start=-missed)
        return x * (self.spec.kappa + self.spec.alpha * sums).pow(-self.spec.beta)


def make_activation(name: str, inplace: bool = False) -> nn.Module:
    """The module for the activation that a cfg calls `name`, which is torch's own wherever torch has the same function.

    With `inplace`, leaky overwrites its input.
    """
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
