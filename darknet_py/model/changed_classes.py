"""Carrying what a model knows over to another list of classes."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from ..base.types import Floats
from ..formats.weights import Param
from ..sections.spec import Spec
from .graph import Graph, prediction_layers
from .weights import Arrays

_UNLIKELY = -4.6  # the logit of 1%, at which a new class starts so that it does not claim the others' boxes


def with_classes(
    graph: Graph, layers: Iterable[Arrays], old_count: int, sources: Sequence[int | None]
) -> Iterator[Arrays]:
    """Rearrange the outputs of the layers that feed the heads, which `layers` has for `old_count` classes.

    `sources` has each new class's old number, or None if it had none. The outputs for boxes and objectness are kept.
    """
    heads = {layer.index: head.spec for head, layer in prediction_layers(graph)}
    for node, arrays in zip(graph.nodes, layers, strict=True):
        if node.index in heads:
            rows = _old_rows(heads[node.index], old_count, sources)
            arrays = {
                each.name: _gathered(arrays[each.name], rows, each) for each in node.params if each.name in arrays
            }
        yield arrays


def _old_rows(head: Spec, old_count: int, sources: Sequence[int | None]) -> list[int]:
    """For each new output, the old one that it takes over, or -1. A class has one for each anchor, in order."""
    rows_of = defaultdict(list)
    for row, label in enumerate(head.classes_of_inputs(old_count)):
        rows_of[label].append(row)
    waiting = {None: iter(rows_of[None])} | {
        new: iter([] if old is None else rows_of[old]) for new, old in enumerate(sources)
    }
    return [next(waiting[label], -1) for label in head.classes_of_inputs(len(sources))]


def _gathered(values: Floats, rows: list[int], param: Param) -> Floats:
    fresh = np.full((1, *values.shape[1:]), _UNLIKELY if param.name == "bias" else param.initial, np.float32)
    return np.concatenate([values, fresh])[rows]
