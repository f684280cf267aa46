"""The formats that `convert` writes. To add one, write a function here and give it a row in `FORMATS`.

A writer takes an `Export`, writes the file, runs it in the format's own runtime, and returns the largest difference
from the float32 network. `convert` decides whether that is small enough.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from ..base.errors import DarknetError
from ..base.extras import require
from ..base.types import Floats, Size
from ..export import quantise, self_check, standalone, traced
from ..export.program import Program, expected_outputs, output_names
from ..formats.weights import Header
from ..model.class_names import Names
from ..model.model import Model
from ..model.safetensors import write_safetensors
from ..model.weights_file import WeightsFile, write_weights
from ..network.load import build, load
from ..network.network import Network, layer_arrays


@dataclass(frozen=True)
class ConvertOptions:
    """The options of `convert` that only some formats take. Any other format refuses all but the default."""

    dynamic_batch: bool = False
    dynamic_size: bool = False
    raw: bool = False
    precision: str = "fp32"
    opset: int | None = None
    layers: int | None = None
    size: Size | None = None
    names: Names | None = None
    letterbox: bool | None = None
    target: str = "host"


@dataclass(frozen=True)
class Export:
    """Everything that a writer needs for one conversion."""

    network: Network
    path: Path  # in a scratch folder, where files that go with it are written too
    options: ConvertOptions
    names: Callable[[], list[str]]  # reads the class names, which not every format needs
    letterbox: bool
    calibration: list[Floats] | None  # for int8: inputs of shape (1, H, W, C)
    has_cfg: bool  # whether the user has a cfg file already, so that none need be written

    def difference(self, runner: self_check.Runner) -> float:
        """The largest difference between the written model and the network, over the trial inputs."""
        inputs = self_check.trial_inputs(self.network.graph, self.options.dynamic_batch, self.options.dynamic_size)
        return float(np.max([self_check.largest_difference(self.network, runner, x, self.options.raw) for x in inputs]))

    def program(self) -> Program:
        """The module to trace, in the precision that was asked for."""
        dtype = torch.float16 if self.options.precision == "fp16" else torch.float32
        return Program(self.network, self.options.raw, dtype)

    @property
    def axes(self) -> dict[int, str]:
        return traced.dynamic_axes(self.options.dynamic_batch, self.options.dynamic_size)

    @property
    def metadata(self) -> object:
        return traced.metadata(self.network.graph, self.names(), self.letterbox)


class Check(NamedTuple):
    """How a written file compares with the network, where the difference alone does not say enough."""

    difference: float
    runtime: str | None = None  # in place of the format's


@dataclass(frozen=True)
class Format:
    """How one kind of file is written, and what can be asked of it."""

    write: Callable[[Export], float | Check]
    runtime: str  # what runs the written file in the self-check, as messages name it
    options: set[str]  # the fields of ConvertOptions that it takes
    supports_int8: bool = False


def _to_onnx(export: Export) -> float:
    require("onnx", "ONNX")
    graph, options = export.network.graph, export.options
    opset = options.opset or traced.USUAL_OPSET
    outputs = output_names(graph, options.raw)
    traced.write_onnx(export.path, export.program(), graph, outputs, export.axes, opset, export.metadata)
    if export.calibration is None:
        return export.difference(traced.onnx_runner(export.path))
    inputs = [np.ascontiguousarray(x.transpose(0, 3, 1, 2)) for x in export.calibration]
    export.path.write_bytes(quantise.with_onnxruntime(export.path.read_bytes(), inputs))
    # int8 is accurate only on pictures like those that it was calibrated on, so it is checked on one of them. Boxes
    # are left out, since they are accurate only where something is found.
    runner = traced.onnx_runner(export.path)
    return self_check.largest_difference(export.network, runner, inputs[0], options.raw, scores_only=True)


def _to_pt2(export: Export) -> float:
    traced.write_pt2(export.path, export.program(), export.network.graph, export.axes, export.metadata)
    return export.difference(traced.pt2_runner(export.path))


def _to_module(export: Export) -> float:
    """Write the source of a plain PyTorch module, with its weights in a .pt file beside it."""
    if not export.options.raw:
        export.network.graph.require("decoding", "detection")
    weights = export.path.with_suffix(".pt")
    standalone.write_module(export.path, weights, export.network, export.names(), export.options.raw)
    return export.difference(standalone.module_runner(export.path))


def _to_safetensors(export: Export) -> float:
    """Write one file that holds the weights, the cfg and any class names."""
    network, graph, names = export.network, export.network.graph, export.names()
    if export.letterbox and not graph.box_heads:
        raise DarknetError("a classifier's cfg cannot ask for a letterbox; give --letterbox to classify instead")
    needs_edit = graph.box_heads and export.letterbox != graph.net.letter_box
    cfg = graph.cfg_text({graph.net_section.line: {"letter_box": int(export.letterbox)}} if needs_edit else {})
    are_numbers = names == [str(number) for number in range(len(names))]
    write_safetensors(
        export.path, graph, cfg, network.header, layer_arrays(network, export.path), None if are_numbers else names
    )
    return _reloaded_difference(export, load(export.path, device="cpu"))


def _to_weights(export: Export) -> float:
    """Write Darknet's own format, with a cfg beside it if the user has none."""
    network, graph = export.network, export.network.graph
    if export.options.layers is not None:
        return _to_backbone(export, export.options.layers)
    network.save_weights(export.path)
    if export.has_cfg:
        return _reloaded_difference(export, build(Model(graph, WeightsFile(export.path))))
    return _reloaded_difference(
        export, load(graph.write_cfg(export.path.with_suffix(".cfg")), export.path, device="cpu")
    )


