"""Charts as pictures inside a page."""

import io
from collections.abc import Callable
from typing import TYPE_CHECKING

from ..base.plotting import ignoring_missing_glyphs
from .page import data_uri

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
