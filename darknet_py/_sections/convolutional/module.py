import copy
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..._ops.activations import activate
from ..._ops.fused_conv import FusedConv, Geometry
from ..base import Spec
from ..layer import BATCH_NORM_EPSILON, Layer
from . import spec


class Convolutional(Layer[spec.Convolutional]):
    shared: "Convolutional"

    def link(self, earlier: Sequence[Layer[Spec]]) -> None:
        if self.spec.share_index is not None:
            other = earlier[self.spec.share_index]
            assert isinstance(other, Convolutional)
            self.shared = other.owner

    @property
    def owner(self) -> "Convolutional":
        """The layer that holds the weights. Its batch norm comes with them (fuse_conv_batchnorm)."""
        return self if self.spec.share_index is None else self.shared

    def forward(self, x: Tensor) -> Tensor:
        owner = self.owner
        if owner.spec.has_batch_norm:
            x = owner.batch_norm(F.conv2d(x, owner.weight, None, *self._geometry), self.training)
        else:
            x = F.conv2d(x, owner.weight, owner.bias, *self._geometry)
        x = F.leaky_relu_(x, 0.1) if self.spec.activation == "leaky" else activate(x, self.spec.activation)
        return self.blur(x) if self.blur else x

    def for_inference(self) -> nn.Module:
        weight, bias = self.owner.folded()
        conv = FusedConv(weight, bias, self._geometry, self.spec.activation)
        return nn.Sequential(conv, copy.deepcopy(self.blur)) if self.blur else conv

    @torch.no_grad()
    def folded(self) -> tuple[Tensor, Tensor]:
        """New weights and biases with batch norm folded in."""
        if not self.spec.has_batch_norm:
            return self.weight.clone(), self.bias.clone()
        gain = self.scale / (self.variance + BATCH_NORM_EPSILON).sqrt()
        return self.weight * gain[:, None, None, None], self.bias - self.mean * gain

    @property
    def _geometry(self) -> Geometry:
        spec = self.spec
        padding = spec.border * spec.spacing
        return Geometry(spec.window_strides, (padding, padding), (spec.spacing, spec.spacing), spec.groups)
