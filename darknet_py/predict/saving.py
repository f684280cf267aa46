"""The sinks that save pixels: annotated pictures and video, crops, and the video frames that labels belong to."""

import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from ..base.errors import counted, log, warn
from ..base.files import as_path, suffix_of
from ..base.outputs import free_path
from ..base.process_group import current_group
from ..base.types import Floats
from ..media.drawing import blurred, regions
from ..media.pictures import write_picture
from ..media.sources import Named, is_video
from .items import Items
from .options import JobOptions
from .results import Detections, frame_of, with_image
from .sinks import Sink

_KEPT_SUFFIXES = {".jpg", ".jpeg", ".png", ".bmp", ".ppm", ".tif", ".tiff", ".webp"}


class Saver(ExitStack):
    """Feeds the sinks of pixels on another thread, which blurs, draws and writes while the network goes on."""

    def __init__(self, items: Items, options: JobOptions, blurred_classes: Sequence[int]) -> None:
        super().__init__()
        self._is_resumable = options.jsonl is not None and not items.live
        self._sinks: list[_PixelSink] = []
        self.annotated: AnnotatedSink | None = None
        if options.folder:
            self.annotated = AnnotatedSink(options.folder, items, blurred_classes, saves_live=options.out is not None)
            self._sinks.append(self.annotated)
        if options.save_crops:
            self._sinks.append(CropSink(options.save_crops, items))
        if options.save_labels:
            self._sinks.append(FrameSink(options.save_labels, items, is_blurring=bool(blurred_classes)))
        for sink in reversed(self._sinks):  # so that they close, and say what they saved, in the order above
            self.enter_context(sink)
        self._thread = self.enter_context(ThreadPoolExecutor(1))
        self._writing: Future[None] | None = None
        self.callback(self._wait)

    def saved(self, results: Iterable[tuple[Detections, Floats | None]]) -> Iterator[Detections]:
        """Save each result, with the boxes beside it blurred, and hand it on.

        In a run that can be resumed, a result is held back until its files are whole, since its row marks it as done.
        """
        held = None
        for found, to_blur in results:
            self._wait()
            self._writing = self._thread.submit(self._write, found, to_blur)
            if held is not None:
                yield held
            if self._is_resumable:
                held = found
            else:
                yield found
        self._wait()
        if self.annotated is not None:
            self.annotated.finish_video()
        if held is not None:
            yield held

    def _write(self, found: Detections, to_blur: Floats | None) -> None:
        if to_blur is not None:
            found = with_image(found, blurred(found.image, to_blur))
        for sink in self._sinks:
            sink.add(found)

    def _wait(self) -> None:
        writing = self._writing
        self._writing = None
        if writing:
            writing.result()


class _PixelSink(Sink[Detections]):
    """Writes under one folder. Each of torchrun's processes has its own, and the main one reports their total."""

    def __init__(self, folder: str, items: Items) -> None:
        super().__init__()
        self._folder = as_path(folder)
        self._items = items
        self._count = 0

    def finish(self) -> None:
        total = sum(current_group().all_gather(self._count))
        if total and current_group().is_main:
            self._report(total)

    def _report(self, total: int) -> None:
        raise NotImplementedError


class AnnotatedSink(_PixelSink):
    """Saves a copy of each picture and video with its boxes, but draws nothing on what is blurred."""

    _add_frame: Callable[..., None]

    def __init__(self, folder: str, items: Items, blurred_classes: Sequence[int], saves_live: bool) -> None:
        super().__init__(folder, items)
        self._blurred_classes = blurred_classes
        self._saves_live = saves_live
        self._last_path: Path | None = None
        self._video = self.enter_context(ExitStack())
        self._video_item: int | None = None  # the item whose video is open

    def require_writable(self, items: Iterable[Named]) -> None:
        """Raise, before any work is done, if a copy would replace an input."""
        if os.path.isdir(self._folder):
            for item in map(str, items):
                self._path_for(item, is_video(item))

    def add(self, found: Detections) -> None:
        frame = frame_of(found)
        if frame.item != self._video_item:
            self.finish_video()
        path = self._path_for(str(found.source), has_frames=frame.time is not None)
        if path is None:
            return
        image = found[~np.isin(found.class_id, self._blurred_classes)].draw()
        if frame.time is None:
            write_picture(path, image)
        else:
            if self._video_item is None:
                from ..media.video_writing import writing_video

                self._add_frame = self._video.enter_context(writing_video(path, frame))
                self._video_item = frame.item
            self._add_frame(image, frame.time)
        if path != self._last_path:
            self._count += 1
            self._last_path = path

    def finish(self) -> None:
        self.finish_video()
        super().finish()

    def finish_video(self) -> None:
        self._video.close()
        self._video_item = None

    def _path_for(self, source: str, has_frames: bool) -> Path | None:
        """Where a source's copy goes, if it has one. A name that we made up gives way to another source's own."""
        if source in self._items.live_names and not self._saves_live:
            return None
        name = self._items.name(source)
        if suffix_of(name) not in ({".mp4"} if has_frames else _KEPT_SUFFIXES):
            made_up = name.with_name(name.name + (".mp4" if has_frames else ".png"))
            name = free_path(made_up, is_taken=self._items.is_taken)
        return self._items.writable(self._folder / name, "out")

    def _report(self, total: int) -> None:
        is_one_file = total == self._count == 1
        log.info("saved %s", self._last_path if is_one_file else f"{counted(total, 'file')} under {self._folder}")


class CropSink(_PixelSink):
    """Saves each object's picture, as CLASS/STEM_N.jpg."""

    def add(self, found: Detections) -> None:
        picture = self._items.picture_name(str(found.source), found.frame)
        track_ids = np.full(len(found), -1) if found.track_id is None else found.track_id
        numbers = Counter[str]()
        for name, track_id, crop in zip(found.name, track_ids, regions(found.image, found.xyxy), strict=True):
            class_folder = _as_folder_name(name)
            numbers[class_folder] += 1
            track = f"_id{track_id}" if track_id >= 0 else ""
            path = self._folder / class_folder / picture.with_name(f"{picture.stem}_{numbers[class_folder]}{track}.jpg")
            write_picture(self._items.writable(path, "save_crops"), crop)
        self._count += len(found)

    def _report(self, total: int) -> None:
        log.info("saved %s under %s", counted(total, "crop"), self._folder)


class FrameSink(_PixelSink):
    """Saves a video's frames beside their labels. One that is there stays, as its label may have been corrected."""

    def __init__(self, folder: str, items: Items, is_blurring: bool) -> None:
        super().__init__(folder, items)
        self._is_blurring = is_blurring

    def add(self, found: Detections) -> None:
        if found.frame is None:
            return
        path = self._folder / self._items.picture_name(str(found.source), found.frame)
        if not os.path.lexists(path):
            write_picture(path, found.image)
        elif self._is_blurring:
            self._count += 1

    def _report(self, total: int) -> None:
        warn(f"{self._folder} had {counted(total, 'frame')} already, which this run did not blur")


def _as_folder_name(name: str) -> str:
    """A class's name is the user's text, and must not lead out of the folder."""
    return re.sub(r'[\\/:*?"<>|\x00-\x1f]|^\.|[. ]$|^$', "_", name[:60])
