"""What every section states about itself without torch: its keys, its shapes, its params and its faults.

It also says how its channels relate, which is all that `prune` needs, and how the trainer updates its params.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, ClassVar, Generic, Literal, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from ..base.errors import Stops
from ..base.types import Floats, Indices
from ..formats.cfg import Section, Tree
from ..formats.keys import Settings, Synonym, TrainingOnly
from ..formats.weights import Param

# C computes the other activations in some sections only, and gives zeros elsewhere (activate).
Activation = Literal[
    "linear", "leaky", "logistic", "relu", "relu6", "elu", "selu", "gelu", "tanh", "loggy", "relie", "revleaky",
    "ramp", "plse", "hardtan", "lhtan", "stair",
]  # fmt: skip
SILU = Synonym("silu", "swish", "silu is taken as swish, where C Darknet would use relu; write swish")
ConvActivation = Annotated[
    Literal[
        Activation, "swish", "mish", "hard_mish",
        "normalize_channels", "normalize_channels_softmax", "normalize_channels_softmax_maxval",
    ],
    SILU,
]  # fmt: skip


class Shape(NamedTuple):
    """The shape of one picture's feature map. It prints as Darknet does, as width x height x channels."""

    channels: int
    height: int
    width: int

    @property
    def size(self) -> int:
        return self.channels * self.height * self.width

    @property
    def grid(self) -> tuple[int, int]:
        return self.height, self.width

    def __str__(self) -> str:
        return f"{self.width}x{self.height}x{self.channels}"


class Spec(Settings):
    """A section's settings, and all that follows from them without torch: shapes, params and faults.

    The fields are the section's keys, with C's defaults. Those declared here are accepted by every layer.
    """

    named: ClassVar[list[type[Spec]]] = []  # every subclass that has `names` of its own

    names: ClassVar[tuple[str, ...]] = ()  # what a cfg may call it; the first is the usual one
    example: ClassVar[str] = ""  # layers that end in this section, for the tests that walk the registry
    forks: ClassVar[dict[str, str]] = {}  # keys that only another fork reads, and who that is
    predicts: ClassVar[Literal["boxes", "classes"] | None] = None  # set by a head
    is_route: ClassVar[bool] = False  # it only gathers other layers' outputs
    has_no_output: ClassVar[bool] = False  # C writes no output for it at inference
    width_key: ClassVar[str] = ""  # the key that sets its output channels, if one does

    dontload: bool = False  # the .weights file holds nothing for this layer
    dontloadscales: bool = False  # it holds no batch norm scales or statistics for it
    learning_rate: TrainingOnly[float] = 1  # a factor on the network's rate
    stopbackward: TrainingOnly[int] = 0  # see Graph.layers_without_backward, for this and the next
    onlyforward: TrainingOnly[bool] = False
    dont_update: TrainingOnly[int] = 0  # the layer is not updated for this many iterations
    burnin_update: TrainingOnly[int] = 0  # the same, in multiples of burn_in
    train_only_bn: TrainingOnly[bool] = False
    clip: TrainingOnly[float] = 0

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "names" in vars(cls):
            Spec.named.append(cls)

    @property
    def activation_name(self) -> str:
        """The activation that ends the layer."""
        return vars(self).get("activation", "linear")

    @property
    def has_batch_norm(self) -> bool:
        """Whether the layer has a batch norm built in, after its own operation."""
        return bool(vars(self).get("batch_normalize"))

    @property
    def has_blur(self) -> bool:
        """Whether an antialiasing blur follows the layer's own operation."""
        return bool(vars(self).get("antialiasing"))

    @property
    def word_tree(self) -> Tree | None:
        """The hierarchy of a head's classes, if it has one."""
        return vars(self).get("tree")

    @property
    def update_rule(self) -> UpdateRule:
        return UpdateRule()

    def classes_of_inputs(self, classes: int) -> list[int | None]:
        """For a head with that many classes, the class that each of its inputs scores. A box's own values have None."""
        return list(range(classes))

    def input_size_for(self, classes: int) -> int:
        """For a head, the number of outputs that the layer before it would need if there were that many classes."""
        return classes

    def sources(self, index: int) -> tuple[int, ...]:
        """The layers whose outputs layer `index` reads. The network's input is -1."""
        return (index - 1,)

    def output_shape(self, *inputs: Shape) -> Shape:
        """The output's shape, given one for each source. Raises a Fault if the inputs do not suit the layer."""
        return inputs[0]

    def params(self, *inputs: Shape) -> Iterable[Param]:
        """The layer's arrays, in the order of a .weights file."""
        return ()

    def state_shapes(self, *inputs: Shape) -> tuple[Shape, ...]:
        """The shapes of the tensors that a recurrent layer carries from one frame to the next."""
        return ()

    def flops(self, *inputs: Shape) -> int:
        """The floating-point operations for one picture, as C counts them. It counts none for most sections."""
        return 0

    def ties(self, output: Channels, *inputs: Channels) -> Ties | None:
        """Which channels must be removed together. With None, `prune` leaves the layer and its inputs whole."""
        return None

    def pruned_keys(self, kept: Kept) -> dict[str, int]:
        """The keys that change when only these channels stay."""
        return {}

    def pruned_arrays(self, arrays: Mapping[str, Floats], kept: Kept) -> dict[str, Floats]:
        """The params when only these channels stay. By default, each has a row for each output."""
        return {name: array[kept.output] for name, array in arrays.items()}

    def faults(self, earlier: Sequence[Spec | None]) -> Iterable[Fault]:
        """Problems that show without shapes. An earlier layer that could not be read is None."""
        return ()

    def shape_faults(self, inputs: Sequence[Shape], earlier: Sequence[Node[Spec] | None]) -> Iterable[Fault]:
        """Problems that show only with shapes, but that still leave the output's shape known."""
        return ()

    def why_untrainable(self) -> str:
        """The reason why this layer cannot be trained, or an empty string if it can."""
        return ""

    def summary(self) -> str:
        """The main settings, for the layer table."""
        return ""

    def batch_norm_params(self, channels: int) -> Iterable[Param]:
        """The params that batch norm adds to the layer's biases: its scale, running mean and running variance."""
        stored = not self.dontloadscales
        yield Param("scale", (channels,), initial=1, is_stored=stored)
        yield Param("mean", (channels,), is_statistic=True, is_stored=stored)
        # C starts variances at 0. Here they start at 1, unless dontloadscales keeps C's initial values in use.
        initial = 1 if stored else 0
        yield Param("variance", (channels,), initial=initial, is_statistic=True, is_variance=True, is_stored=stored)


