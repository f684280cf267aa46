"""The command `detect`: its options. The work is in detecting.py, which `--help` need not import.

The commands `classify` and `demo`.
"""

import os
import re
from dataclasses import fields
from pathlib import Path
from typing import Any

import click

from ..base.errors import muting
from ..base.files import natural_order
from ..base.types import Size
from ..engines.spec import InferenceOptions
from ..model.model import open_trained_model
from ..predict.options import DetectionOptions, Tile
from ..predict.prelabels import LABEL_FORMATS
from . import console, options
from .c_style.commands import WithCFlags
from .request import Request


def _read_class_thresh(text: str) -> tuple[str, float]:
    if re.search(r"=[\s0-9.]+,", text):
        raise ValueError(f"{text!r} has several classes; repeat the option for each")
    if not (match := re.fullmatch(r"(.+)=\s*([0-9]*\.?[0-9]+)\s*", text)):
        raise ValueError(f"{text!r} is not a class and its threshold, such as person=0.6")
    return match[1].strip(), float(match[2])


def _read_tile(text: str) -> Tile:
    return "auto" if text == "auto" else options.read_size(text)


def _read_shard(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"([0-9]{1,9})/([0-9]{1,9})", text)) or int(match[1]) >= int(match[2]):
        raise ValueError(f"{text!r} is not a shard such as 0/4; they count from 0, so the last of 4 is 3/4")
    return int(match[1]), int(match[2])


def _share(flag: str, default: float, text: str) -> Any:
    return click.option(flag, type=options.FRACTION, metavar="F", default=default, show_default=True, help=text)


_finding = options.together(
    _share("--thresh", 0.25, "The score to exceed."),
    _share("--nms", 0.45, "The overlap that suppresses; 0 is off."),
    click.option(
        "--hier", type=options.FRACTION, metavar="F", help="Descend a WordTree while the path stays above this."
    ),
    click.option("--classes", multiple=True, metavar="A,B", help="Keep only these, by name or number."),
    click.option(
        "--class-thresh", multiple=True, type=_read_class_thresh, metavar="NAME=T", help="A class's own threshold."
    ),
    click.option("--agnostic-nms", is_flag=True, help="Let boxes of different classes suppress each other."),
    click.option("--tile", type=_read_tile, metavar="WxH|auto", help="Also look at a large picture in tiles."),
    _share("--overlap", 0.2, "The share of their sides that tiles have in common."),
)
_video = options.together(
    click.option("--track", is_flag=True, help="Give each object a lasting id."),
    click.option("--every", type=click.IntRange(min=1), default=1, metavar="N", help="Take one in N frames of video."),
    click.option("--latest", is_flag=True, help="Skip to the newest frame of a camera or a stream."),
    click.option("--reconnect", is_flag=True, help="Wait for a camera or a stream that has dropped."),
)
_outputs = options.together(
    click.option("--out", metavar="DIR", help="Where annotated pictures and video go.  [default: predictions]"),
    click.option("--no-save", is_flag=True, help="Write no annotated pictures or video."),
    click.option("--quiet", is_flag=True, help="Print no lines for each picture."),
    options.json,
    click.option("--jsonl", metavar="FILE", help="Write a line of JSON for each picture; - is stdout."),
    click.option("--csv", metavar="FILE", help="Write a row for each object; - is stdout."),
    click.option("--save-labels", metavar="DIR", help="Write labels to correct. None is ever replaced."),
    click.option("--label-format", type=click.Choice(list(LABEL_FORMATS)), help="Their format.  [default: yolo]"),
    click.option("--save-crops", metavar="DIR", help="Write each object's picture, in a folder for its class."),
    click.option("--blur", multiple=True, metavar="A,B", help="Blur these classes in all that is saved."),
)
_batches = options.together(
    click.option("--resume", is_flag=True, help="Skip what the --jsonl file holds already."),
    click.option("--shard", type=_read_shard, metavar="I/N", help="Do part I, from 0, of N parts of the sources."),
)


@click.command(cls=WithCFlags)
@options.model_and_sources
@options.names
@_finding
@_video
@_outputs
@_batches
@options.inference
@options.pixels
def detect(
    cfg: str, weights: str | None, sources: tuple[str, ...], names: str | None, size: Size | None, **given: Any
) -> None:
    """Find objects in pictures, folders, globs, .txt lists, videos, cameras (0, 1, ...) and stream URLs."""

    def options_of(kind: Any) -> dict[str, Any]:
        return {field.name: given[field.name] for field in fields(kind) if field.name in given}

    request = Request(**options_of(Request))
    if given["tile"] is None and given["overlap"] != DetectionOptions.overlap:
        raise click.UsageError("--overlap is for --tile")
    if request.save_crops and os.path.realpath(request.save_crops) in map(os.path.realpath, sources):
        raise click.UsageError("--save-crops needs a folder of its own, or the next run would crop the crops")
    if request.track and list(sources) == sorted(sources):  # as a shell expands *.jpg, with frame10 before frame2
        sources = tuple(sorted(sources, key=natural_order))
    from ..base.process_group import sharing_pictures
    from .detecting import run_detect
    from .items import Items

    with sharing_pictures() as group:
        given["device"] = options.device_of_this_process(group, given["device"], given["engine"])
        given |= {"classes": given["classes"] or None, "class_thresh": dict(given["class_thresh"])}
        with muting(not group.is_main):
            items = Items(sources, [cfg, weights, names], [request.folder, request.save_crops], request.save_labels)
            model = open_trained_model(cfg, weights, size)
        detection = DetectionOptions(**options_of(DetectionOptions), hints_at_tiles=group.is_main)
        run_detect(group, items, model, names, InferenceOptions(**options_of(InferenceOptions)), detection, request)


_DEMO = Path(__file__).parent.parent / "_demo"


@click.command()
@options.model_and_sources
@options.names
@click.option("--top", type=click.IntRange(min=1), default=5, show_default=True, help="How many classes to give.")
@options.json
@options.inference
@options.pixels
def classify(
    cfg: str,
    weights: str | None,
    sources: tuple[str, ...],
    names: str | None,
    size: Size | None,
    top: int,
    json_file: str | None,
    **inference: Any,
) -> None:
    """Give the likeliest classes of each picture. Sources are as for detect."""
    from ..predict.pipeline import ClassificationPipeline
    from .items import Items
    from .job import Job
    from .layouts import classification_entry, classification_lines

    items = Items(sources, [cfg, weights, names])
    classifier = ClassificationPipeline(open_trained_model(cfg, weights, size), names, InferenceOptions(**inference))
    with Job(items, json_file) as job:
        for ranked in job.with_progress(classifier.stream_frames(job.frames(classifier, items.all)), items.all):
            job.report("\n".join(classification_lines(ranked[:top])), classification_entry(ranked[:top]))


@click.command()
@click.option("--out", metavar="DIR", help="Where the annotated picture goes.  [default: predictions]")
@click.pass_context
def demo(context: click.Context, out: str | None) -> None:
    """Run a built-in toy detector on a drawn picture. It needs no download."""
    console.note("This is a demo: the model is a toy that knows only drawn circles, squares and triangles.")
    files = tuple(str(_DEMO / name) for name in ("shapes.cfg", "shapes.weights", "shapes.png"))
    context.invoke(detect, arguments=files, out=out)
