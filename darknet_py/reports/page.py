"""Filling in a template and writing the page. Jinja escapes every value, so names stay text."""

import base64
import os
from pathlib import Path

from .. import __version__
from ..base.errors import DarknetError
from ..base.files import StrPath, as_path
from ..base.outputs import atomic, report_path


def page_path(given: StrPath, *other_outputs: StrPath | None) -> Path:
    """The suffix is required, since `check --report a.data a.cfg` would otherwise replace a.data."""
    path = as_path(given)
    if path.suffix.lower() not in (".html", ".htm"):
        raise DarknetError(f"--report takes the name of a page to write, such as report.html, not {path}")
    if os.path.abspath(path) in [os.path.abspath(as_path(other)) for other in other_outputs if other]:
        raise DarknetError("--report needs a file of its own")
    return report_path(path, [], "--report")


def write_page(path: Path, template: str, **values: object) -> None:
    import jinja2  # which a slim install lacks

    loader = jinja2.PackageLoader(__package__)
    environment = jinja2.Environment(
        loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters["percent"] = lambda share: f"{100 * share:.1f}"
    environment.filters["count"] = lambda number: f"{number:,}"
    page = environment.get_template(template).render(version=__version__, **values)
    with atomic(path) as scratch:
        scratch.write_text(page, "utf-8", "replace")


def data_uri(kind: str, content: bytes) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"
