"""What makes two runs of `detect` the same run, and what is left for the second to do."""

import hashlib
import json
import os
import zlib
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from ..base.errors import DarknetError
from ..base.files import as_path
from ..engines.spec import InferenceOptions
from ..media.sources import Named, frame_count
from ..model.model import Model
from ..predict.options import DetectionOptions
from ..predict.pipeline import DetectionPipeline
from ..predict.rows import Journal, Settings
from .items import Items
from .request import Request


class Remainder(NamedTuple):
    items: Sequence[Named]
    last_frames: Sequence[int] = ()  # of the first items, which are videos whose rows reach this far already


def settings_of(
    model: Model,
    detector: DetectionPipeline,
    inference: InferenceOptions,
    detection: DetectionOptions,
    request: Request,
    items: Items,
) -> Settings:
    """All that changes a row or a saved file. The engine and the device do not, so a run may go on elsewhere."""
    source, nms = model.graph.source, detector.nms_options
    assert model.weights.content
    return {
        "the cfg": _digest([str(text).split() for text in (source.text, *source.linked.values())]),
        "the weights": model.weights.content.sha256,
        "the class names": _digest(detector.names),
        "--size": "{}x{}".format(*detector.graph.size),
        "--letterbox": nms.letterbox,
        "--pixels": inference.pixels if inference.as_darknet else None,
        "--precision": inference.precision,
        "--calibrate": inference.calibrate,
        "--thresh": nms.thresh,
        "--nms": nms.nms,
        "--hier": detection.hier,
        "--classes": nms.classes and sorted(nms.classes),
        "--class-thresh": nms.class_thresh or None,
        "--agnostic-nms": nms.is_agnostic or None,
        "--tile": detection.tile,
        "--overlap": detection.tile and detection.overlap,
        "--every": request.every,
        "--track": request.track or None,
        "--out": request.folder and os.path.normpath(request.folder),
        "--save-crops": request.save_crops and os.path.normpath(request.save_crops),
        "--save-labels": request.save_labels and os.path.normpath(request.save_labels),
        "--label-format": request.save_labels and (request.label_format or "yolo"),
        "--blur": sorted(request.blur) or None,
        "--shard": request.shard and "{}/{}".format(*request.shard),
        "the folder that holds all the sources, from which saved files take their names,": (
            _seen_from(items.root, str(request.jsonl)) if request.saves_pixels and items.root else None
        ),
        # One more file would move all that follow it to another shard.
        "the sources to shard": request.shard and sum(_number(str(items.name(file))) for file in items.files),
    }


def remainder(items: Sequence[Named], journal: Journal, every: int) -> Remainder:
    """The items that have no row yet, after the videos that may be unfinished.

    Those are a video whose rows stop short of its stated length, and the one that a killed run was at.
    """
    done, last_frames, last = Counter[int](), dict[int, int](), None
    for last in journal.rows():
        done[_key(last["source"])] += not last["frame"]  # a source may be given twice
        if last["frame"] is not None:
            last_frames[_key(last["source"])] = last["frame"]
    killed_at = None if last is None or journal.was_finished else _key(last["source"])
    videos, frames, rest, matches = [], [], [], 0
    for item in items:
        if done[key := _key(str(item))] > 0:
            done[key] -= 1
            matches += 1
            frame = None if done[key] else last_frames.get(key)
            if not done[key] and frame is None and frame_count(Path(str(item))) > 1:
                frame = 0  # release e041673 read only the first page, and gave it no number
            if frame is not None and (key == killed_at or frame + every < frame_count(Path(str(item)))):
                videos.append(item)
                frames.append(frame)
        else:
            rest.append(item)
    if last and not matches and journal.folder != os.getcwd():
        raise DarknetError(
            f"{journal.path} has none of these sources; its paths are from {journal.folder}, so go there"
        )
    return Remainder(videos + rest, frames)


def _seen_from(folder: str, file: str) -> str:
    """A path that stays the same when both are moved. Windows has none from one drive to another."""
    start = os.path.dirname(os.path.abspath(as_path(file)))
    return os.path.relpath(folder, start) if Path(folder).anchor == Path(start).anchor else folder


def _key(source: str) -> int:
    """It is the same for each spelling of a path, and far smaller."""
    return hash(os.path.abspath(source))


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()


def _number(name: str) -> int:
    """Their sum stands for a set of names, in whatever order."""
    return zlib.crc32(os.fsencode(name))
