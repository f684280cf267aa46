"""A data set, whatever its format. Training, scoring, `check` and `anchors` know data only through this class.

Pictures with their labels, as training and scoring take them from any data set.

Darknet's own data sets: a .data file that names lists of pictures, with a .txt file of labels for each picture.

Pictures with no labels, for a model that learns from a teacher.

Reading a data set's pictures to train on or to score, checked against what the cfg can take.
"""

import logging
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from ..base.errors import DarknetError, Report, command_line
from ..base.file_kinds import PICTURE_SUFFIXES, FileKind
from ..base.files import StrPath, as_path, files_under, kind_of, suffix_of, with_suffixes
from ..base.limits import is_as_darknet
from ..base.types import Floats, Size
from ..formats.data import read_data
from ..formats.labels import MisreadByC, c_label_path, find_labels, read_labels, report_other_conventions
from ..formats.names import YAML_SUFFIXES, names_key, read_names
from ..model.classes import Names, read_given_names
from ..model.graph import Graph
from .pictures import report_bad_pictures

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


Split = Literal["train", "valid"]


class DatasetReader:
    """Reads one format of data set. To add a format, put a subclass in a module of `data/readers/`.

    A problem that need not stop the reading goes into `report`, so that the user sees them all at once.
    """

    is_fallback = False  # whether it is tried only after all the others
    pixels = "auto"  # how its pictures are read: the option of that name

    def __init__(self, path: Path, report: Report) -> None:
        self.path, self.report = path, report

    # What a reader must provide.

    @classmethod
    def recognises(cls, path: Path) -> bool:
        """Whether this file or folder is a data set in the reader's format."""
        raise NotImplementedError

    def has(self, split: Split) -> bool:
        raise NotImplementedError

    def pictures(self, split: Split) -> list[Path]:
        raise NotImplementedError

    def names(self) -> Names | None:
        """The class names, or the file that has them."""
        raise NotImplementedError

    def boxes_of(
        self, split: Split, pictures: Sequence[Path], classes: int | None, allow_class_only: bool
    ) -> LabelledPictures:
        """The split's pictures with their boxes. A class number of `classes` or more is an error.

        `allow_class_only` admits labels that have a class and no box, which YOLO9000 trains on.
        """
        raise NotImplementedError

    # What a reader provides if its format has it.

    def classes_of(self, split: Split, pictures: Sequence[Path], classes: int) -> LabelledPictures:
        """The split's pictures with one class each, for a classifier."""
        raise DarknetError(f"{self.path}: this data set has boxes, and a classifier needs a class for each picture")

    @property
    def is_for_classifiers(self) -> bool:
        return False

    def origin(self, split: Split) -> Path:
        """The file that lists the split, which errors about its pictures name."""
        return self.path

    def difficult_boxes(self, split: Split, pictures: Sequence[str], classes: int | None) -> list[Floats]:
        """For each picture, the (n, 5) labels that are marked difficult, as in Pascal VOC.

        Average precision ignores a detection that matches only such a box. The rows are like `LabelledPictures.rows`.
        """
        return [NO_LABELS] * len(pictures)

    def class_map(self, classes: int) -> Sequence[int] | None:
        """The network's class for each class of the labels, if they differ."""
        return None

    def score_on(self, path: Path) -> None:
        """Take this list of pictures for the validation split."""
        raise DarknetError(f"{self.path}: --list needs a .data file")

    def check_against(self, graph: Graph | None) -> None:
        """For `check`: report whatever else the format states that is missing, or that disagrees with the cfg."""

    def check_for_training(self, graph: Graph) -> None:
        """Report what the format states that training will not follow."""

    def int_setting(self, setting: str, default: int) -> int:
        """A whole-number setting that the data set may state: classes, top, savelast or saveweights."""
        return default

    def fraction_setting(self, setting: str) -> float | None:
        """A setting from 0 to 1 that the data set may state: classification_share."""
        return None

    def text_setting(self, setting: str, default: str) -> str:
        """A text setting that the data set may state: eval."""
        return default

    def output_folder(self, setting: str) -> Path:
        """The folder for checkpoints if `setting` is "backup", or for result files if it is "results"."""
        return Path(setting)

    # What the callers use. With `check_pictures` false, an unreadable picture shows only once it is used.

    @property
    def scored_split(self) -> Split:
        """The split to score on. As in C, that is the training pictures if there are no others."""
        return "valid" if self.has("valid") or not self.has("train") else "train"

    def read_boxes(
        self, split: Split, classes: int | None, *, check_pictures: bool, allow_class_only: bool = False
    ) -> LabelledPictures:
        """The split's pictures with their boxes, for a detector."""
        pictures, sizes = self._checked_pictures(split, check_pictures)
        return replace(self.boxes_of(split, pictures, classes, allow_class_only), sizes=sizes)

    def listed_names(self) -> list[str]:
        """The class names as a list, which is empty if the data set has none."""
        return [] if (names := self.names()) is None else read_given_names(names, Report())[0]

    def read_pictures(self, split: Split) -> LabelledPictures:
        """The split's pictures with no boxes. No label file is opened."""
        pictures, sizes = self._checked_pictures(split, check_pictures=True)
        return replace(LabelledPictures.of(pictures, [NO_LABELS] * len(pictures)), sizes=sizes)

    def read_classes(self, split: Split, classes: int, *, check_pictures: bool) -> LabelledPictures:
        """The split's pictures with one class each, for a classifier."""
        return self.classes_of(split, self._checked_pictures(split, check_pictures)[0], classes)

    def _checked_pictures(self, split: Split, check_pictures: bool) -> tuple[list[Path], NDArray[np.int64] | None]:
        """The split's pictures and, if they are checked, their sizes."""
        pictures = self.pictures(split)
        if not check_pictures:
            return pictures, None
        sizes = report_bad_pictures(pictures, self.origin(split), self.report, is_as_darknet(self.pixels))
        return pictures, np.array([sizes.get(picture, (1, 1)) for picture in pictures])


