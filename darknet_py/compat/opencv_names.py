"""The layers that OpenCV 4 makes of a cfg, by name. Scripts find the outputs by their places in this list."""

from collections.abc import Iterator
from dataclasses import dataclass

from ..model.graph import Graph
from ..sections.spec import Node, Spec

_RENAMED = {
    "convolutional": "conv",
    "maxpool": "pool",
    "connected": "fullyConnected",
    "dropout": "identity",
    "cost": "identity",
}
_TYPES = {
    "": "", "conv": "Convolution", "bn": "BatchNorm", "leaky": "ReLU", "relu": "ReLU", "logistic": "Sigmoid",
    "pool": "Pooling", "avgpool": "Pooling", "shortcut": "Eltwise", "upsample": "Resize", "yolo": "Region",
    "detection": "Region", "fullyConnected": "InnerProduct",
}  # fmt: skip


@dataclass(frozen=True)
class Layer:
    """What scripts ask of a layer: the last one's type, to learn what its rows are, and the network's inputs."""

    name: str

    @property
    def type(self) -> str:
        kind = self.name.rpartition("_")[0]
        return _TYPES.get(kind, kind.capitalize())

    def outputNameToIndex(self, outputName: str) -> int:
        return -1 if self.name == "_input" and outputName != "data" else 0


def layer_names(graph: Graph) -> list[str]:
    return [name for node in graph.nodes for name in _names_of(node, graph)]


def output_names(graph: Graph) -> list[str]:
    """The names of the heads that give boxes, or else of the last layer."""
    return [list(_names_of(node, graph))[-1] for node in graph.box_heads or graph.nodes[-1:]]


def _names_of(node: Node[Spec], graph: Graph) -> Iterator[str]:
    """The OpenCV layers that one section becomes. Batch norm and the activation are layers of their own there."""
    kind, index = node.spec.names[0], node.index
    if node.spec.predicts == "boxes":
        yield f"permute_{index}"
        yield "detection_out" if kind == "region" and len(graph.box_heads) == 1 else f"yolo_{index}"
    elif node.spec.is_route:
        if len(node.sources) > 1:
            yield f"concat_{index}"
        elif node.shape.channels < node.input_shapes[0].channels:
            yield f"slice_{index}"
        else:
            yield f"identity_{index}"
    else:
        yield f"{_RENAMED.get(kind, kind)}_{index}"
    if node.spec.has_batch_norm:
        yield f"bn_{index}"
    if (activation := node.spec.activation_name) != "linear":
        yield f"{activation}_{index + 1}"
