"""What `--data` gives to pruning: augmented pictures to measure on, and a score if they have labels."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from itertools import count, islice

from ..base.errors import DarknetError
from ..data.dataset import DatasetReader
from ..data.splits import read_training
from ..data.unlabelled import PictureFolder
from ..engines.options import InferenceOptions
from ..evaluation.scorers import ClassificationScorer, DetectionScorer
from ..formats.labels import find_labels
from ..model.graph import Graph
from ..model.model import Model
from ..predict.pipeline import ClassificationPipeline
from ..training.loader import MiniBatch, MiniBatches
from ..training.schedule import SizeSchedule
from ..training.task import samples_of
from ..training.teacher import Teacher, can_teach

MINI_BATCH = 4

_log = logging.getLogger("darknet_py")


def has_labels(dataset: DatasetReader, graph: Graph) -> bool:
    if isinstance(dataset, PictureFolder):
        return False
    return not graph.box_heads or any(map(find_labels, dataset.pictures("train")))


class Examples:
    """Where a detector's pictures have no labels, the boxes that the whole `model` finds stand in for them."""

    def __init__(self, dataset: DatasetReader, model: Model, names: list[str]) -> None:
        graph = replace(model.graph, net=replace(model.graph.net, batch=MINI_BATCH, subdivisions=1))
        self._names = names
        self._pixels = dataset.pixels
        self._teacher: Teacher | None = None
        self._scorer: DetectionScorer | ClassificationScorer | None = None
        if has_labels(dataset, graph):
            train = read_training(dataset, graph)
            self._scorer = (DetectionScorer if graph.box_heads else ClassificationScorer)(
                dataset, graph, check_pictures=True
            )
        elif not can_teach(graph):
            raise DarknetError(
                f"{dataset.path}: {graph.file} cannot label pictures itself; give a .data file with labels"
            )
        else:
            _log.info("no labels are read from %s, so the model's own detections stand in for them", dataset.path)
            self._teacher, train = Teacher(model, graph, "cpu", names), dataset.read_pictures("train")
        mini_batches = MiniBatches(samples_of(dataset, graph, train), SizeSchedule(graph, seed=0))
        dataset.report.raise_or_warn()
        self._stream = map(mini_batches.at_the_cfgs_size, count())

    def take(self, pictures: int) -> Iterator[MiniBatch]:
        """The next so many pictures, with their labels if they have any."""
        return islice(self._stream, pictures // MINI_BATCH)

    def take_labelled(self, pictures: int) -> list[MiniBatch]:
        return [self._teacher.taught(each) if self._teacher else each for each in self.take(pictures)]

    def score(self, model: Model) -> float | None:
        """A detector's mAP at an IoU of 0.5, or a classifier's top-k accuracy, on the validation pictures."""
        inference = InferenceOptions(device="cpu", pixels=self._pixels)
        if isinstance(self._scorer, DetectionScorer):
            return self._scorer(self._scorer.pipeline(model, self._names, inference), [0.5]).map
        return self._scorer(ClassificationPipeline(model, self._names, inference)).top_k if self._scorer else None
