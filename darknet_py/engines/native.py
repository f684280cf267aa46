"""The engine `native`, which runs the machine code that the package native/ compiles for this CPU."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from ..base.boxes import Candidates, Survivors
from ..base.errors import Report
from ..base.machine import allowed_threads
from ..base.types import Fit, Floats, Pixels, RecurrentState, StageTime
from ..media.resize import covered_share
from ..model.model import Model
from ..native import compiled
from ..native.detection import Finder
from ..native.program import Picture, time_stages
from .engine import Engine, NmsOptions


class NativeEngine(Engine):
    """It is compiled for one picture, so its outputs are a list with what the heads receive for each, as (H, W, C)."""

    def __init__(self, model: Model) -> None:
        graph = model.graph
        super().__init__("native", graph)
        self._program = compiled(graph, model.weights.complete_layers(graph), allowed_threads())
        is_decodable = graph.box_heads and not graph.word_tree and not Report(graph.problems).stopping("decoding")
        self._finder = Finder(graph, self._program) if is_decodable else None

    def prepare(self, pictures: Sequence[Pixels], fit: Fit) -> list[Picture]:
        """The resize is the first stage of the pass, so that the threads share it."""
        return [Picture(pixels, fit) for pixels in pictures]

    def forward(self, x: list[Picture] | Floats, state: RecurrentState | None = None) -> list[list[Floats]]:
        return [self._program(picture) for picture in x]

    def head_inputs(self, outputs: list[list[Floats]]) -> list[Floats]:
        batches = (maps[0][None] if len(maps) == 1 else np.stack(maps) for maps in zip(*outputs, strict=True))
        return [batch.transpose(0, 3, 1, 2) for batch in batches]

    def shortcut(self, options: NmsOptions) -> Callable[[Pixels, Fit, NmsOptions], Survivors | None] | None:
        """The rarer kinds of decoding and NMS are left to NumPy."""
        return None if options.in_pixels or options.is_agnostic or not self._finder else self._find

    def _find(self, pixels: Pixels, fit: Fit, options: NmsOptions) -> Survivors | None:
        assert self._finder
        size = pixels.shape[1], pixels.shape[0]
        covered = covered_share(size, self.graph.size).tolist() if options.letterbox else (1, 1)
        find = partial(self._finder, size, covered, options.thresholds, options.lowest_thresh, options.nms)
        found = self._program.run(Picture(pixels, fit), find)
        if isinstance(found, Candidates):  # a crowd, whose boxes are relative to the picture already
            return self._survivors(found, size, replace(options, letterbox=False))
        return found

    def time_stages(self, x: list[Picture], seconds: float) -> list[StageTime]:
        return time_stages(self._program, x[0], seconds)
