"""Chooses the validation pictures of a data set that states no split, so that the score can be trusted.

1. Pictures of one scene stay on one side, or the model would be scored on what it has learned.
2. Each scene draws a lot from its name, and is held out if that is below the share. Other pictures have no say in it,
   so the split stays put as they are added.
3. A few scenes change sides, to have every class in both parts and the share near the one that was asked for.

Steps 1 and 3 do depend on other pictures. So the cache remembers what was given to training, which then stays there.
"""

import hashlib
import os
import re
from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Sequence
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..base.cache import cache_folder
from ..base.errors import DarknetError
from ..base.files import natural_order
from ..base.outputs import atomic
from ..base.types import Floats, Indices
from .dataset_format import Infos, Labels
from .file_index import grouped
from .pictures import original_name
from .splits import Split

# The least correlation of two thumbnails, for each kind of relation.
_NEXT_FRAME = 0.8
_SAME_SCENE = 0.98
_SAME_PICTURE = 0.9995  # resized or compressed again

_SLACK = 0.25  # by how much of itself the share may be missed before scenes change sides
_LARGEST = 1.75  # times the share: so one of three videos may be held out for a fifth, but not one of two
_GOLDEN_RATIO = (5**0.5 - 1) / 2
_NUMBERED = re.compile(r"(.*?)(\d{1,12})(\D*)", re.DOTALL)
# How `detect --save-labels`, CVAT, Roboflow and people's scripts name a video's frames.
_FRAME = re.compile(r"(?i)(frame|_(mp4|mov|avi))[-_ ]?\d+$|(?<!img)(?<!image)_00\d{4}$")


class Group(NamedTuple):
    """Pictures that stay on one side."""

    lot: float  # from 0 to 1: the lowest are held out
    members: tuple[int, ...]
    classes: frozenset[int]


def hold_out(labels: dict[Path, Labels], infos: Infos, share: float, seed: int, folder: Path) -> Split:
    """Split the pictures of the data set in `folder`, of which there are at least two."""
    pictures = sorted(labels, key=lambda picture: natural_order(str(picture)))
    classes = [frozenset(labels[picture].rows[:, 0].astype(int).tolist()) for picture in pictures]
    lots = [_lot(original_name(picture), seed) for picture in pictures]
    wanted = max(share * len(pictures), 1)

    scenes, *finer = _groupings(pictures, infos)
    parts = _members(scenes)
    for grouping in finer:
        groups = _groups(parts, lots, classes)
        counts = Counter(label for group in groups for label in group.classes)
        stuck = [
            group.members
            for group in groups
            if len(group.members) > _LARGEST * wanted or any(counts[label] == 1 for label in group.classes)
        ]
        has_labels_to_spare = any(group.classes and group.members not in stuck for group in groups)
        if has_labels_to_spare and sum(map(len, stuck)) <= len(pictures) / 2:
            break
        # Too few can be held out whole, so those are cut. The end of a sequence stays held out or new as it grows.
        parts = [members for members in parts if members not in stuck]
        for members in stuck:
            parts += [tuple(members[at] for at in piece) for piece in _members(grouping[list(members)])]
            for sequence in _sequences(pictures, members):
                for place, index in enumerate(reversed(sequence) if len(sequence) * share >= 1 else ()):
                    lots[index] = (place + 0.5) / len(sequence)
    groups = _groups(parts, lots, classes)

    record = cache_folder() / "splits" / _digest(f"{os.path.realpath(folder)} {share} {seed}").hex()
    checksums = [str(infos[picture].checksum) for picture in pictures]
    trained_on = set[str]()
    with suppress(OSError):
        trained_on = set(record.read_text(errors="replace").split())
    unseen = [group for group in groups if trained_on.isdisjoint(checksums[index] for index in group.members)]
    held = _choose(groups, unseen, share, wanted) or _choose(groups, groups, share, wanted) or groups[:1]
    labelled = [group for group in groups if group.classes]
    if len(labelled) > 1 and set(labelled).isdisjoint(held):  # background alone cannot be scored
        held.append(labelled[0])
    valid = sorted(index for group in held for index in group.members)
    train = sorted(set(range(len(pictures))) - set(valid))
    trained_on |= {checksums[index] for index in train}
    with suppress(OSError, DarknetError), atomic(record) as scratch:
        scratch.write_text("\n".join(trained_on - {checksums[index] for index in valid}))

    is_optimistic = not set(scenes[train]).isdisjoint(scenes[valid])
    together = ", with each scene on one side" if len(groups) < len(pictures) else ""
    origin = "within a scene" if is_optimistic else f"at random with seed {seed}{together}"
    train_pictures, valid_pictures = (sorted(pictures[index] for index in part) for part in (train, valid))
    return Split({"train": train_pictures, "valid": valid_pictures}, origin, is_optimistic)


