"""What a user asks of an engine, and what an engine declares about itself before it starts."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from ..base.errors import DarknetError, option
from ..base.limits import is_as_darknet
from ..base.types import PRECISIONS, Device
from ..model.model import Model

if TYPE_CHECKING:
    from ..media.sources import Source
    from .engine import Engine

AUTO = "auto"


@dataclass(frozen=True, kw_only=True)
class InferenceOptions:
    """How to run a model. All but the last are the arguments of `Detector` with the same names."""

    engine: str = AUTO
    precision: str = "fp32"
    device: Device | None = None
    letterbox: bool | None = None
    calibrate: "Source | None" = None
    pixels: str = "auto"
    is_size_fixed: bool = True  # false if the engine is one of many, for a size each, and must be quick to start

    def __post_init__(self) -> None:
        if self.precision not in list(PRECISIONS):
            raise DarknetError(f"there is no precision {self.precision!r}; use {', '.join(PRECISIONS)}")
        if self.precision != "int8" and self.calibrate is not None:
            raise DarknetError(f"{option('calibrate')} is for {option('precision', 'int8')}")

    @property
    def as_darknet(self) -> bool:
        return is_as_darknet(self.pixels)


@dataclass(frozen=True)
class EngineSpec:
    """A row of the table of engines. `auto`, `bench`, the help and the tests know an engine only by this."""

    start: Callable[[Model, InferenceOptions], "Engine"]  # raises UnsuitedError if it cannot run this model after all
    devices: tuple[str, ...] = ("cpu",)  # torch's names for the types of device
    precisions: tuple[str, ...] = ("fp32",)
    extras: Mapping[str, str] = field(default_factory=dict)  # by precision, what it needs of base/machine.py
    supports_state: bool = False  # whether it runs recurrent layers
    is_automatic: bool = True  # if false, `auto` and `bench` take it only when it is named
