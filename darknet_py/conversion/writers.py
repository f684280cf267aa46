"""The formats that `convert` writes. To add one, write a function here and give it a row in `FORMATS`.

A writer takes an `Export`, writes the file, runs it in the format's own runtime, and returns the largest difference
from the float32 network. `convert` decides whether that is small enough.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch

from ..base.errors import DarknetError, muting
from ..formats.weights import Header
from ..model.model import Model
from ..model.safetensors import write_safetensors
from ..model.weights_file import WeightsFile, write_weights
from ..network.load import build, load
from ..network.network import Network, layer_arrays
from . import source_code as standalone
from . import tracing as traced
from .job import Check, Export
from .onnx_writer import to_onnx
from .program import expected_outputs


@dataclass(frozen=True)
class Format:
    """How one kind of file is written, and what can be asked of it."""

    write: Callable[[Export], float | Check]
    runtime: str  # what runs the written file in the self-check, as messages name it
    options: set[str]  # the fields of ConvertOptions that it takes
    supports_int8: bool = False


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
    with muting(True):  # the cfg's warnings have been given
        reloaded = load(graph.write_cfg(export.path.with_suffix(".cfg")), export.path, device="cpu")
    return _reloaded_difference(export, reloaded)


def _to_c_library(export: Export) -> Check:
    from .c_library import write_library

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
    ".onnx": Format(
        to_onnx, "ONNX Runtime", {*_TRACING_OPTIONS, "opset", "layout", "thresh", "nms"}, supports_int8=True
    ),
    ".o": Format(_to_c_library, "the library", {*_METADATA_OPTIONS, "target"}),
    ".pt2": Format(_to_pt2, "torch.export", _TRACING_OPTIONS),
    ".py": Format(_to_module, "PyTorch", _TRACING_OPTIONS - {"precision", "letterbox"}),
    ".safetensors": Format(_to_safetensors, "darknet-py", _METADATA_OPTIONS),
    ".weights": Format(_to_weights, "darknet-py", {"layers"}),
}
