"""A data set as Darknet has it: a .data file that names lists of pictures, with a .txt file of labels for each picture.

It is opened by `open_dataset`. Other formats are read in `importing`, and `in_memory` lets them stand in for it.
"""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from ..base.errors import DarknetError, Report, command_line, log
from ..base.file_kinds import PICTURE_SUFFIXES, FileKind
from ..base.files import StrPath, as_path, files_under, kind_of, suffix_of, with_suffixes
from ..base.limits import is_as_darknet
from ..base.types import Floats, Size
from ..formats.data import DataFile, read_data
from ..formats.labels import c_label_path, find_labels, read_labels, report_other_conventions
from ..formats.names import YAML_SUFFIXES, names_key, read_names
from ..model.classes import read_given_names
from ..model.graph import Graph
from .pictures import examine_pictures, warn_of_rotations, warn_of_what_c_cannot_read

Split = Literal["train", "valid"]

NO_LABELS = np.empty((0, 5), np.float32)


@dataclass(frozen=True)
class LabelledPictures:
    """Pictures with all their labels in one array. A classifier's label is a class with a box of zeros."""

    pictures: Sequence[str]
    rows: Floats  # (n, 5) of class, centre x, centre y, width and height, with the box relative to its picture
    ends: NDArray[np.intp]  # picture i has the rows from ends[i] up to ends[i + 1]
    sizes: NDArray[np.int64] | None = None  # each picture's width and height, if they have been decoded

    @classmethod
    def of(
        cls, pictures: Sequence[StrPath], labels: Sequence[Floats], sizes: NDArray[np.int64] | None = None
    ) -> "LabelledPictures":
        """Join the pictures' labels, given as an (n, 5) array for each."""
        rows = np.concatenate([NO_LABELS, *labels])
        return cls([str(picture) for picture in pictures], rows, np.cumsum([0, *map(len, labels)]), sizes)

    def __len__(self) -> int:
        return len(self.pictures)

    def labels(self, index: int) -> Floats:
        """The (n, 5) rows of one picture."""
        return self.rows[self.ends[index] : self.ends[index + 1]]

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


