"""A test of the generated code, once for each processor, system and llvmlite, before it runs in the user's process.

A child process runs this module. It resizes a picture, runs a small network that uses every kernel, and compares the
result with C Darknet's. If the code is wrong there, or crashes, only the child is lost.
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
import numpy as np

from ..base import cache
from ..base.boxes import Candidates, Survivors
from ..base.errors import BrokenEngineError
from ..base.files import Text
from ..base.types import Floats, Pixels
from ..formats.cfg import CfgSource
from ..model.graph import Graph, open_graph
from ..model.weights import Arrays
from .detection import Finder
from .plan import make_plan
from .program import Picture, Program
from .targets import TARGETS, Target

CFG = """
[net] width=24 height=16 channels=3
[convolutional] filters=32 size=3 pad=1 activation=leaky
[convolutional] filters=32 size=3 pad=1 activation=mish
[shortcut] from=0
[convolutional] filters=132 activation=leaky
[convolutional] filters=132 groups=132 size=3 stride=2 pad=1 activation=swish
[convolutional] filters=132 groups=132 size=3 pad=1 activation=leaky
[maxpool] size=2 stride=2
[convolutional] filters=19 activation=normalize_channels_softmax
[upsample] stride=2
[reorg3d] stride=2
[maxpool] maxpool_depth=1 out_channels=19
[sam] from=7
[route] layers=-1,6
[local_avgpool] size=2 stride=2
[connected] output=12 activation=linear
[yolo] classes=1 num=2 anchors=190,150,11000,0.012 nms_kind=diounms
""".replace(" ", "\n")

# What AlexeyAB's Darknet (commit 59596d78, without AVX) gives for `picture()` with `layers()`.
EXPECTED = (
    -9.720999, -0.08513, -0.64672, -0.88033, -9.788069, -4.825713,
    1.861395, 4.912055, -4.741669, 8.624297, 9.778821, 4.644678,
)  # fmt: skip

_TIMEOUT_SECONDS = 120

_verdicts: dict[Target, str] = {}  # of this process: why it failed, or "" if it passed


@contextmanager
def self_tested(target: Target) -> Iterator[None]:
    """Raises after the block unless the test passes. The block may compile meanwhile, but must run nothing."""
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
    return [sys.executable, "-P", "-m", __name__, target.name]


def _verdict(child: "subprocess.Popen[str]") -> str:
    try:
        lines = child.communicate(timeout=_TIMEOUT_SECONDS)[0].strip().splitlines()
    except subprocess.TimeoutExpired:
        return f"it did not finish in {_TIMEOUT_SECONDS} s"
    if child.returncode == 0 and "passed" in lines:
        return ""
    return lines[-1][:200] if lines else f"it ended with status {child.returncode}"


def graph() -> Graph:
    return open_graph(CfgSource("self-test", Text.of(CFG), None))


def picture() -> Pixels:
    return (127.5 + 127 * _scattered(23 * 37 * 3, 0)).astype(np.uint8).reshape(23, 37, 3)


def layers() -> Iterator[Arrays]:
    for node in graph().nodes:
        yield {
            param.name: (2 * param.spread or 0.1) * _scattered(param.size, node.index).reshape(param.shape)
            for param in node.params
        }


def run(target: Target) -> tuple[Floats, Survivors | Candidates | None]:
    """What the head receives, and what is found in that."""
    program = Program(make_plan(graph(), target, threads=2), layers())
    [outputs] = program(Picture(picture(), "stretch"))
    return outputs.ravel(), Finder(graph(), program)((1, 1), (1, 1), np.zeros(1, np.float32), 0, 0.2)


def _scattered(count: int, seed: int) -> Floats:
    """Numbers from -1 to 1 that are the same everywhere, since only integers go into them."""
    numbers = np.arange(seed, seed + count, dtype=np.int64)
    return ((numbers * numbers * 7919 + numbers) % 2003 / 1001 - 1).astype(np.float32)


if __name__ == "__main__":
    outputs, found = run(TARGETS[sys.argv[1]])
    error = np.abs(outputs - EXPECTED).max()
    # The second anchor's box is the better, and overlaps the first's.
    is_found = isinstance(found, Survivors) and found.rows.tolist() == [1]
    print("passed" if error < 1e-4 and is_found else f"its results are off by {error:.3g}")
