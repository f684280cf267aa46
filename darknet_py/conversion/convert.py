"""`convert` writes a model into a scratch folder, checks it there, and only then moves it into place.

To add a format, write a function that takes an `Export` and returns a `Check`, and give it a row in `FORMATS`.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np

from ..base.errors import DarknetError, muting, option
from ..base.files import StrPath, as_path, recording_inputs, translating_os_errors
from ..base.ledger import Outputs, marked_by
from ..base.limits import is_as_darknet
from ..base.outputs import require_not_input
from ..base.types import PRECISIONS, Size
from ..formats.weights import Header
from ..media.sources import Source, calibration_inputs
from ..model.classes import Names
from ..model.converted import write_safetensors
from ..model.model import Model, open_model
from ..model.weights import WeightsFile, write_weights
from ..network.load import build, load
from ..network.network import Network, layer_arrays
from ..network.resolve import ModelArgument, model_files, resolve_model
from .checkpoints import OwnCheckpoint, is_checkpoint
from .dialects import translate
from .export import Check, Export, other_size, plain_runner
from .onnx_file import write_onnx
from .source_code import write_module
from .tracing import write_pt2

# By precision, how far a converted model's outputs may be from the float32 network's.
TOLERANCES = {name: tolerance.outputs for name, tolerance in PRECISIONS.items() if tolerance.outputs}


@dataclass(frozen=True)
class Conversion:
    """The files that `convert` wrote, and how far the result was from the float32 network in `runtime`."""

    files: tuple[Path, ...]
    runtime: str
    difference: float
    _remark: str = ""  # such as how far int8's detections agree with fp32's

    def __str__(self) -> str:
        written = f"wrote {' and '.join(map(str, self.files))}"
        return f"{written}\nlargest difference in {self.runtime}: {self.difference:.3g}\n{self._remark}".rstrip()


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
    options = SimpleNamespace(**locals())
    path = as_path(out)
    write = _writer_for(path, options)
    source = model_files(model, weights)
    require_not_input(path, [*(source or ()), names], "name")
    outputs = Outputs("out", force)
    if path.suffix.lower() in _MARKS:  # any other file may turn out to be the same as the new one
        outputs.require_replaceable(path, source, _is_generated)

    opened = _open(model, weights, size, dialect, is_backbone=layers is not None)
    if layers is not None:
        opened = opened.for_first_layers(layers)
    network = build(opened)
    graph = opened.graph
    if graph.recurrent and (dynamic_batch or dynamic_size or calibrate is not None):
        raise DarknetError(
            f"{graph.recurrent[0]} carries a state, so it converts only at a fixed size, and not to int8"
        )
    if dynamic_size:
        other_size(graph)  # raises if the network runs at only one size
    fit = graph.fit(letterbox)
    calibration = None
    if calibrate is not None:
        calibration = calibration_inputs(calibrate, graph.input_shape, fit, is_as_darknet(pixels))

    with outputs.writing_together(path.parent, source, _is_generated) as scratch, translating_os_errors(path, "write"):
        check = write(Export(opened, network, scratch / path.name, options, fit, calibration))
        if not check.difference <= TOLERANCES[precision]:  # NaN fails too
            raise DarknetError(
                f"in {check.runtime} the converted model differs from the network by {check.difference:.3g}, "
                f"where {precision} allows {TOLERANCES[precision]:g}, so nothing was written"
            )
        others = sorted(path.with_name(file.name) for file in scratch.iterdir() if file.name != path.name)
    return Conversion((path, *others), *check)


def _writer_for(path: Path, options: SimpleNamespace) -> Callable[[Export], Check]:
    """The writer of the format that the path's suffix names. It is an error if the options do not suit it."""
    suffix = path.suffix.lower()
    if options.layers is not None and suffix not in FORMATS:  # backbones have names such as yolov4.conv.137
        suffix = ".weights"
    if suffix not in FORMATS:
        raise DarknetError(
            f"{path}: its suffix picks the format, so end it in {', '.join(FORMATS)}. "
            "The tools of ncnn, LiteRT, OpenVINO and TensorRT take the .onnx file, and Core ML's the .py file"
        )
    write, taken = FORMATS[suffix]
    for name in sorted(set().union(*(other.options for other in FORMATS.values())) - taken):
        if _is_given(options, name):
            raise DarknetError(f"{option(name)} does not apply to a {suffix} file")
    if options.precision not in TOLERANCES:
        raise DarknetError(f"convert takes the precision {', '.join(TOLERANCES)}, not {options.precision!r}")
    if (options.precision == "int8") != (options.calibrate is not None):
        raise DarknetError(
            f"int8 is for .onnx files, and goes with {option('calibrate')}, "
            "a folder of pictures like those that it will see"
        )
    if options.layout != "nms" and (_is_given(options, "thresh") or _is_given(options, "nms")):
        raise DarknetError(
            f"{option('thresh')} and {option('nms')} are for {option('layout', 'nms')}; "
            "the other layouts leave them to their reader"
        )
    if options.dialect is not None and options.layers is not None:
        raise DarknetError(
            f"a translation may add layers, so translate first, and use {option('layers')} on the new files"
        )
    return write


