"""The sections that combine the outputs of other layers, by joining, adding or multiplying them."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, Literal

import numpy as np

from ..base.types import Floats
from ..formats.keys import Count, Inert, LayerIndex, Synonym
from ..formats.weights import Param
from .convolutional import Antialiased
from .spec import SILU, Activation, Channels, Channelwise, Fault, Kept, Node, Shape, Spec, Ties, UpdateRule

ShortcutActivation = Annotated[Literal[Activation, "swish", "mish"], SILU]
WeightsType = Annotated[Literal["none", "per_feature", "per_channel"], Synonym("per_layer", "per_feature")]
Normalization = Annotated[Literal["none", "relu", "softmax"], Synonym("avg_relu", "relu")]


class Route(Spec):
    """Joins the outputs of `layers` along the channels. They must have the same width and height."""

    names = ("route",)
    example = "[convolutional]\nfilters=4\n[convolutional]\nfilters=6\n[route]\nlayers=-1,0\ngroups=2\ngroup_id=1"
    is_route = True

    layers: tuple[LayerIndex, ...]
    groups: Count = 1
    group_id: int = 0

    stream: Inert[int] = -1
    wait_stream: Inert[int] = -1

    def sources(self, index: int) -> tuple[int, ...]:
        return self.layers

    def output_shape(self, *inputs: Shape) -> Shape:
        if len({shape.grid for shape in inputs}) > 1:
            raise Fault(
                f"[route] needs equal widths and heights, but {self._listing(inputs)}; check the indices, "
                "and that the input size is a multiple of the network's stride (usually 32)",
                "layers",
            )
        if any(shape.channels % self.groups for shape in inputs):
            raise Fault(f"groups={self.groups} must divide the channels, but {self._listing(inputs)}", "groups")
        return inputs[0]._replace(channels=sum(shape.channels for shape in inputs) // self.groups)

    def ties(self, output: Channels, *inputs: Channels) -> Ties:
        taken = np.concatenate([np.split(x, self.groups)[self.group_id] for x in inputs])
        return Ties(together=[(output, taken)], equal_parts=[(x, self.groups) for x in inputs])

    def faults(self, earlier: Sequence[Spec | None]) -> Iterable[Fault]:
        if not 0 <= self.group_id < self.groups:
            yield Fault(f"with groups={self.groups}, group_id must be 0 to {self.groups - 1}", "group_id")
        for index in self.layers:
            source = earlier[index]
            if isinstance(source, Antialiased) and source.blur_shrinks:
                yield Fault(
                    f"layer {index} has antialiasing, and C Darknet would read its blurred output in the "
                    "shape from before the blur; route from another layer",
                    "layers",
                )

    def summary(self) -> str:
        group = f" group {self.group_id} of {self.groups}" if self.groups > 1 else ""
        return ", ".join(map(str, self.layers)) + group

    def _listing(self, inputs: Sequence[Shape]) -> str:
        return " and ".join(f"layer {index} is {shape}" for index, shape in zip(self.layers, inputs, strict=True))


class Shortcut(Channelwise):
    """Adds the layers in `from` to the previous one, whose shape the output has.

    With `weights_type`, the sum has a learned weight for each input, or for each channel of each input.
    """

    names = ("shortcut",)
    example = (
        "[convolutional]\nfilters=4\n[convolutional]\nfilters=6\n"
        "[shortcut]\nfrom=-2\nweights_type=per_channel\nweights_normalization=relu"
    )
    forks = dict.fromkeys(("alpha", "beta"), "pjreddie's Darknet")

    from_: tuple[LayerIndex, ...]
    activation: ShortcutActivation = "linear"
    weights_type: WeightsType = "none"
    weights_normalization: Normalization = "none"

    @property
    def is_weighted(self) -> bool:
        return self.weights_type != "none"

    @property
    def update_rule(self) -> UpdateRule:
        return UpdateRule(step_limit=1)  # update_shortcut_layer_gpu

    def sources(self, index: int) -> tuple[int, ...]:
        return (index - 1, *self.from_)

    def output_shape(self, *inputs: Shape) -> Shape:
        output, *others = inputs
        for index, other in zip(self.from_, others, strict=True):
            step = other.width // output.width
            if step == 0 or step != other.height // output.height:
                raise Fault(
                    f"[shortcut] cannot add layer {index}, which is {other}, to {output}: the source must be "
                    "the same size, or larger by one factor in width and height; check the index",
                    "from",
                )
        return output

    def params(self, *inputs: Shape) -> Iterable[Param]:
        if self.is_weighted:
            channels = inputs[0].channels if self.weights_type == "per_channel" else 1
            yield Param("weight", (len(inputs), channels), initial=1, is_weight=True)

    def flops(self, *inputs: Shape) -> int:
        return inputs[0].size * len(self.from_) * (2 if self.is_weighted else 1)

    def pruned_arrays(self, arrays: Mapping[str, Floats], kept: Kept) -> dict[str, Floats]:
        return {"weight": arrays["weight"][:, kept.output]} if self.weights_type == "per_channel" else dict(arrays)

    def faults(self, earlier: Sequence[Spec | None]) -> Iterable[Fault]:
        if self.is_weighted and self.weights_normalization == "none":
            yield Fault("weights_type needs weights_normalization=relu or softmax, as in C", "weights_type")

    def shape_faults(self, inputs: Sequence[Shape], earlier: Sequence[Node[Spec] | None]) -> Iterable[Fault]:
        if any(other.grid != inputs[0].grid for other in inputs):
            yield Fault(
                "the source is a larger map, so it is sampled with a stride as in pjreddie's Darknet, which "
                "trained the published ResNets; AlexeyAB's aborts here or adds the wrong pixels",
                "from",
                stops="nothing",
            )

    def summary(self) -> str:
        weighted = f" {self.weights_type}" if self.is_weighted else ""
        return f"{', '.join(map(str, self.from_))}{weighted} {self.activation}"


class Gate(Channelwise):
    """Multiplies the features of layer `from` by the previous layer's output, which is the gate."""

    from_: LayerIndex
    activation: Activation = "linear"

    def gate_shape(self, features: Shape) -> Shape:
        """The shape that the gate must have for these features."""
        return features

    def sources(self, index: int) -> tuple[int, ...]:
        return index - 1, self.from_

    def output_shape(self, *inputs: Shape) -> Shape:
        gate, features = inputs
        if gate != self.gate_shape(features):
            raise Fault(
                f"to gate layer {self.from_}, which is {features}, the previous layer must be "
                f"{self.gate_shape(features)}, not {gate}; check the index",
                "from",
            )
        return features

    def ties(self, output: Channels, *inputs: Channels) -> Ties | None:
        """A gate with one channel for them all is tied to none."""
        return super().ties(output, *(x for x in inputs if len(x) == len(output)))

    def summary(self) -> str:
        return f"{self.from_} {self.activation}"


