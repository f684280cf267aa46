"""The public `convert`. It writes a model into a scratch folder, checks it there, and only then moves it into place.

The formats themselves are in writers.py.
"""

import filecmp
from collections.abc import Iterable
from dataclasses import dataclass, fields
from pathlib import Path

from ..base.errors import DarknetError
from ..base.files import StrPath, as_path, recording_inputs, translating_os_errors
from ..base.limits import is_as_darknet
from ..base.outputs import require_not_input, scratch_folder
from ..base.types import Size
from ..media.sources import Source, calibration_inputs
from ..model.classes import Names
from ..model.model import Model, open_model
from ..network.load import build
from ..network.resolve import ModelArgument, resolve_model
from . import program as self_check
from .dialect import is_checkpoint, translated
from .job import Check, ConvertOptions, Export
from .ports import OwnCheckpoint
from .writers import FORMATS, Format


@dataclass(frozen=True)
class Conversion:
    """The files that `convert` wrote, and how far the result was from the float32 network in `runtime`."""

    files: tuple[Path, ...]
    runtime: str
    difference: float
    _remark: str = ""  # such as how far int8's detections agree with fp32's

    def __str__(self) -> str:
        lines = (
            f"wrote {' and '.join(map(str, self.files))}",
            f"largest difference in {self.runtime}: {self.difference:.3g}",
        )
        return "\n".join(filter(None, [*lines, self._remark]))


@recording_inputs()
def convert(
    model: ModelArgument,
    weights: StrPath | None = None,
    *,
    out: StrPath,
    force: bool = False,
    names: Names | None = None,
    size: Size | None = None,
    letterbox: bool | None = None,
    dynamic_batch: bool = False,
    dynamic_size: bool = False,
    raw: bool = False,
    precision: str = "fp32",
    calibrate: Source | None = None,
    opset: int | None = None,
    layers: int | None = None,
    target: str = "host",
    layout: str | None = None,
    thresh: float = 0.25,
    nms: float = 0.45,
    dialect: str | None = None,
    pixels: str = "auto",
) -> Conversion:
    """Write a model as .onnx, .o, .pt2, .safetensors, .py or .weights, by the suffix of `out`.

    The options are those of `darknet-py convert`. A result that does not match the network is not written.
    """
    path = as_path(out)
    options = ConvertOptions(
        dynamic_batch, dynamic_size, raw, precision, opset, layers, size, names, letterbox, target, layout, thresh, nms
    )
    file_format = _format_of(path, options)
    if (precision == "int8") != (calibrate is not None) or (precision == "int8" and not file_format.supports_int8):
        raise DarknetError(
            "int8 is for .onnx files, and goes with --calibrate, a folder of pictures like those that it will see"
        )
    if dialect is not None and layers is not None:
        raise DarknetError("a translation may add layers, so translate first, and use --layers on the new files")
    inputs = [model, weights, names]
    require_not_input(path, inputs, "name")
    opened = _open(model, weights, size, dialect)
    if layers is not None:
        opened = opened.for_first_layers(layers)
    network = build(opened)
    fit = opened.graph.fit(letterbox)
    if opened.graph.recurrent and (dynamic_batch or dynamic_size or calibrate is not None):
        raise DarknetError(
            f"{opened.graph.recurrent[0]} carries a state, so it converts only at a fixed size, and not to int8"
        )
    if dynamic_size:
        self_check.other_size(opened.graph)  # raises if the network runs at only one size
    calibration = None
    if calibrate is not None:
        calibration = calibration_inputs(calibrate, opened.graph.input_shape, fit, is_as_darknet(pixels))
    with translating_os_errors(path, "write"), scratch_folder(path.parent) as scratch:
        export = Export(
            network=network,
            path=scratch / path.name,
            options=options,
            names=lambda: opened.names(names) if opened.graph.classes else [],
            letterbox=fit == "letterbox",
            calibration=calibration,
            has_cfg=not opened.weights.brings_its_cfg,
        )
        check = check if isinstance(check := file_format.write(export), Check) else Check(check)
        runtime = check.runtime or file_format.runtime
        self_check.require_within(check.difference, precision, runtime)
        return Conversion(_move_into_place(export.path, path, inputs, force), runtime, check.difference, check.remark)


def _open(model: ModelArgument, weights: StrPath | None, size: Size | None, dialect: str | None) -> Model:
    """Open what any command takes, or a model in a dialect, or a cfg with a PyTorch checkpoint of our own."""
    if dialect is not None:
        return translated(dialect, model, weights, size)
    if isinstance(model, str | Path) and weights is not None and is_checkpoint(as_path(weights)):
        return Model(open_model(model, None, size).graph, OwnCheckpoint(as_path(weights)))
    return resolve_model(model, weights, size)


def _format_of(target: Path, options: ConvertOptions) -> Format:
    """The format that the target's suffix names. It is an error if that does not take the options."""
    suffix = target.suffix.lower()
    if options.layers is not None and suffix not in FORMATS:  # backbones have names such as yolov4.conv.137
        suffix = ".weights"
    if suffix not in FORMATS:
        raise DarknetError(
            f"{target}: its suffix picks the format, so end it in {', '.join(FORMATS)}. "
            "docs/deploying.md shows the way from those to ncnn, LiteRT, OpenVINO, Core ML and TensorRT"
        )
    file_format = FORMATS[suffix]
    for field in fields(options):
        if field.name not in file_format.options and getattr(options, field.name) != field.default:
            raise DarknetError(f"--{field.name.replace('_', '-')} does not apply to a {suffix} file")
    if options.precision not in self_check.TOLERANCES:
        raise DarknetError(f"convert takes the precision {', '.join(self_check.TOLERANCES)}, not {options.precision!r}")
    return file_format


def _move_into_place(written: Path, target: Path, inputs: Iterable[object], force: bool) -> tuple[Path, ...]:
    """Move `written` to `target`, and the other files of its folder beside that. Returns the new paths.

    Nothing is moved if that would replace one of the `inputs` or, without `force`, a file that could not be made again.
    """
    files = [written, *sorted(path for path in written.parent.rglob("*") if path.is_file() and path != written)]
    moves = {file: target.parent / file.relative_to(written.parent) for file in files}
    for file, place in moves.items():
        require_not_input(place, inputs, "name")
        is_derived = place.suffix.lower() in (".onnx", ".pt2", ".o")  # nobody edits or trains those
        if place.exists() and not (
            force or is_derived or _is_our_header(place) or filecmp.cmp(file, place, shallow=False)
        ):
            raise DarknetError(f"{place} exists and is different; use --force to replace it")
    for file, place in moves.items():
        file.replace(place)
    return tuple(moves.values())


def _is_our_header(path: Path) -> bool:
    return path.suffix == ".h" and path.is_file() and b"that darknet-py made" in path.read_bytes().partition(b"\n")[0]
