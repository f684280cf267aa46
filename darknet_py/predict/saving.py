"""The sinks that save pixels: annotated pictures and video, crops, and the video frames that labels belong to."""

import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ..base.errors import DarknetError, counted, log, option, warn
from ..base.file_kinds import PICTURE_SUFFIXES, VIDEO_SUFFIXES
from ..base.files import as_path, files_under, suffix_of
from ..base.ledger import Source
from ..base.outputs import free_path
from ..base.process_group import current_group
from ..base.types import Floats, Pixels
from ..media.drawing import blurred, regions
from ..media.pictures import Frame, encoded
from ..media.sources import frame_count, is_video
from .items import as_stem
from .options import DEFAULT_FOLDER, OptionError
from .results import Detections, frame_of, with_image
from .sinks import Context, Sink

_KEPT_SUFFIXES = {".jpg", ".jpeg", ".png", ".bmp", ".ppm", ".tif", ".tiff", ".webp"}


class Saver(Sink[Detections]):
    """Feeds the sinks of pixels on another thread, which blurs, draws and writes while the network goes on.

    `out` is where annotated copies go, if any do.
    """

    def __init__(self, context: Context, out: str | None) -> None:
        super().__init__()
        options = context.options
        self._is_resumable = options.jsonl is not None and not context.items.live
        places = {AnnotatedSink: out, CropSink: options.save_crops, FrameSink: options.save_labels}
        self.sinks = [sink_class(context, as_path(place)) for sink_class, place in places.items() if place]
        self._writing: Future[None] | None = None

    def start(self) -> None:
        for sink in reversed(self.sinks):  # so that they close, and say what they saved, in the order above
            self.enter_context(sink)
        self._thread = self.enter_context(ThreadPoolExecutor(1))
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
        for sink in self.sinks:
            sink.close_files()
        if held is not None:
            yield held

    def _write(self, found: Detections, to_blur: Floats | None) -> None:
        found = with_blur(found, to_blur)
        for sink in self.sinks:
            sink.add(found)

    def _wait(self) -> None:
        writing = self._writing
        self._writing = None
        if writing:
            writing.result()


class PixelSink(Sink[Detections]):
    """Writes under one folder. Each of torchrun's processes has its own, and the main one reports their total."""

    keyword: str

    def __init__(self, context: Context, folder: Path) -> None:
        super().__init__()
        self._context = context
        self._items = context.items
        self._folder = folder
        self._outputs = replace(
            context.outputs(self.keyword, folder), on_written=self._note, are_sharp=not context.blurred
        )
        self._count = 0

    def check(self) -> None:
        """Raise, before any work is done, if a file that must be kept is in the way."""
        nearest = next(filter(os.path.lexists, [self._folder, *self._folder.absolute().parents]))
        if not (os.path.isdir(nearest) and os.access(nearest, os.W_OK)):
            raise self._outputs.refusal(
                nearest, "is read-only" if os.path.isdir(nearest) else "is a file, not a folder"
            )
        if self._context.blurred and not (self._outputs.force or self._items.live):  # a camera is never refused
            keywords = {self.keyword, *self._context.options.keywords_of(self._folder)}
            for path in self._outputs.sharp_files(keywords, self._items.files):
                raise DarknetError(
                    f"{path} is from an earlier run, and would stay sharp; delete it or choose another folder"
                )

    def add(self, found: Detections) -> None:
        frame = frame_of(found)
        with self._context.saving(str(frame.source)):
            self._save(found, frame)

    def _save(self, found: Detections, frame: Frame) -> None:
        raise NotImplementedError

    def close_files(self) -> None:
        """Complete the files that are still open."""

    def finish(self) -> None:
        self.close_files()
        total = sum(current_group().all_gather(self._count))
        if total and current_group().is_main:
            self._report(total)

    def _report(self, total: int) -> None:
        pass

    def _write(self, path: Path, image: Pixels, frame: Frame) -> None:
        content = encoded(image, path)
        with self._outputs.writing(path, _source_of(frame)) as scratch:
            scratch.write_bytes(content)

    def _note(self, path: Path) -> None:
        self._context.on_written(path)
        self._last_path = path
        self._count += 1

    def _files_of_items(
        self, folders: Iterable[Path], of_picture: str | None, of_video: str
    ) -> Iterator[tuple[Path, str, re.Match[str]]]:
        """Each file in the `folders` whose name is an item's stem and then that ending, with the item and the match."""
        folders = list(filter(os.path.isdir, folders))
        items = (item for item in self._context.pending if isinstance(item, str) and (of_picture or is_video(item)))
        stems = {os.path.splitext(self._items.name(item))[0]: item for item in items} if folders else {}
        for folder in folders if stems else ():
            for file in files_under(folder):
                for ending in filter(None, [of_picture, of_video]):
                    match = re.fullmatch(f"(?s)(.+){ending}", os.path.relpath(file, folder))
                    if match and match[1] in stems and is_video(stems[match[1]]) == (ending == of_video):
                        yield Path(file), stems[match[1]], match


