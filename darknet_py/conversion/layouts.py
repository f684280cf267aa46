"""A detector's results as the one tensor that a given program reads. To add a layout, give it a row in `LAYOUTS`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ..base.boxes import as_xyxy, from_xyxy, non_max_suppression
from ..base.machine import quietly_import
from ..base.types import Floats, Size
from ..sections.heads import cut_off
from .export import Export, Folded, errors
from .tracing import onnx_runner

OUTPUT = "output"
BEFORE_NMS = "nms_predictions"  # the name of what the layout `nms` is traced up to
_MOST = 300  # detections for each picture in the layout `nms`


class Decoded(NamedTuple):
    """All the heads' predictions: relative (N, K, 4) boxes, (N, K, classes) scores and (N, K, 1) objectness."""

    boxes: Tensor
    scores: Tensor
    objectness: Tensor
    size: Size

    @property
    def in_pixels(self) -> Tensor:
        """The boxes in the input's pixels. Each side is scaled alone, since a dynamic size cannot become a tensor."""
        return torch.cat([self.boxes[..., at : at + 1] * self.size[at % 2] for at in range(4)], dim=-1)


class Layout(NamedTuple):
    """How predictions are arranged for one program, and how that program reads them.

    `read` takes the output, the input's size and the number of classes. It gives relative (N, K, 4) boxes and
    (N, K, classes) scores, in which those that the layout leaves out are 0.
    """

    arrange: Callable[[Decoded], Tensor]
    read: Callable[[Floats, Size, int], tuple[Floats, Floats]]
    is_for_opencv: bool = False  # which has low scores cut to 0, and no axis for a batch of one


def _as_opencv(found: Decoded) -> Tensor:
    return torch.cat([found.boxes, found.objectness, found.scores], dim=-1)


def _from_opencv(output: Floats, size: Size, classes: int) -> tuple[Floats, Floats]:
    rows = output.reshape(-1, *output.shape[-2:])
    return rows[..., :4], rows[..., 5:]


def _as_yolov8(found: Decoded) -> Tensor:
    return torch.cat([found.in_pixels, found.scores], dim=-1).transpose(1, 2)


def _from_yolov8(output: Floats, size: Size, classes: int) -> tuple[Floats, Floats]:
    rows = output.transpose(0, 2, 1)
    return (rows[..., :4] / (size * 2)).astype(np.float32), rows[..., 4:]


def _as_deepstream(found: Decoded) -> Tensor:
    boxes = found.in_pixels
    centres, halves = boxes[..., :2], boxes[..., 2:] / 2
    best = found.scores.amax(-1, keepdim=True)
    label = found.scores.argmax(-1, keepdim=True)
    return torch.cat([centres - halves, centres + halves, best, label.float()], dim=-1)


def _from_deepstream(output: Floats, size: Size, classes: int) -> tuple[Floats, Floats]:
    boxes = (from_xyxy(output[..., :4]) / (size * 2)).astype(np.float32)
    return boxes, np.where(output[..., 5:] == np.arange(classes), output[..., 4:5], 0)


LAYOUTS = {
    "opencv": Layout(_as_opencv, _from_opencv, is_for_opencv=True),
    "yolov8": Layout(_as_yolov8, _from_yolov8),
    "deepstream": Layout(_as_deepstream, _from_deepstream),
    "nms": Layout(_as_yolov8, _from_yolov8),  # after which `append_nms` adds its operators
}


class LaidOut(nn.Module):
    """The module to trace for a layout."""

    def __init__(self, export: Export) -> None:
        super().__init__()
        self.network = Folded(export.network, export.dtype)
        self._layout = LAYOUTS[export.options.layout]
        self._cut_offs = {head.index: cut_off(head) for head in export.graph.box_heads}
        self._keeps_batch = export.options.dynamic_batch or not self._layout.is_for_opencv
        self.eval()

    def forward(self, images: Tensor) -> Tensor:
        size = images.shape[3], images.shape[2]
        by_head = []
        for (index, least), received in zip(self._cut_offs.items(), self.network(images, {}), strict=True):
            head: Any = self.network.layers[index]
            x = received.float()
            boxes, scores = head.decode(x, size)
            if self._layout.is_for_opencv:
                scores = scores * (scores > least).float()
            by_head.append((boxes, scores, head.objectness(head.predictions(x))))
        boxes, scores, objectness = (torch.cat(parts, dim=1) for parts in zip(*by_head, strict=True))
        output = self._layout.arrange(Decoded(boxes, scores, objectness, size))
        return output if self._keeps_batch else output.reshape(-1, output.shape[2])


# NonMaxSuppression gives a list of any length. Its scores are put back among zeros, so that TopK can fix the shape.
_NMS_GRAPH = """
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


def append_nms(model: Any, thresh: float, nms: float, sample: Floats) -> float:
    """Add ONNX's NMS within each class to an `onnx.ModelProto` whose output is `BEFORE_NMS`, as in the layout `yolov8`.

    Returns how far it is from our own NMS on `sample`, an output of the model as it was.
    """
    onnx = quietly_import("onnx")
    batch = model.graph.input[0].type.tensor_type.shape.dim[0].dim_value or "batch"
    [opset] = (each.version for each in model.opset_import if not each.domain)
    settings = {"ir_version": model.ir_version, "opset": opset, "batch": batch, "most": _MOST}
    tail = onnx.parser.parse_model(_NMS_GRAPH.format(thresh=thresh, nms=nms or 1, **settings))
    difference = _nms_difference(tail, sample, thresh, nms)
    tail = onnx.compose.add_prefix(tail, "nms_")
    tail.graph.node[-1].output[0] = tail.graph.output[0].name = OUTPUT
    model.graph.node.extend(tail.graph.node)
    model.graph.initializer.extend(tail.graph.initializer)
    model.graph.output[0].CopyFrom(tail.graph.output[0])
    return difference


def _nms_difference(tail: Any, sample: Floats, thresh: float, nms: float) -> float:
    """A trial picture shows no objects, so its scores are replaced by random ones, of which some 200 pass."""
    sample = sample[:1].copy()
    random = np.random.default_rng(0)
    passes = random.random(sample[:, 4:].shape) < 200 / sample[:, 4:].size
    sample[:, 4:] = np.where(passes, random.uniform(thresh, 1, passes.shape), 0)
    [[found]] = onnx_runner(tail.SerializeToString())(sample)
    boxes, scores = sample[0, :4].T, sample[0, 4:].T
    rows, labels = (each[:_MOST] for each in non_max_suppression(boxes, scores, thresh, nms, None))
    expected = np.zeros((_MOST, 6), np.float32)
    expected[: len(rows)] = np.column_stack([as_xyxy(boxes[rows]), scores[rows, labels], labels])
    return float(errors(found, expected).max())
