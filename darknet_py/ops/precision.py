"""Computing in the precision that was asked for, whatever torch's switches say.

By default cuDNN does float32 convolutions in TF32, which keeps 10 of a number's 23 bits, and a program may have asked
for bf16 on a CPU. Those switches belong to the whole process, so they are set for our calls alone and then restored.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from operator import attrgetter
from typing import Any

import torch

from ..base.errors import DarknetError, warn
from ..base.shared_setting import SharedSetting

DTYPES = {"fp32": torch.float32, "tf32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_CPU_INSTRUCTIONS = {  # by torch's names for those of x86 and of Arm
    "bf16": ("avx512_bf16", "avx_ne_convert", "bf16"),
    "fp16": ("avx512_fp16", "avx_ne_convert", "fp16_arith"),
}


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

    An outer block takes precedence. In code that is being compiled, the switches are the caller's to set.
    """
    return nullcontext() if torch.compiler.is_compiling() else _computing_in(precision, device)


@contextmanager
def _computing_in(precision: str, device: torch.device) -> Iterator[None]:
    with _others("ieee"), _cudnn("tf32" if precision == "tf32" else "ieee") if device.type == "cuda" else nullcontext():
        yield


@SharedSetting
@contextmanager
def _others(value: str) -> Iterator[None]:
    """Set all but cuDNN. torch's older flag is set too, since it raises on reading one that disagrees with these."""
    switches = attrgetter("cuda.matmul", "mkldnn.matmul", "mkldnn.conv")(torch.backends)
    on_cuda, on_cpu, _ = saved = [switch.fp32_precision for switch in switches]
    torch.set_float32_matmul_precision("highest")
    for switch in switches:
        switch.fp32_precision = value
    try:
        yield
    finally:
        torch.set_float32_matmul_precision("highest" if on_cuda != "tf32" else "medium" if on_cpu == "bf16" else "high")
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
