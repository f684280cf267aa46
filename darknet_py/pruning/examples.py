"""What `data` gives to pruning: augmented pictures to measure on, and a score if they have labels.

Its classes are matched to the model's by name, since either may have more, or another order.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import count, islice

import numpy as np

from ..base.errors import DarknetError, log, option
from ..base.types import Floats
from ..data.dataset import DarknetDataset, LabelledPictures, PictureFolder, Split, read_training
from ..evaluation.scorers import Scorer
from ..formats.labels import find_labels
from ..model.graph import Graph
from ..model.model import Model
from ..training.loader import MiniBatch, MiniBatches
from ..training.schedule import SizeSchedule
from ..training.task import Teacher, can_teach, samples_of

MINI_BATCH = 4


def has_labels(dataset: DarknetDataset, graph: Graph) -> bool:
    if isinstance(dataset, PictureFolder):
        return False
    return not graph.box_heads or any(map(find_labels, dataset.pictures("train")))


class Examples:
    """Where a detector's pictures have no labels, the boxes that the whole `model` finds stand in for them."""

    def __init__(self, dataset: DarknetDataset, model: Model, names: list[str]) -> None:
        graph = replace(model.graph, net=replace(model.graph.net, batch=MINI_BATCH, subdivisions=1))
        self._teacher: Teacher | None = None
        self.scorer: Scorer | None = None
        if has_labels(dataset, graph):
            train = read_training(dataset, graph)
            self.scorer = Scorer(dataset, graph, names, "cpu")
        elif not can_teach(graph):
            raise DarknetError(
                f"{dataset.path}: {graph.file} cannot label pictures itself; give a .data file with labels"
            )
        else:
            log.info("no labels are read from %s, so the model's own detections stand in for them", dataset.path)
            self._teacher = Teacher(model, graph, "cpu", names)
            train = dataset.read_pictures("train")
        mini_batches = MiniBatches(samples_of(dataset, graph, train), SizeSchedule(graph, seed=0))
        dataset.report.raise_or_warn()
        self._stream = map(mini_batches.at_the_cfgs_size, count())

    def take(self, pictures: int) -> Iterator[MiniBatch]:
        """The next so many pictures, with their labels if they have any."""
        return islice(self._stream, pictures // MINI_BATCH)

    def take_labelled(self, pictures: int) -> list[MiniBatch]:
        return [self._teacher.add_pseudo_labels(each) if self._teacher else each for each in self.take(pictures)]


def for_classes(dataset: DarknetDataset, names: Sequence[str], kept: Sequence[int]) -> DarknetDataset:
    """The data set with its labels numbered as the `kept` classes are, of a model that has these `names`.

    It is the data set itself if they are so already. One with no names is taken to have the model's.
    """
    own = [name.casefold() for name in names]
    listed = [name.casefold() for name in dataset.listed_names()] or own
    if lacking := [names[number] for number in kept if own[number] not in listed]:
        raise DarknetError(
            f"{dataset.path} has no class {lacking[0]!r}, so its labels do not fit the model. Keep only its classes "
            f"with {option('classes')} or, if it just spells them otherwise, give its names with {option('names')}"
        )
    labels = list(kept) if listed == own else [listed.index(own[number]) for number in kept]
    return dataset if labels == list(range(len(listed))) else _Renumbered(dataset, len(listed), labels)


class _Renumbered(DarknetDataset):
    """A data set of `count` classes, read as one of just these `labels`, in their order."""

    def __init__(self, whole: DarknetDataset, count: int, labels: Sequence[int]) -> None:
        super().__init__(whole.settings, whole.report, whole.pixels)
        self._numbers = np.full(count, -1)
        self._numbers[list(labels)] = range(len(labels))

    def read_boxes(self, split: Split, classes: int | None, **options: bool) -> LabelledPictures:
        read = super().read_boxes(split, len(self._numbers), **options)
        labels = [self._renumbered(read.labels(index)) for index in range(len(read))]
        return LabelledPictures.of(read.pictures, labels, read.sizes)

    def difficult_boxes(self, split: Split, pictures: Sequence[str], classes: int | None) -> list[Floats]:
        return [self._renumbered(rows) for rows in super().difficult_boxes(split, pictures, len(self._numbers))]

    def class_map(self, classes: int) -> None:
        """The .data file's map is for the classes before they were renumbered."""

    def _renumbered(self, rows: Floats) -> Floats:
        numbers = self._numbers[rows[:, 0].astype(int)]
        return np.column_stack([numbers, rows[:, 1:]]).astype(np.float32)[numbers >= 0]
