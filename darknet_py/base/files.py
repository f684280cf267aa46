"""Finding and reading users' files, with clear errors.

Every reader notes the file that it opens, so that no output of the same command can replace it. A command reads far
more than its arguments: a .data file names lists, whose pictures have labels, and a cfg may name a tree.
"""

import errno
import glob
import hashlib
import io
import mmap
import os
import re
import shutil
import tempfile
import weakref
from collections import Counter, deque
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, groupby
from pathlib import Path
from typing import IO, Any, Self, TextIO

import chardet

from . import limits
from .addresses import shown_path
from .errors import DarknetError, warn
from .file_kinds import CONVERT_THEM, SNIFF_BYTES, UNREAD_SUFFIXES, FileKind, require_kind, sniff

StrPath = str | os.PathLike[str]

_LIKE_ASCII = ("utf-7", "hz")  # nobody saves these files so, and a plain name such as x+YWJj.jpg would be taken for one
_MOST_IN_MEMORY = 64_000_000  # a larger snapshot goes into a temporary file that has no name
_PIECE_BYTES = 1 << 20
_DISK_ERRORS = {errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EIO}

_inputs: ContextVar[set[str]] = ContextVar("inputs")


class DiskError(DarknetError):
    """The disk is full or failing, so the next file would fare no better."""


def as_path(path: StrPath) -> Path:
    """A user's path with ~ expanded. Anything that is not a path raises a DarknetError."""
    if not isinstance(path, str | os.PathLike):
        raise DarknetError(f"expected a file's path, not {type(path).__name__}")
    if "\0" in os.fspath(path):
        raise DarknetError(f"{os.fspath(path)!r} has a zero byte, which no path can have")
    return Path(os.path.expanduser(path))  # Path.expanduser raises on a name like ~old.jpg


def locate(written: str, *folders: Path, root: Path | None = None) -> Path:
    """Find a path that is written in another file: from the working directory as in C, or else from one of `folders`.

    Backslashes are also tried as slashes. CVAT starts every path with data/, for an export that is unzipped into
    Darknet's folder of that name, so the `folders` are tried without it too. If nothing exists, the path is returned as
    written. With a `root`, a relative path starts from there alone.
    """
    spellings = [as_path(spelling) for spelling in dict.fromkeys([written, written.replace("\\", "/")])]
    if root:
        spellings = [root / spelling for spelling in spellings]
        folders = ()
    without_data = [Path(*path.parts[1:]) for path in spellings if len(path.parts) > 1 and path.parts[0] == "data"]
    places = chain(spellings, (folder / path for path in spellings + without_data for folder in folders))
    return next(filter(os.path.exists, places), spellings[0])


def seen_from(folder: StrPath, path: StrPath) -> str:
    """A path that stays the same when both are moved. Windows has none from one drive to another."""
    try:
        return os.path.relpath(path, folder)
    except ValueError:
        return os.path.abspath(path)


@contextmanager
def translating_os_errors(path: StrPath, verb: str = "read") -> Iterator[None]:
    """Turn the system's refusal to read or write `path` into a DarknetError."""
    try:
        yield
    except OSError as error:
        name = shown_path(path) if verb == "read" else path
        raise refused_by_system(f"{name}: cannot {verb} it", error) from None  # which may quote a URL


def refused_by_system(what: str, error: Exception) -> DarknetError:
    kind = DiskError if getattr(error, "errno", None) in _DISK_ERRORS else DarknetError
    return kind(f"{what}: {getattr(error, 'strerror', None) or error}")


@contextmanager
def closing_quietly(file: TextIO) -> Iterator[TextIO]:
    """Close a file that is flushed after each write. If that fails, a write has failed already and was reported."""
    try:
        yield file
    finally:
        with suppress(OSError):
            file.close()


@contextmanager
def recording_inputs() -> Iterator[None]:
    """Record the files that are read, for the length of one command or public function."""
    token = _inputs.set(set())
    try:
        yield
    finally:
        _inputs.reset(token)


def note_input(path: Path | str) -> None:
    with suppress(LookupError):
        _inputs.get().add(os.fspath(path))


def recorded_inputs() -> set[str]:
    return _inputs.get(set())


