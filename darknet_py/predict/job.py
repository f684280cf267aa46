"""A job runs a model over many sources, and hands each result to its sinks. It is the work of `detect` and `classify`.

    sources -> items -> frames -> detections -> track ids -> saved pixels -> labels, JSON, CSV -> JSON Lines
               items.py           pipeline.py   tracking.py  saving.py       prelabels.py, rows.py  resuming.py

A job prints nothing. It reports through the callbacks of `run`, its `summary` and the log. Under torchrun, each process
detects and saves pixels for its share of the items, and the main one writes the rest.
"""

import inspect
import io
import os
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, groupby
from pathlib import Path
from typing import Any, Generic

import numpy as np

from ..base.errors import DarknetError, log, muting, option
from ..base.files import StrPath, as_path, is_special, recording_inputs
from ..base.machine import require
from ..base.process_group import current_group
from ..base.types import Floats, Pixels
from ..media.pictures import Frame, Playback
from ..media.sources import Named, OnError, as_item, frames_of_items, is_video
from ..media.window import Windows
from ..model.classes import class_numbers
from ..network.resolve import ModelArgument, resolve_model
from .items import Items
from .options import INTERNAL, STDOUT, JobOptions, OptionError
from .pipeline import ClassificationPipeline, DetectionPipeline, Pipeline, Result
from .prelabels import LABEL_SINKS
from .results import Classifications, Detections, frame_of, is_shown, without_pixels
from .resuming import Journal, Pending, settings_of
from .rows import CsvSink, JsonLinesSink, JsonSink, TextSink, flattened, writing_alone
from .saving import Saver, annotated, default_folder, with_blur
from .sinks import Context, Row, Sink, as_row
from .tracking import tracked

Viewer = Callable[[Detections, Callable[[], Pixels]], object]  # it gets a result, and a function that draws it


@dataclass
class DetectionRun:
    """What a job has done so far. Under torchrun, only the main process has it all."""

    pictures: int = 0
    seconds: float = 0
    counts: Counter[str] = field(default_factory=Counter)  # the objects, by class name
    errors: list[str] = field(default_factory=list)  # one for each source that failed
    _files: list[str] = field(default_factory=list, repr=False)  # as strings, which take less memory
    _rows: list[Row] | None = field(default=None, repr=False)

    @property
    def files(self) -> list[Path]:
        """The files that were written."""
        return list(map(Path, dict.fromkeys(self._files)))

    def to_dicts(self) -> list[dict[str, Any]]:
        """A dict for each object, with the CSV's columns, for pandas."""
        if self._rows is None:
            raise DarknetError("the rows were not kept, since a long run has millions; give detect keep_rows=True")
        return [dict(row) for row in self._rows]


def detect(
    model: ModelArgument,
    weights: StrPath | None = None,
    *,
    source: StrPath | int | Iterable[StrPath | int],
    on_result: Callable[[Detections], object] | None = None,
    keep_rows: bool = False,
    quiet: bool = False,
    **options: Any,
) -> DetectionRun:
    """Do all that the command `darknet-py detect` does, with its options as keywords. It is always `quiet`.

    `on_result` gets each picture's or frame's `Detections`. A source that fails is listed in `errors`, and does not
    stop the others. If there is nothing at all to read, that is raised.
    """
    inspect.signature(detect).bind(model, source=source, **options)
    rows: list[Row] = []
    files: list[str] = []

    def take(found: Detections) -> None:
        if keep_rows:
            rows.extend(flattened(as_row(found)))
        if on_result:
            on_result(found)

    is_one = isinstance(source, str | bytes | np.ndarray | io.IOBase)
    sources = source if isinstance(source, Iterable) and not is_one else [source]
    with recording_inputs():
        job = DetectJob(model, weights, [_as_source(each) for each in sources], JobOptions(**options))
        if not job.items.all:
            raise next(iter(job.items.errors), DarknetError("there are no sources"))
        run = job.run(len, take, lambda error: log.warning("%s", error), lambda path: files.append(str(path)))
    return replace(run, _files=files, _rows=rows if keep_rows else None)


def _signature_with_options() -> inspect.Signature:
    """Show the options as the function's own keywords, to `help` and to editors."""
    own = inspect.signature(detect)
    keywords = (each for each in inspect.signature(JobOptions).parameters.values() if each.name not in INTERNAL)
    return own.replace(parameters=[*list(own.parameters.values())[:-1], *keywords])


detect.__signature__ = _signature_with_options()  # type: ignore[attr-defined]


