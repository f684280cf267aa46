"""A run's CSV log and its chart.

The chart of a run's loss and score.

A run's numbers for TensorBoard.

Reads a CSV file of numbers that we wrote, and that a spreadsheet may have saved since.
"""

import csv
import logging
import math
import re
import shutil
import time
from array import array
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import asdict
from itertools import count
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import NDArray

from ..base import limits
from ..base.errors import DarknetError, warn
from ..base.file_kinds import MODEL_SUFFIXES, FileKind
from ..base.files import read_text, translating_os_errors
from ..base.outputs import atomic, require_not_input
from ..data.dataset import DarknetDataset
from ..reports.charts import as_label, ignoring_missing_glyphs
from .options import LOSS_PARTS, Update, updates_to_average

Row = dict[str, float | None]

_GROUPED = re.compile(r"-?[1-9]\d{0,2}(?P<mark>[.,'\s])\d{3}((?P=mark)\d{3})*(?P<decimals>[.,]\d+)?")  # as 1,234.5 is


def read_numbers(
    path: Path, columns: Sequence[str], optional: Sequence[str] = (), counts: Collection[str] = ()
) -> tuple[list[Row], bool]:
    """The rows that have these columns, with None for an empty cell, and whether that is all that the file holds.

    An `optional` column that the file lacks is None in every row. Each line has its own separator, since we
    may have added lines with commas under a spreadsheet's semicolons. The columns of `counts` hold whole numbers, so
    1,000 there is a thousand, and elsewhere it is one.
    """
    lines = read_text(path, FileKind.LOG, limits.LIST_BYTES).lines
    header, rows, is_all = list(columns), [], True
    for number, line in enumerate(lines, start=1):
        try:
            cells = _cells(line)
            if not any(cells) or line.startswith("sep="):
                continue
            if set(columns) <= set(cells):
                header, is_all = cells, is_all and set(cells) <= {*columns, *optional} and len(set(cells)) == len(cells)
                continue
            named = dict(zip(header, cells, strict=True))
            rows.append({column: _number(named.get(column, ""), column in counts) for column in (*columns, *optional)})
        except (ValueError, csv.Error):
            is_all = is_all and number == len(lines)  # a kill may cut the last line short
    return rows, is_all


def _cells(line: str) -> list[str]:
    separator = next((each for each in ";\t" if each in line), ",")
    return [cell.strip() for cell in next(csv.reader([line], delimiter=separator))]


def _number(cell: str, is_count: bool) -> float | None:
    grouped = _GROUPED.fullmatch(cell)
    if grouped and (is_count or grouped["decimals"] or grouped["mark"] not in ".,"):
        cell = cell.replace(grouped["mark"], "")
    number = float(cell.replace(",", ".")) if cell else None
    if number is not None and not abs(number) < 1e30:
        raise ValueError(f"{cell} is no number that a run would log")
    return number


_CHARTED = ("iteration", "max_batches", "loss", "average_loss", *LOSS_PARTS)
_NAMED_CLASSES, _DRAWN_CLASSES = 10, 200
_FORMATS = ("jpg", "jpeg", "pdf", "svg")  # any other suffix gets a PNG


def checked_chart(path: Path, dataset: DarknetDataset) -> Path:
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
        self._updates.extend(_numbers(row.get(column) for column in _CHARTED))
        if row["score"] is not None:
            self._scorings.extend(_numbers([row["iteration"], row["score"], *ap]))

    def draw(self, path: Path) -> None:
        """The loss with its parts on a log scale, and under it any validation scores."""
        iterations, ends, loss, average_loss, *parts = np.array(self._updates).reshape(-1, len(_CHARTED)).T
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


_SECONDS_BETWEEN_CHARTS = 30
_COLUMNS = ("iteration", "max_batches", "loss", "average_loss", "rate", "seconds", "seen", "score")

_log = logging.getLogger("darknet_py")


