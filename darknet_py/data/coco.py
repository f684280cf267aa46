"""COCO's format: a JSON file for each part, in annotations/ or, from Roboflow, among the part's pictures.

A file has lists of `images`, `categories` and `annotations`, which refer to each other by id.
"""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from ..base import limits
from ..base.errors import DarknetError
from ..base.file_kinds import FileKind
from ..base.files import read_text
from ..formats.labels import TOP_LEFT, report_other_conventions
from .dataset_format import (
    Annotation,
    ClassNames,
    Corners,
    NamedBox,
    PixelFormat,
    around,
    around_rotated,
    class_name,
    parsing,
    pixel_number,
    stated_size,
)
from .file_index import grouped
from .splits import Split

Id = int | str

_OTHER_TASKS = ("captions", "person_keypoints", "stuff", "panoptic", "image_info")


@dataclass(frozen=True)
class CocoFile:
    """What one JSON file holds."""

    path: Path
    content: dict[str, Any]  # as it was parsed
    categories: dict[Id, str]  # the names, in the order of their ids, which may have gaps
    images: dict[Id, Annotation]


@dataclass
class Coco(PixelFormat):
    title = "COCO JSON"
    suffix = ".json"

    categories: list[str] = field(default_factory=list)  # of the files that have been read

    def files(self) -> list[Path]:
        """The training part's comes first. COCO's own annotations/ also has captions and keypoints."""
        files = [file for file in super().files() if not (self.path.is_dir() and self.index.belongs_to_a_picture(file))]
        files = [file for file in files if not file.name.startswith(_OTHER_TASKS)] or files
        return sorted(files, key=lambda file: self.index.parts_in(file)[-1:] != ["train"])

    def read(self, file: Path) -> Iterator[Annotation]:
        if coco := read_coco(file):
            self.categories += coco.categories.values()
            self._report_other_conventions(coco)
            yield from coco.images.values()

    def split(self) -> Split | None:
        parts = grouped((part, each) for each, image in self.matches for part in self.index.parts_in(image.file)[-1:])
        return Split.stated(parts, "as its JSON files are named") or super().split()

    def names(self) -> ClassNames:
        """Classes are numbered in the order of their ids, without gaps. Between files they are matched by name."""
        return ClassNames(list(dict.fromkeys(self.categories)), "from the categories")

    def _report_other_conventions(self, file: CocoFile) -> None:
        """Home-made converters often write two corners as a bbox."""
        if images := [image for image in file.images.values() if min(image.size) >= 1]:
            corners = np.concatenate([image.corners / image.size for image in images])
            boxes = np.hstack([corners[:, 0], corners[:, 1] - corners[:, 0]])
            report_other_conventions(boxes, file.path, self.report, expected=TOP_LEFT)


def read_coco(path: Path) -> CocoFile | None:
    """Read the boxes. JSON of any other kind gives None."""
    text = str(read_text(path, FileKind.COCO, limits.LIST_BYTES))
    if not text.strip() and ("coco" in path.name or path.name.startswith("instances")):
        raise DarknetError(f"{path}: it is empty, so its pictures would be left out; export it again")
    with parsing(path, Coco.title):
        content = json.loads(text) if '"images"' in text else None
        return _parse(path, content) if isinstance(content, dict) and "categories" in content else None


def _parse(path: Path, content: dict[str, Any]) -> CocoFile:
    listed = sorted(content["categories"], key=lambda category: int(category["id"]))
    categories = {category["id"]: class_name(category["name"]) for category in listed}
    images = {
        image["id"]: Annotation(path, str(image["file_name"]), stated_size(image.get("width"), image.get("height")))
        for image in content["images"]
    }
    if len(images) < len(content["images"]) or len(categories) < len(listed):
        raise ValueError("two images or two categories have the same id")
    used = set()
    entries = content.get("annotations") or ()
    are_all_masks = all(_is_mask(entry) and _is_set(entry, "iscrowd") for entry in entries)
    for entry in entries:
        for key, known in (("image_id", images), ("category_id", categories)):
            if entry[key] not in known:
                raise ValueError(f"an annotation has the {key} {entry[key]!r}, which is not listed")
        # COCO stores only crowds as masks, so CVAT marks every mask as a crowd. It also gives each shape `occluded`.
        is_one_object = _is_mask(entry) and (are_all_masks or "occluded" in _attributes(entry))
        is_crowd = _is_set(entry, "ignore") or (_is_set(entry, "iscrowd") and not is_one_object)
        images[entry["image_id"]].boxes.append(NamedBox(categories[entry["category_id"]], _corners(entry), is_crowd))
        used.add(entry["category_id"])
    # Roboflow's first category stands for the whole set. It has no box, and is the supercategory of all the others.
    is_first_unused = bool(listed) and listed[0]["id"] not in used
    if is_first_unused and {each.get("supercategory") for each in listed[1:]} == {listed[0]["name"]}:
        del categories[listed[0]["id"]]
    return CocoFile(path, content, categories, images)


def _is_set(entry: dict[str, Any], key: str) -> bool:
    return str(entry.get(key)).lower() in ("1", "1.0", "true")


def _is_mask(entry: dict[str, Any]) -> bool:
    """Whether its shape is stored as run lengths. Polygons are a list."""
    return isinstance(entry.get("segmentation"), dict)


def _attributes(entry: dict[str, Any]) -> dict[str, Any]:
    attributes = entry.get("attributes")
    return attributes if isinstance(attributes, dict) else {}


def _corners(entry: dict[str, Any]) -> Corners:
    """The box's corners come from `bbox`, which is left, top, width and height, or else from the polygons."""
    shape = entry.get("segmentation")
    if not entry.get("bbox") and isinstance(shape, list) and shape:
        return around(point for polygon in shape for point in zip(polygon[0::2], polygon[1::2], strict=False))
    if len(entry["bbox"]) != 4:
        raise ValueError("a bbox must be left, top, width and height")
    left, top, width, height = (pixel_number(value, "each item of a bbox") for value in entry["bbox"])
    corners = left, top, left + width, top + height
    if shape:  # then the bbox is the one around that shape, however it is rotated
        return corners
    return around_rotated(corners, pixel_number(_attributes(entry).get("rotation") or 0, "a rotation"))
