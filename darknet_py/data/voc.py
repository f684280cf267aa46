"""Pascal VOC's XML file for one picture, which labelImg, CVAT and Roboflow write too.

Pascal VOC: an XML file for each picture, in Annotations/ or loose beside it as labelImg saves them.
"""

from collections.abc import Collection, Iterable
from functools import cached_property
from pathlib import Path
from string import digits
from xml.etree.ElementTree import Element, ParseError

from defusedxml import DefusedXmlException, ElementTree

from ..base.errors import DarknetError
from ..base.file_kinds import FileKind
from ..base.files import read_text
from .dataset_format import Annotation, ClassNames, NamedBox, PixelForm, around_rotated, class_name, pixel_number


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


class Voc(PixelForm):
    title = "Pascal VOC"
    rank = 4

    @property
    def is_there(self) -> bool:
        return self.path.is_dir() and bool(self._files)

    @cached_property
    def pictures(self) -> list[Path]:
        """Those in the folders that have a labelled one. labelImg saves no file for a picture with no object."""
        folders = {picture.parent for picture in self.annotations}
        return [picture for picture in self.survey.pictures if picture.parent in folders]

    def names(self) -> ClassNames:
        """VOC has no class numbers. A file of names that covers them all gives the order, or else the alphabet."""
        used = self.names_in(self.annotations)
        fitting = (found for found in self.names_files() if used <= set(found.names))
        return next(fitting, ClassNames(sorted(used), "from the labels, in alphabetical order"))

    def names_in(self, pictures: Iterable[Path]) -> set[str]:
        return {box.name for each in pictures if each in self.annotations for box in self.annotations[each].boxes}

    def leave_out(self, names: Collection[str]) -> None:
        for annotation in self.annotations.values():
            annotation.boxes[:] = [box for box in annotation.boxes if box.name not in names]

    def find_annotations(self) -> dict[Path, Annotation]:
        """A file's own name goes before its <filename>, which is left behind when pictures are renamed."""
        found: dict[Path, Annotation] = {}
        orphans = []
        for annotation in sorted(self._files, key=lambda each: not self.survey.belongs_to_a_picture(each.file)):
            file, find = annotation.file, self.survey.picture_for
            own_name = file.relative_to(self.survey.folder).with_suffix("").as_posix()
            if not (picture := find(own_name, file) or find(annotation.picture, file)):
                orphans.append(file)
            elif found.setdefault(picture, annotation) is not annotation:
                self.report.warn(f"it is left out, since {found[picture].file} labels {picture.name} too", file)
        if orphans:
            self.report.warn(f"{len(orphans)} XML files have no picture, such as {orphans[0]}", self.path)
        return found

    @cached_property
    def _files(self) -> list[Annotation]:

        annotations: list[Annotation] = []
        for file in self.survey.with_suffix(".xml"):
            with self.report.catching():
                annotations += filter(None, [read_voc(file)])
        return annotations
