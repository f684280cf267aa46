"""The layers that combine the outputs of others, by joining, adding or multiplying them."""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from ..sections import merging as specs
from ..sections.spec import Node
from .elementwise import make_activation
from .layer import Layer


class Route(Layer[specs.Route]):
    """Concatenates earlier layers' outputs along the channels.

    With one source it passes that on, which starts a new branch from it. With several it merges them, as when YOLOv3
    joins an upsampled coarse map with a finer one from the backbone. With `groups`, it takes only part `group_id` of
    each input's channels, as the CSP blocks of YOLOv4-tiny do.
    """

    def forward(self, *inputs: Tensor) -> Tensor:
        if self.spec.groups > 1:  # a slice of each input, not of their concatenation (forward_route_layer)
            sizes = (x.shape[1] // self.spec.groups for x in inputs)
            inputs = tuple(x.narrow(1, self.spec.group_id * size, size) for x, size in zip(inputs, sizes, strict=True))
        return torch.cat(inputs, dim=1) if len(inputs) > 1 else inputs[0]


class Shortcut(Layer[specs.Shortcut]):
    """Adds earlier layers' outputs to the previous layer's, which makes a residual connection.

        y = activation(x + others)                      by default
        y = activation(sum of share[i] * input[i])      with weights_type

    The shares are learned and add up to about 1, as in EfficientDet's BiFPN. The inputs need not have one shape: each
    of the others is first cut or padded to that of `x`.
    """

    def __init__(self, node: Node[specs.Shortcut], values: Mapping[str, Tensor]) -> None:
        super().__init__(node, values)
        self.activation = make_activation(self.spec.activation)
        self.is_source_larger = [shape.grid != node.shape.grid for shape in node.input_shapes[1:]]
        self.surplus_channels = [shape.channels - node.shape.channels for shape in node.input_shapes[1:]]

    def forward(self, x: Tensor, *others: Tensor) -> Tensor:
        sources = zip(others, self.is_source_larger, self.surplus_channels, strict=True)
        terms = [x, *(_in_shape_of(x, *source) for source in sources)]
        if self.spec.is_weighted:
            shares = self._shares()[:, :, None, None]
            terms = [term * shares[index] for index, term in enumerate(terms)]
        return self.activation(sum(terms[1:], start=terms[0]))

    def _shares(self) -> Tensor:
        """Each input's share of the sum, as (inputs, C) or (inputs, 1). The two constants are fuse_conv_batchnorm's."""
        if self.spec.weights_normalization == "relu":
            shares = self.weight.clamp(min=0.001)
        else:
            shares = (self.weight - self.weight.amax(0)).exp()
        return shares / (shares.sum(0) + 0.0001)


def _in_shape_of(target: Tensor, source: Tensor, is_larger: bool, surplus_channels: int) -> Tensor:
    """Bring `source` to the shape of `target`.

    A larger map is sampled with a stride. Surplus channels are dropped from the end, and missing ones are zeros.
    """
    if is_larger:
        height = target.shape[2]
        width = target.shape[3]
        step = source.shape[3] // width
        source = source[:, :, : height * step : step, : width * step : step]
    if surplus_channels < 0:
        return F.pad(source, (0, 0, 0, 0, 0, -surplus_channels))
    return source[:, :-surplus_channels] if surplus_channels else source


class Gate(Layer[specs.Gate]):
    """Computes y = activation(features * gate). The layers before it make the gate, and usually end in a logistic.

    For [sam], YOLOv4's spatial attention module, the gate is (N, C, H, W). For [scale_channels] it is (N, C, 1, 1), as
    in a squeeze-and-excitation block, or (N, 1, H, W) with `scale_wh`.
    """

    def __init__(self, node: Node[specs.Gate], values: Mapping[str, Tensor]) -> None:
        super().__init__(node, values)
        self.activation = make_activation(self.spec.activation)

    def forward(self, gate: Tensor, features: Tensor) -> Tensor:
        return self.activation(features * gate)


class Implicit(Layer[specs.Implicit]):
    """Returns its own weights as (N, filters, atoms, 1), for a later layer to combine with the features."""

    def forward(self, x: Tensor) -> Tensor:
        return self.weight.repeat(x.shape[0], 1, 1, 1)