@dataclass(frozen=True)
class Text:
    """A text file's decoded lines, with the encoding that was detected."""

    lines: list[str]
    encoding: str

    @classmethod
    def of(cls, content: str, encoding: str = "utf-8") -> Self:
        """Split `content` into lines, whichever system's line endings it has."""
        # Not str.splitlines, which also breaks at characters that a legacy comment can decode to.
        return cls(re.split(r"\r*\n|\r", content), encoding)

    def __str__(self) -> str:
        return "\n".join(self.lines)

    @property
    def is_plain(self) -> bool:
        """Whether C, which reads bytes, sees the same lines: no byte order mark and no wide characters."""
        return not self.encoding.startswith(("utf-16", "utf-32", "utf-8-sig"))

    @property
    def not_plain_warning(self) -> str:
        return f"C Darknet misreads {self.encoding} text; for C, save the file as UTF-8 with no BOM"

    @property
    def is_guessed(self) -> bool:
        """Whether the encoding is a legacy one, which cannot be detected for sure."""
        return not self.encoding.startswith(("ascii", "utf"))

    @property
    def guess_note(self) -> str:
        """What to add to the message that a path in this text is not found."""
        return f". This file was read as {self.encoding}, a guess; save it as UTF-8" if self.is_guessed else ""


def read_text(path: Path, expected: FileKind, limit: int = limits.TEXT_BYTES) -> Text:
    """Read a text file in any encoding. It is refused if it is binary, of another kind, or over `limit` bytes."""
    with translating_os_errors(path), path.open("rb") as file:
        data = file.read(SNIFF_BYTES)
        require_kind(path, data, expected)
        is_too_large = path.stat().st_size > limit
        if not is_too_large:  # `read(limit)` sets that much memory aside, so it is only for what has no size
            data += file.read() if path.is_file() else file.read(limit)
        if is_too_large or len(data) > limit:  # a pipe has no size until it is read
            raise DarknetError(f"{path}: too large for {expected.value}; the limit is {limit:,} bytes")
    note_input(path)
    encoding = chardet.detect(data, max_bytes=len(data) + 1, exclude_encodings=_LIKE_ASCII)["encoding"]
    if encoding is None:
        raise DarknetError(f"{path}: expected {expected.value}, but this appears to be binary data")
    return Text.of(data.decode(encoding, errors="replace"), encoding.lower())


class Snapshot:
    """A file's bytes as they were when it was read. Threads and forked processes may share it, and it pickles.

    Training replaces `_last.weights` every few minutes. A program that hashed the file, and then opened it again to
    build from it, could mix two models. So weights are read once, and everything else is done with this copy.
    """

    def __init__(self, source: IO[bytes]) -> None:
        self.size = source.seek(0, os.SEEK_END)
        self._content: bytes | IO[bytes]
        if self.size > _MOST_IN_MEMORY:
            with suppress(OSError):  # with no room for temporary files, it stays in memory
                self._content = self._spilled(source)
                return
        source.seek(0)
        self._content = source.read()

    @classmethod
    def of(cls, path: Path, kind: FileKind) -> Self:
        """Read the file, unless its first bytes or its size show that it is not of this kind."""
        with translating_os_errors(path), path.open("rb") as file:
            before = os.fstat(file.fileno())
            require_kind(path, file.read(SNIFF_BYTES), kind)
            if before.st_size > limits.WEIGHTS_BYTES:
                raise DarknetError(f"{path}: too large for {kind.value}; the limit is {limits.WEIGHTS_BYTES:,} bytes")
            snapshot = cls(file if before.st_size else io.BytesIO())  # a device such as /dev/zero has no end
            after = os.fstat(file.fileno())
        if (after.st_size, after.st_mtime_ns) != (before.st_size, before.st_mtime_ns):
            raise DarknetError(f"{path}: another program is writing it; try again when that has finished")
        note_input(path)
        return snapshot

    def read(self, start: int, count: int) -> bytearray:
        """A copy of `count` bytes, or of as many as there are from `start` on."""
        if isinstance(self._content, bytes):
            return bytearray(memoryview(self._content)[start : start + count])
        with mmap.mmap(self._content.fileno(), 0, access=mmap.ACCESS_READ) as mapped:  # it has no position to share
            return bytearray(memoryview(mapped)[start : start + count])

    def __bytes__(self) -> bytes:
        return self._content if isinstance(self._content, bytes) else b"".join(self._pieces())

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (io.BytesIO(bytes(self)),)

    @cached_property
    def sha256(self) -> str:
        return self.checksum("sha256")

    def checksum(self, algorithm: str) -> str:
        digest = hashlib.new(algorithm, usedforsecurity=False)
        for piece in self._pieces():
            digest.update(piece)
        return digest.hexdigest()

    def _pieces(self) -> Iterator[bytearray]:
        return (self.read(start, _PIECE_BYTES) for start in range(0, self.size, _PIECE_BYTES))

    def _spilled(self, source: IO[bytes]) -> IO[bytes]:
        copy = tempfile.TemporaryFile()  # noqa: SIM115  (it lives as long as the snapshot)
        weakref.finalize(self, copy.close)
        source.seek(0)
        shutil.copyfileobj(source, copy, _PIECE_BYTES)
        copy.flush()
        return copy


