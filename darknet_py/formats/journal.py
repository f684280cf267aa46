"""A JSON Lines file that a run can go on from, with the run's settings beside it in `NAME.run.json`.

A row is added only after all else for its picture has been written, and counts only once its newline is there. So
whenever the run is killed, the file tells what is done.
"""

import json
import os
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import count
from pathlib import Path
from typing import Any, Self

from ..base.addresses import without_secrets
from ..base.errors import DarknetError, warn
from .atomic import atomic
from .files import closing_quietly, read_text, translating_os_errors
from .lists import URL
from .locks import locked
from .rows import Row, read_json_line, write_json_line
from .sniff import FileKind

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
