"""The formats of labelling tools: Pascal VOC's XML, CVAT's XML, LabelMe's JSON and Label Studio's JSON.

A polygon, an ellipse or a rotated box becomes the upright box around it. Formats that are not read are named here too.
"""

import json
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from string import digits
from typing import Any
from urllib.parse import unquote
from xml.etree.ElementTree import Element, ParseError

from ..base import limits
from ..base.errors import DarknetError
from ..base.file_kinds import FileKind
from ..base.files import read_text, suffix_of
from .dataset_format import (
    Annotation,
    Corners,
    NamedBox,
    PixelFormat,
    SidecarFormat,
    around,
    around_rotated,
    as_points,
    class_name,
    pixel_number,
    stated_size,
)
from .file_index import start_of

_YOLO_OR_COCO = "export the labels as YOLO, COCO or Pascal VOC"
_CSV_OF_BOXES = rb"(?i)\A[^\n]*(x_?min|bbox|\bx1\b|region_shape)|\.(jpe?g|png)\W+([^,;\n]*[,;])*?([\d.]+[,;]){3}\d"
# Each format that is not read has its suffixes, what the start of a file holds, and what to do.
_UNREAD = {
    "VIA's JSON": (".json", rb'"(shape_attributes|_via_\w+)"', "in VIA, export the annotations as COCO"),
    "CreateML's JSON": (".json", rb'(?s)"annotations?".*"coordinates"', _YOLO_OR_COCO),
    "Supervisely's JSON": (".json", rb'"(classTitle|geometry_config)"', _YOLO_OR_COCO),
    "Label Studio's JSON-MIN": (".json", rb'"annotation_id"', "export the labels as JSON"),
    "Labelbox's JSON": (".json .ndjson", rb'"(data_row|DataRow ID)"', _YOLO_OR_COCO),
    "VoTT's JSON": (".json .vott", rb'(?s)"asset".*"regions"', "in VoTT, export the labels as Pascal VOC"),
    "Datumaro's JSON": (".json", rb'(?s)"categories".*"label_id"', _YOLO_OR_COCO),
    "a SageMaker manifest": (".manifest", rb'"source-ref"', _YOLO_OR_COCO),
    "a TFRecord": (".tfrecord .tfrecords .record", rb"", _YOLO_OR_COCO),
    "a CSV file of boxes": (".csv .tsv", _CSV_OF_BOXES, _YOLO_OR_COCO),
    "KITTI's format": (".txt", rb"\A[A-Za-z]\S*( +-?[\d.]+){14}", _YOLO_OR_COCO),
    "DOTA's format": (".txt", rb"(?m)^(-?[\d.]+ +){8}[A-Za-z]", _YOLO_OR_COCO),
    "MOT's format": (".txt", rb"\A\d+,-?\d+(,-?[\d.]+){6}", _YOLO_OR_COCO),
    "a list of pictures with boxes": (".txt", rb"(?i)\.(jpe?g|png) (\d+,){4}\d", _YOLO_OR_COCO),
}


def unread_format(files: Iterable[Path]) -> str | None:
    """A message that names the first format among these files that is known and not read."""
    for file in files:
        for title, (suffixes, pattern, advice) in _UNREAD.items():
            if suffix_of(file) in suffixes.split() and re.search(pattern, start_of(file, 1 << 14)):
                return f"{file}: this is {title}, which is not read; {advice}"
    return None


class Voc(SidecarFormat):
    """Its files are in Annotations/, or beside their pictures as labelImg saves them. CVAT and Roboflow export it."""

    title = "Pascal VOC"
    suffix = ".xml"
    conflict_stops = "nothing"  # a stray copy of a file still has the <filename> of its original

    def read(self, file: Path) -> Iterator[Annotation]:
        """Read the objects, without their parts such as hands and feet."""
        root = _read_xml(file)
        if root.tag == "annotation":
            size = stated_size(_text(root, "size/width"), _text(root, "size/height"))
            boxes = [self._box(each) for each in root.findall("object")]
            yield Annotation(file, _text(root, "filename") or file.stem, size, boxes)

    def _box(self, element: Element) -> NamedBox:
        """The corners are taken as they are. VOC itself counts pixels from 1, but most tools that write it from 0."""
        if not (name := class_name(element.findtext("name"))):
            raise ValueError("an <object> has no <name>")
        polygon = element.find("polygon")
        if polygon is not None and element.find("bndbox") is None:
            # Roboflow writes <x1>, <y1>, <x2> and so on, and LabelMe a <pt> with <x> and <y> for each point.
            xs, ys = ([each.text for each in polygon.iter() if each.tag.rstrip(digits) == axis] for axis in "xy")
            left, top, right, bottom = around(zip(xs, ys, strict=False))
        else:
            edges = (f"bndbox/{edge}" for edge in ("xmin", "ymin", "xmax", "ymax"))
            left, top, right, bottom = (pixel_number(_text(element, edge), edge) for edge in edges)
        degrees = pixel_number(_text(element, "attributes/attribute[name='rotation']/value") or 0, "a rotation")
        corners = around_rotated((left, top, right, bottom), degrees)
        return NamedBox(name, corners, _text(element, "difficult").lower() in ("1", "true"))