def kind_of(path: Path) -> FileKind | None:
    """What a file appears to be from its first bytes. A pipe, which can be read only once, is left alone."""
    if not os.path.isfile(path):
        return None
    with translating_os_errors(path), path.open("rb") as file:
        return sniff(file.read(SNIFF_BYTES))


def sha256_of(path: Path) -> str:
    with translating_os_errors(path), path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def files_under(folder: Path) -> Iterator[str]:
    """The files of a folder and of all the folders in it, in no particular order.

    Hidden files are left out, and so are pipes and devices, whose reader might wait for ever. The files are given as
    strings, since a folder may hold a million and a `Path` takes five times the memory.
    """
    return (file for _, files in _walk(folder) for file in files)


def files_matching(pattern: Path) -> Iterator[str]:
    """The files that a glob matches, with those in the folders that it matches.

    A part that names something as it stands is no pattern, so x[1]/*.png looks in a folder called x[1].
    """
    found = [os.curdir]
    for part in pattern.parts[:-1] if pattern.name == "**" else pattern.parts:
        found = list(dict.fromkeys(str(match) for folder in found for match in _matches(Path(folder), part)))
    for match in found:
        if os.path.isdir(match):
            yield from files_under(Path(match))
        elif not is_special(match):
            yield match


def with_suffixes(files: Iterable[str], suffixes: Collection[str], origin: Path) -> list[str]:
    """The files with one of the suffixes. It warns of pictures and videos in formats that we cannot read.

    They are sorted as text, on which a data set's split and the order of a resumed training depend.
    """
    wanted = {*suffixes, *UNREAD_SUFFIXES}
    kept = [file for file in files if suffix_of(file) in wanted]
    kept.sort(key=lambda file: os.path.normcase(file).replace(os.sep, "\0"))  # as `Path` sorts: folder by folder
    kept = [file for file, _ in groupby(kept)]  # without repeats
    if unread := Counter(suffix for suffix in map(suffix_of, kept) if suffix in UNREAD_SUFFIXES):
        counts = ", ".join(f"{count} {suffix}" for suffix, count in sorted(unread.items()))
        warn(f"{origin}: skipped files of kinds that are not read ({counts}); {CONVERT_THEM}")
    return [file for file in kept if suffix_of(file) in suffixes]


def natural_order(file: str) -> str:
    """A key that sorts folder by folder, and numbers by their value: frame2.jpg comes before frame10.jpg."""
    path = os.path.normcase(file).replace(os.sep, "\0")
    return re.sub("0*([0-9]+)", lambda number: f"{len(number[1]):03}{number[1]}", path)


def is_special(path: str | os.PathLike[str]) -> bool:
    """Whether it is a pipe, a socket or a device. A broken link is none, so that it is reported as missing."""
    return os.path.exists(path) and not os.path.isfile(path) and not os.path.isdir(path)


def suffix_of(file: str | Path) -> str:
    """The suffix with its dot, in lower case."""
    return os.path.splitext(file)[1].lower()


def _matches(folder: Path, part: str) -> Iterable[Path]:
    if part == "**":
        return [inner for inner, _ in _walk(folder)] if os.path.isdir(folder) else []
    if os.path.lexists(folder / part):
        return [folder / part]
    return (folder / name for name in glob.iglob(part, root_dir=folder))


def _walk(top: Path) -> Iterator[tuple[Path, list[str]]]:
    """Each folder under `top` once, with its files. Links are followed last, so that a folder keeps its own name."""
    seen = set(Path(os.path.realpath(top)).parents)  # a link to one of these leads back here
    waiting = deque([top])
    while waiting:
        folder = waiting.popleft()
        real = Path(os.path.realpath(folder))
        if real in seen:
            continue
        seen.add(real)
        prefix = os.path.join(folder, "") if folder.parts else ""
        try:
            entries = [prefix + name for name in sorted(os.listdir(folder)) if not name.startswith(".")]
        except OSError as error:
            warn(f"{folder}: skipped this folder: {error.strerror}")
            continue
        files = []
        for entry in entries:
            if not os.path.isdir(entry):
                if not is_special(entry):
                    files.append(entry)
            elif os.path.islink(entry):
                waiting.append(Path(entry))
            else:
                waiting.appendleft(Path(entry))
        yield folder, files
