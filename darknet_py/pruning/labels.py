"""Matching a data set's classes to a model's. They go by name, since either may have more, or another order."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ..base.errors import DarknetError
from ..base.types import Floats
from ..data.dataset import DatasetReader, Split
from ..data.labelled import LabelledPictures


def for_classes(dataset: DatasetReader, names: Sequence[str], kept: Sequence[int]) -> DatasetReader:
    """The data set with its labels numbered as the `kept` classes are, of a model that has these `names`.

    It is the data set itself if they are so already. One with no names is taken to have the model's.
    """
    own = [name.casefold() for name in names]
    listed = [name.casefold() for name in dataset.listed_names()] or own
    if lacking := [names[number] for number in kept if own[number] not in listed]:
        raise DarknetError(
            f"{dataset.path} has no class {lacking[0]!r}, so its labels do not fit the model. Keep only its classes "
            "with --classes or, if it just spells them otherwise, give its names with --names"
        )
    labels = list(kept) if listed == own else [listed.index(own[number]) for number in kept]
    return dataset if labels == list(range(len(listed))) else _Renumbered(dataset, len(listed), labels)


class _Renumbered(DatasetReader):
    """A data set of `count` classes, read as one of just these `labels`, in their order."""

    def __init__(self, whole: DatasetReader, count: int, labels: Sequence[int]) -> None:
        super().__init__(whole.path, whole.report)
        self._whole, self._numbers = whole, np.full(count, -1)
        self._numbers[list(labels)] = range(len(labels))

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
