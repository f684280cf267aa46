"""The layers that change a map's size: pooling, [upsample], [reorg] and [crop].

[upsample] and [reorg] both bring two maps to one size, so that a [route] can join them. YOLOv3 enlarges the coarse map
with [upsample], where YOLOv2 shrinks the fine one with [reorg].
"""

import math
from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..sections import resampling as specs
from ..sections.spec import Node
from .convolutional import Blur
from .layer import Layer

_WIDEST_AT_ONCE = 32  # a wider window pools the rows and then the columns: 2 * size steps in place of size ** 2


class Maxpool(Layer[specs.Maxpool]):
    """Takes the largest value in each window, for each channel. The padding never wins.

    With stride 2 it halves the map, as in the tiny YOLOs. With stride 1 and a large window it keeps the size and widens
    what each cell sees, as in a spatial pyramid pooling (SPP) block.
    """

    def __init__(self, node: Node[specs.Maxpool], values: Mapping[str, Tensor]) -> None:
        super().__init__(node, values)
        spec = self.spec
        self.pool = MaxAcrossChannels(spec.out_channels) if spec.maxpool_depth else _max_pool(spec)
        self.blur = Blur(spec, node.shape.channels) if spec.antialiasing else None

    def forward(self, x: Tensor) -> Tensor:
        x = self.pool(x)
        return x if self.blur is None else self.blur(x)


def _max_pool(spec: specs.Maxpool) -> nn.Module:
    """Darknet may pad one pixel more at the right and bottom than at the left and top, while torch pads both alike."""
    size = spec.window
    strides = spec.window_strides
    before, after = spec.borders
    if size <= _WIDEST_AT_ONCE and after <= size // 2 and (before == after or strides == (2, 2)):
        # At stride 2, ceil_mode supplies the odd pixel without a copy.
        return nn.MaxPool2d(size, strides, before, ceil_mode=before != after)
    # Repeating the edge changes no maximum, as every window holds a real pixel.
    return _padded_pool(nn.ReplicationPad2d, nn.MaxPool2d, spec, strides)


def _padded_pool(pad: type[nn.Module], pool: type[nn.Module], spec: specs.Pool, strides: tuple[int, int]) -> nn.Module:
    size = spec.window
    before, after = spec.borders
    if size <= _WIDEST_AT_ONCE:
        return nn.Sequential(pad((before, after, before, after)), pool(size, strides))
    return nn.Sequential(
        pad((before, after, 0, 0)),
        pool((1, size), (1, strides[1])),
        pad((0, 0, before, after)),
        pool((size, 1), (strides[0], 1)),
    )


