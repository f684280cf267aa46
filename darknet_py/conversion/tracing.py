"""Writes and runs the two formats that torch's own exporters trace: ONNX, and torch.export's .pt2.

Rewriting an ONNX model of opset 18 in an older one, for older TensorRT and embedded toolchains.

torch's exporter writes 18, and ONNX's own converter cannot go back from it for Resize, Split or Pad. Our models use few
operators, and only these changed their form after opset 13.

The ONNX export that the engines build on.
"""

import io
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..base.errors import DarknetError
from ..base.extras import install_command, quietly_import
from ..base.machine import allowed_threads
from ..model.graph import Graph
from ..model.onnx_file import METADATA_VERSION
from .program import Program, Runner, blank_state, input_names
from .quiet import silenced

OLDEST, EXPORTED = 13, 18

# The exporter gives these their defaults, which are what the older operators do.
_LATER_ATTRIBUTES = {"antialias", "keep_aspect_ratio_policy", "noop_with_empty_axes", "training_mode", "allowzero"}


def lower_opset(model: Any, opset: int) -> None:
    """Change the `onnx.ModelProto` in place."""
    onnx, graph = quietly_import("onnx"), model.graph
    nodes = [new for node in graph.node for new in _older(onnx, node, graph)]
    del graph.node[:]
    graph.node.extend(nodes)
    used = {name for node in nodes for name in node.input}
    for unused in [each for each in graph.initializer if each.name not in used]:
        graph.initializer.remove(unused)
    del model.opset_import[:]
    model.opset_import.append(onnx.helper.make_opsetid("", opset))
    model.ir_version = onnx.helper.find_min_ir_version_for(model.opset_import)
    try:
        onnx.checker.check_model(model)
    except onnx.checker.ValidationError as error:
        raise DarknetError(f"this model cannot be written in opset {opset}: {str(error).splitlines()[0]}") from None


def _older(onnx: Any, node: Any, graph: Any) -> Iterator[Any]:
    kind, inputs, [output, *_] = node.op_type, list(node.input), node.output
    attributes = {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute}

    def step(kind: str, inputs: list[str], part: str = "", **attributes: object) -> Any:
        return onnx.helper.make_node(kind, inputs, [output + part], node.name + part, **attributes)

    def constant(part: str, value: int) -> str:
        graph.initializer.append(onnx.numpy_helper.from_array(np.array([value], np.int64), output + part))
        return str(output + part)

    if kind == "Mish":
        yield step("Softplus", inputs, "_softplus")
        yield step("Tanh", [f"{output}_softplus"], "_tanh")
        yield step("Mul", [inputs[0], f"{output}_tanh"])
    elif kind == "Shape" and attributes:
        yield step("Shape", inputs, "_whole")
        ends = constant("_start", attributes.get("start", 0)), constant("_end", attributes.get("end", 2**31))
        yield step("Slice", [f"{output}_whole", *ends])
    else:
        if kind != "ReduceSum":
            attributes = {name: value for name, value in attributes.items() if name not in _LATER_ATTRIBUTES}
        attributes.pop("num_outputs", None)  # without it, Split makes equal parts
        if kind.startswith("Reduce") and kind != "ReduceSum" and len(inputs) == 2:
            [axes] = (each for each in graph.initializer if each.name == inputs[1])
            inputs, attributes["axes"] = inputs[:1], onnx.numpy_helper.to_array(axes).tolist()
        yield onnx.helper.make_node(kind, inputs, node.output, node.name, **attributes)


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


def quick_onnx(module: torch.nn.Module, inputs: tuple[torch.Tensor, ...]) -> bytes:
    """Export a module for inputs of these very shapes, and return the ONNX file's bytes.

    Torch's older exporter takes a tenth of the time of the newer one and needs no onnxscript, but it is deprecated.
    Nobody knows how a call will fail once it is gone, so the newer one takes over after any error.
    """
    with silenced():
        try:
            return _by_torchscript(module.eval(), inputs)
        except Exception as error:
            if not find_spec("onnxscript"):
                # Not a DarknetError, which would keep the engine `auto` from falling back on torch.
                raise ImportError(
                    f"torch's older ONNX exporter failed, and its newer one needs onnxscript. "
                    f"Install it with: {install_command('onnxscript')} (the failure: {error})"
                ) from error
            return _by_torch_export(module, inputs)


def _by_torchscript(module: torch.nn.Module, inputs: tuple[torch.Tensor, ...]) -> bytes:
    file: Any = io.BytesIO()
    torch.onnx.export(module, inputs, file, opset_version=17, dynamo=False)
    return file.getvalue()


def _by_torch_export(module: torch.nn.Module, inputs: tuple[torch.Tensor, ...]) -> bytes:
    quietly_import("onnxscript")  # before the exporter imports it, and ONNX Runtime with it
    exported = torch.onnx.export(module, inputs, opset_version=18, verbose=False)
    assert exported is not None
    return exported.model_proto.SerializeToString()
