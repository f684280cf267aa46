"""Lasting ids for the objects of a video, from the library `trackers`. C Darknet has nothing like it.

The method is ByteTrack (Zhang and others, 2022): a Kalman filter predicts where each known object is now, and the new
boxes are matched to those places by their overlap. It looks at neither pixels nor classes.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..base.errors import option, warn
from ..base.machine import require
from ..media.pictures import USUAL_RATE, Frame
from .results import Detections, frame_of, with_track_ids

# A lost object keeps its id for the longer of these.
_PATIENCE_SECONDS = 1
_PATIENCE_FRAMES = 3


@dataclass
class _Video:
    item: int | None  # None for a run of pictures
    tracker: Any
    streak: int = 0  # the frames in a row that have had objects


def tracked(results: Iterable[Detections]) -> Iterator[Detections]:
    """The results with their `track_id`. Each video or camera has its own, and a run of pictures is one video."""
    require("track", "tracking")
    return _tracked(results)


def _tracked(results: Iterable[Detections]) -> Iterator[Detections]:
    videos: dict[int | None, _Video] = {}  # by their lanes
    longest_streak = 0
    has_ids = False
    for found in results:
        frame = frame_of(found)
        item = None if frame.number is None else frame.item
        if frame.lane not in videos or videos[frame.lane].item != item:
            videos[frame.lane] = _Video(item, _new_tracker(frame))
        video = videos[frame.lane]
        video.streak = video.streak + 1 if len(found) else 0
        longest_streak = max(longest_streak, video.streak)
        # A box has a row for each of its classes, and they are all one object.
        _, best_rows, box_of_row = np.unique(found.xyxy, axis=0, return_index=True, return_inverse=True)
        boxes = found[best_rows].to_supervision()
        boxes.data["box"] = np.arange(len(best_rows))
        matched = video.tracker.update(boxes, timestamp=frame.time if frame.is_live else None)
        ids = np.full(len(best_rows), -1, np.int64)
        if len(matched):
            ids[matched.data["box"]] = matched.tracker_id
        has_ids = has_ids or bool((ids >= 0).any())
        yield with_track_ids(found, ids[box_of_row.ravel()])
    if longest_streak and not has_ids:
        warn(f"no object got an id, since {_why_no_ids(longest_streak)}")


def _why_no_ids(longest_streak: int) -> str:
    thresh, every = option("thresh"), option("every")
    if longest_streak == 1:
        return f"none was found in two frames in a row; that takes a video, and a lower {thresh} or {every} may help"
    return (
        "no box overlaps one in the frame before it. The objects move too far for their size, as with a large "
        f"{every}, or the pictures are not one video's frames"
    )


def _new_tracker(frame: Frame) -> Any:
    """Its own thresholds are off. They would leave a box that the detector was told to keep without an id."""
    from trackers import ByteTrackTracker

    rate = frame.rate or USUAL_RATE
    return ByteTrackTracker(
        lost_track_buffer=round(30 * max(_PATIENCE_SECONDS, _PATIENCE_FRAMES / rate)),  # in thirtieths of a second
        frame_rate=rate,
        track_activation_threshold=0,
        high_conf_det_threshold=0,
    )
