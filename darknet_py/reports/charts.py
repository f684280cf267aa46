"""Charts as pictures inside a page.

What the charts have in common. They use Matplotlib's `Figure` alone, so they touch no global state.
"""

import io
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from .page import data_uri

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


if TYPE_CHECKING:
    from matplotlib.axes import Axes


def chart(draw: Callable[["Axes"], object]) -> str:
    """The address of a PNG with one pair of axes, which `draw` fills."""
    from matplotlib.figure import Figure  # which a slim install lacks

    figure = Figure((6, 4.6), dpi=150, layout="constrained")
    draw(axes := figure.subplots())
    axes.spines[["top", "right"]].set_visible(False)
    if axes.get_legend_handles_labels()[0]:
        figure.legend(loc="outside lower center", ncols=4, frameon=False, fontsize="small")
    with ignoring_missing_glyphs():
        figure.savefig(file := io.BytesIO(), format="png")
    return data_uri("png", file.getvalue())
