"""The rule on which files a run may replace, and the ledger of outputs that it needs.

A run replaces a file only if an earlier run made it from the same source, and nobody has changed it since. To know
that, each output is entered in a ledger just before it takes its name. A folder of outputs has a hidden ledger of its
own, which moves with it. Single files share one in the user's cache, and leave nothing beside them.

A file with no entry is kept, so a ledger that is lost costs no data. What comes from a camera gets no entry.
"""

import filecmp
import mmap
import os
import re
import sqlite3
import weakref
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Self

from .cache import cache_folder
from .errors import DarknetError, log, option, require_known_version, warn
from .files import StrPath, as_path, is_special, seen_from, translating_os_errors
from .outputs import atomic, atomic_folder, free_path, report_path, require_not_input

VERSION = 1
LEDGER_NAME = ".darknet-py.db"

# The paths that an output is made from. None is for what has no path, or cannot be read again: a Network, or a camera.
# A file of results has no paths, since one of any source replaces it.
Source = Sequence[StrPath] | None
IsOwnKind = Callable[[Path], bool]

_TABLE = f"""
    CREATE TABLE IF NOT EXISTS files (
        name BLOB, kind TEXT, source BLOB, is_sharp INTEGER, size INTEGER, mtime_ns INTEGER, inode TEXT, crc32 INTEGER,
        PRIMARY KEY (name, crc32)
    ) WITHOUT ROWID;
    CREATE INDEX IF NOT EXISTS by_source ON files (source);
    PRAGMA user_version = {VERSION};
"""


class Stamp(NamedTuple):
    """What tells whether a file has changed."""

    size: int = 0
    mtime_ns: int = 0
    inode: str = ""  # which may be too large for SQLite's integers
    crc32: int = 0

    @classmethod
    def of(cls, path: StrPath) -> Self:
        with translating_os_errors(path), open(path, "rb", buffering=0) as file:
            status = os.fstat(file.fileno())
            crc32 = 0
            while piece := file.read(1 << 16):
                crc32 = zlib.crc32(piece, crc32)
        return cls(status.st_size, status.st_mtime_ns, str(status.st_ino), crc32)

    def matches(self, path: StrPath) -> bool:
        """The file is read only if it may have changed, as when a folder is copied."""
        with suppress(OSError, DarknetError):
            status = os.stat(path)
            if status.st_size == self.size:
                is_untouched = (status.st_mtime_ns, str(status.st_ino)) == (self.mtime_ns, self.inode)
                return is_untouched or Stamp.of(path).crc32 == self.crc32
        return False


class Entry(NamedTuple):
    kind: str  # the keyword of the option that asked for the file
    source: str
    stamp: Stamp
    is_sharp: bool = False  # whether it is a picture or a video in which nothing was blurred


class Ledger:
    """A table of files in SQLite, so that memory does not grow with it. It is made at the first entry.

    One that no other process `is_shared` with is several times faster. One that cannot be used has no entries, and
    a damaged one starts afresh.
    """

    def __init__(self, path: Path, is_shared: bool = True) -> None:
        self.path = path
        self._is_shared = is_shared
        self._is_usable = True

    def add(self, name: str, entry: Entry) -> None:
        row = os.fsencode(name), entry.kind, os.fsencode(entry.source), entry.is_sharp, *entry.stamp
        self._execute("REPLACE INTO files VALUES (?, ?, ?, ?, ?, ?, ?, ?)", *row, creates=True)

    def forget(self, name: str, but: Stamp | None = None) -> None:
        self._execute("DELETE FROM files WHERE name = ? AND crc32 IS NOT ?", os.fsencode(name), but and but.crc32)

    def entries(self, name: str) -> list[Entry]:
        """A name has two while its file is being replaced, so that a kill leaves a true one."""
        rows = self._execute("SELECT * FROM files WHERE name = ?", os.fsencode(name))
        return [Entry(kind, os.fsdecode(source), Stamp(*stamp), sharp) for _, kind, source, sharp, *stamp in rows]

    def names(self, kind: str, source: str) -> set[str]:
        rows = self._execute("SELECT name FROM files WHERE source = ? AND kind = ?", os.fsencode(source), kind)
        return {os.fsdecode(name) for (name,) in rows}

    def sharp_files(self) -> Iterator[tuple[str, str, str]]:
        """The name, the kind and the source of each."""
        for name, kind, source in self._execute("SELECT name, kind, source FROM files WHERE is_sharp"):
            yield os.fsdecode(name), kind, os.fsdecode(source)

    def close(self) -> None:
        if database := vars(self).pop("_database", None):
            database.close()

    def _execute(self, statement: str, *values: object, creates: bool = False) -> list[Any]:
        if self._is_usable and (creates or os.path.exists(self.path)):
            try:
                return self._database.execute(statement, values).fetchall()
            except (sqlite3.Error, OSError) as error:
                self._is_usable = getattr(error, "sqlite_errorname", "") in ("SQLITE_CORRUPT", "SQLITE_NOTADB")
                if self._is_usable:
                    self.close()
                    with translating_os_errors(self.path, "write"):
                        self.path.unlink()
                log.info("%s cannot be used (%s), so the files that it lists are kept", self.path, error)
        return []

    @cached_property
    def _database(self) -> sqlite3.Connection:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        database = sqlite3.connect(self.path, timeout=30, isolation_level=None, check_same_thread=False)
        weakref.finalize(self, database.close)
        [version] = database.execute("PRAGMA user_version").fetchone()
        require_known_version(self.path, version, VERSION)
        database.execute("PRAGMA synchronous = OFF")  # the outputs themselves do not wait for the disk either
        database.execute(f"PRAGMA locking_mode = {'NORMAL' if self._is_shared else 'EXCLUSIVE'}")
        if not version:
            database.executescript(_TABLE)
        return database


