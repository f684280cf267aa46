"""Every call of torch's exporters, which trace a module into ONNX or into a .pt2 program, and running their files."""

import io
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..base.errors import DarknetError, muting, option
from ..base.machine import allowed_threads, quietly_import
from ..base.types import Floats
from ..model.model import Model
from ..network.load import build
from .export import Check, Export, Folded, Program, Runner, blank_state, input_names, torch_runner, trial_input


def write_pt2(export: Export) -> Check:
    """Write a torch.export program, with our metadata in its archive."""
    program = export.program()
    metadata = export.metadata()
    shapes = (dict.fromkeys(export.dynamic_axes, torch.export.Dim.DYNAMIC),) if export.dynamic_axes else None
    with exporting():
        exported = torch.export.export(program, _example_inputs(export), dynamic_shapes=shapes)
        exported.example_inputs = None
        torch.export.save(exported, export.path, extra_files={"darknet_py": metadata})
    return Check("torch.export", export.difference(pt2_runner(export.path), export.options.raw))


def pt2_runner(path: Path) -> Runner:
    with exporting():
        return torch_runner(torch.export.load(path).module())


def traced_onnx(export: Export, module: nn.Module, outputs: list[str], opset: int) -> Any:
    """The module as an `onnx.ModelProto`, with our metadata and these names for its outputs."""
    metadata = export.metadata()
    shapes = (export.dynamic_axes,) if export.dynamic_axes else None
    names: dict[str, Any] = {"input_names": input_names(export.graph), "output_names": outputs}
    inputs = _example_inputs(export)
    with exporting():
        quietly_import("onnxscript")  # or else the exporter would import it, and ONNX Runtime with its telemetry on
        exported = torch.onnx.export(module, inputs, opset_version=opset, dynamic_shapes=shapes, verbose=False, **names)
    assert exported
    reached = exported.model.opset_imports[""]
    if reached != opset:
        raise DarknetError(f"torch's exporter cannot write this model in opset {opset}; use {reached}")
    exported.model.metadata_props["darknet_py"] = metadata
    quietly_import("onnx_ir.passes.common").ClearMetadataAndDocStringPass()(exported.model)  # it holds local paths
    return exported.model_proto


class _Body(Program):
    """A runtime engine's model. It takes (N, H, W, C) inputs, and returns what the heads receive."""

    def forward(self, images: Tensor, *carried: Tensor) -> tuple[Tensor, ...]:
        return super().forward(images.permute(0, 3, 1, 2))


def onnx_for_an_engine(model: Model) -> tuple[bytes, Floats, Sequence[Floats]]:
    """An ONNX file of the network up to its heads, a (1, H, W, C) input, and what torch computes for that input.

    It uses torch's older exporter, which is deprecated, but is several times quicker and needs no onnxscript.
    """
    graph = model.graph
    body = _Body(graph, Folded(build(model)), raw=True)
    x = trial_input(graph, 1, graph.size).transpose(0, 2, 3, 1).copy()
    file: Any = io.BytesIO()
    with muting(), torch.no_grad():
        torch.onnx.export(body, (torch.from_numpy(x),), file, opset_version=17, dynamo=False)
    return file.getvalue(), x, torch_runner(body)(x)


def onnx_runner(path: Path | bytes) -> Runner:
    """A function that runs the file in ONNX Runtime, on the CPU."""
    runtime = quietly_import("onnxruntime")
    options = runtime.SessionOptions()
    options.intra_op_num_threads = allowed_threads()
    options.log_severity_level = 3  # errors only
    try:
        session = runtime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    except Exception as error:  # ONNX Runtime's errors share no narrower base
        cause = str(error).rpartition("failed:")[2].strip()[:300]
        raise DarknetError(f"ONNX Runtime refuses the export, so try another {option('opset')}: {cause}") from error
    return lambda *inputs: session.run(
        None, {given.name: x for given, x in zip(session.get_inputs(), inputs, strict=True)}
    )


def _example_inputs(export: Export) -> tuple[Tensor, ...]:
    batch = 2 if export.options.dynamic_batch else 1  # a batch of 1 would be taken as fixed
    return torch.zeros(batch, *export.graph.input_shape), *blank_state(export.graph, batch)


@contextmanager
def exporting() -> Iterator[None]:
    """Mute the exporter, and turn its failures into a DarknetError of one line."""
    try:
        with muting():
            yield
    except (RuntimeError, ValueError) as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise DarknetError(f"torch cannot export this model with these options: {cause}") from error
