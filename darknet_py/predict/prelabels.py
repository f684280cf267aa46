"""The sinks that write detections as labels, for a person to correct. A picture that has labels gets no others."""

import json
import os
import re
import tempfile
from collections import Counter
from collections.abc import Iterator
from functools import lru_cache, partial
from itertools import chain
from pathlib import Path
from typing import Any, ClassVar
from xml.etree import ElementTree

from ..base import limits
from ..base.errors import DarknetError, Report, counted, log, option, warn
from ..base.file_kinds import FileKind
from ..base.files import as_path, read_text, translating_os_errors
from ..base.outputs import atomic, set_aside, write_text
from ..formats.labels import find_labels
from ..formats.names import read_names
from .options import LabelFormat
from .sinks import Context, Row, Sink

_NOT_IN_XML = re.compile("[\x00-\x1f\ud800-\udfff\ufffe\uffff]")
_LISTS = ("images", "annotations")  # those of a COCO file that grow
_NAMES_FILES = ("classes.txt", "obj.names", "_darknet.labels", "data.yaml")


class LabelSink(Sink[Row]):
    """A folder of labels with its list of classes. Unless a subclass does otherwise, each picture has its own file."""

    suffix: ClassVar[str]
    names_files: ClassVar[tuple[str, ...]] = ("obj.names",)

    def __init__(self, context: Context) -> None:
        super().__init__()
        self._context = context
        self._folder = as_path(str(context.options.save_labels))
        self._outputs_in = lru_cache(maxsize=16)(partial(context.outputs, "save_labels"))
        self._outputs = self._outputs_in(self._folder)
        self._choose_numbers()
        self._written = self._kept = 0
        self._left_out = Counter[str]()

    def _choose_numbers(self) -> None:
        """A folder that has a list of classes keeps its numbers, to which the model's are matched by name."""
        names = list(self._context.names)
        self._names, origin = _listed_classes(self._folder) or (names, None)
        self._numbers = {number: number for number in range(len(names))}
        if self._names != names:
            self._numbers = {own: self._names.index(name) for own, name in enumerate(names) if name in self._names}
        if origin and not self._numbers.keys() & set(self._context.reported):
            raise DarknetError(
                f"{origin} has other classes than this model; choose another {option('save_labels')}, "
                f"or give the model the same names with {option('names')}"
            )

    def check(self) -> None:
        """Raise if a picture would count as labelled because another folder's picture of the same name is."""
        for item in self._context.pending if os.path.isdir(self._folder) and not self._outputs.force else ():
            self._require_own_label(str(item), self._context.items.name(str(item)))

    def _require_own_label(self, source: str, picture: Path) -> None:
        if self._has_label(picture) and (reason := self._outputs.why_anothers(self._place(picture), [source])):
            raise self._outputs.refusal(self._place(picture), reason)

    def start(self) -> None:
        for path in (self._folder / name for name in self.names_files):
            if not _has_content(path):
                write_text(path, "".join(f"{name}\n" for name in self._names))
                self._context.on_written(path)

    def add(self, row: Row) -> None:
        picture = self._context.items.picture_name(row["source"], row["frame"], row.get("timestamp"))
        if self._is_labelled(picture, row):
            self._kept += 1
            with self._context.saving(row["source"]):
                self._require_own_label(row["source"], picture)  # another run may have come first
            return
        self._left_out.update(found["name"] for found in row["objects"] if found["class_id"] not in self._numbers)
        known = (found for found in row["objects"] if found["class_id"] in self._numbers)
        objects = [found | {"class_id": self._numbers[found["class_id"]]} for found in known]
        with self._context.saving(row["source"]):
            self._label(picture, row | {"objects": objects}, None if "timestamp" in row else [row["source"]])
            self._written += 1

    def _is_labelled(self, picture: Path, row: Row) -> bool:
        """Whether it has labels here, or anywhere else that training looks. New ones would hide those."""
        is_outdated = os.path.abspath(row["source"]) in self._context.replaced
        if self._outputs.force or (is_outdated and self._outputs.is_unchanged(self._place(picture))):
            return False
        file = Path(row["source"]) if row["frame"] is None else self._folder / picture
        found = find_labels(file)
        if found and not self._outputs_in(found.parent).why_anothers(found, [row["source"]]):
            return True
        xml = file.with_suffix(".xml")
        voc = xml.absolute().parent.parent / "Annotations" / xml.name
        return self._has_label(picture) or os.path.isfile(xml) or os.path.isfile(voc)

    def _place(self, picture: Path) -> Path:
        """Where a picture's labels go. Pictures are named by their paths from the folder that holds them all."""
        return self._folder / picture.with_suffix(self.suffix)

    def _has_label(self, picture: Path) -> bool:
        return os.path.lexists(self._place(picture))

    def _label(self, picture: Path, row: Row, source: list[str] | None) -> None:
        path = self._place(picture)
        if path.name in _NAMES_FILES:
            raise DarknetError(f"its labels would replace {path}; rename it")
        if self._has_label(picture) and not self._outputs.is_unchanged(path):
            set_aside(path, as_bak=True)  # a person's work outlasts even `force`
        with self._outputs.writing(path, source) as scratch:
            scratch.write_text(self._text(picture, row), "utf-8", "replace", newline="")

    def _text(self, picture: Path, row: Row) -> str:
        raise NotImplementedError

    def finish(self) -> None:
        kept = f", and left the {self._kept} that had labels as they were" if self._kept else ""
        log.info("labelled %s under %s%s", counted(self._written, "picture"), self._folder, kept)
        if self._left_out:
            warn(f"the labels leave out {', '.join(self._left_out)}, which the folder's list of classes lacks")


