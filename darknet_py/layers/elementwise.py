"""The layers whose output has the shape of their input. At inference, all but [activation] return it unchanged.

The normalisation layers: [batchnorm] works across the batch, and [lrn] across neighbouring channels.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..sections import elementwise as specs
from ..sections.spec import Spec
from .activations import activate
from .layer import Layer

_RAMP_ENDS = 0.85  # the share of max_batches after which DropBlock is at full strength
_DEFAULT_BLOCK_SIDE = 7


class Activation(Layer[specs.Activation]):
    """Computes y = activation(x)."""

    def forward(self, x: Tensor) -> Tensor:
        return activate(x, self.spec.activation)


class Dropout(Layer[specs.Dropout]):
    """In training it zeroes each value with `probability`, and divides the rest by 1 - probability to keep the mean."""

    def forward(self, x: Tensor) -> Tensor:
        if not self.training:
            return x
        if self.spec.dropblock:
            return self._drop_block(x)
        probability = self.spec.probability
        if not x.is_cpu or probability == 1:
            return F.dropout(x, probability)
        # On the CPU torch draws one number at a time, which is slow, so each 64-bit draw serves as four of 16 bits.
        draws = torch.empty((x.numel() + 3) // 4, dtype=torch.int64).random_(-(2**63), None).view(torch.int16)
        cutoff = min(round(probability * 2**16), 2**16 - 1) - 2**15  # that share of all int16 values lies below it
        is_kept = draws[: x.numel()].view(x.permute(0, 2, 3, 1).shape) >= cutoff  # laid out channels-last
        return x * is_kept.to(x.dtype).div_(1 - probability).permute(0, 3, 1, 2)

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
        return (x * ~is_dropped / kept_share.clamp(min=1e-6)).to(x.dtype)


class Empty(Layer[Spec]):
    """Returns its input."""

    def forward(self, x: Tensor) -> Tensor:
        return x


class Cost(Empty):
    """Returns its input. Its part in training is played by `Softmax.delta`."""


class Contrastive(Empty):
    """Returns its input. Its loss is not implemented."""


def _random_span(like: Tensor, length: int, side: int) -> Tensor:
    """A mask of `length` along the last dimension, true for `side` places in a row, for each element of `like`.

    The start is random. A span that would overhang the end starts near 0 instead.
    """
    room = length - side
    start = torch.randint(length, like.shape, device=like.device)
    start = start.where(start <= room, start - room).clamp(max=room)
    places = torch.arange(length, device=like.device)
    return (places >= start) & (places < start + side)


class Batchnorm(Layer[specs.Batchnorm]):
    """Computes y = scale * (x - mean) / sqrt(variance + epsilon) + bias for each channel."""

    def forward(self, x: Tensor) -> Tensor:
        return self.batch_norm(x, self.training)


class Lrn(Layer[specs.Lrn]):
    """AlexNet's local response normalisation, which damps a value where the channels around it are large.

        y = x / (kappa + alpha * sum of x ** 2 over `size` neighbouring channels) ** beta

    Unlike torch's `local_response_norm`, it does not divide alpha by `size`.
    """

    def forward(self, x: Tensor) -> Tensor:
        size, channels = self.spec.size, x.shape[1]
        squares = x * x
        padded = F.pad(squares, (0, 0, 0, 0, (size - 1) // 2, size // 2))
        # C's running sum never adds channel size // 2, yet later takes it off (forward_normalization_layer).
        missed = squares.narrow(1, size // 2, 1)
        sums = sum((padded.narrow(1, shift, channels) for shift in range(size)), start=-missed)
        return x * (self.spec.kappa + self.spec.alpha * sums).pow(-self.spec.beta)