@dataclass(frozen=True)
class DarknetDataset:
    """An open .data file. A problem that need not stop the reading goes into `report`, so that all are seen at once.

    With `check_pictures`, a method decodes every picture. Without it, an unreadable one shows only once it is used.
    """

    settings: DataFile
    report: Report
    pixels: str = "auto"  # with "darknet", which C's commands give, pictures and labels are taken as C takes them
    valid_list: Path | None = None  # a list to score on, in place of the file's own

    @property
    def path(self) -> Path:
        return self.settings.path

    @property
    def is_for_classifiers(self) -> bool:
        return "labels" in self.settings.entries

    @property
    def scored_split(self) -> Split:
        """The split to score on. As in C, that is the training pictures if there are no others."""
        return "valid" if self.has("valid") or not self.has("train") else "train"

    def has(self, split: Split) -> bool:
        return split in self.settings.entries or (split == "valid" and self.valid_list is not None)

    def origin(self, split: Split) -> Path:
        """The file that lists the split's pictures."""
        return self.valid_list if split == "valid" and self.valid_list else self.settings.file(split, self.report)

    def pictures(self, split: Split) -> list[Path]:
        return self.settings.pictures_on(self.origin(split), self.report)

    def names(self) -> Path | None:
        """The file of class names, if there is one."""
        key = names_key(self.settings)
        return self.settings.file(key, self.report) if key in self.settings.entries else None

    def listed_names(self) -> list[str]:
        """The class names as a list, which is empty if the data set has none."""
        file = self.names()
        return read_given_names(file, Report())[0] if file else []

    def read_pictures(self, split: Split, *, check_pictures: bool = True) -> LabelledPictures:
        """The split's pictures with no labels."""
        pictures = self.pictures(split)
        sizes = None
        if check_pictures:
            origin = self.origin(split)
            infos = examine_pictures(pictures, origin, self.report, is_as_darknet(self.pixels))
            warn_of_rotations(infos, infos, origin, self.report)
            warn_of_what_c_cannot_read(infos, origin, self.report)
            sizes = np.array([infos[picture].size if picture in infos else (1, 1) for picture in pictures])
        return LabelledPictures.of(pictures, [NO_LABELS] * len(pictures), sizes)

    def read_boxes(
        self, split: Split, classes: int | None, *, check_pictures: bool, allow_class_only: bool = False
    ) -> LabelledPictures:
        """The split's pictures with their boxes, for a detector. A class number of `classes` or more is an error.

        A picture whose label file is missing or empty is background: it shows no object. `allow_class_only` admits
        labels that have a class and no box, which YOLO9000 trains on.
        """
        listed = self.read_pictures(split, check_pictures=check_pictures)
        origin = self.origin(split)
        files = [find_labels(Path(picture)) for picture in listed.pictures]
        labels = [NO_LABELS] * len(files)
        found = Report()
        misread_by_c = defaultdict[str, list[Path]](list)
        for index, file in enumerate(files):
            if file:
                with found.catching():
                    labels[index] = read_labels(file, classes, found, allow_class_only, misread_by_c=misread_by_c)
        labelled = LabelledPictures.of(listed.pictures, labels, listed.sizes)
        report_other_conventions(labelled.rows[:, 1:], origin, found, only_warn=is_as_darknet(self.pixels))
        for cause, some in misread_by_c.items():
            message = f"C Darknet would misread {len(some)} of its label files, which have {cause}, such as {some[0]}"
            found.warn(f"{message}. They are read rightly here, and `darknet-py init` rewrites them for C", origin)
        if not found.stopping("loading"):  # or unreadable files would be counted as empty ones
            _report_backgrounds(labelled, files.count(None), origin, found)
        self.report.problems += found.problems
        return labelled

    def read_classes(self, split: Split, classes: int, *, check_pictures: bool) -> LabelledPictures:
        """The split's pictures for a classifier. Each has the class whose name occurs in its path (fill_truth)."""
        pictures = self.read_pictures(split, check_pictures=check_pictures).pictures
        file = self.settings.file("labels" if self.is_for_classifiers else "names", self.report)
        names = read_names(file, self.report)
        if len(names) != classes or "" in names:
            message = f"it has {len(names)} labels, but the cfg has {classes} classes; write one a line"
            raise DarknetError(f"{file}: {message}")
        numbers = {name: number for number, name in enumerate(names)}
        pattern = re.compile("|".join(map(re.escape, sorted(names, key=len, reverse=True))))  # bobcat before cat
        rows = np.zeros((len(pictures), 1, 5), np.float32)
        for row, picture in zip(rows, pictures, strict=True):
            found = _classes_in(Path(picture), numbers, pattern)
            if len(found) == 1:
                row[0, 0] = numbers[found.pop()]
            else:
                held = " and ".join(sorted(found)) or f"none of the labels in {file}"
                message = f"the path {picture} holds {held}; put each picture in a folder named for its class"
                self.report.add(message, self.origin(split))
        return LabelledPictures.of(pictures, list(rows))

    def difficult_boxes(self, split: Split, pictures: Sequence[str], classes: int | None) -> list[Floats]:
        """For each picture, the (n, 5) labels that are marked difficult, and that average precision ignores.

        They are the labels of a second list, `difficult`, in the same order as the split (validate_detector_map). That
        list may go on with the twins of other pictures, which C does not read. Then twins are matched by their names.
        """
        if "difficult" not in self.settings.entries:
            return [NO_LABELS] * len(pictures)
        path = self.settings.file("difficult", self.report)
        twins = self.settings.pictures_on(path, self.report)
        by_name = {twin.name: twin for twin in twins}
        names = [Path(picture).name for picture in pictures]
        if self.valid_list or (len(by_name) == len(twins) and by_name.keys() >= set(names)):
            files = [find_labels(by_name[name]) if name in by_name else None for name in names]
        else:
            files = [find_labels(twin) for twin in twins]
        if self.valid_list and not any(files):
            self.report.warn(f"it has no twin of a picture on {self.valid_list}, so no box counts as difficult", path)
        elif len(files) != len(pictures) or not any(files):
            message = f"it must name a labelled twin for each of the {len(pictures)} pictures of the {split} list"
            self.report.add(message, path)
        return [read_labels(file, classes, self.report) if file else NO_LABELS for file in files]

    def class_map(self, classes: int) -> Sequence[int] | None:
        """The network's class for each class of the labels, if the key `map` renumbers them."""
        found = self.settings.class_map(classes, self.report)
        return found.classes if found else None


class PictureFolder(DarknetDataset):
    """All the pictures in a folder and below it, with no labels and no settings. It serves to learn from a teacher."""

    def has(self, split: Split) -> bool:
        return split == "train"

    def origin(self, split: Split) -> Path:
        return self.path

    def pictures(self, split: Split) -> list[Path]:
        if not (pictures := with_suffixes(files_under(self.path), PICTURE_SUFFIXES, self.path)):
            raise DarknetError(f"{self.path}: there is no picture in this folder")
        return list(map(Path, pictures))


