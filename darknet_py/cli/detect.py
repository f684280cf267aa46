"""The commands `detect`, `serve`, `classify` and `demo`. They parse and print, and the work is in predict/job.py."""

import math
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ..base.errors import DarknetError, counted
from ..base.files import natural_order
from ..base.machine import require
from ..base.process_group import sharing_pictures
from ..predict.options import STDOUT, JobOptions, OptionError
from . import console, options
from .c_commands import WithCFlags
from .help import command, heading

if TYPE_CHECKING:  # these import OpenCV, which `--help` does without
    from ..media.sources import Named
    from ..predict.job import DetectionRun, DetectJob, Job
    from ..predict.results import Classifications, Detections

_DEMO = Path(__file__).parent.parent / "_demo"
_MOST_VIDEOS_MEASURED = 200  # each has to be opened, just to give the progress bar its end
_FITS = {  # a model that was trained the other way finds less, and nothing else would show why
    "stretch": "pictures are stretched to {}x{}; --letterbox keeps their proportions",
    "letterbox": "pictures are letterboxed to {}x{}",
}


@command("yolov4-tiny photo.jpg", "my.cfg my.weights photos/ street.mp4 --csv found.csv", cls=WithCFlags)
@options.model_and_sources
@options.declared_by(JobOptions)
@heading("Outputs")
@click.option("--quiet", is_flag=True, help="Print no lines for each picture.")
@options.inference
@options.names
@options.pixels
def detect(cfg: str, weights: str | None, sources: Sequence[str], quiet: bool, **given: Any) -> None:
    """Find objects in pictures, video and cameras.

    A SOURCE is a picture, a folder, a glob, a .txt list, a video, a camera's number or a stream's URL.
    """
    if given["track"] and list(sources) == sorted(sources):  # as a shell expands *.jpg, with frame10 before frame2
        sources = sorted(sources, key=natural_order)
    with sharing_pictures() as group:
        given["device"] = options.device_of_this_process(group, given["device"], given["engine"])
        job = _detect_job(cfg, weights, sources, given, quiet or not group.is_main)
        try:
            _run(job, None if quiet else _detection_lines)
        finally:
            if group.is_main and job.summary.seconds:
                remark = " (which counts boxes, not tracks)" if given["track"] and job.summary.counts else ""
                console.note(_summary_line(job.summary) + remark)
    _fail_if_any_source_did(job)


@command("yolov4-tiny", "my.cfg my.weights rtsp://door.local/live street.mp4")
@options.model_then("[SOURCE...]", "sources")
@heading("Listening")
@click.option(
    "--host", default="127.0.0.1", show_default=True, help="Any other address, such as 0.0.0.0, requires a token."
)
@click.option("--port", type=click.IntRange(0, 65535), default=8000, show_default=True, help="0 takes a free one.")
@options.declared_by(
    JobOptions,
    latest=click.option("--latest/--no-latest", default=True, show_default=True, help="Skip to the newest frame."),
    reconnect=click.option("--reconnect/--no-reconnect", default=True, show_default=True, help="Wait for a camera."),
    out=click.option("--out", metavar="DIR", help="Record the cameras, with their boxes, in this folder."),
)
@heading("Outputs")
@click.option("--quiet", is_flag=True, help="Print only the address and any errors.")
@options.inference
@options.names
@options.pixels
def serve(
    cfg: str, weights: str | None, sources: Sequence[str], host: str, port: int, quiet: bool, **given: Any
) -> None:
    """Detect over HTTP, and show cameras live in a browser."""
    require("serve", "serve")
    from ..serving import app
    from ..serving.access import Listener

    def announce() -> None:
        links = [f"open {link}" for link in listener.links()]
        console.say("\n".join([f"listening on {listener.url()}", *links]))

    given["no_save"] = given["no_save"] or given["out"] is None
    listener = Listener(host, port)
    with listener.socket:
        job = _detect_job(cfg, weights, sources, given | {"is_served": True}, quiet)
        if not sources and (job.options.reports or job.options.saves_pixels):
            raise click.UsageError(
                "outputs are for cameras and videos, and none is given; posted pictures are never saved"
            )
        with suppress(KeyboardInterrupt):  # which is how a server is meant to end
            app.serve(job, listener, announce, _print_error)


@command("classifier.cfg classifier.weights photos/ --top 2")
@options.model_and_sources
@click.option("--top", type=click.IntRange(min=1), default=5, show_default=True, help="How many classes to give.")
@options.json
@options.force
@options.inference
@options.names
@options.pixels
def classify(
    cfg: str, weights: str | None, sources: Sequence[str], top: int, json_file: str | None, **given: Any
) -> None:
    """Say what each picture shows, with a classifier. Sources are as for detect."""
    from ..predict.job import ClassifyJob

    job = ClassifyJob(cfg, weights, sources, JobOptions(json=json_file, no_save=True, **given), top)
    _run(job, _classification_lines)
    _fail_if_any_source_did(job)


