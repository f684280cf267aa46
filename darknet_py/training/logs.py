"""A run's logs: the CSV file, the chart that is drawn from its rows, and TensorBoard."""

import math
import re
import time
from array import array
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import asdict
from functools import partial
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import NDArray

from ..base import limits
from ..base.errors import DarknetError, muting, option, warn
from ..base.file_kinds import MODEL_SUFFIXES, PICTURE_SUFFIXES, FileKind
from ..base.files import read_text, translating_os_errors
from ..base.outputs import atomic, copy_file, report_path, require_not_input, write_text
from ..data.dataset import DarknetDataset
from ..reports.page import as_label
from .options import LOSS_PARTS, Update, updates_to_average

_COLUMNS = ("iteration", "max_batches", "loss", "average_loss", "rate", "seconds", "seen", "score")
_CHARTED = ("iteration", "max_batches", "loss", "average_loss", *LOSS_PARTS)
_SECONDS_BETWEEN_CHARTS = 30
_NAMED_CLASSES = 10
_DRAWN_CLASSES = 200
_FORMATS = ("jpg", "jpeg", "pdf", "svg")  # any other suffix gets a PNG

Row = dict[str, float]  # by column. An empty cell is left out


class TrainingLog:
    """Writes a row of the CSV log for each update, and now and then draws the chart.

    A file that cannot be written, as while Excel holds it open, is only a warning. The log's rows wait for their turn.
    """

    def __init__(
        self,
        log_file: Path,
        chart: Path,
        iteration: int,
        *,
        own_chart: Path,
        classes: Sequence[str] | None = None,
        charts_cs_average: bool = False,
    ) -> None:
        """Open the log to continue after `iteration`. Later rows are dropped, as their updates will be done again.

        `own_chart` gets a PNG copy of the chart, which other runs may draw over.
        For a detector, `classes` are those that are scored, if any, and the log has the parts of the loss too.
        """
        self._log = log_file
        self._chart = chart
        self._own_chart = own_chart
        # A name loses the marks that a spreadsheet would take for separators.
        self._ap_columns = [
            re.sub(r'[\s,;"]+', " ", f"ap {number} {name}").strip() for number, name in enumerate(classes or ())
        ]
        self._classes = classes or ()
        self._charts_cs_average = charts_cs_average
        self._updates = array("d")  # the `_CHARTED` columns of each row in turn, with NaN for an empty cell
        self._scorings: list[list[float]] = []  # the iteration, the score and each class's AP
        self._drawn_at = time.monotonic()
        self._unwritten: list[str] = []
        self._has_header = False
        self._failing: set[Path] = set()

        kept = [row for row in read_log(log_file)[0] if row["iteration"] <= iteration]
        columns = [*_COLUMNS, *(() if classes is None else LOSS_PARTS), *self._ap_columns]
        self._columns = list(dict.fromkeys([*columns, *(column for row in kept for column in row)]))
        for row in kept:
            self._take(row)
        self._write(log_file, self._flush)

    def add(self, update: Update) -> None:
        """Log an update. The chart is redrawn for a new score, and otherwise ever less often as the log grows."""
        row = {name: value for name, value in asdict(update).items() if value is not None}
        self._take(row | dict(zip(self._ap_columns, update.ap or (), strict=False)))
        self._write(self._log, self._flush)
        interval = _SECONDS_BETWEEN_CHARTS * (1 + update.iteration / 50_000)
        if update.score is not None or time.monotonic() - self._drawn_at > interval:
            self.draw()

    def draw(self) -> None:
        self._write(self._own_chart, self._save_chart)
        can_copy = self._chart.suffix == ".png" and self._own_chart not in self._failing
        self._write(self._chart, partial(copy_file, self._own_chart) if can_copy else self._save_chart)
        self._drawn_at = time.monotonic()

    def _take(self, row: Row) -> None:
        self._updates.extend(_values(row, _CHARTED))
        if "score" in row:
            self._scorings.append(_values(row, ["iteration", "score", *self._ap_columns]))
        cells = ("" if math.isnan(value) else str(value).removesuffix(".0") for value in _values(row, self._columns))
        self._unwritten.append(",".join(cells) + "\r\n")

    def _flush(self, log_file: Path) -> None:
        if self._has_header and log_file.exists():
            with log_file.open("a", newline="") as file:
                file.writelines(self._unwritten)
        else:
            write_text(log_file, ",".join(self._columns) + "\r\n" + "".join(self._unwritten))
            self._has_header = True
        self._unwritten.clear()

    def _save_chart(self, path: Path) -> None:
        """The loss, and under it any validation scores."""
        figure = Figure((9, 8 if self._scorings else 6), layout="constrained")
        figure.subplots(2 if self._scorings else 1, sharex=True)
        _draw_losses(figure.axes[0], np.array(self._updates).reshape(-1, len(_CHARTED)), self._charts_cs_average)
        if self._scorings:
            _draw_scores(figure.axes[1], np.array(self._scorings), self._classes)
        for axes in figure.axes:
            axes.grid(alpha=0.3, which="both")
            axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
        figure.axes[-1].set_xlabel("iteration")
        suffix = path.suffix[1:].lower()
        with atomic(path) as scratch, muting():  # Matplotlib warns of each letter that its font lacks
            figure.savefig(scratch, format=suffix if suffix in _FORMATS else "png")

    def _write(self, path: Path, write: Callable[[Path], None]) -> None:
        """Write a file. Warn of a failure once, until a write succeeds."""
        try:
            with translating_os_errors(path, "write"):
                write(path)
        except DarknetError as error:
            if path not in self._failing:
                self._failing.add(path)
                warn(f"{error}. Training goes on, and will try this file again")
        else:
            self._failing.discard(path)