@dataclass
class _Video:
    """An annotated video that is being written."""

    item: int
    source: str
    start: float  # the source's time at which it begins
    add_frame: Callable[[Pixels, float], None]
    file: ExitStack  # closing it completes the video, and leaving it by an error discards it


class AnnotatedSink(PixelSink):
    """Saves a copy of each picture and video with its boxes, but draws nothing on what is blurred.

    `out` is a folder, or the file for a single source. A camera is saved in segments, and only if `out` was given.
    """

    keyword = "out"

    def __init__(self, context: Context, out: Path) -> None:
        is_file = suffix_of(out) in PICTURE_SUFFIXES | VIDEO_SUFFIXES and not out.is_dir()
        is_file = is_file and not str(context.options.out).endswith(("/", os.sep))
        self._file = out if is_file else None
        super().__init__(context, out.parent if is_file else out)
        self._outputs = replace(self._outputs, folder=None if is_file else out)
        self._videos: dict[int | None, _Video] = {}  # by their lanes
        self._lost_items: set[int] = set()  # those whose video could not be written

    def check(self) -> None:
        super().check()
        if self._file and len(self._items.all) > 1:
            raise OptionError(f"{self._file} is one file, but there are several sources; give {option('out')} a folder")
        for item in self._context.pending if self._file or os.path.isdir(self._folder) else ():
            if isinstance(item, str):
                has_frames = is_video(item) or (self._file is not None and frame_count(Path(item)) > 1)
                self._outputs.require_replaceable(self._path_for(item, has_frames), [item])

    def start(self) -> None:
        self.push(self._abandon_videos)

    def _abandon_videos(self, *error: Any) -> None:
        files = ExitStack()
        for video in self._videos.values():
            files.push(video.file)
        files.__exit__(*error)

    def _save(self, found: Detections, frame: Frame) -> None:
        source = str(frame.source)
        for lane in [lane for lane in self._videos if self._is_over(lane, frame)]:
            self._close_video(lane)
        if frame.item in self._lost_items or (self._items.is_live(source) and self._context.options.out is None):
            return
        if self._context.blurred and not frame.number:  # a copy under another name would stay sharp
            self._outputs.remove_earlier([source])
        image = annotated(found, self._context.blurred)
        if frame.is_still:
            self._write(self._new_path(frame, has_frames=False), image, frame)
            return
        self._lost_items.add(frame.item)  # unless all of this goes well
        video = self._videos.pop(frame.lane, None) or self._open_video(frame)
        with video.file:
            video.add_frame(image, (frame.time or 0) - video.start)
            self._videos[frame.lane] = replace(video, file=video.file.pop_all())
        self._lost_items.remove(frame.item)

    def _is_over(self, lane: int | None, frame: Frame) -> bool:
        """Whether the frame shows that the source of a lane's video has ended, or that its next segment begins."""
        video = self._videos[lane]
        if lane != frame.lane:
            return frame.is_live and video.item not in frame.open_items
        if frame.item != video.item:
            return True
        return bool(frame.timestamp) and (frame.time or 0) - video.start >= self._context.options.segment

    def _open_video(self, frame: Frame) -> _Video:
        from ..media.video_writing import writing_video

        path = self._new_path(frame, has_frames=True)
        writing = partial(self._outputs.writing, source=_source_of(frame))
        file = ExitStack()
        add_frame = file.enter_context(writing_video(path, frame, writing))
        start = 0.0
        if frame.timestamp:
            start = frame.time or 0
            self._note(path)
        return _Video(frame.item, str(frame.source), start, add_frame, file)

    def _close_video(self, lane: int | None) -> None:
        video = self._videos.pop(lane)
        with self._context.saving(video.source):
            video.file.close()

    def close_files(self) -> None:
        for lane in list(self._videos):
            self._close_video(lane)

    def _new_path(self, frame: Frame, has_frames: bool) -> Path:
        """A camera's files are named by their time. Only the first can have a name that the user gave."""
        path = self._path_for(str(frame.source), has_frames)
        if not frame.timestamp or (self._file and not os.path.lexists(path)):
            return path
        suffix = path.suffix if has_frames or self._file else ".jpg"
        timed = free_path(path.with_name(f"{path.name.partition('.')[0]}-{as_stem(frame.timestamp)}{suffix}"))
        if self._file and not self._count:
            warn(f"{path} is kept, and what the camera gives now is saved as {timed}")
        return timed

    def _path_for(self, source: str, has_frames: bool) -> Path:
        """Where a source's copy goes. A name that we made up gives way to another source's own."""
        if self._file:
            if has_frames != is_video(self._file):
                kind = "a video" if has_frames else "a picture"
                raise DarknetError(f"{self._file} is no name for {kind}; end it in {'.mp4' if has_frames else '.jpg'}")
            return self._file
        name = self._items.name(source)
        if suffix_of(name) not in ({".mp4"} if has_frames else _KEPT_SUFFIXES):
            made_up = name.with_name(name.name + (".mp4" if has_frames else ".png"))
            name = free_path(made_up, is_taken=self._items.is_taken)
        return self._folder / name

    def _report(self, total: int) -> None:
        is_one_file = total == self._count == 1
        log.info("saved %s", self._last_path if is_one_file else f"{counted(total, 'file')} under {self._folder}")


