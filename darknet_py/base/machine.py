"""This process and its machine: the CPUs and GPU that it may use, the optional libraries, and process-wide settings."""

import ctypes
import logging
import mmap
import os
import platform
import runpy
import shutil
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from math import ceil
from pathlib import Path
from typing import Any, Generic, TypeVar

import proclimits

from .errors import DarknetError, UnfitDeviceError, command_line, log, warn

TORCH_WHEELS = "https://pytorch.org/get-started/locally/"

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # malloc.h
_LINUX_GPU_FILES = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg", "/dev/nvgpu", "/dev/nvhost-ctrl")

T = TypeVar("T")

EXTRAS = {
    "onnx": ("onnx", "onnxscript", "onnxruntime"),
    "safetensors": ("safetensors",),
    "onnxruntime": ("onnx", "onnxruntime"),
    "openvino": ("onnx", "openvino"),
    "int8": ("onnx", "openvino", "nncf"),
    "track": ("supervision", "trackers"),
    "serve": ("starlette", "uvicorn", "python_multipart"),
    "coco": ("pycocotools",),
    "tensorboard": ("tensorboard",),
}
# The requirements that a slim install may leave out, by the name of their module.
_LEFT_OUT_WHEN_SLIM = {
    **{name: name for name in ("torch", "av", "defusedxml", "filelock", "jinja2", "matplotlib", "requests")},
    "pillow_heif": "pillow-heif",
    "yaml": "pyyaml",
}


def allowed_cpus() -> int:
    """The number of CPUs that this process may use, which a container or taskset can put far below the machine's."""
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cpus, ceil(proclimits.get_cpu_limit() or cpus))


def allowed_threads() -> int:
    """The number of threads for an inference runtime. It obeys OMP_NUM_THREADS, as torch does and they do not."""
    asked = os.environ.get("OMP_NUM_THREADS", "")
    return min(allowed_cpus(), int(asked)) if asked.isdecimal() and int(asked) else allowed_cpus()


def keep_freed_memory() -> None:
    """Tell glibc to keep freed memory for reuse.

    By default it hands each mini-batch's activations back to the system, which costs a tenth of a training step.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
        mallopt(_M_MMAP_THRESHOLD, 2**25)


def is_executable_memory_denied() -> bool:
    """Whether Linux forbids code that is generated at run time, as under systemd's MemoryDenyWriteExecute."""
    if sys.platform == "linux":
        try:
            mmap.mmap(-1, mmap.PAGESIZE, mmap.MAP_PRIVATE, mmap.PROT_WRITE | mmap.PROT_EXEC).close()
        except PermissionError:
            return True
    return False


def may_have_gpu() -> bool:
    """False if there is certainly no GPU to use. This avoids importing torch, which takes longer than a detection."""
    if not find_spec("torch") or _is_torch_for_cpus_only():
        return False
    return sys.platform != "linux" or any(map(os.path.exists, _LINUX_GPU_FILES))


def has_cuda() -> bool:
    """Whether torch can use CUDA. It is imported only if the machine may have a GPU."""
    return may_have_gpu() and import_module("torch").cuda.is_available()


def fall_back_to_cpu(error: UnfitDeviceError, is_named: bool = False, precision: str = "fp32") -> None:
    """Warn that the CPU takes over from an unfit GPU, or raise the error if the user named that GPU.

    The CPU then computes in fp32, since it would only emulate the other precisions.
    """
    if is_named:
        raise error
    in_fp32 = "" if precision == "fp32" else ", in fp32"
    warn(f"the CPU is used{in_fp32}, since {error}")


def advice_on_cuda() -> str | None:
    """What to install, if the machine has NVIDIA's driver and torch was built without it, as PyPI's is for Windows."""
    if shutil.which("nvidia-smi") and _is_torch_for_cpus_only():
        return (
            "this machine has NVIDIA's driver, but its torch was built without CUDA. "
            f"To use the GPU, uninstall torch and install a wheel for CUDA from {TORCH_WHEELS}"
        )
    return None


