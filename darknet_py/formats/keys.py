"""Reads a section's entries into a class of `Settings`, whose fields are its keys and whose types say how.

A field is a bool, int, float, Literal of words, tuple of numbers, or a class whose `parse` reads the file that
the key names. It may be optional, and annotated with the markers below. One with no default is required. A trailing
underscore is not part of a key.
"""

import math
import re
import typing
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import MISSING, Field, dataclass, fields
from difflib import get_close_matches
from functools import cache, partial
from types import UnionType
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, TypeVar, Union, cast, get_args, get_origin

from ..base import limits
from ..base.errors import Report, Stops
from .cfg import Entry, Section

T = TypeVar("T")
Warn = Callable[[str], None]


@typing.dataclass_transform(kw_only_default=True, frozen_default=True)
class Settings:
    """Each subclass is a frozen dataclass. They share these methods, as generating their own would slow every start."""

    __dataclass_fields__: ClassVar[dict[str, Field[Any]]]

    def __init_subclass__(cls) -> None:
        dataclass(cls, init=False, repr=False, eq=False)

    def __init__(self, **values: object) -> None:
        vars(self).update({field.name: values.pop(field.name, field.default) for field in fields(self)})
        if values:
            raise TypeError(f"{type(self).__name__} has no field {', '.join(values)}")

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError(f"{type(self).__name__} is frozen")

    def __eq__(self, other: object) -> bool:
        return type(self) is type(other) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash(tuple(vars(self).values()))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({vars(self)})"


class Between(NamedTuple):
    """Marks a number that must lie from `least` to `most`, both included."""

    least: float
    most: float


class Synonym(NamedTuple):
    """Marks another spelling of a word: `word` is read as `means`, with the `warning` if there is one."""

    word: str
    means: str
    warning: str = ""


TrainingOnly = Annotated[T, "training"]  # no effect on inference, so a bad value stops training alone
NotTrained = Annotated[TrainingOnly[T], "not trained"]  # the trainer refuses any value but the default
Lenient = Annotated[T, "lenient"]  # a word that is not known stands for the default, as in C, with a warning
Inert = Annotated[TrainingOnly[T], "inert"]  # C reads it, and it changes nothing that is built here
GpuOnly = Annotated[bool, "refused"]  # C's CPU and GPU disagree on it, so any value but 0 is an error
LayerIndex = Annotated[int, "layer"]  # counts back if negative; stored as absolute
Count = Annotated[int, Between(1, limits.COUNT)]
Length = Annotated[int, Between(1, limits.SIDE)]
Padding = Annotated[int, Between(0, limits.SIDE)]

NOT_A_KEY = {"is_key": False}  # the metadata of a field that options set, and no cfg

