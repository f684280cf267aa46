"""The sections that change a map's size: pooling, [upsample], [reorg] and [crop]."""

from collections.abc import Iterable, Sequence
from typing import Annotated, ClassVar

from ..base import limits
from ..formats.keys import Between, Count, GpuOnly, Length, Padding, TrainingOnly
from .convolutional import Antialiased, Strided, slide
from .spec import Channels, Channelwise, Fault, Shape, Spec, Ties


class Pool(Strided, Channelwise):
    """By default, the window is as large as the stride, and padded so that a side becomes ceil(side / stride)."""

    size: Length | None = None
    padding: Padding | None = None  # both sides together

    @property
    def window(self) -> int:
        return self.size or self.stride

    @property
    def total_padding(self) -> int:
        return self.window - 1 if self.padding is None else self.padding

    @property
    def borders(self) -> tuple[int, int]:
        """The padding at left and top, and that at right and bottom."""
        return self.total_padding // 2, self.total_padding - self.total_padding // 2

    def output_shape(self, *inputs: Shape) -> Shape:
        return slide(inputs[0], self.window, self.strides, self.total_padding)

    def flops(self, *inputs: Shape) -> int:
        return self.window**2 * self.output_shape(*inputs).size

    def faults(self, earlier: Sequence[Spec | None]) -> Iterable[Fault]:
        if self.borders[0] >= self.window:
            yield Fault(f"some windows would hold padding alone; use {2 * self.window - 2} at most", "padding")

    def summary(self) -> str:
        return self.window_summary(self.window)


class Maxpool(Pool, Antialiased):
    """Takes the largest value in each window or, with `maxpool_depth`, across channels."""

    names = ("maxpool", "max")
    example = "[maxpool]\nsize=2\nstride=2"
    forks = dict.fromkeys(("stridew", "strideh"), "chineseocr's darknet-ocr")

    maxpool_depth: bool = False
    out_channels: Count = 1
    maxpool_zero_nonmax: GpuOnly = False

    def output_shape(self, *inputs: Shape) -> Shape:
        if not self.maxpool_depth:
            return self.blurred(self.pooled(inputs[0]))
        if self.antialiasing:
            raise Fault("C Darknet's CPU and GPU disagree on this with maxpool_depth; delete one", "antialiasing")
        if self.out_channels > inputs[0].channels:
            raise Fault(f"out_channels cannot exceed the {inputs[0].channels} of the input", "out_channels")
        return self.pooled(inputs[0])

    def flops(self, *inputs: Shape) -> int:
        return self.window**2 * self.pooled(inputs[0])._replace(channels=inputs[0].channels).size

    def ties(self, output: Channels, *inputs: Channels) -> Ties | None:
        return None if self.maxpool_depth else super().ties(output, *inputs)

    def pooled(self, shape: Shape) -> Shape:
        """The shape after pooling, before any blur."""
        if self.maxpool_depth:
            return shape._replace(channels=self.out_channels)
        return slide(shape, self.window, self.window_strides, self.total_padding)


class LocalAvgpool(Pool):
    """Takes the mean of each window."""

    names = ("local_avgpool", "local_avg")
    example = "[local_avgpool]\nsize=3\nstride=2"


class Avgpool(Channelwise):
    """Takes the mean of each whole channel. It has no window."""

    names = ("avgpool", "avg")
    example = "[avgpool]"

    def output_shape(self, *inputs: Shape) -> Shape:
        return Shape(inputs[0].channels, 1, 1)


def _shrunk(shape: Shape, stride: int) -> tuple[int, int]:
    """The height and width divided by `stride`. Raises a Fault unless they divide evenly."""
    if shape.height % stride or shape.width % stride:
        raise Fault(f"the stride must divide the width and height of {shape}; change the input size", "stride")
    return shape.height // stride, shape.width // stride


class Upsample(Channelwise):
    """Makes the map `stride` times as wide and as high, and multiplies its values by `scale`."""

    names = ("upsample",)
    example = "[upsample]\nstride=2"

    stride: Annotated[int, Between(-limits.SIDE, limits.SIDE)] = 2  # a negative one sums blocks instead
    scale: float = 1

    def output_shape(self, *inputs: Shape) -> Shape:
        channels, height, width = inputs[0]
        if self.stride == 0:
            raise Fault("stride cannot be 0; the usual value is 2", "stride")
        if self.stride < 0:
            return Shape(channels, *_shrunk(inputs[0], -self.stride))
        return Shape(channels, height * self.stride, width * self.stride)

    def summary(self) -> str:
        return f"x{self.stride}" if self.stride > 0 else f"/{-self.stride}"


class Reorg3d(Spec):
    """Turns each `stride` x `stride` block of pixels into channels or, with `reverse`, channels into blocks."""

    names: ClassVar[tuple[str, ...]] = ("reorg3d",)
    example = "[reorg3d]\nstride=2"
    forks = dict.fromkeys(("extra", "flatten"), "pjreddie's Darknet")

    stride: Length = 1
    reverse: bool = False

    @property
    def scrambles(self) -> bool:
        """Whether C reads the input as if it had another shape, which shuffles its values (reorg_cpu)."""
        return self.reverse

    def output_shape(self, *inputs: Shape) -> Shape:
        channels, height, width = inputs[0]
        block = self.stride**2
        divisor = block if self.reverse else 1
        if self.scrambles:
            divisor *= block
        if channels % divisor:
            raise Fault(f"with this stride, {divisor} must divide the channels of {inputs[0]}", "stride")
        if self.reverse:
            return Shape(channels // block, height * self.stride, width * self.stride)
        return Shape(channels * block, *_shrunk(inputs[0], self.stride))

    def summary(self) -> str:
        return f"{'x' if self.reverse else '/'}{self.stride}"


class Reorg(Reorg3d):
    """YOLOv2's passthrough layer. It has the shapes of [reorg3d], but scrambles in the opposite direction."""

    names = ("reorg",)
    example = "[reorg]\nstride=2"

    @property
    def scrambles(self) -> bool:
        return not self.reverse


class Crop(Spec):
    """Cuts out `crop_width` x `crop_height` pixels. The older classifiers start with it, to augment their input."""

    names = ("crop",)
    example = "[crop]\ncrop_width=6\ncrop_height=4"

    crop_width: Length = 1
    crop_height: Length = 1
    noadjust: bool = False

    flip: TrainingOnly[bool] = False
    angle: TrainingOnly[float] = 0
    saturation: TrainingOnly[float] = 1
    exposure: TrainingOnly[float] = 1
    shift: TrainingOnly[float] = 0

    def output_shape(self, *inputs: Shape) -> Shape:
        if self.crop_width > inputs[0].width or self.crop_height > inputs[0].height:
            raise Fault(f"the crop is larger than its {inputs[0]} input; use a larger input", "crop_width")
        return Shape(inputs[0].channels, self.crop_height, self.crop_width)
