"""Pascal VOC's XML file for one picture, which labelImg, CVAT and Roboflow write too."""

from pathlib import Path
from string import digits
from xml.etree.ElementTree import Element, ParseError

from defusedxml import DefusedXmlException, ElementTree

from ..base.errors import DarknetError
from .annotations import Annotation, NamedBox, around_rotated, class_name, pixel_number
from .files import read_text
from .sniff import FileKind


def read_voc(path: Path) -> Annotation | None:
    """Read the objects, without their parts such as hands and feet. XML of any other kind gives None."""
    try:
        root = ElementTree.fromstring(str(read_text(path, FileKind.XML)).lstrip())
    except ParseError as error:
        raise DarknetError(f"{path}: this is not valid XML: {error}") from None
    except DefusedXmlException:
        raise DarknetError(f"{path}: it defines XML entities, which are refused; delete its DOCTYPE") from None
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
    if element.find("bndbox") is None and (polygon := element.find("polygon")) is not None:
        # Roboflow writes <x1>, <y1>, <x2> and so on, and LabelMe a <pt> with <x> and <y> for each point.
        xs, ys = ([_number(each, ".") for each in polygon.iter() if each.tag.rstrip(digits) == axis] for axis in "xy")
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
