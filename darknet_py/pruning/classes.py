"""Keeping only some of a detector's classes. Each has outputs of its own, so the others' scores do not change."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from ..base.errors import DarknetError
from ..base.types import Floats
from ..data.dataset import DatasetReader, Split
from ..data.labelled import LabelledPictures
from ..model import base_anchors
from ..model.changed_classes import old_rows
from ..model.graph import prediction_layers
from ..network.network import Network, decode, head_layers
from ..network.proof import seeded_input
from .removing import arrays_of, edited_graph, rebuilt


def with_only_classes(network: Network, classes: Sequence[int]) -> Network:
    """A new network for these classes, which it numbers in this order."""
    graph, layers = network.graph, arrays_of(network)
    feeders = {head.index: layer for head, layer in prediction_layers(graph)}
    edits: dict[int, dict[str, object]] = {}
    for head in graph.heads:
        if head.spec.predicts == "classes" or head.spec.word_tree or getattr(head.spec, "softmax", False):
            raise DarknetError(
                f"{head} has a softmax or a tree, in which each class's score depends on the others, so none can be "
                "removed; `detect --classes` leaves them out of the results"
            )
        if (feeder := feeders.get(head.index)) is None or not feeder.spec.width_key or getattr(head.spec, "map", None):
            raise DarknetError(f"{head} has a map, or no layer of its own that predicts its classes")
        rows = old_rows(head.spec, graph.classes, classes)
        layers[feeder.index] = {name: array[rows] for name, array in layers[feeder.index].items()}
        counters = getattr(head.spec, "counters_per_class", ())
        edits[feeder.section.line] = {feeder.spec.width_key: len(rows)}
        edits[head.section.line] = {
            "classes": len(classes),
            "counters_per_class": ",".join(str(counters[number]) for number in classes)
            if len(counters) == graph.classes
            else None,
            base_anchors.KEY: None,
        }
    try:
        smaller = rebuilt(edited_graph(graph, edits), layers)
        is_same = torch.allclose(_scores(smaller), _scores(network)[..., list(classes)], atol=1e-4)
    except (DarknetError, RuntimeError):  # the layers no longer fit each other, or their weights
        is_same = False
    if not is_same:
        raise DarknetError(
            f"{graph.file}: a layer that feeds a head has groups or other readers, so its classes must stay"
        )
    return smaller


@torch.no_grad()
def _scores(network: Network) -> torch.Tensor:
    return decode(head_layers(network), network(seeded_input(network.graph, 1)), network.size)[1]


class WithOnlyClasses(DatasetReader):
    """A data set for all `count` classes of a model, read as one for the classes that it keeps."""

    def __init__(self, whole: DatasetReader, count: int, classes: Sequence[int]) -> None:
        super().__init__(whole.path, whole.report)
        self._whole, self._numbers = whole, np.full(count, -1)
        self._numbers[list(classes)] = range(len(classes))

    def has(self, split: Split) -> bool:
        return self._whole.has(split)

    def origin(self, split: Split) -> Path:
        return self._whole.origin(split)

    def pictures(self, split: Split) -> list[Path]:
        return self._whole.pictures(split)

    def boxes_of(
        self, split: Split, pictures: Sequence[Path], classes: int | None, allow_class_only: bool
    ) -> LabelledPictures:
        read = self._whole.boxes_of(split, pictures, len(self._numbers), allow_class_only)
        return LabelledPictures.of(pictures, [self._renumbered(read.labels(index)) for index in range(len(read))])

    def difficult_boxes(self, split: Split, pictures: Sequence[str], classes: int | None) -> list[Floats]:
        return [self._renumbered(rows) for rows in self._whole.difficult_boxes(split, pictures, len(self._numbers))]

    def _renumbered(self, rows: Floats) -> Floats:
        numbers = self._numbers[rows[:, 0].astype(int)]
        return np.column_stack([numbers, rows[:, 1:]]).astype(np.float32)[numbers >= 0]