class Sam(Gate):
    """YOLOv4's spatial attention module, whose gate has a value for every feature."""

    names = ("sam",)
    example = "[convolutional]\nfilters=4\n[convolutional]\nfilters=4\n[sam]\nfrom=-2"


class ScaleChannels(Gate):
    """Its gate has one value for each channel or, with `scale_wh`, one for each pixel."""

    names = ("scale_channels",)
    example = "[convolutional]\nfilters=4\n[avgpool]\n[scale_channels]\nfrom=-2"

    scale_wh: bool = False

    def gate_shape(self, features: Shape) -> Shape:
        return features._replace(channels=1) if self.scale_wh else Shape(features.channels, 1, 1)


class Implicit(Spec):
    """Outputs `filters` x `atoms` learned values, which start within `std` of `mean`."""

    names = ("implicit",)
    example = "[implicit]\nfilters=4\natoms=2"

    filters: Count = 128
    atoms: Count = 1
    mean: float = 0
    std: float = 0.2  # the bound of a uniform draw, despite its name (make_implicit_layer)

    def output_shape(self, *inputs: Shape) -> Shape:
        return Shape(self.filters, self.atoms, 1)

    def params(self, *inputs: Shape) -> Iterable[Param]:
        yield Param(
            "weight", tuple(self.output_shape()), initial=self.mean, spread=abs(self.std), is_weight=True, decays=True
        )
