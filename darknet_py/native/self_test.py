"""A trial of the generated code, once for each processor, system and llvmlite, before it runs in the user's process.

A child process resizes a picture and runs a small network that uses every kernel. If the code is wrong there, or
crashes, only the child is lost.
"""

import os
import platform
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import llvmlite
import llvmlite.binding as llvm

from ..base import cache
from ..base.errors import BrokenEngineError
from .targets import Target

_TIMEOUT_SECONDS = 120

_verdicts: dict[Target, str] = {}  # of this process: why it failed, or "" if it passed


@contextmanager
def self_tested(target: Target) -> Iterator[None]:
    """Raises after the block unless the trial passes. The block may compile meanwhile, but must run nothing."""
    try:
        llvm.check_jit_execution()  # this may differ from one process to the next, so it is never cached
    except OSError as error:
        raise BrokenEngineError("the engine native needs executable memory, which this process is denied") from error
    system = platform.system(), platform.release(), llvm.get_host_cpu_name(), llvmlite.__version__
    key = cache.cache_key("native self-test", target, system)
    if target not in _verdicts and cache.fetch(key):
        _verdicts[target] = ""
    if target not in _verdicts:
        with _started(target) as child:
            yield
            _verdicts[target] = _verdict(child)
        if not _verdicts[target]:
            cache.store(key, [b"passed"])
    elif not _verdicts[target]:
        yield
    if failure := _verdicts[target]:
        raise BrokenEngineError(f"the engine native failed its self-test on this machine: {failure}")


@contextmanager
def _started(target: Target) -> Iterator["subprocess.Popen[str]"]:
    if getattr(sys, "frozen", False) or not sys.executable:  # then sys.executable is the user's program, or nothing
        raise BrokenEngineError("the engine native cannot test itself, since this program has no Python to start")
    # The child must find this package and its libraries where we did, and in the same order.
    folders = [os.path.abspath(entry) for entry in sys.path if isinstance(entry, str)]
    paths = os.pathsep.join([*folders, str(Path(__file__).parents[2])])
    try:
        child = subprocess.Popen(
            _command(target),
            env=os.environ | {"PYTHONPATH": paths},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        )
    except OSError as error:
        raise BrokenEngineError(f"the engine native cannot start its self-test: {error}") from error
    with child:
        try:
            yield child
        finally:
            child.kill()


def _command(target: Target) -> list[str]:
    return [sys.executable, "-P", "-m", f"{__package__}.trial", target.name]


def _verdict(child: "subprocess.Popen[str]") -> str:
    try:
        lines = child.communicate(timeout=_TIMEOUT_SECONDS)[0].strip().splitlines()
    except subprocess.TimeoutExpired:
        return f"it did not finish in {_TIMEOUT_SECONDS} s"
    if child.returncode == 0 and "passed" in lines:
        return ""
    return lines[-1][:200] if lines else f"it ended with status {child.returncode}"
