"""Darknet's own data sets: a .data file that names lists of pictures, with a .txt file of labels for each picture."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ...base.errors import DarknetError, Report
from ...base.types import Floats
from ...formats.data import read_data
from ...formats.labels import find_labels, read_labels
from ...formats.names import names_key, read_names
from ...model.graph import Graph
from ..dataset import DatasetReader, Split
from ..labelled import NO_LABELS, LabelledPictures, with_txt_labels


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
