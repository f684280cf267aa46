"""A pipeline is a model with its started engine. `Detector`, `Classifier` and the commands all predict through one."""

import copy
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import chain
from typing import Any, Generic, Self, TypeVar

from ..base.addresses import shown_path
from ..base.boxes import Survivors
from ..base.errors import DarknetError, log, option, warn
from ..base.files import StrPath, suffix_of
from ..base.limits import SMALLER_SIZE, LackOfMemoryError, checked_fraction, explaining_lack_of_memory
from ..base.types import RecurrentState
from ..engines.choice import start_engine
from ..engines.engine import Engine, NmsOptions
from ..engines.spec import InferenceOptions
from ..formats.data import as_url
from ..media.pictures import CHANNEL_COUNTS, EVERY_FRAME, Frame, Picture, Playback, Reading, as_frame
from ..media.sources import OnError, Source, frames_of, frames_of_pictures, is_at_hand, is_video
from ..model.classes import ClassKey, Names, class_numbers
from ..model.model import Model
from .options import DetectionOptions
from .results import Classifications, Detections, classifications_from, detections_from
from .tiling import Tiling

Result = TypeVar("Result", bound=Detections | Classifications)

_FAR_SHRUNK = 5  # a picture that is shrunk by more than this factor gets the hint at tiles


