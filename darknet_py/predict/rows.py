"""The sinks that write a job's results as text: JSON Lines, CSV, and the JSON list."""

import csv
import json
import mmap
import os
import re
import sys
from collections.abc import Callable, Generator, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, suppress
from itertools import count, islice
from pathlib import Path
from typing import Any, ClassVar, TextIO

from ..base.boxes import from_xyxy
from ..base.errors import option, warn
from ..base.files import as_path, closing_quietly, is_special, translating_os_errors
from ..base.ledger import marked_by
from ..base.outputs import atomic, locked, report_path, set_aside
from ..formats.data import as_url
from .options import STDOUT
from .results import Classifications, Detections, frame_of
from .sinks import Context, Row, Sink, T, parse_row

_PICTURE_COLUMNS = ["source", "frame", "time"]
_COLUMNS = [*_PICTURE_COLUMNS, "class_id", "name", "score", "x1", "y1", "x2", "y2"]
_STARTS_A_FORMULA = tuple("=+-@\t\r")
_LIST_END = "\n]\n"
_WAS_OURS = marked_by(rb"(?is)\A(?=.{0,999}(source|filename)).{0,999}class.id")
_NOT_ROWS = (ValueError, TypeError, KeyError, RecursionError, csv.Error)


class TextSink(Sink[T]):
    """Writes the file that the option `keyword` names, or stdout if there is no `path`.

    A file of this kind is replaced, unless it has a camera's rows. A run with a camera adds to that one.
    """

    keyword: ClassVar[str]

    def __init__(self, context: Context) -> None:
        super().__init__()
        self._context = context
        self._outputs = context.outputs(self.keyword)
        given = getattr(context.options, self.keyword)
        inputs = [given] if context.items.is_input(as_path(given)) else []
        self.path = None if given == STDOUT else report_path(given, inputs, option(self.keyword))
        self.has_content = bool(self.path and os.path.isfile(self.path) and os.path.getsize(self.path))
        self._appends = self._sets_aside = False
        if self.path:
            self._check(self.path, may_set_aside=context.is_resumed)

    def _check(self, path: Path, may_set_aside: bool) -> None:
        """Decide what becomes of a file that is there. A resumed run is not refused over one that it can set aside."""
        is_live = bool(self._context.items.live)
        reason = self._outputs.why_kept(path, (), None if is_live and self.has_content else self._is_from_pictures)
        if reason is None:
            return
        if self.has_content and (is_live or may_set_aside) and self._starts_as_ours(path):
            self._appends = is_live
            self._sets_aside = not is_live
        elif self.has_content and is_live and _WAS_OURS(path):  # as when a spreadsheet has saved it in its own way
            self._sets_aside = True
        else:
            raise self._outputs.refusal(path, reason)

    def _starts_as_ours(self, path: Path) -> bool:
        with suppress(*_NOT_ROWS), closing(self._rows_in(path)) as rows:
            list(islice(rows, 1))
            return True
        return False

    def _is_from_pictures(self, path: Path) -> bool:
        with suppress(*_NOT_ROWS), closing(self._rows_in(path)) as rows:
            if any(map(_is_from_a_camera, rows)):
                raise self._outputs.refusal(path, "has rows from a camera or a stream")
            return True
        return False

    def _rows_in(self, path: Path) -> Generator[Row, None, None]:
        with translating_os_errors(path), path.open(encoding="utf-8-sig", errors="replace", newline="") as file:
            yield from self._read(file)

    def _read(self, file: TextIO) -> Iterator[Row]:
        """The rows of a file of this kind, with at least their `source`. It raises at anything else."""
        raise NotImplementedError

    def start(self) -> None:
        with translating_os_errors(self.path or "stdout", "write"):
            if self.path and not is_special(self.path):
                self.path.parent.mkdir(parents=True, exist_ok=True)
                if self._context.items.live:
                    self.enter_context(writing_alone(self.path))
                if self._sets_aside:
                    self._set_aside(self.path)
                is_edited = self._appends and self._outputs.is_changed(self.path)  # which it is to stay
                if not is_edited:
                    self._outputs.forget(self.path)
                self.callback(self._record, self.path, is_edited)
            self._start()

    def _set_aside(self, path: Path) -> None:
        warn(f"{path} is not as a run left it, and is kept as {set_aside(path, as_bak=True)}")

    def _start(self) -> None:
        raise NotImplementedError

    def _open(self, mode: str) -> TextIO:
        return self.enter_context(closing_quietly(_open_text(self.path, mode))) if self.path else sys.stdout

    def add(self, result: T) -> None:
        with translating_os_errors(self.path or "stdout", "write"):
            self._write(result)

    def _write(self, result: T) -> None:
        raise NotImplementedError

    def _record(self, path: Path, is_edited: bool) -> None:
        context = self._context
        if os.path.isfile(path):
            context.on_written(path)
            if not (is_edited or context.has_camera_results or (self._appends and context.items.live)):
                self._outputs.record(path)


