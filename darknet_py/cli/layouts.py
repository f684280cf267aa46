"""Results as lines for people, as entries of a JSON list, and as rows."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ..predict.results import Classifications, Detections, frame_of
from ..predict.rows import Row
from .console import counted

Entry = dict[str, Any]


def is_shown(name: str) -> bool:
    """C leaves out the classes whose names start with dont_show (get_actual_detections)."""
    return not name.startswith("dont_show")


def shown(found: Detections) -> Detections:
    return found[np.array(list(map(is_shown, found.name)), bool)]


def detection_lines(found: Detections) -> Iterator[str]:
    yield f"{_title(found)}: {counted(len(found), 'object')}"
    labels = [f"{name} {score:.0%}" for name, score in zip(found.name, found.score, strict=True)]
    if found.track_id is not None:
        labels = [text if id_ < 0 else f"{text} #{id_}" for text, id_ in zip(labels, found.track_id, strict=True)]
    column = max(map(len, labels), default=0)
    for label, (left, top, right, bottom) in zip(labels, found.xyxy.tolist(), strict=True):
        box = f"left {left:z4.0f}  top {top:z4.0f}  width {right - left:4.0f}  height {bottom - top:4.0f}"
        yield f"  {label:{column}}  {box}"


def classification_lines(ranked: Classifications) -> Iterator[str]:
    yield _title(ranked)
    yield from (f"  {name}: {score:.6f}" for name, score in zip(ranked.name, ranked.score, strict=True))


def detection_entry(found: Detections) -> Entry:
    """A picture's entry in the layout of C's -out (detection_to_json). Boxes are relative centres and sizes."""
    corners = found.xyxy.astype(float) / (frame_of(found).size * 2)
    boxes = np.hstack([(corners[:, :2] + corners[:, 2:]) / 2, corners[:, 2:] - corners[:, :2]]).round(6)
    objects = [
        scored | {"relative_coordinates": dict(zip(("center_x", "center_y", "width", "height"), box, strict=True))}
        for scored, box in zip(_scored(found), boxes.tolist(), strict=True)
    ]
    if found.track_id is not None:
        objects = [each | {"track_id": id_} for each, id_ in zip(objects, found.track_id.tolist(), strict=True)]
    return _about(found) | {"objects": objects}


def detection_row(found: Detections) -> Row:
    (width, height), time = frame_of(found).size, None if found.time is None else round(found.time, 6)
    about = {"source": found.source, "frame": found.frame, "time": time, "width": width, "height": height}
    return about | {"objects": found.to_dicts()}


def classification_entry(ranked: Classifications) -> Entry:
    return _about(ranked) | {"classes": _scored(ranked)}


def _title(result: Detections | Classifications) -> str:
    return str(result.source) if result.frame is None else f"{result.source}, frame {result.frame}"


def _about(result: Detections | Classifications) -> Entry:
    """The fields that say which picture or frame an entry is for."""
    frame = frame_of(result)
    about: Entry = {"filename": frame.source, "width": frame.size[0], "height": frame.size[1]}
    return about if frame.time is None else about | {"frame": frame.number, "time": round(frame.time, 3)}


def _scored(result: Detections | Classifications) -> list[Entry]:
    rows = zip(result.class_id.tolist(), result.name, result.score.tolist(), strict=True)
    return [{"class_id": class_id, "name": name, "confidence": round(score, 6)} for class_id, name, score in rows]
