"""What `Detector` and `Classifier` share. They are thin: the work is in pipeline.py, which is not public."""

import copy
from collections.abc import Iterator
from typing import Generic, Self

from ..base.errors import warn
from ..base.types import Size
from ..media.pictures import Picture
from ..media.sources import OnError, Source
from .pipeline import Pipeline, Result

_FIXED_OPTIONS = {
    "weights",
    "device",
    "precision",
    "letterbox",
    "calibrate",
    "hier",
    "classes",
    "class_thresh",
    "agnostic_nms",
    "tile",
    "overlap",
}


class Predictor(Generic[Result]):
    """The public face of a pipeline: call it on one picture, or use `stream` for many."""

    def __init__(self, pipeline: Pipeline[Result]) -> None:
        self._pipeline = pipeline

    def __setattr__(self, name: str, value: object) -> None:
        if name in _FIXED_OPTIONS and type(self).__module__.startswith(__package__):  # a subclass may have its own
            warn(f"setting {name} has no effect; make a new {type(self).__name__} with {name}=...")
        super().__setattr__(name, value)

    def __copy__(self) -> Self:
        """The copy shares the engine, and has its own thresholds."""
        other = object.__new__(type(self))
        vars(other).update(vars(self), _pipeline=copy.copy(self._pipeline))
        return other

    @property
    def size(self) -> Size:
        """The width and the height of the network's input."""
        return self._pipeline.graph.size

    @property
    def names(self) -> list[str]:
        return list(self._pipeline.names)

    @property
    def engine(self) -> str:
        """The engine in use, which is never "auto"."""
        return self._pipeline.engine.name

    def __call__(self, image: Picture) -> Result:
        """The result for a path, a file's bytes, a PIL image, or a uint8 array that is grey, BGR or BGRA."""
        return self._pipeline(image)

    def stream(self, source: Source, batch: int | None = None, *, on_error: OnError | None = None) -> Iterator[Result]:
        """A result for each picture or frame of `source`, lazily and in order.

        An unreadable item raises, unless `on_error` is there to be handed the error.
        """
        return self._pipeline.stream(source, batch, on_error)
