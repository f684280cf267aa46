"""An engine that exports the network to ONNX, has a runtime build that, and keeps the result in the cache.

The engine `onnxruntime`, on a CPU.

The engine `openvino`, on a CPU.
"""

import functools
import hashlib
import io
import os
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack, nullcontext, suppress
from typing import TYPE_CHECKING, Any

from ..base import cache
from ..base.errors import DarknetError
from ..base.extras import quietly_import
from ..base.machine import SharedSetting, allowed_threads
from ..base.types import Floats
from ..model.model import Model
from .spec import EngineSpec, InferenceOptions

if TYPE_CHECKING:
    from .engine import Engine

Session = Callable[[Sequence[Floats]], list[Floats]]  # runs one built model, from its inputs to its outputs


class RuntimeSpec(EngineSpec):
    """A subclass gives `build` and `open`. torch is needed only to export a model that is not in the cache."""

    def build(self, onnx: bytes, precision: str, calibration: Sequence[Floats]) -> bytes:
        """From an ONNX file to what `open` takes, and the cache keeps."""
        raise NotImplementedError

    def open(self, built: bytes, precision: str, threads: int) -> Session:
        raise NotImplementedError

    def identity(self, precision: str) -> str:
        """What a built model depends on besides the network. Raises if this machine lacks the precision."""
        return str(quietly_import(self.name).__version__)  # not its distribution's, which may be onnxruntime-gpu

    def suits_auto(self, model: Model, options: InferenceOptions) -> bool:
        """A network in memory has no file to be cached by, so it would be built anew every time."""
        return model.weights.content is not None or options.precision == "int8"

    def start(self, model: Model, options: InferenceOptions) -> "Engine":
        from ..media.sources import calibration_inputs
        from .runtime_engine import RuntimeEngine

        graph, precision, calibration = model.graph, options.precision, []
        if options.calibrate is not None:
            fit = graph.fit(options.letterbox)
            calibration = calibration_inputs(options.calibrate, graph.input_shape, fit, options.as_darknet)
        key = self._cache_key(model, precision, calibration)
        identity = self.identity(precision).encode()
        if key and (parts := cache.fetch(key)) and parts[0] == identity:
            with suppress(Exception):  # ONNX Runtime's errors share no narrower base. A refused entry is built again
                return RuntimeEngine(self, graph, precision, parts[1])

        from .runtime_building import build_and_check

        engine, built = build_and_check(self, model, precision, calibration)
        if key:
            cache.store(key, [identity, built])
        return engine

    def _cache_key(self, model: Model, precision: str, calibration: Sequence[Floats]) -> str | None:
        if (content := model.weights.content) is None:
            return None
        graph, pictures = model.graph, [hashlib.sha256(x.tobytes()).digest() for x in calibration]
        return cache.cache_key(self.name, precision, graph.cfg_text(), graph.source.linked, content.sha256, pictures)


class OnnxRuntime(RuntimeSpec):
    """Runs the network's ONNX export."""

    name = "onnxruntime"
    precisions = ("fp32", "int8")
    extra = "onnxruntime"
    priority = 20

    def build(self, onnx: bytes, precision: str, calibration: Sequence[Floats]) -> bytes:
        if precision != "int8":
            return onnx
        from ..conversion.quantise import with_onnxruntime

        return with_onnxruntime(onnx, calibration)

    def open(self, built: bytes, precision: str, threads: int) -> Session:
        runtime = quietly_import("onnxruntime")
        options = runtime.SessionOptions()
        options.intra_op_num_threads = threads
        options.log_severity_level = 3  # errors only
        # Between passes the cores are needed for reading, resizing and drawing, so idle threads must free them.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        session = runtime.InferenceSession(built, options, providers=["CPUExecutionProvider"])
        names = [given.name for given in session.get_inputs()]
        return lambda inputs: session.run(None, dict(zip(names, inputs, strict=True)))


# Calls may overlap each other, but not a fork: the child would inherit locks that a thread holds which it lacks.
_phase: SharedSetting[str] = SharedSetting(nullcontext)
_forks: dict[int, ExitStack] = {}  # by the thread that is forking


class OpenVino(RuntimeSpec):
    """Compiles the network's ONNX export for this processor. It is `auto`'s first choice for bf16 and int8."""

    name = "openvino"
    precisions = ("fp32", "bf16", "int8")
    extra = "openvino"
    priority = 30

    def extra_for(self, precision: str) -> str | None:
        return "int8" if precision == "int8" else self.extra

    def suits_auto(self, model: Model, options: InferenceOptions) -> bool:
        return super().suits_auto(model, options) and (options.precision != "bf16" or self.has_bf16())

    def has_bf16(self) -> bool:
        return "BF16" in _core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")

    def identity(self, precision: str) -> str:
        if precision == "bf16" and not self.has_bf16():
            raise DarknetError("this processor has no bf16 instructions that OpenVINO can use; use fp32 or int8")
        return f"{super().identity(precision)} {_core().get_property('CPU', 'FULL_DEVICE_NAME')} {self.has_bf16()}"

    def build(self, onnx: bytes, precision: str, calibration: Sequence[Floats]) -> bytes:
        model = _core().read_model(onnx)
        if precision == "int8":
            from ..conversion.quantise import with_nncf

            model = with_nncf(model, calibration)
        blob = io.BytesIO()
        with _phase("calling"):
            _core().compile_model(model, "CPU", _settings(precision, allowed_threads())).export_model(blob)
        return blob.getvalue()

    def open(self, built: bytes, precision: str, threads: int) -> Session:
        with _phase("calling"):
            request = _core().import_model(built, "CPU", _settings(precision, threads)).create_infer_request()
        lock = threading.Lock()

        def infer(inputs: Sequence[Floats]) -> list[Floats]:
            with _phase("calling"), lock:
                return list(request.infer(list(inputs), share_inputs=True).to_tuple())

        return infer


@functools.cache
def _core() -> Any:
    """There is only one, since cores that are freed out of order leave the process with a dangling signal stack."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork)
    return quietly_import("openvino").Core()


def _before_fork() -> None:
    """Wait for the calls that are under way, hold back new ones, and end OpenVINO's idle threads.

    It keeps a freed model's threads for the next, and a forked process would wait for them for ever. It ends them when
    any core's CPU plugin is freed, so this loads one and drops it.
    """
    _forks.setdefault(threading.get_ident(), ExitStack()).enter_context(_phase("forking"))
    quietly_import("openvino").Core().get_property("CPU", "FULL_DEVICE_NAME")


def _after_fork() -> None:
    _forks.pop(threading.get_ident(), ExitStack()).close()


def _settings(precision: str, threads: int) -> dict[str, object]:
    """OpenVINO's configuration. The precision is always stated, or it would take bf16 wherever it can."""
    return {
        "INFERENCE_PRECISION_HINT": "bf16" if precision == "bf16" else "f32",
        "DYNAMIC_QUANTIZATION_GROUP_SIZE": "0",
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": threads,
        "ENABLE_CPU_PINNING": False,
    }
