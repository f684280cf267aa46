"""What a user can choose about running a model. It travels as one object from the public functions to the engine."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from ..base.errors import DarknetError, is_as_darknet
from ..base.precisions import PRECISIONS
from ..base.types import Device

if TYPE_CHECKING:
    from ..media.sources import Source

AUTO = "auto"


@dataclass(frozen=True, kw_only=True)
class InferenceOptions:
    """All but the last are the arguments of `Detector` with the same names."""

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
            raise DarknetError("--calibrate is for --precision int8")

    @property
    def as_darknet(self) -> bool:
        return is_as_darknet(self.pixels)
