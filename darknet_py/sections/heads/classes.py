"""What the heads' class losses share."""

import torch
from torch import Tensor


def one_hot(classes: Tensor, count: int) -> Tensor:
    """From (...) class numbers, (..., count) booleans. Unlike torch's own, it never reads a value on the host."""
    return classes[..., None] == torch.arange(count, device=classes.device)


def focal_factor(probabilities: Tensor, classes: Tensor) -> Tensor:
    """What focal loss (arXiv 1708.02002), with alpha 1/2 and gamma 2, multiplies a prediction's class deltas by.

        factor = (1 - p) * (1 - p - 2 * p * ln p) / 2

    `probabilities` is (..., C), `classes` is (...) and the result is (..., 1). Here p is the probability of the true
    class, and C uses this one factor for the other classes too (delta_yolo_class, delta_region_class).

    A [region] with no softmax has raw scores in place of probabilities. C takes the logarithm of a negative one and
    trains on NaN from then on. Here it counts as 0.
    """
    p = probabilities.gather(-1, classes[..., None]).clamp(min=0) + 1e-15
    return 0.5 * (1 - p) * (1 - p - 2 * p * p.log())
