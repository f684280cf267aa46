"""What the sections that predict boxes have in common."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Annotated, ClassVar, NamedTuple

from ...formats.keys import Between, Count, TrainingOnly
from ...formats.tree import ClassMap
from ..convolutional.spec import Convolutional
from ..spec import Fault, Shape, Spec

_USUAL_MAX_SCALE = 1.4  # what random=1 stands for
_GREEDY_EXPONENT = 0.6  # greedynms is not plain IoU (box_diou)
_MOST_EXTRA_ENTRIES = 4  # a 3D box adds a height, a depth and an angle's sine and cosine
_MISSING_ANCHOR_SIDE = 0.5  # make_yolo_layer


class NmsRule(NamedTuple):
    """The keys nms_kind and beta_nms, which choose the kind of NMS. A head that lacks them has their defaults."""

    kind: str = "default"
    beta: float = 0.6

    @property
    def exponent(self) -> float | None:
        """The power of the distance penalty that NMS takes off the IoU, or None for plain IoU."""
        return {"greedynms": _GREEDY_EXPONENT, "diounms": self.beta}.get(self.kind)


@dataclass(frozen=True, kw_only=True)
class Head(Spec):
    """A section that turns its input into boxes. The properties are what it offers to detection and to training."""

    predicts = "boxes"
    has_pixel_boxes_in_c: ClassVar[bool] = False  # C gives its boxes in pixels, even when asked for relative ones

    classes: Count = 20
    num: Count = 1  # the boxes in a cell or, with a mask, the anchors of all heads together

    # These are for loading and augmenting the training pictures, though a cfg gives them in its heads.
    max: TrainingOnly[Count] = 200  # the most truths in one picture
    jitter: TrainingOnly[Annotated[float, Between(0, 2)]] = 0.2
    resize: TrainingOnly[Annotated[float, Between(0.05, 20)]] = 1
    random: TrainingOnly[Annotated[float, Between(0, 20)]] = 0
    map: TrainingOnly[ClassMap | None] = None

    @property
    def anchor_sizes(self) -> list[tuple[float, float]]:
        """The width and height of the anchor for each box of a cell. A head with no anchors has (1, 1) for each."""
        return [(1, 1)] * self.num

    @property
    def nms_rule(self) -> NmsRule:
        return NmsRule()

    @property
    def needs_objectness(self) -> bool:
        """Whether a box can be dropped as soon as its objectness is not above the threshold.

        That is so where class scores cannot exceed 1, since a box's score is its objectness times a class score.
        """
        return True

    @property
    def max_scale(self) -> float:
        """The largest factor by which multi-scale training resizes the input, or 0 if it is off."""
        return _USUAL_MAX_SCALE if self.random == 1 else self.random

    @property
    def takes_class_only_labels(self) -> bool:
        """Whether a picture may be labelled `CLASS 0 0 0 0`."""
        return False

    def input_size_for(self, classes: int) -> int:
        raise NotImplementedError

    def prediction_count(self, shape: Shape) -> int:
        """The number of boxes that the head predicts for one picture, given the shape of its input."""
        return len(self.anchor_sizes) * shape.height * shape.width

    def faults(self, earlier: Sequence[Spec | None]) -> Iterable[Fault]:
        first = next((spec for spec in earlier if isinstance(spec, Head)), self)
        if first.classes != self.classes:
            message = f"classes={self.classes} here, but classes={first.classes} in the first head"
            yield Fault(f"{message}; give every head the same classes and filters", "classes", stops="decoding")
        if self.map and (highest := max(self.map.classes)) >= self.classes:
            yield Fault(f"the map names class {highest}, past classes={self.classes}", "map", "training")


@dataclass(frozen=True, kw_only=True)
class AnchorHead(Head):
    """A head that predicts each box as a change to an anchor, a typical width and height (YOLOv2 and later).

    Its input has anchors * (4 + 1 + classes) channels: for each anchor in turn, a box, an objectness and the class
    scores. That is why the convolution before a COCO head with three anchors has 3 * 85 = 255 filters.
    """

    anchors: tuple[float, ...] = ()

    @property
    def box_entries(self) -> int:
        """The number of values that describe one box."""
        return 4

    @property
    def anchor_indices(self) -> Sequence[int]:
        """Which of the `num` anchors this head predicts with."""
        return range(self.num)

    @property
    def anchor_sizes(self) -> list[tuple[float, float]]:
        return [self.anchor(index) for index in self.anchor_indices]

    @property
    def entries(self) -> int:
        """The number of values in one prediction: the box, the objectness and the classes."""
        return self.box_entries + 1 + self.classes

    @property
    def channels(self) -> int:
        """The number of channels that the head's input must have."""
        return len(self.anchor_indices) * self.entries

    def input_size_for(self, classes: int) -> int:
        return len(self.anchor_indices) * (self.box_entries + 1 + classes)

    def classes_of_inputs(self, classes: int) -> list[int | None]:
        return [*[None] * (self.box_entries + 1), *range(classes)] * len(self.anchor_indices)

    def anchor(self, index: int) -> tuple[float, float]:
        """The width and height of anchor `index`. A side that the cfg leaves out is 0.5, as in C."""
        width, height, *_ = (*self.anchors[2 * index : 2 * index + 2], _MISSING_ANCHOR_SIDE, _MISSING_ANCHOR_SIDE)
        return width, height

    def output_shape(self, *inputs: Shape) -> Shape:
        if inputs[0].channels != self.channels:
            raise Fault(
                f"its input has {inputs[0].channels} channels, but {self._channels_explained} channels", "classes"
            )
        return inputs[0]

    def faults(self, earlier: Sequence[Spec | None]) -> Iterable[Fault]:
        conv = earlier[-1] if earlier else None
        if isinstance(conv, Convolutional) and conv.filters != self.channels:
            message = f"filters={conv.filters} does not fit the head after it: {self._channels_explained}"
            yield Fault(f"{message}{self._advice_on_filters(conv.filters)}", "filters", layer=len(earlier) - 1)
        yield from self._anchor_faults()
        yield from super().faults(earlier)

    def summary(self) -> str:
        return f"{self.classes} classes, {len(self.anchor_indices)} anchors"

    @property
    def _channels_explained(self) -> str:
        sum_ = f"({self.classes} classes + {self.box_entries + 1}) x {len(self.anchor_indices)} anchors"
        return f"[{self.names[0]}] needs {sum_} = {self.channels}"

    def _advice_on_filters(self, filters: int) -> str:
        """A few values too many for each anchor may be an angle or a depth, which fewer filters would cut off."""
        extra, rest = divmod(filters - self.channels, len(self.anchor_indices))
        if rest or not 1 <= extra <= _MOST_EXTRA_ENTRIES:
            return f"; write filters={self.channels}"
        return (
            f", and this is {extra} more for each anchor. Rotated and 3D heads have such values, and only the fork "
            "that trained one can decode it. If this is an ordinary head, correct classes or filters"
        )

    def _anchor_faults(self) -> Iterable[Fault]:
        given = len(self.anchors)
        if stray := [index for index in self.anchor_indices if not 0 <= index < self.num]:
            message = f"the mask asks for anchor {stray[0]}, past num={self.num}, where C reads stray memory"
            yield Fault(f"{message}; correct mask or num", "mask", stops="decoding")
        mismatch = f"num={self.num} calls for {2 * self.num} numbers in anchors, but there are {given}"
        if any(given < 2 * index + 2 <= 2 * self.num for index in self.anchor_indices):
            message = f"{mismatch}, and this head uses missing ones, which C takes as {_MISSING_ANCHOR_SIDE}"
            yield Fault(f"{message}; write them all out", "anchors", stops="detection")
        elif given != 2 * self.num:
            yield Fault(f"{mismatch}; correct num or anchors", "anchors", stops="nothing")
