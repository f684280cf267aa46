"""Finding the files in a folder or a glob. Links are followed, but never in a circle.

Hidden files are left out, and so are pipes and devices, whose reader might wait for ever.
Files are strings here. A folder may hold a million, and a `Path` takes five times the memory.
"""

import glob
import os
import re
from collections import Counter, deque
from collections.abc import Collection, Iterable, Iterator
from itertools import groupby
from pathlib import Path

from ..base.errors import warn
from .sniff import CONVERT_THEM, UNREAD_SUFFIXES


def files_under(folder: Path) -> Iterator[str]:
    """The files of a folder and of all the folders in it, in no particular order."""
    return (file for _, files in _walk(folder) for file in files)


def files_matching(pattern: Path) -> Iterator[str]:
    """The files that a glob matches, with those in the folders that it matches.

    A part that names something as it stands is no pattern, so x[1]/*.png looks in a folder called x[1].
    """
    found = [os.curdir]
    for part in pattern.parts[:-1] if pattern.name == "**" else pattern.parts:
        found = list(dict.fromkeys(str(match) for folder in found for match in _matches(Path(folder), part)))
    for match in found:
        if os.path.isdir(match):
            yield from files_under(Path(match))
        elif not is_special(match):
            yield match


def with_suffixes(files: Iterable[str], suffixes: Collection[str], origin: Path) -> list[str]:
    """The files with one of the suffixes. It warns of pictures and videos in formats that we cannot read.

    They are sorted as text, on which a data set's split and the order of a resumed training depend.
    """
    kept = [file for file in files if (suffix := suffix_of(file)) in suffixes or suffix in UNREAD_SUFFIXES]
    kept.sort(key=lambda file: os.path.normcase(file).replace(os.sep, "\0"))  # as `Path` sorts: folder by folder
    if unread := Counter(suffix_of(file) for file, _ in groupby(kept) if suffix_of(file) in UNREAD_SUFFIXES):
        counts = ", ".join(f"{count} {suffix}" for suffix, count in sorted(unread.items()))
        warn(f"{origin}: skipped files of kinds that are not read ({counts}); {CONVERT_THEM}")
    return [file for file, _ in groupby(kept) if suffix_of(file) in suffixes]


def natural_order(file: str) -> str:
    """A key that sorts folder by folder, and numbers by their value: frame2.jpg comes before frame10.jpg."""
    path = os.path.normcase(file).replace(os.sep, "\0")
    return re.sub("0*([0-9]+)", lambda number: f"{len(number[1]):03}{number[1]}", path)


def is_special(path: str | os.PathLike[str]) -> bool:
    """Whether it is a pipe, a socket or a device. A broken link is none, so that it is reported as missing."""
    return not os.path.isfile(path) and not os.path.isdir(path) and os.path.exists(path)


def suffix_of(file: str | Path) -> str:
    """The suffix with its dot, in lower case."""
    return os.path.splitext(file)[1].lower()


def _matches(folder: Path, part: str) -> Iterable[Path]:
    if part == "**":
        return [inner for inner, _ in _walk(folder)] if os.path.isdir(folder) else []
    if os.path.lexists(folder / part):
        return [folder / part]
    return (folder / name for name in glob.iglob(part, root_dir=folder))


def _walk(top: Path) -> Iterator[tuple[Path, list[str]]]:
    """Each folder under `top` once, with its files. Links come last, so that a folder keeps its own name."""
    seen = set(Path(os.path.realpath(top)).parents)  # a link to one of these leads back here
    waiting = deque([top])
    while waiting:
        folder = waiting.popleft()
        if (real := Path(os.path.realpath(folder))) in seen:
            continue
        seen.add(real)
        prefix = os.path.join(folder, "") if folder.parts else ""
        try:
            entries = [prefix + name for name in sorted(os.listdir(folder)) if not name.startswith(".")]
        except OSError as error:
            warn(f"{folder}: skipped this folder: {error.strerror}")
            continue
        files = []
        for entry in entries:
            if not os.path.isdir(entry):
                if not is_special(entry):
                    files.append(entry)
            elif os.path.islink(entry):
                waiting.append(Path(entry))
            else:
                waiting.appendleft(Path(entry))
        yield folder, files
