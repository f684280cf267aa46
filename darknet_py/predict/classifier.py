"""The public `Classifier`, which says what a whole picture shows."""

from ..base.types import Device, Size
from ..engines.options import InferenceOptions
from ..formats.files import StrPath
from ..media.sources import Source
from ..model.class_names import Names
from ..network.resolve import ModelArgument, resolve_model
from .pipeline import ClassificationPipeline
from .predictor import Predictor
from .results import Classifications


class Classifier(Predictor[Classifications]):
    """Ranks the classes of a picture as C's `classifier predict` does. It is used like a Detector.

    Pictures are centre-cropped, unless `letterbox` asks for the way of pjreddie's Darknet.
    """

    def __init__(
        self,
        model: ModelArgument,
        weights: StrPath | None = None,
        *,
        names: Names | None = None,
        device: Device | None = None,
        size: Size | None = None,
        engine: str = "auto",
        precision: str = "fp32",
        letterbox: bool | None = None,
        calibrate: Source | None = None,
        pixels: str = "auto",
    ) -> None:
        inference = InferenceOptions(
            engine=engine, precision=precision, device=device, letterbox=letterbox, calibrate=calibrate, pixels=pixels
        )
        super().__init__(ClassificationPipeline(resolve_model(model, weights, size).frozen(), names, inference))
