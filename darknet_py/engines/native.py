"""The running native engine."""

import numpy as np

from ..base.limits import SMALLER_SIZE, require_memory
from ..base.machine import allowed_threads
from ..base.types import Floats, RecurrentState, StageTime
from ..model.model import Model
from ..native.plan import make_plan
from ..native.program import Program, time_stages
from ..native.resizing import native_resize
from ..native.self_test import self_tested
from ..native.targets import host_target
from .engine import Engine

_MOST_THREADS = 32


class NativeEngine(Engine):
    """It is compiled for one picture, so its outputs are a list with what the heads receive for each, as (H, W, C)."""

    def __init__(self, model: Model) -> None:
        super().__init__("native", model.graph)
        plan = make_plan(model.graph, target := host_target(), min(allowed_threads(), _MOST_THREADS))
        require_memory(4 * plan.floats, model.graph.at_its_size, SMALLER_SIZE)
        with self_tested(target):
            self.program = Program(plan, model.weights.checked_layers(model.graph))
            native_resize(target)  # compiled now, while the self-test is still at work

    def forward(self, x: Floats, state: RecurrentState | None = None) -> list[list[Floats]]:
        return [self.program(picture) for picture in x]

    def head_inputs(self, outputs: list[list[Floats]]) -> list[Floats]:
        batches = (maps[0][None] if len(maps) == 1 else np.stack(maps) for maps in zip(*outputs, strict=True))
        return [batch.transpose(0, 3, 1, 2) for batch in batches]

    def time_stages(self, x: Floats, seconds: float) -> list[StageTime]:
        return time_stages(self.program, x[0], seconds)
