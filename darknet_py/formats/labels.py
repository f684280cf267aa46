"""A picture's label file, which has a line for each object: class, centre x, centre y, width and height.

The four numbers of the box are relative to the picture, so they run from 0 to 1.
"""

import math
import os
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ..base.errors import Report
from ..base.file_kinds import FileKind
from ..base.files import Text, read_text
from ..base.types import Floats

# What the four numbers of a box may mean.
CENTRE = "a centre and a size"
TOP_LEFT = "a top left corner and a size"
TWO_CORNERS = "two corners"

_FEWEST_UNFIT = 5  # fewer boxes that leave their pictures say nothing about a set's convention
_LARGEST_SIDE = 1.5  # a box may overhang its picture; a larger number is taken for pixels
_OVERHANG = 0.02  # of the picture: rounding and a careless hand stay within this

AsBox = Callable[[list[float]], Sequence[float]]  # raises ValueError if the numbers make no box
MisreadByC = defaultdict[str, list[Path]]  # the label files that we read and C would not, by the cause


def c_label_path(picture: Path) -> Path:
    """The one place where C looks for a picture's label file (replace_image_to_label)."""
    path = picture.as_posix().replace("/JPEGImages/", "/labels/", 1)
    return _as_txt(re.sub(r"/images/(?=(train|val)201[47]/)", "/labels/", path, count=1))


def _as_txt(path: str) -> Path:
    """`Path.with_suffix` would raise on the line "." that `find . > train.txt` starts a list with."""
    return Path(os.path.splitext(path)[0] + ".txt")


def find_labels(picture: Path) -> Path | None:
    """Find a picture's label file, or return None.

    It is sought where C looks, then beside the picture, then in a labels/ folder that mirrors images/, and last in a
    labels/ folder beside the picture's own.
    """
    beside = _as_txt(os.path.abspath(picture))
    mirrored = Path(re.sub(r"(?i)(.*)/(JPEG)?images/", r"\1/labels/", beside.as_posix()))
    places = [c_label_path(beside), beside, mirrored, beside.parent.parent / "labels" / beside.name]
    return next(filter(os.path.isfile, [*places, *(place.with_suffix(".TXT") for place in places)]), None)


def read_labels(
    path: Path,
    classes: int | None,
    report: Report,
    allow_class_only: bool = False,
    as_box: AsBox | None = None,
    misread_by_c: MisreadByC | None = None,
) -> Floats:
    """Read the valid lines as (n, 5) rows of class, centre x, centre y, width and height, and report the others.

    `allow_class_only` accepts the line `CLASS 0 0 0 0`, which labels a whole picture and has no box. `as_box` is given
    the numbers after the class on a line that has more than four, such as a polygon's. The file is added to
    `misread_by_c` if it belongs there.
    """
    text = read_text(path, FileKind.LABELS)
    rows = []
    for number, line in enumerate(text.lines, start=1):
        if not (fields := line.partition("#")[0].split()):
            continue
        try:
            rows.append(_read_row(fields, classes, as_box))
        except ValueError as error:
            report.add(str(error), path, number)
        else:
            if min(rows[-1][3:]) == 0 and not (allow_class_only and not any(rows[-1][1:])):
                report.warn("this box has no width or no height, so training skips it", path, number)
    if allow_class_only and len(rows) > 1 and not all(any(row[1:]) for row in rows):
        report.add("`CLASS 0 0 0 0` labels the whole picture, so it must be the only line", path)
    if rows and misread_by_c is not None:
        for cause in _what_c_misreads(text):
            misread_by_c[cause].append(path)
    return np.array(rows, np.float32).reshape(-1, 5)


def _what_c_misreads(text: Text) -> list[str]:
    """C scans for "%d %f %f %f %f", and silently drops the rest of the file where that fails (read_boxes)."""
    patterns = {"a decimal comma": r"^[^#\n]*\d,\d", "a comment": "#", "a class written as a decimal": r"^ *\d+\."}
    causes = [cause for cause, pattern in patterns.items() if re.search(pattern, str(text), re.MULTILINE)]
    return causes if text.is_plain else [*causes, f"the encoding {text.encoding}"]


