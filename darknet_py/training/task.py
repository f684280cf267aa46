"""What a network is trained on and scored by: detection or classification.

The public `Dataset`, for people who write their own training loop.
"""

import math
import os
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.utils import data as torch_data

from ..base.errors import DarknetError, Report
from ..base.files import StrPath
from ..base.limits import is_as_darknet
from ..data.dataset import DarknetDataset, LabelledPictures, open_dataset, read_training
from ..data.warnings import warn_of_the_data
from ..engines.spec import InferenceOptions
from ..evaluation.scorers import ClassificationScorer, DetectionScorer
from ..model.classes import are_numbers, class_names
from ..model.graph import Graph
from ..model.model import Model, open_model
from ..network.in_memory import unwrapped
from ..network.resolve import ModelArgument
from ..predict.pipeline import ClassificationPipeline
from .augmentation import ClassificationSamples, DetectionSamples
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


def read_task(dataset: DarknetDataset, graph: Graph, options: TrainingOptions, teacher: Teacher | None) -> Task:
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


def samples_of(dataset: DarknetDataset, graph: Graph, train: LabelledPictures) -> Samples:
    """What makes augmented pictures of `train`, as the cfg says."""
    as_darknet = is_as_darknet(dataset.pixels)
    if not graph.box_heads:
        return ClassificationSamples(graph, train, as_darknet)
    if graph.net.has_cutmix:
        message = "cutmix is for classifiers, so it is ignored, as in C"
        dataset.report.warn(message, graph.file, graph.net_section.line_of("cutmix"))
    return DetectionSamples(graph, train, dataset.settings.share("classification_share"), as_darknet)


def _top_k(dataset: DarknetDataset, graph: Graph, names: list[str]) -> Score:
    scorer = ClassificationScorer(dataset, graph, check_pictures=True)
    return lambda model: (
        scorer(ClassificationPipeline(model, names, InferenceOptions(pixels=dataset.pixels))).top_k,
        None,
    )


class Dataset(torch_data.Dataset[tuple[Tensor, Tensor]]):
    """The training pictures of a .data file, at a model's size and with its cfg's augmentation.

    Item i is made from picture i, joined with others if the cfg has mosaic or mixup. It is the (C, H, W) input and its
    truth, and is augmented differently each time that it is taken.
    """

    def __init__(self, data: StrPath, model: ModelArgument, seed: int = 0, *, pixels: str = "auto") -> None:
        if not isinstance(seed, int | np.integer) or seed < 0:
            raise DarknetError(f"seed must be a whole number from 0 up, not {seed!r}")
        graph = open_model(model, None).graph if isinstance(model, str | os.PathLike) else unwrapped(model).graph
        if not graph.heads:
            raise DarknetError(f"{graph.file} has no head, so it takes no labels")
        graph.require("training")
        dataset = open_dataset(data, Report(), model, pixels)
        self._samples: Samples = samples_of(dataset, graph, read_training(dataset, graph))
        dataset.report.raise_or_warn()
        self._seed: int = seed
        self._visits: Counter[int] = Counter()

    def __len__(self) -> int:
        return len(self._samples.dataset)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        """A DataLoader's workers get a new copy of the counts for each epoch, but also a new seed from torch."""
        index, worker = range(len(self))[index], torch_data.get_worker_info()
        random = np.random.default_rng([self._seed, index, self._visits[index], worker.seed if worker else 0])
        self._visits[index] += 1
        sample = self._samples(self._samples.graph.size, random, index)
        return torch.from_numpy(sample.pixels.transpose(2, 0, 1) / np.float32(255)), torch.from_numpy(sample.truth)

    @staticmethod
    def collate(items: Sequence[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
        """Join items into the `x` that a network takes and the `truth` that its `loss` takes."""
        inputs, truths = zip(*items, strict=True)
        if truths[0].dim() == 1:  # a classifier's
            return torch.stack(inputs), torch.stack(truths)
        numbered = [torch.nn.functional.pad(rows, (1, 0), value=number) for number, rows in enumerate(truths)]
        return torch.stack(inputs), torch.cat(numbered)