def open_dataset(data: StrPath, report: Report, cfg: object = "BASE_CFG") -> DatasetReader:
    """Open the data set at this file or folder, with the first reader that recognises it.

    A data set that only `init` takes is refused with the line to run, for this `cfg`.
    """
    path = as_path(data)
    reader = reader_of(path)
    is_foreign = os.path.isdir(path) or (os.path.isfile(path) and suffix_of(path) in {*YAML_SUFFIXES, ".json"})
    if reader.is_fallback and is_foreign and kind_of(path) is not FileKind.DATA:
        command = command_line("darknet-py", "init", cfg if isinstance(cfg, str | Path) else "BASE_CFG", path)
        raise DarknetError(f"{path}: expected a .data file. Make one from this data set with: {command}")
    return reader(path, report)


def reader_of(path: Path) -> type[DatasetReader]:
    return DarknetReader


class DarknetReader(DatasetReader):
    """Reads a .data file. It is the fallback, for any file that no other reader recognises."""

    is_fallback = True

    def __init__(self, path: Path, report: Report) -> None:
        super().__init__(path, report)
        self._file = read_data(path, report)
        self._list: Path | None = None

    @classmethod
    def recognises(cls, path: Path) -> bool:
        """Any file at all, since C takes a .data file of any name."""
        return True

    def has(self, split: Split) -> bool:
        return split in self._file.entries or (split == "valid" and self._list is not None)

    def origin(self, split: Split) -> Path:
        return self._list if split == "valid" and self._list else self._file.file(split, self.report)

    def pictures(self, split: Split) -> list[Path]:
        return self._file.pictures_on(self.origin(split), self.report)

    def score_on(self, path: Path) -> None:
        self._list = path

    def names(self) -> Path | None:
        key = names_key(self._file)
        return self._file.file(key, self.report) if key in self._file.entries else None

    def boxes_of(
        self, split: Split, pictures: Sequence[Path], classes: int | None, allow_class_only: bool
    ) -> LabelledPictures:
        return with_txt_labels(pictures, classes, self.origin(split), self.report, allow_class_only)

    @property
    def is_for_classifiers(self) -> bool:
        return "labels" in self._file.entries

    def classes_of(self, split: Split, pictures: Sequence[Path], classes: int) -> LabelledPictures:
        """A picture's class is the one whose name occurs in its path (fill_truth)."""
        file = self._file.file("labels" if self.is_for_classifiers else "names", self.report)
        labels = read_names(file, self.report)
        if len(labels) != classes or "" in labels:
            raise DarknetError(
                f"{file}: it has {len(labels)} labels, but the cfg has {classes} classes; write one a line"
            )
        numbers = {label: number for number, label in enumerate(labels)}
        pattern = re.compile("|".join(map(re.escape, sorted(labels, key=len, reverse=True))))  # bobcat before cat
        rows = np.zeros((len(pictures), 1, 5), np.float32)
        for row, picture in zip(rows, pictures, strict=True):
            found = _labels_in(picture, numbers, pattern)
            if len(found) == 1:
                row[0, 0] = numbers[found.pop()]
            else:
                held = " and ".join(sorted(found)) or f"none of the labels in {file}"
                message = f"the path {picture} holds {held}; put each picture in a folder named for its class"
                self.report.add(message, self.origin(split))
        return LabelledPictures.of(pictures, list(rows))

    def difficult_boxes(self, split: Split, pictures: Sequence[str], classes: int | None) -> list[Floats]:
        """The labels of a second list, `difficult`, which is in the same order as the split (validate_detector_map).

        It may go on with the twins of other pictures, which C does not read. Then twins are matched by their names.
        """
        if "difficult" not in self._file.entries:
            return super().difficult_boxes(split, pictures, classes)
        difficult_pictures = self._file.pictures_on(path := self._file.file("difficult", self.report), self.report)
        twins = {twin.name: twin for twin in difficult_pictures}
        names = [Path(picture).name for picture in pictures]
        if self._list or (len(twins) == len(difficult_pictures) and twins.keys() >= set(names)):
            files = [find_labels(twins[name]) if name in twins else None for name in names]
        else:
            files = [find_labels(twin) for twin in difficult_pictures]
        if self._list and not any(files):
            self.report.warn(f"it has no twin of a picture on {self._list}, so no box counts as difficult", path)
        elif len(files) != len(pictures) or not any(files):
            message = f"it must name a labelled twin for each of the {len(pictures)} pictures of the {split} list"
            self.report.add(message, path)
        return [read_labels(file, classes, self.report) if file else NO_LABELS for file in files]

    def class_map(self, classes: int) -> Sequence[int] | None:
        found = self._file.class_map(classes, self.report)
        return found.classes if found else None

    def check_against(self, graph: Graph | None) -> None:
        entry = self._file.entries.get("classes")
        if entry and graph and entry.value != str(graph.classes):
            message = f"classes = {entry.value}, but the cfg has {graph.classes}, and that is what counts"
            self.report.warn(f"{message}; make them agree", self.path, entry.line)
        self._file.file(names_key(self._file), self.report)  # which raises if there is none

    def check_for_training(self, graph: Graph) -> None:
        if (entry := self._file.entries.get("map")) and graph.box_heads and not graph.box_heads[-1].spec.map:
            message = "as in C, this map applies to scoring alone; to train with it, write map= in the cfg's head too"
            self.report.warn(message, self.path, entry.line)

    def int_setting(self, setting: str, default: int) -> int:
        return self._file.number(setting, default)

    def fraction_setting(self, setting: str) -> float | None:
        return self._file.share(setting)

    def text_setting(self, setting: str, default: str) -> str:
        return self._file.word(setting, default)

    def output_folder(self, setting: str) -> Path:
        return self._file.folder(setting, setting)


