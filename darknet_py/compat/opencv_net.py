"""The stand-in for cv2.dnn.Net, which runs a Darknet model and answers as OpenCV 4 did.

That includes the list of layers that OpenCV makes of a cfg, since scripts find the outputs by their places in it.
"""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from importlib.util import find_spec
from typing import Any

import cv2
import numpy as np
from cv2 import dnn as opencv  # bound now, as a script may go on to write `cv2.dnn = dnn`
from numpy.typing import NDArray

from ..base.errors import DarknetError, warn
from ..base.machine import has_cuda
from ..base.types import Floats, RecurrentState, Size
from ..engines.choice import start_engine
from ..engines.engine import Engine
from ..engines.spec import AUTO, InferenceOptions
from ..media import OpenCvError
from ..model.graph import Graph
from ..model.model import Model
from ..model.weights import require_valid_values
from ..predict.results import require_finite
from ..sections.heads import Head, cut_off
from ..sections.spec import Node, Spec
from .c_api import interleaved, scores_after_nms

_REGION_NMS = 0.4  # the threshold of the NMS that OpenCV's [region] does
_KEPT_ENGINES = 4  # one for each size of blob

# OpenCV's word for a section in a layer's name, and the layer's type by that word.
_RENAMED = {
    "convolutional": "conv",
    "maxpool": "pool",
    "connected": "fullyConnected",
    "dropout": "identity",
    "cost": "identity",
}
_TYPES = {
    "": "", "conv": "Convolution", "bn": "BatchNorm", "leaky": "ReLU", "relu": "ReLU", "logistic": "Sigmoid",
    "pool": "Pooling", "avgpool": "Pooling", "shortcut": "Eltwise", "upsample": "Resize", "yolo": "Region",
    "detection": "Region", "fullyConnected": "InnerProduct",
}  # fmt: skip


class DnnError(DarknetError, OpenCvError):
    """An error that scripts can also catch as cv2.error. `err` and `msg` are where OpenCV keeps its message."""

    def __init__(self, message: str) -> None:
        super().__init__(message)
        self.err = self.msg = message


@contextmanager
def as_cv2_error() -> Iterator[None]:
    try:
        yield
    except DarknetError as error:
        raise DnnError(str(error)).with_traceback(error.__traceback__) from None


@dataclass(frozen=True)
class Layer:
    """What scripts ask of a layer: the last one's type, to learn what its rows are, and the network's inputs."""

    name: str

    @property
    def type(self) -> str:
        kind = self.name.rpartition("_")[0]
        return _TYPES.get(kind, kind.capitalize())

    def outputNameToIndex(self, outputName: str) -> int:
        return -1 if self.name == "_input" and outputName != "data" else 0


