"""Reads a section's entries into a dataclass, whose fields are its keys and whose types say how.

A field is a bool, int, float, str, Literal of words, tuple of numbers, or a class whose `parse` reads the file that
the key names. It may be optional, and annotated with the markers below. One with no default is required. A trailing
underscore is not part of a key.
"""

import dataclasses
import math
import re
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from functools import cache
from types import UnionType
from typing import Annotated, Any, Literal, TypeVar, Union, cast, get_args, get_origin, get_type_hints

from ..base import limits
from ..base.errors import Report
from .cfg import CfgSource, Entry, Section

T = TypeVar("T")


@dataclass(frozen=True)
class Between:
    """Marks a number that must lie from `least` to `most`, both included."""

    least: float
    most: float


@dataclass(frozen=True)
class Refused:
    """Marks a key whose effect darknet-py does not implement, so that any value but 0 is an error."""

    reason: str


@dataclass(frozen=True)
class Synonym:
    """Marks another spelling of a word: `word` is read as `means`, with the `warning` if there is one."""

    word: str
    means: str
    warning: str = ""


TrainingOnly = Annotated[T, "training"]  # no effect on inference, so a bad value stops training alone
NotTrained = Annotated[TrainingOnly[T], "not trained"]  # the trainer refuses any value but the default
Lenient = Annotated[T, "lenient"]  # a word that is not known stands for the default, as in C, with a warning
Inert = Annotated[TrainingOnly[T], "inert"]  # C reads it, and it changes nothing that is built here
LayerIndex = Annotated[int, "layer"]  # counts back if negative; stored as absolute
Count = Annotated[int, Between(1, limits.COUNT)]
Length = Annotated[int, Between(1, limits.SIDE)]
Padding = Annotated[int, Between(0, limits.SIDE)]

NOT_A_KEY = {"is_key": False}  # the metadata of a field that options set, and no cfg

