import torch.nn.functional as F
from torch import Tensor

from ..._ops.activations import activate
from ..base import Spec
from ..layer import Layer
from . import spec


class Activation(Layer[spec.Activation]):
    def forward(self, x: Tensor) -> Tensor:
        return activate(x, self.spec.activation)


class Dropout(Layer[spec.Dropout]):
    def forward(self, x: Tensor) -> Tensor:
        return F.dropout(x, self.spec.probability) if self.training else x


class Empty(Layer[Spec]):
    def forward(self, x: Tensor) -> Tensor:
        return x


class Cost(Empty):
    pass
