"""Whether a cfg's heads can learn every box of a data set: each needs an anchor, and a place among the `max`."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from ..base.types import Floats
from ..model.graph import Graph
from ..ops.iou import shape_iou
from ..sections.heads.spec import AnchorHead
from ..sections.yolo.spec import MaskedHead
from .labelled import LabelledPictures


def anchors_in_pixels(graph: Graph) -> Floats:
    """The last head's (num, 2) anchors in pixels of the input, although a [region] gives its own in cells."""
    head = graph.box_heads[-1]
    if not isinstance(head.spec, AnchorHead):
        return np.empty((0, 2), np.float32)
    anchors = np.array([head.spec.anchor(index) for index in range(head.spec.num)], np.float32)
    cell = np.divide(graph.size, (head.shape.width, head.shape.height), dtype=np.float32)
    return anchors if isinstance(head.spec, MaskedHead) else anchors * cell


def has_an_anchor(graph: Graph, sizes: Floats) -> NDArray[np.bool_]:
    """For (n, 2) box sizes in pixels, whether any head learns the box. The rule is that of `assign_anchors`."""
    is_learned = np.zeros(len(sizes), bool)
    for head in graph.box_heads:
        if not isinstance(spec := head.spec, MaskedHead):
            return np.ones_like(is_learned)
        ious = shape_iou(sizes[:, None], np.array([spec.anchor(index) for index in range(spec.num)], np.float32))
        mask = [index for index in spec.anchor_indices if 0 <= index < spec.num]
        is_learned |= np.isin(ious.argmax(1), mask) | (ious[:, mask] > spec.iou_thresh).any(1)
    return is_learned


def room_for_boxes(graph: Graph, train: LabelledPictures) -> int:
    """The `max` with which no box is dropped. A mosaic joins four pictures, and mixup two."""
    return int(np.diff(train.ends).max()) * (4 if graph.net.has_mosaic else 2 if graph.net.has_mixup else 1)


def covering_masks(graph: Graph) -> dict[int, Sequence[int]]:
    """New masks, by the head's layer, with which every anchor is some head's. Heads that need no change are left out.

    yolov4-tiny's masks are 3,4,5 and 1,2,3. So a box whose best anchor is 0 is never learned, and 3 is used twice.
    """
    heads = {head.index: head.spec for head in graph.box_heads if isinstance(head.spec, MaskedHead)}
    masks = {
        index: list(heads[index].anchor_indices)
        for index in sorted(heads, key=lambda at: min(heads[at].anchor_indices))
    }
    if len(counts := {spec.num for spec in heads.values()}) != 1:
        return {}
    [count] = counts
    unused = sorted(set(range(count)).difference(*masks.values()))
    if unused and sum(map(len, masks.values())) == count:  # each head keeps its width, so pretrained weights still fit
        anchors = iter(range(count))
        masks = {index: [next(anchors) for _ in mask] for index, mask in masks.items()}
    else:
        for anchor in unused:
            nearest = min(masks, key=lambda index: min(abs(anchor - other) for other in masks[index]))
            masks[nearest] = sorted([*masks[nearest], anchor])
    return {index: mask for index, mask in masks.items() if mask != list(heads[index].anchor_indices)}