@command("")
@click.option("--out", metavar="DIR", help="Where the annotated picture goes.  [default: predictions]")
@click.pass_context
def demo(context: click.Context, out: str | None) -> None:
    """Run a built-in toy detector on a drawn picture. It needs no download."""
    console.note("This is a demo: the model is a toy that knows only drawn circles, squares and triangles.")
    files = tuple(str(_DEMO / name) for name in ("shapes.cfg", "shapes.weights", "shapes.png"))
    context.invoke(detect, arguments=files, out=out)


def _detect_job(
    cfg: str, weights: str | None, sources: Sequence[str], given: dict[str, Any], quiet: bool
) -> "DetectJob":
    from ..predict.job import DetectJob

    given["classes"] = given["classes"] or None
    given["class_thresh"] = dict(given["class_thresh"] or ())
    try:
        job = DetectJob(cfg, weights, sources, JobOptions(**given))
    except OptionError as error:
        raise click.UsageError(str(error)) from None
    if not quiet:
        console.note(_FITS[job.pipeline.fit].format(*job.pipeline.graph.size))
    return job


def _run(job: "Job[Any]", lines_of: Callable[[Any], Iterator[str]] | None) -> None:
    """Run a job, and print its errors, each result's lines, and on a terminal its progress."""
    if STDOUT in job.options.reports:
        lines_of = None
    # Once nobody reads stdout, a job goes on only if it has an end, and if files or other processes need it.
    outlives_stdout = (job.options.writes_files or job.group.world_size > 1) and not job.items.live
    bar = None

    def start(items: Sequence["Named"]) -> None:
        nonlocal bar
        if sys.stderr.isatty():
            total = _count_pictures(items, job.options.every)
            bar = None if total == 1 else stack.enter_context(console.progress_bar(total=total, unit=" pictures"))

    def show(result: Any) -> None:
        text = "\n".join(lines_of(result)) if lines_of else ""
        if text:
            console.say(text)
        if bar is not None:
            bar.update()
        if console.is_stdout_lost() and not outlives_stdout:
            job.stop()

    with ExitStack() as stack:
        job.run(on_start=start, on_result=show, on_error=_print_error)


def _print_error(error: DarknetError) -> None:
    console.note(f"error: {error}")


def _fail_if_any_source_did(job: "Job[Any]") -> None:
    """Only the main process fails, or torchrun would end it before its files are whole."""
    if job.summary.errors and job.group.is_main:
        raise DarknetError(f"{counted(len(job.summary.errors), 'source')} failed")


def _count_pictures(items: Sequence["Named"], every: int) -> int | None:
    """The pictures and frames in all, or None if that is not known."""
    from ..media.sources import frame_count, is_video

    videos = [item for item in items if not isinstance(item, str) or is_video(item)]
    if len(videos) > _MOST_VIDEOS_MEASURED or not all(isinstance(video, str) for video in videos):
        return None
    frames = [math.ceil(frame_count(Path(str(video))) / every) for video in videos]
    return len(items) - len(videos) + sum(frames) if all(frames) else None


def _detection_lines(found: "Detections") -> Iterator[str]:
    if not len(found) and found.frame is not None and sys.stdout.isatty():
        return  # the progress bar stands in for a video's empty frames
    yield f"{_title(found)}: {counted(len(found), 'object')}"
    labels = [f"{name} {score:.0%}" for name, score in zip(found.name, found.score, strict=True)]
    if found.track_id is not None:
        labels = [text if id_ < 0 else f"{text} #{id_}" for text, id_ in zip(labels, found.track_id, strict=True)]
    column = max(map(len, labels), default=0)
    for label, (left, top, right, bottom) in zip(labels, found.xyxy.tolist(), strict=True):
        box = f"left {left:z4.0f}  top {top:z4.0f}  width {right - left:4.0f}  height {bottom - top:4.0f}"
        yield f"  {label:{column}}  {box}"


def _classification_lines(ranked: "Classifications") -> Iterator[str]:
    yield _title(ranked)
    yield from (f"  {name}: {score:.6f}" for name, score in zip(ranked.name, ranked.score, strict=True))


def _title(result: "Detections | Classifications") -> str:
    return str(result.source) if result.frame is None else f"{result.source}, frame {result.frame}"


def _summary_line(summary: "DetectionRun") -> str:
    speed = f"{summary.seconds:.1f} s, {summary.pictures / summary.seconds:.1f} pictures a second"
    counts = ", ".join(
        f"{count} of class {name}" if name.isdecimal() else f"{name} {count}"
        for name, count in summary.counts.most_common()
    )
    return f"{counted(summary.pictures, 'picture')} in {speed}: {counts or 'no objects'}"
