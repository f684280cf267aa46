"""Finding the files in a folder or a glob. Hidden files are left out, and links are followed but never in a circle."""

import glob
import os
from collections import Counter, deque
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from ..base.errors import warn
from .sniff import CONVERT_THEM, UNREAD_SUFFIXES


def files_under(folder: Path) -> Iterator[Path]:
    """The files of a folder and of all the folders in it, in no particular order."""
    return (file for _, files in _walk(folder) for file in files)


def files_matching(pattern: Path) -> Iterator[Path]:
    """The files that a glob matches, with those in the folders that it matches.

    A part that names something as it stands is no pattern, so x[1]/*.png looks in a folder called x[1].
    """
    found = [Path()]
    for part in pattern.parts[:-1] if pattern.name == "**" else pattern.parts:
        found = list(dict.fromkeys(match for folder in found for match in _matches(folder, part)))
    return (file for match in found for file in (files_under(match) if os.path.isdir(match) else [match]))


def with_suffixes(files: Iterable[Path], suffixes: Collection[str], origin: Path) -> list[Path]:
    """The files with one of the suffixes, sorted. It warns of pictures and videos in formats that we cannot read."""
    distinct = set(files)
    if unread := Counter(file.suffix.lower() for file in distinct if file.suffix.lower() in UNREAD_SUFFIXES):
        counts = ", ".join(f"{count} {suffix}" for suffix, count in sorted(unread.items()))
        warn(f"{origin}: skipped files of kinds that are not read ({counts}); {CONVERT_THEM}")
    return sorted(file for file in distinct if file.suffix.lower() in suffixes)


def _matches(folder: Path, part: str) -> list[Path]:
    if part == "**":
        return [inner for inner, _ in _walk(folder)] if os.path.isdir(folder) else []
    if os.path.lexists(folder / part):
        return [folder / part]
    return [folder / name for name in glob.iglob(part, root_dir=folder)]


def _walk(top: Path) -> Iterator[tuple[Path, list[Path]]]:
    """Each folder under `top` once, with its files. Links come last, so that a folder keeps its own name."""
    seen = set(Path(os.path.realpath(top)).parents)  # a link to one of these leads back here
    waiting = deque([top])
    while waiting:
        folder = waiting.popleft()
        if (real := Path(os.path.realpath(folder))) in seen:
            continue
        seen.add(real)
        try:
            entries = [folder / name for name in sorted(os.listdir(folder)) if not name.startswith(".")]
        except OSError as error:
            warn(f"{folder}: skipped this folder: {error.strerror}")
            continue
        files = []
        for entry in entries:
            if not os.path.isdir(entry):
                files.append(entry)
            elif os.path.islink(entry):
                waiting.append(entry)
            else:
                waiting.appendleft(entry)
        yield folder, files
