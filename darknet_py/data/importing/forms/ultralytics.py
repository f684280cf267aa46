"""Ultralytics' form, which Roboflow and CVAT export too: a data.yaml, with the labels in labels/ beside images/."""

import os
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from ....base.errors import DarknetError
from ....formats.data_yaml import YAML_SUFFIXES, DataYaml, read_data_yaml
from ....formats.files import as_path
from ....formats.folders import suffix_of
from ..form import ClassNames, TextForm
from ..parts import Split, listed_pictures
from ..survey import PART_WORDS, Part, Survey, parts_named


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
