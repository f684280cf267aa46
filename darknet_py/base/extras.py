"""Importing the optional libraries, which the extras of setup.cfg install."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from .errors import DarknetError, command_line

EXTRAS = {
    "onnx": ("onnx", "onnxscript", "onnxruntime"),
    "safetensors": ("safetensors",),
    "onnxruntime": ("onnx", "onnxruntime"),
    "openvino": ("onnx", "openvino"),
    "int8": ("onnx", "openvino", "nncf"),
    "track": ("supervision", "trackers"),
    "coco": ("pycocotools",),
    "tensorboard": ("tensorboard",),
}
# The requirements that a slim install may leave out, by the name of their module.
_LEFT_OUT_WHEN_SLIM = {
    **{name: name for name in ("torch", "av", "defusedxml", "filelock", "jinja2", "matplotlib", "requests")},
    "pillow_heif": "pillow-heif",
    "yaml": "pyyaml",
}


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
