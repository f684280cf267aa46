"""The end of the layout `nms`: ONNX's own NMS within each class, and then the best 300 detections in a fixed shape."""

from typing import Any

import numpy as np

from ..base.extras import quietly_import
from ..base.types import Floats
from ..export.traced import onnx_runner
from ..ops.nms import non_max_suppression
from .layouts import OUTPUT

MOST = 300

# NonMaxSuppression gives a list of any length. Its scores are put back among zeros, so that TopK can fix the shape.
_GRAPH = """
<ir_version: {ir_version}, opset_import: ["" : {opset}]>
nms (float[batch, rows, boxes] predictions) => (float[{batch}, {most}, 6] detections)
<int64[1] zero = {{0}}, int64[1] one = {{1}}, int64[1] two = {{2}}, int64[1] three = {{3}}, int64[1] four = {{4}},
 int64[1] end = {{2147483647}}, int64[1] most = {{{most}}}, int64[2] flat = {{0, -1}},
 int64[4] padding = {{0, 0, 0, {most}}}, int64[3] wide = {{1, 1, 4}},
 float[1] overlap = {{{nms:.9f}}}, float[1] least = {{{thresh:.9f}}}, float[1] none = {{0.0}}, float[1] half = {{0.5}}>
{{
    by_side = Slice(predictions, zero, four, one)
    boxes = Transpose<perm = [0, 2, 1]>(by_side)
    scores = Slice(predictions, four, end, one)
    kept = NonMaxSuppression<center_point_box = 1>(boxes, scores, most, overlap, least)
    kept_scores = GatherND(scores, kept)
    zeros = Sub(scores, scores)
    survivors = ScatterND(zeros, kept, kept_scores)
    in_a_row = Reshape(survivors, flat)
    padded = Pad(in_a_row, padding)
    top, places = TopK<axis = 1>(padded, most)
    best = Unsqueeze(top, two)
    place = Unsqueeze(places, two)
    shape = Shape(scores)
    count = Slice(shape, two, three)
    label = Div(place, count)
    skipped = Mul(label, count)
    row = Sub(place, skipped)
    rows_of_four = Tile(row, wide)
    chosen = GatherElements<axis = 1>(boxes, rows_of_four)
    centres = Slice(chosen, zero, two, two)
    sides = Slice(chosen, two, four, two)
    halves = Mul(sides, half)
    low = Sub(centres, halves)
    high = Add(centres, halves)
    class_id = Cast<to = 1>(label)
    six = Concat<axis = 2>(low, high, best, class_id)
    is_real = Greater(best, none)
    detections = Where(is_real, six, none)
}}
"""


def with_nms(model: Any, thresh: float, nms: float, sample: Floats) -> tuple[Any, float]:
    """Add NMS to an `onnx.ModelProto` in the layout `yolov8`. Also gives how far it is from our own on a `sample`."""
    onnx = quietly_import("onnx")
    batch = model.graph.input[0].type.tensor_type.shape.dim[0].dim_value or "batch"
    [opset] = (each.version for each in model.opset_import if not each.domain)
    settings = {"ir_version": model.ir_version, "opset": opset, "batch": batch, "most": MOST}
    tail = onnx.parser.parse_model(_GRAPH.format(thresh=thresh, nms=nms or 1, **settings))
    difference = _difference(tail, sample, thresh, nms)
    tail = onnx.compose.add_prefix(tail, "nms_")
    for node in model.graph.node:
        node.name = "nms_predictions" if node.name == OUTPUT else node.name
        node.output[:] = ["nms_predictions" if name == OUTPUT else name for name in node.output]
    tail.graph.node[-1].output[0] = tail.graph.output[0].name = OUTPUT
    model.graph.node.extend(tail.graph.node)
    model.graph.initializer.extend(tail.graph.initializer)
    model.graph.output[0].CopyFrom(tail.graph.output[0])
    return model, difference


def _difference(tail: Any, sample: Floats, thresh: float, nms: float) -> float:
    """A trial picture shows no objects, so its scores are replaced by random ones, of which some 200 pass."""
    sample, random = sample[:1].copy(), np.random.default_rng(0)
    passes = random.random(sample[:, 4:].shape) < 200 / sample[:, 4:].size
    sample[:, 4:] = passes * random.uniform(thresh, 1, passes.shape)
    [[found]] = onnx_runner(tail.SerializeToString())(sample)
    boxes, scores = sample[0, :4].T, sample[0, 4:].T
    rows, labels = (each[:MOST] for each in non_max_suppression(boxes, scores, thresh, nms, None))
    centres, halves = boxes[rows, :2], boxes[rows, 2:] / 2
    expected = np.zeros((MOST, 6), np.float32)
    expected[: len(rows)] = np.column_stack([centres - halves, centres + halves, scores[rows, labels], labels])
    return float((np.abs(found - expected) / np.abs(expected).clip(min=1)).max())
