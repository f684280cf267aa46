"""One pass of a command over its sources: progress, errors that do not stop it, and the JSON list."""

import json
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack
from functools import cached_property
from pathlib import Path
from types import TracebackType
from typing import Self, TypeVar

from ..base.errors import DarknetError
from ..formats.files import as_path
from ..formats.json_list import json_list
from ..formats.outputs import report_path
from ..media.sources import expand, is_video
from ..media.video.playback import Live
from ..predict.pipeline import Pipeline
from . import console
from .layouts import Entry
from .streams import is_stdout_lost

T = TypeVar("T")


class Job:
    """The pictures, videos and streams that a command was given, as `items`, and the output that it makes of them.

    As a context manager it finishes and keeps what was written so far, even after Ctrl-C, and raises at the end if an
    item failed. Neither the sources nor the `protected` files may be overwritten. `out` is the output folder.
    """

    def __init__(
        self, sources: Sequence[str], json_file: str | None, protected: Iterable[str | None], out: str | None = None
    ) -> None:
        self._failures = self._entries = 0
        self._early_errors: list[DarknetError] = []
        self._json_file = json_file
        self._writes_files = json_file not in (None, "-") or out is not None
        self._add_entry: Callable[[str], None] | None = None
        self._open = ExitStack()
        self.items = [item for source in sources for item in self._expand(source, out)]
        self.folders = [path for path in map(as_path, sources) if os.path.isdir(path)]
        named = [as_path(path) for path in (*sources, *protected) if path]
        self._inputs = {os.path.realpath(path) for path in (*named, *self.items) if isinstance(path, Path)}

    def __enter__(self) -> Self:
        if self._json_file == "-":
            self._add_entry = self.enter(json_list(sys.stdout))
        elif self._json_file is not None:
            path = report_path(self.writable(as_path(self._json_file), "--json"), [], "--json")
            self._add_entry = self.enter(json_list(path))
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if kind is None or (self._entries and not issubclass(kind, OSError)):
            self._open.close()
        else:  # nothing was written, or writing itself failed, so unfinished files are discarded
            self._open.__exit__(kind, error, traceback)
        if kind is None and self._failures:
            raise DarknetError(f"{console.counted(self._failures, 'source')} failed")

    def enter(self, context: AbstractContextManager[T]) -> T:
        """Enter a context that stays open until the job ends."""
        return self._open.enter_context(context)

    def writable(self, path: Path, option: str) -> Path:
        """Give `path` back, or raise if it is one of the inputs. `option` is the flag that chose it."""
        if os.path.realpath(path) in self._inputs:
            raise DarknetError(f"{path} is an input, and would be overwritten; choose another {option}")
        return path

    def results(self, pipeline: Pipeline[T]) -> Iterator[T]:
        """The result for each picture or frame. An unreadable one is reported and passed over."""
        # These waited until the model was open, whose own error is the clearer one if the arguments were swapped.
        for error in self._early_errors:
            self._fail(error)
        bar = None if self._length == 1 else self.enter(console.progress_bar(total=self._length, unit=" pictures"))
        for result in pipeline.stream(self.items, on_error=self._fail):
            yield result
            if bar is not None:
                bar.update()
            if is_stdout_lost() and not (self._writes_files and self._length is not None):
                break  # nobody would see the rest, or it would never end

    def report(self, lines: Iterable[str], entry: Entry) -> None:
        """Print one result's lines and add its entry to the JSON list. If the JSON goes to stdout, the lines do not."""
        if self._add_entry:
            self._add_entry(json.dumps({"frame_id": self._entries + 1} | entry))
        self._entries += 1
        if self._json_file != "-":
            console.say("\n".join(lines))

    def _fail(self, error: DarknetError) -> None:
        self._failures += 1
        console.note(f"error: {error}")

    def _expand(self, source: str, out: str | None) -> list[Path | Live]:
        """List the files or streams that one source stands for, leaving out what an earlier run wrote to `out`."""
        items = [item for item in expand(source, self._early_errors.append) if isinstance(item, Path | Live)]
        if out is None or os.path.isfile(as_path(source)):
            return items
        # A folder or glob that takes in the output folder would bring the last run's pictures.
        folder = as_path(out).resolve()
        if as_path(source).resolve().is_relative_to(folder):
            return items
        return [item for item in items if isinstance(item, Live) or not item.resolve().is_relative_to(folder)] or items

    @cached_property
    def _length(self) -> int | None:
        """The pictures and frames in all, or None if there is a camera or a stream."""
        paths = [item for item in self.items if isinstance(item, Path)]
        if len(paths) < len(self.items):
            return None
        if not any(map(is_video, paths)):
            return len(paths)
        from ..media.video.files import frame_count

        return sum(frame_count(path) if is_video(path) else 1 for path in paths)
