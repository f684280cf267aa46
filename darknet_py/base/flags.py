"""Declaring an option once, as a field of a dataclass that also says what its flag is.

cli/options.py turns such fields into click's options, so that the library does not import click.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from .types import Size


@dataclass(frozen=True)
class Flag:
    """How an option is given on the command line. One whose default is False is a switch."""

    help: str
    metavar: str | None = None
    parse: Callable[[Any], object] = str
    least: int | None = None  # makes it a whole number from this one up
    is_fraction: bool = False  # makes it a number from 0 to 1
    choices: Sequence[str] = ()
    repeats: bool = False
    heading: str | None = None  # begins a group in the help, which the next flags belong to as well


def flag(default: Any, help: str, metavar: str | None = None, **how: Any) -> Any:
    """A field that has a flag of its own name."""
    return field(default=default, metadata={"flag": Flag(help, metavar, **how)})


def flags_of(options: type[Any]) -> dict[str, Flag]:
    """The flags of a dataclass, by the names of their fields."""
    return {each.name: each.metadata["flag"] for each in fields(options) if each.metadata}


def read_size(text: str) -> Size:
    """Read a width and a height from "608x352", or from "416" for a square."""
    if not (match := re.fullmatch(r"([0-9]{1,9})(?:[xX]([0-9]{1,9}))?", text)):
        raise ValueError(f"{text!r} is not a size such as 608x352")
    return int(match[1]), int(match[2] or match[1])
