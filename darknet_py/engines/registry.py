"""The engines by name.

The engine `native`, which compiles a network to machine code for this CPU. It needs no C compiler and no torch.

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

The engines that run in PyTorch: `torch`, one layer at a time, and `compile`, through torch.compile.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import TYPE_CHECKING

from ..base.errors import BrokenEngineError, DarknetError, UnsuitedError
from ..base.extras import install_command
from ..base.limits import SMALLER_SIZE, explaining_lack_of_memory
from ..model.model import Model
from .runtimes import OnnxRuntime, OpenVino
from .spec import EngineSpec, InferenceOptions


class Native(EngineSpec):
    """It is `auto`'s first choice on a CPU in float32."""

    name = "native"
    priority = 40

    def start(self, model: Model, options: InferenceOptions) -> "Engine":
        if alteration := model.weights.alteration:
            raise UnsuitedError(f"the engine native runs only what a cfg describes, and {alteration}")
        with _compiling(model.graph.at_its_size):
            from .native import NativeEngine

            return NativeEngine(model)

    def resize_for_others(self) -> "Resize":
        with _compiling("the resize"):
            from ..native.resizing import native_resize
            from ..native.self_test import self_tested
            from ..native.targets import host_target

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


if TYPE_CHECKING:
    from .engine import Engine, Resize


class Torch(EngineSpec):
    """Runs the layers eagerly. It takes every network, so it is what `auto` falls back on."""

    name = "torch"
    devices = ("cpu", "cuda", "mps")
    precisions = ("fp32", "tf32", "fp16", "bf16")
    supports_state = True
    priority = 10

    def start(self, model: Model, options: InferenceOptions) -> "Engine":
        return _start(model, options, compiled=False)


class Compile(EngineSpec):
    """Runs the network through torch.compile. That takes minutes to start, so `auto` never chooses it."""

    name = "compile"
    devices = Torch.devices
    precisions = Torch.precisions

    def start(self, model: Model, options: InferenceOptions) -> "Engine":
        return _start(model, options, compiled=True)


def _start(model: Model, options: InferenceOptions, compiled: bool) -> "Engine":
    import torch

    from ..network.device_check import prove
    from ..network.devices import pick_device, taking_turns
    from ..network.load import build
    from .cuda import CudaEngine
    from .pytorch import OwnHeadsEngine, TorchEngine, trial

    device = pick_device(model.weights.device if options.device is None else options.device)
    kind: type[TorchEngine] = CudaEngine if device.type == "cuda" else OwnHeadsEngine
    if device.type == "cpu" and not model.weights.alteration:
        kind = TorchEngine
    with taking_turns(torch.device(model.weights.device or "cpu")):
        network = build(model)
    with taking_turns(device):
        engine = kind(network, device, options, compiled)
    job = "compiled inference" if compiled else "inference"
    prove(job, model, device, options.precision, lambda: trial(engine, network, options.precision))
    return engine


def registered_engines() -> dict[str, EngineSpec]:
    """Every engine, in the order that `auto` prefers them."""
    return {spec.name: spec for spec in (Native(), OpenVino(), OnnxRuntime(), Torch(), Compile())}
