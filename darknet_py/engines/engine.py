"""What a started engine must provide. A detection has three stages, which `bench` times apart:

1. `prepare`: from pictures to the network's input.
2. `forward`: from the input to what the heads receive.
3. `detect`, or `decode` for a classifier: from that to results.

The input and the outputs may be of any type that suits the engine, since only it reads them.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from ..base.boxes import Candidates, Survivors, agnostic_suppression, as_xyxy, non_max_suppression
from ..base.errors import DarknetError
from ..base.types import Fit, Floats, Pixels, RecurrentState, Size, StageTime
from ..media.resize import fitted, without_letterbox
from ..model.graph import Graph
from ..native import try_compiling
from .decoding import decoder_for


@dataclass(frozen=True)
class NmsOptions:
    """How candidates become detections. The first three are the arguments of `non_max_suppression`."""

    thresh: float
    nms: float
    exponent: float | None
    class_count: int
    letterbox: bool  # whether the input has grey borders, which the boxes must be corrected for
    in_pixels: bool = False  # whether DIoU-NMS measures distance in pixels, and not in shares of the picture
    classes: tuple[int, ...] | None = None  # the only ones to keep
    class_thresh: Mapping[int, float] = field(default_factory=dict)  # for those that do not go by `thresh`
    is_agnostic: bool = False  # whether boxes of different classes suppress each other

    @cached_property
    def lowest_thresh(self) -> float:
        return min([self.thresh, *self.class_thresh.values()])

    @cached_property
    def thresholds(self) -> Floats:
        """The score to exceed for each class. It is infinite for a class that is not wanted."""
        thresholds = np.full(self.class_count, self.thresh, np.float32)
        thresholds[list(self.class_thresh)] = list(self.class_thresh.values())
        if self.classes is not None:
            thresholds[np.isin(np.arange(self.class_count), self.classes, invert=True)] = np.inf
        return thresholds


class Engine:
    """A subclass must provide `forward` and `head_inputs`, and may replace the rest with something faster.

    Threads may share an engine. Decoding and NMS are in float32, whatever the network computes in.
    """

    batch = 1  # a good number of pictures to take at once
    # Makes the same engine in another process, where starting from the model and the options again would not.
    remake: Callable[[], "Engine"] | None = None

    def __init__(self, name: str, graph: Graph) -> None:
        self.name = name
        self.graph = graph
        self._decoders = [decoder_for(head, graph.size) for head in graph.heads]

    @cached_property
    def _fit(self) -> Callable[[Pixels, Fit], Floats]:
        """Darknet's resize. Every engine borrows the native compiler's faster one, wherever that works."""
        program = try_compiling(self.graph, [], threads=1, outputs=[-1])
        if program is None:
            return lambda pixels, fit: fitted(pixels, self.graph.size, fit)
        from ..native.program import Picture

        return lambda pixels, fit: program(Picture(pixels, fit))[0]

    def prepare(self, pictures: Sequence[Pixels], fit: Fit) -> Any:
        """The input for uint8 (H, W, C) pictures of any sizes, in OpenCV's channel order."""
        inputs = [self._fit(pixels, fit) for pixels in pictures]
        return self.as_input(inputs[0][None] if len(inputs) == 1 else np.stack(inputs))

    def as_input(self, x: Floats) -> Any:
        """The input for pictures that have the network's size already: RGB in [0, 1], as (N, H, W, C)."""
        return x

    def forward(self, x: Any, state: RecurrentState | None = None) -> Any:
        """Run the network up to its heads. An engine that supports a state reads `state` and updates it."""
        raise NotImplementedError

    def head_inputs(self, outputs: Any) -> Sequence[Floats]:
        """What each head receives, as (N, C, H, W)."""
        raise NotImplementedError

    def decode(self, outputs: Any) -> Sequence[Floats]:
        """Boxes (N, K, 4), scores (N, K, classes) and objectness (N, K, 1), or a classifier's (N, classes) alone.

        A box is its centre x, centre y, width and height, relative to the input.
        """
        if not self.graph.box_heads:
            with np.errstate(all="ignore"):
                return [self._decoders[0](self.head_inputs(outputs)[0])]
        boxes, scores, objectness = map(np.stack, zip(*self.candidates(outputs, -np.inf), strict=True))
        return boxes, scores, objectness[..., None]

    def candidates(self, outputs: Any, thresh: float) -> list[Candidates]:
        """For each picture, the predictions whose objectness does not rule them out. NaN stays, to be reported."""
        found = []
        with np.errstate(all="ignore"):
            for received in zip(*self.head_inputs(outputs), strict=True):
                by_head = [decoder(x, thresh) for decoder, x in zip(self._decoders, received, strict=True)]
                found.append(Candidates(*map(np.concatenate, zip(*by_head, strict=True))))
        return found

    def detect(self, outputs: Any, pictures: Sequence[Size], options: NmsOptions) -> Iterable[Survivors | None]:
        """For each picture, given its size, the candidates that pass the threshold and NMS. NMS waits until asked.

        None stands for a picture on which the network overflows.
        """
        pairs = zip(self.candidates(outputs, options.lowest_thresh), pictures, strict=True)
        return (self._survivors(found, picture, options) for found, picture in pairs)

    def shortcut(self, options: NmsOptions) -> Callable[[Pixels, Fit, NmsOptions], Survivors | None] | None:
        """A function that does all three stages for one picture, if the engine has a quicker one for these options."""
        return None

    def time_stages(self, x: Any, seconds: float) -> list[StageTime]:
        """Where the time of a forward pass goes, measured for about that long."""
        raise DarknetError(f"the engine {self.name} cannot time its layers; the engine native can")

    def _survivors(self, found: Candidates, picture: Size, options: NmsOptions) -> Survivors | None:
        boxes = without_letterbox(found.boxes, picture, self.graph.size) if options.letterbox else found.boxes
        with np.errstate(all="ignore"):
            passes = found.scores > options.thresholds
            scores = found.scores * passes.astype(np.float32)  # a product, so that NaN stays to be reported
            measured = boxes * np.array(picture * 2, np.float32) if options.in_pixels else boxes
            suppression = agnostic_suppression if options.is_agnostic else non_max_suppression
            rows, classes = suppression(measured, scores, options.lowest_thresh, options.nms, options.exponent)
            xyxy = (as_xyxy(boxes[rows]) * (picture * 2)).astype(np.float32)
        if not (np.isfinite(scores).all() and np.isfinite(xyxy).all()):
            return None
        return Survivors(Candidates(boxes, scores, found.objectness), rows, classes, xyxy, scores[rows, classes])
