"""Warnings of what keeps a run from learning, or its score from meaning anything, although every file is valid.

Whether a cfg's heads can learn every box of a data set: each needs an anchor, and a place among the `max`.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ..base.boxes import shape_iou
from ..base.errors import DarknetError, Report
from ..base.types import Floats
from ..model.graph import Graph
from ..sections.heads import AnchorHead, MaskedHead
from .dataset import DarknetDataset, LabelledPictures
from .pictures import content_keys, original_name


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


_SMALLEST_SIDE = 2  # pixels of the input
_SAME_BOX = 1e-4  # of the picture's sides


def warn_of_the_schedule(graph: Graph, report: Report) -> None:
    net, section = graph.net, graph.net_section
    if net.burn_in > net.max_batches / 2 > 0:
        report.warn(
            f"the warm-up takes {min(net.burn_in, net.max_batches):,} of the {net.max_batches:,} updates, in which "
            f"little is learned; write burn_in={min(net.max_batches // 10, 1000)}, or set the length with --epochs",
            section.file,
            section.line_of("burn_in"),
        )
    if net.subdivisions > net.batch > 1:
        report.warn(
            f"subdivisions={net.subdivisions} is more than batch={net.batch}, so an update takes {net.batch_size} "
            f"pictures one at a time, which batch norm needs several for; write subdivisions={max(net.batch // 4, 1)}",
            section.file,
            section.line_of("subdivisions"),
        )


def warn_of_the_data(
    dataset: DarknetDataset, graph: Graph | None, train: LabelledPictures, names: Sequence[str]
) -> None:
    """Each warning has a count, the fix, and the pictures that show it. Those about boxes need the cfg."""
    if dataset.report.stopping("loading"):
        return  # the counts would be of what could be read
    if graph and graph.box_heads:
        boxes = _Boxes(graph, train, names, dataset.origin("train"), dataset.report)
        boxes.warn_of_lacking_anchors()
        boxes.warn_of_too_many()
        boxes.warn_of_doubles()
        boxes.warn_of_tiny_ones()
    if not (graph and (graph.word_tree or any(head.spec.map for head in graph.box_heads))):
        _warn_of_absent_classes(train, names, dataset.origin("train"), dataset.report)
    with suppress(DarknetError):  # a run that is not scored needs no validation list
        if dataset.has("valid"):
            _warn_of_shared_pictures(dataset, train)


class _Boxes:
    """The training boxes, with their sizes at the network's input."""

    def __init__(
        self, graph: Graph, train: LabelledPictures, names: Sequence[str], origin: Path, report: Report
    ) -> None:
        self._graph, self._train, self._names, self._origin, self._report = graph, train, names, origin, report
        self._sizes = train.box_sizes(graph.size, graph.net.letter_box)
        self._is_real = self._sizes.min(1) > 0

    def warn_of_lacking_anchors(self) -> None:
        masks = covering_masks(self._graph)
        fixes = [f"mask={','.join(map(str, mask))} in layer {index}" for index, mask in masks.items()]
        fix = f"write {' and '.join(fixes)}, as init does" if fixes else "put every anchor in some head's mask"
        is_lost = self._is_real & ~has_an_anchor(self._graph, self._sizes)
        self._warn(is_lost, "are never learned, since no head uses their best anchor", fix)

    def warn_of_too_many(self) -> None:
        most, train = self._graph.box_heads[-1].spec.max, self._train
        is_dropped = np.arange(len(train.rows)) - train.ends[train.owners] >= most
        fix = f"write max={room_for_boxes(self._graph, train)} in each head"
        self._warn(is_dropped, f"are dropped, as their picture has more than max={most}", fix, by_class=False)

    def warn_of_doubles(self) -> None:
        keys = np.column_stack(
            [self._train.owners, self._train.rows[:, 0], (self._train.rows[:, 1:] / _SAME_BOX).round()]
        )
        is_double = self._is_real.copy()
        is_double[np.unique(keys, axis=0, return_index=True)[1]] = False
        self._warn(is_double, "repeat another of their picture, and so count twice", "delete the repeated lines")

    def warn_of_tiny_ones(self) -> None:
        width, height = self._graph.size
        fix = "train at a larger --size, or cut the pictures into tiles"
        is_tiny = self._is_real & (self._sizes.min(1) < _SMALLEST_SIDE)
        self._warn(is_tiny, f"are under {_SMALLEST_SIDE} pixels wide or high at {width}x{height}", fix)

    def _warn(self, is_affected: NDArray[np.bool_], fault: str, fix: str, by_class: bool = True) -> None:
        if not is_affected.any():
            return
        labels = self._train.rows[:, 0].astype(int)
        pictures = [self._train.pictures[index] for index in np.unique(self._train.owners[is_affected])]
        worst = int(np.bincount(labels[is_affected]).argmax())
        place = f"first in {pictures[0]}"
        if by_class:
            count = f"{(labels[is_affected] == worst).sum():,} of the {(labels == worst).sum():,}"
            place = f"{count} of {self._name(worst)}, and {place}"
        message = f"{is_affected.sum():,} of {len(labels):,} boxes {fault} ({place}); {fix}"
        self._report.warn(message, self._origin, pictures=pictures, rows=np.flatnonzero(is_affected).tolist())

    def _name(self, label: int) -> str:
        return self._names[label] if label < len(self._names) else f"class {label}"


def _warn_of_absent_classes(train: LabelledPictures, names: Sequence[str], origin: Path, report: Report) -> None:
    present = set(train.rows[:, 0].astype(int).tolist())
    if absent := [name for number, name in enumerate(names) if number not in present]:
        listed = ", ".join(absent[:10]) + (" and others" if absent[10:] else "")
        report.warn(
            f"{len(absent)} of {len(names)} classes have no example, so they cannot be learned: {listed}. "
            "Label some, or take them out",
            origin,
        )


def _warn_of_shared_pictures(dataset: DarknetDataset, train: LabelledPictures) -> None:
    """By their bytes, so that a copy under another name counts too."""
    quiet = replace(dataset, report=Report())  # the list's own faults are for whoever scores it to report
    valid = quiet.pictures("valid")
    keys = content_keys([*map(Path, train.pictures), *valid])
    learned = set(keys[: len(train)])
    if shared := [picture for picture, key in zip(valid, keys[len(train) :], strict=True) if key in learned]:
        dataset.report.warn(
            f"{len(shared):,} of its {len(valid):,} pictures are trained on too, such as {shared[0]}, so the score is "
            "too good; take them off one of the lists",
            quiet.origin("valid"),
            pictures=shared,
        )
    originals = {
        original_name(Path(picture)) for picture in train.pictures if original_name(Path(picture)) != Path(picture).stem
    }
    if akin := [picture for picture in set(valid) - set(shared) if original_name(picture) in originals]:
        dataset.report.warn(
            f"by their names, {len(akin):,} of its {len(valid):,} pictures have an augmented copy in training, such as "
            f"{min(akin)}, so the score may be too good; `init --valid 0.2` keeps such copies together",
            quiet.origin("valid"),
            pictures=sorted(akin),
        )
