"""Finding and opening users' files, with clear errors."""

import hashlib
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Self, TextIO

import chardet

from ..base import limits
from ..base.errors import DarknetError
from .inputs import note_input
from .sniff import SNIFF_BYTES, FileKind, require_kind, sniff

StrPath = str | os.PathLike[str]

_LIKE_ASCII = ("utf-7", "hz")  # nobody saves these files so, and a plain name such as x+YWJj.jpg would be taken for one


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


def as_path(path: StrPath) -> Path:
    """A user's path with ~ expanded. Anything that is not a path raises a DarknetError."""
    if not isinstance(path, str | os.PathLike):
        raise DarknetError(f"expected a file's path, not {type(path).__name__}")
    if "\0" in os.fspath(path):
        raise DarknetError(f"{os.fspath(path)!r} has a zero byte, which no path can have")
    return Path(os.path.expanduser(path))  # Path.expanduser raises on a name like ~old.jpg


@contextmanager
def translating_os_errors(path: StrPath, verb: str = "read") -> Iterator[None]:
    """Turn the system's refusal to read or write `path` into a DarknetError."""
    try:
        yield
    except OSError as error:
        raise DarknetError(f"{path}: cannot {verb} it: {error.strerror or error}") from None  # which may quote a URL


def kind_of(path: Path) -> FileKind | None:
    """What a file appears to be from its first bytes. A pipe, which can be read only once, is left alone."""
    if not os.path.isfile(path):
        return None
    with translating_os_errors(path), path.open("rb") as file:
        return sniff(file.read(SNIFF_BYTES))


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


def locate(written: str, *folders: Path, root: Path | None = None) -> Path:
    """Find a path that is written in another file: from the working directory as in C, or else from one of `folders`.

    Backslashes are also tried as slashes. CVAT starts every path with data/, for an export that is unzipped into
    Darknet's folder of that name, so the `folders` are tried without it too. If nothing exists, the path is returned as
    written. With a `root`, a relative path starts from there alone.
    """
    spellings = [as_path(spelling) for spelling in dict.fromkeys([written, written.replace("\\", "/")])]
    if root:
        spellings, folders = [root / spelling for spelling in spellings], ()
    inner = [*spellings, *(Path(*spelling.parts[1:]) for spelling in spellings if spelling.parts[:-1][:1] == ("data",))]
    places = chain(spellings, (folder / spelling for spelling in inner for folder in folders))
    return next(filter(os.path.exists, places), spellings[0])


def sha256_of(path: Path) -> str:
    with translating_os_errors(path), path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@contextmanager
def closing_quietly(file: TextIO) -> Iterator[TextIO]:
    """For a file that is flushed after each write. Closing can only fail as such a write has, which is reported."""
    try:
        yield file
    finally:
        with suppress(OSError):
            file.close()
