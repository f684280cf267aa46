"""The keys, shapes and params of [shortcut]."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Literal

from ...base.types import Floats
from ...formats.keys import LayerIndex, Synonym
from ...formats.weights import Param
from ..channels import Channels, Kept, Ties, one_to_one
from ..spec import Fault, Node, Shape, ShortcutActivation, Spec
from ..update_rule import UpdateRule

WeightsType = Annotated[Literal["none", "per_feature", "per_channel"], Synonym("per_layer", "per_feature")]
Normalization = Annotated[Literal["none", "relu", "softmax"], Synonym("avg_relu", "relu")]


@dataclass(frozen=True, kw_only=True)
class Shortcut(Spec):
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

    def ties(self, output: Channels, *inputs: Channels) -> Ties:
        return one_to_one(output, *inputs)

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
