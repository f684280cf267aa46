"""Batch norm with Darknet's constants, and the cross mini-batch normalisation of YOLOv4.

    y = scale * (x - mean) / sqrt(variance + epsilon) + bias        for each channel

In training it uses the batch's own mean and variance, and moves the running ones toward them.
"""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..formats.weights import BATCH_NORM_EPSILON
from .layer import as_parameter

BATCH_NORM_MOMENTUM = 0.01  # that of C's CUDA build (forward_batchnorm_layer_gpu)

# Where Darknet's params are, in a layer whose batch norm is its module `bn`.
BATCH_NORM_PATHS = {"bias": "bn.bias", "scale": "bn.weight", "mean": "bn.running_mean", "variance": "bn.running_var"}


def make_batch_norm(values: Mapping[str, Tensor], is_cross_batch: bool = False) -> nn.BatchNorm2d:
    """A batch norm on these very tensors, which go by Darknet's names."""
    kind = CrossBatchNorm2d if is_cross_batch else nn.BatchNorm2d
    norm = kind(len(values["scale"]), BATCH_NORM_EPSILON, BATCH_NORM_MOMENTUM, device="meta")
    norm.weight = as_parameter(values["scale"])
    norm.bias = as_parameter(values["bias"])
    norm.running_mean = values["mean"]
    norm.running_var = values["variance"]
    norm.num_batches_tracked = torch.tensor(0, device=values["mean"].device)
    return norm


def fold_batch_norm(weight: Tensor, bias: Tensor | None, norm: nn.BatchNorm2d | None) -> tuple[Tensor, Tensor]:
    """The weight and bias of one convolution that equals a convolution followed by `norm` in eval mode.

    gain = scale / sqrt(variance + epsilon)
    weight' = weight * gain
    bias' = bias - mean * gain
    """
    if norm is None:
        assert bias is not None
        return weight, bias
    assert norm.running_mean is not None and norm.running_var is not None
    gain = norm.weight / (norm.running_var + norm.eps).sqrt()
    return weight * gain[:, None, None, None], norm.bias - norm.running_mean * gain


class CrossBatchMoments:
    """Keeps each channel's mean of x and of x ** 2 over the mini-batches of one update.

    In the gradient, the current mini-batch counts for its true share of the statistics. C differentiates as if they
    came from that mini-batch alone (backward_batchnorm_layer_gpu).
    """

    def __init__(self) -> None:
        self.mini_batch = 0  # the number of the next mini-batch within its update, where 0 starts afresh
        self._earlier: Tensor | None = None

    def __call__(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Take in `x`, of shape (N, C, H, W), and return the mean and the variance so far (fast_v_cbn_kernel)."""
        x = x.float()
        count = x.numel() // x.shape[1]
        moments = torch.stack([x.mean((0, 2, 3)), x.square().sum((0, 2, 3)) / max(count - 1, 1)])
        if self.mini_batch and self._earlier is not None:
            moments = self._earlier.lerp(moments, 1 / (self.mini_batch + 1))
        self._earlier = moments.detach()
        mean, mean_square = moments
        return mean, (mean_square - mean**2).relu()


class CrossBatchNorm2d(nn.BatchNorm2d):
    """Cross mini-batch normalisation (CmBN), from section 3.3 of the YOLOv4 paper.

    One update of the weights takes several mini-batches. Plain batch norm normalises each with its own statistics. CmBN
    uses those of all the update's mini-batches so far, which are steadier when a mini-batch is small.
    """

    running_mean: Tensor
    running_var: Tensor
    num_batches_tracked: Tensor
    moments: CrossBatchMoments  # set by the layer, since several layers may share one batch norm

    def forward(self, x: Tensor) -> Tensor:
        if not self.training:
            return F.batch_norm(x, self.running_mean, self.running_var, self.weight, self.bias, eps=self.eps)
        mean, variance = self.moments(x)
        with torch.no_grad():
            self.num_batches_tracked += 1
            # As in torch, a momentum of None asks for the plain mean over all batches.
            step = 1 / int(self.num_batches_tracked) if self.momentum is None else self.momentum
            self.running_mean.lerp_(mean, step)
            self.running_var.lerp_(variance, step)
        gain = self.weight * (variance + self.eps).rsqrt()
        shift = self.bias - mean * gain
        return torch.addcmul(shift[:, None, None], x, gain[:, None, None]).to(x.dtype)
