"""The ids by which COCO's files know each picture and each class."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path, PurePosixPath
from typing import Self

from ..base.errors import DarknetError, warn
from ..formats.coco import CocoFile, Id

_COCO_IDS = sorted(set(range(1, 91)) - {12, 26, 29, 30, 45, 66, 68, 69, 71, 83})  # of its 80 classes


@dataclass(frozen=True)
class CocoIds:
    """`images` is by a picture's path, and `categories` by the network's class.

    Where a method takes `mapped`, that has the network's class for each class of the labels, if they differ.
    """

    images: dict[str, Id]
    categories: dict[int, Id]

    @classmethod
    def made_up(cls, pictures: Iterable[object], names: Sequence[str], mapped: Sequence[int] | None) -> Self:
        """The ids that C gives: COCO's own for its 80 classes, and otherwise the labels' numbers."""
        classes = mapped or range(len(names))
        is_coco = len(classes) == len(_COCO_IDS) and (names[classes[0]], names[classes[-1]]) == ("person", "toothbrush")
        categories: Sequence[Id] = _COCO_IDS if is_coco else range(len(classes))
        return cls(_image_ids(map(str, pictures)), dict(zip(classes, categories, strict=True)))

    @classmethod
    def of(cls, file: CocoFile, pictures: Iterable[str], names: Sequence[str], mapped: Sequence[int] | None) -> Self:
        """The ids that a file of annotations has for these pictures and classes."""
        classes = mapped or range(len(names))
        categories = _categories_in(file, [names[number] for number in classes])
        return cls(_images_in(file, pictures), dict(zip(classes, categories, strict=True)))


def _image_ids(pictures: Iterable[str]) -> dict[str, Id]:
    """The number that a picture's name ends in, or else its name. Pictures that would share one get new numbers."""
    ids: dict[str, Id] = {}
    for picture in pictures:
        digits = re.search(r"[0-9]{1,18}$", stem := Path(picture).stem)
        ids[picture] = int(digits[0]) if digits else stem
    counts = Counter(ids.values())
    if shared := [picture for picture, each in ids.items() if counts[each] > 1]:
        first = 1 + max((each for each in ids.values() if isinstance(each, int) and counts[each] == 1), default=0)
        ids |= zip(shared, count(first))
        warn(
            f"{len(shared)} pictures would share an image_id, so in the list's order they are numbered from {first}; "
            "--annotations takes the ids from a COCO file"
        )
    return ids


def _images_in(file: CocoFile, pictures: Iterable[str]) -> dict[str, Id]:
    """A picture is the image with its name or, of several, the one whose folders it also has."""
    by_stem = defaultdict(list)
    for key, image in file.images.items():
        path = PurePosixPath(image.picture.replace("\\", "/"))
        by_stem[path.stem].append((key, path.parts))
    ids: dict[str, Id] = {}
    for picture in pictures:
        found = by_stem[(own := Path(picture).absolute()).stem]
        if len(found) > 1:
            found = [(key, parts) for key, parts in found if own.parts[-len(parts) :] == parts]
        if len(found) != 1:
            raise DarknetError(f"{file.path}: no one image in it is {picture}; give the annotations of the scored list")
        ids[picture] = found[0][0]
    if len(set(ids.values())) < len(ids):
        raise DarknetError(f"{file.path}: several of the pictures have the name of one image in it")
    return ids


def _categories_in(file: CocoFile, names: Sequence[str]) -> list[Id]:
    """By name. Darknet spells six of COCO's names in its own way, so two lists that mostly agree are taken in order."""
    by_name = {name.casefold(): key for key, name in file.categories.items()}
    found, in_order = [by_name.get(name.casefold()) for name in names], list(file.categories)
    if None not in found:
        return [key for key in found if key is not None]
    if len(found) == len(in_order) and all(key in (None, other) for key, other in zip(found, in_order, strict=True)):
        if found.count(None) > len(found) / 2:
            warn(f"{file.path}: its categories have other names than the classes, so they are matched by their order")
        return in_order
    raise DarknetError(f"{file.path}: it has no category {names[found.index(None)]!r}; make the class names agree")