@dataclass
class Outputs:
    """The files that the option `keyword` writes under `folder`, or else its single files.

    `force` is None for a command that has no such option.
    """

    keyword: str
    force: bool | None
    folder: Path | None = None
    is_input: Callable[[Path], bool] = lambda _: False
    on_written: Callable[[Path], object] = lambda _: None
    are_sharp: bool = False

    def __post_init__(self) -> None:
        self._home = os.path.realpath(self.folder or cache_folder())
        self._ledger = Ledger(Path(self._home, LEDGER_NAME))

    def why_kept(self, path: Path, source: Source, is_own_kind: IsOwnKind | None = None) -> str | None:
        """The rule itself. It gives None if `path` may be written, and otherwise the reason why not.

        A named file that `is_own_kind` knows by its content needs no entry, and may be from another source.
        """
        if not os.path.lexists(path) or is_special(path):
            return None
        if os.path.isdir(path):
            return "is a folder"
        if self.is_input(path):
            return "is an input, and would be overwritten"
        if self.force or (is_own_kind and os.path.isfile(path) and not os.path.getsize(path)):
            return None
        if any(self._is_from(entry, source) and entry.stamp.matches(path) for entry in self._entries(path)):
            return None
        if self.is_changed(path):
            return "has been changed since it was written"
        with translating_os_errors(path):
            if is_own_kind and is_own_kind(path):
                return None
        return self.why_anothers(path, source) or "exists, and no run is known to have made it from this source"

    def why_anothers(self, path: Path, source: Source) -> str | None:
        """Say so if the file was made from another source, even if it has been changed since."""
        entries = [entry for entry in self._entries(path) if entry.kind == self.keyword and entry.source]
        if not entries or any(self._is_from(entry, source) for entry in entries):
            return None
        return f"was made from {' and '.join(self._paths_in(entries[0].source))}"

    def is_changed(self, path: Path) -> bool:
        return bool(self._entries(path)) and not self.is_unchanged(path)

    def is_unchanged(self, path: Path) -> bool:
        return any(entry.stamp.matches(path) for entry in self._entries(path))

    def require_replaceable(self, path: Path, source: Source, is_own_kind: IsOwnKind | None = None) -> None:
        if reason := self.why_kept(path, source, is_own_kind):
            raise self.refusal(path, reason)

    def refusal(self, path: Path, reason: str) -> DarknetError:
        advice = f"choose another {option(self.keyword) if self.folder else 'name'}"
        if self.force is False and os.path.isfile(path) and not self.is_input(path):
            advice += f", or replace it with {option('force', True)}"
        return DarknetError(f"{path} {reason}; {advice}")

    def report_path(self, given: StrPath, is_own_kind: IsOwnKind, inputs: Sequence[object] = ()) -> Path:
        """Check the path of a file of results, before any work. `record` it once it is written."""
        path = report_path(as_path(given), inputs, option(self.keyword))
        self.require_replaceable(path, (), is_own_kind)
        return path

    @contextmanager
    def writing(self, path: Path, source: Source) -> Iterator[Path]:
        """Yield a scratch path, as `atomic` does. If the file at `path` must be kept, the new one gets another name.

        Runs check what they can before they start, so that is only for what they could not foresee.
        """
        place = path
        stamp = None
        replaces = os.path.lexists(path)

        def choose_place(scratch: Path) -> Path:
            nonlocal place, stamp
            if reason := self.why_kept(path, source):
                place = free_path(path, is_taken=lambda other: self.why_kept(other, source) is not None)
                warn(f"{path} {reason}; it is kept, and the new file is {place.name}")
            if source is not None:
                stamp = Stamp.of(scratch)
                self._add(place, source, stamp)
            return place

        with atomic(path, choose_place=choose_place) as scratch:
            yield scratch
        if replaces:
            self.forget(place, but=stamp)
        self.on_written(place)

    @contextmanager
    def writing_together(self, folder: Path, source: Source, is_own_kind: IsOwnKind | None = None) -> Iterator[Path]:
        """Yield a scratch folder, as `atomic_folder` does. If any file is in the way, none is written."""
        unchanged = set()

        def require_replaceable(new: Path, place: Path) -> None:
            require_not_input(place, source or (), option(self.keyword))
            if self.why_kept(place, source, is_own_kind) and filecmp.cmp(new, place, shallow=False):
                unchanged.add(place)  # nothing is lost, and the file is still the user's
            else:
                self.require_replaceable(place, source, is_own_kind)

        with atomic_folder(folder, require_replaceable) as scratch:
            yield scratch
            places = {folder / file.name for file in scratch.iterdir()}
        for place in places - unchanged:
            self.record(place, source)

    def record(self, path: Path, source: Source = ()) -> None:
        """Enter a file that was written in another way. A path that is no file, but a part of one, has no stamp."""
        self.forget(path)
        if source is not None and not is_special(path):
            stamp = Stamp.of(path) if os.path.isfile(path) else Stamp()
            self._add(path, source, stamp)

    def forget(self, path: Path, but: Stamp | None = None) -> None:
        self._ledger.forget(self._name(path), but)

    def remove_earlier(self, source: Sequence[StrPath]) -> None:
        """Delete what earlier runs made of `source` in the folder, unless it has been changed."""
        for name in self._ledger.names(self.keyword, self._as_text(source)) if self.folder else ():
            path = Path(self.folder or "", name)
            if self.why_kept(path, source) is None:
                with translating_os_errors(path, "write"):
                    path.unlink(missing_ok=True)
                self.forget(path)

    def sharp_files(self, keywords: Collection[str], redone: Iterable[StrPath]) -> Iterator[Path]:
        """The unblurred files in the folder, but for those that these options make again from the sources `redone`."""
        own = None
        for name, kind, source in self._ledger.sharp_files() if self.folder else ():
            own = own or {self._as_text([path]) for path in redone}
            path = Path(self.folder or "", name)
            if (kind not in keywords or source not in own) and self.is_unchanged(path):
                yield path

    def _add(self, path: Path, source: Sequence[StrPath], stamp: Stamp) -> None:
        self._ledger.add(self._name(path), Entry(self.keyword, self._as_text(source), stamp, self.are_sharp))

    def _entries(self, path: Path) -> list[Entry]:
        return self._ledger.entries(self._name(path))

    def _name(self, path: Path) -> str:
        return path.relative_to(self.folder).as_posix() if self.folder else os.path.realpath(path)

    def _as_text(self, source: Sequence[StrPath]) -> str:
        """The paths are relative to the ledger, so they stay true when a whole project is moved."""
        return "\0".join(seen_from(self._home, path) for path in source)

    def _paths_in(self, text: str) -> list[str]:
        return [os.path.normpath(os.path.join(self._home, path)) for path in text.split("\0") if path]

    def _is_from(self, entry: Entry, source: Source) -> bool:
        if source is None or entry.kind != self.keyword:
            return False
        if entry.source == self._as_text(source):
            return True
        return list(map(os.path.realpath, self._paths_in(entry.source))) == list(map(os.path.realpath, source))


def marked_by(pattern: bytes) -> IsOwnKind:
    """Know a kind of file by a regular expression that is found in it."""

    def is_own_kind(path: Path) -> bool:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            return bool(re.search(pattern, content))

    return is_own_kind