class JsonLinesSink(TextSink[Row]):
    """Writes a line for each picture or frame."""

    keyword = "jsonl"

    def _read(self, file: TextIO) -> Iterator[Row]:
        for line in file:
            if line.strip() and not _is_torn(line):
                if (row := parse_row(line)) is None:
                    raise ValueError
                yield row

    def _start(self) -> None:
        if self.path and self._appends:
            last_line = _last_line(self.path)
            if _is_torn(last_line.decode(errors="replace")):
                os.truncate(self.path, self.path.stat().st_size - len(last_line))
            _end_the_line(self.path)
        self._file = self._open("a" if self._appends else "w")

    def _write(self, row: Row) -> None:
        self._file.write(json.dumps(row) + "\n")
        self._file.flush()


class CsvSink(TextSink[Row]):
    """Writes a line for each object, so a picture with none has no line.

    A kill may have come between a picture's CSV and its JSON line. So a resumed run starts the file anew, from its
    earlier rows.
    """

    keyword = "csv"

    def _read(self, file: TextIO) -> Iterator[Row]:
        reader = csv.DictReader(file)
        columns = list(reader.fieldnames or ())
        if columns[: len(_COLUMNS)] != _COLUMNS:
            raise ValueError
        if "timestamp" in columns:  # even before its first object, the file is a camera's
            yield {"source": "", "timestamp": ""}
        for row in reader:
            yield row
            if None in row or None in row.values():  # which stand for too many cells, and too few
                raise ValueError
        if columns not in (_COLUMNS, [*_COLUMNS, "track_id"]):
            raise ValueError

    def _start(self) -> None:
        self._columns = list(_COLUMNS)
        self._columns += ["track_id"] if self._context.options.track else []
        self._columns += ["timestamp"] if self._context.items.live else []
        if self.path is None:
            if hasattr(sys.stdout, "reconfigure"):  # the same bytes as in a file, whatever the locale
                sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace", newline="")
            self._begin(sys.stdout)
        elif self._appends:
            self._add_columns(self.path)
            _end_the_line(self.path)
        else:
            with atomic(self.path) as scratch, _open_text(scratch, "w") as file:
                self._begin(file)
        self._file = self._open("a")

    def _begin(self, file: TextIO) -> None:
        self._file = file
        csv.writer(file).writerow(self._columns)
        file.flush()
        for row in self._context.earlier_rows():
            self._write(row)

    def _add_columns(self, path: Path) -> None:
        """Take the file's own columns. If it lacks some, as when tracking is turned on, its rows get empty cells."""
        with path.open(encoding="utf-8-sig", errors="surrogateescape", newline="") as old:
            rows = csv.reader(old)
            present = next(rows)
            missing = [column for column in self._columns if column not in present]
            self._columns = present + missing
            if missing:
                with atomic(path, durable=True) as scratch, _open_text(scratch, "w", "surrogateescape") as new:
                    csv.writer(new).writerow(self._columns)
                    csv.writer(new).writerows(row + [""] * len(missing) for row in rows)
                    old.close()  # Windows replaces no open file

    def _write(self, row: Row) -> None:
        lines = ([_as_text(found.get(column)) for column in self._columns] for found in flattened(row))
        csv.writer(self._file).writerows(lines)
        self._file.flush()


