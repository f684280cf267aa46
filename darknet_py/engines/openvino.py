"""The engine `openvino`, on a CPU. It is `auto`'s first choice for bf16 and int8."""

import functools
import io
import os
import threading
from collections.abc import Sequence
from contextlib import ExitStack, nullcontext
from typing import Any

from ..base.errors import UnsuitedError
from ..base.machine import SharedSetting, allowed_threads, quietly_import
from ..base.types import Floats
from .runtime import Runtime, Session

# Calls may overlap each other, but not a fork, or the child would inherit locks whose threads it does not have.
_phase: SharedSetting[str] = SharedSetting(nullcontext)
_forks: dict[int, ExitStack] = {}  # by the thread that is forking


class OpenVino(Runtime):
    name = "openvino"

    def has_bf16(self) -> bool:
        return "BF16" in _core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")

    def identity(self, precision: str) -> str:
        if precision == "bf16" and not self.has_bf16():
            raise UnsuitedError("this processor has no bf16 instructions that OpenVINO can use; use fp32 or int8")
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

        def infer(x: Floats) -> list[Floats]:
            with _phase("calling"), lock:
                return list(request.infer([x], share_inputs=True).to_tuple())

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
