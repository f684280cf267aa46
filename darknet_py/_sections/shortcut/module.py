import torch.nn.functional as F
from torch import Tensor

from ..._ops.activations import activate
from ..layer import Layer
from . import spec


class Shortcut(Layer[spec.Shortcut]):
    def forward(self, x: Tensor, *others: Tensor) -> Tensor:
        terms = [x, *(_fitted(other, x) for other in others)]
        if self.spec.is_weighted:
            terms = [term * share[:, None, None] for term, share in zip(terms, self._shares(), strict=True)]
        return activate(sum(terms[1:], start=terms[0]), self.spec.activation)

    def _shares(self) -> Tensor:
        """Each input's share of the sum, with the floor and the epsilon of fuse_conv_batchnorm."""
        if self.spec.weights_normalization == "relu":
            shares = self.weight.clamp(min=0.001)
        else:
            shares = (self.weight - self.weight.amax(0)).exp()
        return shares / (shares.sum(0) + 0.0001)


def _fitted(source: Tensor, target: Tensor) -> Tensor:
    """`source` in the shape of `target`: its leading channels, and a larger map sampled with a stride."""
    _, channels, height, width = target.shape
    if source.shape[2:] != target.shape[2:]:
        step = source.shape[3] // width
        source = source[:, :, : height * step : step, : width * step : step]
    if source.shape[1] < channels:
        return F.pad(source, (0, 0, 0, 0, 0, channels - source.shape[1]))
    return source if source.shape[1] == channels else source[:, :channels]