class JsonSink(TextSink[Detections | Classifications]):
    """Writes one list in the layout of C's -out (detection_to_json), with an entry on each line."""

    keyword = "json"

    def _read(self, file: TextIO) -> Iterator[Row]:
        if file.readline().strip() != "[":
            raise ValueError
        for line in file:
            if line.strip() != "]":
                entry = json.loads(line.strip().removesuffix(","))
                yield {"source": entry["filename"], "frame_id": entry["frame_id"], "width": entry["width"]}

    def _start(self) -> None:
        self._frame_ids = count(1)
        if self.path and self._context.items.live and not is_special(self.path):
            self._start_in_place(self.path)
        else:
            self._add_entry = self.enter_context(json_list(self.path or sys.stdout))

    def _start_in_place(self, path: Path) -> None:
        """A camera's list is whole after each entry, which is written over the closing bracket."""
        file = self.enter_context(path.open("r+b" if self._appends else "w+b"))
        end = entries = 0
        for line in file:
            content = line.rstrip(b", \r\n")
            is_whole = line.endswith(b"\n") or content.endswith(b"]}")  # a power cut may have torn the last
            if is_whole and content.strip() not in (b"", b"[", b"]"):
                end = file.tell() - len(line) + len(content)
                entries += 1
        self._frame_ids = count(entries + 1)

        def append(text: str) -> None:
            nonlocal end
            file.seek(end)
            file.write(f"{text}{_LIST_END}".encode())
            file.truncate()
            end += len(text)

        append("" if entries else "[")
        self._add_entry = lambda entry: append(f"{',' if end > 1 else ''}\n{entry}")

    def _write(self, result: Detections | Classifications) -> None:
        width, height = frame_of(result).size
        entry: Row = {"frame_id": next(self._frame_ids), "filename": result.source, "width": width, "height": height}
        if result.time is not None:
            entry |= {"frame": result.frame, "time": round(result.time, 3)}
        if result.timestamp:
            entry["timestamp"] = result.timestamp
        scored = [
            {"class_id": class_id, "name": name, "confidence": round(score, 6)}
            for class_id, name, score in zip(result.class_id.tolist(), result.name, result.score.tolist(), strict=True)
        ]
        if isinstance(result, Detections):
            entry["objects"] = _with_boxes(scored, result)
        else:
            entry["classes"] = scored
        self._add_entry(json.dumps(entry))


def flattened(row: Row) -> Iterator[Row]:
    """A dict for each object, with the CSV's columns."""
    picture = {column: row[column] for column in _PICTURE_COLUMNS}
    timestamp = {"timestamp": row["timestamp"]} if "timestamp" in row else {}
    return (picture | found | timestamp for found in row["objects"])


def writing_alone(path: Path) -> AbstractContextManager[None]:
    return locked(path, f"another run is writing {path}; stop it or choose another name")


def _is_from_a_camera(row: Row) -> bool:
    return bool("timestamp" in row or as_url(row["source"]) or re.fullmatch(r"camera \d+", row["source"]))


def _is_torn(line: str) -> bool:
    """Whether this is the start of a row, as a power cut may leave it."""
    return '{"source": '.startswith(line[:11].rstrip("\0")) and not line.endswith(("\n", "]}"))


def _last_line(path: Path) -> bytes:
    """What follows the last newline of a file."""
    if not path.stat().st_size:
        return b""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return content[content.rfind(b"\n") + 1 :]


def _end_the_line(path: Path) -> None:
    if _last_line(path):
        with path.open("ab") as file:
            file.write(b"\n")


def _as_text(cell: object) -> object:
    """A spreadsheet would run text such as =SUM(A1), even in quotes. An apostrophe in front keeps it text."""
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(_STARTS_A_FORMULA) else cell


def _open_text(path: Path, mode: str, errors: str = "backslashreplace") -> Any:
    return path.open(mode, encoding="utf-8", errors=errors, newline="")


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
    target: Path | TextIO, *, keeps_partial: bool = False, separator: str = ",", end: str = _LIST_END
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
