"""The commands `classify` and `demo`."""

from pathlib import Path
from typing import Any

import click

from ..base.types import Size
from ..engines.options import InferenceOptions
from ..model.model import open_trained_model
from . import console, options
from .detect import detect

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
