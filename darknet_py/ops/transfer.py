"""Copying to a device. A plain copy makes the host wait until a GPU has done all the work that was queued."""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

_ALIGNMENT = 16  # bytes, which suits every type of number


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """The tensor on that device. A copy to CUDA goes from pinned memory, and joins the queue without a wait."""
    if device.type == "cuda" and tensor.device.type == "cpu":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def upload_together(stacks: Sequence[Sequence[NDArray[Any]] | NDArray[Any]], device: torch.device) -> list[Tensor]:
    """Stack each sequence of like arrays, and send all the stacks to a CUDA device in one copy, without a wait."""
    sizes = [len(stack) * stack[0].nbytes for stack in stacks]
    starts = list(accumulate((size + -size % _ALIGNMENT for size in sizes), initial=0))

    def parts(buffer: Tensor) -> Iterator[Tensor]:
        for stack, start, size in zip(stacks, starts, sizes, strict=False):
            dtype = getattr(torch, stack[0].dtype.name)
            yield buffer[start : start + size].view(dtype).view(len(stack), *stack[0].shape)

    staged = torch.empty(starts[-1], dtype=torch.uint8, device="cpu", pin_memory=True)
    for stack, part in zip(stacks, parts(staged), strict=True):
        np.stack(list(stack), out=part.numpy())
    return list(parts(staged.to(device, non_blocking=True)))
