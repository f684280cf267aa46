"""The commands `convert` and `verify`."""

import json
import sys
from typing import Any

import click

from . import console, options


@click.command()
@options.model_then("OUT", "out", least=1, most=1)
@click.option("--force", is_flag=True, help="Replace a different cfg, weights or .py file that is in the way.")
@options.names
@options.size
@options.letterbox
@click.option("--dynamic-batch", is_flag=True, help="Take any batch size.")
@click.option("--dynamic-size", is_flag=True, help="Take any height and width that the graph allows.")
@click.option("--raw", is_flag=True, help="Give what the heads receive, undecoded.")
@click.option("--precision", default="fp32", show_default=True, help="fp32, fp16 or int8.")
@options.calibrate
@options.pixels
@click.option("--opset", type=click.IntRange(min=1), help="The ONNX opset, from 13.  [default: 18; 13 for deepstream]")
@click.option("--layout", help="One ONNX output, for opencv, yolov8, deepstream or with nms.")
@click.option("--thresh", type=options.FRACTION, default=0.25, show_default=True, help="For --layout nms.")
@click.option("--nms", type=options.FRACTION, default=0.45, show_default=True, help="For --layout nms.")
@click.option(
    "--layers", type=click.IntRange(min=1), metavar="N", help="Keep the first N layers, as C's `partial` does."
)
@click.option("--target", default="host", show_default=True, help="For .o: host, avx2, avx512 or aarch64.")
@click.option(
    "--dialect", metavar="NAME", help="Translate a model from a PyTorch port or a fork; see docs/dialects.md."
)
def convert(cfg: str, weights: str | None, out: tuple[str], **settings: Any) -> None:
    """Write a model as .onnx, .o for C, .pt2, .safetensors, .py or .weights, and prove the result."""
    from ..conversion.convert import convert

    console.say(str(convert(cfg, weights, out=out[0], **settings)))


@click.command()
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