class Pipeline(Generic[Result]):
    """Feeds frames to an engine in batches. A subclass turns the engine's outputs into results."""

    tiling: Tiling | None = None
    _largest_batch: int | None = None  # known once a larger one has run out of memory

    def __init__(self, model: Model, names: Names | None, inference: InferenceOptions) -> None:
        letterbox = model.weights.letterbox if inference.letterbox is None else inference.letterbox
        self.graph = model.graph
        self.fit = model.graph.fit(letterbox)
        self.channels = self.graph.input_shape.channels
        if self.channels not in CHANNEL_COUNTS:
            raise DarknetError(
                f"{self.graph.file} takes {self.channels} channels, which no picture has; use darknet_py.load"
            )
        self.reading = Reading(self.channels, inference.as_darknet)
        model.weights.require_match(self.graph)  # first, since weights for another cfg explain a wrong count of names
        self.names = tuple(model.names(names))
        self._start: Callable[[], Engine] = partial(start_engine, model, inference)
        self._start = self.engine.remake or self._start  # this starts it, and a pickle keeps what it chose

    @cached_property
    def engine(self) -> Engine:
        """After unpickling it starts at its first use, since an error while unpickling would hang a process pool."""
        return self._start()

    def __getstate__(self) -> dict[str, Any]:
        """An engine holds machine code and threads, so a pickle has only what starts one."""
        return {name: value for name, value in vars(self).items() if name != "engine"}

    def __copy__(self) -> Self:
        """The copy shares the engine."""
        other = object.__new__(type(self))
        vars(other).update(vars(self), engine=self.engine)
        return other

    def __call__(self, picture: Picture) -> Result:
        if isinstance(picture, str | os.PathLike):
            name = os.fspath(picture)
            if as_url(name) or (is_video(name) and suffix_of(name) != ".gif"):  # which is a picture too
                raise DarknetError(f"{shown_path(name)}: a call takes one picture; use stream for a video or a URL")
        return self.predict([as_frame(picture, *self.reading)])[0]

    def predict(self, batch: Sequence[Frame], state: RecurrentState | None = None) -> list[Result]:
        """Return a result for each frame of a batch."""
        return list(self._run_within_memory(batch, state))

    def _run_within_memory(
        self, batch: Sequence[Frame], state: RecurrentState | None = None, meanwhile: Callable[[], object] = tuple
    ) -> Iterable[Result]:
        """If memory runs out, the batch is halved, now and from now on. `meanwhile` runs while a GPU is at work."""
        most = self._largest_batch
        if most and len(batch) > most:
            parts = (batch[at : at + most] for at in range(0, len(batch), most))
            return [result for part in parts for result in self._run_within_memory(part, state, meanwhile)]
        try:
            with explaining_lack_of_memory(self.graph.at_its_size, SMALLER_SIZE):
                return self._run_stages(batch, state, meanwhile)
        except LackOfMemoryError:
            if len(batch) == 1:
                raise
        half = len(batch) // 2  # outside `except`, whose traceback holds on to the memory
        self._largest_batch = half
        log.info("there is too little memory for %d pictures at a time, so %d are taken", len(batch), half)
        return self._run_within_memory(batch, state, meanwhile)

    def _run_stages(
        self, batch: Sequence[Frame], state: RecurrentState | None, meanwhile: Callable[[], object]
    ) -> Iterable[Result]:
        outputs = self.engine.forward(self.engine.prepare([frame.pixels for frame in batch], self.fit), state)
        meanwhile()
        return self.results(outputs, batch)

    def results(self, outputs: Any, batch: Sequence[Frame]) -> Iterable[Result]:
        """Run the last stage, which turns the engine's outputs into a result for each frame."""
        raise NotImplementedError

    def stream(
        self,
        source: Source,
        batch: int | None = None,
        on_error: OnError | None = None,
        playback: Playback = EVERY_FRAME,
    ) -> Iterator[Result]:
        """A result for each picture or frame of `source`, lazily and in order. A generator's come one by one."""
        if batch is not None and (not isinstance(batch, int) or batch < 1):
            raise DarknetError(f"batch must be a whole number from 1 up, not {batch!r}")
        batch = batch or (None if is_at_hand(source) else 1)
        frames = frames_of(source, self.reading, on_error, batch or self.engine.batch, playback)
        return self.stream_frames(frames, batch)

    def stream_pictures(self, paths: Iterable[StrPath]) -> Iterator[Result]:
        """Exactly one result for each picture file, in order."""
        return self.stream_frames(frames_of_pictures(paths, self.reading, self.engine.batch))

    def stream_frames(self, frames: Iterable[Frame], batch: int | None = None) -> Iterator[Result]:
        """Like `stream`, for frames that are decoded already. A recurrent network takes them one at a time."""
        if self.graph.recurrent:
            return self._stream_with_state(frames)
        if batch is None and self.engine.batch > 1 and not self.tiling:
            return self._overlapping(self._batches(frames, batch))
        return (result for group in self._batches(frames, batch) for result in self.predict(group))

    def _overlapping(self, batches: Iterable[list[Frame]]) -> Iterator[Result]:
        """Put off each batch's NMS until the GPU has been given the next batch. A live frame does not wait for that."""
        done: deque[Result] = deque()
        put_off: Iterator[Result] = iter(())
        try:
            for batch in batches:
                put_off = iter(self._run_within_memory(batch, meanwhile=partial(done.extend, put_off)))
                if batch[-1].is_live:
                    done.extend(put_off)
                while done:
                    yield done.popleft()
        except DarknetError:
            yield from chain(done, put_off)
            raise
        yield from put_off

    def _stream_with_state(self, frames: Iterable[Frame]) -> Iterator[Result]:
        """Run a recurrent network. Its state carries on through a video or a run of arrays, and resets at a file."""
        states: dict[int | None, RecurrentState] = {}
        sources: dict[int | None, str | None] = {}
        for frame in frames:
            starts_a_file = frame.source and not frame.number
            if frame.source != sources.get(frame.lane, "") or starts_a_file:
                states[frame.lane] = {}
                sources[frame.lane] = frame.source
            yield self.predict([frame], states[frame.lane])[0]

    def _batches(self, frames: Iterable[Frame], size: int | None) -> Iterator[list[Frame]]:
        """Group the frames into batches of `size`. By default that is the engine's choice, or 1 for a live source.

        If a frame is unreadable, the frames before it are still yielded before the error is raised.
        """
        batch: list[Frame] = []
        try:
            for frame in frames:
                batch.append(frame)
                default_size = 1 if frame.is_live else self.engine.batch
                if len(batch) >= (size or default_size):
                    yield batch
                    batch = []
                elif frame.source is None:  # the caller may overwrite this array before the batch is full
                    batch[-1] = copy.deepcopy(frame)
        except DarknetError:
            if batch:
                yield batch
            raise
        if batch:
            yield batch


