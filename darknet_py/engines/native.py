"""The engine `native`, which runs the machine code that the package native/ compiles for this CPU."""

from importlib import import_module
from typing import TYPE_CHECKING

import numpy as np

from ..base.errors import BrokenEngineError, DarknetError, UnsuitedError
from ..base.limits import SMALLER_SIZE, explaining_lack_of_memory, require_memory
from ..base.machine import allowed_threads, install_command
from ..base.types import Floats, RecurrentState, StageTime
from ..model.graph import Graph
from ..model.model import Model
from .engine import Engine

if TYPE_CHECKING:
    from ..native.program import Program


def start(model: Model) -> Engine:
    """Any failure of the compiler becomes a BrokenEngineError, so that `auto` warns and takes another engine."""
    if alteration := model.weights.alteration:
        raise UnsuitedError(f"the engine native runs only what a cfg describes, and {alteration}")
    try:
        import_module("llvmlite.binding")
    except (ImportError, OSError) as error:
        advice = f"Install it with: {install_command('llvmlite')}"
        raise BrokenEngineError(f"the engine native cannot load llvmlite ({error}). {advice}") from error
    network = model.graph.at_its_size
    try:
        with explaining_lack_of_memory(network, SMALLER_SIZE):
            return NativeEngine(model.graph, _compile(model))
    except DarknetError:
        raise
    except Exception as error:
        raise BrokenEngineError(f"the engine native cannot compile {network}: {error!r:.300}") from error


def _compile(model: Model) -> "Program":
    from ..native.plan import make_plan
    from ..native.program import Program
    from ..native.resizing import native_resize
    from ..native.scheduler import MOST_THREADS
    from ..native.self_test import self_tested
    from ..native.targets import host_target

    target = host_target()
    plan = make_plan(model.graph, target, min(allowed_threads(), MOST_THREADS))
    require_memory(4 * plan.floats, model.graph.at_its_size, SMALLER_SIZE)
    with self_tested(target):
        program = Program(plan, model.weights.complete_layers(model.graph))
        native_resize(target)  # compiled now, while the self-test is still at work
    return program


class NativeEngine(Engine):
    """It is compiled for one picture, so its outputs are a list with what the heads receive for each, as (H, W, C)."""

    def __init__(self, graph: Graph, program: "Program") -> None:
        super().__init__("native", graph)
        self.program = program

    def forward(self, x: Floats, state: RecurrentState | None = None) -> list[list[Floats]]:
        return [self.program(picture) for picture in x]

    def head_inputs(self, outputs: list[list[Floats]]) -> list[Floats]:
        batches = (maps[0][None] if len(maps) == 1 else np.stack(maps) for maps in zip(*outputs, strict=True))
        return [batch.transpose(0, 3, 1, 2) for batch in batches]

    def time_stages(self, x: Floats, seconds: float) -> list[StageTime]:
        from ..native.program import time_stages

        return time_stages(self.program, x[0], seconds)
