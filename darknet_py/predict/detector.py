"""The public `Detector`, which finds the objects in a picture, and `Classifier`, which says what it shows.

They are thin: the work is in pipeline.py, which is not public.
"""

import copy
import threading
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, Generic, Self

from ..base.files import StrPath
from ..base.limits import checked_fraction
from ..base.types import Device, Size
from ..engines.spec import InferenceOptions
from ..media.pictures import Picture, Playback
from ..media.sources import OnError, Source
from ..model.classes import ClassKey, Names
from ..network.resolve import ModelArgument, resolve_model
from .options import DetectionOptions, Tile
from .pipeline import ClassificationPipeline, DetectionPipeline, Pipeline, Result
from .results import Classifications, Detections
from .tracking import tracked


class Stream(Iterator[Result]):
    """What `stream` returns. Unlike a generator, it can be closed by another thread while it waits for a camera."""

    def __init__(self, results: Iterator[Result], stop: threading.Event) -> None:
        self._results = results
        self._stop = stop

    def __next__(self) -> Result:
        return next(self._results)

    def close(self) -> None:
        """End the stream, and let go of its cameras and files."""
        self._stop.set()
        self._results = iter(())  # the generators close once no call of `next` is left in them


class Predictor(Generic[Result]):
    """The public face of a pipeline: call it on one picture, or use `stream` for many."""

    def __init__(self, pipeline: Pipeline[Result]) -> None:
        self._pipeline = pipeline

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
        """The result for a path, an open file, bytes, a PIL image, or a uint8 array that is grey, BGR or BGRA."""
        return self._pipeline(image)

    def stream(self, source: Source, batch: int | None = None, *, on_error: OnError | None = None) -> Stream[Result]:
        """A result for each picture or frame of `source`, lazily and in order.

        An unreadable item raises, unless `on_error` is there to be handed the error.
        """
        playback = Playback()
        return Stream(self._pipeline.stream(source, batch, on_error, playback), playback.stop)


class Detector(Predictor[Detections]):
    """Finds objects as C's `detector test` does. Call it on a picture, or use `stream` for many.

    `model` is a cfg's path, a bundled cfg's name or a network from `load`. `names` is a list, a .names file or a .data
    file. `letterbox=None` follows the cfg. `pixels="darknet"` reads pictures as C does, even if that leaves them blank.

    A detection's score must exceed `thresh`. Of two boxes of one class that overlap by more than `nms`, the worse is
    dropped, and `nms=0` turns that off. With a WordTree, `hier` descends it while the path stays above that
    probability, as the YOLO9000 paper does.

    `classes` lists the names or numbers to keep, and `class_thresh` gives some a threshold of their own. Both act
    before NMS. With `agnostic_nms`, a box has only its best class, and boxes of different classes suppress each other.

    `tile` is a size in the picture's pixels, or "auto". A larger picture is then also seen in tiles of that size, which
    share `overlap` of their sides.
    """

    _pipeline: DetectionPipeline

    def __init__(
        self,
        model: ModelArgument,
        weights: StrPath | None = None,
        *,
        names: Names | None = None,
        device: Device | None = None,
        size: Size | None = None,
        engine: str = "auto",
        precision: str = "fp32",
        thresh: float = 0.25,
        nms: float = 0.45,
        letterbox: bool | None = None,
        calibrate: Source | None = None,
        hier: float | None = None,
        classes: Iterable[ClassKey] | None = None,
        class_thresh: Mapping[Any, float] | None = None,
        agnostic_nms: bool = False,
        tile: Tile | None = None,
        overlap: float = 0.2,
        pixels: str = "auto",
    ) -> None:
        detection = DetectionOptions(
            thresh=thresh,
            nms=nms,
            hier=hier,
            classes=classes,
            class_thresh=class_thresh,
            agnostic_nms=agnostic_nms,
            tile=tile,
            overlap=overlap,
            hints_at_tiles=True,
        )
        inference = InferenceOptions(
            engine=engine, precision=precision, device=device, letterbox=letterbox, calibrate=calibrate, pixels=pixels
        )
        super().__init__(DetectionPipeline(resolve_model(model, weights, size).frozen(), names, inference, detection))

    def __call__(
        self,
        image: Picture,
        *,
        thresh: float | None = None,
        nms: float | None = None,
        classes: Iterable[ClassKey] | None = None,
    ) -> Detections:
        """The objects in one picture. The keywords hold for this call alone, so each thread may have its own."""
        if thresh is None and nms is None and classes is None:
            return self._pipeline(image)
        return self._pipeline.with_options(thresh, nms, classes)(image)

    def stream(
        self,
        source: Source,
        batch: int | None = None,
        *,
        on_error: OnError | None = None,
        track: bool = False,
        every: int = 1,
        latest: bool = False,
        reconnect: bool = False,
    ) -> Stream[Detections]:
        """A result for each picture or frame of `source`, lazily and in order.

        An unreadable item raises, unless `on_error` is there to be handed the error. `track` gives the objects lasting
        ids, and `every` takes one in so many frames. For a camera or a stream, `latest` skips the frames that came
        while the caller was busy, and `reconnect` waits for one that has dropped. The cameras and streams of a list are
        read at once, and take turns.
        """
        playback = Playback(every, latest, reconnect)
        results = self._pipeline.stream(source, batch, on_error, playback)
        return Stream(tracked(results) if track else results, playback.stop)

    @property
    def thresh(self) -> float:
        """Setting this, or `nms`, holds from the next picture on, also in a stream that is running."""
        return self._pipeline.nms_options.thresh

    @thresh.setter
    def thresh(self, value: float) -> None:
        self._pipeline.nms_options = replace(self._pipeline.nms_options, thresh=checked_fraction("thresh", value))

    @property
    def nms(self) -> float:
        return self._pipeline.nms_options.nms

    @nms.setter
    def nms(self, value: float) -> None:
        self._pipeline.nms_options = replace(self._pipeline.nms_options, nms=checked_fraction("nms", value))


class Classifier(Predictor[Classifications]):
    """Ranks the classes of a picture as C's `classifier predict` does. It is used like a Detector.

    Pictures are centre-cropped, unless `letterbox` asks for the way of pjreddie's Darknet.
    """

    def __init__(
        self,
        model: ModelArgument,
        weights: StrPath | None = None,
        *,
        names: Names | None = None,
        device: Device | None = None,
        size: Size | None = None,
        engine: str = "auto",
        precision: str = "fp32",
        letterbox: bool | None = None,
        calibrate: Source | None = None,
        pixels: str = "auto",
    ) -> None:
        inference = InferenceOptions(
            engine=engine, precision=precision, device=device, letterbox=letterbox, calibrate=calibrate, pixels=pixels
        )
        super().__init__(ClassificationPipeline(resolve_model(model, weights, size).frozen(), names, inference))
