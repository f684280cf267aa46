"""Lets `map`, `check` and `anchors` take any data set that `init` reads in place of a .data file, in memory."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from ..base.errors import DarknetError, Report, log, option, some_of
from ..base.files import StrPath, as_path
from ..base.types import Floats
from ..formats.data import DataFile, read_data
from ..model.classes import are_numbers
from ..model.graph import Graph
from .dataset import DarknetDataset, LabelledPictures, Split, is_importable, open_dataset
from .dataset_format import Labels
from .importing import ImportedDataset, import_dataset
from .pictures import files_in_both

# Darknet spells some of COCO's names as VOC does.
_SYNONYMS = {"motorcycle": "motorbike", "airplane": "aeroplane", "couch": "sofa", "tv": "tvmonitor"}


@dataclass(frozen=True, kw_only=True)
class DatasetInMemory(DarknetDataset):
    """An import, whose pictures and labels have been checked already. With no stated split, all are in "train"."""

    imported: ImportedDataset
    model_classes: list[int] = field(default_factory=list)  # for each class of the labels, if they are matched by name

    @classmethod
    def of(cls, path: Path, report: Report, pixels: str = "auto") -> "DatasetInMemory":
        return cls(DataFile(path), report, pixels, imported=import_dataset(path, None, None, None, report))

    @property
    def is_for_classifiers(self) -> bool:
        return self.imported.is_for_classifiers

    def has(self, split: Split) -> bool:
        return split in self.imported.parts

    def origin(self, split: Split) -> Path:
        return self.path

    def pictures(self, split: Split) -> list[Path]:
        return self.imported.parts[split]

    def listed_names(self) -> list[str]:
        return self.imported.names

    def read_boxes(
        self, split: Split, classes: int | None, *, check_pictures: bool, allow_class_only: bool = False
    ) -> LabelledPictures:
        if self.is_for_classifiers:
            raise DarknetError(f"{self.path}: it has a folder for each class and no boxes, so it is for classifiers")
        return self.imported.labelled(split)

    def read_classes(self, split: Split, classes: int, *, check_pictures: bool) -> LabelledPictures:
        if not self.is_for_classifiers:
            raise DarknetError(f"{self.path}: it has boxes, and a classifier needs a folder for each class")
        return self.imported.labelled(split)

    def difficult_boxes(self, split: Split, pictures: Sequence[str], classes: int | None) -> list[Floats]:
        return [self.imported.labels[picture].difficult for picture in self.pictures(split)]

    def class_map(self, classes: int) -> Sequence[int] | None:
        return self.model_classes or None

    def for_scoring(self, graph: Graph, names: Sequence[str]) -> "DatasetInMemory":
        """The pictures to score a model on, as the part "valid", labelled with the classes that it knows."""
        pictures = self._pictures_to_score(Path(graph.file).parent)
        matches = self._matches(graph, names)
        # A detector is scored on the matched classes alone, while all of a classifier's compete.
        model_classes = sorted(set(matches.values())) if graph.box_heads else list(range(len(names)))
        numbers = np.full(len(self.imported.names), -1)
        numbers[list(matches)] = [model_classes.index(number) for number in matches.values()]

        def renumbered(rows: Floats) -> Floats:
            rows = np.column_stack([numbers[rows[:, 0].astype(int)], rows[:, 1:]]).astype(np.float32)
            return rows[rows[:, 0] >= 0]

        labels = {picture: Labels(*map(renumbered, self.imported.labels[picture])) for picture in pictures}
        if not any(len(each.rows) for each in labels.values()):
            raise DarknetError(f"{self.path}: none of the pictures to score has a label of one of the model's classes")
        if self.is_for_classifiers:
            pictures = [picture for picture in pictures if len(labels[picture].rows)]
        shown = self.imported.names if are_numbers(names) and len(names) == len(self.imported.names) else list(names)
        imported = replace(self.imported, names=shown, parts={"valid": pictures}, labels=labels)
        return replace(self, imported=imported, model_classes=model_classes if len(model_classes) < len(names) else [])

    def _matches(self, graph: Graph, names: Sequence[str]) -> dict[int, int]:
        """The model's class for each of the data set's that it has. Without names on both sides, the numbers count."""
        own = self.imported.names
        both = f"{self.path} has the classes {some_of(own)}, and {graph.file} has {some_of(names)}"
        if own == names or are_numbers(own) or are_numbers(names):
            if len(own) > len(names) or (len(own) < len(names) and not are_numbers(own)):
                counts = f"{len(own)} cannot be matched to {len(names)} by number"
                raise DarknetError(f"{both}: {counts}. Put a .names file with the cfg, and one with the pictures")
            return {number: number for number in range(len(own))}
        numbers = {_plain(name): at for at, name in enumerate(names)} | {name: at for at, name in enumerate(names)}
        matches = {at: numbers[key] for at, name in enumerate(own) for key in (_plain(name), name) if key in numbers}
        if not matches:
            raise DarknetError(f"{both}: no name is in both, so there is nothing to score")
        if unknown := [name for at, name in enumerate(own) if at not in matches]:
            message = f"the model lacks {len(unknown)} of its classes, which are not scored"
            self.report.warn(f"{message}: {some_of(unknown)}", self.path)
        return matches

    def _pictures_to_score(self, model_folder: Path) -> list[Path]:
        if self.valid_list:
            listed = [Path(os.path.abspath(each)) for each in self.settings.pictures_on(self.valid_list, self.report)]
            if stranger := next((each for each in listed if each not in self.imported.labels), None):
                raise DarknetError(f"{self.valid_list}: {stranger} is no picture of {self.path}")
            return listed
        if self.has("valid"):
            log.info("scoring the %d pictures of its validation part", len(self.pictures("valid")))
            return self.pictures("valid")
        pictures = self.pictures("train")
        unseen = _not_trained_on(pictures, model_folder)
        if not unseen:
            advice = f"give other pictures, or name these with {option('list')}"
            raise DarknetError(f"{self.path}: the model in {model_folder} was trained on all its pictures; {advice}")
        if left_out := len(pictures) - len(unseen):
            log.info("scoring %d pictures, without the %d that %s was trained on", len(unseen), left_out, model_folder)
        else:
            log.info("scoring all %d pictures, as none is known to have been trained on", len(pictures))
        return unseen


def open_any_dataset(data: StrPath, report: Report, pixels: str = "auto") -> DarknetDataset:
    """Open a .data file, or else read a folder, a data.yaml or an annotation file."""
    if is_importable(data):
        return DatasetInMemory.of(as_path(data), report, pixels)
    return open_dataset(data, report, pixels=pixels)


def _not_trained_on(pictures: Sequence[Path], folder: Path) -> list[Path]:
    """Leave out those that the run or the project in `folder` has on its training list.

    It has them as links or copies. One that it has converted for C, or that was deleted since, is known by its name.
    """
    trained_on: list[Path] = []
    for path in filter(os.path.isfile, [folder / "model.data", folder / "obj.data"]):
        with Report().catching():  # a model may be handed on without its lists
            trained_on += DarknetDataset(read_data(path, Report()), Report()).pictures("train")
    learned = files_in_both(pictures, trained_on)
    others = {each.stem: each for each in trained_on if each not in learned}

    def is_known_by_name(picture: Path) -> bool:
        twin = others.get(picture.stem)
        return twin is not None and (twin.suffix != picture.suffix or not twin.exists())

    return [each for each in pictures if not (each in learned or is_known_by_name(each))]


def _plain(name: str) -> str:
    """A class's name without its capitals, spaces, hyphens and underscores."""
    plain = re.sub(r"[-_ ]", "", name.casefold())
    return _SYNONYMS.get(plain, plain)
