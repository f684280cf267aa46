"""The sections that predict: [yolo], [Gaussian_yolo], [region] and [detection] for boxes, and [softmax] for classes.

Head             predicts boxes                             [detection], of YOLOv1
  AnchorHead     as changes to anchors                      [region], of YOLOv2
    MaskedHead   on one of several grids, each with a mask  [yolo] and [Gaussian_yolo]
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import field, replace
from typing import Annotated, ClassVar, Literal, NamedTuple, Self

from ..base import limits
from ..formats.cfg import ClassMap, Tree
from ..formats.keys import NOT_A_KEY, Between, Count, GpuOnly, Inert, Lenient, TrainingOnly, leading_float
from .convolutional import Convolutional
from .spec import Fault, Node, Shape, Spec

_USUAL_MAX_SCALE = 1.4  # what random=1 stands for
_GREEDY_EXPONENT = 0.6  # greedynms is not plain IoU (box_diou)
_MOST_EXTRA_ENTRIES = 4  # a 3D box adds a height, a depth and an angle's sine and cosine
_MISSING_ANCHOR_SIDE = 0.5  # make_yolo_layer
_YOLO_CUT_OFF = 0.2  # these two are the defaults of OpenCV 4's Darknet reader
_REGION_CUT_OFF = 0.001


class NmsRule(NamedTuple):
    """The keys nms_kind and beta_nms, which choose the kind of NMS. A head that lacks them has their defaults."""

    kind: str = "default"
    beta: float = 0.6

    @property
    def exponent(self) -> float | None:
        """The power of the distance penalty that NMS takes off the IoU, or None for plain IoU."""
        return {"greedynms": _GREEDY_EXPONENT, "diounms": self.beta}.get(self.kind)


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
        return bool(self.word_tree)

    def prediction_count(self, shape: Shape) -> int:
        """The number of boxes that the head predicts for one picture, given the shape of its input."""
        return len(self.anchor_sizes) * shape.height * shape.width

    def faults(self, earlier: Sequence[Spec | None]) -> Iterable[Fault]:
        first = next((spec for spec in earlier if isinstance(spec, Head)), self)
        if first.classes != self.classes:
            message = f"classes={self.classes} here, but classes={first.classes} in the first head"
            yield Fault(f"{message}; give every head the same classes and filters", "classes", stops="decoding")
        highest = max(self.map.classes) if self.map else 0
        if highest >= self.classes:
            yield Fault(f"the map names class {highest}, past classes={self.classes}", "map", "training")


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
        return self.input_size_for(self.classes)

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
        given = len(self.counters_per_class)
        if given not in (0, self.classes):
            message = f"counters_per_class has {given} numbers for {self.classes} classes"
            yield Fault(f"{message}; `darknet-py anchors` prints the line", "counters_per_class", "training")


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


class Region(AnchorHead):
    """[region] predicts all its boxes on one grid, and its anchors are measured in cells of that grid.

    With a `tree`, a box's class is chosen by one of three rules. By default it is AlexeyAB's: the deepest class whose
    probability is above 0.5. With `hier`, it is found by following the likeliest child for as long as the probability
    stays above that threshold. With `scored`, none is chosen, and each of the listed classes gets a score.
    """

    names = ("region",)
    example = "[convolutional]\nfilters=14\nactivation=linear\n[region]\nclasses=2\nnum=2\nanchors=1,2,3,2\nsoftmax=1"
    forks = {"background": "pjreddie's Darknet"}

    coords: Annotated[int, Between(4, limits.COUNT)] = 4
    softmax: bool = False
    classfix: int = 0
    tree: Tree | None = None

    # These two come from the caller's options, and no cfg can set them.
    hier: float | None = field(default=None, metadata=NOT_A_KEY)
    scored: tuple[int, ...] = field(default=(), metadata=NOT_A_KEY)

    thresh: TrainingOnly[float] = 0.5  # a box with a higher IoU with some truth is not treated as background
    rescore: TrainingOnly[bool] = False  # the objectness learns the box's IoU with its truth, and not 1
    bias_match: TrainingOnly[bool] = False  # a truth is matched by the anchors' shapes, and not by the predicted ones
    focal_loss: TrainingOnly[bool] = False
    coord_scale: TrainingOnly[float] = 1
    object_scale: TrainingOnly[float] = 1
    noobject_scale: TrainingOnly[float] = 1
    class_scale: TrainingOnly[float] = 1

    absolute: Inert[bool] = False
    log: Inert[bool] = False
    sqrt: Inert[bool] = False
    mask_scale: Inert[float] = 1

    @property
    def box_entries(self) -> int:
        return self.coords

    @property
    def needs_objectness(self) -> bool:
        return self.softmax or bool(self.tree)

    def faults(self, earlier: Sequence[Spec | None]) -> Iterable[Fault]:
        yield from super().faults(earlier)
        if self.coords != 4:
            message = f"coords={self.coords} is not a box, and C Darknet decodes it wrongly"
            yield Fault(f"{message}; use the code that trained this model", "coords", stops="decoding")
        if self.tree and len(self.tree) != self.classes:
            yield Fault(f"the tree has {len(self.tree)} classes, but classes={self.classes}; make them agree", "tree")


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
        needed = self.input_size_for(self.classes)
        if inputs[0].size != needed:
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


class Softmax(Spec):
    """Turns its input into probabilities: in `groups` equal parts, or for each group of siblings in a `tree`."""

    names = ("softmax", "soft")
    example = "[avgpool]\n[softmax]"
    predicts = "classes"

    groups: Count = 1
    temperature: Annotated[float, Between(1e-6, 1_000_000)] = 1
    tree: Tree | None = None
    spatial: GpuOnly = False
    stride: int = 1  # only lightNet reads it
    noloss: TrainingOnly[bool] = False

    def output_shape(self, *inputs: Shape) -> Shape:
        if self.stride > 1 and self.groups > 1:
            meaning = "makes the softmax one for each pixel in the fork lightNet, and AlexeyAB's Darknet ignores it"
            raise Fault(f"stride={self.stride} {meaning}; run this model in lightNet", "stride")
        if inputs[0].size % self.groups:
            raise Fault(f"groups={self.groups} must divide the {inputs[0].size} inputs", "groups")
        if self.tree and len(self.tree) != inputs[0].size:
            raise Fault(f"the tree has {len(self.tree)} classes, but there are {inputs[0].size} inputs", "tree")
        return inputs[0]


def cut_off(head: Node[Head]) -> float:
    """The score up to which OpenCV gives 0. It is the head's `thresh`, a key that C reads only to train [region]."""
    if entry := head.section.entries.get("thresh"):
        return leading_float(entry.value) or 0
    return _REGION_CUT_OFF if head.spec.names[0] == "region" else _YOLO_CUT_OFF
