"""The outputs that are made of rows alone: labels, CSV and JSON Lines. A resumed run can rebuild them from the last."""

import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import TextIO, cast

from ..base.files import as_path, closing_quietly, translating_os_errors
from ..base.outputs import atomic
from ..predict.prelabels import LABEL_FORMATS, Prelabels
from ..predict.rows import CsvRows, Journal, Row, write_json_line
from . import console
from .job import Job
from .request import Request


class RowOutputs:
    """Opens those that were asked for, until the job ends. JSON Lines come last, as they record what is done."""

    def __init__(self, job: Job, request: Request, names: Sequence[str], journal: Journal | None) -> None:
        self._job, self._request, self._journal = job, request, journal
        self._stack = job.enter(ExitStack())
        self._adders: list[Callable[[Row], None]] = []
        csv = None if request.csv in (None, "-") else job.report_path(str(request.csv), "--csv")
        if request.save_labels:
            self._open_labels(as_path(request.save_labels), names)
        if request.csv is not None:
            self._open_csv(csv)
        if journal:
            journal.start()
            self._adders.append(journal.add)
        elif request.jsonl is not None:
            self._add_file(
                None if request.jsonl == "-" else as_path(request.jsonl), lambda file: partial(write_json_line, file)
            )

    def add(self, row: Row) -> None:
        for add in self._adders:
            add(row)

    def _earlier_rows(self) -> Iterable[Row]:
        return self._journal.rows() if self._journal else ()

    def _open_labels(self, folder: Path, names: Sequence[str]) -> None:
        def add(row: Row) -> None:
            labels.add(self._job.items.picture_name(row["source"], row["frame"]), row)

        part = "-{}-of-{}".format(*self._request.shard) if self._request.shard else ""
        labels = LABEL_FORMATS[self._request.label_format or "yolo"](folder, names, part)
        self._stack.push(lambda kind, *_: None if kind else _say_what_was_labelled(labels))
        self._stack.enter_context(labels)
        for row in self._earlier_rows() if labels.suffix is None else ():
            add(row)
        self._adders.append(add)

    def _open_csv(self, path: Path | None) -> None:
        """A kill may have come between a picture's CSV and its JSON line, so the file is always written anew."""

        def write_start(file: TextIO) -> None:
            (table := CsvRows(file, self._request.track)).write_header()
            for row in self._earlier_rows():
                table.write(row)

        if path is None:
            if hasattr(sys.stdout, "reconfigure"):  # the same bytes as in a file, whatever the locale
                sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace", newline="")
            write_start(sys.stdout)
        else:
            with atomic(path) as scratch, _open_text(scratch, "w") as file:
                write_start(file)
        self._add_file(path, lambda file: CsvRows(file, self._request.track).write)

    def _add_file(self, path: Path | None, writer_for: Callable[[TextIO], Callable[[Row], None]]) -> None:
        """Append each row to a file, or to stdout for None."""

        def add(row: Row) -> None:
            with translating_os_errors(path or "stdout", "write"):
                write(row)

        with translating_os_errors(path or "stdout", "write"):
            write = writer_for(
                self._stack.enter_context(closing_quietly(_open_text(path, "a"))) if path else sys.stdout
            )
        self._adders.append(add)


def _open_text(path: Path, mode: str) -> TextIO:
    return cast(TextIO, path.open(mode, encoding="utf-8", errors="backslashreplace", newline=""))


def _say_what_was_labelled(labels: Prelabels) -> None:
    kept = f", and left the {labels.kept} that had labels as they were" if labels.kept else ""
    console.note(f"labelled {console.counted(labels.written, 'picture')} under {labels.folder}{kept}")
