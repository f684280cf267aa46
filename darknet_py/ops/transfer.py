"""Copying to a device. A plain copy makes the host wait until a GPU has done all the work that was queued."""

import torch
from torch import Tensor


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """The tensor on that device. A copy to CUDA goes from pinned memory, and joins the queue without a wait."""
    if device.type == "cuda" and tensor.device.type == "cpu":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)
