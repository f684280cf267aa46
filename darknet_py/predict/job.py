"""A job runs a model over many sources, and hands each result to its sinks. It is the work of `detect` and `classify`.

    sources -> items -> frames -> detections -> track ids -> saved pixels -> JSON, labels, CSV -> JSON Lines
               items.py           pipeline.py   tracking.py  saving.py       sinks.py             resuming.py

A job prints nothing. It reports through the callbacks of `run`, its `summary` and the log. Under torchrun, each process
detects and saves pixels for its share of the items, and the main one writes the rest.
"""

import os
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from itertools import chain, groupby
from pathlib import Path
from typing import Any, Generic

import numpy as np

from ..base.errors import DarknetError, counted, log, muting, option
from ..base.files import StrPath, as_path, is_special
from ..base.machine import require
from ..base.process_group import current_group
from ..base.types import Floats
from ..media.pictures import Frame, Playback
from ..media.sources import Named, OnError, as_item, frames_of_items, is_video
from ..model.classes import typed_class_numbers
from ..model.model import open_trained_model
from .items import Items
from .options import STDOUT, JobOptions, OptionError
from .pipeline import ClassificationPipeline, DetectionPipeline, Pipeline, Result
from .prelabels import LABEL_SINKS
from .results import Classifications, Detections, frame_of, is_shown, without_pixels
from .resuming import Journal, Pending, settings_of
from .saving import Saver
from .sinks import CsvSink, JsonLinesSink, JsonSink, Row, Sink, as_row
from .tracking import tracked


@dataclass
class Summary:
    """What a job has done so far. Under torchrun, only the main process has it all."""

    pictures: int = 0
    seconds: float = 0
    counts: Counter[str] = field(default_factory=Counter)  # the objects, by class name
    errors: list[str] = field(default_factory=list)  # one for each source that failed


