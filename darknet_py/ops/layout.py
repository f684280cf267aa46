"""The order in which a map's values lie in memory, which decides the kernels that torch runs."""

import torch
from torch import Tensor


def layout_for(device: torch.device, precision: str) -> torch.memory_format:
    """Channels-last suits a CPU and CUDA's tensor cores. Plain fp32 does not use those, and MPS has bugs with it."""
    if device.type == "mps" or (device.type == "cuda" and precision == "fp32"):
        return torch.contiguous_format
    return torch.channels_last


def safely_laid_out(x: Tensor) -> Tensor:
    """The same values, and contiguous if they are on MPS.

    There, channels-last breaks batch norm's backward pass (pytorch#175189), and before torch 2.13 a convolution may
    misread a slice of channels, such as a [route] with groups gives (pytorch#180984).
    """
    return x.contiguous() if x.device.type == "mps" else x
