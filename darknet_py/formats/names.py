"""Class names: those of a .names file, which has one a line, and those of Ultralytics' data.yaml."""

from pathlib import Path
from typing import Any, NamedTuple

from ..base import limits
from ..base.errors import DarknetError, Report
from ..base.file_kinds import DATA_SUFFIXES, FileKind
from ..base.files import kind_of, read_text
from .data import DataFile, read_data

YAML_SUFFIXES = {".yaml", ".yml"}
_NULLS = ("", "~", "null", "Null", "NULL", "None")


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


def names_file(path: Path, report: Report) -> Path:
    """The .names file that `path` stands for: itself, or the one that it points to if it is a .data file."""
    if path.suffix.lower() not in DATA_SUFFIXES and kind_of(path) is not FileKind.DATA:
        return path
    data = read_data(path, report)
    return data.file(names_key(data), report)


def names_key(data: DataFile) -> str:
    """The key that points to the class names. A classifier's .data file may use `labels` (predict_classifier)."""
    return "labels" if "labels" in data.entries and "names" not in data.entries else "names"


class DataYaml(NamedTuple):
    """A data.yaml's keys. Every scalar is kept as text, so that a class called `no` or `007` keeps its name."""

    path: Path
    entries: dict[str, Any]

    def texts(self, key: str) -> list[str]:
        """The value of `key`, which may be one text or a list of them. An absent or null value gives none."""
        value = self.entries.get(key, "")
        values = value if isinstance(value, list) else [value]
        if not all(isinstance(each, str) for each in values):
            raise DarknetError(f"{self.path}: {key} must be a path or a list of paths")
        return [each for each in values if each not in _NULLS]

    def names(self) -> list[str]:
        """The class names, from a list or from a mapping of class numbers. With `nc` alone, they are the numbers."""
        names = self.entries.get("names", "")
        count = _number(self.entries.get("nc"))
        if names == "" and count:
            return [str(number) for number in range(count)]
        if isinstance(names, dict):
            numbered = {_number(key): name for key, name in names.items()}
            if set(numbered) != set(range(len(names))):
                raise DarknetError(f"{self.path}: the classes under `names` must be numbered from 0, with no gap")
            names = [numbered[number] for number in range(len(names))]
        if not (names and isinstance(names, list) and all(isinstance(name, str) for name in names)):
            raise DarknetError(f"{self.path}: it has no list of class names; add a line such as `names: [cat, dog]`")
        if count not in (None, len(names)):
            raise DarknetError(f"{self.path}: nc is {count}, but there are {len(names)} names; make them agree")
        return [" ".join(name.split()) for name in names]


def read_data_yaml(path: Path) -> DataYaml:
    """Parse the file. BaseLoader makes only texts, lists and mappings, so no tag can run code."""
    import yaml  # which a slim install lacks

    try:
        entries = yaml.load(str(read_text(path, FileKind.YAML)), yaml.BaseLoader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise DarknetError(f"{path}:{line}: this is not valid YAML: {error.problem}") from None
    except (yaml.YAMLError, RecursionError, ValueError, OverflowError) as error:
        raise DarknetError(f"{path}: this is not valid YAML: {str(error).splitlines()[0]}") from None
    if not isinstance(entries, dict):
        raise DarknetError(f"{path}: expected a data.yaml, with lines such as `names: [cat, dog]`")
    return DataYaml(path, entries)


def _number(value: object) -> int | None:
    is_number = isinstance(value, str) and value.isdecimal() and len(value) < 10
    return int(str(value)) if is_number and int(str(value)) <= limits.COUNT else None
