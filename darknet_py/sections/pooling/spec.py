"""The keys and shapes of [maxpool], [local_avgpool] and [avgpool]."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Annotated

from ...formats.keys import Count, Length, Padding
from ..channels import Channels, Ties, one_to_one
from ..spec import GPU_ONLY, Fault, Shape, Spec
from ..window import Antialiased, Strided, slide


@dataclass(frozen=True, kw_only=True)
class Pool(Strided):
    """A pooling window.

    By default it is as large as the stride, and padded so that a side becomes ceil(side / stride).
    """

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

    def ties(self, output: Channels, *inputs: Channels) -> Ties | None:
        return one_to_one(output, *inputs)

    def faults(self, earlier: Sequence[Spec | None]) -> Iterable[Fault]:
        if self.borders[0] >= self.window:
            yield Fault(f"some windows would hold padding alone; use {2 * self.window - 2} at most", "padding")

    def summary(self) -> str:
        return self.window_summary(self.window)


@dataclass(frozen=True, kw_only=True)
class Maxpool(Pool, Antialiased):
    """Takes the largest value in each window or, with `maxpool_depth`, across channels."""

    names = ("maxpool", "max")
    example = "[maxpool]\nsize=2\nstride=2"
    forks = dict.fromkeys(("stridew", "strideh"), "chineseocr's darknet-ocr")

    maxpool_depth: bool = False
    out_channels: Count = 1
    maxpool_zero_nonmax: Annotated[bool, GPU_ONLY] = False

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


@dataclass(frozen=True, kw_only=True)
class LocalAvgpool(Pool):
    """Takes the mean of each window."""

    names = ("local_avgpool", "local_avg")
    example = "[local_avgpool]\nsize=3\nstride=2"


@dataclass(frozen=True, kw_only=True)
class Avgpool(Spec):
    """Takes the mean of each whole channel. It has no window."""

    names = ("avgpool", "avg")
    example = "[avgpool]"

    def output_shape(self, *inputs: Shape) -> Shape:
        return Shape(inputs[0].channels, 1, 1)

    def ties(self, output: Channels, *inputs: Channels) -> Ties:
        return one_to_one(output, *inputs)