def _as_source(given: object) -> str | int:
    if isinstance(given, os.PathLike):
        return os.fspath(given)
    if isinstance(given, str) or type(given) is int:
        return given
    raise DarknetError(f"a source is a path, a camera's index or a URL; Detector.stream takes a {type(given).__name__}")


class Job(Generic[Result]):
    """What the two kinds of job share. Making one opens the model and finds the items, and `run` does the work."""

    pipeline: Pipeline[Result]

    def __init__(
        self, model: ModelArgument, weights: StrPath | None, sources: Sequence[str | int], options: JobOptions
    ) -> None:
        self.options = options
        self.summary = DetectionRun()
        self.group = current_group()
        self.playback = Playback(options.every, options.latest, options.reconnect)
        with muting(not self.group.is_main):
            self.items = Items(sources, [model, weights, options.names], options)
            self._model = resolve_model(model, weights, options.size).frozen()
        self.pending = Pending(self.items.shard(*options.shard) if options.shard else self.items.all)
        self._sinks: list[Sink[Any]] = []  # those that take the result itself
        self._row_sinks: list[Sink[Row]] = []

    def run(
        self,
        on_start: Callable[[Sequence[Named]], object],
        on_result: Callable[[Result], object],
        on_error: OnError,
        on_written: Callable[[Path], object] = lambda _: None,
    ) -> DetectionRun:
        """Do the job. `on_start` gets the items that are to do, and an item that fails does not stop the others.

        Whatever ends the job, even Ctrl-C, its outputs are finished and kept. They are discarded only if they have
        nothing yet, or if writing itself failed.
        """

        def fail(error: DarknetError) -> None:
            self.summary.errors.append(str(error))
            on_error(error)

        # These waited until the model was open, whose own error is the clearer one if the arguments were swapped.
        for error in self.items.errors if self.group.is_main else ():
            fail(error)
        if not self.items.all:
            return self.summary
        self._context = Context(self.options, self.items, fail, on_written, pending=self.pending.items)
        with ExitStack() as outputs:
            try:
                self._prepare(outputs)
                on_start(self.pending.items)
                self._process(self._results(fail), on_result, outputs)
            except BaseException as error:
                if self.summary.pictures and not isinstance(error, OSError):
                    outputs.close()
                raise
        return self.summary

    def stop(self) -> None:
        """End the job after the present result, from any thread. It then counts as unfinished."""
        self.playback.stop.set()

    def _prepare(self, outputs: ExitStack) -> None:
        """Make the sinks, which raises if a file is in their way. `outputs` closes what has to stay open."""
        if self.options.json is not None and self.group.is_main:
            self._sinks.append(JsonSink(self._context))

    def _results(self, on_error: OnError) -> Iterable[Result]:
        raise NotImplementedError

    def _process(self, results: Iterable[Result], on_result: Callable[[Result], object], outputs: ExitStack) -> None:
        """The sinks start with the first result, so a run that reads nothing leaves the last run's files alone."""
        sinks: list[Sink[Any]] = [*self._sinks, *self._row_sinks]
        started = time.perf_counter()
        for result in results:
            while sinks:
                outputs.enter_context(sinks.pop(0))
            self.summary.pictures += 1
            self._write(result)
            self.summary.seconds = time.perf_counter() - started
            if self.group.is_main:
                on_result(result)
            if self.playback.stop.is_set():
                break
        self.summary.errors = list(chain.from_iterable(self.group.all_gather(self.summary.errors)))
        has_earlier_rows = any(isinstance(sink, TextSink) and sink.has_content for sink in sinks)
        if self._context.is_resumed or not (self.summary.errors and has_earlier_rows):
            while sinks:
                outputs.enter_context(sinks.pop(0))

    def _write(self, result: Result) -> None:
        if frame_of(result).timestamp:
            self._context.has_camera_results = True
        for sink in self._sinks:
            sink.add(result)

    def _frames(self, on_error: OnError) -> Iterator[Frame]:
        """Each picture or frame of this process's share of the items."""
        items = self.group.share(self.pending.items)
        may_wait = any(not isinstance(item, str) or is_special(item) for item in items)
        ahead = 0 if may_wait else self.pipeline.engine.batch  # a signal ends a wait only in the main thread
        return frames_of_items(map(as_item, items), self.pipeline.reading, on_error, ahead, self.playback)


class ClassifyJob(Job[Classifications]):
    """Gives the `top` classes of each picture. Its only output is the JSON list."""

    def __init__(
        self, cfg: StrPath, weights: StrPath | None, sources: Sequence[str], options: JobOptions, top: int
    ) -> None:
        super().__init__(cfg, weights, sources, options)
        self.pipeline = ClassificationPipeline(self._model, options.names, options)
        self._top = top

    def _results(self, on_error: OnError) -> Iterable[Classifications]:
        return (ranked[: self._top] for ranked in self.pipeline.stream_frames(self._frames(on_error)))


