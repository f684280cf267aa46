"""The torch module that computes each section, by the first of the section's names."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor

from ..model.graph import Graph
from ..sections.spec import Node, Spec
from . import (
    convolutional,
    detection,
    elementwise,
    gaussian_yolo,
    merging,
    recurrent,
    region,
    resampling,
    softmax,
    yolo,
)
from .layer import Layer

LAYERS: dict[str, type[Layer[Any]]] = {
    "convolutional": convolutional.Convolutional,
    "connected": convolutional.Connected,
    "local": convolutional.Local,
    "activation": elementwise.Activation,
    "dropout": elementwise.Dropout,
    "empty": elementwise.Empty,
    "cost": elementwise.Empty,  # its part in training is played by Softmax.delta
    "contrastive": elementwise.Empty,  # its loss is not implemented
    "batchnorm": elementwise.Batchnorm,
    "lrn": elementwise.Lrn,
    "yolo": yolo.Yolo,
    "Gaussian_yolo": gaussian_yolo.GaussianYolo,
    "region": region.Region,
    "detection": detection.Detection,
    "softmax": softmax.Softmax,
    "route": merging.Route,
    "shortcut": merging.Shortcut,
    "sam": merging.Gate,
    "scale_channels": merging.Gate,
    "implicit": merging.Implicit,
    "rnn": recurrent.Rnn,
    "gru": recurrent.Gru,
    "lstm": recurrent.Lstm,
    "crnn": recurrent.Rnn,
    "conv_lstm": recurrent.ConvLstm,
    "history": recurrent.History,
    "maxpool": resampling.Maxpool,
    "local_avgpool": resampling.LocalAvgpool,
    "avgpool": resampling.Avgpool,
    "upsample": resampling.Upsample,
    "reorg": resampling.Reorg,
    "reorg3d": resampling.Reorg,
    "crop": resampling.Crop,
}


def build_layers(graph: Graph, values: Iterable[Mapping[str, Tensor]]) -> list[Layer[Spec]]:
    """Make the modules of a whole graph, on one mapping of tensors for each layer."""
    layers = [_class_for(node)(node, tensors) for node, tensors in zip(graph.nodes, values, strict=True)]
    for index, layer in enumerate(layers):
        layer.link(layers, index in graph.routed_layers)
        layer.mark_as_built()
    return layers


def _class_for(node: Node[Spec]) -> type[Layer[Any]]:
    name = node.spec.names[0]
    if name not in LAYERS:
        raise NotImplementedError(f"[{name}] has no torch module: enter its class in LAYERS, in {__file__}")
    return LAYERS[name]