class Cvat(PixelFormat):
    """One file, with an <image> for each picture or, "for video", a <track> with each frame's shape of an object."""

    title = "CVAT's XML"
    suffix = ".xml"

    def read(self, file: Path) -> Iterator[Annotation]:
        root = _read_xml(file)
        if root.tag != "annotations":
            return
        for image in root.findall("image"):
            size = stated_size(image.get("width"), image.get("height"))
            boxes = [box for shape in image for box in self._box(shape, shape)]
            yield Annotation(file, f"{image.get('subset', '.')}/{image.attrib['name']}", size, boxes)
        if tracks := root.findall("track"):
            yield from self._frames(file, root, tracks)

    def _frames(self, file: Path, root: Element, tracks: Sequence[Element]) -> Iterator[Annotation]:
        """The file has no names of pictures. Only a single video's frames can be told by their numbers."""
        pictures = [each for each in self.picture_index.pictures if re.fullmatch(r"frame_\d{6,}", each.stem)]
        pictures = [each for each in pictures if each.is_relative_to(file.parent)] or pictures
        boxes: dict[int, list[NamedBox]] = {int(picture.stem.removeprefix("frame_")): [] for picture in pictures}
        if not pictures or len(boxes) < len(pictures) or len({track.get("task_id") for track in tracks}) > 1:
            advice = 'export it as "CVAT for images", with "Save images"'
            raise DarknetError(f"{file}: its tracks need one video's frames, named like frame_000000.png; {advice}")
        for track in tracks:
            for shape in track:
                if shape.get("outside") != "1":
                    boxes.setdefault(int(shape.attrib["frame"]), []).extend(self._box(shape, track))
        size = stated_size(_text(root, "meta//original_size/width"), _text(root, "meta//original_size/height"))
        return (Annotation(file, f"frame_{frame:06}", size, each) for frame, each in boxes.items())

    def _box(self, shape: Element, owner: Element) -> list[NamedBox]:
        """The shape's box, if it has one. The `owner` has its class."""
        degrees = _attribute(shape, "rotation", "0")
        if shape.tag == "box":
            left, top, right, bottom = (_attribute(shape, key) for key in ("xtl", "ytl", "xbr", "ybr"))
            corners = around_rotated((left, top, right, bottom), degrees)
        elif shape.tag == "ellipse":
            x, y, radius_x, radius_y = (_attribute(shape, key) for key in ("cx", "cy", "rx", "ry"))
            corners = _around_ellipse(x, y, radius_x, radius_y, degrees)
        elif shape.tag == "mask":
            left, top, width, height = (_attribute(shape, key) for key in ("left", "top", "width", "height"))
            corners = left, top, left + width, top + height
        elif shape.tag == "polygon":
            corners = around(point.split(",") for point in shape.attrib["points"].split(";"))
        else:
            self.leave_out(shape.tag)
            return []
        return [NamedBox(class_name(owner.attrib["label"]), corners)]


class LabelMe(SidecarFormat):
    """A file for each picture, with its `shapes`. AnyLabeling writes the same."""

    title = "LabelMe's JSON"
    suffix = ".json"

    def read(self, file: Path) -> Iterator[Annotation]:
        content = _read_json(file, '"shapes"')
        if not isinstance(content, dict) or "shapes" not in content:
            return
        objects = defaultdict[tuple[str, str | int], list[tuple[float, float]]](list)
        for number, shape in enumerate(content["shapes"]):
            kind = shape.get("shape_type") or "polygon"
            points = as_points(shape["points"])
            if kind == "circle":  # its centre, and a point on its edge
                (x, y), radius = points[0], math.dist(*points)
                points = [(x - radius, y - radius), (x + radius, y + radius)]
            if kind in ("point", "points", "line", "linestrip") or shape["label"] in ("__ignore__", "_background_"):
                self.leave_out(shape["label"] if shape["label"].startswith("_") else kind)
            else:  # the polygons of one class and group are the visible pieces of one object
                is_piece = kind == "polygon" and shape.get("group_id") is not None
                objects[class_name(shape["label"]), str(shape["group_id"]) if is_piece else number] += points
        size = stated_size(content.get("imageWidth"), content.get("imageHeight"))
        boxes = [NamedBox(name, around(points)) for (name, _), points in objects.items()]
        yield Annotation(file, str(content.get("imagePath", file.stem)), size, boxes)


