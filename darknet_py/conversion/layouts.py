"""A detector's results as the one tensor that a given program reads. To add a layout, give it a row in `LAYOUTS`."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor, nn

from ..base.types import Floats, Size
from ..export.program import Program
from ..model.opencv_rules import cut_off
from ..network.network import Network
from ..sections.heads.module import HeadLayer
from ..sections.heads.spec import Head

OUTPUT = "output"


class Decoded(NamedTuple):
    """All the heads' predictions: relative (N, K, 4) boxes, (N, K, classes) scores and (N, K, 1) objectness."""

    boxes: Tensor
    scores: Tensor
    objectness: Tensor
    size: Size

    @property
    def in_pixels(self) -> Tensor:
        """Multiplied side by side, since a dynamic size cannot become a tensor."""
        return torch.cat([self.boxes[..., at : at + 1] * self.size[at % 2] for at in range(4)], dim=-1)


class Layout(NamedTuple):
    """`read` undoes `arrange`, as the program would. From the output, the input's size and the number of classes, it
    gives relative (N, K, 4) boxes and (N, K, classes) scores, in which those that the layout leaves out are 0.
    """

    arrange: Callable[[Decoded], Tensor]
    read: Callable[[Floats, Size, int], tuple[Floats, Floats]]
    is_opencvs: bool = False  # which has low scores cut to 0, and no axis for a batch of one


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
    best, label = found.scores.amax(-1, keepdim=True), found.scores.argmax(-1, keepdim=True)
    return torch.cat([centres - halves, centres + halves, best, label.float()], dim=-1)


def _from_deepstream(output: Floats, size: Size, classes: int) -> tuple[Floats, Floats]:
    low, high = output[..., :2], output[..., 2:4]
    boxes = (np.concatenate([(low + high) / 2, high - low], axis=-1) / (size * 2)).astype(np.float32)
    return boxes, output[..., 4:5] * (output[..., 5:] == np.arange(classes))


LAYOUTS = {
    "opencv": Layout(_as_opencv, _from_opencv, is_opencvs=True),
    "yolov8": Layout(_as_yolov8, _from_yolov8),
    "deepstream": Layout(_as_deepstream, _from_deepstream),
    "nms": Layout(_as_yolov8, _from_yolov8),  # after which onnx_nms.py adds its operators
}


class LaidOut(nn.Module):
    """The module to trace for a layout."""

    def __init__(self, network: Network, dtype: torch.dtype, layout: Layout, has_any_batch: bool) -> None:
        super().__init__()
        heads = network.graph.box_heads
        self.body = Program(network, raw=True, dtype=dtype)
        self.heads = nn.ModuleList(network.layers[head.index].for_inference() for head in heads)
        self._cut_offs = [cut_off(head) for head in heads] if layout.is_opencvs else []
        self._layout, self._keeps_batch = layout, has_any_batch or not layout.is_opencvs
        self.eval().requires_grad_(False)

    def forward(self, images: Tensor) -> Tensor:
        size, by_head = (images.shape[3], images.shape[2]), list[Sequence[Tensor]]()
        for number, x in enumerate(self.body(images)):
            head = cast("HeadLayer[Head]", self.heads[number])
            boxes, scores = head.decode(x, size)
            if self._cut_offs:
                scores = scores * (scores > self._cut_offs[number]).float()
            by_head.append((boxes, scores, head.objectness(head.predictions(x))))
        boxes, scores, objectness = (torch.cat(parts, dim=1) for parts in zip(*by_head, strict=True))
        output = self._layout.arrange(Decoded(boxes, scores, objectness, size))
        return output if self._keeps_batch else output.reshape(-1, output.shape[2])