def is_importable(path: StrPath) -> bool:
    """Whether it is a data set for `import_dataset`: a folder, a data.yaml or an annotation file, and no .data file."""
    path = as_path(path)
    has_suffix = os.path.isfile(path) and suffix_of(path) in {*YAML_SUFFIXES, ".json", ".xml", ".csv"}
    return os.path.isdir(path) or (has_suffix and kind_of(path) is not FileKind.DATA)


def open_dataset(data: StrPath, report: Report, cfg: object = "BASE_CFG", pixels: str = "auto") -> DarknetDataset:
    """Open a .data file of any name. A data set that only `init` takes is refused with the line to run for `cfg`."""
    path = as_path(data)
    if is_importable(path):
        command = command_line("darknet-py", "init", cfg if isinstance(cfg, str | Path) else "BASE_CFG", path)
        raise DarknetError(f"{path}: expected a .data file. Make one from this data set with: {command}")
    return DarknetDataset(read_data(path, report), report, pixels)


def open_pictures(data: StrPath, report: Report, cfg: object, pixels: str = "auto") -> DarknetDataset:
    """Open a data set as `open_dataset` does, or else a plain folder of pictures."""
    if os.path.isdir(path := as_path(data)):
        return PictureFolder(DataFile(path), report, pixels)
    return open_dataset(data, report, cfg, pixels)


def read_training(dataset: DarknetDataset, graph: Graph) -> LabelledPictures:
    """The pictures to train on. Each is decoded now, so that a damaged one shows before the first update."""
    if not graph.box_heads:
        return dataset.read_classes("train", graph.classes, check_pictures=True)
    head = graph.box_heads[-1].spec
    if (entry := dataset.settings.entries.get("map")) and not head.map:
        message = "as in C, this map applies to scoring alone; to train with it, write map= in the cfg's head too"
        dataset.report.warn(message, dataset.path, entry.line)
    train = dataset.read_boxes(
        "train", graph.classes, check_pictures=True, allow_class_only=head.takes_class_only_labels
    )
    if head.map:
        lines = len(head.map.classes)
        is_unmapped = train.rows[:, 1:].any(1) & (train.rows[:, 0] >= lines)
        for label, owner in zip(train.rows[is_unmapped, 0], train.owners[is_unmapped], strict=True):
            message = f"its label's class {label:.0f} is past the {lines} lines of the cfg's map"
            dataset.report.add(message, train.pictures[owner])
    has_class_only_labels = head.takes_class_only_labels and train.is_class_only.any()
    if dataset.settings.share("classification_share") is not None and not has_class_only_labels:
        message = "classification_share needs a [region] with a tree, and pictures labelled `CLASS 0 0 0 0`"
        dataset.report.add(message, dataset.path)
    return train


def read_validation(
    dataset: DarknetDataset, classes: int | None, *, check_pictures: bool
) -> tuple[LabelledPictures, list[Floats]]:
    """The pictures to score a detector on, and each one's difficult boxes."""
    if (split := dataset.scored_split) == "train":
        dataset.report.warn("it has no valid list, so the training pictures are scored, as in C", dataset.path)
    valid = dataset.read_boxes(split, classes, check_pictures=check_pictures)
    return valid, dataset.difficult_boxes(split, valid.pictures, classes)


def _report_backgrounds(labelled: LabelledPictures, missing: int, origin: Path, report: Report) -> None:
    """Count the pictures with no box. `missing` of them have no label file, which is more often a mistake."""
    empty = int(np.count_nonzero(np.diff(labelled.ends) == 0))
    count = f"{empty} of {len(labelled)} pictures are background"
    if empty == len(labelled):
        first = Path(labelled.pictures[0])
        where = f"the labels of {first} belong in {c_label_path(first)}, or in a labels/ folder beside its own"
        report.add(f"none of its {empty} pictures has a label: {where}", origin)
    elif missing:
        report.warn(f"{count}: {missing} with no label file and {empty - missing} with an empty one", origin)
    elif empty:
        log.info("%s: %s, with an empty label file", origin, count)


def _classes_in(picture: Path, names: dict[str, int], pattern: re.Pattern[str]) -> set[str]:
    """The class names that occur in a picture's path, looking near the file first.

    That is the folder's name if it is one. Otherwise it is those within the folder's and the file's names, with any
    folder above that is named for a class. Failing that, it is those anywhere in the path.
    """
    if picture.parent.name in names:
        return {picture.parent.name}
    nearby = {*pattern.findall(f"{picture.parent.name}/{picture.stem}"), *(names.keys() & picture.parts)}
    return nearby or set(pattern.findall(str(picture)))
