"""Detections in the files that COCO's and Pascal VOC's own scoring tools read, as C's `detector valid` writes them."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np

from ..formats.atomic import atomic
from ..formats.json_list import json_list
from ..formats.outputs import report_path
from ..predict.results import Detections, frame_of
from .coco_ids import CocoIds

AddPicture = Callable[[Detections], None]


@contextmanager
def writing_coco(path: Path, ids: CocoIds) -> Iterator[AddPicture]:
    """Gives a function that adds a picture to a JSON list of COCO results (print_cocos).

    A `bbox` is left, top, width and height in pixels, clipped to the picture.
    """
    categories = ids.categories

    def add_picture(found: Detections) -> None:
        found = found[np.isin(found.class_id, list(categories))].clipped()
        image_id = json.dumps(ids.images[str(found.source)])
        for (left, top, right, bottom), label, score in zip(found.xyxy, found.class_id, found.score, strict=True):
            box = f"[{left:f}, {top:f}, {right - left:f}, {bottom - top:f}]"
            add_entry(f'{{"image_id":{image_id}, "category_id":{categories[label]}, "bbox":{box}, "score":{score:f}}}')

    with json_list(path) as add_entry:
        yield add_picture


@contextmanager
def writing_voc(folder: Path, prefix: str, names: Sequence[str]) -> Iterator[AddPicture]:
    """Gives a function that adds a picture to a file for each class (print_detector_detections).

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
