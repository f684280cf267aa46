"""Looks at a data set's picture files: whether each one decodes, and what it looks like."""

import os
import re
import zlib
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from ..base.errors import DarknetError, Problem, Report
from ..base.files import sha256_of
from ..base.types import Size

_AT_ONCE = 256  # pictures handed to the threads
_THUMBNAIL = 16, 16
# What Roboflow, augmentation scripts and file managers add to the name of the original.
_ROBOFLOW = r"(_[a-z]{3,4})?\.rf\.[0-9a-z]{20,}"
_ADDED = re.compile(
    rf"({_ROBOFLOW}|[-_ ]+(aug(mented)?|flip(ped)?|[hv]flip|rot(ated)?|copy)[-_ (]*\d*\)?)+$", re.IGNORECASE
)


class PictureInfo(NamedTuple):
    size: Size  # once it is upright
    orientation: int  # EXIF's, from 1 to 8
    differs_from_c: bool  # whether C Darknet reads it as nearly blank, or not at all
    checksum: int  # of its pixels
    thumbnail: bytes  # in grey

    @property
    def stored_size(self) -> Size:
        return self.size[::-1] if self.orientation >= 5 else self.size


def examine_pictures(
    pictures: Sequence[Path], origin: Path, report: Report, as_darknet: bool = False
) -> dict[Path, PictureInfo]:
    """Decode each picture now, so that a bad one does not end a run hours later, and describe those that decode.

    The others are reported, with `origin` as the list or the folder that named them.
    """
    distinct = list(dict.fromkeys(pictures))
    infos = {}
    with ThreadPoolExecutor() as pool:
        for start in range(0, len(distinct), _AT_ONCE):
            some = distinct[start : start + _AT_ONCE]
            outcomes = pool.map(lambda picture: _examine(picture, origin, as_darknet), some)
            for picture, (info, problems) in zip(some, outcomes, strict=True):
                report.problems += problems
                if info:
                    infos[picture] = info
    return infos


def _examine(picture: Path, origin: Path, as_darknet: bool) -> tuple[PictureInfo | None, list[Problem]]:
    import cv2  # only here, so that checking a cfg does not need OpenCV

    from ..media.decoding import PictureFile

    if not os.path.lexists(picture):
        message = f"{picture} does not exist, neither from the working directory nor from this file's folder"
        return None, [Problem(message, str(origin))]
    try:
        file = PictureFile(picture, as_darknet)
        grey = file.decode(1)  # the cheapest way to read all of it
    except DarknetError as error:
        return None, [Problem(f"{error}. Mend it or take it off the list", str(origin))]
    height, width, _ = grey.shape
    step = max(min(height, width) // 256, 1)
    thumbnail = cv2.resize(grey[::step, ::step], _THUMBNAIL, interpolation=cv2.INTER_AREA).tobytes()
    orientation = file.orientation if file.is_turned else 1
    info = PictureInfo((width, height), orientation, file.differs_from_c, zlib.crc32(grey.tobytes()), thumbnail)
    is_damaged = file.is_damaged or file.is_corrupt_jpeg()
    return info, [Problem(file.damage, str(origin), stops="nothing")] if is_damaged else []


def warn_of_rotations(pictures: Iterable[Path], infos: dict[Path, PictureInfo], origin: Path, report: Report) -> None:
    if turned := [picture for picture in pictures if infos[picture].orientation != 1]:
        report.warn(
            f"{len(turned)} of {len(infos)} pictures carry an EXIF rotation, such as {turned[0]}. They are turned "
            "upright, so their labels must have been drawn on the upright pictures",
            origin,
            pictures=turned,
        )


def warn_of_what_c_cannot_read(infos: dict[Path, PictureInfo], origin: Path, report: Report) -> None:
    if unread := [picture for picture, info in infos.items() if info.differs_from_c]:
        report.warn(
            f"C Darknet reads {len(unread)} of {len(infos)} pictures as nearly blank or not at all, such as "
            f"{unread[0]}. Here they are read as a viewer shows them. For C, convert them to an ordinary JPEG or PNG, "
            "as `darknet-py init` does",
            origin,
        )


def files_in_both(first: Sequence[Path], second: Sequence[Path]) -> set[Path]:
    """The files of either list whose bytes are in the other too. Sizes rule out most, which are then never read."""
    files = set(filter(os.path.isfile, [*first, *second]))
    measures: list[Callable[[Path], object]] = [os.path.getsize, sha256_of]
    for measure in measures:
        values = {file: measure(file) for file in files}
        common = set(map(values.get, first)) & set(map(values.get, second))
        files = {file for file in files if values[file] in common}
    return files


def original_name(picture: Path) -> str:
    """The picture's stem without what marks it as a copy."""
    return _ADDED.sub("", picture.stem)