def _choose(groups: Sequence[Group], candidates: Sequence[Group], share: float, wanted: float) -> list[Group]:
    """The `candidates` to hold out, which come with the lowest lot first. No class loses its last group in training."""
    held = set[Group]()
    in_train = Counter(label for group in groups for label in group.classes)
    in_valid = Counter[int]()
    size = 0

    def hold(group: Group) -> None:
        nonlocal size
        if group not in held and len(held) + 1 < len(groups) and all(in_train[label] > 1 for label in group.classes):
            held.add(group)
            in_train.subtract(group.classes)
            in_valid.update(group.classes)
            size += len(group.members)

    candidates = [group for group in candidates if len(group.members) <= _LARGEST * wanted]
    for group in candidates:
        if group.lot < share:
            hold(group)
    for group in candidates:
        if not all(in_valid[label] for label in group.classes):
            hold(group)
    for group in candidates:
        if size < wanted * (1 - _SLACK) and size + len(group.members) / 2 < wanted:
            hold(group)
    for group in reversed(candidates):
        is_too_many = size > wanted * (1 + _SLACK) and size - len(group.members) / 2 > wanted
        if is_too_many and group in held and all(in_valid[label] > 1 for label in group.classes):
            held.remove(group)
            in_valid.subtract(group.classes)
            size -= len(group.members)
    return list(held)


def _groups(parts: Iterable[tuple[int, ...]], lots: Sequence[float], classes: Sequence[frozenset[int]]) -> list[Group]:
    """A group has the lot of its first picture, since those that come later mostly have later names."""
    return sorted(Group(lots[each[0]], each, frozenset().union(*(classes[at] for at in each))) for each in parts)


def _lot(name: str, seed: int) -> float:
    """Steps of the golden ratio spread evenly, so of any ten numbers in a row about two draw a lot below a fifth."""
    numbered = _NUMBERED.fullmatch(name)
    start = _digest(f"{numbered[1] + numbered[3] if numbered else name} {seed}")
    return float(int.from_bytes(start) / 2**64 + int(numbered[2] if numbered else 0) * _GOLDEN_RATIO) % 1


def _digest(text: str) -> bytes:
    return hashlib.sha256(os.fsencode(text)).digest()[:8]


def _groupings(pictures: Sequence[Path], infos: Infos) -> list[Indices]:
    """Each picture's group, in ever finer groupings: scenes, near copies, copies, and pictures on their own."""
    names = list(map(original_name, pictures))
    has_copies = {name for name, picture in zip(names, pictures, strict=True) if name != picture.stem}
    copies = np.arange(len(pictures))
    _join_equal(copies, [infos[picture].checksum for picture in pictures])
    _join_equal(copies, [name if name in has_copies else index for index, name in enumerate(names)])

    looks = _looks([infos[picture].thumbnail for picture in pictures])
    near_copies = copies.copy()
    scenes = copies.copy()
    for start in range(0, len(looks), 256):
        for correlations in looks[start : start + 256] @ looks.T:
            alike = np.flatnonzero(correlations > _SAME_SCENE)
            _join(scenes, alike)
            _join(near_copies, alike[correlations[alike] > _SAME_PICTURE])

    # A camera numbers unrelated pictures too. So unless their names say that they are frames, the pixels decide.
    videos = [(each.parent, name.rstrip("0123456789")) for each, name in zip(pictures, names, strict=True)]
    named = {video for video, name in zip(videos, names, strict=True) if _FRAME.search(name)}
    _join_equal(scenes, [video if video in named else index for index, video in enumerate(videos)])
    for sequence in _sequences(pictures, range(len(pictures))):
        for first, second in pairwise(sequence):
            is_one_video = videos[first] == videos[second] or videos[first] not in named
            if is_one_video and looks[first] @ looks[second] > _NEXT_FRAME:
                _join(scenes, [first, second])
    return [scenes, near_copies, copies, np.arange(len(pictures))]


def _looks(thumbnails: Sequence[bytes]) -> Floats:
    """A vector for each picture, such that the dot product of two is their correlation."""
    looks = np.frombuffer(b"".join(thumbnails), np.uint8).reshape(len(thumbnails), -1).astype(np.float32)
    looks -= looks.mean(1, keepdims=True)
    looks /= np.linalg.norm(looks, axis=1, keepdims=True).clip(min=1)
    return looks


def _sequences(pictures: Sequence[Path], among: Collection[int]) -> Iterable[list[int]]:
    """The pictures of one folder whose names differ only in their numbers."""
    patterns = {index: re.sub(r"\d+", "0", original_name(pictures[index])) for index in among}
    return grouped(((pictures[index].parent, pattern), index) for index, pattern in patterns.items()).values()


def _members(keys: Iterable[Hashable]) -> list[tuple[int, ...]]:
    """The indices that have each key."""
    return list(map(tuple, grouped((key, index) for index, key in enumerate(keys)).values()))


def _join_equal(grouping: Indices, keys: Iterable[Hashable]) -> None:
    for members in _members(keys):
        _join(grouping, list(members))


def _join(grouping: Indices, members: Indices | list[int]) -> None:
    """Merge the groups of these pictures."""
    groups = grouping[members]
    if len(groups) > 1 and groups.min() != groups.max():
        grouping[np.isin(grouping, groups)] = groups.min()