@cache
def log_unused_gpu() -> None:
    """Say once why the default device is the CPU, if another wheel of torch would change that."""
    if advice := advice_on_cuda():
        log.info("the CPU is used: %s", advice)


@cache
def _is_torch_for_cpus_only() -> bool:
    """This reads `torch.version` without importing torch. Every wheel for macOS has MPS."""
    spec = find_spec("torch")
    if sys.platform == "darwin" or not spec or not spec.origin:
        return False
    version_file = Path(spec.origin).with_name("version.py")
    if not version_file.is_file():  # in a frozen program
        return False
    version = runpy.run_path(str(version_file))
    return not (version.get("cuda") or version.get("hip"))


class SharedSetting(Generic[T]):
    """A setting of the whole process, such as one of torch's switches, that threads change for a while.

    It wraps `change(value)`, a context manager that sets it and then restores it, so that any thread may enter that.
    Threads that want one value share it: the first to enter sets it, and the last to leave restores it. A thread that
    wants another waits for them. In a nested block, the outer block's value holds.
    """

    def __init__(self, change: Callable[[T], AbstractContextManager[object]]) -> None:
        self._change = change
        self._reset()
        if hasattr(os, "register_at_fork"):  # a child has none of the threads that it would wait for
            os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._turn = threading.Lock()
        self._is_free = threading.Condition()
        self._users: set[int] = set()
        self._value: T | None = None
        self._restoring = ExitStack()

    @contextmanager
    def __call__(self, value: T) -> Iterator[None]:
        thread = threading.get_ident()
        if thread in self._users:
            yield
            return
        with self._turn, self._is_free:  # a waiting thread keeps the turn, so that newcomers cannot starve it
            self._is_free.wait_for(lambda: not self._users or self._value == value)
            if not self._users:
                self._restoring.enter_context(self._change(value))
            self._value = value
            self._users.add(thread)
        try:
            yield
        finally:
            with self._is_free:
                self._users.discard(thread)
                if not self._users:
                    self._restoring.close()
                    self._is_free.notify_all()


def install_command(*arguments: str) -> str:
    """The command that installs packages for the Python that is running."""
    return command_line(sys.executable, "-m", "pip", "install", *arguments)


def require(extra: str, purpose: str) -> None:
    """Raise an error with the command that installs whatever is missing of an extra."""
    missing = [package for package in EXTRAS[extra] if not find_spec(package)]
    if not missing:
        return
    command = install_command(*missing)
    if "trackers" in missing:  # it requires opencv-python, which pip would write over another build of OpenCV
        command = f"{install_command('supervision', 'scipy', 'rich')} && {install_command('--no-deps', 'trackers')}"
    raise DarknetError(f"{purpose} needs the extra [{extra}]. Install it with: {command}")


@contextmanager
def explaining_a_slim_install() -> Iterator[None]:
    """Turn the failed import of a requirement that a `--no-deps` install may leave out into a DarknetError."""
    try:
        yield
    except ModuleNotFoundError as error:
        if error.name not in _LEFT_OUT_WHEN_SLIM:
            raise
        package = _LEFT_OUT_WHEN_SLIM[error.name]
        raise DarknetError(f"this needs {package}. Install it with: {install_command(package)}") from None


def quietly_import(module: str) -> Any:
    """Import an optional library with its telemetry off, and leave the program its class of loggers.

    Both runtimes would report home. OpenVINO does so on import, unless its telemetry package seems absent.
    """
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    if module.startswith(("openvino", "nncf")):
        sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
    logger_class = logging.getLoggerClass()
    try:
        return import_module(module)
    finally:
        if logging.getLoggerClass().__module__.startswith("nncf."):  # it installs its own for the whole process
            logging.setLoggerClass(logger_class)
