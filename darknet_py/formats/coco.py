"""A COCO file of annotations: lists of `images`, `categories` and `annotations`, which refer to each other by id."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..base import limits
from ..base.errors import DarknetError
from .annotations import Annotation, Corners, NamedBox, around_rotated, class_name, pixel_number
from .files import read_text
from .sniff import FileKind

Id = int | str


@dataclass(frozen=True)
class CocoFile:
    path: Path
    content: dict[str, Any]  # as it was parsed
    categories: dict[Id, str]  # the names, in the order of their ids, which may have gaps
    images: dict[Id, Annotation]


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
    if (
        listed[1:]
        and listed[0]["id"] not in used
        and {each.get("supercategory") for each in listed[1:]} == {listed[0]["name"]}
    ):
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
    """From `bbox`, which is left, top, width and height, or else from the polygons."""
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
