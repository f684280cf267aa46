"""The sinks that write detections as labels, for a person to correct. A label that is there is never replaced."""

import json
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, ClassVar, Self
from xml.etree import ElementTree

from ..base import limits
from ..base.errors import DarknetError, Report, counted, log, option
from ..base.file_kinds import FileKind
from ..base.files import read_text
from ..base.outputs import write_text
from ..formats.names import read_names
from .items import Items
from .options import LabelFormat
from .sinks import Row, Sink

_NOT_IN_XML = re.compile("[\x00-\x1f\ud800-\udfff\ufffe\uffff]")
_LISTS = ("images", "annotations")  # those of a COCO file that grow


class LabelSink(Sink[Row]):
    """A folder of labels with its `obj.names`. Unless a subclass does otherwise, each picture has a file of its own."""

    suffix: ClassVar[str]

    def __init__(
        self, folder: Path, items: Items, names: Sequence[str], shard: tuple[int, int] | None, earlier: Iterable[Row]
    ) -> None:
        super().__init__()
        self._folder = folder
        self._items = items
        self._names = list(names)
        self._shard = shard
        self._earlier_rows = earlier
        self._written = self._kept = 0

    def __enter__(self) -> Self:
        path = self._folder / "obj.names"
        if not path.exists():
            write_text(path, "".join(f"{name}\n" for name in self._names))
        elif read_names(path, Report()) != self._names:
            raise DarknetError(f"{path} has other classes than this model; choose another {option('save_labels')}")
        return self

    def add(self, row: Row) -> None:
        if self._label(self._items.picture_name(row["source"], row["frame"]), row):
            self._written += 1
        else:
            self._kept += 1

    def _label(self, picture: Path, row: Row) -> bool:
        """Label a picture, by its path from the folder of the pictures. Return False if it has labels already."""
        path = self._folder / picture.with_suffix(self.suffix)
        if os.path.lexists(path):
            return False
        write_text(path, self._text(picture, row))
        return True

    def _text(self, picture: Path, row: Row) -> str:
        raise NotImplementedError

    def finish(self) -> None:
        kept = f", and left the {self._kept} that had labels as they were" if self._kept else ""
        log.info("labelled %s under %s%s", counted(self._written, "picture"), self._folder, kept)


class YoloSink(LabelSink):
    """A line for each box: its class, and its centre and size relative to the picture."""

    suffix = ".txt"

    def _text(self, picture: Path, row: Row) -> str:
        width, height = row["width"], row["height"]
        return "".join(
            f"{found['class_id']} {(x1 + x2) / 2 / width:f} {(y1 + y2) / 2 / height:f} "
            f"{(x2 - x1) / width:f} {(y2 - y1) / height:f}\n"
            for (x1, y1, x2, y2), found in _boxes(row)
        )


class VocSink(LabelSink):
    """Pascal VOC's XML, with corners that count from 0, as CVAT and `read_voc` take them."""

    suffix = ".xml"

    def _text(self, picture: Path, row: Row) -> str:
        root = _element(None, "annotation", folder=picture.parent.name, filename=picture.name)
        _element(root, "size", width=row["width"], height=row["height"], depth=3)
        for (x1, y1, x2, y2), found in _boxes(row):
            left, top, right, bottom = round(x1), round(y1), round(x2), round(y2)
            if left < right and top < bottom:
                inner = _element(root, "object", name=found["name"], pose="Unspecified", truncated=0, difficult=0)
                _element(inner, "bndbox", xmin=left, ymin=top, xmax=right, ymax=bottom)
        ElementTree.indent(root)
        return ElementTree.tostring(root, encoding="unicode") + "\n"


class CocoSink(LabelSink):
    """One `annotations.json` for each shard. New pictures are added to one that is there.

    It is written at the end, so a killed run leaves none, and a resumed run starts from its earlier rows.
    """

    def __enter__(self) -> Self:
        super().__enter__()
        part = "-{}-of-{}".format(*self._shard) if self._shard else ""
        self._path = self._folder / f"annotations{part}.json"
        self._content: dict[str, Any] = {"info": {}, "licenses": [], "categories": [], "images": [], "annotations": []}
        try:
            if self._path.exists():
                text = read_text(self._path, FileKind.LABELS, limits.LIST_BYTES)
                self._content = self._content | json.loads(str(text))
            self._entries = {key: list(self._content[key]) for key in _LISTS}
            self._known = {image["file_name"] for image in self._entries["images"]}
            self._last_id = {key: max((int(each["id"]) for each in self._entries[key]), default=0) for key in _LISTS}
            self._category_ids = self._categories()
        except (ValueError, TypeError, KeyError, OverflowError, RecursionError) as error:
            cause = f"an entry has no {error}" if isinstance(error, KeyError) else error
            advice = f"choose another {option('save_labels')}"
            raise DarknetError(f"{self._path} is not a COCO file ({cause}); {advice}") from None
        for row in self._earlier_rows:
            self.add(row)
        return self

    def _label(self, picture: Path, row: Row) -> bool:
        if picture.as_posix() in self._known:
            return False
        self._known.add(picture.as_posix())  # a picture may be among the sources twice
        image = self._add("images", file_name=picture.as_posix(), width=row["width"], height=row["height"])
        for (x1, y1, x2, y2), found in _boxes(row):
            box = [round(value, 2) for value in (x1, y1, x2 - x1, y2 - y1)]
            category = self._category_ids[found["class_id"]]
            area = round(box[2] * box[3], 2)
            track = {"attributes": {"track_id": found["track_id"]}} if found.get("track_id", -1) >= 0 else {}  # CVAT's
            self._add("annotations", image_id=image, category_id=category, bbox=box, area=area, iscrowd=0, **track)
        return True

    def _categories(self) -> list[int]:
        """The id of each class: its number plus 1, or else what the file that is there calls it."""
        categories = self._content["categories"]
        ids = {category["name"]: int(category["id"]) for category in categories}
        missing = [name for name in self._names if name not in ids]
        for number, name in enumerate(missing, start=max(ids.values(), default=0) + 1):
            categories.append({"id": number, "name": name})
            ids.setdefault(name, number)
        return [ids[name] for name in self._names]

    def _add(self, key: str, **entry: object) -> int:
        self._last_id[key] += 1
        self._entries[key].append({"id": self._last_id[key]} | entry)
        return self._last_id[key]

    def finish(self) -> None:
        if self._written or not self._path.exists():
            write_text(self._path, json.dumps(self._content | self._entries) + "\n")
        super().finish()


LABEL_SINKS: dict[LabelFormat, type[LabelSink]] = {"yolo": YoloSink, "voc": VocSink, "coco": CocoSink}


def _boxes(row: Row) -> Iterator[tuple[tuple[float, ...], dict[str, Any]]]:
    """Each box's corners once, with its best class. A row has a box again for each further class, best first."""
    best: dict[tuple[float, ...], dict[str, Any]] = {}
    for found in row["objects"]:
        if found["x1"] < found["x2"] and found["y1"] < found["y2"]:
            best.setdefault((found["x1"], found["y1"], found["x2"], found["y2"]), found)
    return iter(best.items())


def _element(parent: ElementTree.Element | None, tag: str, **children: object) -> ElementTree.Element:
    element = ElementTree.Element(tag) if parent is None else ElementTree.SubElement(parent, tag)
    for name, value in children.items():
        ElementTree.SubElement(element, name).text = _NOT_IN_XML.sub("\ufffd", str(value))
    return element
