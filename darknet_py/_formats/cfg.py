"""A cfg's text as sections of key=value entries, each with its line."""

import re
from dataclasses import dataclass, field
from pathlib import Path

from .._errors import DarknetError, Report
from .files import read_text
from .sniff import Kind

_COMMENT = re.compile(r"[#;].*")


@dataclass(frozen=True)
class Entry:
    key: str  # as written
    value: str
    comment: str  # C leaves it in the value, which matters for words and lists
    line: int


@dataclass(frozen=True)
class Section:
    name: str  # as written, without the brackets
    file: str
    line: int
    entries: dict[str, Entry] = field(default_factory=dict)  # by key in lower case

    def line_of(self, key: str) -> int:
        return self.entries[key].line if key in self.entries else self.line


def read_sections(path: Path, report: Report) -> list[Section]:
    text = read_text(path, Kind.CFG)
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
            sections.append(_open_section(content, comment, str(path), number, report))
        elif sections:
            _add_entry(sections[-1], content, comment, number, report)
        else:
            raise DarknetError(f"{path}:{number}: expected a cfg, which starts with [net], but found {content[:40]!r}")
    if not sections:
        raise DarknetError(f"{path}: expected a cfg, which starts with [net], but the file has no sections")
    return sections


def _open_section(content: str, comment: str, file: str, line: int, report: Report) -> Section:
    name, bracket, rest = content[1:].partition("]")
    if not bracket or rest:
        report.add(f"{content[:40]!r} is not a section name; write [name] alone on its line", file, line)
    if comment:
        report.warn("C Darknet fails on a comment after a section name; move it to its own line", file, line)
    return Section(name, file, line)


def _add_entry(section: Section, content: str, comment: str, line: int, report: Report) -> None:
    key, _, value = content.partition("=")
    if not value:
        report.warn(f"{content[:40]!r} is skipped, as in C; write key=value, or # first", section.file, line)
        return
    first = section.entries.setdefault(key.lower(), Entry(key, value, comment, line))
    if first.value != value:
        message = f"{key}={value} has no effect: {first.key}={first.value} on line {first.line} wins, as in C"
        report.warn(f"{message}; delete one", section.file, line)