_UNLESS_FORKED = "; delete it, unless the model is from a fork that reads it, where its results may differ"
_INTEGER = re.compile(r"[+-]?[0-9]{1,18}")
_FLOAT = re.compile(r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?")


class Key(NamedTuple):
    """What the type of a field says about how to read its key."""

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
        return self.default is MISSING

    @property
    def is_word(self) -> bool:
        return get_origin(self.kind) is Literal

    def marked(self, marker: type[T]) -> list[T]:
        """This key's markers of one class, such as its `Between` bounds."""
        return [found for found in self.markers if isinstance(found, marker)]


@cache
def keys_of(settings: Any) -> dict[str, Key]:
    """The keys of a class of `Settings`, by their names in lower case."""
    hints = typing.get_type_hints(settings, include_extras=True)
    keys = [_describe(field, hints[field.name]) for field in fields(settings) if field.metadata != NOT_A_KEY]
    return {key.name.lower(): key for key in keys}


def untrained_keys(settings: Any) -> list[str]:
    """The names of the NotTrained keys that `settings` has at another value than their default."""
    keys = keys_of(cast(Hashable, type(settings))).values()
    return [key.name for key in keys if "not trained" in key.markers and getattr(settings, key.field) != key.default]


def _describe(field: Field[Any], kind: Any) -> Key:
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
    """Read a section into the class `settings`, and report every unknown, missing or unusable key.

    The result is None if a value that shapes may depend on is missing or unusable. `layer` is the section's index, from
    which negative layer numbers count back. `forks` maps a key that AlexeyAB's Darknet lacks to the fork that has it.
    """
    keys = keys_of(cast(Hashable, settings))
    values = {}
    usable = True
    for name, entry in section.entries.items():
        warn = partial(report.warn, file=section.file, line=entry.line)
        if name not in keys:
            hint = f"; {forks[name]} reads it" if name in forks else (suggest(name, keys) or _UNLESS_FORKED)
            warn(f"[{section.name}] has no key {entry.key}, so it is ignored, as in C{hint}")
            continue
        key = keys[name]
        if entry.key != key.name:
            warn(f"C Darknet would ignore {entry.key}; write {key.name}")
        try:
            values[key.field] = _read_value(key, entry, section, layer, warn)
        except ValueError as error:
            stops: Stops = "training" if "training" in key.markers else "loading"
            report.add(f"{entry.key}={entry.value[:60]}: {error}", section.file, entry.line, stops)
            # After a bad word or a refused key, the default can stand in, so that later layers are still checked.
            if stops == "loading" and not key.is_word and "refused" not in key.markers:
                usable = False
    for name, key in keys.items():
        if key.is_required and name not in section.entries:
            report.add(f"[{section.name}] needs a line {key.name}=", section.file, section.line)
            usable = False
    return settings(**values) if usable else None


def _read_value(key: Key, entry: Entry, section: Section, layer: int, warn: Warn) -> object:
    """Raises ValueError for an unusable value, and warns where C would read another."""
    if key.is_word:
        return _read_word(key, entry, warn)
    if hasattr(key.kind, "parse"):
        return key.kind.parse(section.source.follow(entry.value))
    if not key.is_list:
        return _read_number(key, entry.value, layer, warn)
    # C counts commas to find a list's length. It reads no more anchors than it has room for.
    if key.name != "anchors":
        if entry.value.endswith(","):
            warn("C Darknet reads a trailing comma as one more item, 0; delete it")
        if "," in entry.comment:
            warn("C Darknet may read on into this comment; move it to its own line")
    return tuple(_read_number(key, item, layer, warn) for item in entry.value.rstrip(",").split(","))


def _read_word(key: Key, entry: Entry, warn: Warn) -> object:
    word = entry.value.lower()
    for synonym in key.marked(Synonym):
        if word == synonym.word:
            word = synonym.means
            if synonym.warning:
                warn(synonym.warning)
    words = get_args(key.kind)
    if word not in words:
        hint = suggest(word, words) or "."
        if "lenient" not in key.markers:
            raise ValueError(f"AlexeyAB's Darknet has no such {key.name}{hint} Use {', '.join(words)}")
        warn(f"{key.name}={entry.value[:60]} is taken as {key.default}, as in C{hint} There are {', '.join(words)}")
        return key.default
    if entry.value != entry.value.lower():
        warn(f"C Darknet would not recognise {entry.value}; write {word}")
    if entry.comment:
        warn("C Darknet takes a comment as part of the word; move it to its own line")
    return word


def _read_number(key: Key, text: str, layer: int, warn: Warn) -> float:
    is_float = key.kind is float
    prefix = (_FLOAT if is_float else _INTEGER).match(text)
    if prefix is None:
        raise ValueError(f"{text[:20]!r} is not {'a number' if is_float else 'a whole number'}")
    number = float(prefix[0]) if is_float else int(prefix[0])
    if not math.isfinite(number):
        raise ValueError(f"{text[:20]} is too large")
    if not re.fullmatch(r"(\.0*)?", text[prefix.end() :]):  # C reads up to the first odd character
        wanted = "one number, with a point for decimals" if is_float else "one whole number, in digits"
        warn(f"{key.name}: {text[:20]} is read as {prefix[0]}, as in C; write {wanted}")
    for bounds in key.marked(Between):
        if number < bounds.least:
            raise ValueError(f"it must be at least {bounds.least:,}")
        if number > bounds.most:
            raise ValueError(f"it is past the limit of {bounds.most:,}")
    if number and "refused" in key.markers:
        raise ValueError("C Darknet applies this on a GPU and ignores it on a CPU; darknet-py does not support it")
    if "layer" in key.markers:
        if number < 0:
            number += layer
        if not 0 <= number < layer:
            reach = f"layers 0 to {layer - 1}" if layer else "no other layer"
            raise ValueError(f"layer {number} is not there to read: this is layer {layer}, which sees {reach}")
    return bool(number) if key.kind is bool else number
