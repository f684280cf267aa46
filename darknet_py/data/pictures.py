"""Decodes a data set's pictures before they are used, so that a bad one does not end a run hours later.

Telling which of a data set's pictures are copies of one another.
"""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from ..base.errors import DarknetError, Report
from ..base.files import sha256_of
from ..base.types import Size

_AT_ONCE = 256  # pictures handed to the threads


class _Examined(NamedTuple):
    report: Report
    size: Size | None = None
    is_turned: bool = False
    differs_from_c: bool = False


def report_bad_pictures(
    pictures: Sequence[Path], origin: Path, report: Report, as_darknet: bool = False
) -> dict[Path, Size]:
    """Report each picture that is missing, unreadable or doubtful, and give the upright sizes of those that decode.

    `origin` is the list or folder that named them.
    """
    distinct = list(dict.fromkeys(pictures))
    sizes: dict[Path, Size] = {}
    turned, not_as_in_c = [], []
    with ThreadPoolExecutor() as pool:
        for start in range(0, len(distinct), _AT_ONCE):
            some = distinct[start : start + _AT_ONCE]
            outcomes = pool.map(lambda picture: _examine(picture, origin, as_darknet), some)
            for picture, examined in zip(some, outcomes, strict=True):
                report.problems += examined.report.problems
                if examined.size:
                    sizes[picture] = examined.size
                if examined.is_turned:
                    turned.append(picture)
                if examined.differs_from_c:
                    not_as_in_c.append(picture)
    if turned:
        report.warn(
            f"{len(turned)} of {len(distinct)} pictures carry an EXIF rotation, such as {turned[0]}. They are turned "
            "upright, so their labels must have been drawn on the upright pictures",
            origin,
            pictures=turned,
        )
    if not_as_in_c:
        report.warn(
            f"C Darknet reads {len(not_as_in_c)} of {len(distinct)} pictures as nearly blank or not at all, such as "
            f"{not_as_in_c[0]}. Here they are read as a viewer shows them, so a model that learns from them needs "
            "pictures that are converted to 8 bits in C",
            origin,
        )
    return sizes


def _examine(picture: Path, origin: Path, as_darknet: bool) -> _Examined:
    from ..media.decoding import PictureFile  # so that checking a cfg does not need OpenCV

    report = Report()
    if not os.path.lexists(picture):
        report.add(f"{picture} does not exist, neither from the working directory nor from this file's folder", origin)
        return _Examined(report)
    try:
        file = PictureFile(picture, as_darknet)
        height, width, _ = file.decode(1).shape  # the cheapest way to read all of it
    except DarknetError as error:
        report.add(f"{error}. Mend it or take it off the list", origin)
        return _Examined(report)
    if file.is_damaged or file.is_corrupt_jpeg():
        report.warn(file.damage, origin)
    return _Examined(report, (width, height), file.is_turned, file.differs_from_c)


# What Roboflow, augmentation scripts and file managers add to the name of the original.
_ROBOFLOW = r"(_[a-z]{3,4})?\.rf\.[0-9a-z]{20,}"
_ADDED = re.compile(
    rf"({_ROBOFLOW}|[-_ ]+(aug(mented)?|flip(ped)?|[hv]flip|rot(ated)?|copy)[-_ (]*\d*\)?)+$", re.IGNORECASE
)


def content_keys(pictures: Sequence[Path]) -> list[Hashable]:
    """A value for each picture, which is the same for files with the same bytes. Only those of one size are read."""
    sizes = [os.path.getsize(picture) if os.path.isfile(picture) else None for picture in pictures]
    counts = Counter(sizes)
    return [
        sha256_of(picture) if size and counts[size] > 1 else picture
        for picture, size in zip(pictures, sizes, strict=True)
    ]


def original_name(picture: Path) -> str:
    return _ADDED.sub("", picture.stem)


def families(pictures: Sequence[Path]) -> list[list[Path]]:
    """Group the pictures that have the same bytes, or that are named as augmented copies of one original."""
    originals = list(map(original_name, pictures))
    has_copies = {original for original, picture in zip(originals, pictures, strict=True) if original != picture.stem}
    leaders, first_with = list(range(len(pictures))), dict[Hashable, int]()

    def leader_of(index: int) -> int:
        while leaders[index] != index:
            index = leaders[index]
        return index

    for index, (content, original) in enumerate(zip(content_keys(pictures), originals, strict=True)):
        for key in [content, (original,)] if original in has_copies else [content]:
            leaders[leader_of(index)] = leader_of(first_with.setdefault(key, index))
    groups = defaultdict(list)
    for index, picture in enumerate(pictures):
        groups[leader_of(index)].append(picture)
    return list(groups.values())
