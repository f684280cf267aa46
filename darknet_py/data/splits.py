"""Reading a data set's pictures to train on or to score, checked against what the cfg can take."""

import numpy as np

from ..base.types import Floats
from ..model.graph import Graph
from .dataset import DatasetReader
from .labelled import LabelledPictures


def read_training(dataset: DatasetReader, graph: Graph) -> LabelledPictures:
    """The pictures to train on. Each is decoded now, so that a damaged one shows before the first update."""
    dataset.check_for_training(graph)
    if not graph.box_heads:
        return dataset.read_classes("train", graph.classes, check_pictures=True)
    head = graph.box_heads[-1].spec
    train = dataset.read_boxes(
        "train", graph.classes, check_pictures=True, allow_class_only=head.takes_class_only_labels
    )
    if head.map:
        lines = len(head.map.classes)
        has_box = train.rows[:, 1:].any(1)
        for row in np.flatnonzero(has_box & (train.rows[:, 0] >= lines)):
            picture = train.pictures[int(np.searchsorted(train.ends, row, side="right")) - 1]
            dataset.report.add(
                f"its label's class {train.rows[row, 0]:.0f} is past the {lines} lines of the cfg's map", picture
            )
    has_class_only_labels = head.takes_class_only_labels and train.is_class_only.any()
    if dataset.fraction_setting("classification_share") is not None and not has_class_only_labels:
        message = "classification_share needs a [region] with a tree, and pictures labelled `CLASS 0 0 0 0`"
        dataset.report.add(message, dataset.path)
    return train


def read_validation(
    dataset: DatasetReader, classes: int | None, *, check_pictures: bool
) -> tuple[LabelledPictures, list[Floats]]:
    """The pictures to score a detector on, and each one's difficult boxes."""
    if (split := dataset.scored_split) == "train":
        dataset.report.warn("it has no valid list, so the training pictures are scored, as in C", dataset.path)
    valid = dataset.read_boxes(split, classes, check_pictures=check_pictures)
    return valid, dataset.difficult_boxes(split, valid.pictures, classes)
