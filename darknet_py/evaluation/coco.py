"""Detections for other people's scoring tools: COCO's twelve figures, and the result files of COCO and Pascal VOC.

The figures are worked out by COCO's own tool, pycocotools. The files are those that C's `detector valid` writes.
"""

import io
import json
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, redirect_stdout
from dataclasses import dataclass
from itertools import count
from pathlib import Path, PurePosixPath
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from ..base.errors import DarknetError, option, warn
from ..base.outputs import atomic, report_path
from ..data.coco import CocoFile, Id, read_coco
from ..predict.results import Detections, frame_of
from ..predict.rows import json_list
from .scorers import Scored

_COCO_IDS = sorted(set(range(1, 91)) - {12, 26, 29, 30, 45, 66, 68, 69, 71, 83})  # of its 80 classes
_FIGURES = ("AP", "AP50", "AP75", "APs", "APm", "APl", "AR1", "AR10", "AR100", "ARs", "ARm", "ARl")

Entry = dict[str, Any]  # an annotation or a detection, as pycocotools takes it
AddPicture = Callable[[Detections], None]


@dataclass(frozen=True)
class CocoIds:
    """The ids in COCO's files: `images` has them by a picture's path, and `categories` by the network's class.

    Where a method takes `mapped`, that has the network's class for each class of the labels, if they differ.
    """

    images: dict[str, Id]
    categories: dict[int, Id]

    @classmethod
    def made_up(cls, pictures: Iterable[object], names: Sequence[str], mapped: Sequence[int] | None) -> Self:
        """The ids that C gives: COCO's own for its 80 classes, and otherwise the labels' numbers."""
        classes = mapped or range(len(names))
        is_coco = len(classes) == len(_COCO_IDS) and (names[classes[0]], names[classes[-1]]) == ("person", "toothbrush")
        categories: Sequence[Id] = _COCO_IDS if is_coco else range(len(classes))
        return cls(_image_ids(map(str, pictures)), dict(zip(classes, categories, strict=True)))


@dataclass(frozen=True)
class Annotations(CocoIds):
    """A COCO file, with the ids that it has for the scored pictures and classes."""

    file: CocoFile

    @classmethod
    def read(cls, path: Path, pictures: Iterable[str], names: Sequence[str], mapped: Sequence[int] | None) -> Self:
        file = read_coco(path)
        if file is None:
            raise DarknetError(f"{path}: expected COCO's annotations, with `images` and `categories`")
        classes = mapped or range(len(names))
        categories = _categories_in(file, [names[number] for number in classes])
        return cls(_images_in(file, pictures), dict(zip(classes, categories, strict=True)), file)

    def truths(self, pictures: Sequence[str]) -> list[Entry]:
        """With the ids of `CocoScorer`. Their `area` is that of the object's outline, which decides its size class."""
        images = {self.images[picture]: number for number, picture in enumerate(pictures)}
        classes = {key: number for number, key in self.categories.items()}
        try:
            return [
                _entry(
                    images[each["image_id"]],
                    classes[each["category_id"]],
                    [float(value) for value in each["bbox"]],
                    iscrowd=int(each.get("iscrowd") or 0),
                    **({} if each.get("area") is None else {"area": float(each["area"])}),
                )
                for each in self.file.content.get("annotations") or ()
                if each["image_id"] in images and each["category_id"] in classes
            ]
        except (ValueError, TypeError, LookupError, OverflowError):
            raise DarknetError(f"{self.file.path}: an annotation's bbox, area or iscrowd is not a number") from None


def _image_ids(pictures: Iterable[str]) -> dict[str, Id]:
    """The number that a picture's name ends in, or else its name. Pictures that would share one get new numbers."""
    ids: dict[str, Id] = {}
    for picture in pictures:
        stem = Path(picture).stem
        digits = re.search(r"[0-9]{1,18}$", stem)
        ids[picture] = int(digits[0]) if digits else stem
    counts = Counter(ids.values())
    if shared := [picture for picture, each in ids.items() if counts[each] > 1]:
        first = 1 + max((each for each in ids.values() if isinstance(each, int) and counts[each] == 1), default=0)
        ids |= zip(shared, count(first))
        warn(
            f"{len(shared)} pictures would share an image_id, so in the list's order they are numbered from {first}; "
            f"{option('annotations')} takes the ids from a COCO file"
        )
    return ids


def _images_in(file: CocoFile, pictures: Iterable[str]) -> dict[str, Id]:
    """A picture is the image with its name or, of several, the one whose folders it also has."""
    by_stem = defaultdict(list)
    for key, image in file.images.items():
        path = PurePosixPath(image.picture.replace("\\", "/"))
        by_stem[path.stem].append((key, path.parts))
    ids: dict[str, Id] = {}
    for picture in pictures:
        own = Path(picture).absolute()
        found = by_stem[own.stem]
        if len(found) > 1:
            found = [(key, parts) for key, parts in found if own.parts[-len(parts) :] == parts]
        if len(found) != 1:
            raise DarknetError(f"{file.path}: no one image in it is {picture}; give the annotations of the scored list")
        ids[picture] = found[0][0]
    if len(set(ids.values())) < len(ids):
        raise DarknetError(f"{file.path}: several of the pictures have the name of one image in it")
    return ids


