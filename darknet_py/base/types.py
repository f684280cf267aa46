"""The small types that packages share, and the precisions that a network can compute in."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Union

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    import torch

Floats = NDArray[np.float32]
Indices = NDArray[np.intp]
Pixels = NDArray[np.uint8]  # a picture as (H, W, C), in OpenCV's order: grey, BGR or BGRA
Size = tuple[int, int]  # width, then height

# The ways to bring a picture to a network's size: distort it, keep its proportions between grey borders, or cut out
# its middle.
Fit = Literal["stretch", "letterbox", "crop"]

# The tensors that recurrent layers carry from one frame to the next, by layer. It starts empty.
RecurrentState = dict[int, list[Any]]

Device = Union[str, int, "torch.device"]  # quoted, so that naming a device does not import torch


class Tolerance(NamedTuple):
    """The largest differences from float32 that are accepted. The docs of each use give the reasons."""

    detections: float  # for `verify`: in a detection's score, and in its box as a share of the picture
    outputs: float | None  # for `convert`: in any output, detected or not. None if no format has this precision
    on_a_gpu: float | None  # for the device check: in the rms of what a head receives, as a share of it


PRECISIONS = {
    "fp32": Tolerance(detections=1e-3, outputs=1e-3, on_a_gpu=3e-4),
    "tf32": Tolerance(detections=0.02, outputs=None, on_a_gpu=0.03),
    "fp16": Tolerance(detections=0.02, outputs=0.05, on_a_gpu=0.03),
    "bf16": Tolerance(detections=0.08, outputs=None, on_a_gpu=0.2),
    "int8": Tolerance(detections=0.25, outputs=0.4, on_a_gpu=None),
}


@dataclass(frozen=True)
class StageTime:
    """One row of `bench --per-layer`. A stage is a layer, a part of one, or several that run together."""

    layers: list[int]
    kernels: list[str]
    tasks: int  # that threads can share
    ms: float
    share_of_peak: float  # its multiplications, as a share of those that the processor could do in that time
