"""Pascal VOC's format: an XML file for each picture, in Annotations/ or beside it as labelImg saves them.

CVAT and Roboflow export it too.
"""

from functools import cached_property
from pathlib import Path
from string import digits
from xml.etree.ElementTree import Element, ParseError

from ..base import limits
from ..base.errors import DarknetError
from ..base.file_kinds import FileKind
from ..base.files import read_text
from .dataset_format import Annotation, NamedBox, PixelFormat, around_rotated, class_name, pixel_number


class Voc(PixelFormat):
    title = "Pascal VOC"

    @property
    def is_present(self) -> bool:
        return self.path.is_dir() and bool(self._files)

    def find_annotations(self) -> dict[Path, Annotation]:
        """A file's own name goes before its <filename>, which is left behind when pictures are renamed."""
        found: dict[Path, Annotation] = {}
        orphans = []
        for annotation in sorted(self._files, key=lambda each: not self.index.belongs_to_a_picture(each.file)):
            file = annotation.file
            own_name = file.relative_to(self.index.folder).with_suffix("").as_posix()
            picture = self.index.picture_for(own_name, file) or self.index.picture_for(annotation.picture, file)
            if picture is None:
                orphans.append(file)
            elif found.setdefault(picture, annotation) is not annotation:
                self.report.warn(f"it is left out, since {found[picture].file} labels {picture.name} too", file)
        if orphans:
            self.report.warn(f"{len(orphans)} XML files have no picture, such as {orphans[0]}", self.path)
        return found

    @cached_property
    def _files(self) -> list[Annotation]:
        annotations = []
        for file in self.index.with_suffix(".xml"):
            with self.report.catching():
                if annotation := read_voc(file):
                    annotations.append(annotation)
        return annotations


def read_xml(path: Path) -> Element:
    from defusedxml import DefusedXmlException, ElementTree  # a slim install can check a cfg without it

    try:
        root: Element = ElementTree.fromstring(str(read_text(path, FileKind.XML, limits.LIST_BYTES)).lstrip())
    except ParseError as error:
        raise DarknetError(f"{path}: this is not valid XML: {error}") from None
    except DefusedXmlException:
        raise DarknetError(f"{path}: it defines XML entities, which are refused; delete its DOCTYPE") from None
    return root


def read_voc(path: Path) -> Annotation | None:
    """Read the objects, without their parts such as hands and feet. XML of any other kind gives None."""
    root = read_xml(path)
    if root.tag != "annotation":
        return None
    try:
        size = _number(root, "size/width", "0"), _number(root, "size/height", "0")
        return Annotation(path, _text(root, "filename"), size, [_box(each) for each in root.findall("object")])
    except ValueError as error:
        raise DarknetError(f"{path}: {error}") from None


def _box(element: Element) -> NamedBox:
    """The corners are taken as they are. VOC itself counts pixels from 1, but most tools that write it count from 0."""
    if not (name := class_name(element.findtext("name"))):
        raise ValueError("an <object> has no <name>")
    polygon = element.find("polygon")
    if polygon is not None and element.find("bndbox") is None:
        # Roboflow writes <x1>, <y1>, <x2> and so on, and LabelMe a <pt> with <x> and <y> for each point.
        xs = [_number(each, ".") for each in polygon.iter() if each.tag.rstrip(digits) == "x"]
        ys = [_number(each, ".") for each in polygon.iter() if each.tag.rstrip(digits) == "y"]
        left, top, right, bottom = min(xs, default=0), min(ys, default=0), max(xs, default=0), max(ys, default=0)
    else:
        left, top, right, bottom = (_number(element, f"bndbox/{edge}") for edge in ("xmin", "ymin", "xmax", "ymax"))
    degrees = _number(element, "attributes/attribute[name='rotation']/value", "0")
    corners = around_rotated((left, top, right, bottom), degrees)
    return NamedBox(name, corners, _text(element, "difficult").lower() in ("1", "true"))


def _text(element: Element, tag: str) -> str:
    return " ".join(element.findtext(tag, "").split())


def _number(element: Element, tag: str, default: str = "") -> float:
    return pixel_number(_text(element, tag) or default, tag)
