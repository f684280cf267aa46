"""The keys and shapes of the recurrent sections. Most are made of inner convolutional or connected layers."""

from collections.abc import Iterable
from typing import ClassVar

from ..formats.keys import Count, Length, Padding, TrainingOnly
from ..formats.weights import Param
from .convolutional import Connected, Convolutional
from .spec import Activation, ConvActivation, Fault, Shape, Spec

Parts = dict[str, tuple[Spec, Shape]]  # each inner layer with its input, in the order of a .weights file


class Recurrent(Spec):
    """A section with a state. Its params are those of its inner layers, with names such as `input_z.weight`."""

    state_tensors: ClassVar[int] = 1  # an LSTM has two: its output and its cell

    def state_shapes(self, *inputs: Shape) -> tuple[Shape, ...]:
        return (self.output_shape(*inputs),) * self.state_tensors

    def parts(self, x: Shape) -> Parts:
        """The inner layers by name, each with the shape of its input, given the section's input `x`."""
        return {}

    def params(self, *inputs: Shape) -> Iterable[Param]:
        for name, (part, shape) in self.parts(inputs[0]).items():
            yield from (param._replace(name=f"{name}.{param.name}") for param in part.params(shape))

    def flops(self, *inputs: Shape) -> int:
        return sum(part.flops(shape) for part, shape in self.parts(inputs[0]).values())

    def why_untrainable(self) -> str:
        return f"darknet-py runs [{self.names[0]}] but does not train it"


class Dense(Recurrent):
    """A recurrent section whose inner layers are [connected], so that its state is a vector."""

    output: Count = 1
    batch_normalize: bool = False

    def output_shape(self, *inputs: Shape) -> Shape:
        return Shape(self.output, 1, 1)

    def part(self, output: int, activation: Activation = "linear") -> Connected:
        return Connected(output=output, activation=activation, batch_normalize=self.batch_normalize)


class Rnn(Dense):
    """A plain recurrent layer, whose state has `hidden` values."""

    names = ("rnn",)
    example = "[rnn]\noutput=3\nhidden=5\nbatch_normalize=1\nactivation=leaky"

    hidden: Count = 1
    activation: Activation = "logistic"
    logistic: int = 0  # 1 or 2 gives the inner layer logistic or loggy
    shortcut: bool = False

    def state_shapes(self, *inputs: Shape) -> tuple[Shape, ...]:
        return (Shape(self.hidden, 1, 1),)

    def parts(self, x: Shape) -> Parts:
        [state] = self.state_shapes()
        overrides: dict[int, Activation] = {1: "logistic", 2: "loggy"}
        inner = overrides.get(self.logistic, self.activation)
        return {
            "inward": (self.part(self.hidden, self.activation), x),
            "inner": (self.part(self.hidden, inner), state),
            "outward": (self.part(self.output, self.activation), state),
        }


class Gru(Dense):
    """A gated recurrent unit. Its inner layers are for the update gate z, the reset gate r and the candidate h."""

    names = ("gru",)
    example = "[gru]\noutput=3"

    def parts(self, x: Shape) -> Parts:
        sources = {"input": x, "state": self.output_shape()}
        return {
            f"{source}_{gate}": (self.part(self.output), shape) for source, shape in sources.items() for gate in "zrh"
        }


class Lstm(Dense):
    """A long short-term memory. Its inner layers are for the forget, input and output gates and the candidate g."""

    names = ("lstm",)
    example = "[lstm]\noutput=3"
    state_tensors = 2

    def parts(self, x: Shape) -> Parts:
        sources = {"state": self.output_shape(), "input": x}
        return {
            f"{source}_{gate}": (self.part(self.output), shape) for source, shape in sources.items() for gate in "figo"
        }


class Spatial(Recurrent):
    """A recurrent section whose inner layers are [convolutional], so that its state is a map of the input's size."""

    output: Count = 1
    size: Length = 3
    stride: Length = 1
    dilation: Length = 1
    pad: bool = False
    padding: Padding = 0
    groups: Count = 1
    activation: ConvActivation = "logistic"
    batch_normalize: bool = False
    xnor: bool = False
    shortcut: bool = False

    def output_shape(self, *inputs: Shape) -> Shape:
        for part, shape in self.parts(inputs[0]).values():
            if part.output_shape(shape).grid != shape.grid:
                raise Fault(
                    "its state must keep the input's size, as in C; use an odd size, pad=1 and stride=1", "size"
                )
        return inputs[0]._replace(channels=self.output)

    def part(self, filters: int) -> Convolutional:
        keys = ("size", "stride", "dilation", "pad", "padding", "groups", "activation", "batch_normalize", "xnor")
        return Convolutional(filters=filters, **{key: getattr(self, key) for key in keys})


class Crnn(Spatial):
    """[rnn] with convolutions, whose state has `hidden` channels."""

    names = ("crnn",)
    example = "[crnn]\noutput=3\nhidden=5\npad=1\nbatch_normalize=1\nactivation=leaky"

    hidden: Count = 1

    def state_shapes(self, *inputs: Shape) -> tuple[Shape, ...]:
        return (inputs[0]._replace(channels=self.hidden),)

    def parts(self, x: Shape) -> Parts:
        [state] = self.state_shapes(x)
        return {
            "inward": (self.part(self.hidden), x),
            "inner": (self.part(self.hidden), state),
            "outward": (self.part(self.output), state),
        }


class ConvLstm(Spatial):
    """[lstm] with convolutions.

    C's CPU path lacks bottleneck, shortcut and lstm_activation, so those follow forward_conv_lstm_layer_gpu.
    """

    names = ("conv_lstm",)
    example = "[conv_lstm]\noutput=3\npad=1\npeephole=1"
    state_tensors = 2

    activation: ConvActivation = "linear"
    lstm_activation: Activation = "tanh"
    peephole: bool = False
    bottleneck: bool = False
    state_constrain: int = 32
    time_normalizer: TrainingOnly[float] = 1

    def output_shape(self, *inputs: Shape) -> Shape:
        if self.bottleneck and (inputs[0].channels != self.output or self.output % 2):
            raise Fault(
                f"bottleneck needs an even output, equal to the input's {inputs[0].channels} channels", "bottleneck"
            )
        return super().output_shape(*inputs)

    def parts(self, x: Shape) -> Parts:
        state = x._replace(channels=self.output)
        inputs: dict[str, Shape] = {}
        if self.peephole:
            inputs |= {f"cell_{gate}": state for gate in "fio"}
        if self.bottleneck:
            inputs["squeeze"] = x._replace(channels=2 * self.output)
        else:
            inputs |= {f"state_{gate}": state for gate in "figo"}
        inputs |= {f"input_{gate}": x for gate in "figo"}
        return {name: (self.part(self.output), shape) for name, shape in inputs.items()}


class History(Recurrent):
    """Stacks its last `history_size` inputs along the channels. It has no weights."""

    names = ("history",)
    example = "[history]\nhistory_size=3"

    history_size: Count = 4

    def output_shape(self, *inputs: Shape) -> Shape:
        return inputs[0]._replace(channels=inputs[0].channels * self.history_size)
