"""Writing an ONNX file, in any layout and precision, and checking it.

How far an int8 model's answers agree with those of float32, on the calibration pictures.
"""

from collections.abc import Iterable, Sequence

import numpy as np
import torch

from ..base.boxes import iou, non_max_suppression
from ..base.errors import DarknetError, warn
from ..base.extras import quietly_import, require
from ..base.limits import checked_fraction
from ..base.types import Floats, Indices
from ..sections.heads import cut_off
from . import program as self_check
from . import quantise
from . import tracing as traced
from .job import Check, ConvertOptions, Export
from .layouts import LAYOUTS, OUTPUT, LaidOut, with_nms
from .program import expected_outputs, output_names

_THRESH, _NMS, _SAME_BOX = 0.25, 0.45, 0.5

Outputs = Sequence[Floats]  # for one picture: (1, K, 4) boxes and (1, K, classes) scores, or (1, classes) probabilities


def agreement(pairs: Iterable[tuple[Outputs, Outputs]], exponent: float | None) -> str:
    """A sentence about pairs of float32's and int8's outputs."""
    pictures = same_first = expected = given = 0
    changes: list[float] = []
    for pair in pairs:
        pictures += 1
        if is_a_classifier := len(pair[0]) == 1:
            same_first += int(pair[0][0].argmax() == pair[1][0].argmax())
            continue
        (boxes, labels, scores), (rough_boxes, rough_labels, rough_scores) = (
            _detections(each, exponent) for each in pair
        )
        expected, given = expected + len(boxes), given + len(rough_boxes)
        overlaps = iou(boxes[:, None], rough_boxes) * (labels[:, None] == rough_labels)
        for row, score in zip(overlaps, scores, strict=True):
            if row.max(initial=0) > _SAME_BOX:
                changes.append(abs(score - rough_scores[match := row.argmax()]))
                overlaps[:, match] = 0
    where = f"on the {pictures} calibration pictures"
    if is_a_classifier:
        return f"{where}, int8 puts the same class first as fp32 in {same_first}"
    scores_too = f", with scores {np.mean(changes):.3f} apart on average" if changes else ""
    found = f"{len(changes)} of fp32's {expected} detections"
    return f"{where}, int8 finds {found}{scores_too}, and {given - len(changes)} others"


def _detections(outputs: Outputs, exponent: float | None) -> tuple[Floats, Indices, Floats]:
    boxes, scores = (part[0] for part in outputs)
    rows, labels = non_max_suppression(boxes, scores, _THRESH, _NMS, exponent)
    return boxes[rows], labels, scores[rows, labels]


_DEEPSTREAM_OPSET = 13  # TensorRT before 10 cannot read this layout in the usual one


def to_onnx(export: Export) -> Check:
    require("onnx", "ONNX")
    _require_a_fitting_layout(export)
    graph, options, path = export.network.graph, export.options, export.path
    module: torch.nn.Module = export.program() if options.layout is None else _laid_out(export)
    outputs = output_names(graph, options.raw) if options.layout is None else [OUTPUT]
    usual_opset = _DEEPSTREAM_OPSET if options.layout == "deepstream" else traced.USUAL_OPSET
    opset = usual_opset if options.opset is None else options.opset
    traced.write_onnx(path, module, graph, outputs, export.axes, opset, export.metadata)
    runner = traced.onnx_runner(path)
    if export.calibration is not None:
        check = _quantise(export, runner, [np.ascontiguousarray(x.transpose(0, 3, 1, 2)) for x in export.calibration])
    elif options.layout is None:
        check = Check(export.difference(runner))
    else:
        inputs = self_check.trial_inputs(graph, options.dynamic_batch, options.dynamic_size)
        check = Check(float(np.max([_difference_in_layout(export, runner, x) for x in inputs])))
    if options.layout != "nms":
        return check
    onnx, x = quietly_import("onnx"), self_check.trial_input(graph, 1, graph.size)
    model, difference = with_nms(onnx.load(path, "protobuf"), options.thresh, options.nms, runner(x)[0])
    onnx.save(model, path, "protobuf")
    traced.onnx_runner(path)(x)
    return check._replace(difference=float(np.max([check.difference, difference])))


