"""Quantising a model to int8 with each runtime's own quantiser.

`calibration` is a few inputs like those that the model will see. The range of each activation is measured on them.
"""

import logging
import sys
import tempfile
import threading
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from ..base.extras import quietly_import
from ..base.types import Floats
from .quiet import is_hushed, silenced

_replacing_lock = threading.Lock()


def with_onnxruntime(onnx: bytes, calibration: Sequence[Floats]) -> bytes:
    """Quantise an ONNX model. What follows the last convolutions, which is the decoding, stays in float32."""
    quantization, model = quietly_import("onnxruntime.quantization"), quietly_import("onnx").load_from_string(onnx)
    inner = _before_the_heads(model)
    pictures = iter({model.graph.input[0].name: x} for x in calibration)
    reader = type("Reader", (quantization.CalibrationDataReader,), {"get_next": lambda _: next(pictures, None)})()
    with tempfile.TemporaryDirectory() as folder, silenced(), _without_the_root_logger():
        (source := Path(folder, "fp32.onnx")).write_bytes(onnx)  # release 1.20 loses the weights of a model in memory
        quantization.quantize_static(
            source,
            path := Path(folder, "int8.onnx"),
            reader,
            nodes_to_exclude=[node.name for node in model.graph.node if node.name not in inner],
            activation_type=quantization.QuantType.QUInt8,
            per_channel=True,
            reduce_range=True,  # without VNNI, x86 saturates on full 8-bit weights
        )
        return path.read_bytes()


def with_nncf(model: Any, calibration: Sequence[Floats]) -> Any:
    """Quantise an `openvino.Model`, and return the new one."""
    with silenced():
        nncf = quietly_import("nncf")
    with silenced(), _without_progress_bars():  # silenced anew, to take in the log handler that the import made
        advanced = nncf.AdvancedQuantizationParameters(overflow_fix=nncf.OverflowFix.ENABLE)
        return nncf.quantize(
            model,
            nncf.Dataset(list(calibration)),
            preset=nncf.QuantizationPreset.MIXED,
            subset_size=len(calibration),
            advanced_parameters=advanced,
        )


def _before_the_heads(model: Any) -> set[str]:
    """Find the names of the ONNX nodes that some convolution depends on."""
    needed, names = {name for node in model.graph.node if node.op_type == "Conv" for name in node.input}, set()
    for node in reversed(model.graph.node):
        if needed & set(node.output):
            needed |= set(node.input)
            names.add(node.name)
    return names


def _without_the_root_logger() -> AbstractContextManager[None]:
    """Give ONNX Runtime's quantiser a logger of its own in place of the `logging` module.

    It calls `logging.warning` and `logging.info`, which install a handler on a root logger that has none. The
    program's own `logging.basicConfig` would do nothing from then on.
    """
    package = "onnxruntime.quantization"
    modules = [module for name, module in sys.modules.copy().items() if name.startswith(package)]
    return _replacing(modules, "logging", logging.getLogger(package))


def _without_progress_bars() -> AbstractContextManager[None]:
    """Turn off the bars that NNCF draws with Rich in a silenced thread. `nncf.quantize` has no switch for them."""
    from rich.console import Console
    from rich.progress import Progress

    class HushedProgress(Progress):
        def __init__(self, *columns: Any, **options: Any) -> None:
            off = {"disable": True, "console": Console(quiet=True)}  # a disabled bar may still print a blank line
            super().__init__(*columns, **(options | off if is_hushed() else options))

    return _replacing([sys.modules.get("nncf.common.logging.track_progress")], "Progress", HushedProgress)


@contextmanager
def _replacing(modules: Sequence[ModuleType | None], name: str, stand_in: object) -> Iterator[None]:
    """Rebind a global name in those of the modules that have it, for the length of the block."""
    with _replacing_lock, ExitStack() as stack:
        for module in modules:
            if hasattr(module, name):
                stack.callback(setattr, module, name, getattr(module, name))
                setattr(module, name, stand_in)
        yield
