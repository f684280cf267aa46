"""COCO: a JSON file for each part, in annotations/ or, from Roboflow, among the part's pictures."""

from collections import defaultdict
from functools import cached_property
from pathlib import Path

import numpy as np

from ....formats.annotations import Annotation
from ....formats.coco import CocoFile, read_coco
from ....formats.folders import suffix_of
from ....formats.labels import are_many
from ..form import ClassNames, PixelForm, corners_of, count_overhanging
from ..parts import Split
from ..survey import Part, Survey

_OTHER_TASKS = ("captions", "person_keypoints", "stuff", "panoptic", "image_info")


class Coco(PixelForm):
    title = "COCO JSON"
    rank = 3

    @property
    def is_there(self) -> bool:
        return bool(self._files)

    @property
    def pictures(self) -> list[Path]:
        return list(self.annotations)

    def split(self) -> Split | None:
        parts = defaultdict[Part, list[Path]](list)
        for file, pictures in zip(self._files, self._pictures_by_file, strict=True):
            for part in self.survey.parts_in(file.path)[-1:]:
                parts[part] += list(pictures)
        return Split.stated(parts, "as its JSON files are named") or super().split()

    def names(self) -> ClassNames:
        """Classes are numbered in the order of their ids, without gaps. Between files they are matched by name."""
        names = dict.fromkeys(name for file in self._files for name in file.categories.values())
        return ClassNames(list(names), "from the categories")

    def find_annotations(self) -> dict[Path, Annotation]:
        for file in self._files:
            self._report_other_conventions(file)
        found: dict[Path, Annotation] = {}
        for pictures in self._pictures_by_file:
            for picture, annotation in pictures.items():
                if (first := found.setdefault(picture, annotation)).boxes != annotation.boxes:
                    self.report.add(f"{first.file} has other boxes for {picture}; move one file away", annotation.file)
        return found

    def _report_other_conventions(self, file: CocoFile) -> None:
        """Home-made converters often write two corners as a bbox. As in a .txt file, only the whole set shows it."""
        images = [image for image in file.images.values() if image.boxes and min(image.size) >= 1]
        overhanging = sum(count_overhanging(image, image.size) for image in images)
        if not are_many(overhanging, sum(len(image.boxes) for image in images)):
            return
        corners = np.concatenate([corners_of(image) / image.size for image in images])
        first, second = corners[:, 0], corners[:, 1] - corners[:, 0]
        if (first < second).all() and second.max().round(2) <= 1:
            message = f"each bbox looks like two corners: {overhanging} of {len(corners)} would leave their pictures"
            self.report.add(f"{message}. Write left, top, width and height", file.path)

    @cached_property
    def _files(self) -> list[CocoFile]:
        """The training part's comes first. COCO's own annotations/ also has captions and keypoints."""
        if not self.path.is_dir():
            paths = [self.survey.folder / self.path.name] if suffix_of(self.path) == ".json" else []
        else:
            paths = [file for file in self.survey.with_suffix(".json") if not self.survey.belongs_to_a_picture(file)]
            paths = [file for file in paths if not file.name.startswith(_OTHER_TASKS)] or paths
        paths.sort(key=lambda file: self.survey.parts_in(file)[-1:] != ["train"])
        return list(filter(None, map(read_coco, paths)))

    @cached_property
    def _pictures_by_file(self) -> list[dict[Path, Annotation]]:
        """A file that was given alone may lie in annotations/, with its pictures in a folder beside that."""
        is_apart = not self.path.is_dir() and not self.survey.pictures
        survey = Survey(self.survey.folder.parent) if is_apart else self.survey
        by_file = []
        for file in self._files:
            found: dict[Path, Annotation] = {}
            missing = []
            for image in file.images.values():
                if not (picture := survey.picture_for(image.picture, file.path)):
                    missing.append(image.picture)
                elif found.setdefault(picture, image) is not image:
                    self.report.add(f"two of its images would both be {picture}", file.path)
            if missing:
                message = f"{len(missing)} of its pictures are not in {survey.folder}, such as {missing[0][:200]}"
                self.report.warn(message, file.path)
            by_file.append(found)
        return by_file
