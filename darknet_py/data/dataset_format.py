"""What `init` needs of a form of data set, and the two kinds of label that the forms share.

Boxes as labelling tools store them: in pixels, and with their class's name.
"""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from difflib import get_close_matches
from functools import cached_property
from pathlib import Path
from typing import ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..base.errors import DarknetError, Report
from ..base.types import Floats, Size
from ..formats.labels import find_labels, read_labels, wrong_columns
from ..formats.names import read_names
from .dataset import NO_LABELS
from .file_index import Survey
from .splits import Split, split_in

Corners = tuple[float, float, float, float]  # left, top, right and bottom

_THOUSANDS = re.compile(r"-?[1-9]\d{0,2},\d{3}")


class NamedBox(NamedTuple):
    name: str
    corners: Corners
    is_difficult: bool  # VOC's `difficult`, or COCO's `iscrowd`: neither trained on nor scored


@dataclass(frozen=True)
class Annotation:
    """One picture's boxes. `size` is the picture's as the `file` states it, with 0 for a side that it does not."""

    file: Path
    picture: str  # as written
    size: tuple[float, float]
    boxes: list[NamedBox] = field(default_factory=list)


def pixel_number(written: object, what: str) -> float:
    """A size or a position, which may have a decimal comma. Raises ValueError for 1,234, which has two meanings."""
    text = str(written).strip()
    try:
        number = float(text.replace(",", "."))
    except ValueError:
        number = math.nan
    if not math.isfinite(number) or _THOUSANDS.fullmatch(text):
        raise ValueError(f"{what} must be a number, such as 1200 or 12.5, not {text[:20]!r}")
    return number


def around_rotated(corners: Corners, degrees: float) -> Corners:
    """The upright box around one that is rotated about its centre. CVAT stores the corners before the rotation."""
    if not degrees:
        return corners
    left, top, right, bottom = corners
    x, y = (left + right) / 2, (top + bottom) / 2
    cos, sin = abs(math.cos(math.radians(degrees))), abs(math.sin(math.radians(degrees)))
    half_width = (abs(right - left) * cos + abs(bottom - top) * sin) / 2
    half_height = (abs(right - left) * sin + abs(bottom - top) * cos) / 2
    return x - half_width, y - half_height, x + half_width, y + half_height


def class_name(written: object) -> str:
    """A name with single spaces and composed accents, so that the files of two tools do not make two classes of it."""
    return unicodedata.normalize("NFC", " ".join(("" if written is None else str(written)).split()))