class Channelwise(Spec):
    """A section whose channel i is computed from channel i of each input, if that has one."""

    def ties(self, output: Channels, *inputs: Channels) -> Ties | None:
        return Ties(together=[(output[: len(x)], x[: len(output)]) for x in inputs])


SpecT_co = TypeVar("SpecT_co", bound=Spec, covariant=True)


@dataclass(frozen=True)
class Node(Generic[SpecT_co]):
    """A layer of a graph: its spec with its index, its shapes and its params. `shape` is that of its output."""

    index: int
    spec: SpecT_co
    section: Section
    input_shapes: tuple[Shape, ...]
    shape: Shape
    params: tuple[Param, ...]

    @property
    def sources(self) -> tuple[int, ...]:
        return self.spec.sources(self.index)

    @property
    def state_shapes(self) -> tuple[Shape, ...]:
        return self.spec.state_shapes(*self.input_shapes)

    @property
    def stored_params(self) -> tuple[Param, ...]:
        """The params that C reads from a .weights file (load_weights_upto)."""
        return () if self.spec.dontload else tuple(param for param in self.params if param.is_stored)

    def __str__(self) -> str:
        return f"layer {self.index} ([{self.spec.names[0]}], {self.section.file}:{self.section.line})"


@dataclass(eq=False, repr=False)
class Fault(Exception):
    """A problem that a section finds in the cfg, which it may raise or yield.

    It is reported at the line of `key`, in the section itself or in the layer whose index is `layer`.
    """

    message: str
    key: str = ""
    stops: Stops = "loading"
    layer: int | None = None


# What a section tells `prune`


Channels = Indices  # a number for each channel of one layer's output, which no other layer's channel has


class Ties(NamedTuple):
    """The rules for removing channels around one layer. Any channel that no rule names can go by itself."""

    together: Sequence[tuple[Channels, Channels]] = ()  # channel i of the one goes only with channel i of the other
    equal_parts: Sequence[tuple[Channels, int]] = ()  # cut into so many parts, each must lose as many as the others
    mixes: bool = False  # each output is computed from many inputs, so the work is the product of the two counts
    shares_with: int | None = None  # a layer whose weights it uses, so that neither may lose an input or an output


class Kept(NamedTuple):
    """Which of a layer's channels stay, as masks. `input` is the first, and `input_means` its channels' mean values."""

    output: NDArray[np.bool_]
    input: NDArray[np.bool_]
    input_means: Floats


# What a section and the trainer tell each other


class UpdateRule(NamedTuple):
    """The extras in a section's update. C builds several keys of [net] into convolutions alone, so each is opt-in."""

    takes_adam: bool = False  # adam=1
    takes_ema: bool = False  # ema_alpha
    fixes_nan: bool = False  # try_fix_nan=1
    centralises_gradients: bool = False  # each filter's step loses its mean, which is gradient centralisation
    step_limit: float | None = None  # the bound on a step, summed over the batch
    deformation: Deformation | None = None


class Deformation(NamedTuple):
    """Filters of `size` x `size` that are tied as deformed copies of each other. `angle` is in degrees, for sway."""

    kind: Literal["rotate", "sway", "stretch", "stretch_sway"]
    size: int
    angle: float


class TrainingProgress(NamedTuple):
    """Where training stands, for the layers that change as it goes."""

    fraction: float = 1  # the share of max_batches that is done
    mini_batch: int = 0  # which mini-batch of the update this is
