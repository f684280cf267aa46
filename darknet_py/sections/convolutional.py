"""The sections with filters, [convolutional], [connected] and [local], and what all that slide a window share."""

import math
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from ..base.types import Floats
from ..formats.keys import Count, GpuOnly, Inert, LayerIndex, Length, NotTrained, Padding, TrainingOnly
from ..formats.weights import Param, Transposed
from .spec import Activation, Channels, ConvActivation, Deformation, Fault, Kept, Node, Shape, Spec, Ties, UpdateRule


def slide(shape: Shape, size: int, strides: tuple[int, int], total_padding: int) -> Shape:
    """The shape after sliding a square window over `shape`. Strides are (y, x), as in torch.

    output side = (input side + total_padding - size) // stride + 1
    """
    if min(shape.grid) + total_padding < size:
        raise Fault(f"a {size}x{size} window does not fit its {shape} input; use a larger input", "size")
    height, width = ((side + total_padding - size) // step + 1 for side, step in zip(shape.grid, strides, strict=True))
    return Shape(shape.channels, height, width)


def _he_weights(shape: tuple[int, ...], fan_in: int, transposed: Transposed = "never") -> Param:
    """The weights of units that have `fan_in` inputs each. Their initial values lie within He's sqrt(2 / fan_in)."""
    return Param("weight", shape, spread=math.sqrt(2 / fan_in), is_weight=True, decays=True, transposed=transposed)


class Strided(Spec):
    """A section whose window moves by `stride`, or by `stride_x` and `stride_y` where those are given."""

    stride: Length = 1
    stride_x: Length | None = None
    stride_y: Length | None = None

    @property
    def strides(self) -> tuple[int, int]:
        """The strides as (y, x), which is torch's order."""
        return self.stride_y or self.stride, self.stride_x or self.stride

    def window_summary(self, size: int) -> str:
        y, x = self.strides
        return f"{size}x{size}/{x}" if x == y else f"{size}x{size}/{x}x{y}"


class Antialiased(Strided):
    """A section that can blur before it subsamples, so that its output changes less when the picture shifts.

    With `antialiasing`, the window moves by 1 and a blur then applies the stride. The blur is a 2x2 mean for
    antialiasing=2, and otherwise a 3x3 binomial filter.
    """

    antialiasing: int = 0

    @property
    def window_strides(self) -> tuple[int, int]:
        """The strides of the layer's own window, before any blur."""
        return (1, 1) if self.antialiasing else self.strides

    @property
    def blur_taps(self) -> tuple[float, ...]:
        """The blur in one dimension. Its kernel is the outer product of these with themselves."""
        return (0.5, 0.5) if self.antialiasing == 2 else (0.25, 0.5, 0.25)

    @property
    def blur_padding(self) -> int:
        return 0 if self.antialiasing == 2 else 1

    @property
    def blur_shrinks(self) -> bool:
        """Whether there is a blur whose output is smaller than its input."""
        return self.has_blur and (self.strides != (1, 1) or not self.blur_padding)

    def blurred(self, shape: Shape) -> Shape:
        """The shape after the blur, given the shape before it."""
        if not self.antialiasing:
            return shape
        return slide(shape, len(self.blur_taps), self.strides, 2 * self.blur_padding)


class Convolutional(Antialiased):
    """`filters` kernels of `size` x `size`, followed by an optional batch norm and an activation."""

    names = ("convolutional", "conv")
    example = "[convolutional]\nfilters=6\nsize=3\npad=1\nbatch_normalize=1\nactivation=mish"
    forks = {"numload": "pjreddie's Darknet", "dontsave": "pjreddie's Darknet", "sparse": "lightNet"}
    width_key = "filters"

    filters: Count = 1
    size: Length = 1
    pad: bool = False  # a switch, which sets the padding to size // 2
    padding: Padding = 0
    dilation: Length = 1
    groups: Count = 1
    activation: ConvActivation = "logistic"
    batch_normalize: int = 0  # 2 is the same as cbn=1
    cbn: bool = False  # cross mini-batch normalisation
    share_index: LayerIndex | None = None  # use the weights of that layer, and store none
    flipped: bool = False  # the file holds the weight matrix transposed; the kernels are not mirrored

    xnor: bool = False  # inputs and weights are reduced to their signs
    bin_output: bool = False
    binary: GpuOnly = False
    coordconv: GpuOnly = False

    assisted_excitation: NotTrained[int] = 0
    grad_centr: TrainingOnly[bool] = False
    reverse: NotTrained[float] = 0
    sway: TrainingOnly[bool] = False
    rotate: TrainingOnly[bool] = False
    stretch: TrainingOnly[bool] = False
    stretch_sway: TrainingOnly[bool] = False
    angle: TrainingOnly[float] = 15

    dot: Inert[float] = 0
    stream: Inert[int] = -1
    wait_stream: Inert[int] = -1

    @property
    def has_batch_norm(self) -> bool:
        return bool(self.batch_normalize or self.cbn)

    @property
    def has_cross_batch_norm(self) -> bool:
        return self.batch_normalize == 2 or self.cbn

    @property
    def deformations(self) -> list[Deformation]:
        """The ways of tying filters together that the cfg turns on. Training allows one at most."""
        kinds = "rotate", "sway", "stretch", "stretch_sway"
        return [Deformation(kind, self.size, self.angle) for kind in kinds if getattr(self, kind)]  # type: ignore[arg-type]

    @property
    def update_rule(self) -> UpdateRule:
        return UpdateRule(
            takes_adam=True,
            takes_ema=True,
            fixes_nan=True,
            centralises_gradients=self.grad_centr and self.has_batch_norm,
            deformation=next(iter(self.deformations), None),
        )

    @property
    def group_count(self) -> int:
        """The number of groups in effect. C ignores `groups` in an xnor layer (make_convolutional_layer)."""
        return 1 if self.xnor else self.groups

    @property
    def effective_padding(self) -> int:
        """The padding on each side, before dilation."""
        return self.size // 2 if self.pad else self.padding

    @property
    def effective_dilation(self) -> int:
        """The dilation in effect. C ignores the key for a 1x1 kernel and in an xnor layer."""
        return self.dilation if self.size > 1 and not self.xnor else 1

    def output_shape(self, *inputs: Shape) -> Shape:
        channels = inputs[0].channels
        if channels % self.group_count or self.filters % self.group_count:
            raise Fault(
                f"groups={self.groups} must divide the {channels} input channels and filters={self.filters}", "groups"
            )
        return self.blurred(self.convolved(inputs[0]))

    def params(self, *inputs: Shape) -> Iterable[Param]:
        if self.share_index is not None:
            return
        yield Param("bias", (self.filters,))
        if self.has_batch_norm:
            yield from self.batch_norm_params(self.filters)
        yield self._weight(inputs[0])

    def flops(self, *inputs: Shape) -> int:
        rows, columns = self.convolved(inputs[0]).grid
        return 2 * self._weight(inputs[0]).size * rows * columns

    def ties(self, output: Channels, *inputs: Channels) -> Ties | None:
        """A depthwise convolution's outputs go with their input. In any other, only the groups must stay equal."""
        [x] = inputs
        if self.share_index is not None:
            return Ties(shares_with=self.share_index)
        if self.xnor or self.deformations or self.dontloadscales or self.activation.startswith("normalize_channels"):
            return None
        if self._is_depthwise(len(x)):
            return Ties(together=[(output, x.repeat(self.filters // len(x)))])
        return Ties(equal_parts=[(x, self.groups), (output, self.groups)], mixes=True)

    def pruned_keys(self, kept: Kept) -> dict[str, int]:
        groups = {"groups": int(kept.input.sum())} if self._is_depthwise(len(kept.input)) else {}
        return {"filters": int(kept.output.sum()), **groups}

    def pruned_arrays(self, arrays: Mapping[str, Floats], kept: Kept) -> dict[str, Floats]:
        """A removed input is taken as constant at its mean. What it then adds to each output goes into the bias.

        That is exact but at the edges of the map, where padding took the constant's place.
        """
        pruned = super().pruned_arrays(arrays, kept)
        if self._is_depthwise(len(kept.input)):
            return pruned
        weight = pruned["weight"]
        groups = np.arange(self.groups).repeat(self.filters // self.groups)[kept.output]  # that of each filter
        stays = kept.input.reshape(self.groups, -1)[groups]
        means = kept.input_means.reshape(self.groups, -1)[groups]
        constant = np.where(stays, 0, weight.sum((2, 3)) * means).sum(1)
        folded = {"mean": pruned["mean"] - constant} if self.has_batch_norm else {"bias": pruned["bias"] + constant}
        return pruned | folded | {"weight": weight[stays].reshape(len(weight), -1, self.size, self.size)}

    def faults(self, earlier: Sequence[Spec | None]) -> Iterable[Fault]:
        # C sizes the output as if there were no dilation (convolutional_out_height).
        if self.effective_dilation > 1 and 2 * self.effective_padding != self.size - 1:
            yield Fault("dilation scrambles C Darknet's output unless size is odd and pad=1", "dilation")
        if self.xnor and len(set(self.window_strides)) > 1:
            yield Fault("with unequal strides C Darknet does not binarise at all; delete one or the other", "xnor")

    def shape_faults(self, inputs: Sequence[Shape], earlier: Sequence[Node[Spec] | None]) -> Iterable[Fault]:
        # With other channels C prints an error for each picture, and goes on with zeros (im2col_cpu_custom_bin).
        is_plain_3x3 = (self.size, self.effective_padding, self.window_strides) == (3, 1, (1, 1))
        if self.xnor and inputs[0].channels % 32 and not is_plain_3x3:
            yield Fault("in C, xnor needs a multiple of 32 input channels, or else size=3, pad=1 and stride=1", "xnor")
        owner = None if self.share_index is None else earlier[self.share_index]
        if owner is None:
            return
        if not isinstance(owner.spec, Convolutional):
            yield Fault(f"share_index points at {owner}; point it at a [convolutional]", "share_index")
            return
        theirs = owner.spec._weight(owner.input_shapes[0]).shape
        ours = self._weight(inputs[0]).shape
        if theirs != ours:
            yield Fault(f"this layer needs weights of shape {ours}, but {owner} has {theirs}", "share_index")

    def why_untrainable(self) -> str:
        if self.xnor:
            return "darknet-py runs xnor layers but does not train them"
        tied_filters = 8 if self.stretch_sway else 4
        can_deform = self.size >= 3 and self.filters % tied_filters == 0
        if len(self.deformations) > 1 or (self.deformations and not can_deform):
            return "use one of sway, rotate, stretch and stretch_sway, with size 3 or more and 8 dividing filters"
        return ""

    def summary(self) -> str:
        parts = [
            f"{self.filters} {self.window_summary(self.size)}",
            f"groups {self.groups}" if self.groups > 1 else "",
            f"dilation {self.effective_dilation}" if self.effective_dilation > 1 else "",
            f"shares {self.share_index}" if self.share_index is not None else "",
            "bn" if self.has_batch_norm else "",
            self.activation,
        ]
        return " ".join(filter(None, parts))

    def convolved(self, shape: Shape) -> Shape:
        """The shape after the convolution, before any blur."""
        return slide(shape, self.size, self.window_strides, 2 * self.effective_padding)._replace(channels=self.filters)

    def _is_depthwise(self, input_channels: int) -> bool:
        return 1 < self.groups == input_channels

    def _weight(self, shape: Shape) -> Param:
        depth = shape.channels // self.group_count
        kernels = (self.filters, depth, self.size, self.size)
        return _he_weights(kernels, fan_in=depth * self.size**2, transposed="always" if self.flipped else "never")


class Connected(Spec):
    """A fully connected layer with `output` units."""

    names = ("connected", "conn")
    example = "[connected]\noutput=5\nbatch_normalize=1\nactivation=leaky"
    width_key = "output"

    output: Count = 1
    activation: Activation = "logistic"
    batch_normalize: bool = False

    def output_shape(self, *inputs: Shape) -> Shape:
        return Shape(self.output, 1, 1)

    def params(self, *inputs: Shape) -> Iterable[Param]:
        fan_in = inputs[0].size
        yield Param("bias", (self.output,))
        yield _he_weights((self.output, fan_in), fan_in, transposed="if ancient")
        if self.batch_normalize:  # after the weights, unlike a convolution's (load_connected_weights)
            yield from self.batch_norm_params(self.output)

    def summary(self) -> str:
        return f"{self.output} {'bn ' if self.batch_normalize else ''}{self.activation}"


class Local(Spec):
    """A locally connected layer: a convolution that has other weights and biases at each position."""

    names = ("local",)
    example = "[local]\nfilters=3\nsize=3\npad=1\nactivation=leaky"

    filters: Count = 1
    size: Length = 1
    stride: Length = 1
    pad: Padding = 0  # pixels here, not a switch
    activation: Activation = "logistic"

    def output_shape(self, *inputs: Shape) -> Shape:
        return slide(inputs[0], self.size, (self.stride, self.stride), 2 * self.pad)._replace(channels=self.filters)

    def params(self, *inputs: Shape) -> Iterable[Param]:
        output = self.output_shape(*inputs)
        fan_in = inputs[0].channels * self.size**2
        yield Param("bias", tuple(output))
        yield _he_weights((output.height * output.width, self.filters, fan_in), fan_in)

    def faults(self, earlier: Sequence[Spec | None]) -> Iterable[Fault]:
        # With any padding, C sizes the output as if it were just enough to keep the size (local_out_height).
        if self.pad and 2 * self.pad != self.size - 1:
            yield Fault("C Darknet's output is scrambled unless pad is 0 or (size - 1) / 2", "pad")

    def summary(self) -> str:
        return f"{self.filters} {self.size}x{self.size}/{self.stride} {self.activation}"