def _is_given(options: SimpleNamespace, name: str) -> bool:
    """Whether the option has another value than its default in `convert`."""
    value = getattr(options, name)
    default = inspect.signature(convert).parameters[name].default
    return value is not None if default is None else bool(value != default)


def _open(
    model: ModelArgument, weights: StrPath | None, size: Size | None, dialect: str | None, is_backbone: bool
) -> Model:
    """Open what any command takes, or a model in a dialect, or a cfg with a PyTorch checkpoint of our own."""
    if dialect is not None:
        return translate(dialect, model, weights, size)
    if isinstance(model, str | Path) and weights is not None and is_checkpoint(as_path(weights)):
        return Model(open_model(model, None, size).graph, OwnCheckpoint(as_path(weights)))
    return resolve_model(model, weights, size, like_c=is_backbone)


# The kinds of file that nobody edits or trains, with what shows that one is ours.
_MARKS = {
    ".onnx": rb"\x0adarknet_py\x12",  # the key of our metadata
    ".pt2": rb"/extra/darknet_py",
    ".o": rb"(?s)\A(?=.*_class_name\0).*\0madvise\0",
    ".h": rb"\A.* that darknet-py made",
}


def _is_generated(path: Path) -> bool:
    return path.suffix.lower() in _MARKS and marked_by(_MARKS[path.suffix.lower()])(path)


def _write_c_library(export: Export) -> Check:
    from .c_library import write_library  # only this format needs LLVM

    return write_library(export)


def _write_safetensors(export: Export) -> Check:
    """Write one file that holds the weights, the cfg and any class names."""
    graph = export.graph
    is_letterboxed = export.fit == "letterbox"
    if is_letterboxed and not graph.box_heads:
        raise DarknetError(
            f"a classifier's cfg cannot ask for a letterbox; give {option('letterbox', True)} to classify instead"
        )
    needs_edit = graph.box_heads and is_letterboxed != graph.net.letter_box
    cfg = graph.cfg_text({graph.net_section.line: {"letter_box": int(is_letterboxed)}} if needs_edit else {})
    names = export.class_names()
    are_numbers = names == [str(number) for number in range(len(names))]
    arrays = layer_arrays(export.network, export.path)
    write_safetensors(export.path, graph, cfg, export.network.header, arrays, None if are_numbers else names)
    return _check_reloaded(export, load(export.path, device="cpu"))


def _write_weights(export: Export) -> Check:
    """Write Darknet's own format, with a cfg beside it if the user has none."""
    if export.options.layers is not None:
        return _write_backbone(export, export.options.layers)
    export.network.save_weights(export.path)
    if not export.model.weights.brings_its_cfg:
        return _check_reloaded(export, build(Model(export.graph, WeightsFile(export.path))))
    cfg = export.path.with_suffix(".cfg")
    with muting():  # the cfg's warnings have been given
        reloaded = load(export.graph.write_cfg(cfg), export.path, device="cpu")
    return _check_reloaded(export, reloaded)


def _write_backbone(export: Export, layers: int) -> Check:
    """Write only the first layers, as C's `partial` does: every section counts as a layer, and `seen` is cleared."""
    graph, path = export.graph, export.path
    if not 1 <= layers <= len(graph.nodes):
        raise DarknetError(f"cannot keep {layers} layers: {graph.file} has {len(graph.nodes)}")
    write_weights(path, graph.nodes[:layers], Header(), layer_arrays(export.network, path))
    pairs = zip(WeightsFile(path).layers(graph), layer_arrays(export.network, path), strict=False)
    differences = (float(np.abs(read[name] - ours[name]).max()) for read, ours in pairs for name in read)
    return Check("darknet-py", max(differences, default=0))


def _check_reloaded(export: Export, reloaded: Network) -> Check:
    """Compare the network with a copy that was read back, in what their heads receive, as not every head decodes."""
    return Check("darknet-py", export.difference(plain_runner(reloaded, raw=True), raw=True))


class Format(NamedTuple):
    """An option that some format lists is refused by the formats that do not."""

    write: Callable[[Export], Check]
    options: set[str]


_STORED = {"size", "names", "letterbox"}
_TRACED = {*_STORED, "dynamic_batch", "dynamic_size", "raw", "precision"}
FORMATS = {
    ".onnx": Format(write_onnx, {*_TRACED, "calibrate", "opset", "layout", "thresh", "nms"}),
    ".o": Format(_write_c_library, {*_STORED, "target"}),
    ".pt2": Format(write_pt2, _TRACED),
    ".py": Format(write_module, {"size", "names", "raw", "dynamic_batch", "dynamic_size"}),
    ".safetensors": Format(_write_safetensors, _STORED),
    ".weights": Format(_write_weights, {"layers"}),
}
