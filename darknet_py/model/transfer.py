"""Carrying what a model knows over to another list of classes.

A comment in which `init` records the anchors that a head had in the base cfg.

A weights file does not say which anchors it was trained with, and its box outputs mean nothing without them.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice, takewhile
from typing import Any

import numpy as np

from ..base.errors import DarknetError, warn
from ..base.types import Floats
from ..formats.weights import Param
from ..sections.heads import AnchorHead, Head
from ..sections.merging import Shortcut
from ..sections.resampling import Pool
from ..sections.spec import Node, Spec
from .graph import Graph, prediction_layers
from .weights import Arrays

BASE_ANCHORS_KEY = "#base_classes_and_anchors"


def base_anchors_comment(base: Head) -> str:
    return ",".join(f"{number:g}" for number in (base.classes, *(side for size in base.anchor_sizes for side in size)))


def base_anchors(head: Node[Head], classes: int) -> list[tuple[float, float]] | None:
    """The anchor that each of the head's boxes had, if the base cfg was for this many classes too."""
    after = islice(head.section.source.text.lines, head.section.line, None)
    for line in takewhile(lambda line: not line.lstrip().startswith("["), after):
        if found := re.fullmatch(rf"{BASE_ANCHORS_KEY}=([0-9]+)((?:,[0-9]+\.?[0-9]*)+)", line.strip()):
            sides = list(map(float, found[2].split(",")[1:]))
            if int(found[1]) == classes and len(sides) == 2 * len(head.spec.anchor_sizes) and min(sides) > 0:
                return list(zip(sides[::2], sides[1::2], strict=True))
    return None


_UNLIKELY = -4.6  # the logit of 1%, at which a new class starts so that it does not claim the others' boxes


def with_classes(
    graph: Graph, layers: Iterable[Arrays], old_count: int, sources: Sequence[int | None]
) -> Iterator[Arrays]:
    """Rearrange the outputs of the layers that feed the heads, which `layers` has for `old_count` classes.

    `sources` has each new class's old number, or None if it had none. The outputs for boxes and objectness are kept.
    """
    heads = {layer.index: head for head, layer in prediction_layers(graph)}
    for node, arrays in zip(graph.nodes, layers, strict=True):
        if node.index in heads:
            rows = old_rows(heads[node.index].spec, old_count, sources)
            arrays = {
                each.name: _gathered(arrays[each.name], rows, each) for each in node.params if each.name in arrays
            }
            if "bias" in arrays:
                arrays = {**arrays, "bias": arrays["bias"] + _shifts_for_new_anchors(heads[node.index], old_count)}
        yield arrays


def _shifts_for_new_anchors(head: Node[Any], old_count: int) -> Floats | float:
    """What to add to the biases so that boxes keep their sizes: old anchor * exp(t) = new * exp(t + ln(old / new))."""
    if not isinstance(spec := head.spec, AnchorHead) or (old := base_anchors(head, old_count)) is None:
        return 0.0
    if getattr(spec, "new_coords", False):
        warn(f"{head} has other anchors than the weights were trained with, so its boxes must be learned again")
        return 0.0
    shifts, step = np.zeros((len(old), spec.entries), np.float32), spec.box_entries // 4
    shifts[:, 2 * step : 4 * step : step] = np.log(np.divide(old, spec.anchor_sizes))
    return shifts.ravel()


def old_rows(head: Spec, old_count: int, sources: Sequence[int | None]) -> list[int]:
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


def backbone_length(graph: Graph) -> int:
    """The number of layers up to the end of the last downsampling stage, much as in the published .conv files.

    That stage starts where the map is first at its smallest. It ends before spatial pyramid pooling, before the map
    grows again or before the layer that feeds a head. Without such pooling, a stage of residual blocks ends with them.
    """
    first_feeder = min((layer.index for _, layer in prediction_layers(graph)), default=0)
    # A map of 1x1 is a gate's or a classifier's, and no stage.
    maps = [node for node in graph.nodes[:first_feeder] if node.shape.grid != (1, 1)]
    if not maps:
        raise DarknetError(f"{graph.file} has no backbone; give --freeze a number of layers")
    start = min(maps, key=lambda node: node.shape.width * node.shape.height)
    stage = list(takewhile(lambda node: node.shape.grid == start.shape.grid, maps[maps.index(start) :]))
    if pool := next((node for node in stage[1:] if isinstance(node.spec, Pool)), None):
        return pool.index
    if not any(isinstance(node.spec, Shortcut) for node in stage):
        return stage[-1].index + 1
    # A cross-stage partial (CSP) stage ends with a route and one convolution.
    return max(
        node.index + 1 + node.spec.is_route for node in stage if isinstance(node.spec, Shortcut) or node.spec.is_route
    )
