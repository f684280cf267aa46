"""[region], the head of YOLOv2"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Annotated

from ... import _limits
from ..._formats.keys import Between, Training
from ..base import NO_TREES, Fault, Spec
from ..head import Head


@dataclass(frozen=True, kw_only=True)
class Region(Head):
    """Its anchors are in grid cells."""

    names = ("region",)
    example = "[convolutional]\nfilters=14\nactivation=linear\n[region]\nclasses=2\nnum=2\nanchors=1,2,3,2\nsoftmax=1"
    forks = {"background": "pjreddie's Darknet"}

    coords: Annotated[int, Between(4, _limits.COUNT)] = 4
    softmax: bool = False
    classfix: int = 0
    tree: Annotated[str, NO_TREES] = ""

    thresh: Training[float] = 0.5
    rescore: Training[bool] = False
    bias_match: Training[bool] = False
    focal_loss: Training[bool] = False
    coord_scale: Training[float] = 1
    object_scale: Training[float] = 1
    noobject_scale: Training[float] = 1
    class_scale: Training[float] = 1

    # C reads these, and they change no result.
    absolute: bool = False
    log: bool = False
    sqrt: bool = False
    mask_scale: float = 1

    @property
    def box_entries(self) -> int:
        return self.coords

    @property
    def objectness_gates(self) -> bool:
        return self.softmax

    def faults(self, earlier: Sequence[Spec | None]) -> Iterable[Fault]:
        yield from super().faults(earlier)
        if self.coords != 4:
            message = f"coords={self.coords} is not a box, and C Darknet decodes it wrongly"
            yield Fault(f"{message}; use the code that trained this model", "coords", stops="decoding")
