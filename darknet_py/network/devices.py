"""Choosing the device to compute on, and making sure that torch can use it and that it computes what the CPU does.

A driver or a kernel that is wrong gives believable numbers, and only a comparison shows it. So `load`, the torch engine
and training each bring their own comparisons to `check_against_cpu`. A successful check is cached.
"""

import functools
import math
import os
import platform
import subprocess
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import torch
from torch import Tensor

from ..base import cache
from ..base.errors import DarknetError, UnfitDeviceError, log, option
from ..base.limits import SMALLER_SIZE, explaining_lack_of_memory
from ..base.machine import TORCH_WHEELS, advice_on_cuda, is_executable_memory_denied, log_unused_gpu
from ..base.process_group import local_rank
from ..base.types import PRECISIONS, Device
from ..model.graph import Graph
from ..model.model import Model

# The last release that has a wheel for CUDA 12.6 is 2.14 (pytorch#190385).
_OLDER_WHEEL = "install torch's wheel for CUDA 12.6 (cu126, up to torch 2.14), as pytorch.org shows"
_OLDEST_IN_THE_OLDER_WHEEL = (5, 0)  # the compute capability of Maxwell
_OLDEST_IN_THE_USUAL_WHEEL = (7, 5)  # and that of Turing

_mps_turn = threading.RLock()

_TRUST = "DARKNET_PY_TRUST_DEVICE"
_NEGLIGIBLE = 1e-5  # so that values which are all but 0 may differ. fp16 holds nothing between 0 and 6e-8

_passed: set[str] = set()  # for a process that cannot write to the cache


def adapt_torch_to_process() -> None:
    """Keep torch working on the CPU after a fork, and where no code may be generated.

    A forked child has none of its parent's OpenMP threads, and would wait for them for ever, so it gets one thread, as
    in DataLoader. oneDNN generates its kernels at run time, and torch has others.
    """
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=lambda: torch.set_num_threads(1))
    if is_executable_memory_denied():
        torch.backends.mkldnn.enabled = False  # type: ignore[assignment]


def taking_turns(device: torch.device) -> AbstractContextManager[object]:
    """Hold this while using a device. Two threads that use MPS at once can crash the process (pytorch#197805)."""
    return _mps_turn if device.type == "mps" else nullcontext()


def pick_device(device: Device | None) -> torch.device:
    """The device that was named or else the first of CUDA, MPS and the CPU. One that torch cannot use is unfit."""
    usual = next(kind for kind, count in _available().items() if count)
    if device is None and usual == "cpu":
        log_unused_gpu()
    chosen = _named(usual if device is None else device)
    if chosen.type != "cpu":
        try:  # torch counts cards that it has no code for, or whose driver is too old
            with taking_turns(chosen):
                torch.ones(1, device=chosen).add(1).item()
        except (RuntimeError, torch.cuda.DeferredCudaCallError) as error:
            reason = f"{first_line(error)}{_advice(chosen, str(error))}"
            raise UnfitDeviceError(f"torch {torch.__version__} cannot run on {chosen}: {reason}") from error
    return chosen


def device_of_this_rank(device: Device | None) -> torch.device:
    """Under torchrun, each process of a machine takes a CUDA device of its own, or else all use the CPU.

    An unfit GPU is an error even if it was not named, since one process cannot leave the others for the CPU.
    """
    kind = ("cuda" if _available()["cuda"] else "cpu") if device is None else _named(device).type
    if device is None and kind == "cpu":
        log_unused_gpu()
    if kind == "mps":
        advice = f"run without torchrun, or with {option('device', 'cpu')}"
        raise DarknetError(f"processes cannot share out work on MPS; {advice}")
    return pick_device(local_rank() if kind == "cuda" else "cpu")


def describe(device: torch.device) -> str:
    """All that decides which kernels a device runs. On MPS and ROCm, the driver is part of the system."""
    parts = [f"torch {torch.__version__}", platform.platform()]
    if device.type == "cuda":
        libraries = f"driver {_nvidia_driver()}, cuDNN {torch.backends.cudnn.version()}"
        return ", ".join([torch.cuda.get_device_name(device), libraries, *parts])
    return ", ".join([device.type, *parts])


def first_line(error: Exception) -> str:
    """torch's errors go on for several lines of advice on debugging."""
    return str(error).strip().partition("\n")[0].rstrip(".")


@functools.cache
def _nvidia_driver() -> str:
    """Its version, which torch does not tell."""
    command = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    try:
        return subprocess.run(command, capture_output=True, text=True, timeout=20, check=True).stdout.partition("\n")[0]
    except (OSError, subprocess.SubprocessError):
        return "unknown"


def _named(device: Device) -> torch.device:
    """The device of that name or number, if the machine has it. Nothing is started on it."""
    try:
        chosen = torch.device(f"cuda:{device}" if str(device).isdigit() else device)
    except (RuntimeError, TypeError) as error:
        raise DarknetError(f"{device!r} is not a device; use cpu, cuda, cuda:N or mps") from error
    available = _available()
    if (chosen.index or 0) >= available.get(chosen.type, 0):
        usable = [f"cuda:{index}" for index in range(available["cuda"])]
        usable += [kind for kind in ("mps", "cpu") if available[kind]]
        problem = f"device {chosen} is not available to torch {torch.__version__}"
        advice = advice_on_cuda() if chosen.type == "cuda" and not available["cuda"] else None
        if advice:
            raise DarknetError(f"{problem}: {advice}")
        raise DarknetError(f"{problem}; use {' or '.join(usable)}")
    return chosen


