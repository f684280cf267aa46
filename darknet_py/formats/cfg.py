"""A cfg's text as sections of key=value entries, each with its line, and the tree and map files that it may name."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby, takewhile
from pathlib import Path
from typing import NamedTuple, Self

from ..base import limits
from ..base.errors import DarknetError, Report
from ..base.file_kinds import FileKind
from ..base.files import Text, locate, read_text

_COMMENT = re.compile(r"[#;].*")


class Entry(NamedTuple):
    """One key=value line."""

    key: str  # as written
    value: str
    comment: str  # C leaves it in the value, which matters for words and lists
    line: int


@dataclass(frozen=True, eq=False)
class CfgSource:
    """A cfg's text, with the text of the tree and map files that it names.

    `linked` holds those by the path that the cfg gives, and `follow` fills it from the disk. A cfg that comes out of a
    pickle or a .safetensors file has no `folder`, and has them all in `linked` already.
    """

    name: str
    text: Text
    folder: Path | None
    linked: dict[str, Text] = field(default_factory=dict)

    @classmethod
    def read(cls, path: Path) -> Self:
        return cls(str(path), read_text(path, FileKind.CFG), path.parent)

    def follow(self, written: str) -> Text:
        """The text of the file that a key names. Raises ValueError if there is no such file."""
        if written not in self.linked and self.folder:
            for path in (locate(written, self.folder), self.folder / re.split(r"[/\\]", written)[-1]):
                if os.path.isfile(path):
                    return self.linked.setdefault(written, read_text(path, FileKind.LINKED))
        if written not in self.linked:
            where = "YOLO9000's are in data/ of Darknet's repository" if "9k" in written else "correct the path"
            raise ValueError(f"no such file, neither from the working directory nor from the cfg's folder; {where}")
        return self.linked[written]


@dataclass(frozen=True, eq=False)
class Section:
    """A [name] line with the entries under it, still as text."""

    name: str  # as written, without the brackets
    source: CfgSource = field(repr=False)
    line: int
    entries: dict[str, Entry] = field(default_factory=dict)  # by key in lower case

    @property
    def file(self) -> str:
        return self.source.name

    def line_of(self, key: str) -> int:
        """The line that sets `key`, or the section's own line if none does."""
        return self.entries[key].line if key in self.entries else self.line

    def note(self, key: str) -> str:
        """The value in a comment such as #key=value, or "". Keys of our own are comments, so that C ignores them."""
        lines = (line.strip() for line in self.source.text.lines[self.line :])
        own = takewhile(lambda line: not line.startswith("["), lines)
        return next((line.partition("=")[2].strip() for line in own if line.startswith(f"{key}=")), "")


Edits = Mapping[int, Mapping[str, object]]  # new values by the line of their section; None deletes a key


def edited(sections: Sequence[Section], edits: Edits) -> str:
    """The cfg's text with these changes, and with its layout and comments kept.

    A new key goes right under its section's name. A changed key stays on its line, and its duplicates are deleted.
    """
    by_line = {section.line: section for section in sections}
    lines: list[str] = []
    section = sections[0]
    changes: dict[str, str] = {}  # each key's new line, which is empty if it is deleted
    for number, line in enumerate(section.source.text.lines, start=1):
        key = "".join(line.split()).partition("=")[0].lower()
        if number in by_line:
            section = by_line[number]
            values = edits.get(number, {})
            changes = {key.lower(): "" if value is None else f"{key}={value}" for key, value in values.items()}
            lines += [line, *(new for key, new in changes.items() if new and key not in section.entries)]
        elif key not in changes:
            lines.append(line)
        elif changes[key] and number == section.line_of(key):
            lines.append(changes[key])
    return "\n".join(lines)


def as_cfg_value(value: object) -> str:
    """A value as a cfg writes it."""
    if isinstance(value, tuple | list):
        return ",".join(map(as_cfg_value, value))
    return "".join(str(int(value) if isinstance(value, bool) else value).split())


