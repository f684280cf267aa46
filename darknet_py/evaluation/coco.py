"""COCO's twelve figures, which its own tool, pycocotools, works out."""

import io
from contextlib import redirect_stdout
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..base.errors import DarknetError
from ..base.types import Size
from ..formats.coco import CocoFile
from ..predict.results import frame_of
from .coco_ids import CocoIds
from .scorers import Scored

FIGURES = ("AP", "AP50", "AP75", "APs", "APm", "APl", "AR1", "AR10", "AR100", "ARs", "ARm", "ARl")

Entry = dict[str, Any]


class CocoScorer:
    """Collects pictures, and then scores them against their labels, or against the `annotations` that have these `ids`.

    Within it a picture's id is its place in the list, and a class's id the network's number for it.
    """

    def __init__(self, classes: list[int], annotations: tuple[CocoFile, CocoIds] | None) -> None:
        self._classes, self._annotations = classes, annotations
        self._pictures: list[str] = []
        self._truths: list[Entry] = []
        self._detections: list[Entry] = []

    def add(self, scored: Scored) -> None:
        image, found = len(self._pictures), scored.found.clipped()
        self._pictures.append(scored.picture)
        xyxy = found.xyxy * self._stretch(scored.picture, frame_of(found).size)
        boxes = np.hstack([xyxy[:, :2], xyxy[:, 2:] - xyxy[:, :2]]).tolist()
        for box, label, score in zip(boxes, found.class_id.tolist(), found.score.tolist(), strict=True):
            self._detections.append(_entry(image, label, box, score=score))
        for is_crowd, rows in enumerate((scored.truth, scored.difficult)):
            boxes = (np.hstack([rows[:, 1:3] - rows[:, 3:] / 2, rows[:, 3:]]) * (frame_of(found).size * 2)).tolist()
            for box, label in zip(boxes, rows[:, 0].astype(int), strict=True):
                self._truths.append(_entry(image, self._classes[label], box, iscrowd=is_crowd))

    def figures(self) -> dict[str, float]:
        """As in pycocotools, a figure is -1 if there is no object of its size."""
        from pycocotools.coco import COCO
        from pycocotools.cocoeval import COCOeval

        def indexed(entries: list[Entry]) -> Any:
            (index := COCO()).dataset = {
                "images": [{"id": number} for number in range(len(self._pictures))],
                "categories": [{"id": number} for number in self._classes],
                "annotations": [entry | {"id": number} for number, entry in enumerate(entries, start=1)],
            }
            index.createIndex()
            return index

        truths = self._stated_truths(*self._annotations) if self._annotations else self._truths
        with redirect_stdout(io.StringIO()):  # it prints as it goes
            evaluation = COCOeval(indexed(truths), indexed(self._detections), "bbox")
            evaluation.evaluate()
            evaluation.accumulate()
            evaluation.summarize()
        return dict(zip(FIGURES, map(float, evaluation.stats), strict=True))

    def _stretch(self, picture: str, size: Size) -> NDArray[np.float64]:
        """From the picture's pixels to those of the annotations, which may be of a larger original."""
        file, ids = self._annotations or (None, None)
        stated = file.images[ids.images[picture]].size if file and ids else size
        return np.divide((stated if min(stated) >= 1 else size) * 2, size * 2)

    def _stated_truths(self, file: CocoFile, ids: CocoIds) -> list[Entry]:
        """Their `area` is that of the object's outline, which decides whether it counts as small, medium or large."""
        images = {ids.images[picture]: number for number, picture in enumerate(self._pictures)}
        classes = {key: number for number, key in ids.categories.items()}
        try:
            return [
                _entry(
                    images[each["image_id"]],
                    classes[each["category_id"]],
                    [float(value) for value in each["bbox"]],
                    iscrowd=int(each.get("iscrowd") or 0),
                    **({} if each.get("area") is None else {"area": float(each["area"])}),
                )
                for each in file.content.get("annotations") or ()
                if each["image_id"] in images and each["category_id"] in classes
            ]
        except (ValueError, TypeError, LookupError, OverflowError):
            raise DarknetError(f"{file.path}: an annotation's bbox, area or iscrowd is not a number") from None


def _entry(image: int, category: int, box: list[float], **more: float) -> Entry:
    return {"image_id": image, "category_id": category, "bbox": box, "area": box[2] * box[3], **more}
