"""Measure tiling on a 4000x3000 mosaic of the first 64 pictures of a list, beside supervision's slicer.

A box is right if it has the class of a label that no better box took, and an IoU of 0.5 or more with it.
"""

import argparse
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path

import cv2
import numpy as np

import darknet_py as dn
from darknet_py.base.boxes import iou
from darknet_py.base.errors import Report
from darknet_py.base.types import Floats, Pixels
from darknet_py.formats.data import read_list
from darknet_py.formats.labels import find_labels, read_labels

CELL, GRID = (500, 375), 8


def mosaic(listed: Path, first: int = 0) -> tuple[Pixels, Floats]:
    """The picture, and its labels as (n, 5) of class, centre x, centre y, width and height in pixels."""
    picture, truths = np.zeros((GRID * CELL[1], GRID * CELL[0], 3), np.uint8), []
    for number, path in enumerate(read_list(listed, Report())[first : first + GRID**2]):
        left, top = number % GRID * CELL[0], number // GRID * CELL[1]
        picture[top : top + CELL[1], left : left + CELL[0]] = cv2.resize(np.asarray(cv2.imread(str(path))), CELL)
        if labels := find_labels(Path(path)):
            truths.append(read_labels(labels, None, Report()) * (1, *CELL, *CELL) + (0, left, top, 0, 0))
    return picture, np.vstack(truths).astype(np.float32)


def right_and_false(found: dn.Detections, truths: Floats) -> tuple[int, int]:
    found = found[np.argsort(-found.score)]
    boxes = np.hstack([(found.xyxy[:, :2] + found.xyxy[:, 2:]) / 2, found.xyxy[:, 2:] - found.xyxy[:, :2]])
    is_free = np.ones(len(truths), bool)
    for overlaps in iou(boxes[:, None], truths[:, 1:]) * (found.class_id[:, None] == truths[:, 0]):
        if overlaps[best := (overlaps * is_free).argmax()] >= 0.5:
            is_free[best] = False
    right = int((~is_free).sum())
    return right, len(found) - right


def sliced(detector: dn.Detector, side: int, overlap: int, picture: Pixels) -> dn.Detections:
    import supervision

    slicer = supervision.InferenceSlicer(lambda tile: detector(tile).to_supervision(), side, overlap)
    with warnings.catch_warnings(action="ignore"):  # about boxes that reach past a tile, as C's do
        found = slicer(picture)
    assert found.confidence is not None and found.class_id is not None
    return dn.Detections(
        xyxy=found.xyxy, score=found.confidence, class_id=found.class_id, names=detector.names, image=picture
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("cfg", "weights", "list"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--side", type=int, default=640, help="of a tile")
    parser.add_argument("--first", type=int, default=0, help="how many pictures of the list to pass over")
    given = parser.parse_args()
    picture, truths = mosaic(given.list, given.first)
    detector = partial(dn.Detector, given.cfg, given.weights)
    ways: dict[str, Callable[[Pixels], dn.Detections]] = {
        "whole": detector(),
        "supervision's slicer": partial(sliced, detector(), given.side, 100),
        "the same, overlap 0.2": partial(sliced, detector(), given.side, given.side // 5),
        f"tile={given.side}": detector(tile=given.side),
        "tile=auto": detector(tile="auto"),
    }
    for name, way in ways.items():
        way(picture)
        started = time.perf_counter()
        right, false = right_and_false(way(picture), truths)
        print(f"{name:22} {right:3} of {len(truths)} found, {false:3} false, {time.perf_counter() - started:.2f} s")


if __name__ == "__main__":
    main()
