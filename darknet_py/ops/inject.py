"""Handing Darknet's deltas to autograd.

A head writes its delta, which stands for minus a gradient, by hand. There is no loss to differentiate, so `inject`
makes a scalar that behaves like one.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


class _Injection(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, cost: Tensor, deltas: Sequence[Tensor], *maps: Tensor) -> Tensor:
        ctx.save_for_backward(*deltas)
        return cost.clone()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *(delta * -upstream for delta in ctx.saved_tensors)


def inject(maps: Sequence[Tensor], deltas: Sequence[Tensor], cost: Tensor) -> Tensor:
    """A scalar that holds `cost`, and whose gradient with respect to each of `maps` is minus its delta."""
    return _Injection.apply(cost, deltas, *maps)  # type: ignore[no-untyped-call]
