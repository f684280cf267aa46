"""Saving annotated pictures and video under the output folder."""

import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

from ..base.types import Pixels
from ..formats.files import as_path
from ..media.pictures import write_picture
from ..media.sources import is_video
from ..media.video.playback import Live
from ..predict.results import Detections, frame_of
from . import console
from .job import Job

_KEPT_SUFFIXES = {".jpg", ".jpeg", ".png", ".bmp", ".ppm", ".tif", ".tiff", ".webp", ".mp4"}


class Annotator(ExitStack):
    """Saves each picture or video of a job with its detections drawn on it. With no folder it saves nothing.

    Cameras and streams are saved only with `saves_live`. Closing it finishes the open video and says what was saved.
    """

    def __init__(self, job: Job, folder: str | None, saves_live: bool) -> None:
        super().__init__()
        self._targets = {} if folder is None else _targets(job, as_path(folder), saves_live)
        self._saved: dict[Path, None] = {}  # an ordered set
        self._video = ExitStack()
        self._add_frame: Callable[[Pixels, float], None] | None = None
        self.callback(self._report_saved, folder)
        self.enter_context(self._video)
        self._writer = self.enter_context(ThreadPoolExecutor(1))
        self._writing: Future[None] | None = None
        self.callback(self._wait)

    def save(self, found: Detections) -> None:
        """Write a picture, or add a frame to its video. Results must come in order.

        Another thread draws and writes while the network goes on, so an error comes from the next call, or at the end.
        """
        if (target := self._targets.get(str(found.source))) is not None:
            self._wait()
            self._writing = self._writer.submit(self._write, found, target)

    def _wait(self) -> None:
        writing, self._writing = self._writing, None
        if writing:
            writing.result()

    def _write(self, found: Detections, target: Path) -> None:
        if not found.frame:  # a picture or a first frame, so any earlier video is over
            self._video.close()
        if found.frame is None:
            write_picture(target, found.draw())
        else:
            if found.frame == 0:
                from ..media.video.writing import writing_video

                self._add_frame = self._video.enter_context(writing_video(target, frame_of(found)))
            assert self._add_frame
            self._add_frame(found.draw(), found.time or 0)
        self._saved[target] = None

    def _report_saved(self, folder: str | None) -> None:
        if saved := [path for path in self._saved if path.exists()]:
            console.note(f"saved {saved[0]}" if len(saved) == 1 else f"saved {len(saved)} files under {folder}")


def _targets(job: Job, folder: Path, saves_live: bool) -> dict[str, Path]:
    """Choose the output file for each source.

    A file keeps its path from the deepest folder that holds all the sources. A name that is taken gets a number.
    """
    files = {str(item): Path(os.path.abspath(str(item))) for item in job.items if os.path.isfile(str(item))}
    parents = [*(str(path.parent) for path in files.values()), *map(os.path.abspath, job.folders)]
    root = os.path.commonpath(parents) if len({Path(parent).anchor for parent in parents}) == 1 else None
    # Files whose suffix stays come first, so that only a name that we made up ever has to give way.
    wanted = {
        source: _with_writable_suffix(path.relative_to(root or path.anchor))
        for source, path in sorted(files.items(), key=lambda item: item[1].suffix.lower() not in _KEPT_SUFFIXES)
    }
    for item in job.items:
        if saves_live and isinstance(item, Live):
            wanted[str(item)] = Path(f"camera{item.address}.mp4" if isinstance(item.address, int) else "stream.mp4")
    owners: dict[Path, object] = {}
    targets = {}
    for source, name in wanted.items():
        owner = files.get(source, source)  # two spellings of one file share a target
        target, copies = folder / name, 1
        while owners.setdefault(target, owner) != owner:
            copies += 1
            target = folder / name.with_stem(f"{name.stem}-{copies}")
        targets[source] = job.writable(target, "--out")
    return targets


def _with_writable_suffix(path: Path) -> Path:
    if path.suffix.lower() in _KEPT_SUFFIXES:
        return path
    return path.with_name(path.name + (".mp4" if is_video(path) else ".png"))
