import torch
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
        if not self.training:
            return x
        probability = self.spec.probability
        if not x.is_cpu or probability == 1:
            return F.dropout(x, probability)
        # On the CPU torch draws one number at a time, so each draw is cut into four.
        draws = torch.empty(-(-x.numel() // 4), dtype=torch.int64).random_(-(2**63), None).view(torch.int16)
        is_kept = (
            draws[: x.numel()].view(x.permute(0, 2, 3, 1).shape) >= min(round(probability * 2**16), 2**16 - 1) - 2**15
        )
        return x * is_kept.to(x.dtype).div_(1 - probability).permute(0, 3, 1, 2)


class Empty(Layer[Spec]):
    def forward(self, x: Tensor) -> Tensor:
        return x


class Cost(Empty):
    pass
