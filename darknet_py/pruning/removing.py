"""A network without some of its channels."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ..base.errors import muting
from ..formats.cfg import Edits
from ..formats.files import Text
from ..model.graph import Graph, open_graph
from ..model.weights import Arrays
from ..network.load import build_partly
from ..network.network import Network, layer_arrays
from ..sections.channels import Kept
from .groups import Groups, PerLayer


def without_groups(network: Network, groups: Groups, stays: NDArray[np.bool_], means: PerLayer) -> Network:
    """A new network of the groups that stay. Each section cuts its own params, and folds in the others' `means`."""
    edits, layers = {}, []
    for node, arrays in zip(network.graph.nodes, arrays_of(network), strict=True):
        source = (*node.sources, -1)[0]
        output, x = (stays[groups.of_layer[index]] for index in (node.index, source))
        if not (output.all() and x.all()):
            kept = Kept(output, x, means.get(source, np.zeros(len(x), np.float32)))
            edits[node.section.line], arrays = node.spec.pruned_keys(kept), node.spec.pruned_arrays(arrays, kept)
        layers.append(arrays)
    return rebuilt(edited_graph(network.graph, edits), layers)


def arrays_of(network: Network) -> list[Arrays]:
    with muting(True):
        return list(layer_arrays(network, Path("the pruned model")))


def edited_graph(graph: Graph, edits: Edits) -> Graph:
    """The graph of the cfg with these changes. Its warnings were given when the first was opened."""
    with muting(True):
        return open_graph(replace(graph.source, text=Text(graph.cfg_text(edits).split("\n"), "utf-8")))


def rebuilt(graph: Graph, layers: Iterable[Arrays]) -> Network:
    """It has seen no pictures, so that training starts at iteration 0."""
    copies = ({name: np.array(array, order="C") for name, array in arrays.items()} for arrays in layers)
    return build_partly(graph, None, copies, seen=0, variance=1).eval()