class TrainingLogger:
    """Writes a row of the CSV log for each update, and now and then draws the chart.

    A file that cannot be written, as while Excel holds it open, is only a warning. The log's rows wait for their turn.
    """

    def __init__(
        self,
        log: Path,
        chart: Path,
        iteration: int,
        *,
        is_same_run: bool,
        classes: Sequence[str] | None = None,
        as_darknet: bool = False,
    ) -> None:
        """Open the log to continue after `iteration`. Later rows are dropped, as their updates will be done again.

        The old log is kept under another name if it holds anything else, or if the dropped rows are another run's.
        For a detector, `classes` are those that are scored, if any, and the log has the parts of the loss too.
        """
        self._log, self._chart = log, chart
        self._drawn_at = time.monotonic()
        # A name loses the marks that a spreadsheet would take for separators.
        self._ap_columns = [
            re.sub(r'[\s,;"]+', " ", f"ap {number} {name}").strip() for number, name in enumerate(classes or ())
        ]
        self._columns = [*_COLUMNS, *(() if classes is None else LOSS_PARTS), *self._ap_columns]
        self._curves = Curves(classes or (), as_darknet)
        self._unwritten: list[str] = []
        self._failing: set[Path] = set()
        rows, is_understood = _read(log, self._columns)
        kept = [row for row in rows if (row["iteration"] or math.inf) <= iteration]
        for row in kept:
            self._take(row)
        self._needs_copy = not is_understood or (len(kept) < len(rows) and not is_same_run)
        self._is_started = False
        self.followers: list[Callable[[Update], None]] = []  # other logs, such as TensorBoard's
        self._flush()

    def add(self, update: Update) -> None:
        """Log an update. The chart is redrawn for a new score, and otherwise ever less often as the log grows."""
        ap = zip(self._ap_columns, update.ap or (), strict=False)
        self._take(asdict(update) | {column: value for column, value in ap if not math.isnan(value)})
        self._flush()
        for follower in self.followers:
            follower(update)
        interval = _SECONDS_BETWEEN_CHARTS * (1 + update.iteration / 50_000)
        if update.score is not None or time.monotonic() - self._drawn_at > interval:
            self.draw()

    def draw(self) -> None:
        with self._only_warning(self._chart):
            self._curves.draw(self._chart)
        self._drawn_at = time.monotonic()

    def _take(self, row: Row) -> None:
        self._curves.add(row, [row.get(column) for column in self._ap_columns])
        cells = (
            "" if (value := row.get(column)) is None else str(value).removesuffix(".0") for column in self._columns
        )
        self._unwritten.append(",".join(cells) + "\r\n")

    def _flush(self) -> None:
        with self._only_warning(self._log), translating_os_errors(self._log, "write"):
            if self._is_started and self._log.exists():
                with self._log.open("a", newline="") as file:
                    file.writelines(self._unwritten)
            else:
                self._start()
            self._unwritten.clear()

    def _start(self) -> None:
        if self._needs_copy:
            choices = (self._log.with_suffix(f".old{number}.csv") for number in count(1))
            kept = next(path for path in choices if not path.exists())
            with atomic(kept) as scratch:
                shutil.copyfile(self._log, scratch)
            self._needs_copy = False
            _log.info("the earlier %s is kept as %s", self._log.name, kept)
        with atomic(self._log) as scratch:
            scratch.write_text(
                ",".join(self._columns) + "\r\n" + "".join(self._unwritten), "utf-8", "replace", newline=""
            )
        self._is_started = True

    @contextmanager
    def _only_warning(self, path: Path) -> Iterator[None]:
        """Warn once that `path` cannot be written, and not again until it has been."""
        try:
            yield
        except DarknetError as error:
            if path not in self._failing:
                self._failing.add(path)
                warn(f"{error}. Training goes on, and will try this file again")
        else:
            self._failing.discard(path)


def _read(log: Path, columns: Sequence[str]) -> tuple[list[Row], bool]:
    """The rows of an earlier log, and whether they are all that it holds."""
    try:
        return (
            read_numbers(log, _COLUMNS, columns[len(_COLUMNS) :], counts=("iteration", "max_batches", "seen"))
            if log.is_file() and log.stat().st_size
            else ([], True)
        )
    except DarknetError:
        return [], False


@contextmanager
def writing_tensorboard(folder: Path, first: int, classes: Sequence[str]) -> Iterator[Callable[[Update], None]]:
    """Give a function that logs an update. What the folder has for the updates after `first` is superseded."""
    from torch.utils.tensorboard.writer import SummaryWriter

    def add(update: Update) -> None:
        parts = {f"loss/{name.removesuffix('_loss')}": getattr(update, name) for name in LOSS_PARTS}
        ap = {
            f"ap/{number} {name}": value
            for number, (name, value) in enumerate(zip(classes, update.ap or (), strict=False))
        }
        for tag, value in {
            "loss/total": update.loss,
            **parts,
            "rate": update.rate,
            "score": update.score,
            **ap,
        }.items():
            if value is not None and not math.isnan(value):
                writer.add_scalar(tag, value, update.iteration)

    with translating_os_errors(folder, "write"):
        writer = SummaryWriter(str(folder), purge_step=first + 1, flush_secs=10)
    with closing(writer):
        yield add
