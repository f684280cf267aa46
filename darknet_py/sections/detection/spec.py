"""The keys of [detection], the head of YOLOv1."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from ...formats.keys import Count, Inert, TrainingOnly
from ..heads.spec import Head
from ..spec import Fault, Shape, Spec


@dataclass(frozen=True, kw_only=True)
class Detection(Head):
    """[detection] divides the picture into `side` x `side` cells, each with `num` boxes and one set of class scores.

    It has no anchors. Its input is one vector: every cell's classes, then every box's confidence, then the boxes.
    """

    names = ("detection",)
    example = (
        "[connected]\noutput=52\nactivation=linear\n[detection]\nside=2\nnum=2\nclasses=3\ncoords=4\nsqrt=1\nsoftmax=1"
    )
    has_pixel_boxes_in_c = True  # get_detection_detections

    classes: Count = 1
    side: Count = 7
    coords: Count = 1
    softmax: bool = False
    sqrt: bool = False  # the network predicts the square roots of a box's width and height

    rescore: TrainingOnly[bool] = False
    forced: TrainingOnly[bool] = False
    coord_scale: TrainingOnly[float] = 1
    object_scale: TrainingOnly[float] = 1
    noobject_scale: TrainingOnly[float] = 1
    class_scale: TrainingOnly[float] = 1

    reorg: Inert[bool] = False

    @property
    def needs_objectness(self) -> bool:
        return self.softmax

    @property
    def max_scale(self) -> float:
        """There is no multi-scale training. Here `random` is about which box is responsible for a truth."""
        return 0

    def input_size_for(self, classes: int) -> int:
        return self.side**2 * (classes + self.num * (self.coords + 1))

    def classes_of_inputs(self, classes: int) -> list[int | None]:
        return [*list(range(classes)) * self.side**2, *[None] * self.input_size_for(0)]

    def prediction_count(self, shape: Shape) -> int:
        return self.side**2 * self.num

    def output_shape(self, *inputs: Shape) -> Shape:
        if inputs[0].size != (needed := self.input_size_for(self.classes)):
            sum_ = f"{self.side} x {self.side} x ({self.classes} classes + {self.num} x {self.coords + 1}) = {needed}"
            raise Fault(
                f"its input has {inputs[0].size} values, but [detection] needs {sum_}; write output={needed} before it",
                "classes",
            )
        return inputs[0]

    def faults(self, earlier: Sequence[Spec | None]) -> Iterable[Fault]:
        yield from super().faults(earlier)
        if self.coords != 4:
            yield Fault(f"coords={self.coords} is not a box; write coords=4", "coords", stops="decoding")
        if self.forced and self.num < 2:
            yield Fault(
                "forced=1 gives small objects to the second box, so it needs num=2 or more", "forced", "training"
            )

    def summary(self) -> str:
        return f"{self.classes} classes, {self.side}x{self.side} cells of {self.num} boxes"
