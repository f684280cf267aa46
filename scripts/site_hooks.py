"""MkDocs' hooks, which let the same pages be read on a git host and as a site.

A file of the repository that a page links to becomes a page too, under repository/. Equations become MathML, which a
browser draws with no script.
"""

import html
import posixpath
import re
from pathlib import Path
from typing import Any

from latex2mathml.converter import convert
from mkdocs.structure.files import File, Files
from pygments import highlight
from pygments.formatters import HtmlFormatter
from pygments.lexers import get_lexer_by_name

ROOT = Path(__file__).resolve().parent.parent
_LINK = re.compile(r"\]\((?P<path>[^()#:\s]+)(?P<fragment>#[^()\s]*)?\)")
_EQUATION = re.compile(r'(?s)<(span|div) class="arithmatex">\\[(\[](.*?)\\[)\]]</\1>')
_LANGUAGES = {".py": "python", ".c": "c", ".cfg": "ini"}
_STYLE = """<style>
.md-typeset table code { white-space: pre-wrap; word-break: normal }
math[display="block"] { overflow: auto hidden; padding: 0.3em 0 }
</style>"""


def place_in_site(path: Path) -> str:
    if path.is_relative_to(ROOT / "docs"):
        return path.relative_to(ROOT / "docs").as_posix()
    return f"repository/{path.relative_to(ROOT).as_posix().removesuffix('.md').lstrip('.')}.md"


def with_links_in_site(page: Path, linked: list[Path]) -> str:
    """The page's text, whose targets are added to `linked`."""

    def moved(link: re.Match[str]) -> str:
        target = (page.parent / link["path"]).resolve()
        linked.append(target)
        path = posixpath.relpath(place_in_site(target), posixpath.dirname(place_in_site(page)) or ".")
        fragment = re.sub(r"^#L(\d+)$", r"#line-\1", link["fragment"] or "")
        return f"]({path}{fragment})"

    text = _LINK.sub(moved, page.read_text(encoding="utf-8"))
    return re.sub(r"(?ms)^```math\n(.*?)^```", r"$$\n\1$$", text)


def listing(path: Path) -> str:
    lexer = get_lexer_by_name(_LANGUAGES.get(path.suffix, "text"))
    code = highlight(path.read_text(encoding="utf-8"), lexer, HtmlFormatter(linespans="line", wrapcode=True))
    settings = "---\nsearch: {exclude: true}\nhide: [navigation, toc]\n---"
    return f"{settings}\n# `{path.relative_to(ROOT).as_posix()}`\n\n{code}"


def on_files(files: Files, config: Any) -> None:
    waiting = [ROOT / "docs" / page.src_uri for page in files.documentation_pages()]
    done = set()
    for path in waiting:  # which grows as pages are read
        if path in done or path.suffix == ".png":
            continue
        done.add(path)
        text = with_links_in_site(path, waiting) if path.suffix == ".md" else listing(path)
        if page := files.get_file_from_path(place_in_site(path)):
            page.content_string = text
        else:
            files.append(File.generated(config, place_in_site(path), content=text))


def on_page_content(content: str, **_: Any) -> str:
    def as_mathml(equation: re.Match[str]) -> str:
        return convert(html.unescape(equation[2]), display="block" if equation[1] == "div" else "inline")

    return _STYLE + _EQUATION.sub(as_mathml, content)
