"""A run's CSV log and its chart."""

import logging
import math
import re
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from itertools import count
from pathlib import Path

from ..base.errors import DarknetError, warn
from ..formats.atomic import atomic
from ..formats.files import translating_os_errors
from ..formats.spreadsheet import Row, read_numbers
from .chart import Curves
from .progress import LOSS_PARTS, Update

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
