"""The keys and shapes of [sam] and [scale_channels]."""

from dataclasses import dataclass

from ...formats.keys import LayerIndex
from ..channels import Channels, Ties, one_to_one
from ..spec import Activation, Fault, Shape, Spec


@dataclass(frozen=True, kw_only=True)
class Gate(Spec):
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

    def ties(self, output: Channels, *inputs: Channels) -> Ties:
        """A gate with one channel for them all is tied to none."""
        return one_to_one(output, *(x for x in inputs if len(x) == len(output)))

    def summary(self) -> str:
        return f"{self.from_} {self.activation}"


@dataclass(frozen=True, kw_only=True)
class Sam(Gate):
    """YOLOv4's spatial attention module, whose gate has a value for every feature."""

    names = ("sam",)
    example = "[convolutional]\nfilters=4\n[convolutional]\nfilters=4\n[sam]\nfrom=-2"


@dataclass(frozen=True, kw_only=True)
class ScaleChannels(Gate):
    """Its gate has one value for each channel or, with `scale_wh`, one for each pixel."""

    names = ("scale_channels",)
    example = "[convolutional]\nfilters=4\n[avgpool]\n[scale_channels]\nfrom=-2"

    scale_wh: bool = False

    def gate_shape(self, features: Shape) -> Shape:
        return features._replace(channels=1) if self.scale_wh else Shape(features.channels, 1, 1)