BESIDE_THE_LABELS = {"classes.txt", "_darknet.labels"}  # the names that labelImg and Roboflow save with them
_NAMES_FILES = {*BESIDE_THE_LABELS, "predefined_classes.txt"}
_OTHER_SHAPE = 1.02  # a resized picture keeps its proportions to within this
# For each EXIF orientation, whether x and y are then mirrored. From 5 on, they change places first.
_MIRRORED = {2: (True, False), 3: (True, True), 4: (False, True), 6: (True, False), 7: (True, True), 8: (False, True)}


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
    sizes: dict[Path, Size] = field(default_factory=dict)  # of the upright pictures, once they have been decoded
    turned: set[Path] = field(default_factory=set)  # the pictures whose boxes were drawn before their EXIF rotation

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

    def labels(self, picture: Path, names: Sequence[str] | None) -> Labels | None:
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

    def labels(self, picture: Path, names: Sequence[str] | None) -> Labels | None:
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

    def labels(self, picture: Path, names: Sequence[str] | None) -> Labels | None:
        if (annotation := self.annotations.get(picture)) is None:
            return None
        boxes = annotation.boxes
        corners = self._upright_corners(annotation, picture)
        low, high = corners.min(1).clip(0, 1), corners.max(1).clip(0, 1)
        rows = np.column_stack([[self.number_of(box.name, names) for box in boxes], (low + high) / 2, high - low])
        rows = rows.astype(np.float32)
        has_area, is_difficult = rows[:, 3:].all(1), np.array([box.is_difficult for box in boxes], bool)
        for index in np.flatnonzero(~has_area):
            self.report.warn(
                f"a box of {boxes[index].name} in {picture.name} has no area, so it is left out", annotation.file
            )
        return Labels(rows[has_area & ~is_difficult], rows[has_area & is_difficult])

    def _upright_corners(self, annotation: Annotation, picture: Path) -> NDArray[np.float64]:
        """Each box's two corners as (n, 2, 2), relative to the upright picture.

        Boxes are in the size that their file states, since pictures are often shrunk after labelling.
        """
        size = self.sizes[picture]
        stated = annotation.size if min(annotation.size) >= 1 else size
        corners = corners_of(annotation) / stated
        if picture in self._sideways and self._are_sides_swapped:
            self.changes["pictures have their width and height swapped in their labels, going by the boxes"] += 1
            return corners_of(annotation) / stated[::-1]
        orientation = self._ignored_orientation(picture, stated)
        if orientation > 1:
            self.turned.add(picture)
            corners = corners[..., ::-1] if orientation >= 5 else corners
            return np.where(_MIRRORED.get(orientation, False), 1 - corners, corners)
        if not _have_one_shape(stated, size):
            self.report.warn(
                f"it gives {picture.name} as {stated[0]:g}x{stated[1]:g}, but upright it is {size[0]}x{size[1]}. "
                "The boxes are stretched to fit, which is wrong if it was turned or cropped",
                annotation.file,
            )
        return corners

    def _ignored_orientation(self, picture: Path, stated: tuple[float, float]) -> int:
        """The picture's EXIF orientation if its boxes were drawn without it, or else 1."""
        if not self._ignores_exif:
            return 1
        orientation = _orientation(picture)
        stored = self.sizes[picture][::-1] if orientation >= 5 else self.sizes[picture]
        return orientation if _have_one_shape(stated, stored) else 1

    @cached_property
    def _ignores_exif(self) -> bool:
        """Only a quarter turn shows in a stated size. A tool that ignored those has ignored half turns too."""
        return not self._are_sides_swapped and any(_orientation(picture) >= 5 for picture in self._sideways)

    @cached_property
    def _sideways(self) -> dict[Path, Annotation]:
        """The annotations that state a picture's height as its width, and its width as its height."""
        return {
            picture: annotation
            for picture, annotation in self.annotations.items()
            if picture in self.sizes
            and _have_one_shape(annotation.size[::-1], self.sizes[picture])
            and not _have_one_shape(annotation.size, self.sizes[picture])
        }

    @cached_property
    def _are_sides_swapped(self) -> bool:
        """Whether those have their boxes on the upright pictures all the same, as more of the boxes then fit."""
        as_stated = sum(count_overhanging(each, each.size) for each in self._sideways.values())
        swapped = sum(count_overhanging(each, each.size[::-1]) for each in self._sideways.values())
        return swapped < as_stated


def corners_of(annotation: Annotation) -> NDArray[np.float64]:
    """Each box's two corners as (n, 2, 2), in pixels."""
    return np.array([box.corners for box in annotation.boxes], np.float64).reshape(-1, 2, 2)


def count_overhanging(annotation: Annotation, size: tuple[float, float]) -> int:
    """How many of the boxes reach past the right or the bottom of a picture of this size."""
    return int((corners_of(annotation) / size > _OTHER_SHAPE).any((1, 2)).sum())


def _have_one_shape(stated: tuple[float, float], size: Size) -> bool:
    return min(stated) >= 1 and 1 / _OTHER_SHAPE < (stated[0] / stated[1]) / (size[0] / size[1]) < _OTHER_SHAPE


def _orientation(picture: Path) -> int:
    from ..media.decoding import PictureFile  # so that checking a cfg does not need OpenCV

    file = PictureFile(picture)
    return file.orientation if file.is_turned else 1
