"""What a network is trained on and scored by."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from .._class_names import class_names
from .._dataset import read_dataset, read_validation
from .._errors import DarknetError, Report
from .._evaluate import MAP_THRESH, tallied
from .._formats.data import DataFile
from .._graph import Graph
from .._metrics import Tally
from .._network import Network
from .._predict.detector import Detector
from .detection_samples import DetectionSamples
from .loader import Samples


@dataclass(frozen=True)
class Task:
    samples: Samples
    pictures: int
    names: list[str]
    score: Callable[[Network], float] | None


def read_task(file: DataFile, graph: Graph, is_scored: bool, iou_thresh: float, report: Report) -> Task:
    """Reports every fault in the data before any of it is used."""
    if not graph.box_heads:
        raise DarknetError(f"{graph.file} has no head to train")
    dataset = read_dataset(file, "train", graph.classes, report)
    names = class_names(file.file("names", report) if "names" in file.entries else None, graph, None)
    if graph.net.has_cutmix:
        report.warn(
            "cutmix is for classifiers, so it is ignored, as in C", graph.file, graph.net_section.line_of("cutmix")
        )
    valid = read_validation(file, graph.classes, report, decode=True) if is_scored else None

    def mean_average_precision(network: Network) -> float:
        assert valid
        tally = Tally(names)
        deque(tallied(Detector(network, names=names, engine="torch", thresh=MAP_THRESH), *valid, tally), maxlen=0)
        return tally.result([iou_thresh], points=0, thresh=0.25).map

    return Task(DetectionSamples(graph, dataset), len(dataset), names, mean_average_precision if valid else None)
