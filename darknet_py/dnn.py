"""A stand-in for cv2.dnn that reads Darknet files as OpenCV 4 did: `from darknet_py import dnn`.

Every other name, such as blobFromImage and NMSBoxes, is OpenCV's own.
"""

import os
import tempfile
from contextlib import ExitStack
from importlib import import_module
from pathlib import Path
from typing import Any

from . import media as _media  # noqa: F401  (it explains a missing libGL)
from .base.errors import DarknetError as _DarknetError
from .compat import opencv_model as _models
from .compat.opencv_net import Net
from .compat.opencv_net import raising_both_kinds as _raising_both_kinds
from .model.model import open_trained_model as _open_trained_model

__all__ = ["ClassificationModel", "DetectionModel", "Model", "Net", "install", "readNet", "readNetFromDarknet"]

DNN_BACKEND_HALIDE = 1  # the one constant that OpenCV 5 dropped

_cv2: Any = import_module("cv2")
_opencv = _cv2.dnn  # bound now, as `install` or a script may replace it
_replaced: dict[str, Any] = {
    name: getattr(_opencv, name) for name in ("readNet", "Model", "DetectionModel", "ClassificationModel")
}
_DARKNET_SUFFIXES = (".cfg", ".weights")


@_raising_both_kinds()
def readNetFromDarknet(
    cfgFile: Any = None, darknetModel: Any = None, *, bufferCfg: Any = None, bufferModel: Any = None
) -> Net:
    """Read a network from the paths of its cfg and weights, or from two buffers with the files' contents."""
    files = [cfgFile if bufferCfg is None else bufferCfg, darknetModel if bufferModel is None else bufferModel]
    with ExitStack() as folders:
        for index, given in enumerate(files):
            if not isinstance(given, str | os.PathLike | None):
                folder = folders.enter_context(tempfile.TemporaryDirectory())
                files[index] = Path(folder, f"buffer{_DARKNET_SUFFIXES[index]}")
                files[index].write_bytes(bytes(given))
        return Net(_open_trained_model(files[0], files[1] or None, None))


def readNet(*arguments: Any, **options: Any) -> Any:
    """Read Darknet's files, given in either order. Those of any other framework go to OpenCV's own `readNet`."""
    if arguments[1:] and isinstance(arguments[0], str) and arguments[0].lower() == "darknet":
        return readNetFromDarknet(*reversed(arguments[1:]))  # these are the weights' buffer and then the cfg's
    given = dict(zip(("model", "config", "framework"), arguments, strict=False)) | options
    if "bufferModel" in given and str(given.get("framework", given.get("model"))).lower() == "darknet":
        return readNetFromDarknet(given.get("bufferConfig"), given["bufferModel"])
    files = [given.get("config"), given.get("model")]
    has_darknet_file = any(str(file).lower().endswith(_DARKNET_SUFFIXES) for file in files)
    if str(given.get("framework")).lower() != "darknet" and not has_darknet_file:
        return _replaced["readNet"](*arguments, **options)
    is_swapped = str(files[0]).lower().endswith(".weights") or str(files[1]).lower().endswith(".cfg")
    return readNetFromDarknet(*(files[::-1] if is_swapped else files))


class Model(_models.Model):
    """A model of a network, or of its files. For one that is not Darknet's, OpenCV's own model is given instead."""

    def __new__(cls, *arguments: Any, **options: Any) -> Any:
        self = super().__new__(cls)
        if cls in (Model, DetectionModel, ClassificationModel):  # a script's subclass has arguments of its own
            self._net = net = _net_of(arguments, options)
            return self if isinstance(net, Net) else _replaced[cls.__name__](net)
        return self

    @_raising_both_kinds()
    def __init__(self, *arguments: Any, **options: Any) -> None:
        if not isinstance(net := vars(self).get("_net") or _net_of(arguments, options), Net):
            raise _DarknetError("a subclass of these models takes only Darknet's networks")
        super().__init__(net)


class DetectionModel(Model, _models.DetectionModel):
    """The same, with `detect`."""


class ClassificationModel(Model, _models.ClassificationModel):
    """The same, with `classify`."""


def install() -> None:
    """Put this module's readers and models into OpenCV's own, so that every spelling of them leads here."""
    for name in (*_replaced, "readNetFromDarknet", "DNN_BACKEND_HALIDE"):
        setattr(_opencv, name, globals()[name])
    for model in Model, DetectionModel, ClassificationModel:
        setattr(_cv2, f"dnn_{model.__name__}", model)


def _net_of(arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
    first = (*arguments, *options.values(), None)[0]
    return readNet(*arguments, **options) if isinstance(first, str | os.PathLike) else first


def __getattr__(name: str) -> Any:
    return getattr(_opencv, name)
