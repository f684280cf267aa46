"""One pass of a command over its items: progress, errors that do not stop it, and the JSON list."""

import json
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path
from types import TracebackType
from typing import Any, Self, TypeVar

from ..base.errors import DarknetError
from ..base.files import as_path, is_special
from ..base.outputs import report_path
from ..base.process_group import current_group
from ..media.pictures import Frame
from ..media.playback import EVERY_FRAME, Playback
from ..media.sources import Named, as_item, frame_count, frames_of_items, is_video
from ..predict.pipeline import Pipeline
from ..predict.rows import json_list
from . import console
from .console import is_stdout_lost
from .items import Items
from .layouts import Entry

T = TypeVar("T")

_MOST_VIDEOS_MEASURED = 200  # each has to be opened, just to give the progress bar its end


class Job:
    """As a context manager it keeps what was written, even after Ctrl-C, and raises at the end if an item failed.

    With `writes_files`, it goes on to its end even if nobody reads stdout any more.
    """

    def __init__(self, items: Items, json_file: str | None, *, writes_files: bool = False) -> None:
        self.items, self.group = items, current_group()
        self._json_file = json_file if self.group.is_main else None
        has_other_readers = writes_files or json_file not in (None, "-") or self.group.world_size > 1
        self._outlives_stdout = has_other_readers and not items.live
        self._failures = self._entries = 0
        self._open = ExitStack()
        self.is_cut_short = False

    def __enter__(self) -> Self:
        if self._json_file == "-":
            self._add_entry = self.enter(json_list(sys.stdout))
        elif self._json_file is not None:
            self._add_entry = self.enter(json_list(self.report_path(self._json_file, "--json")))
        # These waited until the model was open, whose own error is the clearer one if the arguments were swapped.
        for error in self.items.errors if self.group.is_main else ():
            self._fail(error)
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if kind is None or (self._entries and not issubclass(kind, OSError)):
            self._open.close()
        else:  # nothing was written, or writing itself failed, so unfinished files are discarded
            self._open.__exit__(kind, error, traceback)
        # Only the first process fails, or torchrun would end it before its files are whole.
        if kind is None and (failures := sum(self.group.all_gather(self._failures))) and self.group.is_main:
            raise DarknetError(f"{console.counted(failures, 'source')} failed")

    def enter(self, context: AbstractContextManager[T]) -> T:
        """Enter a context that stays open until the job ends."""
        return self._open.enter_context(context)

    def report_path(self, given: str, option: str) -> Path:
        return report_path(self.items.writable(as_path(given), option), [], option)

    def frames(
        self, pipeline: Pipeline[Any], items: Sequence[Named], playback: Playback = EVERY_FRAME
    ) -> Iterator[Frame]:
        """Each picture or frame of these items. An unreadable one is reported and passed over."""
        may_wait = any(not isinstance(item, str) or is_special(item) for item in items)
        ahead = 0 if may_wait else pipeline.engine.batch  # a signal ends a wait only in the main thread
        return frames_of_items(map(as_item, items), pipeline.reading, self._fail, ahead, playback)

    def with_progress(self, results: Iterable[T], items: Sequence[Named], every: int = 1) -> Iterator[T]:
        """The results of these items, with a progress bar on a terminal."""
        is_shown = sys.stderr.isatty() and (total := _length(items, every)) != 1
        bar = self.enter(console.progress_bar(total=total, unit=" pictures")) if is_shown else None
        for result in results:
            yield result
            if bar is not None:
                bar.update()
            if is_stdout_lost() and not self._outlives_stdout:  # nobody would see the rest, or it would never end
                self.is_cut_short = True
                break

    def report(self, text: str, entry: Entry | None) -> None:
        """Print one result, and add its entry to the JSON list. If the JSON goes to stdout, the text does not."""
        if entry and self._json_file:
            self._add_entry(json.dumps({"frame_id": self._entries + 1} | entry))
        self._entries += 1
        if text and self._json_file != "-" and self.group.is_main:
            console.say(text)

    def _fail(self, error: DarknetError) -> None:
        self._failures += 1
        console.note(f"error: {error}")


def _length(items: Sequence[Named], every: int) -> int | None:
    """The pictures and frames in all, or None if that is not known."""
    videos = [item for item in items if not isinstance(item, str) or is_video(item)]
    if not videos:
        return len(items)
    if len(videos) > _MOST_VIDEOS_MEASURED or not all(isinstance(video, str) for video in videos):
        return None
    counts = [frame_count(Path(str(video))) for video in videos]
    return len(items) - len(videos) + sum(-(-count // every) for count in counts) if all(counts) else None
