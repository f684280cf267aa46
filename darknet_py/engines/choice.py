"""The table of engines, and the choice of one.

An engine or a precision that the user named is never replaced by another. There is one exception: if a GPU that we
picked fails its check, the CPU takes over, in fp32.
"""

from collections.abc import Callable
from dataclasses import replace
from importlib import import_module
from typing import TYPE_CHECKING

from ..base.errors import BrokenEngineError, DarknetError, UnfitDeviceError, UnsuitedError, log, option, warn
from ..base.limits import SMALLER_SIZE, explaining_lack_of_memory
from ..base.machine import (
    explaining_a_slim_install,
    fall_back_to_cpu,
    install_command,
    log_unused_gpu,
    may_have_gpu,
    require,
)
from ..base.types import Device
from ..model.converted import OnnxFile
from ..model.model import Model
from .spec import AUTO, EngineSpec, InferenceOptions

if TYPE_CHECKING:
    from .engine import Engine


# Each engine's module is imported only when it starts, since `--help` reads the table.
def _start_native(model: Model, options: InferenceOptions) -> "Engine":
    """Any failure of the compiler becomes a BrokenEngineError, so that `auto` warns and takes another engine."""
    if alteration := model.weights.alteration:
        raise UnsuitedError(f"the engine native runs only what a cfg describes, and {alteration}")
    try:
        import_module("llvmlite.binding")
    except (ImportError, OSError) as error:
        advice = f"Install it with: {install_command('llvmlite')}"
        raise BrokenEngineError(f"the engine native cannot load llvmlite ({error}). {advice}") from error
    from .native import NativeEngine

    network = model.graph.at_its_size
    try:
        with explaining_lack_of_memory(network, SMALLER_SIZE):
            return NativeEngine(model)
    except DarknetError:
        raise
    except Exception as error:
        raise BrokenEngineError(f"the engine native cannot compile {network}: {error!r:.300}") from error


def _start_openvino(model: Model, options: InferenceOptions) -> "Engine":
    from .openvino import OpenVino

    return OpenVino().start(model, options)


def _start_onnxruntime(model: Model, options: InferenceOptions) -> "Engine":
    from .onnxruntime import OnnxRuntime

    return OnnxRuntime().start(model, options)


def _start_torch(model: Model, options: InferenceOptions) -> "Engine":
    from .pytorch import start

    return start(model, options, compiled=options.engine == "compile")


_TORCH_DEVICES = ("cpu", "cuda", "mps")
_TORCH_PRECISIONS = ("fp32", "tf32", "fp16", "bf16")

# `auto` tries them in this order. It ends with `torch`, which runs every network. `compile` takes minutes to start.
ENGINES = {
    "native": EngineSpec(_start_native),
    "openvino": EngineSpec(
        _start_openvino,
        precisions=("fp32", "bf16", "int8"),
        extras={"fp32": "openvino", "bf16": "openvino", "int8": "int8"},
    ),
    "onnxruntime": EngineSpec(
        _start_onnxruntime, precisions=("fp32", "int8"), extras={"fp32": "onnxruntime", "int8": "onnxruntime"}
    ),
    "torch": EngineSpec(_start_torch, _TORCH_DEVICES, _TORCH_PRECISIONS, supports_state=True),
    "compile": EngineSpec(_start_torch, _TORCH_DEVICES, _TORCH_PRECISIONS, is_automatic=False),
}


@explaining_a_slim_install()
def start_engine(model: Model, options: InferenceOptions) -> "Engine":
    """Start the engine that the options name or, for `auto`, the first one in the table that can run the model."""
    if isinstance(model.weights, OnnxFile):
        from .onnxruntime import OnnxFileEngine

        return OnnxFileEngine(model.weights, options)
    if options.precision == "int8" and options.calibrate is None:
        advice = f"give {option('calibrate')} a folder of 50 or more pictures like those that it will see"
        raise DarknetError(f"int8 must be calibrated: {advice}")
    model.weights.require_match(model.graph)
    try:
        return _start(model, options)
    except UnfitDeviceError as error:
        fall_back_to_cpu(error, options.device is not None, options.precision)
    return _start(model, replace(options, device="cpu", precision="fp32"))


def _start(model: Model, options: InferenceOptions) -> "Engine":
    with explaining_lack_of_memory(model.graph.at_its_size, SMALLER_SIZE):
        if options.engine == AUTO:
            return _start_automatically(model, options)
        if options.engine not in list(ENGINES):
            raise DarknetError(f"there is no engine {options.engine!r}; use {', '.join([AUTO, *ENGINES])}")
        _require_able(options.engine, model, options)
        return ENGINES[options.engine].start(model, options)


def _start_automatically(model: Model, options: InferenceOptions) -> "Engine":
    failures: list[DarknetError] = []
    for name in _candidates(model, options):
        try:
            _require_able(name, model, options)
        except DarknetError as error:
            failures.append(error)
            continue
        try:
            return ENGINES[name].start(model, options)
        except BrokenEngineError as error:
            warn(f"a slower engine is used, since {error}")
            failures.append(error)
        except UnsuitedError as error:
            log.info("another engine is tried, since %s", error)
            failures.append(error)
    raise failures[0]


def _candidates(model: Model, options: InferenceOptions) -> list[str]:
    """The engines with that precision, best first. A network in memory stays on its device unless told otherwise."""
    device = _device_type(model.weights.device if options.device is None else options.device)
    names = [name for name, spec in ENGINES.items() if spec.is_automatic and options.precision in spec.precisions]
    return [name for name in names if device in ENGINES[name].devices] or names


def _require_able(name: str, model: Model, options: InferenceOptions) -> None:
    """Raise an error that names the engines that would serve, if the table rules this one out."""
    spec = ENGINES[name]
    precision = options.precision
    if model.graph.recurrent and not spec.supports_state:
        others = _engines_that(lambda other: other.supports_state)
        raise DarknetError(f"{model.graph.recurrent[0]} carries a state, which only the engine {others} does; use that")
    if precision not in spec.precisions:
        others = _engines_that(lambda other: precision in other.precisions)
        offered = ", ".join(spec.precisions)
        raise DarknetError(f"the engine {name} has no {precision}, which needs the engine {others}; it has {offered}")
    if options.device is not None:
        device = _device_type(options.device)
        if device not in spec.devices:
            others = _engines_that(lambda other: device in other.devices)
            raise DarknetError(f"the engine {name} does not run on {options.device}; use the engine {others}")
    if precision in spec.extras:
        require(spec.extras[precision], f"The engine {name} in {precision}")


def _engines_that(can: Callable[[EngineSpec], bool]) -> str:
    return " or ".join(name for name, spec in ENGINES.items() if can(spec))


def _device_type(device: Device | None) -> str:
    """Such as "cpu" or "cuda", with None for the default device. torch is imported only if there may be a GPU."""
    if device is None and not may_have_gpu():
        log_unused_gpu()
        return "cpu"
    if str(device) == "cpu":
        return "cpu"
    from ..network.devices import pick_device

    return pick_device(device).type