def read_sections(source: CfgSource, report: Report) -> list[Section]:
    """Split a cfg into its sections, and warn of each line that C would skip or read differently."""
    path = source.name
    text = source.text
    if not text.is_plain:
        report.warn(text.not_plain_warning, path)
    sections: list[Section] = []
    for number, written in enumerate(text.lines, start=1):
        line = "".join(written.split())  # C deletes blanks even inside a value (strip)
        content = _COMMENT.sub("", line)
        comment = line[len(content) :]
        if not content:
            continue
        if content.isascii() and not _COMMENT.sub("", written).isascii():
            report.warn("C Darknet would misread the no-break space here; use a plain one", path, number)
        if content.startswith("["):
            name, bracket, rest = content[1:].partition("]")
            if not bracket or rest:
                report.add(f"{content[:40]!r} is not a section name; write [name] alone on its line", path, number)
            if comment:
                report.warn("C Darknet fails on a comment after a section name; move it to its own line", path, number)
            sections.append(Section(name, source, number))
        elif sections:
            _add_entry(sections[-1], content, comment, number, report)
        else:
            raise DarknetError(f"{path}:{number}: expected a cfg, which starts with [net], but found {content[:40]!r}")
    if not sections:
        raise DarknetError(f"{path}: expected a cfg, which starts with [net], but the file has no sections")
    return sections


def _add_entry(section: Section, content: str, comment: str, line: int, report: Report) -> None:
    key, _, value = content.partition("=")
    if not value:
        report.warn(f"{content[:40]!r} is skipped, as in C; write key=value, or # first", section.file, line)
        return
    first = section.entries.setdefault(key.lower(), Entry(key, value, comment, line))
    if first.value != value:
        message = f"{key}={value} has no effect: {first.key}={first.value} on line {first.line} wins, as in C"
        report.warn(f"{message}; delete one", section.file, line)


@dataclass(frozen=True)
class Tree:
    """YOLO9000's hierarchy of classes. Its file has a line for each class: a name, and its parent's number or -1."""

    parents: tuple[int, ...] = field(repr=False)

    @classmethod
    def parse(cls, text: Text) -> Self:
        parents: list[int] = []
        depths = {-1: 0}
        for index, line in enumerate(_stripped_lines(text)):
            if not (match := re.fullmatch(r"\S+\s+(-?[0-9]{1,9})", line)):
                raise ValueError(
                    f"its line {index + 1} is {line[:40]!r}; write a name with no spaces, then the parent's number"
                )
            if not -1 <= int(match[1]) < index:
                raise ValueError(
                    f"its line {index + 1} gives the parent {match[1]}; use -1 or an earlier class, counted from 0"
                )
            parents.append(int(match[1]))
            depths[index] = depths[parents[index]] + 1
            if depths[index] > limits.TREE_DEPTH:
                raise ValueError(f"its line {index + 1} takes the tree past the limit of {limits.TREE_DEPTH} levels")
        return cls(tuple(parents))

    def __len__(self) -> int:
        return len(self.parents)

    @cached_property
    def groups(self) -> list[list[int]]:
        """The classes that share a softmax: each run of lines with one parent (read_tree)."""
        return [list(run) for _, run in groupby(range(len(self)), key=self.parents.__getitem__)]

    @cached_property
    def paths(self) -> list[tuple[int, ...]]:
        """Each class followed by its ancestors."""
        paths: list[tuple[int, ...]] = []
        for index, parent in enumerate(self.parents):
            paths.append((index, *(paths[parent] if parent >= 0 else ())))
        return paths


class ClassMap(NamedTuple):
    """A renumbering of classes. Line i of its file holds the network's class for class i of the labels."""

    classes: tuple[int, ...]

    @classmethod
    def parse(cls, text: Text) -> Self:
        lines = _stripped_lines(text)
        for number, line in enumerate(lines, start=1):
            if not re.fullmatch(r"[0-9]{1,9}", line):
                raise ValueError(f"its line {number} is {line[:40]!r}; write one class number a line")
        return cls(tuple(map(int, lines)))


def _stripped_lines(text: Text) -> list[str]:
    """The lines up to the last one that is not blank. Raises ValueError if there is none."""
    if not (content := str(text).rstrip()):
        raise ValueError("the file is empty")
    return [line.strip() for line in content.split("\n")]