def _to_c_library(export: Export) -> Check:
    from .c_library.writer import write_library

    fit = export.network.graph.fit(export.letterbox)
    return Check(*write_library(export.path, export.network, export.names(), fit, export.options.target))


def _to_backbone(export: Export, layers: int) -> float:
    """Write only the first layers, as C's `partial` does: every section counts as a layer, and `seen` is cleared."""
    network, graph = export.network, export.network.graph
    if not 1 <= layers <= len(graph.nodes):
        raise DarknetError(f"cannot keep {layers} layers: {graph.file} has {len(graph.nodes)}")
    write_weights(export.path, graph.nodes[:layers], Header(), layer_arrays(network, export.path))
    pairs = zip(WeightsFile(export.path).layers(graph), layer_arrays(network, export.path), strict=False)
    return max((float(np.abs(read[name] - ours[name]).max()) for read, ours in pairs for name in read), default=0)


def _reloaded_difference(export: Export, reloaded: Network) -> float:
    """The largest difference between the network and a copy that was read back, in what their heads receive."""
    raw = replace(export, options=replace(export.options, raw=True))  # so that no head needs decoding
    return raw.difference(
        lambda x, *state: expected_outputs(reloaded, torch.from_numpy(x), True, list(map(torch.from_numpy, state)))
    )


_METADATA_OPTIONS = {"size", "names", "letterbox"}
_TRACING_OPTIONS = {*_METADATA_OPTIONS, "dynamic_batch", "dynamic_size", "raw", "precision"}
FORMATS = {
    ".onnx": Format(_to_onnx, "ONNX Runtime", {*_TRACING_OPTIONS, "opset"}, supports_int8=True),
    ".o": Format(_to_c_library, "the library", {*_METADATA_OPTIONS, "target"}),
    ".pt2": Format(_to_pt2, "torch.export", _TRACING_OPTIONS),
    ".py": Format(_to_module, "PyTorch", _TRACING_OPTIONS - {"precision", "letterbox"}),
    ".safetensors": Format(_to_safetensors, "darknet-py", _METADATA_OPTIONS),
    ".weights": Format(_to_weights, "darknet-py", {"layers"}),
}
