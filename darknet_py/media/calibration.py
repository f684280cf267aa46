"""Reads the user's pictures as inputs for int8 calibration, which measures the range of each layer's values."""

from itertools import islice

from ..base.errors import DarknetError
from ..base.types import Fit, Floats
from ..sections.spec import Shape
from .pictures import Reading
from .resize import fitted
from .sources import Source, frames_of

_MAX_PICTURES = 200


def calibration_inputs(source: Source, shape: Shape, fit: Fit, as_darknet: bool) -> list[Floats]:
    """The first pictures of `source`, each fitted to the network: RGB in [0, 1], as (1, H, W, C)."""
    frames = islice(frames_of(source, Reading(shape.channels, as_darknet), None), _MAX_PICTURES)
    if inputs := [fitted(frame.pixels, (shape.width, shape.height), fit)[None] for frame in frames]:
        return inputs
    raise DarknetError("there are no pictures to calibrate int8 on")