class DetectJob(Job[Detections]):
    """Finds the objects in each picture. Under torchrun, the results that reach `on_result` have no pixels."""

    pipeline: DetectionPipeline

    def __init__(
        self, model: ModelArgument, weights: StrPath | None, sources: Sequence[str | int], options: JobOptions
    ) -> None:
        if options.save_crops and os.path.realpath(options.save_crops) in map(os.path.realpath, map(str, sources)):
            raise OptionError(f"{option('save_crops')} needs a folder of its own, or the next run would crop the crops")
        super().__init__(model, weights, sources, options)
        self._require_possible()
        with muting(not self.group.is_main):
            every_class = replace(options, classes=None, hints_at_tiles=self.group.is_main)
            self._choose_classes(DetectionPipeline(self._model, options.names, options, every_class))
        if options.overlap != JobOptions.overlap and not self.pipeline.tiling:
            raise OptionError(f"{option('overlap')} is for {option('tile')}")
        self.viewers: list[Viewer] = []
        self._journal: Journal | None = None

    def _require_possible(self) -> None:
        options, items = self.options, self.items
        is_shared = self.group.world_size > 1
        if options.track:
            require("track", option("track"))
        if items.live and (options.resume or is_shared):
            raise DarknetError(f"{items.live[0]} has no end, so it can be neither resumed nor shared out by torchrun")
        if options.show and is_shared:
            raise DarknetError(f"{option('show')} needs a single process, not torchrun's")
        if options.track and (options.shard or is_shared) and not all(map(is_video, items.files)):
            raise DarknetError(
                f"{option('track')} needs all of a run of pictures, so they cannot be shared out; videos can"
            )
        if options.save_crops or options.save_labels:
            items.require_distinct_stems("save_crops" if options.save_crops else "save_labels")

    def _choose_classes(self, pipeline: DetectionPipeline) -> None:
        """One pass finds both the classes to report and those to blur, unless classes suppress each other.

        Then a motorbike would leave its rider sharp, so the classes to blur get a pass of their own.
        """
        names, classes, blur = pipeline.names, self.options.classes, self.options.blur
        chosen = None if classes is None else class_numbers(classes, names)
        self._reported = np.array([number for number in chosen or range(len(names)) if is_shown(names[number])])
        self._blurred = class_numbers(blur, names) if blur else ()
        self._blur_pass = None
        if self._blurred and self.options.agnostic_nms:
            self._blur_pass = pipeline.with_options(classes=self._blurred)
            self._blur_pass.nms_options = replace(self._blur_pass.nms_options, is_agnostic=False)
        elif chosen:
            chosen = (*chosen, *self._blurred)
        self.pipeline = pipeline.with_options(classes=chosen)

    def detect_one(self, frame: Frame, thresh: float | None, classes: Sequence[str] | None) -> Detections:
        """Detect in a picture that is none of the job's sources, and goes to none of its outputs. Any thread may."""
        [found] = self.pipeline.with_options(thresh, classes=classes).predict([frame])
        return found if classes else found[np.isin(found.class_id, self._reported)]

    def _prepare(self, outputs: ExitStack) -> None:
        context = self._context
        context.names = self.pipeline.names
        context.reported = self._reported.tolist()
        context.blurred = self._blurred
        if self.options.show:
            self._open_windows(outputs)
        super()._prepare(outputs)
        out = self._prepare_rows(outputs) if self.group.is_main else None
        out, self.pending = self.group.all_gather((out, self.pending if self.group.is_main else Pending([])))[0]
        self._saver = Saver(context, out)
        if self.group.is_main and not context.is_resumed:
            for sink in self._saver.sinks:
                sink.check()
        self.group.all_gather(None)  # nobody saves before the checks have passed
        outputs.enter_context(self._saver)

    def _open_windows(self, outputs: ExitStack) -> None:
        """Each camera has a window, and the files share one. A picture stays until a key is pressed."""
        if not (windows := Windows.open(on_close=self.stop)):
            raise DarknetError(
                f"{option('show')} needs a display and an OpenCV that is not headless; "
                "`darknet-py serve` shows the results in a browser"
            )
        outputs.callback(windows.close)

        def show(found: Detections, draw: Callable[[], Pixels]) -> None:
            frame = frame_of(found)
            windows.show(draw(), str(found.source), -1 if frame.lane is None else frame.lane, waits=frame.is_still)

        self.viewers.append(show)

    def _prepare_rows(self, outputs: ExitStack) -> str | None:
        """Make the sinks of rows, and find what a resumed run has left to do. Return where annotated copies go."""
        options, context = self.options, self._context
        lines = None if options.jsonl is None else self._lines_sink(outputs)
        out = None
        if not options.no_save:
            out = options.out or (self._journal and self._journal.earlier_folder()) or default_folder(context)
        if self._journal is not None:
            settings = settings_of(self._model, self.pipeline, context, out)
            self.pending = self._journal.pending(self.pending.items, settings)
            context.pending = self.pending.items
            context.earlier_rows = self._journal.earlier_rows
        if options.save_labels:
            labels = LABEL_SINKS[options.label_format or "yolo"](context)
            labels.check()
            self._row_sinks.append(labels)
        if options.csv is not None:
            self._row_sinks.append(CsvSink(context))
        if lines is not None:
            self._row_sinks.append(lines)  # last, as they record what is done
        return out

    def _lines_sink(self, outputs: ExitStack) -> JsonLinesSink:
        """There is no journal of a camera, nor on stdout or a pipe, which cannot be read again."""
        path = as_path(str(self.options.jsonl))
        if is_special(path) and self.options.resume:
            raise DarknetError(f"{path} is no ordinary file, so it cannot be resumed")
        if self.options.jsonl == STDOUT or is_special(path) or self.items.live:
            return JsonLinesSink(self._context)
        outputs.enter_context(writing_alone(path))
        self._journal = outputs.enter_context(closing(Journal(self._context)))
        return self._journal

    def _results(self, on_error: OnError) -> Iterable[Detections]:
        """The result for each picture or frame that has no row yet, from whichever process has it."""
        last_frames = self.group.share(self.pending.last_frames)

        def is_new(frame: Frame) -> bool:
            return frame.number is None or frame.item >= len(last_frames) or frame.number > last_frames[frame.item]

        frames = self._frames(on_error)
        needs_earlier_frames = not self.options.no_save or self.pipeline.graph.recurrent
        if not needs_earlier_frames:  # as a saved video does, and a network with a state
            frames = filter(is_new, frames)
        results = self.pipeline.stream_frames(frames)
        if self.options.track:
            results = tracked(results)
        pairs = map(self._split, results)
        results = self._saver.saved(self._viewed(pairs) if self.viewers else pairs)
        results = (found for found in results if is_new(frame_of(found)))
        if self.group.world_size == 1:
            return results
        return chain.from_iterable(self.group.in_order(_by_item(map(without_pixels, results))))

    def _split(self, found: Detections) -> tuple[Detections, Floats | None]:
        """The detections to report, and any boxes to blur."""
        reported = found[np.isin(found.class_id, self._reported)]
        if not self._blurred:
            return reported, None
        if self._blur_pass:
            [found] = self._blur_pass.predict([frame_of(found)])
        return reported, found.xyxy[np.isin(found.class_id, self._blurred)]

    def _viewed(self, pairs: Iterable[tuple[Detections, Floats | None]]) -> Iterator[tuple[Detections, Floats | None]]:
        """Give each result to the viewers once the outputs have it. For their sake, a video plays at its own speed."""
        due = 0.0
        for found, to_blur in pairs:
            yield found, to_blur
            frame = frame_of(found)
            if frame.rate and not frame.is_live:
                self.playback.stop.wait(due - time.monotonic())
                due = max(due, time.monotonic() - 1 / frame.rate) + 1 / frame.rate
            for viewer in self.viewers:
                viewer(found, partial(self._drawn, found, to_blur))
            if self.playback.stop.is_set():
                return

    def _drawn(self, found: Detections, to_blur: Floats | None) -> Pixels:
        return annotated(with_blur(found, to_blur), self._blurred)

    def _process(self, *arguments: Any) -> None:
        super()._process(*arguments)
        if self._journal is not None and not self.playback.stop.is_set():
            self._journal.mark_finished()

    def _write(self, result: Detections) -> None:
        super()._write(result)
        self.summary.counts.update(result.name)
        if self._row_sinks:
            row = as_row(result)
            for sink in self._row_sinks:
                sink.add(row)


def _by_item(results: Iterable[Detections]) -> Iterator[list[Detections]]:
    """A list for each item, which is empty for one that failed."""
    expected = 0
    for item, group in groupby(results, lambda found: frame_of(found).item):
        yield from [[]] * (item - expected)
        yield list(group)
        expected = item + 1
