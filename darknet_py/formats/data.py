"""A .data file, whose key = value lines say where a data set's files are, and the lists of pictures that it names."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from ..base import limits
from ..base.errors import DarknetError, Report
from ..base.file_kinds import FileKind
from ..base.files import as_path, locate, note_input, read_text
from .cfg import ClassMap, Entry

URL = re.compile(r"[a-zA-Z][a-zA-Z0-9+]+://")
_COMMENT = re.compile(r"(^|\s)[#;].*")  # only after a blank, since a path may hold either mark


class DataFile(NamedTuple):
    """The entries of a .data file, by key in lower case. Each method reads a key as one kind of value."""

    path: Path
    entries: Mapping[str, Entry] = {}
    guess_note: str = ""  # for a path that is not found, if the file's encoding was guessed

    @property
    def root(self) -> Path | None:
        """The folder that relative paths start from, if the key `root` says so.

        The key is ours, and C ignores it. Without it, a train.txt in the working directory would win over a project's.
        """
        return self.path.parent / as_path(self.entries["root"].value) if "root" in self.entries else None

    def file(self, key: str, report: Report) -> Path:
        """The existing file that `key` names."""
        if key not in self.entries:
            raise DarknetError(f"{self.path}: it has no {key} file; add a line `{key} = PATH`")
        entry = self.entries[key]
        found = locate(entry.value, self.path.parent, root=self.root)
        if os.path.exists(found):
            return found
        # Folders get moved off the machine that they were trained on, and their paths stay behind.
        beside = self.path.parent / re.split(r"[/\\]", entry.value)[-1]
        if os.path.isfile(beside):
            report.warn(f"{entry.value} does not exist, so {beside} is taken instead", self.path, entry.line)
            return beside
        raise DarknetError(
            f"{self.path}:{entry.line}: {entry.value} does not exist, neither from the working directory "
            f"nor from this file's folder; correct the path{'' if entry.value.isascii() else self.guess_note}"
        )

    def pictures_on(self, path: Path, report: Report) -> list[Path]:
        """The pictures on a list. One that lies outside the `root` is not bound to it."""
        is_inside = self.root and path.resolve().is_relative_to(self.root.resolve())
        return list(map(Path, read_list(path, report, self.path.parent, root=self.root if is_inside else None)))

    def folder(self, key: str) -> Path:
        """The output folder that `key` names, which need not exist yet. By default it has the key's own name.

        Without a `root`, a relative path starts from the working directory if the train list is found from there, and
        otherwise from this file's folder.
        """
        written = self.entries[key].value.replace("\\", "/") if key in self.entries else key
        if os.name != "nt" and re.match(r"[a-zA-Z]:/", written):
            raise DarknetError(f"{self.path}:{self.entries[key].line}: {written} is a Windows path; correct it")
        if self.root:
            return self.root / as_path(written)
        is_from_here = "train" not in self.entries or os.path.exists(locate(self.entries["train"].value))
        return locate(written) if is_from_here else self.path.parent / as_path(written)

    def share(self, key: str) -> float | None:
        """The value of `key` as a number from 0 to 1, or None if the key is absent."""
        if (entry := self.entries.get(key)) is None:
            return None
        if not re.fullmatch(r"0|0?[.,][0-9]+|1([.,]0*)?", entry.value):
            raise DarknetError(f"{self.path}:{entry.line}: {key} must be from 0 to 1, such as 0.25, not {entry.value}")
        return float(entry.value.replace(",", "."))

    def class_map(self, classes: int, report: Report) -> ClassMap | None:
        """The map that the key `map` names, if any, checked against the network's number of `classes`."""
        if "map" not in self.entries:
            return None
        path = self.file("map", report)
        try:
            found = ClassMap.parse(read_text(path, FileKind.LINKED))
        except ValueError as error:
            raise DarknetError(f"{path}: {error}") from None
        if max(found.classes) >= classes:
            raise DarknetError(f"{path}: it names class {max(found.classes)}, but the cfg has {classes} classes")
        return found

    def word(self, key: str, default: str) -> str:
        """The value of `key` in lower case."""
        return self.entries[key].value.lower() if key in self.entries else default

    def number(self, key: str, default: int) -> int:
        """The value of `key` as a whole number from 1 up."""
        if (entry := self.entries.get(key)) is None:
            return default
        if not re.fullmatch(r"0*[1-9][0-9]{0,8}", entry.value):
            raise DarknetError(f"{self.path}:{entry.line}: {key} must be a whole number from 1 up, not {entry.value}")
        return int(entry.value)


def read_data(path: Path, report: Report) -> DataFile:
    """Read a .data file, and warn of each line that C would skip or read differently."""
    text = read_text(path, FileKind.DATA)
    if not text.is_plain:
        report.warn(text.not_plain_warning, path)
    entries: dict[str, Entry] = {}
    for number, line in enumerate(text.lines, start=1):
        content = _COMMENT.sub("", line).strip()
        key, _, value = (part.strip() for part in content.partition("="))
        if not value:
            if content:
                report.warn(f"{content[:40]!r} is skipped, as in C; write key = value", path, number)
            continue
        entry = Entry(key, value.strip("\"'"), "", number)
        first = entries.setdefault(key.lower(), entry)
        if first.value != entry.value:
            report.warn(f"{key} was set on line {first.line}, which wins, as in C; delete one", path, number)
        elif not key.islower():
            report.warn(f"C Darknet would ignore {key}; write {key.lower()}", path, number)
        elif re.search(r"[\s\"']", value) or (content != line.strip() and not value.isdigit()):
            report.warn("C Darknet misreads a path with spaces, quotes or a comment after it", path, number)
    file = DataFile(path, entries, text.guess_note)
    for entry in entries.values():  # a list is worth keeping even if this command has no use for it
        if "\0" not in entry.value:
            note_input(locate(entry.value, path.parent, root=file.root))
    return file


def read_list(path: Path, report: Report, *folders: Path, root: Path | None = None) -> list[str]:
    """The paths of a list, found by `locate` from `root`, or else from `folders` and then from its own.

    A URL stays as it is. Blank lines and quotes are left out, and an empty list is an error.
    """
    text = read_text(path, FileKind.LIST, limits.LIST_BYTES)
    listed: list[str] = []
    doubts_the_encoding = text.is_guessed
    for number, line in enumerate(text.lines, start=1):
        if "\0" in line:
            raise DarknetError(f"{path}:{number}: this line has zero bytes, as a crash leaves them; delete it")
        if written := line.strip().strip('"'):
            listed.append(as_url(written) or str(locate(written, *folders, path.parent, root=root)))
            note_input(listed[-1])
            if doubts_the_encoding and not written.isascii() and not os.path.exists(listed[-1]):
                report.add(f"{written} is not found{text.guess_note}", path, number)
                doubts_the_encoding = False
    if not listed:
        raise DarknetError(f"{path}: this list is empty; write one picture's path a line")
    return listed


def as_url(text: str) -> str | None:
    """The URL without the blanks and quotes that pasting leaves around it, or None if the text is no URL."""
    bare = text.strip().strip("\"'\ufeff").strip()
    return bare if URL.match(bare) else None
