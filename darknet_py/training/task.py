"""What a network is trained on and scored by: detection or classification."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ..base.errors import is_as_darknet
from ..data.dataset import DatasetReader
from ..data.labelled import LabelledPictures
from ..data.obstacles import warn_of_the_data
from ..data.splits import read_training
from ..engines.options import InferenceOptions
from ..evaluation.scorers import ClassificationScorer, DetectionScorer
from ..model.class_names import are_numbers, class_names
from ..model.graph import Graph
from ..model.model import Model
from ..predict.pipeline import ClassificationPipeline
from .augmentation.classification import ClassificationSamples
from .augmentation.detection import DetectionSamples
from .loader import MiniBatch, Samples
from .options import TrainingOptions
from .teacher import Teacher

Score = Callable[[Model], tuple[float, tuple[float, ...] | None]]  # the score, and a detector's AP for each class


@dataclass(frozen=True)
class Task:
    """All that differs between training a detector and training a classifier."""

    samples: Samples
    train: LabelledPictures
    names: list[str]
    score: Score | None  # mAP or top-k accuracy on the validation pictures, if the run is scored
    scored_classes: Sequence[str] = ()  # those that have an AP
    teacher: Teacher | None = None

    def taught(self, mini_batch: MiniBatch) -> MiniBatch:
        return self.teacher.taught(mini_batch) if self.teacher else mini_batch


def read_task(dataset: DatasetReader, graph: Graph, options: TrainingOptions, teacher: Teacher | None) -> Task:
    """Read the labels and the class names. Faults in them go into `dataset.report`, for the caller to show."""
    train = dataset.read_pictures("train") if options.no_labels else read_training(dataset, graph)
    is_named = not options.no_labels or len(dataset.listed_names()) == graph.classes
    names = class_names(dataset.names() if is_named else None, graph, None)
    if teacher:
        teacher.compare_names(names)
        names = teacher.names if are_numbers(names) else names
    if not options.no_labels:
        warn_of_the_data(dataset, graph, train, names)
    samples = samples_of(dataset, graph, train)
    if not options.map:
        return Task(samples, train, names, None, teacher=teacher)
    if not graph.box_heads:
        return Task(samples, train, names, _top_k(dataset, graph, names))
    scorer = DetectionScorer(dataset, graph, check_pictures=True)

    def score(model: Model) -> tuple[float, tuple[float, ...]]:
        result = scorer(scorer.pipeline(model, names, InferenceOptions(pixels=dataset.pixels)), [options.iou_thresh])
        if options.as_darknet and result.darknet:
            result = result.darknet
        ap = [math.nan if number in result.unlabelled else ap for number, ap in enumerate(result.ap.tolist())]
        return result.map, tuple(ap)

    return Task(samples, train, names, score, [names[number] for number in scorer.classes], teacher)


def samples_of(dataset: DatasetReader, graph: Graph, train: LabelledPictures) -> Samples:
    """What makes augmented pictures of `train`, as the cfg says."""
    as_darknet = is_as_darknet(dataset.pixels)
    if not graph.box_heads:
        return ClassificationSamples(graph, train, as_darknet)
    if graph.net.has_cutmix:
        message = "cutmix is for classifiers, so it is ignored, as in C"
        dataset.report.warn(message, graph.file, graph.net_section.line_of("cutmix"))
    return DetectionSamples(graph, train, dataset.fraction_setting("classification_share"), as_darknet)


def _top_k(dataset: DatasetReader, graph: Graph, names: list[str]) -> Score:
    scorer = ClassificationScorer(dataset, graph, check_pictures=True)
    return lambda model: (
        scorer(ClassificationPipeline(model, names, InferenceOptions(pixels=dataset.pixels))).top_k,
        None,
    )