def _require_a_fitting_layout(export: Export) -> None:
    graph, options = export.network.graph, export.options
    if options.layout != "nms" and (options.thresh, options.nms) != (ConvertOptions.thresh, ConvertOptions.nms):
        raise DarknetError("--thresh and --nms are for --layout nms; the other layouts leave them to their reader")
    if options.layout is None:
        return
    if options.layout not in LAYOUTS:
        raise DarknetError(f"there is no layout {options.layout!r}; use {', '.join(LAYOUTS)}")
    if options.raw or graph.recurrent or not graph.box_heads:
        raise DarknetError("a layout is for the decoded boxes of a detector with no state, and does not go with --raw")
    graph.require("decoding", "detection")
    for name in ("thresh", "nms"):
        checked_fraction(name, getattr(options, name))
    if options.layout == "nms" and graph.nms_rule.exponent is not None:
        warn(f"the cfg has nms_kind={graph.nms_rule.kind}, and ONNX's NMS is plain IoU, which may keep fewer boxes")
    if options.layout == "opencv" and options.dynamic_size:
        warn("OpenCV 4 cannot read a dynamic size, though 5.1 can; for 4, give --size the size of the script's blob")
    if options.layout == "opencv" and graph.box_heads[-1].spec.names[0] == "region":
        warn("OpenCV 4 did NMS itself for [region], and this file does not, so the script must call NMSBoxes")


def _laid_out(export: Export) -> LaidOut:
    return LaidOut(export.network, export.dtype, LAYOUTS[str(export.options.layout)], export.options.dynamic_batch)


def _decoded(export: Export, runner: self_check.Runner, x: Floats) -> Sequence[Floats]:
    """The outputs as the default layout has them."""
    if (layout := export.options.layout) is None:
        return runner(x)
    return LAYOUTS[layout].read(runner(x)[0], (x.shape[3], x.shape[2]), export.network.graph.classes)


def _difference_in_layout(export: Export, runner: self_check.Runner, x: Floats, with_boxes: bool = True) -> float:
    """A layout may leave scores out. So those that it has must be right, and so must each box's best."""
    boxes, scores = _decoded(export, runner, x)
    true_boxes, true_scores = (part.numpy() for part in expected_outputs(export.network, torch.from_numpy(x), False))
    is_cut = LAYOUTS[str(export.options.layout)].is_opencvs
    floor = max(map(cut_off, export.network.graph.box_heads)) if is_cut else 0
    best, true_best = (each.max(-1).clip(min=floor) for each in (scores, true_scores))
    misses = [np.where(scores != 0, scores - true_scores, 0), best - true_best]
    if with_boxes:
        misses.append((boxes - true_boxes) / np.abs(true_boxes).clip(min=1))
    return float(np.max([np.abs(each).max() for each in misses]))


def _quantise(export: Export, exact: self_check.Runner, inputs: list[Floats]) -> Check:
    """int8 is accurate only on pictures like those that it was calibrated on, so it is checked on those.

    The difference leaves boxes out, since they are accurate only where something is found.
    """
    graph, options = export.network.graph, export.options
    export.path.write_bytes(quantise.with_onnxruntime(export.path.read_bytes(), inputs))
    rough = traced.onnx_runner(export.path)
    if options.layout is None:
        difference = self_check.largest_difference(export.network, rough, inputs[0], options.raw, scores_only=True)
    else:
        difference = _difference_in_layout(export, rough, inputs[0], with_boxes=False)
    if options.raw or not graph.heads:
        return Check(difference)
    pairs = ((_decoded(export, exact, x), _decoded(export, rough, x)) for x in inputs)
    return Check(difference, remark=agreement(pairs, graph.nms_rule.exponent))
