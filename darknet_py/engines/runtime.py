"""What the engines `onnxruntime` and `openvino` share.

The network is exported to ONNX up to its heads, a runtime builds that, and the result is checked and cached. So torch
is imported only for a model that is not in the cache.
"""

import ctypes
import hashlib
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import ClassVar
from weakref import WeakSet

import numpy as np

from ..base import cache
from ..base.errors import DarknetError, UnsuitedError
from ..base.limits import SMALLER_SIZE, explaining_lack_of_memory
from ..base.machine import allowed_threads, quietly_import
from ..base.types import PRECISIONS, Floats, RecurrentState
from ..media.sources import calibration_inputs
from ..model.graph import Graph
from ..model.model import Model
from .engine import Engine
from .spec import AUTO, InferenceOptions

Session = Callable[[Floats], list[Floats]]  # runs one built model, from its input to its outputs


class Runtime:
    """A library that runs ONNX. A subclass gives its `name`, `build` and `open`."""

    name: ClassVar[str]  # of the engine, and of the library's module

    def build(self, onnx: bytes, precision: str, calibration: Sequence[Floats]) -> bytes:
        """From an ONNX file to what `open` takes, and the cache keeps."""
        raise NotImplementedError

    def open(self, built: bytes, precision: str, threads: int) -> Session:
        raise NotImplementedError

    def identity(self, precision: str) -> str:
        """What a built model depends on besides the network. Raises if this machine lacks the precision."""
        return str(quietly_import(self.name).__version__)  # not its distribution's, which may be onnxruntime-gpu

    def start(self, model: Model, options: InferenceOptions) -> Engine:
        graph = model.graph
        content = model.weights.content
        precision = options.precision
        if alteration := model.weights.alteration:
            raise UnsuitedError(f"the engine {self.name} runs only what a cfg describes, and {alteration}")
        if options.engine == AUTO and content is None and precision != "int8":
            raise UnsuitedError(f"{self.name} cannot cache a network in memory, and would build it anew every time")
        identity = self.identity(precision).encode()
        calibration = []
        if options.calibrate is not None:
            fit = graph.fit(options.letterbox)
            calibration = calibration_inputs(options.calibrate, graph.input_shape, fit, options.as_darknet)
        if content is None:
            return self._build_and_check(model, precision, calibration)[0]

        pictures = [hashlib.sha256(x.tobytes()).digest() for x in calibration]
        key = cache.cache_key(self.name, precision, graph.cfg_text(), graph.source.linked, content.sha256, pictures)
        cached = cache.fetch(key)
        if cached and cached[0] == identity:
            with suppress(Exception):  # ONNX Runtime's errors share no narrower base. A refused entry is built again
                return RuntimeEngine(self, graph, precision, cached[1])
        engine, built = self._build_and_check(model, precision, calibration)
        cache.store(key, [identity, built])
        return engine

    def _build_and_check(self, model: Model, precision: str, calibration: Sequence[Floats]) -> tuple[Engine, bytes]:
        """The engine, and its built model for the cache. In float32 it must match torch on a seeded picture."""
        from ..conversion.tracing import onnx_for_an_engine

        try:
            with explaining_lack_of_memory(model.graph.at_its_size, SMALLER_SIZE):
                onnx, x, expected = onnx_for_an_engine(model)
                built = self.build(onnx, precision, calibration)
                del onnx  # a large network is in memory often enough
                engine = RuntimeEngine(self, model.graph, precision, built)
                if precision == "fp32" and not all(map(_is_close, engine.head_inputs(engine.forward(x)), expected)):
                    raise UnsuitedError(f"{self.name} gives other numbers than torch for this network")
        except DarknetError:
            raise
        except Exception as error:  # ONNX Runtime's errors share no narrower base
            raise UnsuitedError(f"{self.name} cannot run this network: {' '.join(str(error).split())[:300]}") from error
        return engine, built


class RuntimeEngine(Engine):
    """The model is built for one picture, so its outputs are a list with what the heads receive for each."""

    def __init__(self, runtime: Runtime, graph: Graph, precision: str, built: bytes) -> None:
        super().__init__(runtime.name, graph)
        self._session = open_session(runtime, built, precision)
        if precision == "int8":  # the pictures that calibrated it may be gone
            self.remake = partial(RuntimeEngine, runtime, graph, precision, built)

    def forward(self, x: Floats, state: RecurrentState | None = None) -> list[list[Floats]]:
        return [self._session(picture[None]) for picture in x]

    def head_inputs(self, outputs: list[list[Floats]]) -> list[Floats]:
        return outputs[0] if len(outputs) == 1 else [np.concatenate(parts) for parts in zip(*outputs, strict=True)]


def _is_close(actual: Floats, expected: Floats) -> bool:
    """The tolerance is a share of each value, plus a share of the whole output's spread. NaN is reported later."""
    tolerance = PRECISIONS["fp32"].outputs
    assert tolerance
    spread = np.where(np.isfinite(expected), expected, 0).std(dtype=float)
    return np.allclose(actual, expected, rtol=tolerance, atol=tolerance * spread, equal_nan=True)


_sessions: WeakSet[Session] = WeakSet()


def _never_free_inherited_sessions() -> None:
    """Freeing a session waits for its threads, which a forked process does not have."""
    for session in _sessions:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(session))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_never_free_inherited_sessions)


def open_session(runtime: Runtime, built: bytes, precision: str) -> Session:
    """A session on the threads that this process may use, which a forked process can inherit."""
    session = runtime.open(built, precision, allowed_threads())
    _sessions.add(session)
    return session
