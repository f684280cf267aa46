"""The work of `detect`. Frames become detections, then saved pixels, and then the lines and rows that report them."""

import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, groupby
from typing import NamedTuple

from ..base.errors import DarknetError, muting
from ..base.extras import require
from ..base.process_group import ProcessGroup
from ..engines.spec import InferenceOptions
from ..media.pictures import Frame
from ..media.playback import Playback
from ..media.sources import is_video
from ..model.classes import typed_class_numbers
from ..model.model import Model
from ..predict.options import DetectionOptions
from ..predict.pipeline import DetectionPipeline
from ..predict.results import Detections, frame_of
from ..predict.rows import Journal, Row, Settings
from ..predict.tracking import tracked
from . import console
from .items import Items
from .job import Job
from .layouts import Entry, detection_entry, detection_lines, detection_row, is_shown
from .request import Request
from .resuming import Remainder, remainder, settings_of
from .row_outputs import RowOutputs
from .saving import Blurring, Saver
from .summary import Summary

_FITS = {  # a model that was trained the other way finds less, and nothing else would show why
    "stretch": "pictures are stretched to {}x{}; --letterbox keeps their proportions",
    "letterbox": "pictures are letterboxed to {}x{}",
}


class _Report(NamedTuple):
    """One result as plain data, which is what processes send each other."""

    item: int
    text: str
    entry: Entry | None
    row: Row


def run_detect(
    group: ProcessGroup,
    items: Items,
    model: Model,
    names: str | None,
    inference: InferenceOptions,
    detection: DetectionOptions,
    request: Request,
) -> None:
    _require_possible(request, items, group)
    with muting(not group.is_main):
        detector = DetectionPipeline(model, names, inference, replace(detection, classes=None))
    chosen = None if detection.classes is None else typed_class_numbers(map(str, detection.classes), detector.names)
    blurs = typed_class_numbers(request.blur, detector.names) if request.blur else ()
    detector, blurring = _with_blurring(detector, chosen, blurs)
    reported = [number for number in chosen or range(len(detector.names)) if is_shown(detector.names[number])]
    if group.is_main:
        console.note(_FITS[detector.fit].format(*detector.graph.size))

    with Job(items, request.json_file, writes_files=request.writes_files) as job:
        if not items.all:
            return  # a mistyped source must not empty the last run's files
        summary = job.enter(Summary(is_said=group.is_main))
        left, journal, outputs = Remainder(items.shard(*request.shard) if request.shard else items.all), None, None
        saver = Saver(items, request, reported, blurring)
        if group.is_main:
            journal = _open_journal(
                job, request, lambda: settings_of(model, detector, inference, detection, request, items)
            )
            if journal and journal.resumes:
                total, left = len(left.items), remainder(left.items, journal, request.every)
                console.note(f"resuming: {total - len(left.items)} of {console.counted(total, 'source')} are done")
            saver.require_writable(left.items)
            outputs = RowOutputs(job, request, detector.names, journal)
        left = group.all_gather(left if group.is_main else Remainder([]))[0]

        summary.start_the_clock()
        reports = _reports(job, detector, job.enter(saver), left, request)
        for report in job.with_progress(reports, left.items, request.every):
            job.report(report.text, report.entry)
            summary.add(report.row)
            if outputs:
                outputs.add(report.row)
        if journal and not job.is_cut_short and not items.live:
            journal.finish()


def _with_blurring(
    detector: DetectionPipeline, chosen: Sequence[int] | None, blurs: Sequence[int]
) -> tuple[DetectionPipeline, Blurring]:
    """The pipeline for the `chosen` classes, and how the boxes to blur are found.

    One pass finds both, unless classes suppress each other: then a motorbike would leave its rider sharp.
    """
    if not (blurs and detector.nms_options.is_agnostic):
        return detector.with_options(classes=chosen and (*chosen, *blurs)), Blurring(blurs)
    finder = detector.with_options(classes=blurs)
    finder.nms_options = replace(finder.nms_options, is_agnostic=False)
    return detector.with_options(classes=chosen), Blurring(blurs, lambda found: finder.predict([frame_of(found)])[0])


def _require_possible(request: Request, items: Items, group: ProcessGroup) -> None:
    if request.track:
        require("track", "--track")
    if items.live and (request.resume or group.world_size > 1):
        raise DarknetError(f"{items.live[0]} has no end, so it can be neither resumed nor shared out by torchrun")
    if request.reconnect and items.live and items.live[0] is not items.all[-1]:
        raise DarknetError(f"with --reconnect, {items.live[0]} never ends, so the next source needs a run of its own")
    if request.track and (request.shard or group.world_size > 1) and not all(map(is_video, items.files)):
        raise DarknetError("--track needs all of a run of pictures, so they cannot be shared out; videos can")
    if request.save_crops:
        items.require_distinct_stems("--save-crops")
    elif request.save_labels:
        items.require_distinct_stems("--save-labels")


def _open_journal(job: Job, request: Request, settings: Callable[[], Settings]) -> Journal | None:
    """There is none for stdout or a pipe, which cannot be read back."""
    if request.jsonl in (None, "-"):
        return None
    path = job.report_path(str(request.jsonl), "--jsonl")
    if os.path.exists(path) and not os.path.isfile(path):
        if request.resume:
            raise DarknetError(f"{path} is no ordinary file, so it cannot be resumed")
        return None
    return job.enter(Journal(path, settings(), resumes=request.resume))


def _reports(
    job: Job, detector: DetectionPipeline, saver: Saver, left: Remainder, request: Request
) -> Iterator[_Report]:
    """The report for each picture or frame that has no row yet, from whichever process has it."""

    last_frames = job.group.share(left.last_frames)

    def is_new(frame: Frame) -> bool:
        return frame.number is None or frame.item >= len(last_frames) or frame.number > last_frames[frame.item]

    frames = job.frames(
        detector, job.group.share(left.items), Playback(request.every, request.latest, request.reconnect)
    )
    if request.folder is None and not detector.graph.recurrent:  # a saved video, or a state, needs the earlier frames
        frames = filter(is_new, frames)
    results = detector.stream_frames(frames)
    results = saver.saved(tracked(results) if request.track else results)
    own = (_report(found, request) for found in results if is_new(frame_of(found)))
    return own if job.group.world_size == 1 else chain.from_iterable(job.group.in_order(_by_item(own)))


def _report(found: Detections, request: Request) -> _Report:
    """On a terminal, the progress bar stands in for a video's empty frames."""
    is_printed = request.prints_results and (len(found) or found.frame is None or not sys.stdout.isatty())
    text = "\n".join(detection_lines(found)) if is_printed else ""
    entry = None if request.json_file is None else detection_entry(found)
    return _Report(frame_of(found).item, text, entry, detection_row(found))


def _by_item(reports: Iterable[_Report]) -> Iterator[list[_Report]]:
    """A list for each item, which is empty for one that failed."""
    expected = 0
    for item, group in groupby(reports, lambda report: report.item):
        yield from [[]] * (item - expected)
        yield list(group)
        expected = item + 1
