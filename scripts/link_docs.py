"""Refresh the line numbers in the docs' links to code.

Such a link has a function's, class's or method's name as its text: [`Yolo.boxes`](../darknet_py/some/file.py#L12).
Write any number in a new one, and run this script.
"""

import ast
import re
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
_CODE_LINK = re.compile(r"\[`(?P<name>[\w.]+)`\]\((?P<path>[^()#:\s]+\.py)#L\d+\)")


def pages() -> list[Path]:
    return [*sorted(ROOT.glob("[A-Z]*.md")), *sorted((ROOT / "docs").rglob("*.md"))]


def line_of(name: str, file: Path) -> int:
    """The line on which `file` defines `name`, which is dotted for a method."""
    if not file.is_file():
        raise LookupError(f"there is no file {file}, where {name} should be")
    body, line = ast.parse(file.read_text(encoding="utf-8")).body, 0
    for part in name.split("."):
        definitions = {node.name: node for node in body if isinstance(node, ast.FunctionDef | ast.ClassDef)}
        if part not in definitions:
            raise LookupError(f"{file} does not define {name}")
        body, line = definitions[part].body, definitions[part].lineno
    return line


def refreshed(page: Path) -> str:
    """The page's text with the current line in each link to code."""

    def current(link: re.Match[str]) -> str:
        return f"[`{link['name']}`]({link['path']}#L{line_of(link['name'], page.parent / link['path'])})"

    return _CODE_LINK.sub(current, page.read_text(encoding="utf-8"))


def main() -> None:
    for page in pages():
        try:
            text = refreshed(page)
        except LookupError as error:
            raise SystemExit(f"{page.relative_to(ROOT)}: {error}; correct the link") from None
        if text != page.read_text(encoding="utf-8"):
            page.write_text(text, encoding="utf-8", newline="\n")
            print(f"refreshed {page.relative_to(ROOT)}")


if __name__ == "__main__":
    main()
