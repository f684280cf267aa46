"""Picking an engine and a precision by name."""

from collections.abc import Callable

from torch import Tensor

from .._errors import DarknetError
from .._network import Network
from .eager import EagerEngine

Engine = Callable[[Tensor], tuple[Tensor, ...]]


def engine_class(engine: str, precision: str) -> Callable[[Network], Engine]:
    if engine not in ("auto", "torch"):
        raise DarknetError(f"engine {engine!r} is not available in this version; use auto or torch")
    if precision != "fp32":
        raise DarknetError(f"precision {precision!r} is not available in this version; use fp32")
    return EagerEngine