class Net:
    """What `readNetFromDarknet` gives: a network with the methods of cv2.dnn.Net, sized by its blob."""

    def __init__(self, model: Model, keep_alive: object = None) -> None:
        self._keep_alive = keep_alive  # whatever must last as long as the network
        if not model.graph.heads:
            raise DarknetError(f"{model.graph.file} has no head; darknet_py.load gives its raw output")
        model.graph.require("decoding", "detection")
        model.weights.require_match(model.graph)
        for node, arrays in zip(model.graph.nodes, model.weights.layers(model.graph), strict=True):
            require_valid_values(model.weights.path, node, arrays)  # now, where a script expects a file's errors
        self._model = model
        names = [list(_names_of(node, model.graph)) for node in model.graph.nodes]
        self._layer_names = [name for of_one_section in names for name in of_one_section]
        self._output_names = [names[node.index][-1] for node in model.graph.box_heads or model.graph.nodes[-1:]]
        self._target = "cpu", "fp32"  # the device and the precision
        self._engine_for = lru_cache(maxsize=_KEPT_ENGINES)(self._start)
        self._blob: Floats | None = None
        self._state: RecurrentState = {}
        self._seconds = 0.0
        self._does_region_nms = True

    @as_cv2_error()
    def setInput(self, blob: Any, name: str = "", scalefactor: float = 1.0, mean: Any = 0) -> None:
        """Keep `(blob - mean) * scalefactor` for the next `forward`. The blob is (N, C, H, W)."""
        channels = self._model.graph.input_shape.channels
        blob = as_array(blob)
        if np.ndim(blob) != 4 or np.shape(blob)[1] != channels:
            raise DarknetError(
                f"the blob must be (N, {channels}, H, W), as blobFromImage gives it, not {np.shape(blob)}"
            )
        self._blob = interleaved(blob)
        if scalefactor != 1 or np.any(mean):
            means = np.pad(np.ravel(mean), (0, channels))[:channels]  # a lone number is for the first channel
            self._blob = ((self._blob - means) * scalefactor).astype(np.float32)

    @as_cv2_error()
    def forward(self, outBlobNames: str | Sequence[str] | None = None, *, outputName: str | None = None) -> Any:
        """Run the network, and give the named output, or the last one, or a tuple of outputs for a list of names.

        A head's output is (K, 5 + classes), or (N, K, 5 + classes) for several pictures. A row is the centre x, centre
        y, width and height relative to the input, the objectness and the class scores. A classifier's is (N, classes,
        1, 1).
        """
        wanted = outputName or outBlobNames
        if isinstance(wanted, str | None):
            [output] = self.forward([wanted or self._output_names[-1]])
            return output
        wanted = list(wanted)
        if unknown := [name for name in wanted if name not in self._output_names]:
            raise DarknetError(
                f"{unknown[0]!r} is not one of the outputs {self._output_names}; darknet_py.load shows any layer"
            )
        graph, decoded = self._run()
        require_finite(decoded[-1], None)
        if not graph.box_heads:
            return tuple(decoded[0][..., None, None] for _ in wanted)
        ends = np.cumsum([head.spec.prediction_count(head.shape) for head in graph.box_heads])
        by_head = list(zip(graph.box_heads, *(np.split(part, ends[:-1], axis=1) for part in decoded), strict=True))
        return tuple(self._rows(*by_head[self._output_names.index(name)]) for name in wanted)

    def getLayerNames(self) -> tuple[str, ...]:
        return tuple(self._layer_names)

    def getLayerId(self, layer: str) -> int:
        """A layer's number, counted from 1 as in OpenCV, or -1 if there is none of that name."""
        return self._layer_names.index(layer) + 1 if layer in self._layer_names else -1

    @as_cv2_error()
    def getLayer(self, layerId: int | str) -> Layer:
        """A layer by its name or number. Number 0 is the input."""
        names = ["_input", *self._layer_names]
        if layerId not in (*names, *range(len(names))):
            raise DarknetError(f"there is no layer {layerId!r}")
        return Layer(layerId if isinstance(layerId, str) else names[layerId])

    def getUnconnectedOutLayers(self) -> NDArray[np.int32]:
        return np.array([self.getLayerId(name) for name in self._output_names], np.int32)

    def getUnconnectedOutLayersNames(self) -> tuple[str, ...]:
        return tuple(self._output_names)

    def setPreferableBackend(self, backendId: int) -> None:
        """The target alone decides where the network runs."""

    def setPreferableTarget(self, targetId: int) -> None:
        precision = {opencv.DNN_TARGET_CUDA: "fp32", opencv.DNN_TARGET_CUDA_FP16: "fp16"}.get(targetId)
        self._target = ("cuda", precision) if precision and has_cuda() else ("cpu", "fp32")
        if self._target[0] == "cpu" and targetId != opencv.DNN_TARGET_CPU:
            reason = "there is no CUDA device" if precision else "that target is not supported"
            warn(f"{reason}, so the CPU is used")

    def getPerfProfile(self) -> tuple[int, NDArray[np.float64]]:
        """The time of the last pass in OpenCV's ticks, and a 0 for each layer, since they are not timed one by one."""
        return int(self._seconds * cv2.getTickFrequency()), np.zeros(len(self._layer_names))

    def empty(self) -> bool:
        return False

    def _run(self) -> tuple[Graph, Sequence[Floats]]:
        """The time includes decoding, as OpenCV's does. Before that, a GPU has only been handed its work."""
        if self._blob is None:
            raise DarknetError("the network has no input yet; call setInput first")
        engine = self._engine_for((self._blob.shape[2], self._blob.shape[1]), *self._target)
        started = time.perf_counter()
        decoded = engine.decode(engine.forward(engine.as_input(self._blob), self._state))
        self._seconds = time.perf_counter() - started
        return engine.graph, decoded

    def _rows(self, head: Node[Head], boxes: Floats, scores: Floats, objectness: Floats) -> Floats:
        """One head's output, as `forward` describes it. Only the scores of likely boxes are looked at."""
        rows = np.zeros((*scores.shape[:2], 5 + scores.shape[2]), np.float32)
        rows[..., :4] = boxes
        rows[..., 4:5] = objectness
        likely = np.nonzero(rows[..., 4] > (cut_off(head) if head.spec.needs_objectness else -np.inf))
        rows[..., 5:][likely] = np.where(scores[likely] <= cut_off(head), 0, scores[likely])
        if self._does_region_nms and head.spec.names[0] == "region":
            for picture in rows:  # OpenCV's [region], unlike its [yolo], does NMS itself
                picture[:, 5:] = scores_after_nms(picture[:, :4], picture[:, 5:], _REGION_NMS)
        return rows[0] if len(rows) == 1 else rows

    def _start(self, size: Size, device: str, precision: str) -> Engine:
        """Start an engine for one input size.

        The fastest engine compiles the network for each size. That pays for a few sizes, but a script may give every
        picture its own, so from then on the torch engine runs them, which starts at once.
        """
        is_one_of_many = self._engine_for.cache_info().currsize == _KEPT_ENGINES and find_spec("torch")
        engine = "torch" if is_one_of_many else AUTO
        options = InferenceOptions(engine=engine, precision=precision, device=device, is_size_fixed=not is_one_of_many)
        return start_engine(self._model.resized(size), options)


def hand_over_to_model(net: Net, kind: str) -> Graph:
    """Give a detector's or a classifier's graph to its model. As in OpenCV, [region] does no NMS from now on."""
    graph = net._model.graph
    if kind != ("detector" if graph.box_heads else "classifier"):
        raise DarknetError(f"{graph.file} is not a {kind}")
    net._does_region_nms = False
    return graph


def as_array(given: Any) -> Any:
    return given.get() if isinstance(given, cv2.UMat) else given


def _names_of(node: Node[Spec], graph: Graph) -> Iterator[str]:
    """The OpenCV layers that one section becomes. Batch norm and the activation are layers of their own there."""
    kind = node.spec.names[0]
    index = node.index
    if node.spec.predicts == "boxes":
        yield f"permute_{index}"
        yield "detection_out" if kind == "region" and len(graph.box_heads) == 1 else f"yolo_{index}"
    elif node.spec.is_route:
        if len(node.sources) > 1:
            yield f"concat_{index}"
        elif node.shape.channels < node.input_shapes[0].channels:
            yield f"slice_{index}"
        else:
            yield f"identity_{index}"
    else:
        yield f"{_RENAMED.get(kind, kind)}_{index}"
    if node.spec.has_batch_norm:
        yield f"bn_{index}"
    if node.spec.activation_name != "linear":
        yield f"{node.spec.activation_name}_{index + 1}"
