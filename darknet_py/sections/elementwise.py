"""The sections whose output has the shape of their input: activations, dropout, normalisation and placeholders."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Annotated, Literal

from ..formats.keys import Between, Count, NotTrained, TrainingOnly
from ..formats.weights import Param
from . import spec as common
from .spec import Channelwise, Fault, Shape, Spec


class Activation(Channelwise):
    """An activation function as a layer of its own."""

    names = ("activation",)
    example = "[activation]\nactivation=tanh"

    activation: common.Activation = "linear"

    def summary(self) -> str:
        return self.activation


class Dropout(Channelwise):
    """In training it zeroes single values at random or, with `dropblock`, whole squares of them."""

    names = ("dropout",)
    example = "[dropout]\nprobability=0.5"

    probability: TrainingOnly[Annotated[float, Between(0, 1)]] = 0.2
    dropblock: TrainingOnly[bool] = False
    dropblock_size_rel: TrainingOnly[float] = 0
    dropblock_size_abs: TrainingOnly[float] = 0


class Empty(Channelwise):
    """Passes its input on, and so only takes up a layer's index."""

    names = ("empty", "silence")
    example = "[empty]"


class Cost(Spec):
    """Adds a squared error to a classifier's loss. It does nothing at inference."""

    names = ("cost",)
    example = "[softmax]\n[cost]"
    has_no_output = True

    type: TrainingOnly[Literal["sse", "masked", "smooth"]] = "sse"
    scale: TrainingOnly[float] = 1
    ratio: NotTrained[float] = 0

    def why_untrainable(self) -> str:
        """type=masked trains as sse does: it leaves out a tree's unlabelled groups, as [softmax] does anyway."""
        return "darknet-py cannot train with type=smooth; use sse" if self.type == "smooth" else ""


class Contrastive(Spec):
    """A loss on the embeddings that C's tracker uses. It does nothing at inference."""

    names = ("contrastive",)
    example = "[convolutional]\nfilters=4\n[contrastive]"
    has_no_output = True

    classes: TrainingOnly[int] = 1000
    yolo_layer: TrainingOnly[int] = 0
    temperature: TrainingOnly[float] = 1
    cls_normalizer: TrainingOnly[float] = 1
    max_delta: TrainingOnly[float | None] = None
    contrastive_neg_max: TrainingOnly[int] = 3

    def why_untrainable(self) -> str:
        return "darknet-py runs [contrastive] but does not train it; delete the section and the layers that feed it"


class Batchnorm(Channelwise):
    """Batch norm apart from a convolution. Most cfgs use batch_normalize=1 in [convolutional] instead."""

    names = ("batchnorm",)
    example = "[batchnorm]"

    def params(self, *inputs: Shape) -> Iterable[Param]:
        yield Param("bias", (inputs[0].channels,))
        # dontloadscales has no effect here (load_batchnorm_weights).
        yield from replace(self, dontloadscales=False).batch_norm_params(inputs[0].channels)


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
