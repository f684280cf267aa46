"""A .names file: one class name a line."""

from pathlib import Path

from ..base.errors import Report
from .data import DataFile, read_data
from .data_yaml import YAML_SUFFIXES, read_data_yaml
from .files import kind_of, read_text
from .sniff import DATA_SUFFIXES, FileKind


def names_file(path: Path, report: Report) -> Path:
    """The .names file that `path` stands for: itself, or the one that it points to if it is a .data file."""
    if path.suffix.lower() not in DATA_SUFFIXES and kind_of(path) is not FileKind.DATA:
        return path
    data = read_data(path, report)
    return data.file(names_key(data), report)


def names_key(data: DataFile) -> str:
    """The key that points to the class names. A classifier's .data file may use `labels` (predict_classifier)."""
    return "labels" if "labels" in data.entries and "names" not in data.entries else "names"


def read_names(path: Path, report: Report) -> list[str]:
    """Read the class names, without trailing blank lines, and warn where C would read them differently.

    A data.yaml gives the names that it holds.
    """
    if path.suffix.lower() in YAML_SUFFIXES:
        return read_data_yaml(path).names()
    text = read_text(path, FileKind.NAMES)
    if text.is_guessed:
        report.warn(f"the names are read as {text.encoding}, a guess; save them as UTF-8 to be sure", path)
    elif not text.is_plain:
        report.warn(text.not_plain_warning, path)
    names = [line.replace("\xa0", " ").strip() for line in text.lines]
    while names and not names[-1]:
        names.pop()
    if names and len(text.lines) > len(names) + 1:
        report.warn("C Darknet counts a blank last line as one more class; delete it", path, len(names) + 1)
    return names