def report_other_conventions(
    boxes: NDArray[np.floating], origin: Path, report: Report, expected: str = CENTRE, only_warn: bool = False
) -> None:
    """Report a whole data set's (n, 4) relative boxes if their numbers follow another convention than `expected`.

    Any one box is valid in several conventions. What gives a set away is that many boxes leave their pictures, while
    nearly all would fit if they were read another way. That is an error only if they leave both across and down, since
    right labels do so at one edge where a fixed camera cuts its objects off.
    """
    first, second = np.hsplit(boxes[boxes[:, 2:].all(1)], 2)
    corners = {
        TWO_CORNERS: (first, second),
        TOP_LEFT: (first, first + second),
        CENTRE: (first - second / 2, first + second / 2),
    }
    is_unfit = {  # (n, 2), for x and for y
        convention: (low < -_OVERHANG) | (high > 1 + _OVERHANG) | (high <= low)
        for convention, (low, high) in corners.items()
    }
    unfit = {convention: int(each.any(1).sum()) for convention, each in is_unfit.items()}
    best = min(unfit, key=unfit.__getitem__)
    if unfit[expected] < max(_FEWEST_UNFIT, len(first) / 10) or unfit[best] >= unfit[expected] / 5:
        return
    is_on_both_axes = is_unfit[expected].sum(0).min() >= max(_FEWEST_UNFIT, len(first) / 20)
    is_certain = is_on_both_axes and unfit[expected] >= len(first) / 5
    report.add(
        f"the numbers of its boxes {'look like' if is_certain else 'may be'} {best}, not {expected}: "
        f"{unfit[expected]} of {len(first)} would leave their pictures. Write {expected} or, if they are so already, "
        "clip the boxes",
        origin,
        stops="loading" if is_certain and not only_warn else "nothing",
    )


def _read_row(fields: list[str], classes: int | None, as_box: AsBox | None) -> list[float]:
    """Parse the fields of one line. Raises ValueError with the likely cause if they are not a class and a box."""
    if "," in fields[0] or any(field.strip(",") != field or field.count(",") > 1 for field in fields):
        raise ValueError("commas; separate the numbers by spaces")
    if len(fields) < 5 or (len(fields) > 5 and not as_box):
        raise ValueError(wrong_columns(len(fields)))
    label, *numbers = [_read_number(field) for field in fields]
    x, y, width, height = as_box(numbers) if as_box and len(numbers) > 4 else numbers
    row = [label, x, y, width, height]
    last = "" if classes is None else f" to {classes - 1}, as there are {classes}"
    if label % 1 or not 0 <= label < (classes or 1_000_000):
        raise ValueError(f"class {fields[0]} is out of range; classes are whole numbers from 0{last}")
    if max(row[1:]) > _LARGEST_SIDE:
        raise ValueError(
            "pixel coordinates; write the centre and the size, not corners, as shares of the picture's sides"
        )
    if not (0 <= x <= 1 and 0 <= y <= 1 and width >= 0 and height >= 0):
        raise ValueError("the centre must lie within 0 to 1, and the size cannot be negative")
    return row


def wrong_columns(count: int) -> str:
    """What is wrong with a line of so many columns. C would take the extra ones for the start of the next label."""
    fault = f"{count} columns where `class x y width height` has 5"
    if count == 6:
        return f"{fault}, and C Darknet would misread every later line; delete the last if it is a score or an id"
    if count > 6:
        return f"{fault}. If these are polygons or keypoints, `darknet-py init` turns them into boxes"
    return fault


def _read_number(field: str) -> float:
    """Blanks part the fields, so a comma within one can only be a decimal comma."""
    with suppress(ValueError):
        number = float(field.replace(",", "."))
        if math.isfinite(number):
            return number
    raise ValueError(f"{field[:20]!r} is not a number; write `class x y width height`, with the class as its number")
