"""The two formats with a .txt file of labels for each picture: Darknet's folders, and Ultralytics' data.yaml.

CVAT, Roboflow and labelImg call their exports of these "YOLO".
"""

import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import numpy as np

from ..base.errors import DarknetError, Report, option
from ..base.file_kinds import DATA_SUFFIXES
from ..base.files import as_path, suffix_of
from ..base.types import Floats
from ..formats.labels import find_labels, read_labels, report_other_conventions, wrong_columns
from ..formats.names import YAML_SUFFIXES, DataYaml, names_file, read_data_yaml, read_names
from .dataset import NO_LABELS
from .dataset_format import NAMES_BESIDE_LABELS, ClassNames, DatasetFormat, Infos, Labels
from .file_index import PART_WORDS, FileIndex, Part, has_boxes, parts_named
from .splits import Split, listed_pictures


class TextFormat(DatasetFormat):
    """A format whose labels are Darknet's lines, or Ultralytics' longer lines of a polygon."""

    def read_labels(self, pictures: Iterable[Path], names: Sequence[str], infos: Infos) -> dict[Path, Labels]:
        labels = {}
        for picture in pictures:
            if file := self.index.labels_of(picture):
                with self.report.catching():
                    labels[picture] = Labels(self.read_file(file, names))
        rows = np.concatenate([NO_LABELS, *(each.rows for each in labels.values())])
        report_other_conventions(rows[:, 1:], self.path, self.report)
        return labels

    def read_file(self, file: Path, names: Sequence[str]) -> Floats:
        """The rows of a label file, without boxes that have no area."""
        rows = read_labels(file, len(names) or None, self.report, as_box=self.as_box)
        return rows[rows[:, 3:].all(1)]

    def as_box(self, numbers: list[float]) -> Sequence[float]:
        """The box around a polygon, whose points are x, y, x, y and so on. An oriented box is one with four."""
        if len(numbers) % 2:
            raise ValueError(wrong_columns(6) if len(numbers) == 5 else "this polygon has an x without its y")
        points = np.reshape(numbers, (-1, 2))
        if points.max() > 1.5:
            raise ValueError("this polygon is in pixels, or these are keypoints, which need a data.yaml's kpt_shape")
        low, high = points.min(0).clip(0, 1), points.max(0).clip(0, 1)
        self.notes["polygons became their boxes"] += 1
        return [*(low + high) / 2, *(high - low)]


class DarknetFolder(TextFormat):
    title = "Darknet labels"

    def is_present(self) -> bool:
        """A few stray files do not win over the XML of the same pictures. One click in labelImg leaves those."""
        files = list(filter(None, map(find_labels, self.index.pictures))) if self.path.is_dir() else []
        if not files:
            return False
        in_xml = [file.stem for file in self.index.with_suffix(".xml") if self.index.belongs_to_a_picture(file)]
        stems = set(in_xml)
        if len(files) < len(in_xml) / 2 and not any(has_boxes(file) for file in files if file.stem not in stems):
            message = f"its {len(files)} .txt label files are not read, since {len(in_xml)} pictures have XML"
            self.report.warn(message, self.path)
            return False
        unread = sum(file.stem in stems for file in files) + len(self.index.with_suffix(".json"))
        self.notes["XML or JSON files are passed over, and the .txt labels are used"] = unread
        return True

    def read_file(self, file: Path, names: Sequence[str]) -> Floats:
        """Folders whose own lists of names differ have their class numbers matched by name."""
        own = self._own_names.get(file.parent)
        rows = super().read_file(file, own or names)
        if own:
            rows[:, 0] = [self.number_of(own[int(label)], names) for label in rows[:, 0]]
        return rows

    @cached_property
    def _own_names(self) -> dict[Path, list[str]]:
        """The names beside each folder's labels, if they are not all the same."""
        files = [file for file in self.index.files if file.name in NAMES_BESIDE_LABELS]
        lists = {file.parent: read_names(file, Report()) for file in files}
        return lists if len(set(map(tuple, lists.values()))) > 1 else {}

    def names(self) -> ClassNames | None:
        """The names are those of the one file that has some. Among several, a .data file decides."""
        if self._own_names:
            in_order = sorted(
                self._own_names, key=lambda folder: self.index.parts_in(folder)[-1:] not in ([], ["train"])
            )
            names = dict.fromkeys(name for folder in in_order for name in self._own_names[folder])
            return ClassNames(list(names), "matched by name between the folders' lists")
        found = self.names_files()
        data_files = self.index.with_suffix(*DATA_SUFFIXES)
        if data_files and len(found) != 1:
            with suppress(DarknetError):
                file = names_file(data_files[0], Report())
                if file.absolute().is_relative_to(self.index.folder):
                    return ClassNames(read_names(file, Report()), f"from {file.name}")
        if len(found) > 1:
            choices = " or ".join(each.origin for each in found)
            raise DarknetError(f"{self.path}: the classes could be {choices}; choose with {option('names')}")
        return found[0] if found else None


