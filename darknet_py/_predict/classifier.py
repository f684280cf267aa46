"""Naming whole pictures."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from .._class_names import Names
from .._errors import DarknetError
from .._formats.files import StrPath
from .._graph import Graph
from .._media.pictures import Frame
from .._media.sources import Source
from .._results import Classifications
from .._sections.base import Size
from .predictor import Predictor, require_finite

if TYPE_CHECKING:
    from .._load import Device
    from .._network import Network


class Classifier(Predictor[Classifications]):
    """Ranks the classes of a picture as C's `classifier predict` does. It is used like a Detector.

    Pictures are centre-cropped, unless `letterbox` asks for the way of pjreddie's Darknet.
    """

    def __init__(
        self,
        model: "StrPath | Network",
        weights: StrPath | None = None,
        *,
        names: Names | None = None,
        device: "Device | None" = None,
        size: Size | None = None,
        engine: str = "auto",
        precision: str = "fp32",
        letterbox: bool | None = None,
        calibrate: Source | None = None,
    ) -> None:
        super().__init__(model, weights, names, device, size, engine, precision, letterbox, calibrate)

    def _require_suitable(self, graph: Graph) -> None:
        if graph.box_heads or not graph.heads:
            advice = "it is a detector, so use detect" if graph.heads else "darknet_py.load gives its raw output"
            raise DarknetError(f"{graph.file} has no final [softmax] to classify with; {advice}")
        super()._require_suitable(graph)

    def _results(self, outputs: Any, batch: Sequence[Frame]) -> list[Classifications]:
        results = []
        for scores, frame in zip(self._engine.decoded(outputs)[0], batch, strict=True):
            require_finite(scores, frame)
            ranking = np.argsort(-scores, kind="stable").astype(np.int64)
            results.append(Classifications(score=scores[ranking], class_id=ranking, _names=self._names, _frame=frame))
        return results
