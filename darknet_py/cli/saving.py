"""Saving pixels: annotated pictures and video, crops, and the video frames that labels belong to."""

import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from ..base.errors import warn
from ..base.files import as_path, suffix_of
from ..base.process_group import current_group
from ..base.types import Floats
from ..media.drawing import blurred, regions
from ..media.pictures import write_picture
from ..media.sources import Named, is_video
from ..predict.results import Detections, frame_of, with_image
from . import console
from .items import Items, numbered
from .request import Request

_KEPT_SUFFIXES = {".jpg", ".jpeg", ".png", ".bmp", ".ppm", ".tif", ".tiff", ".webp"}


class Blurring(NamedTuple):
    """The classes to blur, and the detections among which they are sought, given a picture's own."""

    classes: Sequence[int]
    among: Callable[[Detections], Detections] = lambda found: found

    def boxes(self, found: Detections) -> Floats:
        found = self.among(found)
        return found.xyxy[np.isin(found.class_id, self.classes)]


class Saver(ExitStack):
    """Another thread draws and writes while the network goes on. Closing it finishes the open video.

    Blurring applies to all that is saved, and only the classes `reported` are handed on.
    """

    def __init__(self, items: Items, request: Request, reported: Sequence[int], blurring: Blurring) -> None:
        super().__init__()
        self._items, self._request, self._reported, self._blurring = items, request, np.array(reported), blurring
        self._is_live = set(map(str, items.live))
        self._video, self._video_item = ExitStack(), -1
        self._annotated, self._last_annotated, self._crops, self._kept_frames = 0, Path(), 0, 0
        self._writing: Future[None] | None = None

    def __enter__(self) -> Self:
        self.push(lambda kind, *_: None if kind else self._say_what_was_saved())
        self.enter_context(self._video)
        self._writer = self.enter_context(ThreadPoolExecutor(1))
        self.callback(self._wait)
        return self

    def require_writable(self, items: Iterable[Named]) -> None:
        """Raise before any work is done if an annotated file would replace an input."""
        if self._request.folder and os.path.isdir(as_path(self._request.folder)):
            for item in items:
                self._target(str(item), is_video(str(item)))

    def saved(self, results: Iterable[Detections]) -> Iterator[Detections]:
        """Save each result, and hand it on. If a run can be resumed, that is only once its files are whole."""
        waits, held = self._request.jsonl is not None and not self._is_live, None
        for everything in results:
            found = everything[np.isin(everything.class_id, self._reported)]
            to_blur = self._blurring.boxes(everything) if self._blurring.classes else None
            self._wait()
            self._writing = self._writer.submit(self._write, found, to_blur)
            if not waits:
                yield found
            elif held is not None:
                yield held
            held = found
        self._wait()
        self._video.close()
        if waits and held is not None:
            yield held

    def _wait(self) -> None:
        writing, self._writing = self._writing, None
        if writing:
            writing.result()

    def _write(self, found: Detections, to_blur: Floats | None) -> None:
        if to_blur is not None:
            found = with_image(found, blurred(found.image, to_blur))
        if frame_of(found).item != self._video_item:
            self._video.close()
        if target := self._target(str(found.source), frame_of(found).time is not None):
            self._annotate(found[~np.isin(found.class_id, self._blurring.classes)], target)
        if self._request.save_crops:
            self._crop(found, as_path(self._request.save_crops))
        if self._request.save_labels and found.frame is not None:
            path = as_path(self._request.save_labels) / self._items.picture_name(str(found.source), found.frame)
            if not os.path.lexists(path):  # it belongs to a label, which may have been corrected since
                write_picture(path, found.image)
            elif to_blur is not None:
                self._kept_frames += 1

    def _annotate(self, found: Detections, target: Path) -> None:
        frame = frame_of(found)
        if frame.time is None:
            write_picture(target, found.draw())
        else:
            if frame.item != self._video_item:
                from ..media.video_writing import writing_video

                self._add_frame, self._video_item = self._video.enter_context(writing_video(target, frame)), frame.item
            self._add_frame(found.draw(), frame.time)
        self._annotated += target != self._last_annotated
        self._last_annotated = target

    def _crop(self, found: Detections, folder: Path) -> None:
        picture, counts = self._items.picture_name(str(found.source), found.frame), Counter[str]()
        tracks = np.full(len(found), -1) if found.track_id is None else found.track_id
        for name, track, crop in zip(found.name, tracks, regions(found.image, found.xyxy), strict=True):
            counts[kind := _as_folder_name(name)] += 1
            path = (
                folder
                / kind
                / picture.with_name(f"{picture.stem}_{counts[kind]}{f'_id{track}' if track >= 0 else ''}.jpg")
            )
            write_picture(self._items.writable(path, "--save-crops"), crop)
        self._crops += len(found)

    def _target(self, source: str, has_frames: bool) -> Path | None:
        """The annotated file, if there is one. A name that we made up gives way to a source's own."""
        if self._request.folder is None or (source in self._is_live and self._request.out is None):
            return None
        name = self._items.name(source)
        if suffix_of(name) not in ({".mp4"} if has_frames else _KEPT_SUFFIXES):
            choices = numbered(name.with_name(name.name + (".mp4" if has_frames else ".png")))
            name = next(choice for choice in choices if not self._items.is_taken(choice))
        return self._items.writable(as_path(self._request.folder) / name, "--out")

    def _say_what_was_saved(self) -> None:
        group, request = current_group(), self._request
        annotated, crops, kept = np.sum(group.all_gather((self._annotated, self._crops, self._kept_frames)), 0)
        if not group.is_main:
            return
        if annotated == self._annotated == 1:
            console.note(f"saved {self._last_annotated}")
        elif annotated:
            console.note(f"saved {console.counted(annotated, 'file')} under {request.folder}")
        if crops:
            console.note(f"saved {console.counted(crops, 'crop')} under {request.save_crops}")
        if kept:
            warn(f"{request.save_labels} had {console.counted(kept, 'frame')} already, which this run did not blur")


def _as_folder_name(name: str) -> str:
    """A class's name is the user's text, and must not lead out of the folder."""
    return re.sub(r'[\\/:*?"<>|\x00-\x1f]|^\.|[. ]$|^$', "_", name[:60])
