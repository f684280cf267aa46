"""Writes a report from its template, with the charts and the pictures that go into it.

Jinja escapes every value, so names stay text. Matplotlib and Jinja, which a slim install lacks, and OpenCV are imported
only once they are used.
"""

import base64
import io
import math
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from .. import __version__
from ..base.boxes import as_xyxy
from ..base.errors import DarknetError, muting, option
from ..base.files import StrPath, as_path
from ..base.ledger import Outputs, marked_by
from ..base.outputs import write_text
from ..base.types import Floats, Pixels

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_LONGEST_CHART_LABEL = 24
_LONGEST_BOX_LABEL = 28
_MOST_BOXES = 500  # of each kind in a figure
_MOST_BOX_LABELS = 24
_WIDTH = 400  # of every figure, in the units of its boxes


def page_path(given: StrPath, force: bool, *other_outputs: StrPath | None) -> Path:
    """Check a report's path. Without the rule on its suffix, `check --report a.data a.cfg` would replace a.data."""
    path = as_path(given)
    if path.suffix.lower() not in (".html", ".htm"):
        raise DarknetError(f"{option('report')} takes the name of a page to write, such as report.html, not {path}")
    if os.path.abspath(path) in [os.path.abspath(as_path(other)) for other in other_outputs if other]:
        raise DarknetError(f"{option('report')} needs a file of its own")
    return Outputs("report", force).report_path(path, marked_by(rb"<footer>Made by darknet-py "))


def write_page(path: Path, template: str, **values: object) -> None:
    import jinja2

    loader = jinja2.PackageLoader(__package__)
    environment = jinja2.Environment(
        loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters["percent"] = lambda share: f"{100 * share:.1f}"
    environment.filters["count"] = lambda number: f"{number:,}"
    write_text(path, environment.get_template(template).render(version=__version__, **values))
    Outputs("report", None).record(path)


def chart(draw: Callable[["Axes"], object]) -> str:
    """The address of a PNG with one pair of axes, which `draw` fills. Without pyplot, it touches no global state."""
    import matplotlib.figure

    figure = matplotlib.figure.Figure((6, 4.6), dpi=150, layout="constrained")
    axes = figure.subplots()
    draw(axes)
    axes.spines[["top", "right"]].set_visible(False)
    if axes.get_legend_handles_labels()[0]:
        figure.legend(loc="outside lower center", ncols=4, frameon=False, fontsize="small")
    file = io.BytesIO()
    with muting():  # Matplotlib warns of each letter that its font lacks
        figure.savefig(file, format="png")
    return _data_uri("png", file.getvalue())


def as_label(name: str) -> str:
    """A user's name for Matplotlib, in which `$` would start a formula and a leading `_` hide a legend's line."""
    short = name if len(name) <= _LONGEST_CHART_LABEL else f"{name[: _LONGEST_CHART_LABEL - 1]}…"
    printable = "".join(letter if letter.isprintable() else "?" for letter in short)
    return (" " if name.startswith("_") else "") + printable.replace("$", r"\$")


class Boxes(NamedTuple):
    """Boxes that are drawn alike. `kind` is their class in the style sheet."""

    kind: str
    boxes: Floats  # (n, 4) of centre x, centre y, width and height, relative to the picture
    labels: Iterable[str] = ()


class Figure(NamedTuple):
    """A picture for the macro `figures`. Its boxes are SVG over a JPEG, so they stay sharp and names stay text."""

    caption: str
    image: str
    width: int
    height: int
    outlines: list[tuple[str, str]]  # a kind, and the SVG path of its boxes
    labels: list[tuple[str, int, int, str]]  # a kind, x, y and the text


def figure_of(picture: str | Pixels, caption: str, groups: Iterable[Boxes], pixels: int) -> Figure | None:
    """`picture` is a file or BGR pixels, and is shrunk to that many `pixels`. A file that cannot be read gives None."""
    from ..media.pictures import averaged_down, encoded, read_pixels

    try:
        image = read_pixels(picture, 3) if isinstance(picture, str) else picture
    except DarknetError:
        return None
    height, width = image.shape[:2]
    scale = min(math.sqrt(pixels / (width * height)), 2000 / max(width, height))
    if scale < 1:
        image = averaged_down(image, (max(round(width * scale), 1), max(round(height * scale), 1)))
    size = _WIDTH, max(round(_WIDTH * height / width), 1)
    outlines = []
    labels = []
    for kind, boxes, texts in groups:
        corners = (as_xyxy(boxes[:_MOST_BOXES]).clip(0, 1) * (size * 2)).round().astype(int)
        outlines.append((kind, "".join(f"M{x1} {y1}H{x2}V{y2}H{x1}Z" for x1, y1, x2, y2 in corners)))
        for (left, top, _, _), text in zip(corners[:_MOST_BOX_LABELS].tolist(), texts, strict=False):
            text = text if len(text) <= _LONGEST_BOX_LABEL else f"{text[: _LONGEST_BOX_LABEL - 7]}…{text[-6:]}"
            x = max(min(left + 2, _WIDTH - 5 * len(text)), 0)
            y = min(top + 10, size[1] - 2)
            labels.append((kind, x, y, text))
    return Figure(caption, _data_uri("jpeg", encoded(image, Path("figure.jpg"), quality=75)), *size, outlines, labels)


def _data_uri(kind: str, content: bytes) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"