def _labels_in(picture: Path, labels: dict[str, int], pattern: re.Pattern[str]) -> set[str]:
    """The class names that occur in a picture's path, looking near the file first.

    That is the folder's name if it is one. Otherwise it is those within the folder's and the file's names, with any
    folder above that is named for a class. Failing that, it is those anywhere in the path.
    """
    if picture.parent.name in labels:
        return {picture.parent.name}
    nearby = {*pattern.findall(f"{picture.parent.name}/{picture.stem}"), *(labels.keys() & picture.parts)}
    return nearby or set(pattern.findall(str(picture)))


class PictureFolder(DatasetReader):
    """All the pictures in a folder and below it. It is not among `readers/`, since no other command can use it."""

    def has(self, split: Split) -> bool:
        return split == "train"

    def pictures(self, split: Split) -> list[Path]:
        if not (pictures := with_suffixes(files_under(self.path), PICTURE_SUFFIXES, self.path)):
            raise DarknetError(f"{self.path}: there is no picture in this folder")
        return list(map(Path, pictures))

    def names(self) -> None:
        return None


def open_pictures(data: StrPath, report: Report, cfg: object) -> DatasetReader:
    """Open a data set as `open_dataset` does, or else a plain folder of pictures."""
    return PictureFolder(as_path(data), report) if os.path.isdir(as_path(data)) else open_dataset(data, report, cfg)


def read_training(dataset: DatasetReader, graph: Graph) -> LabelledPictures:
    """The pictures to train on. Each is decoded now, so that a damaged one shows before the first update."""
    dataset.check_for_training(graph)
    if not graph.box_heads:
        return dataset.read_classes("train", graph.classes, check_pictures=True)
    head = graph.box_heads[-1].spec
    train = dataset.read_boxes(
        "train", graph.classes, check_pictures=True, allow_class_only=head.takes_class_only_labels
    )
    if head.map:
        lines = len(head.map.classes)
        has_box = train.rows[:, 1:].any(1)
        for row in np.flatnonzero(has_box & (train.rows[:, 0] >= lines)):
            picture = train.pictures[int(np.searchsorted(train.ends, row, side="right")) - 1]
            dataset.report.add(
                f"its label's class {train.rows[row, 0]:.0f} is past the {lines} lines of the cfg's map", picture
            )
    has_class_only_labels = head.takes_class_only_labels and train.is_class_only.any()
    if dataset.fraction_setting("classification_share") is not None and not has_class_only_labels:
        message = "classification_share needs a [region] with a tree, and pictures labelled `CLASS 0 0 0 0`"
        dataset.report.add(message, dataset.path)
    return train


def read_validation(
    dataset: DatasetReader, classes: int | None, *, check_pictures: bool
) -> tuple[LabelledPictures, list[Floats]]:
    """The pictures to score a detector on, and each one's difficult boxes."""
    if (split := dataset.scored_split) == "train":
        dataset.report.warn("it has no valid list, so the training pictures are scored, as in C", dataset.path)
    valid = dataset.read_boxes(split, classes, check_pictures=check_pictures)
    return valid, dataset.difficult_boxes(split, valid.pictures, classes)
