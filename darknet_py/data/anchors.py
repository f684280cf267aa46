"""Chooses anchors by k-means on the sizes of the labelled boxes (calc_anchors), and checks that the heads use them.

A YOLO head predicts a box's width and height as factors of an anchor's, so it learns more easily if some anchor is
already close to each true box. k-means finds k such sizes. Euclidean distance would let large boxes count for more than
small ones, so the distance is

    d(box, anchor) = 1 - IoU(box, anchor)

with both centred on the same point, so that only their shapes matter. See section 2 of the YOLO9000 paper, "Dimension
Clusters": https://arxiv.org/abs/1612.08242.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ..base.boxes import shape_iou
from ..base.errors import DarknetError, Report
from ..base.files import StrPath
from ..base.limits import checked_size
from ..base.types import Floats, Size
from ..model.graph import Graph
from ..sections.heads import AnchorHead, MaskedHead
from .dataset import is_importable
from .in_memory import open_any_dataset

_STARTS = 5
_MAX_ROUNDS = 1000
_LARGEST_GRID = 32  # a size up to this is a [region]'s grid, whose anchors need decimals (calc_anchors)


@dataclass(frozen=True)
class Anchors:
    """The anchors that k-means found, and how well they fit the boxes."""

    sizes: Floats  # (k, 2) of width and height, smallest area first
    average_iou: float  # of each box with its nearest anchor
    counters: list[int]  # the number of boxes of each class
    is_in_cells: bool  # whether the sizes are in grid cells, for a [region], and not in the input's pixels

    def pairs(self, whole: str = ".0f") -> str:
        """The sizes as a cfg writes them: "10,14, 23,27". `whole` is the format for sizes in pixels."""
        digits = ".4f" if self.is_in_cells else whole
        sizes = self.sizes if self.is_in_cells else self.sizes.clip(min=1)
        return ", ".join(f"{width:{digits}},{height:{digits}}" for width, height in sizes)

    def cfg_lines(self) -> Iterator[str]:
        yield f"anchors = {self.pairs()}"
        yield f"num = {len(self.sizes)}"
        yield f"counters_per_class = {', '.join(map(str, self.counters))}"


def find_anchors(data: StrPath, clusters: int, size: Size, seed: int = 0, pixels: str = "auto") -> Anchors:
    """Cluster the training boxes of a data set into `clusters` anchors, for an input or a grid of this `size`."""
    size = checked_size(size)
    report = Report()
    dataset = open_any_dataset(data, report, pixels)
    rows = dataset.read_boxes("train", None, check_pictures=False).rows
    report.raise_or_warn()
    rows = rows[(rows[:, 3:] > 0).all(1)]  # a row is class, x, y, width and height, relative to its picture
    sizes = rows[:, 3:] * np.array(size, np.float32)
    centres = cluster(sizes, clusters, seed, data)
    classes = len(dataset.listed_names()) if is_importable(data) else dataset.settings.number("classes", 0)
    counters = np.bincount(rows[:, 0].astype(int), minlength=classes)
    return Anchors(centres, average_iou(sizes, centres), counters.tolist(), size[0] <= _LARGEST_GRID)


def cluster(sizes: Floats, clusters: int, seed: int, origin: object) -> Floats:
    """The (k, 2) centres of the (n, 2) `sizes`, smallest area first.

    k-means can settle in a local optimum, so it runs from several random starts and the best result is kept.
    """
    distinct = np.unique(sizes, axis=0)
    if not 1 <= clusters <= len(distinct):
        raise DarknetError(f"cannot make {clusters} clusters of the {len(distinct)} different box sizes in {origin}")
    random = np.random.default_rng(seed)
    attempts = (_k_means(sizes, random.choice(distinct, clusters, replace=False)) for _ in range(_STARTS))
    best = max(attempts, key=lambda centres: average_iou(sizes, centres))
    return best[np.argsort(best.prod(1))]


def _k_means(sizes: Floats, centres: Floats) -> Floats:
    """Move the (k, 2) `centres`, in place, until they settle among the (n, 2) `sizes`.

    Each round assigns every box to the centre with which it has the highest IoU, and then moves each centre to the mean
    of its boxes. It ends when no box changes its cluster.
    """
    previous = None
    for _ in range(_MAX_ROUNDS):
        nearest = shape_iou(sizes[:, None], centres).argmax(1)
        if previous is not None and np.array_equal(previous, nearest):
            break
        for index in np.unique(nearest):
            centres[index] = sizes[nearest == index].mean(0, dtype=np.float64)
        previous = nearest
    return centres


def average_iou(sizes: Floats, centres: Floats) -> float:
    """The mean IoU of each box with its nearest centre."""
    return float(shape_iou(sizes[:, None], centres).max(1).mean())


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
        spec = head.spec
        if not isinstance(spec, MaskedHead):
            return np.ones_like(is_learned)
        ious = shape_iou(sizes[:, None], np.array([spec.anchor(index) for index in range(spec.num)], np.float32))
        mask = [index for index in spec.anchor_indices if 0 <= index < spec.num]
        is_learned |= np.isin(ious.argmax(1), mask) | (ious[:, mask] > spec.iou_thresh).any(1)
    return is_learned


def covering_masks(graph: Graph) -> dict[int, Sequence[int]]:
    """New masks, by the head's layer, with which every anchor is some head's. Heads that need no change are left out.

    yolov4-tiny's masks are 3,4,5 and 1,2,3. So a box whose best anchor is 0 is never learned, and 3 is used twice.
    """
    heads = {head.index: head.spec for head in graph.box_heads if isinstance(head.spec, MaskedHead)}
    finest_first = sorted(heads, key=lambda index: min(heads[index].anchor_indices))
    masks = {index: list(heads[index].anchor_indices) for index in finest_first}
    counts = {spec.num for spec in heads.values()}
    if len(counts) != 1:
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
