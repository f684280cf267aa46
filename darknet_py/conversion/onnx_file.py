"""Writing an ONNX file in any layout, opset and precision, and checking it in ONNX Runtime."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ..base.errors import DarknetError, option, warn
from ..base.limits import checked_fraction
from ..base.machine import quietly_import, require
from ..base.types import Floats
from ..sections.heads import cut_off
from . import quantise
from .export import Check, Export, Runner, errors, largest_difference, output_names, plain_runner
from .layouts import BEFORE_NMS, LAYOUTS, OUTPUT, LaidOut, append_nms
from .tracing import onnx_runner, traced_onnx

_EXPORTED_OPSET = 18  # the oldest that torch's exporter writes
_OLDEST_OPSET = 13

# The exporter gives these attributes their defaults, which are what the older operators do.
_LATER_ATTRIBUTES = {"antialias", "keep_aspect_ratio_policy", "noop_with_empty_axes", "training_mode", "allowzero"}


def write_onnx(export: Export) -> Check:
    require("onnx", "ONNX")
    onnx = quietly_import("onnx")
    options = export.options
    onnx.save(_onnx_model(export), export.path, "protobuf")
    runner = onnx_runner(export.path)

    remark = ""
    if export.calibration is None:
        differences = [_difference(export, runner, x) for x in export.trial_inputs()]
    else:
        # int8 is accurate only on pictures like those that it was calibrated on, and its boxes only around objects.
        pictures = [np.ascontiguousarray(x.transpose(0, 3, 1, 2)) for x in export.calibration]
        export.path.write_bytes(quantise.with_onnxruntime(export.path.read_bytes(), pictures))
        quantised = onnx_runner(export.path)
        differences = [_difference(export, quantised, pictures[0], with_boxes=False)]
        if export.graph.heads and not options.raw:
            pairs = ((_decoded(export, runner, x), _decoded(export, quantised, x)) for x in pictures)
            remark = f"on the {len(pictures)} calibration pictures, {quantise.agreement(pairs, export.graph)}"

    if options.layout == "nms":
        x = next(export.trial_inputs())
        model = onnx.load(export.path, "protobuf")
        differences.append(append_nms(model, options.thresh, options.nms, runner(x)[0]))
        onnx.save(model, export.path, "protobuf")
        onnx_runner(export.path)(x)  # raises unless the two parts run as one
    return Check("ONNX Runtime", float(np.max(differences)), remark)


def _onnx_model(export: Export) -> Any:
    """The network as an `onnx.ModelProto`, in the layout and the opset that were asked for."""
    options = export.options
    opset = options.opset
    if opset is None:  # TensorRT before 10 cannot read DeepStream's layout in the usual opset
        opset = _OLDEST_OPSET if options.layout == "deepstream" else _EXPORTED_OPSET
    if opset < _OLDEST_OPSET:
        raise DarknetError(f"the oldest opset that can be written is {_OLDEST_OPSET}, not {opset}")

    traced_opset = max(opset, _EXPORTED_OPSET)
    if options.layout is None:
        model = traced_onnx(export, export.program(), output_names(export.graph, options.raw), traced_opset)
    else:
        _require_a_fitting_layout(export)
        model = traced_onnx(export, LaidOut(export), [BEFORE_NMS if options.layout == "nms" else OUTPUT], traced_opset)
    _suit_opencv_5(model)
    if opset < _EXPORTED_OPSET:
        _lower_opset(model, opset)
    return model


def _require_a_fitting_layout(export: Export) -> None:
    graph, options = export.graph, export.options
    if options.layout not in LAYOUTS:
        raise DarknetError(f"there is no layout {options.layout!r}; use {', '.join(LAYOUTS)}")
    if options.raw or graph.recurrent or not graph.box_heads:
        raise DarknetError(
            f"a layout is for the decoded boxes of a detector with no state, and does not go with {option('raw', True)}"
        )
    graph.require("decoding", "detection")
    checked_fraction("thresh", options.thresh)
    checked_fraction("nms", options.nms)
    if options.layout == "nms" and graph.nms_rule.exponent is not None:
        warn(f"the cfg has nms_kind={graph.nms_rule.kind}, and ONNX's NMS is plain IoU, which may keep fewer boxes")
    if options.layout == "opencv" and options.dynamic_size:
        warn(f"OpenCV 4 cannot read a dynamic size, though 5.1 can; for 4, set {option('size')} to that of the blob")
    if options.layout == "opencv" and graph.box_heads[-1].spec.names[0] == "region":
        warn("OpenCV 4 did NMS itself for [region], and this file does not, so the script must call NMSBoxes")


def _decoded(export: Export, runner: Runner, x: Floats) -> Sequence[Floats]:
    """The file's outputs for `x`, as the default layout has them."""
    if export.options.layout is None:
        return runner(x)
    [output] = runner(x)
    return LAYOUTS[export.options.layout].read(output, (x.shape[3], x.shape[2]), export.graph.classes)


def _difference(export: Export, runner: Runner, x: Floats, with_boxes: bool = True) -> float:
    """How far the file's outputs for `x` are from the network's."""
    if export.options.layout is None:
        return largest_difference(export.network, runner, x, export.options.raw, with_boxes)
    # A layout may leave scores out. So those that it has must be right, and so must each box's best.
    boxes, scores = _decoded(export, runner, x)
    true_boxes, true_scores = plain_runner(export.network, raw=False)(x)
    floor = max(map(cut_off, export.graph.box_heads)) if LAYOUTS[export.options.layout].is_for_opencv else 0
    best, true_best = (each.max(-1).clip(min=floor) for each in (scores, true_scores))
    misses = [np.where(scores != 0, scores - true_scores, 0), best - true_best]
    if with_boxes:
        misses.append(errors(boxes, true_boxes))
    return float(np.max([np.abs(each).max() for each in misses]))


def _suit_opencv_5(model: Any) -> None:
    """Two changes to the `onnx.ModelProto` that mean nothing to other readers."""
    onnx = quietly_import("onnx")
    nodes = model.graph.node
    outputs = model.graph.output
    for node in nodes:
        if node.op_type == "ConstantOfShape" and not node.attribute:  # OpenCV 5.0 does not know the default
            zero = onnx.helper.make_tensor("", onnx.TensorProto.FLOAT, [1], [0])
            node.attribute.append(onnx.helper.make_attribute("value", zero))
    if len(outputs) == 1 and len(nodes) > 1:
        # Old scripts ask for `getLayerNames()[i - 1] for i in getUnconnectedOutLayers()`. OpenCV 5 counts i from 0,
        # so that is the node before the last, and it answers only to the name of an output.
        nodes[-2].name = outputs[0].name


def _lower_opset(model: Any, opset: int) -> None:
    """Rewrite the `onnx.ModelProto` of opset 18 in an older one, for older TensorRT and embedded toolchains.

    ONNX's own converter cannot go back from 18 for Resize, Split or Pad. Our models use few operators, and only those
    in `_older_form` changed after opset 13.
    """
    onnx = quietly_import("onnx")
    graph = model.graph
    nodes = [new for node in graph.node for new in _older_form(onnx, node, graph)]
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


def _older_form(onnx: Any, node: Any, graph: Any) -> Iterator[Any]:
    """The nodes that do this one's work in opset 13."""
    kind = node.op_type
    inputs = list(node.input)
    output = node.output[0]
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
            attributes["axes"] = onnx.numpy_helper.to_array(axes).tolist()
            del inputs[1]
        yield onnx.helper.make_node(kind, inputs, node.output, node.name, **attributes)
