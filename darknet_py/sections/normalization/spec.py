"""The keys and params of [batchnorm] and [lrn]."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from ...formats.keys import Count
from ...formats.weights import Param
from ..channels import Channels, Ties, one_to_one
from ..spec import Fault, Shape, Spec


@dataclass(frozen=True, kw_only=True)
class Batchnorm(Spec):
    """Batch norm apart from a convolution. Most cfgs use batch_normalize=1 in [convolutional] instead."""

    names = ("batchnorm",)
    example = "[batchnorm]"

    def params(self, *inputs: Shape) -> Iterable[Param]:
        yield Param("bias", (inputs[0].channels,))
        # dontloadscales has no effect here (load_batchnorm_weights).
        yield from replace(self, dontloadscales=False).batch_norm_params(inputs[0].channels)

    def ties(self, output: Channels, *inputs: Channels) -> Ties:
        return one_to_one(output, *inputs)


@dataclass(frozen=True, kw_only=True)
class Lrn(Spec):
    """Local response normalisation, over a window of `size` neighbouring channels."""

    names = ("lrn", "normalization")
    example = "[lrn]\nsize=3\nalpha=0.1"

    size: Count = 5
    alpha: float = 0.0001
    beta: float = 0.75
    kappa: float = 1

    def output_shape(self, *inputs: Shape) -> Shape:
        if self.size // 2 >= inputs[0].channels:
            raise Fault(f"size must be less than twice the {inputs[0].channels} channels", "size")
        return inputs[0]
