"""What it takes to read a format of data set, and the work that all formats with boxes in pixels share.

To add a format, subclass one of the three classes of formats here, and enter it in `importing.FORMATS`.
"""

import json
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from difflib import get_close_matches
from functools import cached_property
from pathlib import Path
from typing import ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..base.errors import DarknetError, Report, Stops, option
from ..base.files import suffix_of
from ..base.types import Floats
from ..formats.names import read_names
from .dataset import NO_LABELS
from .file_index import FileIndex
from .pictures import PictureInfo
from .splits import Split, split_in

Corners = tuple[float, float, float, float]  # left, top, right and bottom
Sides = tuple[float, float]  # width and height
Infos = dict[Path, PictureInfo]

NAMES_BESIDE_LABELS = {"classes.txt", "_darknet.labels"}  # as labelImg and Roboflow save them
_NAMES_FILES = {*NAMES_BESIDE_LABELS, "predefined_classes.txt"}
_TOLERANCE = 1.02  # a resized picture keeps its proportions to within this, and a box stays as far inside its picture
# For each EXIF orientation, whether x and y are then mirrored. From 5 on, they change places first.
_MIRRORED = {2: (True, False), 3: (True, True), 4: (False, True), 6: (True, False), 7: (True, True), 8: (False, True)}
_THOUSANDS = re.compile(r"-?[1-9]\d{0,2},\d{3}")


class Labels(NamedTuple):
    """One picture's boxes as (n, 5) rows of class, centre x, centre y, width and height, relative to the picture."""

    rows: Floats
    difficult: Floats = NO_LABELS


class ClassNames(NamedTuple):
    names: list[str]
    origin: str  # such as "from obj.names"


@dataclass
class DatasetFormat:
    """Reads the data set at `path`, which is a folder or a file in it. A problem goes into `report`."""

    title: ClassVar[str]

    path: Path
    index: FileIndex
    report: Report
    notes: Counter[str] = field(default_factory=Counter)  # what to tell the user, as counts by the words that follow
    turned: set[Path] = field(default_factory=set)  # the pictures whose boxes were drawn before their EXIF rotation

    @cached_property
    def picture_index(self) -> FileIndex:
        """A file that was given alone may lie in annotations/, with its pictures in a folder beside that."""
        is_apart = not self.path.is_dir() and not self.index.pictures
        return FileIndex(self.index.folder.parent) if is_apart else self.index

    def is_present(self) -> bool:
        """Whether the data set is in this format."""
        raise NotImplementedError

    def pictures(self) -> list[Path]:
        return self.index.pictures

    def split(self) -> Split | None:
        """The split that the data set states, if any."""
        return split_in(self.picture_index, self.pictures(), self.report)

    def names(self) -> ClassNames | None:
        raise NotImplementedError

    def read_labels(self, pictures: Iterable[Path], names: Sequence[str], infos: Infos) -> dict[Path, Labels]:
        """The boxes of those pictures that the data set has labels for. `names` is empty if they are not known."""
        raise NotImplementedError

    def number_of(self, name: str, names: Sequence[str]) -> int:
        if name in names:
            return names.index(name)
        if name in (tidied := [class_name(each) for each in names]):
            return tidied.index(name)
        nearest = "".join(f"; the nearest is {each!r}" for each in get_close_matches(name, names, 1))
        raise DarknetError(f"{self.path}: it has the class {name!r}, which {option('names')} lacks{nearest}")

    def names_files(self) -> list[ClassNames]:
        """The different lists of names in the shallowest files that have one."""
        files = [file for file in self.index.files if file.suffix.lower() == ".names" or file.name in _NAMES_FILES]
        found: dict[tuple[str, ...], Path] = {}
        for file in files:
            if len(file.parts) == len(files[0].parts):
                found.setdefault(tuple(read_names(file, Report())), file.relative_to(self.index.folder))
        return [ClassNames(list(names), f"from {file}") for names, file in found.items()]


class NamedBox(NamedTuple):
    name: str
    corners: Corners
    is_difficult: bool = False  # VOC's `difficult`, or COCO's `iscrowd`: neither trained on nor scored


@dataclass(frozen=True)
class Annotation:
    """One picture's boxes in pixels. `size` is the picture's as the `file` states it, or 0 where it does not."""

    file: Path
    picture: str  # as written
    size: Sides
    boxes: list[NamedBox] = field(default_factory=list)

    @property
    def corners(self) -> NDArray[np.float64]:
        """Each box's two corners as (n, 2, 2)."""
        return np.array([box.corners for box in self.boxes], np.float64).reshape(-1, 2, 2)

    def size_or(self, default: Sides) -> Sides:
        return self.size if min(self.size) >= 1 else default

    def count_overhanging(self, size: Sides) -> int:
        """How many of the boxes reach past the right or the bottom of a picture of this size."""
        return int((self.corners / size > _TOLERANCE).any((1, 2)).sum())


