"""Picking an engine and starting it. An engine or a precision that was named never gives way to another.

The one exception is a GPU that we picked and that proves unfit: the CPU takes over, in fp32.
"""

import logging
from collections.abc import Iterator
from dataclasses import replace

from ..base.errors import BrokenEngineError, DarknetError, UnfitDeviceError, UnsuitedError, warn
from ..base.extras import explaining_a_slim_install, require
from ..base.limits import SMALLER_SIZE, explaining_lack_of_memory
from ..base.machine import fall_back_to_cpu, log_unused_gpu, may_have_gpu
from ..base.types import Device
from ..model.model import Model
from ..model.onnx_file import OnnxFile
from .engine import Engine
from .onnx_file import OnnxFileEngine
from .registry import registered_engines
from .spec import AUTO, EngineSpec, InferenceOptions

_log = logging.getLogger("darknet_py")


@explaining_a_slim_install()
def start_engine(model: Model, options: InferenceOptions) -> Engine:
    """The engine that the options name or, for `auto`, the first one that can run the model and suits it."""
    if isinstance(model.weights, OnnxFile):
        return OnnxFileEngine(model.weights, options)
    if options.precision == "int8" and options.calibrate is None:
        advice = "give --calibrate a folder of 50 or more pictures like those that it will see"
        raise DarknetError(f"int8 must be calibrated: {advice}")
    model.weights.require_match(model.graph)
    try:
        return _start(model, options)
    except UnfitDeviceError as error:
        fall_back_to_cpu(error, options.device is not None, options.precision)
    return _start(model, replace(options, device="cpu", precision="fp32"))


def _start(model: Model, options: InferenceOptions) -> Engine:
    with explaining_lack_of_memory(model.graph.at_its_size, SMALLER_SIZE):
        if options.engine == AUTO:
            return _start_automatically(model, options)
        if options.engine not in list(engines := registered_engines()):
            raise DarknetError(f"there is no engine {options.engine!r}; use {', '.join([AUTO, *engines])}")
        _require_able(spec := engines[options.engine], model, options)
        return spec.start(model, options)


def device_type(device: Device | None) -> str:
    """Such as "cpu" or "cuda", with None for the default device. torch is imported only if there may be a GPU."""
    if device is None and not may_have_gpu():
        log_unused_gpu()
        return "cpu"
    if str(device) == "cpu":
        return "cpu"
    from ..network.devices import pick_device

    return pick_device(device).type


def _start_automatically(model: Model, options: InferenceOptions) -> Engine:
    failures: list[DarknetError] = []
    for spec in _candidates(model, options):
        try:
            _require_able(spec, model, options)
        except DarknetError as error:
            failures.append(error)
            continue
        try:
            if spec.suits_auto(model, options):
                return spec.start(model, options)
        except BrokenEngineError as error:
            warn(f"a slower engine is used, since {error}")
            failures.append(error)
        except UnsuitedError as error:
            _log.info("another engine is tried, since %s", error)
            failures.append(error)
    raise failures[0]


def _candidates(model: Model, options: InferenceOptions) -> Iterator[EngineSpec]:
    """The engines with that precision, best first. A network in memory stays on its device unless told otherwise."""
    device = device_type(model.weights.device if options.device is None else options.device)
    specs = [spec for spec in registered_engines().values() if spec.priority and options.precision in spec.precisions]
    yield from [spec for spec in specs if device in spec.devices] or specs


def _require_able(spec: EngineSpec, model: Model, options: InferenceOptions) -> None:
    """Raise, naming the engines that would serve, if what the engine declares rules this use out."""
    engines, precision = registered_engines().values(), options.precision
    if model.graph.recurrent and not spec.supports_state:
        others = " or ".join(other.name for other in engines if other.supports_state)
        raise DarknetError(f"{model.graph.recurrent[0]} carries a state, which only the engine {others} does; use that")
    if precision not in spec.precisions:
        others = " or ".join(other.name for other in engines if precision in other.precisions)
        raise DarknetError(
            f"the engine {spec.name} has no {precision}, which needs the engine {others}; "
            f"it has {', '.join(spec.precisions)}"
        )
    if options.device is not None and (device := device_type(options.device)) not in spec.devices:
        others = " or ".join(other.name for other in engines if device in other.devices)
        raise DarknetError(f"the engine {spec.name} does not run on {options.device}; use the engine {others}")
    if extra := spec.extra_for(precision):
        require(extra, f"The engine {spec.name} in {precision}")
