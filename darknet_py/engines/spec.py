"""What an engine declares about itself. `auto`, `bench`, the help and the tests know an engine only by this.

What a user can choose about running a model. It travels as one object from the public functions to the engine.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from ..base.errors import DarknetError, UnsuitedError
from ..base.limits import is_as_darknet
from ..base.types import PRECISIONS, Device
from ..model.model import Model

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


if TYPE_CHECKING:
    from .engine import Engine, Resize


class EngineSpec:
    """A subclass with a `name`, in a module of `engines/builtin/`, is a registered engine.

    Importing that module must be quick, since `--help` does so. Only `start` imports torch, OpenCV or a runtime.
    """

    name: ClassVar[str]
    devices: ClassVar[tuple[str, ...]] = ("cpu",)  # torch's names for the types of device
    precisions: ClassVar[tuple[str, ...]] = ("fp32",)
    extra: ClassVar[str | None] = None  # the optional libraries that it needs, by their name in base/extras.py
    supports_state: ClassVar[bool] = False  # whether it runs recurrent layers
    priority: ClassVar[int] = 0  # `auto` tries the highest first. With 0 it runs only when named, in `bench` too

    def extra_for(self, precision: str) -> str | None:
        return self.extra

    def suits_auto(self, model: Model, options: InferenceOptions) -> bool:
        """Whether it is a good choice here. This is asked only if the declarations above allow it."""
        return True

    def start(self, model: Model, options: InferenceOptions) -> "Engine":
        """An engine that is ready to run the model. Raises UnsuitedError if it turns out that it cannot."""
        raise NotImplementedError

    def resize_for_others(self) -> "Resize":
        """A faster `media.resize.fitted` that the other engines may borrow. Most have none."""
        raise UnsuitedError(f"the engine {self.name} has no resize of its own")
