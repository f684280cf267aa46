"""A list of pictures: one path a line."""

import os
import re
from pathlib import Path

from ..base import limits
from ..base.errors import DarknetError, Report
from .files import locate, read_text
from .inputs import note_input
from .sniff import FileKind

URL = re.compile(r"[a-zA-Z][a-zA-Z0-9+]+://")


def as_url(text: str) -> str | None:
    """The URL without the blanks and quotes that pasting leaves around it, or None if the text is no URL."""
    bare = text.strip().strip("\"'\ufeff").strip()
    return bare if URL.match(bare) else None


def read_list(path: Path, report: Report, *folders: Path, root: Path | None = None) -> list[str]:
    """The paths of a list, found by `locate` from `root`, or else from `folders` and then from its own.

    A URL stays as it is. Blank lines and quotes are left out, and an empty list is an error.
    """
    text = read_text(path, FileKind.LIST, limits.LIST_BYTES)
    listed: list[str] = []
    doubts_the_encoding = text.is_guessed
    for number, line in enumerate(text.lines, start=1):
        if "\0" in line:
            raise DarknetError(f"{path}:{number}: this line has zero bytes, as a crash leaves them; delete it")
        if written := line.strip().strip('"'):
            listed.append(as_url(written) or str(locate(written, *folders, path.parent, root=root)))
            if doubts_the_encoding and not written.isascii() and not os.path.exists(listed[-1]):
                report.add(f"{written} is not found{text.guess_note}", path, number)
                doubts_the_encoding = False
    for item in listed:
        note_input(item)
    if not listed:
        raise DarknetError(f"{path}: this list is empty; write one picture's path a line")
    return listed