def _categories_in(file: CocoFile, names: Sequence[str]) -> list[Id]:
    """Match by name. Darknet spells six of COCO's names its own way, so lists that mostly agree are taken in order."""
    by_name = {name.casefold(): key for key, name in file.categories.items()}
    found = [by_name.get(name.casefold()) for name in names]
    in_order = list(file.categories)
    if None not in found:
        return [key for key in found if key is not None]
    if len(found) == len(in_order) and all(key in (None, other) for key, other in zip(found, in_order, strict=True)):
        if found.count(None) > len(found) / 2:
            warn(f"{file.path}: its categories have other names than the classes, so they are matched by their order")
        return in_order
    raise DarknetError(f"{file.path}: it has no category {names[found.index(None)]!r}; make the class names agree")


class CocoScorer:
    """Collects pictures, and then scores them against their labels, or against the `annotations` if there are any.

    Within it a picture's id is its place in the list, and a class's id the network's number for it.
    """

    def __init__(self, classes: list[int], annotations: Annotations | None) -> None:
        self._classes = classes
        self._annotations = annotations
        self._pictures: list[str] = []
        self._truths: list[Entry] = []
        self._detections: list[Entry] = []

    def add(self, scored: Scored) -> None:
        image = len(self._pictures)
        self._pictures.append(scored.picture)
        size = frame_of(scored.found).size
        stated = self._annotations  # which may be of a larger original
        original = stated.file.images[stated.images[scored.picture]].size_or(size) if stated else size
        categories = {number: number for number in self._classes}
        results = _as_results(scored.found, image, categories, np.divide(original * 2, size * 2))
        self._detections += [_entry(**result) for result in results]
        for is_crowd, rows in enumerate((scored.truth, scored.difficult)):
            boxes = (np.hstack([rows[:, 1:3] - rows[:, 3:] / 2, rows[:, 3:]]) * (size * 2)).tolist()
            for box, label in zip(boxes, rows[:, 0].astype(int), strict=True):
                self._truths.append(_entry(image, self._classes[label], box, iscrowd=is_crowd))

    def figures(self) -> dict[str, float]:
        """As in pycocotools, a figure is -1 if there is no object of its size."""
        from pycocotools.coco import COCO
        from pycocotools.cocoeval import COCOeval

        def indexed(entries: list[Entry]) -> Any:
            index = COCO()
            index.dataset = {
                "images": [{"id": number} for number in range(len(self._pictures))],
                "categories": [{"id": number} for number in self._classes],
                "annotations": [entry | {"id": number} for number, entry in enumerate(entries, start=1)],
            }
            index.createIndex()
            return index

        truths = self._annotations.truths(self._pictures) if self._annotations else self._truths
        with redirect_stdout(io.StringIO()):  # it prints as it goes
            evaluation = COCOeval(indexed(truths), indexed(self._detections), "bbox")
            evaluation.evaluate()
            evaluation.accumulate()
            evaluation.summarize()
        return dict(zip(_FIGURES, map(float, evaluation.stats), strict=True))


def _as_results(found: Detections, image: Id, categories: Mapping[int, Id], scale: ArrayLike = 1) -> list[Entry]:
    """COCO's results for one picture. A `bbox` is left, top, width and height in pixels, clipped to the picture."""
    found = found[np.isin(found.class_id, list(categories))].clipped()
    starts, ends = np.hsplit(np.multiply(found.xyxy, scale, dtype=np.float64), 2)
    boxes = np.hstack([starts, ends - starts]).round(6).tolist()
    return [
        {"image_id": image, "category_id": categories[label], "bbox": box, "score": round(score, 6)}
        for box, label, score in zip(boxes, found.class_id.tolist(), found.score.tolist(), strict=True)
    ]


def _entry(image_id: int, category_id: int, bbox: list[float], **more: float) -> Entry:
    return {"image_id": image_id, "category_id": category_id, "bbox": bbox, "area": bbox[2] * bbox[3], **more}


@contextmanager
def writing_coco(path: Path, ids: CocoIds) -> Iterator[AddPicture]:
    """Yield a function that adds a picture to a JSON list of COCO results (print_cocos).

    COCO's own test set gives millions of them, so none is kept in memory.
    """

    def add_picture(found: Detections) -> None:
        if results := _as_results(found, ids.images[str(found.source)], ids.categories):
            add(",\n".join(map(json.dumps, results)))  # in one write

    with json_list(path) as add:
        yield add_picture


@contextmanager
def writing_voc(folder: Path, prefix: str, names: Sequence[str]) -> Iterator[AddPicture]:
    """Yield a function that adds a picture to a file for each class (print_detector_detections).

    A line is the picture's name, the score, and left, top, right and bottom in pixels that count from 1.
    """
    safe_names = [re.sub(r"[/\\\0]", "_", name) for name in names]

    def add_picture(found: Detections) -> None:
        picture = Path(str(found.source)).name.partition(".")[0]
        starts, ends = np.hsplit(found.xyxy + 1, 2)
        rows = np.column_stack([found.score, starts.clip(min=1), ends.clip(max=frame_of(found).size)])
        for label in np.unique(found.class_id):
            with paths[safe_names[label]].open("a", encoding="utf-8", errors="surrogateescape") as file:
                for row in rows[found.class_id == label]:
                    print(picture, *(f"{value:f}" for value in row), file=file)

    with ExitStack() as stack:
        targets = {name: report_path(folder / f"{prefix}{name}.txt", [], "-out") for name in set(safe_names)}
        paths = {name: stack.enter_context(atomic(target)) for name, target in targets.items()}
        for path in paths.values():
            path.touch()
        yield add_picture
