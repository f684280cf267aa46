"""How torch computes on a device: the precision, the memory layout, cuDNN's tuning and copies that do not wait.

torch's switches for these belong to the whole process, so they are set for our calls alone and then restored.
"""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from itertools import accumulate
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..base.errors import DarknetError, warn
from ..base.machine import SharedSetting

DTYPES = {"fp32": torch.float32, "tf32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_CPU_INSTRUCTIONS = {  # by torch's names for those of x86 and of Arm
    "bf16": ("avx512_bf16", "avx_ne_convert", "bf16"),
    "fp16": ("avx512_fp16", "avx_ne_convert", "fp16_arith"),
}
_ALIGNMENT = 16  # bytes, which suits every type of number


def require_precision(precision: str, device: torch.device) -> None:
    """Refuse a precision that the device lacks, and warn of one that a GPU only emulates."""
    if precision == "tf32" and device.type != "cuda":
        raise DarknetError(f"tf32 is for CUDA, and the device is {device}; use fp32")
    if precision in ("tf32", "bf16") and device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0):
        warn(f"the {torch.cuda.get_device_name(device)} has no {precision}, so that is emulated; fp16 is faster")


def warn_if_a_cpu_emulates(precision: str) -> None:
    if precision in _CPU_INSTRUCTIONS and not any(map(torch.cpu.get_capabilities().get, _CPU_INSTRUCTIONS[precision])):
        warn(f"this processor has no {precision} instructions, so that is emulated, and far slower than fp32")


def computing_in(precision: str, device: torch.device) -> AbstractContextManager[None]:
    """Within the block, float32 tensors have their full precision, except in CUDA's convolutions with "tf32".

    By default cuDNN does float32 convolutions in TF32, which keeps 10 of a number's 23 bits, and a program may have
    asked for bf16 on a CPU. An outer block takes precedence. In code that is being compiled, the switches are the
    caller's to set.
    """
    return nullcontext() if torch.compiler.is_compiling() else _computing_in(precision, device)


@contextmanager
def _computing_in(precision: str, device: torch.device) -> Iterator[None]:
    in_cudnn = "tf32" if precision == "tf32" else "ieee"
    with _others("ieee"), _cudnn(in_cudnn) if device.type == "cuda" else nullcontext():
        yield


@SharedSetting
@contextmanager
def _others(value: str) -> Iterator[None]:
    """Set all but cuDNN. torch's older flag is set too, since it raises on reading one that disagrees with these."""
    switches = attrgetter("cuda.matmul", "mkldnn.matmul", "mkldnn.conv")(torch.backends)
    saved = [switch.fp32_precision for switch in switches]
    on_cuda, on_cpu, _ = saved
    reduced = "medium" if on_cpu == "bf16" else "high"
    torch.set_float32_matmul_precision("highest")
    for switch in switches:
        switch.fp32_precision = value
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(reduced if on_cuda == "tf32" else "highest")
        for switch, before in zip(switches, saved, strict=True):
            _restore(switch, before)


@SharedSetting
def _cudnn(value: str) -> ExitStack:
    """Set cuDNN's convolutions, through the switch above theirs if they follow it.

    Theirs starts in a state of its own, TF32 unless the program chooses otherwise, which nothing can set it back to.
    """
    cudnn: Any = torch.backends.cudnn
    restoring = ExitStack()
    for switch in (cudnn, cudnn.conv):
        if cudnn.conv.fp32_precision != value:
            restoring.callback(_restore, switch, switch.fp32_precision)
            switch.fp32_precision = value
    return restoring


def _restore(switch: Any, value: str) -> None:
    switch.fp32_precision = "none"  # follow the switch above it, if that gives this value
    if switch.fp32_precision != value:
        switch.fp32_precision = value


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
    return x.contiguous() if isinstance(x, Tensor) and x.device.type == "mps" else x  # torch.fx passes a Proxy


def tuning_cudnn(is_wanted: bool) -> AbstractContextManager[None]:
    """Let cuDNN time its algorithms for each shape of convolution. That takes seconds, so it pays if shapes recur.

    The winner may vary by run, so nothing is tuned if the program has asked for results that repeat.
    """
    must_repeat = torch.backends.cudnn.deterministic or torch.are_deterministic_algorithms_enabled()
    return _benchmark(True) if is_wanted and not must_repeat else nullcontext()


@SharedSetting
@contextmanager
def _benchmark(value: bool) -> Iterator[None]:
    before = torch.backends.cudnn.benchmark
    torch.backends.cudnn.benchmark = value
    try:
        yield
    finally:
        torch.backends.cudnn.benchmark = before


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """The tensor on that device. A plain copy to CUDA would wait for all queued work, unlike a pinned one."""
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
