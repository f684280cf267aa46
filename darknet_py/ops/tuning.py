"""Letting cuDNN time its algorithms for each shape of convolution. That takes seconds, so it pays if shapes recur."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch

from ..base.shared_setting import SharedSetting


def tuning_cudnn(is_wanted: bool) -> AbstractContextManager[None]:
    """Tune within the block, unless the program has asked for results that repeat: the winner may vary by run."""
    must_repeat = torch.backends.cudnn.deterministic or torch.are_deterministic_algorithms_enabled()
    return _benchmark(True) if is_wanted and not must_repeat else nullcontext()


@SharedSetting
@contextmanager
def _benchmark(value: bool) -> Iterator[None]:
    before, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, value
    try:
        yield
    finally:
        torch.backends.cudnn.benchmark = before
