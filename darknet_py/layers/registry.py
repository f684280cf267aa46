"""The torch module that computes each section."""

from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor

from ..sections.spec import Node, Spec
from . import convolutional, detection, elementwise, merging, recurrent, region, resampling, softmax, yolo
from .layer import Layer

LAYERS: dict[str, type[Layer[Any]]] = {
    "convolutional": convolutional.Convolutional,
    "connected": convolutional.Connected,
    "local": convolutional.Local,
    "activation": elementwise.Activation,
    "dropout": elementwise.Dropout,
    "empty": elementwise.Empty,
    "cost": elementwise.Cost,
    "contrastive": elementwise.Contrastive,
    "batchnorm": elementwise.Batchnorm,
    "lrn": elementwise.Lrn,
    "yolo": yolo.Yolo,
    "Gaussian_yolo": yolo.GaussianYolo,
    "region": region.Region,
    "detection": detection.Detection,
    "softmax": softmax.Softmax,
    "route": merging.Route,
    "shortcut": merging.Shortcut,
    "sam": merging.Sam,
    "scale_channels": merging.ScaleChannels,
    "implicit": merging.Implicit,
    "rnn": recurrent.Rnn,
    "gru": recurrent.Gru,
    "lstm": recurrent.Lstm,
    "crnn": recurrent.Crnn,
    "conv_lstm": recurrent.ConvLstm,
    "history": recurrent.History,
    "maxpool": resampling.Maxpool,
    "local_avgpool": resampling.LocalAvgpool,
    "avgpool": resampling.Avgpool,
    "upsample": resampling.Upsample,
    "reorg": resampling.Reorg,
    "reorg3d": resampling.Reorg3d,
    "crop": resampling.Crop,
}


def build_layers(
    nodes: Sequence[Node[Spec]], values: Iterable[Mapping[str, Tensor]], routed: Container[int]
) -> list[Layer[Spec]]:
    """Make and link the modules of a whole graph. `routed` is the graph's `routed_layers`."""
    layers = [build_layer(node, tensors) for node, tensors in zip(nodes, values, strict=True)]
    for index, layer in enumerate(layers):
        layer.link(layers, index in routed)
    return layers


def build_layer(node: Node[Spec], values: Mapping[str, Tensor]) -> Layer[Spec]:
    return LAYERS[node.spec.names[0]](node, values)
