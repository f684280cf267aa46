"""Finding objects."""

from collections.abc import Sequence
from numbers import Real
from typing import cast

import numpy as np
import torch
from torch import Tensor

from .._class_names import Names
from .._errors import DarknetError
from .._formats.files import StrPath
from .._formats.weights import Floats
from .._graph import Graph
from .._load import Device
from .._media import resize
from .._media.pictures import Frame
from .._network import Network
from .._nms import select
from .._results import Candidates, Detections
from .._sections.base import Size
from .._sections.head import Head
from .._sections.head_layer import HeadLayer
from .predictor import Predictor, require_finite


class Detector(Predictor[Detections]):
    """Finds objects as C's `detector test` does. Call it on a picture, or use `stream` for many.

    `model` is a cfg's path, a bundled cfg's name or a network from `load`. `names` is a list, a .names file or a
    .data file. `nms=0` turns suppression off, and `letterbox=None` follows the cfg.
    """

    def __init__(
        self,
        model: StrPath | Network,
        weights: StrPath | None = None,
        *,
        names: Names | None = None,
        device: Device | None = None,
        size: Size | None = None,
        engine: str = "auto",
        precision: str = "fp32",
        thresh: float = 0.25,
        nms: float = 0.45,
        letterbox: bool | None = None,
    ) -> None:
        self._thresh, self._nms = fraction("thresh", thresh), fraction("nms", nms)
        super().__init__(model, weights, names, device, size, engine, precision)
        self._letterbox = self._graph.net.letter_box if letterbox is None else letterbox

    def _require_suitable(self, graph: Graph) -> None:
        if not graph.box_heads:
            advice = "it is a classifier, so use classify" if graph.heads else "darknet_py.load gives its raw output"
            raise DarknetError(f"{graph.file} has no [yolo] or [region] head to detect with; {advice}")
        graph.require("decoding", "detection")
        super()._require_suitable(graph)

    def _fit(self, frame: Frame) -> Floats:
        return resize.fitted(frame.pixels, self._graph.size, "letterbox" if self._letterbox else "stretch")

    def _results(self, outputs: tuple[Tensor, ...], batch: Sequence[Frame]) -> list[Detections]:
        heads = cast(list[HeadLayer[Head]], self._heads)
        likely = [
            head.decode_likely(output, self._graph.size, self._thresh)
            for head, output in zip(heads, outputs, strict=True)
        ]
        pictures, boxes, scores = (torch.cat(parts).cpu().numpy() for parts in zip(*likely, strict=True))
        return [
            self._detections(boxes[pictures == number], scores[pictures == number], frame)
            for number, frame in enumerate(batch)
        ]

    def _detections(self, boxes: Floats, scores: Floats, frame: Frame) -> Detections:
        require_finite(scores, frame)
        if self._letterbox:
            boxes = resize.without_letterbox(boxes, frame.size, self._graph.size)
        exponent = self._graph.box_heads[-1].spec.nms_exponent  # the last head's, as in test_detector
        with np.errstate(all="ignore"):
            kept, class_ids = select(boxes, scores, self._thresh, self._nms, exponent)
            centres, halves = boxes[kept, :2], boxes[kept, 2:] / 2
            xyxy = (np.hstack([centres - halves, centres + halves]) * (frame.size * 2)).astype(np.float32)
        require_finite(xyxy, frame)
        return Detections(
            xyxy=xyxy,
            score=scores[kept, class_ids],
            class_id=class_ids.astype(np.int64),
            _candidate=kept,
            _candidates=Candidates(boxes, scores * (scores > np.float32(self._thresh))),
            _names=self._names,
            _frame=frame,
        )


def fraction(name: str, value: float) -> float:
    if not (isinstance(value, Real) and 0 <= value <= 1):
        raise DarknetError(f"{name} must be a number from 0 to 1, not {value!r}")
    return float(value)