class LabelsApart(DarknetFolder):
    """Labels in a folder of any name. They may be a model's guesses, so every other format of boxes goes first."""

    def is_present(self) -> bool:
        return self.path.is_dir() and any(map(self.index.labels_of, self.index.pictures))


class Ultralytics(TextFormat):
    title = "Ultralytics' data.yaml"

    def is_present(self) -> bool:
        """In a folder, a data.yaml that leads nowhere is passed over. It may be left from another machine."""
        if not self._candidates or not self.path.is_dir():
            return bool(self._candidates)
        keys = [key for key in self._yaml.entries if PART_WORDS.get(key.lower()) == "train"]
        is_found = any(self._find(written) for key in keys for written in self._yaml.texts(key))
        if not is_found:
            self.report.warn("it is passed over, since its `train` is not found", self._yaml.path)
        return is_found

    def pictures(self) -> list[Path]:
        return list(dict.fromkeys(picture for pictures in self._parts.values() for picture in pictures))

    def split(self) -> Split | None:
        return Split.stated(self._parts, f"as in {self._yaml.path.name}")

    def names(self) -> ClassNames:
        return ClassNames(self._yaml.names(), f"from {self._yaml.path.name}")

    def as_box(self, numbers: list[float]) -> Sequence[float]:
        """In a set of poses, a line is a box and then its keypoints."""
        if "kpt_shape" not in self._yaml.entries:
            return super().as_box(numbers)
        self.notes["boxes lost their keypoints"] += 1
        return numbers[:4]

    @cached_property
    def _candidates(self) -> list[DataYaml]:
        """The given file, or else the folder's shallowest YAML files that describe a data set."""
        if not self.path.is_dir():
            return [read_data_yaml(self.path.absolute())] if suffix_of(self.path) in YAML_SUFFIXES else []
        found = []
        for file in self.index.with_suffix(*YAML_SUFFIXES):
            try:
                yaml = read_data_yaml(file)
            except DarknetError:
                if file.stem == "data":  # a broken file of another name may be for something else
                    raise
                continue
            keys = {key.lower() for key in yaml.entries}
            if keys & {"names", "nc"} and keys & set(PART_WORDS):
                found.append(yaml)
        return [yaml for yaml in found if len(yaml.path.parts) == len(found[0].path.parts)]

    @cached_property
    def _yaml(self) -> DataYaml:
        first, *others = self._candidates
        if others:
            raise DarknetError(f"{self.path} has both {first.path} and {others[0].path}; give init one of them")
        return first

    @cached_property
    def _parts(self) -> dict[Part, list[Path]]:
        parts: dict[Part, list[Path]] = {}
        for key in self._yaml.entries:
            if part := PART_WORDS.get(key.lower()):
                for written in self._yaml.texts(key):
                    parts.setdefault(part, []).extend(self._pictures_at(written, part))
        if not parts.get("train"):
            raise DarknetError(f"{self._yaml.path}: its `train` names no picture; write the folder that has them")
        return parts

    def _pictures_at(self, written: str, part: Part) -> list[Path]:
        """The pictures of a folder or a list. Roboflow names all three parts, even one that it did not export."""
        place = self._find(written)
        if place is None:
            if part == "train":
                raise DarknetError(f"{self._yaml.path}: {written} is not found; correct the path")
            self.report.warn(f"{written} is not found; correct the path", self._yaml.path)
            return []
        if place.is_dir():
            return FileIndex(place).pictures
        return listed_pictures(place, self._root_index, self.report) if suffix_of(place) == ".txt" else [place]

    @cached_property
    def _root(self) -> Path:
        """The folder that `path` names. Ultralytics starts it from a folder in its settings, which we cannot know."""
        beside = self._yaml.path.parent
        stated = [as_path(text.replace("\\", "/")) for text in self._yaml.texts("path")[:1]]
        places = [place for path in stated for place in (beside / path, beside / path.name, path)]
        return Path(os.path.abspath(next(filter(os.path.isdir, places), beside)))

    @cached_property
    def _root_index(self) -> FileIndex:
        return self.index if self._root == self.index.folder else FileIndex(self._root)

    def _find(self, written: str) -> Path | None:
        """Roboflow writes ../train/images for a folder beside the file, and others leave their own machine's paths.

        So the path is also tried with ever fewer of its leading folders, as long as it still names its part.
        """
        path = as_path(written.replace("\\", "/"))
        tails = [Path(*path.parts[start:]) for start in range(len(path.parts))]
        tails = [tail for tail in tails if parts_named(tail.parts)[-1:] == parts_named(path.parts)[-1:]]
        inner_first = sorted(tails or [path], key=lambda tail: ".." in tail.parts)
        places = (root / tail for root in (self._root, self._yaml.path.parent) for tail in inner_first)
        return next((Path(os.path.abspath(place)) for place in places if os.path.exists(place)), None)
