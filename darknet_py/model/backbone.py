"""Where a network's backbone ends."""

from itertools import takewhile

from ..base.errors import DarknetError
from ..sections.pooling.spec import Pool
from ..sections.shortcut.spec import Shortcut
from .graph import Graph, prediction_layers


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
