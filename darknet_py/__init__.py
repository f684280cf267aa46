"""Darknet's .cfg and .weights files in PyTorch. The names in `__all__` are the whole public interface."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING

from ._errors import DarknetError, DarknetWarning

__version__ = "0.1.0"
__all__ = [
    "Accuracy",
    "Classifications",
    "Classifier",
    "Conversion",
    "DarknetError",
    "DarknetWarning",
    "Detections",
    "Detector",
    "Evaluation",
    "Network",
    "Training",
    "Verification",
    "convert",
    "darknet",
    "dnn",
    "evaluate",
    "load",
    "train",
    "verify",
]

# These bring in torch or OpenCV, so they are imported on first use.
_HOMES = {
    "Classifications": "._results",
    "Classifier": "._predict.classifier",
    "Detections": "._results",
    "Detector": "._predict.detector",
    "Network": "._network",
    "Evaluation": "._metrics",
    "Training": "._training.train",
    "Conversion": "._convert",
    "Verification": "._verification.report",
    "convert": "._convert",
    "verify": "._verification.verify",
    "Accuracy": "._accuracy",
    "evaluate": "._evaluate",
    "load": "._load",
    "train": "._training.train",
}

if _TYPE_CHECKING:
    from . import darknet, dnn
    from ._accuracy import Accuracy
    from ._convert import Conversion, convert
    from ._evaluate import evaluate
    from ._load import load
    from ._metrics import Evaluation
    from ._network import Network
    from ._predict.classifier import Classifier
    from ._predict.detector import Detector
    from ._results import Classifications, Detections
    from ._training.train import Training, train
    from ._verification.report import Verification
    from ._verification.verify import verify
else:

    def __getattr__(name: str) -> object:
        if name in ("darknet", "dnn"):
            return _import_module(f".{name}", __name__)
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(_import_module(_HOMES[name], __name__), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
