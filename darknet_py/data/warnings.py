"""Warnings of what keeps a run from learning, or its score from meaning anything, although every file is valid."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ..base.errors import DarknetError, Report, option, some_of
from ..model.graph import Graph
from .anchors import covering_masks, has_an_anchor
from .dataset import DarknetDataset, LabelledPictures
from .pictures import files_in_both, original_name

_SMALLEST_SIDE = 2  # pixels of the input
_SAME_BOX = 1e-4  # of the picture's sides


def warn_of_the_schedule(graph: Graph, report: Report) -> None:
    net = graph.net
    section = graph.net_section
    if net.burn_in > net.max_batches / 2 > 0:
        report.warn(
            f"the warm-up takes {min(net.burn_in, net.max_batches):,} of the {net.max_batches:,} updates, in which "
            f"little is learned; write burn_in={min(net.max_batches // 10, 1000)}, or set the length with "
            + option("epochs"),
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
        _warn_of_the_boxes(graph, train, names, dataset.origin("train"), dataset.report)
    # A tree or a map has classes that no label names, and a frozen head keeps those that it knows.
    heads = graph.box_heads if graph else ()
    if not (graph and (graph.word_tree or any(head.spec.map or head.index < graph.frozen for head in heads))):
        _warn_of_absent_classes(train, names, dataset.origin("train"), dataset.report)
    with suppress(DarknetError):  # a run that is not scored needs no validation list
        if dataset.has("valid"):
            _warn_of_shared_pictures(dataset, train)


def _warn_of_the_boxes(
    graph: Graph, train: LabelledPictures, names: Sequence[str], origin: Path, report: Report
) -> None:
    """Warn of boxes that have no anchor, that are past `max`, that are doubled and that are too small to see."""
    labels = train.rows[:, 0].astype(int)
    sizes = train.box_sizes(graph.size, graph.net.letter_box)
    has_area = sizes.min(1) > 0

    def warn(is_affected: NDArray[np.bool_], fault: str, fix: str) -> None:
        if not is_affected.any():
            return
        pictures = [train.pictures[index] for index in np.unique(train.owners[is_affected])]
        worst = int(np.bincount(labels[is_affected]).argmax())
        name = names[worst] if worst < len(names) else f"class {worst}"
        share = f"{(labels[is_affected] == worst).sum():,} of the {(labels == worst).sum():,} of {name}"
        message = f"{is_affected.sum():,} of {len(labels):,} boxes {fault} ({share}, and first in {pictures[0]}); {fix}"
        report.warn(message, origin, pictures=pictures, rows=np.flatnonzero(is_affected).tolist())

    masks = [f"mask={','.join(map(str, mask))} in layer {index}" for index, mask in covering_masks(graph).items()]
    fix = f"write {' and '.join(masks)}, as init does" if masks else "put every anchor in some head's mask"
    warn(has_area & ~has_an_anchor(graph, sizes), "are never learned, since no head uses their best anchor", fix)

    most = graph.box_heads[-1].spec.max
    is_dropped = np.arange(len(labels)) - train.ends[train.owners] >= most
    pictures_in_a_sample = 4 if graph.net.has_mosaic else 2 if graph.net.has_mixup else 1
    fix = f"write max={np.diff(train.ends).max() * pictures_in_a_sample} in each head"
    warn(is_dropped, f"are dropped, as their picture has more than max={most}", fix)

    keys = np.column_stack([train.owners, labels, (train.rows[:, 1:] / _SAME_BOX).round()])
    is_double = has_area.copy()
    is_double[np.unique(keys, axis=0, return_index=True)[1]] = False
    warn(is_double, "repeat another of their picture, and so count twice", "delete the repeated lines")

    width, height = graph.size
    is_tiny = has_area & (sizes.min(1) < _SMALLEST_SIDE)
    fix = f"train at a larger {option('size')}, or cut the pictures into tiles"
    warn(is_tiny, f"are under {_SMALLEST_SIDE} pixels wide or high at {width}x{height}", fix)


def _warn_of_absent_classes(train: LabelledPictures, names: Sequence[str], origin: Path, report: Report) -> None:
    present = set(train.rows[:, 0].astype(int).tolist())
    if absent := [name for number, name in enumerate(names) if number not in present]:
        message = f"{len(absent)} of {len(names)} classes have no example, so they cannot be learned"
        report.warn(f"{message}: {some_of(absent)}. Label some, or take them out", origin)


def _warn_of_shared_pictures(dataset: DarknetDataset, train: LabelledPictures) -> None:
    """Pictures are compared by their bytes, so that a copy under another name counts too."""
    quiet = replace(dataset, report=Report())  # the list's own faults are for whoever scores it to report
    valid = quiet.pictures("valid")
    trained_on = list(map(Path, train.pictures))
    learned = files_in_both(trained_on, valid)
    if shared := [picture for picture in valid if picture in learned]:
        dataset.report.warn(
            f"{len(shared):,} of its {len(valid):,} pictures are trained on too, such as {shared[0]}, so the score is "
            "too good; take them off one of the lists",
            quiet.origin("valid"),
            pictures=shared,
        )
    originals = {original_name(picture) for picture in trained_on if original_name(picture) != picture.stem}
    if akin := [picture for picture in set(valid) - learned if original_name(picture) in originals]:
        dataset.report.warn(
            f"by their names, {len(akin):,} of its {len(valid):,} pictures have an augmented copy in training, such as "
            f"{min(akin)}, so the score may be too good; `darknet-py init --valid 0.2` keeps such copies together",
            quiet.origin("valid"),
            pictures=sorted(akin),
        )