class PixelFormat(DatasetFormat):
    """A format whose boxes are in pixels and name their class. A subclass needs only `title`, `suffix` and `read`."""

    suffix: ClassVar[str]
    conflict_stops: ClassVar[Stops] = "loading"  # how grave it is if two annotations of a picture differ

    def read(self, file: Path) -> Iterable[Annotation]:
        """The file's annotations. One of the same suffix in another format has none."""
        raise NotImplementedError

    def files(self) -> list[Path]:
        if self.path.is_dir():
            return self.index.with_suffix(self.suffix)
        return [self.index.folder / self.path.name] if suffix_of(self.path) == self.suffix else []

    def picture_of(self, annotation: Annotation) -> Path | None:
        return self.picture_index.picture_for(annotation.picture, annotation.file)

    def is_present(self) -> bool:
        return bool(self._all)

    def pictures(self) -> list[Path]:
        return sorted(self.annotations)

    @cached_property
    def _all(self) -> list[Annotation]:
        found: list[Annotation] = []
        for file in self.files():
            with self.report.catching(), parsing(file, self.title):
                found += self.read(file)
        return found

    @cached_property
    def matches(self) -> list[tuple[Path, Annotation]]:
        """Each annotation whose picture is there, with that picture."""
        pairs = [(self.picture_of(annotation), annotation) for annotation in self._all]
        if missing := [annotation for picture, annotation in pairs if not picture]:
            message = f"{len(missing)} of its pictures are not in {self.picture_index.folder}"
            self.report.warn(f"{message}, such as {missing[0].picture[:200]} of {missing[0].file}", self.path)
        return [(picture, annotation) for picture, annotation in pairs if picture]

    @cached_property
    def annotations(self) -> dict[Path, Annotation]:
        """The first annotation of each picture that has one."""
        found: dict[Path, Annotation] = {}
        for picture, annotation in self.matches:
            first = found.setdefault(picture, annotation)
            if first.boxes != annotation.boxes:
                message = f"{first.file} comes first, and has other boxes for {picture}; keep one of the two"
                self.report.add(message, annotation.file, stops=self.conflict_stops)
        return found

    def leave_out(self, kind: str) -> None:
        self.report.warn(f"its shapes of the kind {kind[:40]!r} make no box of a class, and are left out", self.path)

    def names(self) -> ClassNames:
        """The classes are in the order of a file of names that covers them all, or else of the alphabet."""
        used = self.names_in(self.annotations)
        fitting = (found for found in self.names_files() if used <= set(found.names))
        return next(fitting, ClassNames(sorted(used), "from the labels, in alphabetical order"))

    def names_in(self, pictures: Iterable[Path]) -> set[str]:
        return {box.name for each in pictures if each in self.annotations for box in self.annotations[each].boxes}

    def read_labels(self, pictures: Iterable[Path], names: Sequence[str], infos: Infos) -> dict[Path, Labels]:
        """Boxes are taken in the size that their file states, since pictures are often shrunk after labelling."""
        swapped = self._with_swapped_sides(infos)
        unrotated = set() if swapped else self._labelled_as_stored(infos)
        labels = {}
        for picture in filter(self.annotations.__contains__, pictures):
            annotation, info = self.annotations[picture], infos[picture]
            width, height = annotation.size_or(info.size)
            if picture in swapped:
                width, height = height, width
                self.notes["pictures have their width and height swapped in their labels, going by the boxes"] += 1
            corners = annotation.corners / (width, height)
            if picture in unrotated:
                corners = _turned_upright(corners, info.orientation)
                self.turned.add(picture)
                self.notes["pictures were labelled before their EXIF rotation, so their boxes are turned too"] += 1
            elif not _have_one_shape((width, height), info.size):
                self.report.warn(
                    f"it gives {picture.name} as {width:g}x{height:g}, but upright it is {info.size[0]}x"
                    f"{info.size[1]}. The boxes are stretched to fit, which is wrong if it was turned or cropped",
                    annotation.file,
                )
            with self.report.catching():
                labels[picture] = self._as_labels(picture, corners, names)
        return labels

    def _as_labels(self, picture: Path, corners: NDArray[np.float64], names: Sequence[str]) -> Labels:
        """Make rows of the picture's boxes, given their (n, 2, 2) relative corners."""
        annotation = self.annotations[picture]
        classes = [self.number_of(box.name, names) for box in annotation.boxes]
        low, high = corners.min(1).clip(0, 1), corners.max(1).clip(0, 1)
        rows = np.column_stack([classes, (low + high) / 2, high - low]).astype(np.float32)
        has_area = rows[:, 3:].all(1)
        for index in np.flatnonzero(~has_area):
            message = f"a box of {annotation.boxes[index].name} in {picture.name} has no area, so it is left out"
            self.report.warn(message, annotation.file)
        is_difficult = np.array([box.is_difficult for box in annotation.boxes], bool)
        return Labels(rows[has_area & ~is_difficult], rows[has_area & is_difficult])

    def _with_swapped_sides(self, infos: Infos) -> set[Path]:
        """The pictures whose size is stated sideways, if more of their boxes fit the upright pictures all the same."""
        sideways = {
            picture: annotation
            for picture, annotation in self.annotations.items()
            if picture in infos
            and _have_one_shape(annotation.size[::-1], infos[picture].size)
            and not _have_one_shape(annotation.size, infos[picture].size)
        }
        as_stated = sum(each.count_overhanging(each.size) for each in sideways.values())
        if_swapped = sum(each.count_overhanging(each.size[::-1]) for each in sideways.values())
        return set(sideways) if if_swapped < as_stated else set()

    def _labelled_as_stored(self, infos: Infos) -> set[Path]:
        """The pictures whose boxes were drawn by a tool that ignored their EXIF orientation.

        A quarter turn shows in the size that an annotation states. A half turn, a mirroring or a square picture shows
        nothing, so those are taken to be labelled like most of the others.
        """
        as_stored, upright, unknown = set[Path](), set[Path](), set[Path]()
        for picture, info in infos.items():
            if info.orientation == 1 or picture not in self.annotations:
                continue
            annotation = self.annotations[picture]
            if _have_one_shape(annotation.size_or(info.size), info.stored_size):
                fits_both = _have_one_shape(annotation.size_or(info.size), info.size)
                (unknown if fits_both else as_stored).add(picture)
            elif _have_one_shape(annotation.size, info.size):
                upright.add(picture)
        if as_stored and upright and unknown:
            self.report.warn(
                f"{len(as_stored)} pictures were labelled before their EXIF rotation and {len(upright)} after it. The "
                f"labels of {len(unknown)} others do not tell, so they are taken like most; look at {min(unknown)}",
                self.path,
            )
        return as_stored | unknown if len(as_stored) > len(upright) else as_stored


