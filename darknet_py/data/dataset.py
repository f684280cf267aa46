"""A data set, whatever its format. Training, scoring, `check` and `anchors` know data only through this class."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from ..base.discovery import subclasses_in
from ..base.errors import DarknetError, Report, is_as_darknet
from ..base.shell import command_line
from ..base.types import Floats
from ..formats.data_yaml import YAML_SUFFIXES
from ..formats.files import StrPath, as_path, kind_of
from ..formats.folders import suffix_of
from ..formats.sniff import FileKind
from ..model.class_names import Names, read_given_names
from ..model.graph import Graph
from .labelled import NO_LABELS, LabelledPictures
from .picture_check import report_bad_pictures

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
    readers = sorted(subclasses_in(f"{__package__}.readers", DatasetReader), key=lambda reader: reader.is_fallback)
    return next(reader for reader in readers if reader.recognises(path))
