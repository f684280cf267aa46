"""A folder with a .txt file of labels for each picture: Darknet's own, and the YOLO exports of CVAT and Roboflow.

Ultralytics' form, which Roboflow and CVAT export too: a data.yaml, with the labels in labels/ beside images/.
"""

import os
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from ..base.errors import DarknetError, Report
from ..base.file_kinds import DATA_SUFFIXES
from ..base.files import as_path, suffix_of
from ..formats.labels import find_labels
from ..formats.names import YAML_SUFFIXES, DataYaml, names_file, read_data_yaml, read_names
from .file_index import PART_WORDS, Part, Survey, has_boxes, parts_named
from .dataset_format import BESIDE_THE_LABELS, ClassNames, Labels, TextForm
from .splits import Split, listed_pictures


class DarknetFolder(TextForm):
    title = "Darknet labels"
    rank = 2

    @property
    def is_there(self) -> bool:
        """A few stray files do not win over the XML of the same pictures. One click in labelImg leaves those."""
        if not (self.path.is_dir() and self._label_files):
            return False
        in_xml = [file.stem for file in self.survey.with_suffix(".xml") if self.survey.belongs_to_a_picture(file)]
        stems = set(in_xml)
        labelled = len(self._label_files)
        if labelled >= len(in_xml) / 2 or any(has_boxes(file) for file in self._label_files if file.stem not in stems):
            return True
        self.report.warn(
            f"its {labelled} .txt label files are not read, since {len(in_xml)} pictures have XML", self.path
        )
        return False

    @cached_property
    def _label_files(self) -> list[Path]:
        return list(filter(None, map(find_labels, self.survey.pictures)))

    def remarks(self) -> list[str]:
        stems = {file.stem for file in self._label_files}
        unread = sum(file.stem in stems for file in self.survey.with_suffix(".xml"))
        unread += len(self.survey.with_suffix(".json"))
        return [f"{unread} XML or JSON files are not read, since Darknet's labels go first"] if unread else []

    def labels(self, picture: Path, names: Sequence[str] | None) -> Labels | None:
        """Folders whose own lists of names differ have their class numbers matched by name."""
        file = find_labels(picture) if self._own_names else None
        if file is None or (own := self._own_names.get(file.parent)) is None:
            return super().labels(picture, names)
        if labels := super().labels(picture, own):
            labels.rows[:, 0] = [self.number_of(own[int(label)], names) for label in labels.rows[:, 0]]
        return labels

    @cached_property
    def _own_names(self) -> dict[Path, list[str]]:
        """The names beside each folder's labels, if they are not all the same."""
        files = [file for file in self.survey.files if file.name in BESIDE_THE_LABELS]
        lists = {file.parent: read_names(file, Report()) for file in files}
        return lists if len(set(map(tuple, lists.values()))) > 1 else {}

    def names(self) -> ClassNames | None:
        """Those of the one file that has names. Among several, a .data file decides."""
        if self._own_names:
            in_order = sorted(
                self._own_names, key=lambda folder: self.survey.parts_in(folder)[-1:] not in ([], ["train"])
            )
            names = dict.fromkeys(name for folder in in_order for name in self._own_names[folder])
            return ClassNames(list(names), "matched by name between the folders' lists")
        found = self.names_files()
        for data in self.survey.with_suffix(*DATA_SUFFIXES)[:1] if len(found) != 1 else ():
            with suppress(DarknetError):
                file = names_file(data, Report())
                if file.absolute().is_relative_to(self.survey.folder):
                    return ClassNames(read_names(file, Report()), f"from {file.name}")
        if len(found) > 1:
            choices = " or ".join(each.origin for each in found)
            raise DarknetError(f"{self.path}: the classes could be {choices}; choose with --names")
        return found[0] if found else None


class Ultralytics(TextForm):
    title = "Ultralytics' data.yaml"
    rank = 1

    @property
    def is_there(self) -> bool:
        """In a folder, a data.yaml that leads nowhere is passed over. It may be left from another machine."""
        if not self._candidates or not self.path.is_dir():
            return bool(self._candidates)
        keys = [key for key in self._yaml.entries if PART_WORDS.get(key.lower()) == "train"]
        is_found = any(self._find(written) for key in keys for written in self._yaml.texts(key))
        if not is_found:
            self.report.warn("it is passed over, since its `train` is not found", self._yaml.path)
        return is_found

    @property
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
        self.changes["boxes lost their keypoints"] += 1
        return numbers[:4]

    @cached_property
    def _candidates(self) -> list[DataYaml]:
        """The given file, or else the folder's shallowest YAML files that describe a data set."""
        if not self.path.is_dir():
            return [read_data_yaml(self.path.absolute())] if suffix_of(self.path) in YAML_SUFFIXES else []
        found = []
        for file in self.survey.with_suffix(*YAML_SUFFIXES):
            with suppress(*() if file.stem == "data" else (DarknetError,)):
                yaml = read_data_yaml(file)
                keys = {key.lower() for key in yaml.entries}
                found += [yaml] if keys & {"names", "nc"} and keys & set(PART_WORDS) else []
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
            self.report.add(
                f"{written} is not found; correct the path",
                self._yaml.path,
                stops="loading" if part == "train" else "nothing",
            )
            self.report.raise_if_stopping("loading")
            return []
        if place.is_dir():
            return Survey(place).pictures
        return listed_pictures(place, self._whole, self.report) if suffix_of(place) == ".txt" else [place]

    @cached_property
    def _root(self) -> Path:
        """The folder that `path` names. Ultralytics starts it from a folder in its settings, which we cannot know."""
        beside = self._yaml.path.parent
        stated = [as_path(text.replace("\\", "/")) for text in self._yaml.texts("path")[:1]]
        places = [place for path in stated for place in (beside / path, beside / path.name, path)]
        return Path(os.path.abspath(next(filter(os.path.isdir, places), beside)))

    @cached_property
    def _whole(self) -> Survey:
        return self.survey if self._root == self.survey.folder else Survey(self._root)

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