class SidecarFormat(PixelFormat):
    """A format with a file for each picture, and named after it. No one file is a data set."""

    def files(self) -> list[Path]:
        return sorted(self.index.with_suffix(self.suffix), key=lambda file: not self.index.belongs_to_a_picture(file))

    def picture_of(self, annotation: Annotation) -> Path | None:
        """The file's own name goes before the one that it states, which is left behind when pictures are renamed."""
        own_name = annotation.file.relative_to(self.index.folder).with_suffix("").as_posix()
        return self.index.picture_for(own_name, annotation.file) or super().picture_of(annotation)

    def is_present(self) -> bool:
        return self.path.is_dir() and super().is_present()

    def pictures(self) -> list[Path]:
        """Those in the folders that have a labelled one, since tools save no file for a picture with no object."""
        folders = {picture.parent for picture in self.annotations}
        return [picture for picture in self.index.pictures if picture.parent in folders]


@contextmanager
def parsing(file: Path, title: str) -> Iterator[None]:
    """Within the block, a reader takes the file to be as its format says. Whatever goes wrong is the file's fault."""
    try:
        yield
    except json.JSONDecodeError as error:
        raise DarknetError(f"{file}:{error.lineno}: this is not valid JSON: {error.msg}") from None
    except (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError) as error:
        cause = f"an entry has no {error}" if isinstance(error, KeyError) else error
        raise DarknetError(f"{file}: this is not sound as {title}: {cause}") from None


def _have_one_shape(stated: Sides, size: Sides) -> bool:
    return min(stated) >= 1 and 1 / _TOLERANCE < (stated[0] / stated[1]) / (size[0] / size[1]) < _TOLERANCE


def _turned_upright(corners: NDArray[np.float64], orientation: int) -> NDArray[np.float64]:
    """Move relative corners from a stored picture to the upright one."""
    if orientation >= 5:
        corners = corners[..., ::-1]
    return np.where(_MIRRORED.get(orientation, False), 1 - corners, corners)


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


def stated_size(width: object, height: object) -> Sides:
    return pixel_number(width or 0, "a picture's width"), pixel_number(height or 0, "a picture's height")


def as_points(written: Iterable[Iterable[object]]) -> list[tuple[float, float]]:
    return [(pixel_number(x, "a point's x"), pixel_number(y, "a point's y")) for x, y in written]


def around(points: Iterable[Iterable[object]]) -> Corners:
    """The upright box around the points. With none, it has no area."""
    xs, ys = zip(*as_points(points) or [(0, 0)], strict=True)
    return min(xs), min(ys), max(xs), max(ys)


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
