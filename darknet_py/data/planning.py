"""The planner: a few rules that choose how to fine-tune a model on a data set. `init` and `train` both use it.

A cfg's own recipe is for days on a GPU. These rules are for minutes, on a few hundred pictures, from weights that find
objects already. Each gives its reason. docs/training.md has the scores that they reach.
"""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import takewhile
from typing import Any

import numpy as np

from ..base.errors import DarknetError, counted, log, option
from ..base.types import Floats, Size
from ..model import transfer
from ..model.graph import TILE_KEY, Graph, prediction_layers
from ..sections.convolutional import Convolutional
from ..sections.heads import AnchorHead, MaskedHead, Yolo
from .anchors import Anchors, anchors_in_pixels, average_iou, cluster, covering_masks
from .dataset import LabelledPictures

# Sizes are in pixels of the network's input.
_CELLS_FOR_AN_OBJECT = 1.75  # of the finest grid, which makes 28 pixels in yolov4-tiny
_SMALLEST_INPUT = 256
_LARGEST_INPUT = 2560
_MOST_ENLARGED = 2.5
_SMALLEST_CROP = 192
_TILE_INPUT = 1280
_CLASSIFIER_INPUT = 224

_LAYERS_IN_A_HEAD = 3

_RATE = 0.001
_MANY_BOXES = 1000
_EPOCHS = 100
_FEWEST_UPDATES = 2000
_MOST_UPDATES = 20_000

_SIDED_WORDS = {"left", "right"}
_DIGITS = {"zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"}
_CLASSIFIER_HEAD = "\n[avgpool]\n\n[convolutional]\nfilters=1\nsize=1\nstride=1\nactivation=linear\n\n[softmax]\n"


@dataclass(frozen=True)
class Situation:
    """What the planner knows besides the data."""

    is_short: bool = False  # whether there are only minutes, on a CPU
    is_on_a_gpu: bool = False
    is_pretrained: bool = True
    keeps_old_classes: bool = False  # whether the model is to go on finding classes that the data set does not show
    size: Size | None = None  # the user's own choice
    tile: int | None = None  # the side of the tiles that the pictures were cut into


@dataclass(frozen=True)
class Plan:
    """`graph` has all that C's keys can say. `freeze` and `crop` are the options of `train` for the rest."""

    graph: Graph
    freeze: int
    crop: Size | None = None
    copies: Mapping[int, int] = field(default_factory=dict)  # for each layer of any added heads, its original
    backbone: int | None = None  # for a classifier that is made of a detector, how many layers it takes from that

    def lines(self, pictures: int) -> Iterator[str]:
        net = self.graph.net
        size = "{}x{}".format(*self.graph.size)
        crops = ", in crops of {}x{}".format(*self.crop) if self.crop and self.crop != self.graph.size else ""
        yield f"input: {size}{crops}, {'with' if net.flip else 'without'} mirrored pictures"
        if side := self.graph.tile:
            yield f"the pictures are cut into tiles of {side}x{side}, for training and for detecting"
        optimiser = "Adam" if net.adam else "SGD"
        frozen = counted(self.freeze, "layer")
        yield f"{optimiser} at a rate of {net.learning_rate:g}, batches of {net.batch}, and {frozen} frozen"
        if self.copies and self.freeze > max(self.copies.values()):
            yield "the model stays as it is, to keep the named classes that have no labels; new heads learn the others"
        epochs = net.max_batches * net.batch / (pictures * _crops_in_a_picture(self.graph, self.crop))
        yield f"length: {net.max_batches:,} updates, or {epochs:.3g} times the {pictures:,} training pictures"


def make_plan(base: Graph, train: LabelledPictures, names: Sequence[str], situation: Situation) -> Plan:
    """Plan for a model like `base`. Labels with no boxes are a classifier's."""
    if not train.rows[:, 1:].any():
        return _plan_classifier(base, train, names, situation)
    if not base.box_heads:
        raise DarknetError(f"{base.file} is not a detector, but the data set has boxes; take a cfg such as yolov4-tiny")
    graph = base.resized(situation.size) if situation.size else _resized(base, _input_size(base, train, situation))
    crop = _resized(graph, _crop_size(graph, train)).size
    # Small batches give more updates for the time. A GPU takes a larger one at no more cost.
    batch = 16 if situation.is_on_a_gpu else 4
    net = _net_keys(graph, batch, len(train) * _crops_in_a_picture(graph, crop), names)
    net[TILE_KEY] = situation.tile
    if situation.is_pretrained:  # a few boxes are soon learned by heart, and a high rate then undoes what was known
        net["learning_rate"] = round(_RATE * min(max(math.sqrt(len(train.rows) / _MANY_BOXES), 0.2), 1), 4)
    edits = {graph.net_section.line: net, **_head_edits(graph, len(names), train)}
    plan = Plan(graph.edited(edits), _frozen_layers(graph, situation), crop)
    return _with_added_heads(plan) if situation.keeps_old_classes else plan


