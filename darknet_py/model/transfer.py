"""Transfer learning: where a network's backbone ends, and how its weights carry over to another list of classes.

A weights file does not say which anchors it was trained with, and its box outputs mean nothing without them. So when
`init` gives a head new anchors, it records the old ones in a comment of the new cfg, which is read back here.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import takewhile
from typing import Any

import numpy as np

from ..base.errors import DarknetError, option, warn
from ..base.types import Floats
from ..formats.weights import Param
from ..sections.heads import AnchorHead, Head
from ..sections.merging import Shortcut
from ..sections.resampling import Pool
from ..sections.spec import Node, Spec
from .graph import Graph, prediction_layers
from .weights import Arrays

BASE_ANCHORS_KEY = "#base_classes_and_anchors"
_UNLIKELY = -4.6  # the logit of 1%, at which a new class starts so that it does not claim the others' boxes


def backbone_length(graph: Graph) -> int:
    """The number of layers up to the end of the last downsampling stage, much as in the published .conv files.

    That stage starts where the map is first at its smallest. It ends before spatial pyramid pooling, before the map
    grows again or before the layer that feeds a head. Without such pooling, a stage of residual blocks ends with them.
    """
    first_feeder = min((layer.index for _, layer in prediction_layers(graph)), default=0)
    # A map of 1x1 belongs to a gate or a classifier, and is no stage.
    maps = [node for node in graph.nodes[:first_feeder] if node.shape.grid != (1, 1)]
    if not maps:
        raise DarknetError(f"{graph.file} has no backbone; give {option('freeze')} a number of layers")
    start = min(maps, key=lambda node: node.shape.width * node.shape.height)
    stage = list(takewhile(lambda node: node.shape.grid == start.shape.grid, maps[maps.index(start) :]))
    if pools := [node for node in stage[1:] if isinstance(node.spec, Pool)]:
        return pools[0].index
    shortcut_ends = [node.index + 1 for node in stage if isinstance(node.spec, Shortcut)]
    if not shortcut_ends:
        return stage[-1].index + 1
    # A cross-stage partial (CSP) stage goes on after its residual blocks, with a route and one convolution.
    route_ends = [node.index + 2 for node in stage if node.spec.is_route]
    return max(shortcut_ends + route_ends)


def old_numbers(names: Sequence[str], old_names: Sequence[str]) -> list[int | None]:
    """Each class's number among the old ones, or None if it is new. Capitals do not count, unless they must."""
    numbers = {name.casefold(): number for number, name in reversed(list(enumerate(old_names)))}
    return [old_names.index(name) if name in old_names else numbers.get(name.casefold()) for name in names]


def with_classes(
    graph: Graph, layers: Iterable[Arrays], old_count: int, sources: Sequence[int | None]
) -> Iterator[Arrays]:
    """Rearrange the outputs of the layers that feed the heads, which `layers` has for `old_count` classes.

    `sources` has each new class's old number, or None if it had none. The outputs for boxes and objectness are kept.
    """
    # If all classes are new, each starts as likely as a blind guess.
    bias = _UNLIKELY if any(old is not None for old in sources) else -math.log(max(len(sources) - 1, 0.2))
    heads = {layer.index: head for head, layer in prediction_layers(graph)}
    for node, arrays in zip(graph.nodes, layers, strict=True):
        if node.index in heads:
            head = heads[node.index]
            rows = old_rows(head.spec, old_count, sources)
            stored = [param for param in node.params if param.name in arrays]
            arrays = {param.name: _take_rows(arrays[param.name], rows, param, bias) for param in stored}
            if "bias" in arrays:
                arrays["bias"] = arrays["bias"] + _shifts_for_new_anchors(head, old_count)
        yield arrays


def old_rows(head: Spec, old_count: int, sources: Sequence[int | None]) -> list[int]:
    """For each new output, the old one that it takes over, or -1. A class has one for each anchor, in order."""
    rows_of = defaultdict(list)
    for row, label in enumerate(head.classes_of_inputs(old_count)):
        rows_of[label].append(row)
    waiting: dict[int | None, Iterator[int]] = {None: iter(rows_of[None])}  # None stands for boxes and objectness
    for new, old in enumerate(sources):
        waiting[new] = iter([] if old is None else rows_of[old])
    return [next(waiting[label], -1) for label in head.classes_of_inputs(len(sources))]


def _take_rows(values: Floats, rows: list[int], param: Param, bias: float) -> Floats:
    """The given rows of `values`. Row -1 is a fresh one, for a new class."""
    initial = bias if param.name == "bias" else param.initial
    fresh = np.full((1, *values.shape[1:]), initial, np.float32)
    return np.concatenate([values, fresh])[rows]


def _shifts_for_new_anchors(head: Node[Any], old_count: int) -> Floats | float:
    """What to add to the biases so that boxes keep their sizes: old anchor * exp(t) = new * exp(t + ln(old / new))."""
    spec = head.spec
    old = _base_anchors(head, old_count) if isinstance(spec, AnchorHead) else None
    if old is None:
        return 0.0
    if getattr(spec, "new_coords", False):
        warn(f"{head} has other anchors than the weights were trained with, so its boxes must be learned again")
        return 0.0
    shifts = np.zeros((len(old), spec.entries), np.float32)
    step = spec.box_entries // 4  # a Gaussian head has an uncertainty after each of x, y, width and height
    shifts[:, [2 * step, 3 * step]] = np.log(np.divide(old, spec.anchor_sizes))
    return shifts.ravel()


def base_anchors_comment(base: Head) -> str:
    """The value for BASE_ANCHORS_KEY: the head's number of classes, and then the width and height of each anchor."""
    sides = [side for size in base.anchor_sizes for side in size]
    return ",".join(f"{number:g}" for number in (base.classes, *sides))


def _base_anchors(head: Node[Head], classes: int) -> list[tuple[float, float]] | None:
    """The anchor that each of the head's boxes had, if the base cfg was for this many classes too."""
    if found := re.fullmatch(r"([0-9]+)((?:,[0-9]+\.?[0-9]*)+)", head.section.note(BASE_ANCHORS_KEY)):
        sides = [float(side) for side in found[2].split(",")[1:]]
        if int(found[1]) == classes and len(sides) == 2 * len(head.spec.anchor_sizes) and min(sides) > 0:
            return list(zip(sides[::2], sides[1::2], strict=True))
    return None
