"""What `init` needs of a form of data set, and the two kinds of label that the forms share."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from functools import cached_property
from pathlib import Path
from typing import ClassVar, NamedTuple

import numpy as np

from ...base.errors import DarknetError, Report
from ...base.types import Floats, Size
from ...formats.annotations import Annotation, class_name
from ...formats.labels import find_labels, read_labels, wrong_columns
from ...formats.names import read_names
from ..labelled import NO_LABELS
from .parts import Split, split_in
from .survey import Survey

BESIDE_THE_LABELS = {"classes.txt", "_darknet.labels"}  # the names that labelImg and Roboflow save with them
_NAMES_FILES = {*BESIDE_THE_LABELS, "predefined_classes.txt"}
_OTHER_SHAPE = 1.02  # a resized picture keeps its proportions to within this


class Labels(NamedTuple):
    """One picture's boxes as (n, 5) rows of class, centre x, centre y, width and height, relative to the picture."""

    rows: Floats
    difficult: Floats = NO_LABELS


class ClassNames(NamedTuple):
    names: list[str]
    origin: str  # such as "from obj.names"


@dataclass
class Form:
    """Reads the data set at `path`, which is a folder or a file in it. A problem goes into `report`."""

    title: ClassVar[str]
    rank: ClassVar[int]  # where a folder holds several forms, the lowest is taken

    path: Path
    survey: Survey
    report: Report

    def __post_init__(self) -> None:
        self.changes = Counter[str]()  # how often each thing was done to a label, by the words that follow the count

    @property
    def is_there(self) -> bool:
        """Whether the data set is in this form."""
        raise NotImplementedError

    @property
    def pictures(self) -> list[Path]:
        return self.survey.pictures

    def remarks(self) -> list[str]:
        """What else the user should know of what was read."""
        return []

    def split(self) -> Split | None:
        return split_in(self.survey, self.pictures, self.report)

    def names(self) -> ClassNames | None:
        raise NotImplementedError

    def labels(self, picture: Path, size: Size, names: Sequence[str] | None) -> Labels | None:
        """The picture's boxes, or None if nothing speaks of it. `names` is None only if `names()` was."""
        raise NotImplementedError

    def number_of(self, name: str, names: Sequence[str] | None) -> int:
        if names and name in names:
            return names.index(name)
        if name in (tidied := [class_name(each) for each in names or ()]):
            return tidied.index(name)
        nearest = "".join(f"; the nearest is {each!r}" for each in get_close_matches(name, names or (), 1))
        raise DarknetError(f"{self.path}: it has the class {name!r}, which --names lacks{nearest}")

    def names_files(self) -> list[ClassNames]:
        """The different lists of names in the shallowest files that have one."""
        files = [file for file in self.survey.files if file.suffix.lower() == ".names" or file.name in _NAMES_FILES]
        found: dict[tuple[str, ...], Path] = {}
        for file in files:
            if len(file.parts) == len(files[0].parts):
                found.setdefault(tuple(read_names(file, Report())), file.relative_to(self.survey.folder))
        return [ClassNames(list(names), f"from {file}") for names, file in found.items()]


class TextForm(Form):
    """A form whose labels are Darknet's, or Ultralytics' longer lines of a polygon."""

    def labels(self, picture: Path, size: Size, names: Sequence[str] | None) -> Labels | None:
        if (file := find_labels(picture)) is None:
            return None
        rows = read_labels(file, len(names) if names else None, self.report, as_box=self.as_box)
        return Labels(rows[rows[:, 3:].all(1)])

    def as_box(self, numbers: list[float]) -> Sequence[float]:
        """The box around a polygon, whose points are x, y, x, y and so on. An oriented box is one with four."""
        if len(numbers) % 2:
            raise ValueError(wrong_columns(6) if len(numbers) == 5 else "this polygon has an x without its y")
        points = np.reshape(numbers, (-1, 2))
        if points.max() > 1.5:
            raise ValueError("this polygon is in pixels, or these are keypoints, which need a data.yaml's kpt_shape")
        low, high = points.min(0).clip(0, 1), points.max(0).clip(0, 1)
        self.changes["polygons became their boxes"] += 1
        return [*(low + high) / 2, *(high - low)]


class PixelForm(Form):
    """A form whose boxes are in pixels, and name their class."""

    def find_annotations(self) -> dict[Path, Annotation]:
        """Each picture that is spoken of, with its boxes."""
        raise NotImplementedError

    @cached_property
    def annotations(self) -> dict[Path, Annotation]:
        return self.find_annotations()

    def labels(self, picture: Path, size: Size, names: Sequence[str] | None) -> Labels | None:
        if (annotation := self.annotations.get(picture)) is None:
            return None
        boxes = annotation.boxes
        corners = np.reshape([box.corners for box in boxes], (-1, 2, 2)) / self._frame(annotation, picture, size)
        low, high = corners.min(1).clip(0, 1), corners.max(1).clip(0, 1)
        rows = np.column_stack([[self.number_of(box.name, names) for box in boxes], (low + high) / 2, high - low])
        rows = rows.astype(np.float32)
        has_area, is_difficult = rows[:, 3:].all(1), np.array([box.is_difficult for box in boxes], bool)
        for index in np.flatnonzero(~has_area):
            self.report.warn(
                f"a box of {boxes[index].name} in {picture.name} has no area, so it is left out", annotation.file
            )
        return Labels(rows[has_area & ~is_difficult], rows[has_area & is_difficult])

    def _frame(self, annotation: Annotation, picture: Path, size: Size) -> tuple[float, float]:
        """The size that the boxes are in. It is the stated one, since pictures are often shrunk after labelling."""
        if min(stated := annotation.size) < 1:
            return size
        if not 1 / _OTHER_SHAPE < (stated[0] / stated[1]) / (size[0] / size[1]) < _OTHER_SHAPE:
            self.report.warn(
                f"it gives {picture.name} as {stated[0]:g}x{stated[1]:g}, but upright it is {size[0]}x{size[1]}. "
                "The boxes are stretched to fit, which is wrong if it was turned or cropped",
                annotation.file,
            )
        return stated
