"""The chart of a run's loss and score."""

import math
from array import array
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import NDArray

from ..base.errors import DarknetError
from ..base.plotting import as_label, ignoring_missing_glyphs
from ..data.dataset import DatasetReader
from ..formats.atomic import atomic
from ..formats.outputs import require_not_input
from ..formats.sniff import MODEL_SUFFIXES
from ..formats.spreadsheet import Row
from .progress import LOSS_PARTS, updates_to_average

_COLUMNS = ("iteration", "max_batches", "loss", "average_loss", *LOSS_PARTS)
_NAMED_CLASSES, _DRAWN_CLASSES = 10, 200
_FORMATS = ("jpg", "jpeg", "pdf", "svg")  # any other suffix gets a PNG


def checked_chart(path: Path, dataset: DatasetReader) -> Path:
    """Refuse a path that belongs to something else, as when `--chart` is taken for a switch."""
    scored = []
    with suppress(DarknetError):  # without --map, a run does not need the validation list
        scored = dataset.pictures("valid") if path.exists() and dataset.has("valid") else []
    require_not_input(path, scored, "--chart")
    suffix = path.suffix.lower()
    if suffix in {*MODEL_SUFFIXES, ".state", ".csv", ".txt"} or (suffix[1:].isdigit() and path.exists()):
        raise DarknetError(f"--chart takes the name of a picture to write, such as chart.png, not {path}")
    return path


class Curves:
    """The chart's data, which is taken from the log's rows. A missing number is NaN.

    With `as_darknet`, the loss that is drawn is C's running average.
    """

    def __init__(self, classes: Sequence[str], as_darknet: bool) -> None:
        self._classes = classes
        self._as_darknet = as_darknet
        self._updates, self._scorings = array("d"), array("d")

    def add(self, row: Row, ap: Sequence[float | None]) -> None:
        self._updates.extend(_numbers(row.get(column) for column in _COLUMNS))
        if row["score"] is not None:
            self._scorings.extend(_numbers([row["iteration"], row["score"], *ap]))

    def draw(self, path: Path) -> None:
        """The loss with its parts on a log scale, and under it any validation scores."""
        iterations, ends, loss, average_loss, *parts = np.array(self._updates).reshape(-1, len(_COLUMNS)).T
        figure = Figure((9, 8 if self._scorings else 6), layout="constrained")
        axes, *below = figure.subplots(2 if self._scorings else 1, squeeze=False, sharex=True)[:, 0]
        if self._as_darknet:
            axes.plot(iterations, average_loss, color="black", label="average loss")
        else:
            axes.plot(_block_means(iterations), _block_means(loss), color="black", label="loss")
        for name, part in zip(("box", "objectness", "class"), parts, strict=True):
            if (is_known := ~np.isnan(part)).any():
                axes.plot(_block_means(iterations[is_known]), _block_means(part[is_known]), linewidth=1, label=name)
        axes.set(xlim=(0, np.nanmax(ends, initial=1)), ylabel="loss", yscale="log" if (loss > 0).any() else "linear")
        for each in below:
            self._draw_scores(each)
        for each in (axes, *below):
            each.grid(alpha=0.3, which="both")
            each.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
        figure.axes[-1].set_xlabel("iteration")
        with atomic(path) as scratch, ignoring_missing_glyphs():
            figure.savefig(scratch, format=suffix if (suffix := path.suffix[1:].lower()) in _FORMATS else "png")

    def _draw_scores(self, axes: Axes) -> None:
        """Of many classes, only the worst get a colour and a name."""
        table = np.array(self._scorings).reshape(-1, 2 + len(self._classes))
        iterations, score, ap = table[:, 0], 100 * table[:, 1], 100 * table[:, 2:]
        axes.plot(iterations, score, "o-", color="black", zorder=3, label=f"score (best {score.max():.1f})")
        worst_first = np.argsort(ap[-1], kind="stable")
        worst_first = worst_first[~np.isnan(ap).all(0)[worst_first]]  # without the classes that have no label
        for number in sorted(worst_first[:_NAMED_CLASSES]):
            axes.plot(iterations, ap[:, number], ".-", linewidth=1, label=as_label(self._classes[number]))
        if len(others := worst_first[_NAMED_CLASSES:_DRAWN_CLASSES]):
            axes.plot(iterations, ap[:, others], color="lightgrey", linewidth=0.5, zorder=1)
        axes.set(ylim=(-2, 102), ylabel="validation score and AP, %" if self._classes else "validation score, %")


def _numbers(values: Iterable[float | None]) -> list[float]:
    return [math.nan if value is None else value for value in values]


def _block_means(values: NDArray[np.float64]) -> NDArray[np.float64]:
    """The mean of each few updates in turn. Drawn at the middle of their iterations, these do not lag."""
    starts = np.arange(0, len(values), updates_to_average(len(values)))
    return np.add.reduceat(values, starts) / np.diff(starts, append=len(values))
