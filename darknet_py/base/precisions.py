"""The number formats that a network can compute in, and how far each may take a result from float32's."""

from typing import NamedTuple


class Tolerance(NamedTuple):
    """The largest differences from float32 that are accepted. The docs of each use give the reasons."""

    detections: float  # for `verify`: in a detection's score, and in its box as a share of the picture
    outputs: float | None  # for `convert`: in any output, detected or not. None if no format has this precision
    on_a_gpu: float | None  # for a device's proof: in the rms of what a head receives, as a share of it


PRECISIONS = {
    "fp32": Tolerance(detections=1e-3, outputs=1e-3, on_a_gpu=3e-4),
    "tf32": Tolerance(detections=0.02, outputs=None, on_a_gpu=0.03),
    "fp16": Tolerance(detections=0.02, outputs=0.05, on_a_gpu=0.03),
    "bf16": Tolerance(detections=0.08, outputs=None, on_a_gpu=0.2),
    "int8": Tolerance(detections=0.25, outputs=0.4, on_a_gpu=None),
}
