"""The keys of [yolo], the head of YOLOv3 and later, and of [Gaussian_yolo]."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Literal, Self

from ...formats.keys import Inert, Lenient, TrainingOnly
from ..convolutional.spec import Convolutional
from ..heads.spec import AnchorHead, NmsRule
from ..spec import Fault, Spec


@dataclass(frozen=True, kw_only=True)
class MaskedHead(AnchorHead):
    """A head that is one of several, each on a grid of another scale.

    Every head lists all of the network's anchors, in pixels of the input, and `mask` picks those that it predicts with.
    The finest grid usually takes the smallest anchors.
    """

    mask: tuple[int, ...] = ()
    scale_x_y: float = 1  # above 1, it lets a box's centre reach the edges of its cell
    nms_kind: Lenient[Literal["default", "greedynms", "diounms", "cornersnms"]] = "default"
    beta_nms: float = 0.6

    ignore_thresh: TrainingOnly[float] = 0.5  # a box with a higher IoU with some truth is not treated as background
    truth_thresh: TrainingOnly[float] = 1  # a box with a higher IoU with some truth is trained on that truth
    iou_thresh: TrainingOnly[float] = 1  # an anchor with a higher IoU with a truth learns it, besides the best anchor
    iou_thresh_kind: TrainingOnly[Literal["iou", "giou", "diou", "ciou"]] = "iou"
    iou_loss: TrainingOnly[Literal["mse", "iou", "giou", "diou", "ciou"]] = "mse"
    iou_normalizer: TrainingOnly[float] = 0.75
    obj_normalizer: TrainingOnly[float] = 1
    cls_normalizer: TrainingOnly[float] = 1
    delta_normalizer: TrainingOnly[float] = 1
    max_delta: TrainingOnly[float] = math.inf
    objectness_smooth: TrainingOnly[bool] = False
    label_smooth_eps: TrainingOnly[float] = 0
    counters_per_class: TrainingOnly[tuple[int, ...]] = ()

    @property
    def anchor_indices(self) -> Sequence[int]:
        return self.mask or range(self.num)

    @property
    def nms_rule(self) -> NmsRule:
        return NmsRule(self.nms_kind, self.beta_nms)

    @property
    def class_multipliers(self) -> tuple[float, ...]:
        """Each class's weight in the loss: the commonest class's count over its own (get_classes_multipliers)."""
        counts = [max(count, 1) for count in self.counters_per_class]
        most = max(counts, default=0)
        return tuple(min(most / count, self.max_delta) for count in counts) or (1,) * self.classes

    def without_own_keys(self) -> Self:
        """Blank the keys of decoding and of loading pictures, in which heads may differ and still share a loss."""
        return replace(self, mask=(), scale_x_y=1, max=1, jitter=0, resize=1, random=0)

    def faults(self, earlier: Sequence[Spec | None]) -> Iterable[Fault]:
        yield from super().faults(earlier)
        if (given := len(self.counters_per_class)) not in (0, self.classes):
            message = f"counters_per_class has {given} numbers for {self.classes} classes"
            yield Fault(f"{message}; `darknet-py anchors` prints the line", "counters_per_class", "training")


@dataclass(frozen=True, kw_only=True)
class Yolo(MaskedHead):
    """[yolo] predicts a box, an objectness and an independent probability for each class."""

    names = ("yolo",)
    forks = dict.fromkeys(["thresh"], "OpenCV's dnn, like darknet_py.dnn,")
    example = "[convolutional]\nfilters=14\nactivation=linear\n[yolo]\nclasses=2\nnum=2\nanchors=2,3,5,4"

    new_coords: bool = False  # Scaled-YOLOv4's decoding: a side is 4 * t ** 2 times the anchor's, and not exp(t) times

    focal_loss: TrainingOnly[bool] = False
    show_details: TrainingOnly[bool] = True

    # These feed the tracker of C's `detector demo`, not the detections.
    embedding_layer: Inert[int | None] = None
    track_history_size: Inert[int] = 5
    sim_thresh: Inert[float] = 0.8
    dets_for_track: Inert[int] = 1
    dets_for_show: Inert[int] = 1
    track_ciou_norm: Inert[float] = 0.01

    def faults(self, earlier: Sequence[Spec | None]) -> Iterable[Fault]:
        yield from super().faults(earlier)
        conv = earlier[-1] if earlier else None
        if self.new_coords and isinstance(conv, Convolutional) and conv.activation == "linear":
            message = "with new_coords=1 the head applies no logistic, so its scores are not probabilities"
            yield Fault(f"{message}; write activation=logistic", "activation", "nothing", len(earlier) - 1)


@dataclass(frozen=True, kw_only=True)
class GaussianYolo(MaskedHead):
    """[Gaussian_yolo] also predicts how uncertain each of a box's four numbers is, and lowers its score by that."""

    names = ("Gaussian_yolo",)
    example = "[convolutional]\nfilters=22\nactivation=linear\n[Gaussian_yolo]\nclasses=2\nnum=2\nanchors=2,3,5,4"

    yolo_point: Literal["center", "left_top", "right_bottom"] = "center"
    uc_normalizer: TrainingOnly[float] = 1

    @property
    def box_entries(self) -> int:
        """There are eight, since each of x, y, width and height is followed by its uncertainty."""
        return 8

    @property
    def to_centre(self) -> float:
        """The offset from the predicted point, which may be a corner, to the box's centre, as a share of its size."""
        return {"center": 0, "left_top": 0.5, "right_bottom": -0.5}[self.yolo_point]
