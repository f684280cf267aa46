"""Quantising a model to int8 with each runtime's own quantiser, and telling how far its answers have moved.

`calibration` is a few inputs like those that the model will see. The range of each activation is measured on them.
"""

import logging
import sys
import tempfile
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from ..base.boxes import iou, non_max_suppression
from ..base.errors import muting
from ..base.machine import quietly_import
from ..base.types import Floats, Indices
from ..model.graph import Graph

Outputs = Sequence[Floats]  # for one picture: (1, K, 4) boxes and (1, K, classes) scores, or (1, classes) probabilities

_THRESH = 0.25
_NMS = 0.45
_SAME_BOX = 0.5  # the IoU above which two detections of a class count as one

_replacing_lock = threading.Lock()


def with_onnxruntime(onnx: bytes, calibration: Sequence[Floats]) -> bytes:
    """Quantise an ONNX model. What follows the last convolutions, which is the decoding, stays in float32."""
    quantization = quietly_import("onnxruntime.quantization")
    graph = quietly_import("onnx").load_from_string(onnx).graph
    pictures = iter({graph.input[0].name: x} for x in calibration)
    # The quantiser calls `logging.warning`, which installs a handler on a root logger that has none. The program's
    # own `logging.basicConfig` would do nothing from then on, so the quantiser gets a logger in place of the module.
    logger = logging.getLogger(quantization.__name__)
    with tempfile.TemporaryDirectory() as folder, muting(), _replacing(quantization.__name__, "logging", logger):
        source = Path(folder, "fp32.onnx")
        result = Path(folder, "int8.onnx")
        source.write_bytes(onnx)  # release 1.20 loses the weights of a model in memory
        quantization.quantize_static(
            source,
            result,
            SimpleNamespace(get_next=lambda: next(pictures, None)),
            nodes_to_exclude=_after_the_convolutions(graph),
            activation_type=quantization.QuantType.QUInt8,
            per_channel=True,
            reduce_range=True,  # without VNNI, x86 saturates on full 8-bit weights
        )
        return result.read_bytes()


def with_nncf(model: Any, calibration: Sequence[Floats]) -> Any:
    """Quantise an `openvino.Model`, and return the new one."""
    with muting():
        nncf = quietly_import("nncf")
    from rich.console import Console
    from rich.progress import Progress

    class HiddenProgress(Progress):  # `nncf.quantize` has no switch for its progress bars
        def __init__(self, *columns: Any, **_: Any) -> None:
            super().__init__(*columns, disable=True, console=Console(quiet=True))

    # This is a second block, so that it takes in the log handler that the import made.
    with muting(), _replacing("nncf.common.logging.track_progress", "Progress", HiddenProgress):
        return nncf.quantize(
            model,
            nncf.Dataset(list(calibration)),
            preset=nncf.QuantizationPreset.MIXED,
            subset_size=len(calibration),
            advanced_parameters=nncf.AdvancedQuantizationParameters(overflow_fix=nncf.OverflowFix.ENABLE),
        )


def agreement(pairs: Iterable[tuple[Outputs, Outputs]], graph: Graph) -> str:
    """Say how far int8 agrees with fp32, given the outputs of fp32 and of int8 for each picture."""
    if not graph.box_heads:
        same = sum(1 for [exact], [rough] in pairs if exact.argmax() == rough.argmax())
        return f"int8 puts the same class first as fp32 in {same}"
    expected = 0
    given = 0
    changes: list[float] = []  # in the score of each detection that both have
    for exact_outputs, rough_outputs in pairs:
        boxes, labels, scores = _detections(exact_outputs, graph)
        rough_boxes, rough_labels, rough_scores = _detections(rough_outputs, graph)
        expected += len(boxes)
        given += len(rough_boxes)
        overlaps = np.where(labels[:, None] == rough_labels, iou(boxes[:, None], rough_boxes), 0)
        for row, score in zip(overlaps, scores, strict=True):
            if row.max(initial=0) > _SAME_BOX:
                match = row.argmax()
                changes.append(abs(score - rough_scores[match]))
                overlaps[:, match] = 0
    apart = f", with scores {np.mean(changes):.3f} apart on average" if changes else ""
    return f"int8 finds {len(changes)} of fp32's {expected} detections{apart}, and {given - len(changes)} others"


def _detections(outputs: Outputs, graph: Graph) -> tuple[Floats, Indices, Floats]:
    [boxes], [scores] = outputs
    rows, labels = non_max_suppression(boxes, scores, _THRESH, _NMS, graph.nms_rule.exponent)
    return boxes[rows], labels, scores[rows, labels]


def _after_the_convolutions(graph: Any) -> list[str]:
    """The names of the ONNX nodes that no convolution depends on, which takes in the last convolutions themselves."""
    needed = {name for node in graph.node if node.op_type == "Conv" for name in node.input}
    names = []
    for node in reversed(graph.node):
        if needed & set(node.output):
            needed |= set(node.input)
        else:
            names.append(node.name)
    return names


@contextmanager
def _replacing(package: str, name: str, stand_in: object) -> Iterator[None]:
    """Rebind a global name in those of a package's modules that have it, for the length of the block."""
    with _replacing_lock, ExitStack() as stack:
        for module_name, module in sys.modules.copy().items():
            if module_name.startswith(package) and hasattr(module, name):
                stack.callback(setattr, module, name, getattr(module, name))
                setattr(module, name, stand_in)
        yield
