"""What `init` changes in the base cfg, so that it trains on a data set."""

import logging

import numpy as np

from ..base.errors import DarknetError, warn
from ..formats.cfg import Edits
from ..model import base_anchors
from ..model.graph import Graph, prediction_layers
from ..sections.heads.spec import AnchorHead
from ..sections.yolo.spec import MaskedHead
from .anchors import Anchors, average_iou, cluster
from .coverage import anchors_in_pixels, covering_masks, room_for_boxes
from .labelled import LabelledPictures

BATCH, _SUBDIVISIONS = 64, 16
_BATCHES_PER_CLASS, _FEWEST_BATCHES, _LONGEST_BURN_IN = 2000, 6000, 1000  # as in AlexeyAB's README and custom cfgs

_log = logging.getLogger("darknet_py")


def cfg_edits(graph: Graph, classes: int, train: LabelledPictures, fits_anchors: bool, seed: int) -> Edits:
    """A batch size, a schedule, and heads that predict this many classes and can learn every box."""
    edits = {graph.net_section.line: _net_edits(graph, classes, len(train))}
    feeders = {head.index: feeder for head, feeder in prediction_layers(graph)}
    masks, most = covering_masks(graph), room_for_boxes(graph, train)
    anchors = {"anchors": _fitted_anchors(graph, train, seed)} if fits_anchors else {}
    for head in graph.box_heads:
        if (feeder := feeders.get(head.index)) is None or not feeder.spec.width_key:
            raise DarknetError(f"{head} is not fed by one layer whose size init could set; edit this cfg by hand")
        own: dict[str, object] = {"classes": classes, "counters_per_class": None, "map": None, "tree": None, **anchors}
        width = head.spec.input_size_for(classes)
        if mask := masks.get(head.index):
            own["mask"], width = ",".join(map(str, mask)), width // len(head.spec.anchor_sizes) * len(mask)
            _log.info("%s gets mask=%s, so that every anchor has a head", head, own["mask"])
        own[base_anchors.KEY] = base_anchors.comment_for(head.spec) if mask or anchors else None
        if most > head.spec.max:
            own["max"] = most
        edits[head.section.line], edits[feeder.section.line] = own, {feeder.spec.width_key: width}
    return edits


def _net_edits(graph: Graph, classes: int, pictures: int) -> dict[str, object]:
    batches = max(_BATCHES_PER_CLASS * classes, pictures, _FEWEST_BATCHES)
    edits: dict[str, object] = {
        "batch": BATCH,
        "subdivisions": _SUBDIVISIONS,
        "max_batches": batches,
        "policy": "steps",
        "steps": f"{batches * 8 // 10},{batches * 9 // 10}",
        "scales": ".1,.1",
    }
    if graph.net.burn_in > _LONGEST_BURN_IN:
        edits["burn_in"] = _LONGEST_BURN_IN
    if graph.net.letter_box and graph.net.mosaic:
        warn("C Darknet refuses mosaic with letter_box, so the new cfg has mosaic=0; darknet-py trains with either")
        edits["mosaic"] = 0
    return edits


def _fitted_anchors(graph: Graph, train: LabelledPictures, seed: int) -> str:
    """A [yolo] head's anchors are in the input's pixels, and a [region]'s in the cells of its grid."""
    head = graph.box_heads[-1]
    if not isinstance(head.spec, AnchorHead) or any(other.spec.num != head.spec.num for other in graph.box_heads):
        raise DarknetError(f"{graph.file} has no one list of anchors to fit; leave out --fit-anchors")
    sizes = train.box_sizes(graph.size, graph.net.letter_box)
    before = average_iou(sizes, anchors_in_pixels(graph))
    if is_in_cells := not isinstance(head.spec, MaskedHead):
        sizes = sizes * np.divide((head.shape.width, head.shape.height), graph.size, dtype=np.float32)
    centres = cluster(sizes, head.spec.num, abs(seed), "the training pictures")
    fitted = Anchors(centres, average_iou(sizes, centres), [], is_in_cells)
    _log.info(
        "anchors %s fit the boxes with an IoU of %.0f%%, where the cfg's had %.0f%%",
        fitted.pairs(),
        100 * fitted.average_iou,
        100 * before,
    )
    return fitted.pairs()
