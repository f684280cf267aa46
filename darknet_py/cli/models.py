"""The commands that are about a model's files: `info`, `check`, `download`, `convert`, `verify` and `bench`."""

import json
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from ..base.errors import DarknetError, counted
from ..base.files import as_path
from ..base.ledger import Outputs, marked_by
from ..base.outputs import write_text
from ..base.types import Size
from ..engines.choice import ENGINES
from ..model.catalogue import PUBLISHED
from ..model.model import describe_graph, describe_weights, open_model
from ..reports.page import page_path
from . import console, options
from .help import command, heading

_TIMINGS = marked_by(rb'\A\[\s+{\s+"(engine|layers?)": ')
_DEFAULT_ENGINES = ", ".join(name for name, spec in ENGINES.items() if spec.is_automatic)


@command("yolov4-tiny", "my.cfg my.weights")
@options.model_then("", None, most=0, needs_weights=False)
@options.size
def info(cfg: str, weights: str | None, size: Size | None) -> None:
    """Show a model's layers, and what its weights' header says."""
    model = open_model(cfg, weights, size)
    console.say("\n".join(describe_graph(model.graph)))
    for line in describe_weights(model.weights, model.graph):
        console.say(line)


@command("my.cfg my.weights", "my.cfg obj.data --report data.html")
@click.argument("files", nargs=-1, required=True, metavar="FILE...")
@options.report
@options.force
@options.pixels
def check(files: tuple[str, ...], report: str | None, force: bool, pixels: str) -> None:
    """List every problem in a model's files or a data set.

    A FILE is a cfg, its weights, a .names or .data file, or a data set's folder.
    """
    from ..data.check import check_files

    page = None if report is None else page_path(report, force)
    found, datasets = check_files(files, pixels)
    errors = found.stopping("loading", "decoding", "detection")
    problems = found.merged()
    for problem in problems:
        console.say(f"{'error' if problem in errors else 'warning'}: {problem}")
    counts = counted(len(errors), "error"), counted(len(problems) - len(errors), "warning")
    console.say(", ".join(counts) if problems else "no problems found")
    if page:
        from ..training.data_report import write_report

        if len(datasets) != 1:
            raise DarknetError("--report shows a data set, so give one .data file")
        write_report(page, datasets[0], found, errors)
        console.note(f"saved {page}")
    sys.exit(1 if errors else 0)


@command("yolov4-tiny", epilog="NAME is one of: " + ", ".join(name.removesuffix(".weights") for name in PUBLISHED))
@click.argument("name")
@click.option("--to", metavar="DIR", help="Where to save it.  [default: weights/ if that exists, else here]")
def download(name: str, to: str | None) -> None:
    """Fetch a published model's weights. They are checked against their checksum."""
    from ..model.download import download, find_published

    entry = find_published(name)
    folder = as_path(to or ("weights" if Path("weights").is_dir() else "."))
    with console.progress_bar(desc=entry.name, unit="B", unit_scale=True) as bar:

        def show(done: int, total: int | None) -> None:
            bar.total = total
            bar.update(done - bar.n)

        path = download(entry, folder, show)
    console.say(str(path))


@command("my.cfg my.weights my.onnx", "my.cfg my.weights my.py")
@options.model_then("OUT", "out", least=1, most=1)
@options.force
@options.names
@click.option("--layers", type=click.IntRange(min=1), metavar="N", help="Keep the first N, as C's `partial` does.")
@click.option("--dialect", metavar="NAME", help="Translate from a PyTorch port or a fork, such as scaled-yolov4.")
@click.option("--target", default="host", show_default=True, help="For .o: host, avx2, avx512 or aarch64.")
@heading("The exported model's input")
@options.size
@options.letterbox
@click.option("--dynamic-batch", is_flag=True, help="Take any batch size.")
@click.option("--dynamic-size", is_flag=True, help="Take any height and width that the graph allows.")
@heading("Its output")
@click.option("--raw", is_flag=True, help="Give what the heads receive, undecoded.")
@click.option("--layout", metavar="NAME", help="One ONNX output, for opencv, yolov8, deepstream or with nms.")
@click.option("--thresh", type=options.FRACTION, default=0.25, show_default=True, help="For --layout nms.")
@click.option("--nms", type=options.FRACTION, default=0.45, show_default=True, help="For --layout nms.")
@heading("Its arithmetic")
@click.option("--opset", type=click.IntRange(min=1), help="The ONNX opset, from 13.  [default: 18; 13 for deepstream]")
@click.option("--precision", metavar="NAME", default="fp32", show_default=True, help="fp32, fp16 or int8.")
@options.calibrate
@options.pixels
def convert(cfg: str, weights: str | None, out: tuple[str], **settings: Any) -> None:
    """Write a model as ONNX, as PyTorch or as a C library.

    OUT ends in .onnx, .pt2, .py, .safetensors, .weights, or .o for C. The result is run, and compared with the model.
    """
    from ..conversion.convert import convert

    console.say(str(convert(cfg, weights, out=out[0], **settings)))


@command("my.cfg my.weights photo.jpg --darknet ./darknet")
@options.model_then("[IMAGE...]", "images")
@click.option("--darknet", metavar="PATH", help="Your C Darknet: its library, its executable or their folder.")
@click.option("--against", metavar="FILE", help="A recording from --save, in place of --darknet.")
@click.option("--save", metavar="FILE", help="Record C's side.")
@options.json
@click.option(
    "--timeout", type=click.FloatRange(min=0), default=600, show_default=True, help="Seconds for each picture."
)
@options.inference
def verify(cfg: str, weights: str | None, images: tuple[str, ...], json_file: str | None, **settings: Any) -> None:
    """Compare a model with C Darknet, layer by layer. With no IMAGE, a seeded picture is used."""
    if (settings["darknet"] is None) == (settings["against"] is None):
        raise click.UsageError("give either --darknet or --against")
    from ..verification.report import as_json
    from ..verification.verify import verify

    result = verify(cfg, weights, images or None, json=None if json_file == "-" else json_file, **settings)
    console.say(json.dumps(as_json(result), indent=1) if json_file == "-" else str(result))
    sys.exit(0 if result.ok else 1)


@command("my.cfg my.weights --engine native", "yolov4-tiny --per-layer")
@options.model_then("", None, most=0, needs_weights=False)
@heading("What to time")
@click.option("--image", metavar="FILE", help="The picture to time.  [default: a seeded one of 768x576]")
@click.option("--engine", metavar="NAME", help=f"Only this one.  [default: {_DEFAULT_ENGINES}]")
@click.option("--precision", metavar="NAME", help="Only this one.")
@click.option("--batch", type=click.IntRange(1, 1024), default=1, show_default=True, help="Pictures at a time.")
@click.option("--seconds", type=click.FloatRange(min=0), default=2, show_default=True, help="For each row.")
@click.option("--per-layer", is_flag=True, help="Time each layer in the engine native, against the processor's peak.")
@heading("Outputs")
@options.json
@heading("Running the model")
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
    outputs = Outputs("json", None)
    path = None if json_file is None or json_file == "-" else outputs.report_path(json_file, _TIMINGS)
    measure: Any = bench_layers if per_layer else bench
    as_lines = layer_table if per_layer else table
    timings = measure(model, BenchOptions(**settings))
    as_json = json.dumps([asdict(timing) for timing in timings], indent=1)
    console.say(as_json if json_file == "-" else "\n".join(as_lines(timings)))
    if path:
        write_text(path, as_json + "\n")
        outputs.record(path)
