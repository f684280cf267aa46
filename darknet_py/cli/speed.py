"""The command `bench`."""

import json
from dataclasses import asdict
from typing import Any

import click

from ..base.types import Size
from ..engines.registry import registered_engines
from ..formats.atomic import atomic
from ..formats.files import as_path
from ..formats.outputs import report_path
from ..model.model import open_model
from . import console, options

_DEFAULT_ENGINES = ", ".join(name for name, spec in registered_engines().items() if spec.priority)


@click.command()
@options.model_then("", None, most=0, needs_weights=False)
@click.option("--image", metavar="FILE", help="The picture to time.  [default: a seeded one of 768x576]")
@click.option("--engine", help=f"Only this one.  [default: {_DEFAULT_ENGINES}]")
@click.option("--precision", help="Only this one.")
@click.option("--batch", type=click.IntRange(1, 1024), default=1, show_default=True)
@click.option("--seconds", type=click.FloatRange(min=0), default=2, show_default=True, help="For each row.")
@click.option("--per-layer", is_flag=True, help="Time each layer in the engine native, against the processor's peak.")
@options.json
@options.calibrate
@options.device
@options.size
@options.letterbox
@options.pixels
def bench(
    cfg: str, weights: str | None, json_file: str | None, size: Size | None, per_layer: bool, **settings: Any
) -> None:
    """Time each engine and precision. Without WEIGHTS, random ones are generated."""
    from ..predict.bench import BenchOptions, bench, bench_layers, layer_table, table

    model = open_model(cfg, weights, size)
    if json_file not in (None, "-"):
        report_path(str(json_file), [settings["image"]], "--json")
    timings: list[Any] = (bench_layers if per_layer else bench)(model, BenchOptions(**settings))
    as_json = json.dumps([asdict(timing) for timing in timings], indent=1)
    console.say(as_json if json_file == "-" else "\n".join((layer_table if per_layer else table)(timings)))
    if json_file not in (None, "-"):
        with atomic(as_path(str(json_file))) as scratch:
            scratch.write_text(as_json + "\n")
