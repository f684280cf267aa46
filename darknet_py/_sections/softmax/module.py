from torch import Tensor

from ..layer import Layer
from . import spec


class Softmax(Layer[spec.Softmax]):
    def forward(self, x: Tensor) -> Tensor:
        """Over all of a picture's values, not only its channels (forward_softmax_layer)."""
        grouped = x.flatten(1).unflatten(1, (self.spec.groups, -1))
        return (grouped / self.spec.temperature).softmax(2).reshape(x.shape)

    def probabilities(self, x: Tensor) -> Tensor:
        return self(x).flatten(1)
