"""A classifier's data set: a subfolder of pictures for each class, also as train/CLASS and val/CLASS."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np

from ..base.file_kinds import PICTURE_SUFFIXES
from ..base.files import suffix_of
from .dataset_format import ClassNames, DatasetFormat, Infos, Labels, class_name
from .file_index import Part, grouped, parts_named, start_of
from .labelling_tools import unread_format
from .splits import Split

_NO_CLASS = re.compile(r"(?i)(jpeg)?(images|imgs|pictures|labels|annotations|masks)|(train|val|valid|test)\d+|val(id)?")
_TEXT_SUFFIXES = {".txt", ".csv", ".tsv", ".xml", ".json", ".jsonl", ".ndjson", ".manifest"}
_BINARY_SUFFIXES = {".mat", ".parquet", ".pkl", ".npy", ".h5", ".xlsx"}
# The words for a box, or four numbers in a row.
_BOXES = re.compile(
    rb'(?i)x_?min|b(nd|ounding)?[-_]?box|"(box|points|polygon|shapes|objects|x1?)"|(-?[\d.]{1,24}[ \t,;]+){3}-?\d'
)


class ClassFolders(DatasetFormat):
    title = "a folder for each class"

    def is_present(self) -> bool:
        """Folders may also sort a detector's pictures, by day or by camera. So nothing here may look like boxes."""
        names = set(self._classes.values()) if self.path.is_dir() else set()
        if len(names) < 2 or len(self._classes) < len(self.index.pictures) / 4 or any(map(_NO_CLASS.fullmatch, names)):
            return False
        if unread := next(filter(self._may_hold_boxes, self.index.files), None):
            self.report.warn("this may hold boxes. If the folders are a classifier's classes, move it away", unread)
        return unread is None

    def pictures(self) -> list[Path]:
        return sorted(self._classes)

    def split(self) -> Split | None:
        parts = defaultdict[Part, list[Path]](list)
        for folder, pictures in self._by_part_folder.items():
            for part in parts_named([folder]):
                parts[part] += filter(self._classes.__contains__, pictures)
        return Split.stated(parts, "as its folders are named")

    def names(self) -> ClassNames:
        return ClassNames(sorted(set(self._classes.values())), "from the folders' names")

    def read_labels(self, pictures: Iterable[Path], names: Sequence[str], infos: Infos) -> dict[Path, Labels]:
        numbers = {name: self.number_of(name, names) for name in self.names().names}
        return {each: Labels(np.array([[numbers[self._classes[each]], 0, 0, 0, 0]], np.float32)) for each in pictures}

    @cached_property
    def _by_part_folder(self) -> dict[str, list[Path]]:
        """The pictures of train/, val/ and so on, or else all under "". A train/ with no folders holds trains."""
        by_folder = _by_subfolder(self.index.pictures)
        parts = {folder: pictures for folder, pictures in by_folder.items() if parts_named([folder])}
        has_classes = any(len(_by_subfolder(pictures)) > 1 for pictures in parts.values())
        return parts if has_classes or len(parts) == len(by_folder) else {"": self.index.pictures}

    @cached_property
    def _classes(self) -> dict[Path, str]:
        """The class of each picture that is in a class's folder. A competition's test pictures are in none."""
        by_part = [_by_subfolder(pictures) for pictures in self._by_part_folder.values()]
        found = {each: name for by_class in by_part for name, pictures in by_class.items() for each in pictures}
        known = set(found.values())
        for pictures in self._by_part_folder.values():  # a part may have only one of the classes
            found |= {each: each.parent.name for each in pictures if each not in found and each.parent.name in known}
        self.notes["pictures are in no class's folder, and are left out"] = len(self.index.pictures) - len(found)
        return {picture: class_name(name) for picture, name in found.items()}

    def _may_hold_boxes(self, file: Path) -> bool:
        suffix = suffix_of(file)
        if suffix in _BINARY_SUFFIXES or (suffix not in PICTURE_SUFFIXES and self.index.belongs_to_a_picture(file)):
            return True
        return bool(unread_format([file]) or (suffix in _TEXT_SUFFIXES and _BOXES.search(start_of(file, 1 << 20))))


def _by_subfolder(pictures: Sequence[Path]) -> dict[str, list[Path]]:
    """The pictures by the first folder in which their paths differ. Those that lie above it are left out."""
    depth = len(Path(os.path.commonpath([picture.parent for picture in pictures] or [Path()])).parts)
    return grouped((picture.parts[depth], picture) for picture in pictures if len(picture.parts) > depth + 1)