class MaxAcrossChannels(nn.Module):
    """Output channel g is the largest of channels g, g + channels, g + 2 * channels, and so on."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.channels = channels

    def forward(self, x: Tensor) -> Tensor:
        # Fill up to a multiple of `channels` with channels of the same groups, which changes no maximum.
        x = torch.cat([x, x[:, x.shape[1] % self.channels : self.channels]], dim=1)
        return x.unflatten(1, (-1, self.channels)).amax(1)


class LocalAvgpool(Layer[specs.LocalAvgpool]):
    """Takes the mean of the real pixels in each window, for each channel."""

    def __init__(self, node: Node[specs.LocalAvgpool], values: Mapping[str, Tensor]) -> None:
        super().__init__(node, values)
        self.pool = _padded_pool(nn.ZeroPad2d, nn.AvgPool2d, self.spec, self.spec.strides)

    def forward(self, x: Tensor) -> Tensor:
        real_share = self.pool(torch.ones_like(x[:1, :1]))  # of each window, since padding does not count
        return self.pool(x) / real_share


class Avgpool(Layer[specs.Avgpool]):
    """Global average pooling, from (N, C, H, W) to (N, C, 1, 1)."""

    def __init__(self, node: Node[specs.Avgpool], values: Mapping[str, Tensor]) -> None:
        super().__init__(node, values)
        self.pool = nn.AdaptiveAvgPool2d(1)

    def forward(self, x: Tensor) -> Tensor:
        return self.pool(x)


class Upsample(Layer[specs.Upsample]):
    """Repeats each pixel, which is nearest-neighbour upsampling. A negative stride sums blocks of pixels instead.

    y[c, row, column] = scale * x[c, row // stride, column // stride]
    """

    def __init__(self, node: Node[specs.Upsample], values: Mapping[str, Tensor]) -> None:
        super().__init__(node, values)
        stride = self.spec.stride
        self.resample = nn.Upsample(scale_factor=stride) if stride > 0 else nn.AvgPool2d(-stride)
        self.factor = self.spec.scale if stride > 0 else self.spec.scale * stride**2

    def forward(self, x: Tensor) -> Tensor:
        return self.resample(x if self.factor == 1 else x * self.factor)


class Reorg(Layer[specs.Reorg3d]):
    """Maps (N, C, H, W) to (N, C * s * s, H / s, W / s) for a stride s, or the other way with `reverse`.

        y[(dy * s + dx) * C + c, row, column] = x[c, row * s + dy, column * s + dx]

    That is [reorg3d]. YOLOv2's [reorg] applies the same rule to a misread input, where its spec `scrambles`.
    """

    def forward(self, x: Tensor) -> Tensor:
        stride = self.spec.stride
        move = _depth_to_space if self.spec.reverse else _space_to_depth
        if not self.spec.scrambles:
            return move(x, stride)
        # C reads the input as if it had fewer channels and more pixels (reorg_cpu). That shuffles the values, but
        # YOLOv2's weights were trained on the shuffled order and need it.
        batch, channels, height, width = x.shape
        misread = x.reshape(batch, channels // stride**2, height * stride, width * stride)
        moved = move(misread, stride)
        if self.spec.reverse:
            return moved.reshape(misread.shape)
        return moved.reshape(batch, channels * stride**2, height // stride, width // stride)


def _space_to_depth(x: Tensor, stride: int) -> Tensor:
    """Turn blocks of pixels into channels, ordered by place in the block first and then by input channel.

    `F.pixel_unshuffle` has the opposite order, so it cannot be used.
    """
    blocks = x.unflatten(3, (-1, stride)).unflatten(2, (-1, stride))
    return blocks.permute(0, 3, 5, 1, 2, 4).flatten(1, 3)


def _depth_to_space(x: Tensor, stride: int) -> Tensor:
    """Undo `_space_to_depth`."""
    blocks = x.unflatten(1, (stride, stride, -1))
    return blocks.permute(0, 3, 4, 1, 5, 2).flatten(4, 5).flatten(2, 3)


class Crop(Layer[specs.Crop]):
    """Cuts out the centre of the picture, and maps its values from [0, 1] to [-1, 1] unless `noadjust` is set.

    In training it also changes the colours at random, and cuts at a random place and angle.
    """

    def forward(self, x: Tensor) -> Tensor:
        if self.training:
            x = self._rescaled(self._recoloured(x))
            channel_shifts = self.spec.shift * (torch.rand_like(x[:1, :, :1, :1]) - 0.5)
            return self._cut_at_random(x + channel_shifts)
        top = (x.shape[2] - self.spec.crop_height) // 2
        left = (x.shape[3] - self.spec.crop_width) // 2
        return self._rescaled(x.narrow(2, top, self.spec.crop_height).narrow(3, left, self.spec.crop_width))

    def _rescaled(self, x: Tensor) -> Tensor:
        return x if self.spec.noadjust else 2 * x - 1

    def _recoloured(self, x: Tensor) -> Tensor:
        """Scale each picture's HSV saturation and value at random, with no clamp (levels_image_kernel)."""
        draws = torch.rand(2, 2, len(x), 1, 1, 1, device=x.device)
        saturation = _random_factor(self.spec.saturation, *draws[0])
        exposure = _random_factor(self.spec.exposure, *draws[1])
        value = x.amax(1, keepdim=True)
        return exposure * (value - saturation * (value - x))

    def _cut_at_random(self, x: Tensor) -> Tensor:
        """Cut each picture at a random place, flip and angle of its own (forward_crop_layer_kernel)."""
        spec = self.spec
        height, width = x.shape[2:]
        left, top, flip, turn = torch.rand(4, len(x), 1, 1, device=x.device)
        across = left * (width - spec.crop_width) + torch.arange(spec.crop_width, device=x.device)
        down = top * (height - spec.crop_height) + torch.arange(spec.crop_height, device=x.device)[:, None] - height / 2
        if spec.flip:
            across = across.where(flip <= 0.5, width - 1 - across)
        across = across - width / 2  # like `down`, it is now measured from the centre, about which the cut turns
        angle = (2 * turn - 1) * math.radians(spec.angle)
        columns = across * angle.cos() - down * angle.sin()
        rows = across * angle.sin() + down * angle.cos()
        grid = torch.stack([(2 * columns + 1) / width, (2 * rows + 1) / height], dim=-1)
        return F.grid_sample(x, grid.to(x.dtype), align_corners=False)


def _random_factor(most: float, amount: Tensor, coin: Tensor) -> Tensor:
    """A factor from 1 to `most` or, half of the time, its reciprocal. `amount` and `coin` are uniform in [0, 1)."""
    return (1 + amount * (most - 1)) ** torch.where(coin > 0.5, -1.0, 1.0)
