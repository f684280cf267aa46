"""A head's cost is kept in three parts, for the box, the objectness and the classes. C prints their sum."""

import torch
from torch import Tensor


def squared_parts(delta: Tensor, classes: int) -> Tensor:
    """The sum of squares of each part of a (N, K, box + 1 + classes) delta, as (3,)."""
    box, objectness, scores = delta.square().sum((0, 1)).tensor_split((-classes - 1, -classes))
    return torch.stack([box.sum(), objectness[0], scores.sum()])
