"""Detections as plain data: a row for each picture or frame, written as JSON Lines or as CSV.

Writing a JSON list one entry at a time, so that a long run holds none of it in memory.

A JSON Lines file that a run can go on from, with the run's settings beside it in `NAME.run.json`.

A row is added only after all else for its picture has been written, and counts only once its newline is there. So
whenever the run is killed, the file tells what is done.
"""

import csv
import json
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import count
from pathlib import Path
from typing import Any, Self, TextIO

from ..base.addresses import without_secrets
from ..base.errors import DarknetError, warn
from ..base.file_kinds import FileKind
from ..base.files import closing_quietly, read_text, translating_os_errors
from ..base.outputs import atomic, locked
from ..formats.data import URL

Row = dict[str, Any]  # source, frame, time, width, height and objects

_ABOUT = ("source", "frame", "time")
_OF_AN_OBJECT = ("class_id", "name", "score", "x1", "y1", "x2", "y2")
_STARTS_A_FORMULA = tuple("=+-@\t\r")


def write_json_line(file: TextIO, row: Row) -> None:
    file.write(json.dumps(row) + "\n")
    file.flush()


def read_json_line(line: bytes) -> Row:
    """The row on this line. It raises ValueError if that is not one of ours."""
    match row := json.loads(line):
        case {"source": str(), "frame": int() | None, "time": _, "width": int(), "height": int(), "objects": list()}:
            if all(map(_is_object, row["objects"])):
                return dict(row)
    raise ValueError("it is not a row")


def _is_object(found: object) -> bool:
    match found:
        case {"class_id": int(), "name": str(), "score": score, "x1": x1, "y1": y1, "x2": x2, "y2": y2}:
            return {type(score), type(x1), type(y1), type(x2), type(y2)} <= {float, int}
    return False


class CsvRows:
    """Writes a line for each object, so a picture with none has no line."""

    def __init__(self, file: TextIO, has_tracks: bool) -> None:
        self._file, self._writer = file, csv.writer(file)
        self._keys = (*_OF_AN_OBJECT, *["track_id"] * has_tracks)

    def write_header(self) -> None:
        self._writer.writerow([*_ABOUT, *self._keys])
        self._file.flush()

    def write(self, row: Row) -> None:
        self._writer.writerows(self._lines(row))
        self._file.flush()

    def _lines(self, row: Row) -> Iterator[list[object]]:
        about = [_inert(row[key]) for key in _ABOUT]
        for found in row["objects"]:
            yield about + [_inert(found[key]) for key in self._keys]


def _inert(cell: object) -> object:
    """A spreadsheet would run text such as =SUM(A1), even in quotes. An apostrophe in front keeps it text."""
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(_STARTS_A_FORMULA) else cell