def _with_added_heads(plan: Plan) -> Plan:
    """Freeze the whole model, and let a copy of each head, with its last convolutions, learn the labelled classes.

    A model forgets the classes that its pictures do not show. It does so even with a frozen backbone, and with its own
    detections as labels. A model that does not change forgets nothing.
    """
    graph = plan.graph
    lines = [graph.cfg_text(), "# ---- Heads for the classes that were added ----"]
    copies = {}
    index = len(graph.nodes)
    latest = {(head.shape.grid, *head.spec.anchor_sizes): head for head in graph.box_heads}  # some may be copies
    for head in latest.values():
        before = graph.nodes[max(head.index - _LAYERS_IN_A_HEAD, 1) : head.index]
        branch = [*takewhile(lambda node: isinstance(node.spec, Convolutional), before[::-1])][::-1]
        lines += ["", "[route]", f"layers={head.index - len(branch) - 1}"]
        for node in [*branch, head]:
            index += 1
            lines += [
                "",
                f"[{node.section.name}]",
                *(f"{each.key}={each.value}" for each in node.section.entries.values()),
            ]
            copies[index] = node.index
        index += 1
    return replace(plan, graph=graph.rewritten("\n".join(lines)), freeze=len(graph.nodes), copies=copies)


def _input_size(base: Graph, train: LabelledPictures, situation: Situation) -> Size:
    """Small objects decide the size. Pictures keep their usual proportions, and are scaled until those can be seen.

    A short run takes a smaller size than the cfg's if the objects allow, since it then sees more pictures.
    """
    assert train.sizes is not None
    usual = np.median(train.sizes, axis=0)
    least = min(math.sqrt(math.prod(base.size)), _SMALLEST_INPUT if situation.is_short else math.inf)
    scale = min(_scale_for_small_objects(base, train), _MOST_ENLARGED, _LARGEST_INPUT / usual.max())
    width, height = usual * max(scale, least / math.sqrt(usual.prod()))
    if situation.keeps_old_classes and width * height < 4 * math.prod(base.size):  # at which they were learned
        return base.size
    return _in_steps(base, width), _in_steps(base, height)


def _scale_for_small_objects(base: Graph, train: LabelledPictures) -> float:
    """The factor on a usual picture with which four fifths of the objects span more than a cell or so."""
    assert train.sizes is not None
    stride = min(base.size[0] / head.shape.width for head in base.box_heads)
    sides = np.sqrt((train.rows[:, 3:] * np.median(train.sizes, axis=0)).prod(1))
    return _CELLS_FOR_AN_OBJECT * stride / max(_quantile(sides, train, 0.2), 1)


def tile_side(base: Graph, train: LabelledPictures) -> int | None:
    """If huge pictures would need a far larger input than the largest, the side of the tiles to cut them into.

    Tiles are the last resort. They take longer to detect in, C has none, and objects of a dozen pixels are learned too.
    """
    assert train.sizes is not None
    longest = np.median(train.sizes, axis=0).max()
    if not (base.box_heads and train.rows[:, 1:].any() and longest > _LARGEST_INPUT):
        return None
    scale = min(_scale_for_small_objects(base, train), _MOST_ENLARGED)
    return round(_TILE_INPUT / scale / 32) * 32 if scale * longest > 2.5 * _LARGEST_INPUT else None


def _crop_size(graph: Graph, train: LabelledPictures) -> Size:
    """An update's cost follows its pixels, and most of a large picture is background. So train on crops of it.

    A crop is half as large again as nearly any object. If that would save little, the picture stays whole.
    """
    longest = train.box_sizes(graph.size, graph.net.letter_box).max(1)
    side = _in_steps(graph, max(1.5 * _quantile(longest, train, 0.9), _SMALLEST_CROP))
    crop = min(side, graph.size[0]), min(side, graph.size[1])
    return crop if math.prod(crop) < 0.7 * math.prod(graph.size) else graph.size