class LabelStudio(PixelFormat):
    """One list of tasks. Each has a picture's address, and annotations whose regions are in percent of its sides."""

    title = "Label Studio's JSON"
    suffix = ".json"

    def picture_of(self, annotation: Annotation) -> Path | None:
        """An upload gets eight hex digits before its name, and loses its spaces and most punctuation."""
        name = re.sub(r"^[0-9a-f]{8}-", "", annotation.picture.rpartition("/")[2])
        index = self.picture_index
        return super().picture_of(annotation) or index.picture_for(self._uploaded.get(name, name), annotation.file)

    @cached_property
    def _uploaded(self) -> dict[str, str]:
        names = [picture.name for picture in self.picture_index.pictures]
        return {re.sub(r"[^-\w.]", "", name.strip().replace(" ", "_")): name for name in names}

    def read(self, file: Path) -> Iterator[Annotation]:
        content = _read_json(file, '"result"')
        for task in content if isinstance(content, list) else ():
            if not isinstance(task, dict) or not isinstance(task.get("data"), dict):
                continue
            annotations = task.get("annotations") or task.get("completions") or ()
            if done := [each for each in annotations if not (each.get("was_cancelled") or each.get("skipped"))]:
                best = max(done, key=lambda each: (bool(each.get("ground_truth")), str(each.get("created_at"))))
                yield self._annotation(file, task["data"], best["result"])
            else:
                self.notes["tasks were skipped or have no annotation yet, and are left out"] += 1

    def _annotation(self, file: Path, data: dict[str, Any], results: Sequence[dict[str, Any]]) -> Annotation:
        """A region has a result for each control that speaks of it, all with its id."""
        addresses = [each for each in data.values() if re.search(r"(?i)\.(jpe?g|png|bmp|webp|tiff?)\b", str(each))]
        address = str(data.get("image") or (addresses or [""])[0])
        picture = unquote(address.split("?d=")[-1].partition("?")[0])  # a local file's path is in the query
        size = 0.0, 0.0
        boxes = {}
        for number, result in enumerate(results):
            value = result.get("value", {})
            names = [name for key in value if key.endswith("labels") for name in value[key]]
            if names and value.keys() & {"width", "radiusX", "points"} and result["type"] != "keypointlabels":
                width, height = (pixel_number(result[key], key) for key in ("original_width", "original_height"))
                size = width, height
                boxes[result.get("id", number)] = NamedBox(class_name(names[0]), _region(value, width, height))
        for number, result in enumerate(results):
            if "original_width" in result and result.get("id", number) not in boxes:
                self.leave_out(result["type"])
        return Annotation(file, picture, size, list(boxes.values()))


def _region(value: dict[str, Any], picture_width: float, picture_height: float) -> Corners:
    """Label Studio turns a rectangle clockwise about its first corner, and an ellipse about its centre."""

    def in_pixels(points: Iterable[Sequence[object]]) -> list[tuple[float, float]]:
        return [(x * picture_width / 100, y * picture_height / 100) for x, y in as_points(points)]

    if "points" in value:
        return around(in_pixels(value["points"]))
    degrees = pixel_number(value.get("rotation") or 0, "a rotation")
    if "radiusX" in value:
        centre, radii = in_pixels([(value["x"], value["y"]), (value["radiusX"], value["radiusY"])])
        return _around_ellipse(*centre, *radii, degrees)
    (x, y), (width, height) = in_pixels([(value["x"], value["y"]), (value["width"], value["height"])])
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    return around([(x + a * cos - b * sin, y + a * sin + b * cos) for a in (0, width) for b in (0, height)])


def _read_json(path: Path, mark: str) -> Any:
    """The file's content, or None if its text lacks the `mark`. JSON for something else may well be broken."""
    text = str(read_text(path, FileKind.COCO, limits.LIST_BYTES))
    return json.loads(text) if mark in text else None


def _read_xml(path: Path) -> Element:
    from defusedxml import DefusedXmlException, ElementTree  # a slim install can check a cfg without it

    try:
        root: Element = ElementTree.fromstring(str(read_text(path, FileKind.XML, limits.LIST_BYTES)).lstrip())
    except ParseError as error:
        raise DarknetError(f"{path}: this is not valid XML: {error}") from None
    except DefusedXmlException:
        raise DarknetError(f"{path}: it defines XML entities, which are refused; delete its DOCTYPE") from None
    return root


def _text(element: Element, tag: str) -> str:
    return " ".join(element.findtext(tag, "").split())


def _attribute(element: Element, key: str, default: str = "") -> float:
    return pixel_number(element.get(key, default), f"{key} of a <{element.tag}>")


def _around_ellipse(x: float, y: float, radius_x: float, radius_y: float, degrees: float) -> Corners:
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    half_width = math.hypot(radius_x * cos, radius_y * sin)
    half_height = math.hypot(radius_x * sin, radius_y * cos)
    return x - half_width, y - half_height, x + half_width, y + half_height
