"""What the charts have in common. They use Matplotlib's `Figure` alone, so they touch no global state."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

_LONGEST_LABEL = 24


def as_label(name: str) -> str:
    """A user's name for Matplotlib, in which `$` would start a formula and a leading `_` hide a legend's line."""
    short = name if len(name) <= _LONGEST_LABEL else f"{name[: _LONGEST_LABEL - 1]}…"
    printable = "".join(letter if letter.isprintable() else "?" for letter in short)
    return (" " if name.startswith("_") else "") + printable.replace("$", r"\$")


@contextmanager
def ignoring_missing_glyphs() -> Iterator[None]:
    """Matplotlib warns of each letter of a name that its font lacks."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        yield