@contextmanager
def json_list(
    target: Path | TextIO, *, keeps_partial: bool = False, separator: str = ",", end: str = "\n]\n"
) -> Iterator[Callable[[str], None]]:
    """Yield a function that adds an entry, given as JSON text, on a line of its own.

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


VERSION = 1

Settings = dict[str, Any]  # by the names that a message gives them

_START_AGAIN = "choose another --jsonl, or leave out --resume to start again"


class Journal(ExitStack):
    """Entering it keeps other runs away. `rows` reads what is there, and nothing changes until `start`."""

    def __init__(self, path: Path, settings: Settings, *, resumes: bool) -> None:
        super().__init__()
        self.path, self.run_path = path, path.with_name(f"{path.name}.run.json")
        self._settings = _discreet(
            json.loads(json.dumps(settings))
        )  # as they would be read back, with lists for tuples
        self._wants_to_resume = resumes
        self.resumes = self.was_finished = False
        self.folder = os.getcwd()  # where the run was started, and so where relative sources are from

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            stack.enter_context(
                locked(self.path, f"another run is writing {self.path}; stop it or choose another name")
            )
            self.resumes = self._wants_to_resume and self._has_content()
            if self.resumes:
                run = self._read_run()
                self._require_settings(_discreet(run["settings"]))
                self.was_finished, self.folder = run["is_finished"], run["folder"]
            self.enter_context(stack.pop_all())
        return self

    def rows(self) -> Iterator[Row]:
        """The rows that the run goes on from."""
        for number, line in enumerate(self._whole_lines(), start=1):
            if line.strip():
                try:
                    row = read_json_line(line)
                except (ValueError, RecursionError):
                    raise DarknetError(
                        f"{self.path}:{number}: this is not a line as detect writes them, in UTF-8; "
                        "delete it, and its picture is done again"
                    ) from None
                if URL.match(row["source"]):  # an earlier release kept its secrets, which must not spread to a CSV
                    row["source"] = without_secrets(row["source"])
                yield row

    def start(self) -> None:
        """Cut off a line that a kill has torn, or else empty the file."""
        if not self.resumes and self._has_content():
            self._keep_if_unfinished()
        with translating_os_errors(self.path, "write"):
            self._file = self.enter_context(closing_quietly(self.path.open("a", encoding="utf-8", newline="")))
            self._file.truncate(sum(map(len, self._whole_lines())))
        self._write_run(is_finished=False)

    def add(self, row: Row) -> None:
        with translating_os_errors(self.path, "write"):
            write_json_line(self._file, row)

    def finish(self) -> None:
        self._write_run(is_finished=True)

    def _has_content(self) -> bool:
        return self.path.is_file() and self.path.stat().st_size > 0

    def _whole_lines(self) -> Iterator[bytes]:
        if self.resumes:
            with translating_os_errors(self.path), self.path.open("rb") as file:
                yield from (line for line in file if line.endswith(b"\n"))

    def _keep_if_unfinished(self) -> None:
        """A forgotten --resume must not cost days of work, nor a restart the rows of a camera, which never finishes."""
        try:
            is_finished = self._read_run()["is_finished"]
        except DarknetError:
            return
        if not is_finished:
            choices = (Path(f"{self.path}.bak{number if number > 1 else ''}") for number in count(1))
            kept = next(path for path in choices if not os.path.lexists(path))
            with translating_os_errors(kept, "write"):
                self.path.replace(kept)
                self.run_path.replace(f"{kept}.run.json")
            warn(f"{self.path} was of an unfinished run, and is not resumed; it is kept as {kept}")

    def _write_run(self, is_finished: bool) -> None:
        run = {"version": VERSION, "is_finished": is_finished, "folder": self.folder, "settings": self._settings}
        with atomic(self.run_path) as scratch:
            scratch.write_text(json.dumps(run, indent=1) + "\n")

    def _read_run(self) -> dict[str, Any]:
        if not self.run_path.exists():
            raise DarknetError(f"{self.run_path} is missing, so what made {self.path} is not known; {_START_AGAIN}")
        try:
            run = json.loads(str(read_text(self.run_path, FileKind.RUN)))
        except (ValueError, RecursionError):
            run = None
        match run:
            case {"version": int(version)} if version > VERSION:
                raise DarknetError(f"{self.run_path} is of version {version}, from a later darknet-py; upgrade")
            case {"version": int(), "is_finished": bool(), "folder": str(), "settings": dict()}:
                return dict(run)
        raise DarknetError(f"{self.run_path} is damaged; {_START_AGAIN}")

    def _require_settings(self, theirs: Settings) -> None:
        """A later release may add settings. An absent option was not given, and any other is not known."""
        changes = [
            _change(name, theirs.get(name), self._settings.get(name))
            for name in theirs | self._settings
            if theirs.get(name) != self._settings.get(name) and (name in theirs or name.startswith("--"))
        ]
        if changes:
            raise DarknetError(
                f"{self.path} was made with other settings: {'; '.join(changes)}. Use those, {_START_AGAIN}"
            )


def _discreet(settings: Settings) -> Settings:
    """--calibrate may name a camera."""
    return {name: without_secrets(value) if isinstance(value, str) else value for name, value in settings.items()}


def _change(name: str, was: object, now: object) -> str:
    """Only an option's values are given. The others are hashes, which tell a person nothing."""
    if not name.startswith("--"):
        return f"{name} changed"
    return f"{name} was {'not given' if was is None else was}, and is now {'not given' if now is None else now}"