def _available() -> dict[str, int]:
    return {"cuda": torch.cuda.device_count(), "mps": int(torch.backends.mps.is_available()), "cpu": 1}


def _advice(device: torch.device, failure: str) -> str:
    """Which wheel would serve, if the wheel is to blame."""
    if "too old" in failure or "driver version is insufficient" in failure:
        return f". Update NVIDIA's driver, or {_OLDER_WHEEL}"
    if "no kernel image" not in failure:
        return ""
    name = torch.cuda.get_device_name(device)
    capability = torch.cuda.get_device_capability(device)
    if capability < _OLDEST_IN_THE_OLDER_WHEEL:
        return f". The {name} is too old for any wheel of torch"
    if capability < _OLDEST_IN_THE_USUAL_WHEEL:
        return f". The {name} is older than this wheel: {_OLDER_WHEEL}"
    return f". This wheel has no code for the {name}: install the one for the newest CUDA from {TORCH_WHEELS}"


class Comparison(NamedTuple):
    """`tolerance` bounds the root mean square (rms) of the differences, as a share of that of the CPU's values."""

    what: str
    on_device: Tensor
    on_cpu: Tensor
    tolerance: float
    least: float = 0  # the rms that the CPU's values must reach for a fault to show

    @property
    def is_telling(self) -> bool:
        """Whether a wrong device would have failed. Random weights, for one, let a deep network's values die away."""
        return self.least <= float(self.on_cpu.detach().double().square().mean().sqrt()) < math.inf

    def fault(self) -> str | None:
        ours, expected = (values.detach().cpu().double() for values in (self.on_device, self.on_cpu))
        if not expected.isfinite().all():  # the model is to blame, and its results will say so
            return None
        if not ours.isfinite().all():
            return f"{self.what} is not finite"
        error = float((ours - expected).norm() / (expected.norm() + _NEGLIGIBLE * math.sqrt(expected.numel())))
        if error > self.tolerance:
            return f"{self.what} differs from the CPU's by {error:.2%}, where rounding explains {self.tolerance:.2%}"
        return None


def check_against_cpu(
    job: str, model: Model, device: torch.device, precision: str, compare: Callable[[], Iterable[Comparison]]
) -> None:
    """Raise an UnfitDeviceError unless all of `compare` passes, or once did with the same job, model and software."""
    if device.type == "cpu" or os.environ.get(_TRUST) == "1":
        return
    graph = model.graph
    content = model.weights.content
    try:  # even `describe` fails, where another cuDNN than torch's own is on the path
        key = cache.cache_key(job, str(graph.source.text), content and content.sha256, precision, describe(device))
        if key in _passed or cache.fetch(key) is not None:
            return
        log.info("checking %s on %s against the CPU, which is done once", job, device)
        with (
            explaining_lack_of_memory(f"checking {graph.at_its_size} on {device}", f"{SMALLER_SIZE}, or the CPU"),
            taking_turns(device),
            torch.autocast("cpu", enabled=False),
            torch.autocast(device.type, enabled=False),
        ):
            comparisons = [each._replace(on_device=each.on_device.cpu()) for each in compare()]
    except (RuntimeError, TypeError) as error:  # MPS raises the second for a type that it lacks
        raise UnfitDeviceError(
            f"{job} of {graph.file} fails on {device} in {precision}: {first_line(error)}"
        ) from error
    if fault := next(filter(None, map(Comparison.fault, comparisons)), None):
        others = "another release of torch" if precision == "fp32" else "fp32"
        raise UnfitDeviceError(
            f"{job} of {graph.file} is wrong on {device} in {precision}: {fault}. "
            f"Try {others}, or set {_TRUST}=1 to skip this check"
        )
    if all(comparison.is_telling for comparison in comparisons):
        _passed.add(key)
        cache.store(key, [])


def compare_outputs(
    graph: Graph, on_device: Sequence[Tensor], on_cpu: Sequence[Tensor], precision: str
) -> Iterator[Comparison]:
    """Compare what the heads receive.

    An xnor layer keeps only signs, so one rounding can change all that follows. Then the values need only be finite.
    """
    has_signs = any(getattr(node.spec, "xnor", False) for node in graph.nodes)
    tolerance = math.inf if has_signs else PRECISIONS[precision].on_a_gpu
    assert tolerance
    for index, ours, expected in zip(graph.outputs, on_device, on_cpu, strict=True):
        yield Comparison(f"the output of {graph.nodes[index]}", ours, expected, tolerance, least=100 * _NEGLIGIBLE)


def seeded_input(graph: Graph, pictures: int) -> Tensor:
    """Noise on the CPU, with another brightness for each picture. It leaves torch's random state alone."""
    noise = torch.rand(pictures, *graph.input_shape, generator=torch.Generator().manual_seed(0), device="cpu")
    return noise * torch.linspace(1, 0.3, pictures, device="cpu")[:, None, None, None]
