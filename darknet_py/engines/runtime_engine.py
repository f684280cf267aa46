"""A model running in another runtime, up to its heads."""

import ctypes
import os
from functools import partial
from weakref import WeakSet

import numpy as np

from ..base.machine import allowed_threads
from ..base.types import Floats, RecurrentState
from ..model.graph import Graph
from .engine import Engine
from .runtimes import RuntimeSpec, Session

_sessions: WeakSet[Session] = WeakSet()


def _never_free_inherited_sessions() -> None:
    """Freeing a session waits for its threads, which a forked process does not have."""
    for session in _sessions:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(session))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_never_free_inherited_sessions)


def open_session(runtime: RuntimeSpec, built: bytes, precision: str) -> Session:
    """A session on the threads that this process may use, which a forked process can inherit."""
    session = runtime.open(built, precision, allowed_threads())
    _sessions.add(session)
    return session


class RuntimeEngine(Engine):
    """The model is built for one picture, so its outputs are a list with what the heads receive for each."""

    def __init__(self, runtime: RuntimeSpec, graph: Graph, precision: str, built: bytes) -> None:
        super().__init__(runtime.name, graph)
        self._session = open_session(runtime, built, precision)
        if precision == "int8":  # the pictures that calibrated it may be gone
            self.remake = partial(RuntimeEngine, runtime, graph, precision, built)

    def forward(self, x: Floats, state: RecurrentState | None = None) -> list[list[Floats]]:
        return [self._session([picture[None]]) for picture in x]

    def head_inputs(self, outputs: list[list[Floats]]) -> list[Floats]:
        return outputs[0] if len(outputs) == 1 else [np.concatenate(parts) for parts in zip(*outputs, strict=True)]
