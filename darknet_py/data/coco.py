"""COCO's format: a JSON file for each part, in annotations/ or, from Roboflow, among the part's pictures.

A file has lists of `images`, `categories` and `annotations`, which refer to each other by id.
"""

import json
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from ..base import limits
from ..base.errors import DarknetError
from ..base.file_kinds import FileKind
from ..base.files import read_text, suffix_of
from ..formats.labels import TOP_LEFT, report_other_conventions
from .dataset_format import (
    Annotation,
    ClassNames,
    Corners,
    NamedBox,
    PixelFormat,
    around_rotated,
    class_name,
    pixel_number,
)
from .file_index import Part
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


class Coco(PixelFormat):
    title = "COCO JSON"

    @property
    def is_present(self) -> bool:
        return bool(self._files)

    @property
    def pictures(self) -> list[Path]:
        return list(self.annotations)

    def split(self) -> Split | None:
        parts = defaultdict[Part, list[Path]](list)
        for file, pictures in zip(self._files, self._pictures_by_file, strict=True):
            for part in self.index.parts_in(file.path)[-1:]:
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
                first = found.setdefault(picture, annotation)
                if first.boxes != annotation.boxes:
                    self.report.add(f"{first.file} has other boxes for {picture}; move one file away", annotation.file)
        return found

    def _report_other_conventions(self, file: CocoFile) -> None:
        """Home-made converters often write two corners as a bbox."""
        if images := [image for image in file.images.values() if min(image.size) >= 1]:
            corners = np.concatenate([image.corners / image.size for image in images])
            boxes = np.hstack([corners[:, 0], corners[:, 1] - corners[:, 0]])
            report_other_conventions(boxes, file.path, self.report, expected=TOP_LEFT)

    @cached_property
    def _files(self) -> list[CocoFile]:
        """The training part's comes first. COCO's own annotations/ also has captions and keypoints."""
        if not self.path.is_dir():
            paths = [self.index.folder / self.path.name] if suffix_of(self.path) == ".json" else []
        else:
            paths = [file for file in self.index.with_suffix(".json") if not self.index.belongs_to_a_picture(file)]
            paths = [file for file in paths if not file.name.startswith(_OTHER_TASKS)] or paths
        paths.sort(key=lambda file: self.index.parts_in(file)[-1:] != ["train"])
        return list(filter(None, map(read_coco, paths)))

    @cached_property
    def _pictures_by_file(self) -> list[dict[Path, Annotation]]:
        index = self.picture_index
        by_file = []
        for file in self._files:
            found: dict[Path, Annotation] = {}
            missing = []
            for image in file.images.values():
                if not (picture := index.picture_for(image.picture, file.path)):
                    missing.append(image.picture)
                elif found.setdefault(picture, image) is not image:
                    self.report.add(f"two of its images would both be {picture}", file.path)
            if missing:
                message = f"{len(missing)} of its pictures are not in {index.folder}, such as {missing[0][:200]}"
                self.report.warn(message, file.path)
            by_file.append(found)
        return by_file


def read_coco(path: Path) -> CocoFile | None:
    """Read the boxes. JSON of any other kind gives None."""
    text = str(read_text(path, FileKind.COCO, limits.LIST_BYTES))
    if not text.strip() and ("coco" in path.name or path.name.startswith("instances")):
        raise DarknetError(f"{path}: it is empty, so its pictures would be left out; export it again")
    if '"images"' not in text:
        return None
    try:
        content = json.loads(text)
        return _parse(path, content) if isinstance(content, dict) and "categories" in content else None
    except json.JSONDecodeError as error:
        raise DarknetError(f"{path}:{error.lineno}: this is not valid JSON: {error.msg}") from None
    except (ValueError, TypeError, KeyError, AttributeError, OverflowError, RecursionError) as error:
        cause = f"an entry has no {error}" if isinstance(error, KeyError) else error
        raise DarknetError(f"{path}: this is not a sound COCO file: {cause}") from None


def _parse(path: Path, content: dict[str, Any]) -> CocoFile:
    listed = sorted(content["categories"], key=lambda category: int(category["id"]))
    categories = {category["id"]: class_name(category["name"]) for category in listed}
    images = {
        image["id"]: Annotation(path, str(image["file_name"]), (_side(image, "width"), _side(image, "height")))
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


def _side(image: dict[str, Any], key: str) -> float:
    return pixel_number(image.get(key) or 0, f"an image's {key}")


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
        xs = [pixel_number(x, "a polygon's x") for polygon in shape for x in polygon[0::2]]
        ys = [pixel_number(y, "a polygon's y") for polygon in shape for y in polygon[1::2]]
        return min(xs), min(ys), max(xs), max(ys)
    if len(entry["bbox"]) != 4:
        raise ValueError("a bbox must be left, top, width and height")
    left, top, width, height = (pixel_number(value, "each item of a bbox") for value in entry["bbox"])
    corners = left, top, left + width, top + height
    if shape:  # then the bbox is the one around that shape, however it is rotated
        return corners
    return around_rotated(corners, pixel_number(_attributes(entry).get("rotation") or 0, "a rotation"))
