"""Keeping float32 at full precision on CUDA, where torch uses TF32 for convolutions by default."""

import threading
from contextlib import AbstractContextManager, nullcontext

import torch

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


class _FullPrecision:
    """The switches are process-wide, so the first thread in sets them and the last one out restores them."""

    _SWITCHES = (torch.backends.cudnn.conv, torch.backends.cuda.matmul)  # type: ignore[attr-defined]

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._users = 0
        self._saved: list[str] = []

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._saved = [switch.fp32_precision for switch in self._SWITCHES]
                for switch in self._SWITCHES:
                    switch.fp32_precision = "ieee"
            self._users += 1

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                for switch, saved in zip(self._SWITCHES, self._saved, strict=True):
                    switch.fp32_precision = saved


full_precision = _FullPrecision()


def exactly(x: torch.Tensor) -> AbstractContextManager[None]:
    """A context for computing on `x` without TF32."""
    return full_precision if x.is_cuda and not torch.compiler.is_compiling() else nullcontext()