class YoloSink(LabelSink):
    """A line for each box: its class, and its centre and size relative to the picture."""

    suffix = ".txt"
    names_files = ("obj.names", "classes.txt")  # labelImg needs the second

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

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        part = "-{}-of-{}".format(*context.options.shard) if context.options.shard else ""
        self._path = self._folder / f"annotations{part}.json"
        self._content: dict[str, Any] = {"info": {}, "licenses": [], "categories": [], "images": [], "annotations": []}
        try:
            if self._path.exists() and not self._outputs.force:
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

    def start(self) -> None:
        super().start()
        waiting_room = partial(tempfile.TemporaryFile, "w+", dir=self._folder)  # so that memory stays flat
        with translating_os_errors(self._folder, "write"):
            self._new = {key: self.enter_context(waiting_room()) for key in _LISTS}
        for row in self._context.earlier_rows():
            self.add(row)

    def _place(self, picture: Path) -> Path:
        return self._path / picture

    def _has_label(self, picture: Path) -> bool:
        return picture.as_posix() in self._known

    def _is_labelled(self, picture: Path, row: Row) -> bool:
        return self._has_label(picture) or super()._is_labelled(picture, row)

    def _label(self, picture: Path, row: Row, source: list[str] | None) -> None:
        self._known.add(picture.as_posix())  # a picture may be among the sources twice
        self._outputs.record(self._place(picture), source)
        image = self._add("images", file_name=picture.as_posix(), width=row["width"], height=row["height"])
        for (x1, y1, x2, y2), found in _boxes(row):
            box = [round(value, 2) for value in (x1, y1, x2 - x1, y2 - y1)]
            category = self._category_ids[found["class_id"]]
            area = round(box[2] * box[3], 2)
            track = {"attributes": {"track_id": found["track_id"]}} if found.get("track_id", -1) >= 0 else {}  # CVAT's
            self._add("annotations", image_id=image, category_id=category, bbox=box, area=area, iscrowd=0, **track)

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
        with translating_os_errors(self._path, "write"):
            self._new[key].write(json.dumps({"id": self._last_id[key]} | entry) + "\n")
        return self._last_id[key]

    def finish(self) -> None:
        if self._written or not self._path.exists():
            if self._outputs.force and self._path.exists():
                set_aside(self._path, as_bak=True)
            with atomic(self._path) as scratch, scratch.open("w", encoding="utf-8", newline="") as file:
                file.writelines(self._pieces())
            self._context.on_written(self._path)
        super().finish()

    def _pieces(self) -> Iterator[str]:
        yield json.dumps({key: value for key, value in self._content.items() if key not in _LISTS}).removesuffix("}")
        for key in _LISTS:
            self._new[key].seek(0)
            yield f', "{key}": ['
            for number, entry in enumerate(chain(map(json.dumps, self._entries[key]), self._new[key])):
                yield f"{', ' if number else ''}{entry.rstrip()}"
            yield "]"
        yield "}\n"


LABEL_SINKS: dict[LabelFormat, type[LabelSink]] = {"yolo": YoloSink, "voc": VocSink, "coco": CocoSink}


def _listed_classes(folder: Path) -> tuple[list[str], Path] | None:
    """The classes that a folder's labels are numbered by, and the file that lists them.

    In a data set of images/ and labels/, the list may be in either, or above them.
    """
    folder = Path(os.path.abspath(folder))
    places = [folder]
    for inner in (folder, folder.parent):
        if inner.name.lower() in ("images", "jpegimages", "labels"):
            above, part = inner.parent, folder.relative_to(inner)
            places += [above / "labels" / part, above / "images" / part, above / "labels", above]
            places += [above.parent] if above.name in ("train", "valid", "val", "test") else []
    for place in places:
        files = [place / name for name in _NAMES_FILES if _has_content(place / name)]
        if lists := {file: read_names(file, Report()) for file in files}:
            longest = max(lists, key=lambda file: len(lists[file]))  # labelImg adds new classes to its own list alone
            for file, names in lists.items():
                if names != lists[longest][: len(names)]:
                    raise DarknetError(f"{longest} and {file} list other classes; delete the one that is wrong")
            return lists[longest], longest
    return None


def _has_content(path: Path) -> bool:
    return os.path.isfile(path) and os.path.getsize(path) > 0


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