class Job(Generic[Result]):
    """What the two kinds of job share. Making one opens the model and finds the items, and `run` does the work."""

    pipeline: Pipeline[Result]

    def __init__(self, cfg: StrPath, weights: StrPath | None, sources: Sequence[str], options: JobOptions) -> None:
        self.options = options
        self.summary = Summary()
        self.group = current_group()
        with muting(not self.group.is_main):
            self.items = Items(sources, [cfg, weights, options.names], options)
            self._model = open_trained_model(cfg, weights, options.size)
        self._pending = Pending(self.items.shard(*options.shard) if options.shard else self.items.all)
        self._sinks: list[Sink[Any]] = []  # those that take the result itself
        self._is_stopped = False

    def run(
        self, on_start: Callable[[Sequence[Named]], object], on_result: Callable[[Result], object], on_error: OnError
    ) -> Summary:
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
        if not self.items.all:  # a mistyped source must not empty the last run's files
            return self.summary
        with ExitStack() as outputs:
            try:
                self._open(outputs)
                on_start(self._pending.items)
                self._process(self._results(fail), on_result)
            except BaseException as error:
                if self.summary.pictures and not isinstance(error, OSError):
                    outputs.close()
                raise
        self.summary.errors = list(chain.from_iterable(self.group.all_gather(self.summary.errors)))
        return self.summary

    def stop(self) -> None:
        """End the job after the present result. It then counts as unfinished."""
        self._is_stopped = True

    def _open(self, outputs: ExitStack) -> None:
        """Open the sinks, which `outputs` closes."""
        if self.options.json is not None and self.group.is_main:
            self._sinks.append(outputs.enter_context(JsonSink(self._report_path(self.options.json, "json"))))

    def _results(self, on_error: OnError) -> Iterable[Result]:
        raise NotImplementedError

    def _process(self, results: Iterable[Result], on_result: Callable[[Result], object]) -> None:
        started = time.perf_counter()
        for result in results:
            self.summary.pictures += 1
            self._write(result)
            self.summary.seconds = time.perf_counter() - started
            if self.group.is_main:
                on_result(result)
            if self._is_stopped:
                break

    def _write(self, result: Result) -> None:
        for sink in self._sinks:
            sink.add(result)

    def _frames(self, on_error: OnError) -> Iterator[Frame]:
        """Each picture or frame of this process's share of the items."""
        items = self.group.share(self._pending.items)
        may_wait = any(not isinstance(item, str) or is_special(item) for item in items)
        ahead = 0 if may_wait else self.pipeline.engine.batch  # a signal ends a wait only in the main thread
        playback = Playback(self.options.every, self.options.latest, self.options.reconnect)
        return frames_of_items(map(as_item, items), self.pipeline.reading, on_error, ahead, playback)

    def _report_path(self, given: str, keyword: str) -> Path | None:
        """The checked path of a file of rows, or None for stdout."""
        return None if given == STDOUT else self.items.report_path(given, keyword)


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

    def __init__(self, cfg: StrPath, weights: StrPath | None, sources: Sequence[str], options: JobOptions) -> None:
        if options.save_crops and os.path.realpath(options.save_crops) in map(os.path.realpath, sources):
            raise OptionError(f"{option('save_crops')} needs a folder of its own, or the next run would crop the crops")
        super().__init__(cfg, weights, sources, options)
        self._require_possible()
        with muting(not self.group.is_main):
            every_class = replace(options, classes=None, hints_at_tiles=self.group.is_main)
            self._choose_classes(DetectionPipeline(self._model, options.names, options, every_class))
        self._row_sinks: list[Sink[Row]] = []
        self._journal: Journal | None = None

    def _require_possible(self) -> None:
        options, items = self.options, self.items
        is_shared = self.group.world_size > 1
        if options.track:
            require("track", option("track"))
        if items.live and (options.resume or is_shared):
            raise DarknetError(f"{items.live[0]} has no end, so it can be neither resumed nor shared out by torchrun")
        if options.reconnect and items.live and items.live[0] is not items.all[-1]:
            raise DarknetError(
                f"with {option('reconnect')}, {items.live[0]} never ends, so the next source needs a run of its own"
            )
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
        chosen = None if classes is None else typed_class_numbers(map(str, classes), names)
        self._reported = np.array([number for number in chosen or range(len(names)) if is_shown(names[number])])
        self._blurred = typed_class_numbers(blur, names) if blur else ()
        self._blur_pass = None
        if self._blurred and self.options.agnostic_nms:
            self._blur_pass = pipeline.with_options(classes=self._blurred)
            self._blur_pass.nms_options = replace(self._blur_pass.nms_options, is_agnostic=False)
        elif chosen:
            chosen = (*chosen, *self._blurred)
        self.pipeline = pipeline.with_options(classes=chosen)

    def _open(self, outputs: ExitStack) -> None:
        super()._open(outputs)
        self._saver = Saver(self.items, self.options, self._blurred)
        if self.group.is_main:
            self._open_journal(outputs)
            if self._saver.annotated is not None:
                self._saver.annotated.require_writable(self._pending.items)
            self._open_row_sinks(outputs)
        self._pending = self.group.all_gather(self._pending if self.group.is_main else Pending([]))[0]
        outputs.enter_context(self._saver)

    def _open_journal(self, outputs: ExitStack) -> None:
        """Find what a resumed run has left to do. There is no journal on stdout or a pipe, which cannot be reread."""
        options = self.options
        path = None if options.jsonl is None else self._report_path(options.jsonl, "jsonl")
        if path and is_special(path) and options.resume:
            raise DarknetError(f"{path} is no ordinary file, so it cannot be resumed")
        if path is None or is_special(path):
            return
        settings = settings_of(self._model, self.pipeline, options, self.items)
        self._journal = outputs.enter_context(Journal(path, settings, resume=options.resume))
        if self._journal.is_resumed:
            total = len(self._pending.items)
            self._pending = self._journal.pending(self._pending.items, options.every)
            log.info("resuming: %d of %s are done", total - len(self._pending.items), counted(total, "source"))

    def _open_row_sinks(self, outputs: ExitStack) -> None:
        """JSON Lines come last, as they record what is done."""
        options, journal = self.options, self._journal

        def earlier_rows() -> Iterable[Row]:
            return () if journal is None else journal.earlier_rows()

        def add(sink: Sink[Row]) -> None:
            self._row_sinks.append(outputs.enter_context(sink))

        csv_path = None if options.csv is None else self._report_path(options.csv, "csv")  # before a label is written
        if options.save_labels:
            sink_class = LABEL_SINKS[options.label_format or "yolo"]
            folder = as_path(options.save_labels)
            add(sink_class(folder, self.items, self.pipeline.names, options.shard, earlier_rows()))
        if options.csv is not None:
            add(CsvSink(csv_path, options.track, earlier_rows()))
        if journal is not None:
            journal.start()
            self._row_sinks.append(journal)
        elif options.jsonl is not None:
            add(JsonLinesSink(self._report_path(options.jsonl, "jsonl")))

    def _results(self, on_error: OnError) -> Iterable[Detections]:
        """The result for each picture or frame that has no row yet, from whichever process has it."""
        last_frames = self.group.share(self._pending.last_frames)

        def is_new(frame: Frame) -> bool:
            return frame.number is None or frame.item >= len(last_frames) or frame.number > last_frames[frame.item]

        frames = self._frames(on_error)
        needs_earlier_frames = self.options.folder is not None or self.pipeline.graph.recurrent
        if not needs_earlier_frames:  # as a saved video does, and a network with a state
            frames = filter(is_new, frames)
        results = self.pipeline.stream_frames(frames)
        if self.options.track:
            results = tracked(results)
        results = self._saver.saved(map(self._split, results))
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

    def _process(self, results: Iterable[Detections], on_result: Callable[[Detections], object]) -> None:
        super()._process(results, on_result)
        if self._journal is not None and not self._is_stopped and not self.items.live:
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
