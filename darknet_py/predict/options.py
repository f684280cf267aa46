"""What a user can choose about the detections themselves, whatever the engine."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from ..base.errors import DarknetError
from ..base.limits import checked_fraction
from ..base.types import Size
from ..model.classes import ClassKey, class_numbers

Tile = Size | int | Literal["auto"]


@dataclass(frozen=True, kw_only=True)
class DetectionOptions:
    """The fields are the arguments of `Detector` with the same names, down to `overlap`."""

    thresh: float = 0.25
    nms: float = 0.45
    hier: float | None = None
    classes: Iterable[ClassKey] | None = None
    class_thresh: Mapping[Any, float] | None = None
    agnostic_nms: bool = False
    tile: Tile | None = None
    overlap: float = 0.2
    hints_at_tiles: bool = False  # whether to say, once, that a picture is shrunk too far
    scored_classes: tuple[int, ...] = ()  # with a WordTree, score each of these classes instead of choosing one
    nms_in_pixels: bool = False  # whether DIoU-NMS measures distance in pixels, as C's `detector valid` does

    def __post_init__(self) -> None:
        object.__setattr__(self, "thresh", checked_fraction("thresh", self.thresh))
        object.__setattr__(self, "nms", checked_fraction("nms", self.nms))
        if self.hier is not None:
            object.__setattr__(self, "hier", checked_fraction("hier", self.hier))

    def thresholds_by_number(self, names: Sequence[str]) -> dict[int, float]:
        """`class_thresh`, with the classes' numbers for its keys."""
        given = {} if self.class_thresh is None else self.class_thresh
        if not isinstance(given, Mapping):
            raise DarknetError(f"class_thresh must be a dict from a class to its threshold, not {given!r}")
        return {
            number: checked_fraction(f"the threshold of {key}", thresh)
            for key, thresh in given.items()
            for number in class_numbers(key, names)
        }
