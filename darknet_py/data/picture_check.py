"""Decodes a data set's pictures before they are used, so that a bad one does not end a run hours later."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from ..base.errors import DarknetError, Report
from ..base.types import Size

_AT_ONCE = 256  # pictures handed to the threads


def report_bad_pictures(pictures: Sequence[Path], origin: Path, report: Report) -> dict[Path, Size]:
    """Report each picture that is missing, unreadable or doubtful, and give the upright sizes of those that decode.

    `origin` is the list or folder that named them.
    """
    from ..media.decoding import PictureFile  # so that checking a cfg does not need OpenCV

    def examine(picture: Path) -> tuple[Report, bool, Size | None]:
        found = Report()
        if not os.path.lexists(picture):
            found.add(
                f"{picture} does not exist, neither from the working directory nor from this file's folder", origin
            )
            return found, False, None
        try:
            file = PictureFile(picture)
            height, width, _ = file.decode(1).shape  # the cheapest way to read all of it
        except DarknetError as error:
            found.add(f"{error}. Mend it or take it off the list", origin)
            return found, False, None
        if file.is_damaged or file.scan_ends_early():
            found.warn(file.damage, origin)
        return found, file.is_turned, (width, height)

    distinct, turned, sizes = list(dict.fromkeys(pictures)), [], {}
    with ThreadPoolExecutor() as pool:
        for start in range(0, len(distinct), _AT_ONCE):
            some = distinct[start : start + _AT_ONCE]
            for picture, (found, is_turned, size) in zip(some, pool.map(examine, some), strict=True):
                report.problems += found.problems
                if size:
                    sizes[picture] = size
                if is_turned:
                    turned.append(picture)
    if turned:
        report.warn(
            f"{len(turned)} of {len(distinct)} pictures carry an EXIF rotation, such as {turned[0]}. They are turned "
            "upright, so their labels must have been drawn on the upright pictures",
            origin,
            pictures=turned,
        )
    return sizes
