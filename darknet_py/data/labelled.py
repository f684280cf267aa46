"""Pictures with their labels, as training and scoring take them from any data set."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ..base.errors import Report
from ..base.types import Floats, Size
from ..formats.labels import MisreadByC, c_label_path, find_labels, read_labels, report_other_conventions

NO_LABELS = np.empty((0, 5), np.float32)

_log = logging.getLogger("darknet_py")


@dataclass(frozen=True)
class LabelledPictures:
    """The labels of all the pictures are in one array. A classifier's label is a class with a box of zeros."""

    pictures: Sequence[str]
    rows: Floats  # (n, 5) of class, centre x, centre y, width and height, with the box relative to its picture
    ends: NDArray[np.intp]  # picture i has the rows from ends[i] up to ends[i + 1]
    sizes: NDArray[np.int64] | None = None  # each picture's width and height, if they have been decoded

    @classmethod
    def of(cls, pictures: Sequence[Path], labels: Sequence[Floats]) -> "LabelledPictures":
        """Join the pictures' labels, given as an (n, 5) array for each."""
        rows = np.concatenate([NO_LABELS, *labels])
        return cls([str(picture) for picture in pictures], rows, np.cumsum([0, *map(len, labels)]))

    def __len__(self) -> int:
        return len(self.pictures)

    @property
    def is_class_only(self) -> NDArray[np.bool_]:
        """For each picture, whether its only label is a class with no box."""
        rows_without_a_box = np.flatnonzero(~self.rows[:, 1:].any(1))
        return np.isin(self.ends[:-1], rows_without_a_box) & (np.diff(self.ends) == 1)

    @property
    def owners(self) -> NDArray[np.intp]:
        """For each row, the index of its picture."""
        return np.repeat(np.arange(len(self)), np.diff(self.ends))

    def box_sizes(self, size: Size, is_letterboxed: bool) -> Floats:
        """Each box's width and height in pixels, once its picture has been fitted to an input of this `size`."""
        fitted = np.array(size, np.float32)
        if is_letterboxed and self.sizes is not None:
            fitted = (self.sizes * (fitted / self.sizes).min(1, keepdims=True))[self.owners].astype(np.float32)
        return self.rows[:, 3:] * fitted

    def labels(self, index: int) -> Floats:
        """The (n, 5) rows of one picture."""
        return self.rows[self.ends[index] : self.ends[index + 1]]


def with_txt_labels(
    pictures: Sequence[Path], classes: int | None, origin: Path, report: Report, allow_class_only: bool = False
) -> LabelledPictures:
    """The pictures with the boxes in their .txt files. `origin` is the list or the folder that named them.

    A picture whose label file is missing or empty is background: it shows no object.
    """
    problems_before = len(report.problems)
    misread_by_c = MisreadByC(list)
    labels, missing = [], 0
    for picture in pictures:
        labels.append(NO_LABELS)
        file = find_labels(picture)
        if file is None:
            missing += 1
        else:
            with report.catching():
                labels[-1] = read_labels(file, classes, report, allow_class_only, misread_by_c=misread_by_c)
    report_other_conventions(np.concatenate([NO_LABELS, *labels]), origin, report)
    for cause, files in misread_by_c.items():
        message = f"C Darknet would misread {len(files)} of its label files, which have {cause}, such as {files[0]}"
        report.warn(f"{message}. They are read rightly here, and `darknet-py init` rewrites them for C", origin)
    empty = sum(not len(rows) for rows in labels)
    if any(problem.stops == "loading" for problem in report.problems[problems_before:]):
        return LabelledPictures.of(pictures, labels)  # the counts below would take unreadable files for empty ones
    if empty == len(pictures):
        where = f"the labels of {pictures[0]} belong in {c_label_path(pictures[0])}"
        report.add(f"none of its {empty} pictures has a label: {where}, or in a labels/ folder beside its own", origin)
    elif missing:
        count = f"{empty} of {len(pictures)} pictures are background: {missing} with no label file"
        report.warn(f"{count} and {empty - missing} with an empty one", origin)
    elif empty:
        _log.info("%s: %d of %d pictures are background, with an empty label file", origin, empty, len(pictures))
    return LabelledPictures.of(pictures, labels)
