"""Rewriting an ONNX model of opset 18 in an older one, for older TensorRT and embedded toolchains.

torch's exporter writes 18, and ONNX's own converter cannot go back from it for Resize, Split or Pad. Our models use few
operators, and only these changed their form after opset 13.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ..base.errors import DarknetError
from ..base.extras import quietly_import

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
