"""The page that `check --report` writes. It is among the trainer's modules since it shows their augmentation."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from ..base.errors import DarknetError, Problem, Report, muting
from ..data.anchors import anchors_in_pixels
from ..data.check import CheckedData
from ..data.dataset import LabelledPictures
from ..media.decoding import with_channels
from ..media.pictures import as_rgb
from ..reports.page import Boxes, Figure, as_label, chart, figure_of, write_page
from ..sections.heads import AnchorHead
from .augmentation import ClassificationSamples, DetectionSamples

_MOST_PROBLEMS = 300
_MOST_CLASSES = 300
_MOST_POINTS = 10_000
_MOST_COLOURS = 10
_SAMPLES = 9
_PICTURES_OF_A_PROBLEM = 3
_PICTURES_OF_ALL = 45
_PIXELS = 110_000  # of each picture
_USUAL_SIZE = 416, 416


def write_report(path: Path, data: CheckedData, report: Report, errors: Sequence[Problem]) -> None:
    problems = sorted(report.merged(), key=lambda problem: problem not in errors)
    boxed = next(iter(data.splits.values()), None)
    has_boxes = boxed is not None and boxed.rows[:, 3:].all(1).any()
    with muting():  # `check` has said what is doubtful about the pictures
        write_page(
            path,
            "check.html",
            data=data.path,
            cfg=data.graph and data.graph.file,
            splits=data.splits,
            class_count=len(data.names),
            errors=len(errors),
            warnings=len(problems) - len(errors),
            problems=list(_illustrated(problems[:_MOST_PROBLEMS], errors, data)),
            classes=_classes(data),
            charts=[_sizes_chart(data, boxed), _places_chart(boxed)] if boxed and has_boxes else [],
            samples=list(_samples(data)),
        )


def _classes(data: CheckedData) -> list[tuple[str, list[tuple[int, int]], float]]:
    """Each class, commonest first, with its labels and its pictures in each split, and the length of its bar."""
    counts = np.zeros((len(data.names), len(data.splits), 2), int)
    for index, split in enumerate(data.splits.values()):
        pairs = np.column_stack([split.rows[:, 0].astype(int), split.owners])
        for column, labels in enumerate((pairs[:, 0], np.unique(pairs, axis=0)[:, 0])):
            counts[:, index, column] = np.bincount(labels, minlength=len(counts))[: len(counts)]
    totals = counts[..., 0].sum(1)
    order = np.argsort(-totals, kind="stable")[:_MOST_CLASSES]
    return [(data.names[at], counts[at].tolist(), totals[at] / max(totals.max(), 1)) for at in order]


def _sizes_chart(data: CheckedData, pictures: LabelledPictures) -> tuple[str, str]:
    graph = data.graph if data.graph and data.graph.box_heads else None
    size = graph.size if graph else _USUAL_SIZE
    sizes = pictures.box_sizes(size, bool(graph and graph.net.letter_box))
    chosen = np.random.default_rng(0).permutation(np.flatnonzero(sizes.min(1) > 0))[:_MOST_POINTS]
    sizes = sizes[chosen]
    labels = pictures.rows[chosen, 0].astype(int)
    title = f"Sizes at an input of {size[0]}x{size[1]}"

    def draw(axes: Any) -> None:
        from matplotlib.ticker import LogLocator

        style = {"s": 9, "alpha": 0.5, "linewidths": 0}
        present = np.unique(labels)
        if len(present) > _MOST_COLOURS:
            axes.scatter(*sizes.T, label="boxes", **style)
        else:
            for label in present:
                axes.scatter(*sizes[labels == label].T, label=as_label(data.name(label)), **style)
        if graph:
            anchors = anchors_in_pixels(graph)
            heads = [head.spec for head in graph.box_heads if isinstance(head.spec, AnchorHead)]
            is_used = np.isin(range(len(anchors)), [index for head in heads for index in head.anchor_indices])
            for which, text, colour in [(is_used, "anchors", "black"), (~is_used, "unused anchors", "red")]:
                if which.any():
                    axes.scatter(*anchors[which].T, s=90, marker="X", color=colour, edgecolors="white", label=text)
        axes.set(title=title, xlabel="width in pixels", ylabel="height in pixels", xscale="log", yscale="log")
        for axis in (axes.xaxis, axes.yaxis):
            axis.set(major_locator=LogLocator(subs=(1, 2, 5)), major_formatter="{x:g}", minor_formatter="")
        axes.grid(alpha=0.3)

    return chart(draw), title


def _places_chart(pictures: LabelledPictures) -> tuple[str, str]:
    title = "Where the centres lie"
    rows = pictures.rows[pictures.rows[:, 3:].all(1)]

    def draw(axes: Any) -> None:
        *_, mesh = axes.hist2d(rows[:, 1], rows[:, 2], bins=20, range=[(0, 1), (0, 1)], cmap="Blues", vmin=0)
        axes.set(title=title, xlabel="share of the picture's width", ylabel="share of its height", ylim=(1, 0))
        axes.figure.colorbar(mesh, label="boxes")

    return chart(draw), title


def _illustrated(
    problems: Sequence[Problem], errors: Sequence[Problem], data: CheckedData
) -> Iterator[tuple[str, str, list[Figure]]]:
    """Each problem's kind, its text and its pictures. One in a label file has the picture of that name."""
    places = {
        picture: (split, index)
        for split in reversed(data.splits.values())
        for index, picture in enumerate(split.pictures)
    }
    by_name = {Path(picture).stem: picture for picture in places}
    left = _PICTURES_OF_ALL
    for problem in problems:
        own = by_name.get(Path(problem.file).stem) if problem.line else None
        figures: list[Figure] = []
        shown = [picture for picture in problem.pictures or [own or ""] if picture in places]
        for picture in shown[: min(_PICTURES_OF_A_PROBLEM, left)]:
            split, index = places[picture]
            rows = split.labels(index)
            is_marked = np.isin(range(split.ends[index], split.ends[index + 1]), problem.rows)
            groups = [
                _boxes("plain", rows[~is_marked], None if is_marked.any() else data),
                _boxes("marked", rows[is_marked], data),
            ]
            figures += filter(None, [figure_of(picture, picture, groups, _PIXELS)])
        left -= len(figures)
        yield "error" if problem in errors else "warning", str(problem), figures


def _samples(data: CheckedData) -> Iterator[Figure]:
    graph = data.graph
    train = data.splits.get("train")
    if not (graph and graph.heads and train) or Report(graph.problems).stopping("training"):
        return
    samples = (DetectionSamples if graph.box_heads else ClassificationSamples)(graph, train, as_darknet=data.as_darknet)
    for number in range(_SAMPLES):
        with suppress(DarknetError):  # an unreadable picture is among the problems
            pixels, truth, pictures = samples(graph.size, np.random.default_rng(number))
            caption = ", ".join(Path(picture).name for picture in pictures)
            groups = []
            if graph.box_heads:
                groups = [_boxes("plain", truth, data)]
            else:
                caption = f"{' and '.join(map(data.name, np.flatnonzero(truth)))}: {caption}"
            yield from filter(None, [figure_of(as_rgb(with_channels(pixels, 3)), caption, groups, _PIXELS)])


def _boxes(kind: str, rows: Any, named_by: CheckedData | None) -> Boxes:
    return Boxes(kind, rows[:, 1:], map(named_by.name, rows[:, 0].astype(int)) if named_by else ())