_UNLESS_FORKED = "; delete it, unless the model is from a fork that reads it, where its results may differ"
_INTEGER = re.compile(r"[+-]?[0-9]{1,18}")
_FLOAT = re.compile(r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?")


@dataclass(frozen=True)
class Key:
    """What the type of a dataclass field says about how to read its key."""

    field: str
    kind: Any  # of the value, or of each item of a list
    is_list: bool
    default: object
    markers: tuple[object, ...]

    @property
    def name(self) -> str:
        return self.field.rstrip("_")

    @property
    def is_required(self) -> bool:
        return self.default is dataclasses.MISSING

    @property
    def is_word(self) -> bool:
        return get_origin(self.kind) is Literal

    @property
    def is_file(self) -> bool:
        return hasattr(self.kind, "parse")

    def marked(self, marker: type[T]) -> list[T]:
        """This key's markers of one class, such as its `Between` bounds."""
        return [found for found in self.markers if isinstance(found, marker)]


@cache
def keys_of(settings: Any) -> dict[str, Key]:
    """The keys of a dataclass, by their names in lower case."""
    hints = get_type_hints(settings, include_extras=True)
    keys = [
        _describe(field, hints[field.name])
        for field in dataclasses.fields(settings)
        if field.metadata.get("is_key", True)
    ]
    return {key.name.lower(): key for key in keys}


def untrained_keys(settings: Any) -> list[str]:
    """The names of the NotTrained keys that `settings` has at another value than their default."""
    keys = keys_of(cast(Hashable, type(settings))).values()
    return [key.name for key in keys if "not trained" in key.markers and getattr(settings, key.field) != key.default]


def _describe(field: dataclasses.Field[Any], kind: Any) -> Key:
    """Make a field's Key by unwrapping Annotated, Optional and tuple until the plain type is left."""
    markers: list[object] = []
    is_list = False
    while (wrapper := get_origin(kind)) in (Annotated, Union, UnionType, tuple):
        kind, *rest = get_args(kind)
        if wrapper is Annotated:
            markers += rest
        elif wrapper is tuple:
            is_list = True
    return Key(field.name, kind, is_list, field.default, tuple(markers))


def suggest(word: str, known: Iterable[str]) -> str:
    """A clause that offers the nearest known spelling, if one is near."""
    # A known word with a prefix is another word and not a typo: h_swish is not swish.
    nearest = get_close_matches(word.lower(), [name for name in known if not word.endswith(name)], n=1, cutoff=0.7)
    return f"; did you mean {nearest[0]}?" if nearest else ""


def leading_float(text: str) -> float | None:
    """The number that the text starts with, which is what C reads of a value such as .6f."""
    prefix = _FLOAT.match(text)
    return float(prefix[0]) if prefix else None


def read_keys(
    settings: type[T], section: Section, report: Report, *, layer: int = 0, forks: Mapping[str, str] = {}
) -> T | None:
    """Read a section into the dataclass `settings`, and report every unknown, missing or unusable key.

    The result is None if a value that shapes may depend on is missing or unusable. `layer` is the section's index, from
    which negative layer numbers count back. `forks` maps a key that AlexeyAB's Darknet lacks to the fork that has it.
    """
    keys = keys_of(cast(Hashable, settings))
    values = {}
    usable = True
    for name, entry in section.entries.items():
        if name not in keys:
            hint = f"; {forks[name]} reads it" if name in forks else (suggest(name, keys) or _UNLESS_FORKED)
            message = f"[{section.name}] has no key {entry.key}, so it is ignored, as in C{hint}"
            report.warn(message, section.file, entry.line)
            continue
        key = keys[name]
        reader = _ValueReader(key, entry, layer, section.source)
        try:
            values[key.field] = reader.read()
        except ValueError as error:
            stops: Literal["training", "loading"] = "training" if "training" in key.markers else "loading"
            report.add(f"{entry.key}={entry.value[:60]}: {error}", section.file, entry.line, stops)
            # After a bad word or a refused key, the default can stand in, so that later layers are still checked.
            if stops == "loading" and not key.is_word and not key.marked(Refused):
                usable = False
        for warning in reader.warnings:
            report.warn(warning, section.file, entry.line)
    for name, key in keys.items():
        if key.is_required and name not in section.entries:
            report.add(f"[{section.name}] needs a line {key.name}=", section.file, section.line)
            usable = False
    return settings(**values) if usable else None


@dataclass
class _ValueReader:
    """Reads one value. It raises ValueError for an unusable one, and adds to `warnings` where C would read another."""

    key: Key
    entry: Entry
    layer: int
    source: CfgSource
    warnings: list[str] = dataclasses.field(default_factory=list)

    def read(self) -> object:
        key = self.key
        entry = self.entry
        if entry.key != key.name:
            self.warnings.append(f"C Darknet would ignore {entry.key}; write {key.name}")
        value: object
        if key.is_list:
            value = self._list()
        elif key.is_file:
            value = key.kind.parse(self.source.follow(entry.value))
        elif key.is_word:
            value = self._word()
        else:
            value = entry.value if key.kind is str else self._number(entry.value)
        if value and key.marked(Refused):
            raise ValueError(key.marked(Refused)[0].reason)
        return value

    def _word(self) -> str:
        written = self.entry.value
        word = written.lower()
        for synonym in self.key.marked(Synonym):
            if word == synonym.word:
                word = synonym.means
                if synonym.warning:
                    self.warnings.append(synonym.warning)
        words = get_args(self.key.kind)
        if word not in words:
            hint = suggest(word, words) or "."
            if "lenient" in self.key.markers:
                taken = f"{self.key.name}={written[:60]} is taken as {self.key.default}, as in C"
                self.warnings.append(f"{taken}{hint} There are {', '.join(words)}")
                return str(self.key.default)
            raise ValueError(f"AlexeyAB's Darknet has no such {self.key.name}{hint} Use {', '.join(words)}")
        if written != written.lower():
            self.warnings.append(f"C Darknet would not recognise {written}; write {word}")
        if self.entry.comment:
            self.warnings.append("C Darknet takes a comment as part of the word; move it to its own line")
        return word

    def _list(self) -> tuple[float, ...]:
        items = self.entry.value.rstrip(",").split(",")
        # C counts commas to find a list's length. It reads no more anchors than it has room for.
        if self.key.name != "anchors":
            if self.entry.value.endswith(","):
                self.warnings.append("C Darknet reads a trailing comma as one more item, 0; delete it")
            if "," in self.entry.comment:
                self.warnings.append("C Darknet may read on into this comment; move it to its own line")
        return tuple(self._number(item) for item in items)

    def _number(self, text: str) -> float:
        is_float = self.key.kind is float
        prefix = (_FLOAT if is_float else _INTEGER).match(text)
        if prefix is None:
            raise ValueError(f"{text[:20]!r} is not {'a number' if is_float else 'a whole number'}")
        number = float(prefix[0]) if is_float else int(prefix[0])
        if not math.isfinite(number):
            raise ValueError(f"{text[:20]} is too large")
        if not re.fullmatch(r"(\.0*)?", text[prefix.end() :]):  # C reads up to the first odd character
            wanted = "one number, with a point for decimals" if is_float else "one whole number, in digits"
            self.warnings.append(f"{self.key.name}: {text[:20]} is read as {prefix[0]}, as in C; write {wanted}")
        for bounds in self.key.marked(Between):
            if number < bounds.least:
                raise ValueError(f"it must be at least {bounds.least:,}")
            if number > bounds.most:
                raise ValueError(f"it is past the limit of {bounds.most:,}")
        if "layer" in self.key.markers:
            return self._earlier_layer(int(number))
        return bool(number) if self.key.kind is bool else number

    def _earlier_layer(self, written: int) -> int:
        """The absolute index of the layer that a key refers to. A negative number counts back from this layer."""
        index = written if written >= 0 else self.layer + written
        if not 0 <= index < self.layer:
            reach = f"layers 0 to {self.layer - 1}" if self.layer else "no other layer"
            raise ValueError(f"layer {index} is not there to read: this is layer {self.layer}, which sees {reach}")
        return index
