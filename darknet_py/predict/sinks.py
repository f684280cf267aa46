"""A sink is one output of a job. Here are those that write text: CSV, JSON Lines and the JSON list.

The sinks of pixels are in saving.py, and those of labels in prelabels.py. Most text is made from a row, which is one
picture's result as plain data. So a resumed run can make it again from the rows that it reads back.
"""

import csv
import json
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import count
from pathlib import Path
from typing import Any, Generic, TextIO, TypeVar

from ..base.boxes import from_xyxy
from ..base.files import closing_quietly, translating_os_errors
from ..base.outputs import atomic
from .results import Classifications, Detections, frame_of

T = TypeVar("T")
Row = dict[str, Any]

_PICTURE_COLUMNS = ("source", "frame", "time")
_OBJECT_COLUMNS = ("class_id", "name", "score", "x1", "y1", "x2", "y2")
_STARTS_A_FORMULA = tuple("=+-@\t\r")


class Sink(ExitStack, Generic[T]):
    """It takes each result within a `with` block. Leaving that by an error discards an unfinished file."""

    def add(self, result: T, /) -> None:
        raise NotImplementedError

    def finish(self) -> None:
        """Complete the output. This runs when the block ends without an error, before the sink's files are closed."""

    def __exit__(self, error_type: type[BaseException] | None, *details: Any) -> bool | None:
        if error_type is None:
            self.callback(self.finish)
        return super().__exit__(error_type, *details)


def as_row(found: Detections) -> Row:
    width, height = frame_of(found).size
    return {
        "source": found.source,
        "frame": found.frame,
        "time": None if found.time is None else round(found.time, 6),
        "width": width,
        "height": height,
        "objects": found.to_dicts(),
    }


class _AppendingSink(Sink[Row]):
    """Appends each row to a file as it comes, or to stdout if there is no `path`."""

    def __init__(self, path: Path | None) -> None:
        super().__init__()
        self._name = path or "stdout"
        with translating_os_errors(self._name, "write"):
            self._file = self.enter_context(closing_quietly(_open_text(path, "a"))) if path else sys.stdout

    def add(self, row: Row) -> None:
        with translating_os_errors(self._name, "write"):
            self._write(self._file, row)
            self._file.flush()

    def _write(self, file: TextIO, row: Row) -> None:
        raise NotImplementedError


class JsonLinesSink(_AppendingSink):
    """Writes a line for each picture or frame."""

    def _write(self, file: TextIO, row: Row) -> None:
        file.write(json.dumps(row) + "\n")


class CsvSink(_AppendingSink):
    """Writes a line for each object, so a picture with none has no line.

    A kill may have come between a picture's CSV and its JSON line. So a resumed run starts the file anew, from its
    `earlier_rows`.
    """

    def __init__(self, path: Path | None, has_tracks: bool, earlier_rows: Iterable[Row]) -> None:
        self._object_columns = (*_OBJECT_COLUMNS, "track_id") if has_tracks else _OBJECT_COLUMNS
        if path:
            with atomic(path) as scratch, _open_text(scratch, "w") as file:
                self._start(file, earlier_rows)
        else:
            if hasattr(sys.stdout, "reconfigure"):  # the same bytes as in a file, whatever the locale
                sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace", newline="")
            self._start(sys.stdout, earlier_rows)
        super().__init__(path)

    def _start(self, file: TextIO, rows: Iterable[Row]) -> None:
        csv.writer(file).writerow([*_PICTURE_COLUMNS, *self._object_columns])
        for row in rows:
            self._write(file, row)
        file.flush()

    def _write(self, file: TextIO, row: Row) -> None:
        writer = csv.writer(file)
        picture = [_as_text(row[column]) for column in _PICTURE_COLUMNS]
        for found in row["objects"]:
            writer.writerow(picture + [_as_text(found[column]) for column in self._object_columns])


def _as_text(cell: object) -> object:
    """A spreadsheet would run text such as =SUM(A1), even in quotes. An apostrophe in front keeps it text."""
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(_STARTS_A_FORMULA) else cell


def _open_text(path: Path, mode: str) -> Any:
    return path.open(mode, encoding="utf-8", errors="backslashreplace", newline="")


class JsonSink(Sink[Detections | Classifications]):
    """Writes one list in the layout of C's -out (detection_to_json), to stdout if there is no `path`."""

    def __init__(self, path: Path | None) -> None:
        super().__init__()
        self._add_entry = self.enter_context(json_list(path or sys.stdout))
        self._frame_ids = count(1)

    def add(self, result: Detections | Classifications) -> None:
        width, height = frame_of(result).size
        entry: Row = {"frame_id": next(self._frame_ids), "filename": result.source, "width": width, "height": height}
        if result.time is not None:
            entry |= {"frame": result.frame, "time": round(result.time, 3)}
        scored = [
            {"class_id": class_id, "name": name, "confidence": round(score, 6)}
            for class_id, name, score in zip(result.class_id.tolist(), result.name, result.score.tolist(), strict=True)
        ]
        if isinstance(result, Detections):
            entry["objects"] = _with_boxes(scored, result)
        else:
            entry["classes"] = scored
        self._add_entry(json.dumps(entry))


def _with_boxes(objects: list[Row], found: Detections) -> list[Row]:
    """Add each object's box, as its centre and size relative to the picture, and any track id."""
    corners = found.xyxy.astype(float) / (frame_of(found).size * 2)
    boxes = from_xyxy(corners).round(6)
    for index, (x, y, width, height) in enumerate(boxes.tolist()):
        objects[index]["relative_coordinates"] = {"center_x": x, "center_y": y, "width": width, "height": height}
        if found.track_id is not None:
            objects[index]["track_id"] = int(found.track_id[index])
    return objects


@contextmanager
def json_list(
    target: Path | TextIO, *, keeps_partial: bool = False, separator: str = ",", end: str = "\n]\n"
) -> Iterator[Callable[[str], None]]:
    """Yield a function that adds an entry, given as JSON text, so that a long run holds none of its list in memory.

    A file is written atomically. If the block fails it is discarded, unless `keeps_partial` is set and there are
    entries: then it is closed as a valid list and kept. `separator` and `end` are there to match C to the character.
    """
    entries = 0

    def add(entry: str) -> None:
        nonlocal entries
        file.write(f"{separator if entries else ''}\n{entry}")
        file.flush()
        entries += 1

    with ExitStack() as stack:
        if isinstance(target, Path):
            scratch = stack.enter_context(atomic(target))
            file: TextIO = stack.enter_context(scratch.open("w", encoding="utf-8", errors="replace"))
        else:
            file = target
        file.write("[")
        stack.callback(file.write, end)
        try:
            yield add
        except BaseException as error:
            if keeps_partial and entries and not isinstance(error, OSError):  # an OSError may have cut an entry short
                stack.close()
            raise
