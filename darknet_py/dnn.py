"""A stand-in for cv2.dnn that reads Darknet files as OpenCV 4 did: `from darknet_py import dnn`.

Every other name, such as blobFromImage and NMSBoxes, is OpenCV's own.
"""

import os
import tempfile
from contextlib import ExitStack
from importlib import import_module
from pathlib import Path
from typing import Any, Self

import numpy as np

from . import media as _media  # noqa: F401  (it explains a missing libGL, so it is imported before cv2)
from .base.errors import DarknetError
from .compat.opencv_net import Net, as_array, as_cv2_error, hand_over_to_model
from .model.model import open_trained_model

__all__ = ["ClassificationModel", "DetectionModel", "Model", "Net", "install", "readNet", "readNetFromDarknet"]

DNN_BACKEND_HALIDE = 1  # the one constant that OpenCV 5 dropped

_cv2: Any = import_module("cv2")
_opencv = _cv2.dnn  # bound now, as `install` or a script may replace it
_replaced: dict[str, Any] = {
    name: getattr(_opencv, name) for name in ("readNet", "Model", "DetectionModel", "ClassificationModel")
}
_DARKNET_SUFFIXES = (".cfg", ".weights")


@as_cv2_error()
def readNetFromDarknet(
    cfgFile: Any = None, darknetModel: Any = None, *, bufferCfg: Any = None, bufferModel: Any = None
) -> Net:
    """Read a network from the paths of its cfg and weights, or from two buffers with the files' contents."""
    files = [cfgFile if bufferCfg is None else bufferCfg, darknetModel if bufferModel is None else bufferModel]
    with ExitStack() as folders:
        for index, given in enumerate(files):
            if not isinstance(given, str | os.PathLike | None):  # a buffer
                folder = folders.enter_context(tempfile.TemporaryDirectory())
                files[index] = Path(folder, f"buffer{_DARKNET_SUFFIXES[index]}")
                files[index].write_bytes(bytes(given))
        return Net(open_trained_model(files[0], files[1] or None, like_c=True))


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


class Model:
    """A `Net` together with the preparation of a frame for it. It is made from the network or from its files.

    For a network that is not Darknet's, OpenCV's own model is given instead.
    """

    _kind = ""  # of network that a subclass needs
    _net: Net
    _blob_options: dict[str, Any]  # the arguments for blobFromImage

    def __new__(cls, *arguments: Any, **options: Any) -> Any:
        self = super().__new__(cls)
        if cls in (Model, DetectionModel, ClassificationModel):  # a script's subclass has arguments of its own
            self._net = _net_of(arguments, options)
            if not isinstance(self._net, Net):
                return _replaced[cls.__name__](self._net)
        return self

    @as_cv2_error()
    def __init__(self, *arguments: Any, **options: Any) -> None:
        self._net = vars(self).get("_net") or _net_of(arguments, options)
        if not isinstance(self._net, Net):
            raise DarknetError("a subclass of these models takes only Darknet's networks")
        if self._kind:
            self._graph = hand_over_to_model(self._net, self._kind)
        self.setInputParams()

    def setInputParams(
        self, scale: Any = 1.0, size: Any = (), mean: Any = 0, swapRB: bool = False, crop: bool = False
    ) -> None:
        self._blob_options = {"scalefactor": scale, "size": size, "mean": mean, "swapRB": swapRB, "crop": crop}

    def setInputSize(self, *size: Any, width: int | None = None, height: int | None = None, **named: Any) -> Self:
        """Take a width and a height, either as two arguments or as one pair, by position or by name."""
        if width:
            return self._set(size=(width, height))
        return self._set(size=size if len(size) == 2 else (*size, *named.values())[0])

    def setInputScale(self, scale: Any) -> Self:
        return self._set(scalefactor=scale)

    def setInputMean(self, mean: Any) -> Self:
        return self._set(mean=mean)

    def setInputSwapRB(self, swapRB: bool) -> Self:
        return self._set(swapRB=swapRB)

    def setInputCrop(self, crop: bool) -> Self:
        return self._set(crop=crop)

    def setPreferableBackend(self, backendId: int) -> Self:
        return self

    def setPreferableTarget(self, targetId: int) -> Self:
        self._net.setPreferableTarget(targetId)
        return self

    @as_cv2_error()
    def predict(self, frame: Any) -> Any:
        """Turn a frame into a blob, and give each head's rows as `Net.forward` does."""
        if not len(self._blob_options["size"]):
            raise DarknetError("the model has no input size yet; call setInputParams first")
        frame = as_array(frame)
        if not isinstance(frame, np.ndarray) or not frame.size:
            raise DarknetError("the frame is not a picture; cv2.imread gives None for a file that it cannot read")
        scales = np.ravel(self._blob_options["scalefactor"]).tolist()
        is_per_channel = any(scales[1:])
        blob = _opencv.blobFromImage(frame, **self._blob_options | {"scalefactor": 1 if is_per_channel else scales[0]})
        if is_per_channel:
            blob = blob * np.array([*scales, 0, 0], np.float32)[: blob.shape[1], None, None]
        self._net.setInput(blob)
        return self._net.forward(self._net.getUnconnectedOutLayersNames())

    def _set(self, **options: Any) -> Self:
        self._blob_options |= options
        return self


