"""Darknet's .cfg and .weights files in PyTorch. The names in `__all__` are the whole public interface."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING

from .base.errors import DarknetError, DarknetWarning, StopTraining
from .base.machine import explaining_a_slim_install as _explaining_a_slim_install
from .compat import old_pickles as _old_pickles

_old_pickles.install()

__version__ = "0.2.0"
__all__ = [
    "Accuracy",
    "Classifications",
    "Classifier",
    "Conversion",
    "DarknetError",
    "DarknetWarning",
    "Dataset",
    "DetectionRun",
    "Detections",
    "Detector",
    "Evaluation",
    "Network",
    "Project",
    "Pruning",
    "StopTraining",
    "Training",
    "Verification",
    "convert",
    "darknet",
    "detect",
    "dnn",
    "evaluate",
    "init",
    "load",
    "prune",
    "train",
    "verify",
]

# These bring in torch or OpenCV, so they are imported on first use.
_HOMES = {
    "Classifications": ".predict.results",
    "Classifier": ".predict.detector",
    "Detections": ".predict.results",
    "Detector": ".predict.detector",
    "DetectionRun": ".predict.job",
    "detect": ".predict.job",
    "Network": ".network.network",
    "Evaluation": ".evaluation.average_precision",
    "Training": ".training.trainer",
    "Dataset": ".training.task",
    "Conversion": ".conversion.convert",
    "Verification": ".verification.report",
    "convert": ".conversion.convert",
    "verify": ".verification.verify",
    "Accuracy": ".evaluation.scorers",
    "evaluate": ".evaluation.evaluate",
    "init": ".data.project",
    "Project": ".data.project",
    "load": ".network.load",
    "Pruning": ".pruning.prune",
    "prune": ".pruning.prune",
    "train": ".training.train",
}

if _TYPE_CHECKING:
    from . import darknet, dnn
    from .conversion.convert import Conversion, convert
    from .data.project import Project, init
    from .evaluation.average_precision import Evaluation
    from .evaluation.evaluate import evaluate
    from .evaluation.scorers import Accuracy
    from .network.load import load
    from .network.network import Network
    from .predict.detector import Classifier, Detector
    from .predict.job import DetectionRun, detect
    from .predict.results import Classifications, Detections
    from .pruning.prune import Pruning, prune
    from .training.task import Dataset
    from .training.train import train
    from .training.trainer import Training
    from .verification.report import Verification
    from .verification.verify import verify
else:

    def __getattr__(name: str) -> object:
        if name in ("darknet", "dnn"):
            return _import_module(f".{name}", __name__)
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        with _explaining_a_slim_install():
            return getattr(_import_module(_HOMES[name], __name__), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
