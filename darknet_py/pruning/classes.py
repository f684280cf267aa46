"""Keeping only some of a detector's classes. Each has outputs of its own, so the others' scores do not change."""

from collections.abc import Sequence

import torch

from ..base.errors import DarknetError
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
