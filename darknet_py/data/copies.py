"""Telling which of a data set's pictures are copies of one another."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from pathlib import Path

from ..formats.files import sha256_of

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
