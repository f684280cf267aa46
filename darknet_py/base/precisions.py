"""The number formats that a network can compute in, and how far each may take a result from float32's."""

from typing import NamedTuple


class Tolerance(NamedTuple):
    """The largest differences from float32 that are accepted. docs/verify.md and docs/convert.md give the reasons."""

    detections: float  # for `verify`: in a detection's score, and in its box as a share of the picture
    outputs: float | None  # for `convert`: in any output, detected or not. None if no format has this precision


PRECISIONS = {
    "fp32": Tolerance(detections=1e-3, outputs=1e-3),
    "tf32": Tolerance(detections=0.02, outputs=None),
    "fp16": Tolerance(detections=0.02, outputs=0.05),
    "bf16": Tolerance(detections=0.08, outputs=None),
    "int8": Tolerance(detections=0.25, outputs=0.4),
}
