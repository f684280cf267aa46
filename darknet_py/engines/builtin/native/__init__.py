"""The engine `native`, which compiles a network to machine code for this CPU. It needs no C compiler and no torch.

A Darknet graph has a few kinds of layer and fixed shapes, so every loop bound and stride can be a constant. The steps
are, in reading order:

    lowering.py     from layers to operations, each one kernel; choice.py picks a convolution's
    simplifying.py  neighbours are fused, and routes become views
    stages.py       operations that go row by row run together
    memory.py       which buffer holds each tensor
    plan.py         all of that as tables
    kernels/        the loops of each operation, written with ir.py
    codegen.py      the proof of bounds, and machine code through llvmlite
    program.py      memory, weights and threads; scheduler.py is the loop that they run
    self_test.py    a trial in another process, before any of this is trusted on a new machine
"""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import TYPE_CHECKING

from ....base.errors import DarknetError
from ....base.memory import SMALLER_SIZE, explaining_lack_of_memory
from ....base.shell import install_command
from ....model.model import Model
from ...options import InferenceOptions
from ...spec import BrokenEngineError, EngineSpec, UnsuitedError

if TYPE_CHECKING:
    from ...engine import Engine, Resize


class Native(EngineSpec):
    """It is `auto`'s first choice on a CPU in float32."""

    name = "native"
    priority = 40

    def start(self, model: Model, options: InferenceOptions) -> "Engine":
        if alteration := model.weights.alteration:
            raise UnsuitedError(f"the engine native runs only what a cfg describes, and {alteration}")
        with _compiling(model.graph.at_its_size):
            from .engine import NativeEngine

            return NativeEngine(model)

    def resize_for_others(self) -> "Resize":
        with _compiling("the resize"):
            from .resizing import native_resize
            from .self_test import self_tested
            from .targets import host_target

            with self_tested(target := host_target()):
                return native_resize(target)


@contextmanager
def _compiling(what: str) -> Iterator[None]:
    """Turn any failure of the compiler into a BrokenEngineError, so that `auto` takes another engine."""
    try:
        import_module("llvmlite.binding")
    except (ImportError, OSError) as error:
        advice = f"Install it with: {install_command('llvmlite')}"
        raise BrokenEngineError(f"the engine native cannot load llvmlite ({error}). {advice}") from error
    try:
        with explaining_lack_of_memory(what, SMALLER_SIZE):
            yield
    except DarknetError:
        raise
    except Exception as error:
        raise BrokenEngineError(f"the engine native cannot compile {what}: {error!r:.300}") from error