def _crops_in_a_picture(graph: Graph, crop: Size | None) -> float:
    return math.prod(graph.size) / math.prod(crop or graph.size)


def _quantile(values: Floats, train: LabelledPictures, share: float) -> float:
    """Each class counts the same, as it does in the mAP. A class with only a few boxes counts for less."""
    classes = train.rows[:, 0].astype(int)
    order = np.argsort(values)
    weights = np.cumsum(1 / np.bincount(classes).clip(min=10)[classes[order]])
    return float(values[order][np.searchsorted(weights, share * weights[-1])])


def _net_keys(graph: Graph, batch: int, samples: float, names: Sequence[str]) -> dict[str, object]:
    """Adam learns a new head in far fewer updates than SGD. Its rate warms up briefly, and falls along a cosine.

    Augmentation is light, since heavy augmentation pays only in long runs. Colour may be what tells classes apart.
    """
    updates = int(np.clip(round(_EPOCHS * samples / batch, -2), _FEWEST_UPDATES, _MOST_UPDATES))
    keys: dict[str, object] = {
        "batch": batch, "subdivisions": 1, "adam": 1, "decay": 0, "learning_rate": _RATE,
        "max_batches": updates, "policy": "sgdr", "burn_in": updates // 20, "power": 1,
        "hue": 0.03, "saturation": 1.3, "exposure": 1.3, "flip": int(not _is_sided(names)),
    }  # fmt: skip
    to_delete = ["steps", "scales", "sgdr_cycle", "mosaic", "mixup", "cutmix", "ema_alpha", "adversarial_lr"]
    return keys | dict.fromkeys(to_delete)


