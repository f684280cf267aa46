import torch.nn.functional as F
from torch import Tensor

from ..layer import Layer
from . import spec


class Upsample(Layer[spec.Upsample]):
    def forward(self, x: Tensor) -> Tensor:
        stride, scale = self.spec.stride, self.spec.scale
        if stride < 0:
            return F.avg_pool2d(x, -stride) * (scale * stride**2)
        return F.interpolate(x if scale == 1 else x * scale, scale_factor=stride, mode="nearest")


class Reorg3d(Layer[spec.Reorg3d]):
    def forward(self, x: Tensor) -> Tensor:
        stride = self.spec.stride
        move = _depth_to_space if self.spec.reverse else _space_to_depth
        if not self.spec.scrambles:
            return move(x, stride)
        # C takes the memory for a map with fewer channels and more pixels (reorg_cpu). YOLOv2 learned that.
        batch, channels, height, width = x.shape
        misread = x.reshape(batch, channels // stride**2, height * stride, width * stride)
        moved = move(misread, stride)
        if self.spec.reverse:
            return moved.reshape(misread.shape)
        return moved.reshape(batch, channels * stride**2, height // stride, width // stride)


class Reorg(Reorg3d):
    pass


class Crop(Layer[spec.Crop]):
    def forward(self, x: Tensor) -> Tensor:
        height, width = self.spec.crop_height, self.spec.crop_width
        x = x.narrow(2, (x.shape[2] - height) // 2, height).narrow(3, (x.shape[3] - width) // 2, width)
        return x if self.spec.noadjust else 2 * x - 1


def _space_to_depth(x: Tensor, stride: int) -> Tensor:
    """Channels come out by place in the block first, where pixel_unshuffle goes by channel first."""
    blocks = x.unflatten(3, (-1, stride)).unflatten(2, (-1, stride))
    return blocks.permute(0, 3, 5, 1, 2, 4).flatten(1, 3)


def _depth_to_space(x: Tensor, stride: int) -> Tensor:
    blocks = x.unflatten(1, (stride, stride, -1))
    return blocks.permute(0, 3, 4, 1, 5, 2).flatten(4, 5).flatten(2, 3)