class DetectionPipeline(Pipeline[Detections]):
    """Gives `Detections`: the engine decodes the boxes, applies the threshold and runs NMS."""

    def __init__(
        self, model: Model, names: Names | None, inference: InferenceOptions, detection: DetectionOptions
    ) -> None:
        graph = model.graph
        if not graph.box_heads:
            advice = "it is a classifier, so use classify" if graph.heads else "darknet_py.load gives its raw output"
            raise DarknetError(f"{graph.file} has no head to detect with; {advice}")
        graph.require("decoding", "detection")
        graph = graph.with_tree_choice(detection.hier, detection.scored_classes)
        tile = detection.tile
        if tile is None and not inference.as_darknet:  # C never cuts a picture
            tile = graph.tile
        self.tiling = None if tile is None else Tiling.of(tile, detection.overlap, graph.size)
        if self.tiling and graph.recurrent:
            raise DarknetError(f"{graph.recurrent[0]} carries a state from frame to frame, so it cannot take tiles")
        super().__init__(replace(model, graph=graph), names, inference)
        # The hint is given once. This is a set, so that the copies which `with_options` makes share it.
        self._hints_to_give = {"tiles"} if detection.hints_at_tiles and not (graph.recurrent or tile) else set()
        if detection.hier is not None and not graph.word_tree:
            warn(f"{option('hier')} has no effect, since this network has no tree")
        self.nms_options = NmsOptions(
            detection.thresh,
            detection.nms,
            graph.nms_rule.exponent,
            graph.classes,
            letterbox=self.fit == "letterbox",
            in_pixels=detection.nms_in_pixels,
            classes=None if detection.classes is None else class_numbers(detection.classes, self.names),
            class_thresh=detection.thresholds_by_number(self.names),
            is_agnostic=bool(detection.agnostic_nms),
        )

    def with_options(
        self, thresh: float | None = None, nms: float | None = None, classes: Iterable[ClassKey] | None = None
    ) -> Self:
        """A pipeline that shares this one's engine, and has whichever of these options are given."""
        own = self.nms_options
        other = copy.copy(self)
        other.nms_options = replace(
            own,
            thresh=own.thresh if thresh is None else checked_fraction("thresh", thresh),
            nms=own.nms if nms is None else checked_fraction("nms", nms),
            classes=own.classes if classes is None else class_numbers(classes, self.names),
        )
        return other

    def predict(self, batch: Sequence[Frame], state: RecurrentState | None = None) -> list[Detections]:
        if self.tiling:
            return [self.tiling.detect(frame, self._in_views, self.nms_options.is_agnostic) for frame in batch]
        return super().predict(batch, state)

    def _hint_at_tiles(self, batch: Sequence[Frame]) -> None:
        width, height = self.graph.size
        for frame in batch:
            factor = max(frame.size[0] / width, frame.size[1] / height)
            if factor > _FAR_SHRUNK:
                self._hints_to_give.clear()
                advice = f"{option('tile', 'auto')} would find more of them"
                name = frame.source or "the picture"
                log.warning("%s is shrunk %.0f times, so small objects are lost; %s", name, factor, advice)
                return

    def _in_views(self, views: Iterable[Frame]) -> list[Detections]:
        """The network sees a batch of tiles at a time, so its memory does not grow with the picture."""
        return [found for batch in self._batches(views, self.engine.batch) for found in self._run_within_memory(batch)]

    def _run_stages(
        self, batch: Sequence[Frame], state: RecurrentState | None, meanwhile: Callable[[], object]
    ) -> Iterable[Detections]:
        if self._hints_to_give:
            self._hint_at_tiles(batch)
        options = self.nms_options
        if find := self.engine.shortcut(options):
            meanwhile()
            return [detections_from(find(frame.pixels, self.fit, options), frame, self.names) for frame in batch]
        return super()._run_stages(batch, state, meanwhile)

    def results(self, outputs: Any, batch: Sequence[Frame]) -> Iterable[Detections]:
        survivors = self.engine.detect(outputs, [frame.size for frame in batch], self.nms_options)
        return self._after_nms(survivors, batch)

    def _after_nms(self, survivors: Iterable[Survivors | None], batch: Sequence[Frame]) -> Iterator[Detections]:
        """NMS runs only as its results are asked for, and a smaller batch would not help it."""
        try:
            for kept, frame in zip(survivors, batch, strict=True):
                yield detections_from(kept, frame, self.names)
        except MemoryError as error:
            raise DarknetError("there is too little memory for NMS; use a higher threshold") from error


class ClassificationPipeline(Pipeline[Classifications]):
    """Gives `Classifications`: the classes, ranked by the probabilities of the final [softmax]."""

    def __init__(self, model: Model, names: Names | None, inference: InferenceOptions) -> None:
        graph = model.graph
        if graph.box_heads or not graph.heads:
            advice = "it is a detector, so use detect" if graph.heads else "darknet_py.load gives its raw output"
            raise DarknetError(f"{graph.file} has no final [softmax] to classify with; {advice}")
        super().__init__(model, names, inference)

    def results(self, outputs: Any, batch: Sequence[Frame]) -> list[Classifications]:
        [probabilities] = self.engine.decode(outputs)
        return [classifications_from(row, frame, self.names) for row, frame in zip(probabilities, batch, strict=True)]


def unnamed_pipeline(model: Model, inference: InferenceOptions) -> Pipeline[Any]:
    """A pipeline of the model's kind, with the usual thresholds and with numbers for names."""
    names = [str(number) for number in range(model.graph.classes)]
    if model.graph.box_heads:
        return DetectionPipeline(model, names, inference, DetectionOptions())
    return ClassificationPipeline(model, names, inference)