class DetectionModel(Model):
    _kind = "detector"
    _across_classes = False

    def setNmsAcrossClasses(self, value: bool) -> Self:
        self._across_classes = value
        return self

    def getNmsAcrossClasses(self) -> bool:
        return self._across_classes

    @as_cv2_error()
    def detect(self, frame: Any, confThreshold: float = 0.5, nmsThreshold: float = 0.0) -> tuple[Any, Any, Any]:
        """Give each box's best class (n,), its score (n,), and its left, top, width and height (n, 4).

        Boxes are in whole pixels and clipped to the frame. As in OpenCV, no detections give three empty tuples.
        """
        frame = as_array(frame)
        min_objectness = min(confThreshold, 1) if self._graph.needs_objectness else 0
        rows = np.concatenate([each[each[:, 4] >= min_objectness] for each in self.predict(frame)])
        rows = rows[rows[:, 5:].max(1) >= np.float32(confThreshold)]
        classes = rows[:, 5:].argmax(1).astype(np.int32)
        scores = rows[:, 5:].max(1)
        frame_size = np.array(frame.shape[1::-1], np.int32)
        centres, sizes = np.hsplit((rows[:, :4] * np.tile(frame_size, 2).astype(np.float32)).astype(np.int32), 2)
        corners = (centres - sizes // 2).clip(0, frame_size - 1)
        boxes = np.hstack([corners, sizes.clip(1, frame_size - corners)])
        kept = list(range(len(rows)))
        if nmsThreshold:
            groups = np.zeros_like(classes) if self._across_classes else classes
            kept = []
            for group in np.unique(groups):
                rivals = np.flatnonzero(groups == group)
                best = _opencv.NMSBoxes(boxes[rivals].tolist(), scores[rivals].tolist(), confThreshold, nmsThreshold)
                kept += rivals[list(best)].tolist()
        return (classes[kept], scores[kept], boxes[kept]) if kept else ((), (), ())


class ClassificationModel(Model):
    _kind = "classifier"
    _does_softmax = False

    def setEnableSoftmaxPostProcessing(self, enable: bool) -> Self:
        """As in OpenCV, that is a second softmax after the cfg's own."""
        self._does_softmax = enable
        return self

    def getEnableSoftmaxPostProcessing(self) -> bool:
        return self._does_softmax

    def classify(self, frame: Any) -> tuple[int, float]:
        """Give the likeliest class and its probability."""
        scores = self.predict(frame)[-1].ravel()
        best = 1 / np.exp(scores - scores.max()).sum() if self._does_softmax else scores.max()
        return int(scores.argmax()), float(best)


def install() -> None:
    """Put this module's readers and models into OpenCV's own, so that every spelling of them leads here."""
    for name in (*_replaced, "readNetFromDarknet", "DNN_BACKEND_HALIDE"):
        setattr(_opencv, name, globals()[name])
    for model in Model, DetectionModel, ClassificationModel:
        setattr(_cv2, f"dnn_{model.__name__}", model)


def _net_of(arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
    """The network among a model's arguments, which may be the paths of its files."""
    first = (*arguments, *options.values(), None)[0]
    return readNet(*arguments, **options) if isinstance(first, str | os.PathLike) else first


def __getattr__(name: str) -> Any:
    return getattr(_opencv, name)