def read_log(log_file: Path) -> tuple[list[Row], bool]:
    """The rows of a log that are as we write them, and whether that is all. A spreadsheet may have saved it since."""
    if not (log_file.is_file() and log_file.stat().st_size):
        return [], True
    try:
        first, *lines = read_text(log_file, FileKind.LOG, limits.LIST_BYTES).lines or [""]
    except DarknetError:
        return [], False
    header = first.split(",")
    rows = []
    for line in lines:
        with suppress(ValueError):
            row = {column: float(cell) for column, cell in zip(header, line.split(","), strict=True) if cell}
            if "iteration" in row and all(abs(value) < 1e30 for value in row.values()):  # as the chart needs
                rows.append(row)
    return rows, len(set(header)) == len(header) and len(rows) == len([line for line in lines if line])


def _values(row: Row, columns: Sequence[str]) -> list[float]:
    return [row.get(column, math.nan) for column in columns]


def checked_chart(path: Path, dataset: DarknetDataset) -> Path:
    """Refuse a path that belongs to something else, as when `--chart` is taken for a switch."""
    scored = []
    with suppress(DarknetError):  # a run that is not scored does not need the validation list
        scored = dataset.pictures("valid") if path.exists() and dataset.has("valid") else []
    require_not_input(path, scored, option("chart"))
    suffix = path.suffix.lower()
    if suffix in {*MODEL_SUFFIXES, ".state", ".csv", ".txt"}:
        raise DarknetError(f"{option('chart')} takes the name of a picture to write, such as chart.png, not {path}")
    return path if suffix in PICTURE_SUFFIXES else report_path(path, [], option("chart"))


def _draw_losses(axes: Axes, updates: NDArray[np.float64], charts_cs_average: bool) -> None:
    iterations, ends, loss, average_loss, *parts = updates.T
    if charts_cs_average:
        axes.plot(iterations, average_loss, color="black", label="average loss")
    else:
        axes.plot(_block_means(iterations), _block_means(loss), color="black", label="loss")
    for name, part in zip(("box", "objectness", "class"), parts, strict=True):
        is_known = ~np.isnan(part)
        if is_known.any():
            axes.plot(_block_means(iterations[is_known]), _block_means(part[is_known]), linewidth=1, label=name)
    axes.set(xlim=(0, np.nanmax(ends, initial=1)), ylabel="loss", yscale="log" if (loss > 0).any() else "linear")


def _draw_scores(axes: Axes, scorings: NDArray[np.float64], classes: Sequence[str]) -> None:
    """Of many classes, only the worst get a colour and a name."""
    iterations = scorings[:, 0]
    score = 100 * scorings[:, 1]
    ap = 100 * scorings[:, 2:]
    axes.plot(iterations, score, "o-", color="black", zorder=3, label=f"score (best {score.max():.1f})")
    worst_first = np.argsort(ap[-1], kind="stable")
    worst_first = worst_first[~np.isnan(ap[:, worst_first]).all(0)]  # without the classes that have no label
    for number in sorted(worst_first[:_NAMED_CLASSES]):
        axes.plot(iterations, ap[:, number], ".-", linewidth=1, label=as_label(classes[number]))
    axes.plot(iterations, ap[:, worst_first[_NAMED_CLASSES:_DRAWN_CLASSES]], color="lightgrey", linewidth=0.5, zorder=1)
    axes.set(ylim=(-2, 102), ylabel="validation score and AP, %" if classes else "validation score, %")


def _block_means(values: NDArray[np.float64]) -> NDArray[np.float64]:
    """The mean of each few updates in turn. Drawn at the middle of their iterations, these do not lag."""
    starts = np.arange(0, len(values), updates_to_average(len(values)))
    return np.add.reduceat(values, starts) / np.diff(starts, append=len(values))


@contextmanager
def writing_tensorboard(folder: Path, first: int, classes: Sequence[str]) -> Iterator[Callable[[Update], None]]:
    """Give a function that logs an update. What the folder has for the updates after `first` is superseded."""
    from torch.utils.tensorboard.writer import SummaryWriter

    def add(update: Update) -> None:
        values = {"loss/total": update.loss, "rate": update.rate, "score": update.score}
        for part in LOSS_PARTS:
            values[f"loss/{part.removesuffix('_loss')}"] = getattr(update, part)
        for number, ap in enumerate(update.ap or ()):
            values[f"ap/{number} {classes[number]}"] = ap
        for tag, value in values.items():
            if value is not None and not math.isnan(value):
                writer.add_scalar(tag, value, update.iteration)

    with translating_os_errors(folder, "write"):
        writer = SummaryWriter(str(folder), purge_step=first + 1, flush_secs=10)
    with closing(writer):
        yield add
