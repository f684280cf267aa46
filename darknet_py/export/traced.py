"""Writes and runs the two formats that torch's own exporters trace: ONNX, and torch.export's .pt2."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from ..base.errors import DarknetError
from ..base.extras import quietly_import
from ..base.machine import allowed_threads
from ..model.graph import Graph
from ..model.onnx_file import METADATA_VERSION
from .opsets import EXPORTED, OLDEST, lower_opset
from .program import Program, blank_state, input_names
from .quiet import silenced
from .self_check import Runner

USUAL_OPSET = 18


def metadata(graph: Graph, names: list[str], letterbox: bool, layout: str | None = None) -> dict[str, Any]:
    """What is stored beside the model, since its user needs it to prepare pictures, run NMS and name classes."""
    nms = graph.nms_rule
    return {
        "version": METADATA_VERSION,
        "names": names,
        "letterbox": letterbox,
        "nms_kind": nms.kind,
        "beta_nms": nms.beta,
        "size": graph.size,
        "layout": layout,
    }


def dynamic_axes(any_batch: bool, any_size: bool) -> dict[int, str]:
    """The axes of the (N, C, H, W) input that may vary, with their names."""
    return ({0: "batch"} if any_batch else {}) | ({2: "height", 3: "width"} if any_size else {})


def write_onnx(
    path: Path,
    program: torch.nn.Module,
    graph: Graph,
    outputs: list[str],
    axes: Mapping[int, str],
    opset: int,
    description: object,
) -> None:
    """Export the program with these names for its `outputs`. `description` goes into the file's metadata as JSON."""
    if opset < OLDEST:
        raise DarknetError(f"the oldest opset that can be written is {OLDEST}, not {opset}")
    quietly_import("onnxruntime")  # before the exporter does
    with _exporting():
        exported = torch.onnx.export(
            program, _example(graph, axes), input_names=input_names(graph), output_names=outputs,
            opset_version=max(opset, EXPORTED), dynamic_shapes=(dict(axes),) if axes else None, dynamo=True,
            verbose=False,
        )  # fmt: skip
    assert exported is not None
    if (reached := exported.model.opset_imports[""]) != max(opset, EXPORTED):
        raise DarknetError(f"torch's exporter cannot write this model in opset {opset}; use {reached}")
    exported.model.metadata_props["darknet_py"] = json.dumps(description)
    quietly_import("onnx_ir.passes.common").ClearMetadataAndDocStringPass()(exported.model)  # it holds local paths
    model = exported.model_proto
    _suit_opencv_5(model)
    if opset < EXPORTED:
        lower_opset(model, opset)
    quietly_import("onnx").save(model, path, format="protobuf")


def _suit_opencv_5(model: Any) -> None:
    """Two changes to the `onnx.ModelProto` that mean nothing to other readers."""
    onnx, nodes, outputs = quietly_import("onnx"), model.graph.node, model.graph.output
    for node in nodes:
        if node.op_type == "ConstantOfShape" and not node.attribute:  # OpenCV 5.0 does not know the default
            zero = onnx.helper.make_tensor("", onnx.TensorProto.FLOAT, [1], [0])
            node.attribute.append(onnx.helper.make_attribute("value", zero))
    if len(outputs) == 1 and len(nodes) > 1:
        # Old scripts ask for `getLayerNames()[i - 1] for i in getUnconnectedOutLayers()`. OpenCV 5 counts i from 0,
        # so that is the node before the last, and it answers only to the name of an output.
        nodes[-2].name = outputs[0].name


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
        raise DarknetError(f"ONNX Runtime refuses the export, so try another --opset: {cause}") from error
    return lambda *inputs: session.run(
        None, {given.name: x for given, x in zip(session.get_inputs(), inputs, strict=True)}
    )


def write_pt2(path: Path, program: Program, graph: Graph, axes: Mapping[int, str], description: object) -> None:
    """Export the program with torch.export. `description` goes into the archive as JSON."""
    with _exporting():
        shapes = (dict.fromkeys(axes, torch.export.Dim.DYNAMIC),) if axes else None
        exported = torch.export.export(program, _example(graph, axes), dynamic_shapes=shapes)
        exported.example_inputs = None
        torch.export.save(exported, path, extra_files={"darknet_py": json.dumps(description)})


def pt2_runner(path: Path) -> Runner:
    with _exporting():
        module = torch.export.load(path).module()
    return lambda *inputs: module(*map(torch.from_numpy, inputs))


def _example(graph: Graph, axes: Mapping[int, str]) -> tuple[torch.Tensor, ...]:
    """The inputs to trace with."""
    batch = 2 if 0 in axes else 1  # a batch of 1 would be taken as fixed
    return torch.zeros(batch, *graph.input_shape), *blank_state(graph, batch)


@contextmanager
def _exporting() -> Iterator[None]:
    """Silence the exporter, and turn its failures into a DarknetError of one line."""
    try:
        with silenced():
            yield
    except (RuntimeError, ValueError) as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise DarknetError(f"torch cannot export this model with these options: {cause}") from error