def _is_sided(names: Sequence[str]) -> bool:
    """A mirror makes left of right, and nonsense of letters and digits."""
    words = [{word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[^\W\d_]+|\d+", name)} for name in names]
    are_signs = [any(map(_is_a_sign, each)) for each in words]
    return any(each & _SIDED_WORDS for each in words) or sum(are_signs) >= max(len(names) / 2, 2)


def _is_a_sign(word: str) -> bool:
    """One Chinese character is a word, and has no lower case."""
    return (len(word) == 1 and word.islower()) or word.isdecimal() or word in _DIGITS


def _frozen_layers(graph: Graph, situation: Situation) -> int:
    """The first layers, down to a stride of 8, cost the most and have the least to learn."""
    if not situation.is_pretrained:
        return 0
    backbone = graph.nodes[: transfer.backbone_length(graph)]
    coarse = (node.index + 1 for node in backbone if 8 * node.shape.width <= graph.size[0])
    return next(coarse, 0)


def _head_edits(graph: Graph, classes: int, train: LabelledPictures) -> dict[int, dict[str, Any]]:
    """The heads keep their anchors, since their weights are for those. It is the input's size that suits the objects.

    Each box teaches every anchor that is roughly like it, and the squared error teaches boxes faster than an IoU does.
    """
    edits = _edits_for_classes(graph, classes)
    for head in graph.box_heads:
        own = edits[head.section.line]
        own |= {"jitter": 0.1, "counters_per_class": None}
        if isinstance(head.spec, AnchorHead):
            own |= {"random": 0, "max": max(head.spec.max, int(np.diff(train.ends).max()))}
        if isinstance(head.spec, MaskedHead):
            own |= {"resize": 1.3, "iou_thresh": 0.2, "ignore_thresh": 0.5, **_without_unused_anchors(graph, head.spec)}
        if type(head.spec) is Yolo and not head.spec.new_coords:
            own |= {"iou_loss": "mse", "iou_normalizer": 1}
    return edits


def _without_unused_anchors(graph: Graph, spec: MaskedHead) -> dict[str, object]:
    """A box whose best anchor no head uses is never learned. yolov4-tiny has such an anchor for its smallest boxes."""
    if not covering_masks(graph):
        return {}
    masks = (head.spec.anchor_indices for head in graph.box_heads if isinstance(head.spec, MaskedHead))
    used = sorted({index for mask in masks for index in mask})
    anchors = ", ".join("{:g},{:g}".format(*spec.anchor(index)) for index in used)
    return {"num": len(used), "anchors": anchors, "mask": ",".join(str(used.index(at)) for at in spec.anchor_indices)}


def _edits_for_classes(graph: Graph, classes: int) -> dict[int, dict[str, Any]]:
    """Give the heads this many classes, and the layers that feed them as many outputs as that takes."""
    feeders = {head.index: feeder for head, feeder in prediction_layers(graph)}
    edits: dict[int, dict[str, Any]] = {}
    for head in graph.heads:
        feeder = feeders.get(head.index)
        if feeder is None or not feeder.spec.width_key:
            raise DarknetError(f"{head} is not fed by one layer whose size could be set; edit this cfg by hand")
        edits[head.section.line] = {"tree": None} | ({"classes": classes, "map": None} if graph.box_heads else {})
        width = head.spec.input_size_for(classes) if graph.box_heads else classes
        edits[feeder.section.line] = {feeder.spec.width_key: width}
    return edits


def _plan_classifier(base: Graph, train: LabelledPictures, names: Sequence[str], situation: Situation) -> Plan:
    """A detector gives its backbone, on whose averaged features a new layer scores the classes.

    Crops show nearly the whole picture, as the centre crop does that a classifier is run on.
    """
    layers = transfer.backbone_length(base) if base.box_heads else None
    if layers:
        text = base.cfg_text().split("\n")
        end = base.edited({}).sections[layers + 1].line - 1
        backbone = re.sub(r"(\n\s*([#;].*)?)*\Z", "\n", "\n".join(text[:end]))
        base = _resized(base.rewritten(backbone + _CLASSIFIER_HEAD), (min(_CLASSIFIER_INPUT, *base.size),) * 2)
    graph = base.resized(situation.size or base.size)
    net = _net_keys(graph, 64 if situation.is_on_a_gpu else 16, len(train), names)
    net |= {"learning_rate": _RATE / 2, "min_crop": graph.size[0], "max_crop": round(1.3 * graph.size[0])}
    net |= {"angle": 7, "aspect": 0.9, "letter_box": None}
    edits = {graph.net_section.line: net, **_edits_for_classes(graph, len(names))}
    return Plan(graph.edited(edits), _frozen_layers(graph, situation), backbone=layers)


def with_fitted_anchors(plan: Plan, base: Graph, train: LabelledPictures, seed: int) -> Plan:
    """The plan with anchors from k-means, in masks that use them all. They suit heads that are learned from nothing.

    A [yolo] head's anchors are in the input's pixels, and a [region]'s in the cells of its grid.
    """
    graph = plan.graph
    last = graph.box_heads[-1] if graph.box_heads else None
    if not last or not isinstance(last.spec, AnchorHead) or len({head.spec.num for head in base.box_heads}) > 1:
        raise DarknetError(f"{base.file} has no one list of anchors to fit; leave out {option('fit_anchors')}")
    sizes = train.box_sizes(graph.size, graph.net.letter_box)
    before = average_iou(sizes, anchors_in_pixels(graph))
    is_in_cells = not isinstance(last.spec, MaskedHead)
    if is_in_cells:
        sizes = sizes * np.divide((last.shape.width, last.shape.height), graph.size, dtype=np.float32)
    count = base.box_heads[-1].spec.num
    centres = cluster(sizes, count, abs(seed), "the training pictures")
    fitted = Anchors(centres, average_iou(sizes, centres), [], is_in_cells)
    message = "anchors %s fit the boxes with an IoU of %.0f%%, where the cfg's had %.0f%%"
    log.info(message, fitted.pairs(), 100 * fitted.average_iou, 100 * before)

    masks = covering_masks(base)
    edits: dict[int, dict[str, object]] = {}
    for (head, feeder), old in zip(prediction_layers(graph), base.box_heads, strict=True):
        own = {"anchors": fitted.pairs(), "num": count}
        own[transfer.BASE_ANCHORS_KEY] = transfer.base_anchors_comment(old.spec)
        if masks and isinstance(old.spec, MaskedHead):
            mask = masks.get(old.index) or old.spec.anchor_indices
            own["mask"] = ",".join(map(str, mask))
            edits[feeder.section.line] = {str(feeder.spec.width_key): last.spec.entries * len(mask)}
        edits[head.section.line] = own
    return replace(plan, graph=graph.edited(edits))


def _in_steps(graph: Graph, side: float) -> int:
    """A side that the network can halve as often as it does."""
    step = max((graph.size[0] // head.shape.width for head in graph.box_heads), default=1)
    return max(round(side / step), 1) * step


def _resized(graph: Graph, size: Size) -> Graph:
    """A network with a fully connected layer, such as YOLOv1, keeps its one size."""
    with suppress(DarknetError):
        return graph.resized(size)
    return graph