def with_blur(found: Detections, to_blur: Floats | None) -> Detections:
    return found if to_blur is None else with_image(found, blurred(found.image, to_blur))


def annotated(found: Detections, blurred_classes: Sequence[int]) -> Pixels:
    """The picture with its boxes, but for those of the classes that are blurred."""
    return found[~np.isin(found.class_id, blurred_classes)].draw()


def default_folder(context: Context) -> str:
    """The first of predictions, predictions-2 and so on in which nothing is in the way."""
    reasons = []

    def is_taken(folder: Path) -> bool:
        if not os.path.lexists(folder):
            return False
        try:
            AnnotatedSink(context, folder).check()
        except DarknetError as error:
            reasons.append(str(error).rpartition("; ")[0])
            return True
        return False

    folder = free_path(Path(DEFAULT_FOLDER), is_taken=is_taken)
    if reasons:
        log.info("%s; this run saves in %s", reasons[0], folder)
    return str(folder)


class CropSink(PixelSink):
    """Saves each object's picture, as CLASS/STEM_N.jpg. A source's crops replace all of its earlier ones."""

    keyword = "save_crops"

    def check(self) -> None:
        super().check()
        ending = r"_\d+(?:_id\d+)?\.jpg"
        for path, item, _ in self._files_of_items(self._folder.glob("*"), ending, rf"_\d{{6,7}}{ending}"):
            self._outputs.require_replaceable(path, [item])
            if self._outputs.force:  # so that it goes with the source's other crops, even if no new one has its name
                self._outputs.record(path, [item])

    def _save(self, found: Detections, frame: Frame) -> None:
        if not frame.number and (source := _source_of(frame)):
            self._outputs.remove_earlier(source)
        picture = self._items.picture_name(str(frame.source), frame.number, frame.timestamp)
        track_ids = np.full(len(found), -1) if found.track_id is None else found.track_id
        numbers = Counter[str]()
        for name, track_id, crop in zip(found.name, track_ids, regions(found.image, found.xyxy), strict=True):
            class_folder = _as_folder_name(name)
            numbers[class_folder] += 1
            track = f"_id{track_id}" if track_id >= 0 else ""
            path = self._folder / class_folder / picture.with_name(f"{picture.stem}_{numbers[class_folder]}{track}.jpg")
            self._write(path, crop, frame)

    def _report(self, total: int) -> None:
        log.info("saved %s under %s", counted(total, "crop"), self._folder)


class FrameSink(PixelSink):
    """Saves a video's frames beside their labels. One that is there stays, unless it is to be blurred."""

    keyword = "save_labels"

    def check(self) -> None:
        super().check()
        for path, item, match in self._files_of_items([self._folder], None, r"_(\d{6,7})\.jpg"):
            if self._context.blurred:
                self._outputs.require_replaceable(path, [item])
                if int(match[2]) % self._context.options.every:
                    raise DarknetError(
                        f"{path} would not be blurred, since {option('every')} passes over it; "
                        f"choose another {option('save_labels')}"
                    )
            elif not self._outputs.force and (reason := self._outputs.why_anothers(path, [item])):
                raise self._outputs.refusal(path, reason)

    def _save(self, found: Detections, frame: Frame) -> None:
        if frame.number is not None:
            path = self._folder / self._items.picture_name(str(frame.source), frame.number, frame.timestamp)
            is_redone = self._context.blurred or self._outputs.force
            if not os.path.lexists(path) or (is_redone and not self._outputs.why_kept(path, _source_of(frame))):
                self._write(path, found.image, frame)


def _source_of(frame: Frame) -> Source:
    return None if frame.timestamp else [str(frame.source)]


def _as_folder_name(name: str) -> str:
    """A class's name is the user's text, and must not lead out of the folder."""
    return re.sub(r'[\\/:*?"<>|\x00-\x1f]|^\.|[. ]$|^$', "_", name[:60])
