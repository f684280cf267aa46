"""What every darknet.py binds of C's library: the network, the structures, and the functions on them.

Python owns all of their memory. `__all__` has the names that mean the same in AlexeyAB's darknet.py and in pjreddie's.
"""

import os
from collections.abc import Sequence
from ctypes import POINTER, Structure, c_char_p, c_float, c_int, c_uint8, cast, pointer, sizeof
from typing import Any

import numpy as np

from ..base.boxes import Candidates, non_max_suppression
from ..base.errors import DarknetError, Report, warn
from ..base.files import as_path
from ..base.limits import checked_fraction
from ..base.machine import has_cuda
from ..base.types import Fit, Floats, RecurrentState, Size
from ..engines.choice import start_engine
from ..engines.spec import InferenceOptions
from ..formats.names import names_file, read_names
from ..media import pictures
from ..media.resize import fitted, without_letterbox
from ..model.model import open_trained_model
from ..predict.results import require_finite

__all__ = [
    "BOX", "DETECTION", "IMAGE", "METADATA", "POINTER", "c_array", "c_char_p", "c_float", "c_int", "do_nms_obj",
    "do_nms_sort", "free_detections", "free_image", "free_ptrs", "letterbox_image", "load_image", "load_meta",
    "load_net", "make_image", "network_predict", "pointer", "predict", "reset_rnn", "rgbgr_image", "set_gpu",
]  # fmt: skip

Box = tuple[float, float, float, float]  # centre x, centre y, width and height
Found = tuple[Any, Any, Box]  # a class's name, its score and the box
CPath = str | bytes | os.PathLike[str]
FloatPtr = POINTER(c_float)

_device: str | None = None  # what `set_gpu` chose


class BOX(Structure):
    _fields_ = tuple((name, c_float) for name in "xywh")


class DETECTION(Structure):
    _fields_ = (
        ("bbox", BOX), ("classes", c_int), ("best_class_idx", c_int), ("prob", FloatPtr), ("mask", FloatPtr),
        ("objectness", c_float), ("sort_class", c_int), ("uc", FloatPtr), ("points", c_int), ("embeddings", FloatPtr),
        ("embedding_size", c_int), ("sim", c_float), ("track_id", c_int),
    )  # fmt: skip


class IMAGE(Structure):
    _fields_ = (("w", c_int), ("h", c_int), ("c", c_int), ("data", FloatPtr))


class METADATA(Structure):
    _fields_ = (("classes", c_int), ("names", POINTER(c_char_p)))


class Handle:
    """Stands for C's pointer to a network. It predicts, and keeps the outputs until boxes are asked for."""

    def __init__(self, cfg: str, weights: str | None) -> None:
        self.model = open_trained_model(cfg, weights, like_c=True)
        self.graph = self.model.graph
        if not self.graph.heads:
            raise DarknetError(f"{self.graph.file} has no head; darknet_py.load gives its raw output")
        self.graph.require("decoding", "detection")
        self.engine = start_engine(self.model, InferenceOptions(device=_device))
        self.state: RecurrentState = {}  # what recurrent layers carry from one prediction to the next
        self._outputs: Any = None

    def predict(self, batch: Floats) -> Any:
        """Run RGB floats (N, C, H, W) of the network's size. Give a pointer to a classifier's results, or else NULL."""
        channels = self.graph.input_shape.channels
        if batch.shape[1] != channels:
            raise DarknetError(f"the image has {batch.shape[1]} channels, but {self.graph.file} takes {channels}")
        self._outputs = self.engine.forward(self.engine.as_input(interleaved(batch)), self.state)
        return FloatPtr() if self.graph.box_heads else _float_pointer(self.engine.decode(self._outputs)[0].copy())

    def predict_image(self, image: IMAGE, fit: Fit) -> Any:
        return self.predict(_refitted(planes_of(image), self.graph.size, fit)[None])

    def candidates(self, picture: Size, thresh: float, relative: bool, letterbox: bool) -> list[Candidates]:
        """The last prediction's boxes before NMS, for each picture in its batch. Scores up to `thresh` become 0.

        A box is its centre x, centre y, width and height, in pixels of a picture of the size `picture` unless
        `relative`.
        """
        if self._outputs is None or not self.graph.box_heads:
            raise DarknetError("boxes come from a detector that has predicted; call predict_image on one first")
        scale = np.float32(1) if relative else np.array([*picture, *picture], np.float32)
        found = []
        for boxes, scores, objectness in self.engine.candidates(self._outputs, checked_fraction("thresh", thresh)):
            require_finite(scores, None)
            if letterbox:
                boxes = without_letterbox(boxes, picture, self.graph.size)
            found.append(Candidates(boxes * scale, np.where(scores > np.float32(thresh), scores, 0), objectness))
        return found


# Networks


def load_net(cfg: CPath, weights: CPath, clear: int = 0) -> Handle:
    return Handle(os.fsdecode(cfg), os.fsdecode(weights) if weights else None)


def load_meta(data_file: CPath) -> METADATA:
    """Read the class names that a .data file points to."""
    report = Report()
    names = read_names(names_file(as_path(os.fsdecode(data_file)), report), report)
    report.raise_or_warn()
    return METADATA(len(names), c_array(c_char_p, [name.encode() for name in names]))


def set_gpu(index: int) -> None:
    """Choose the GPU for the networks loaded from now on. A negative index is the CPU."""
    global _device
    _device = f"cuda:{index}" if index >= 0 and has_cuda() else "cpu"
    if index >= 0 and _device == "cpu":  # as a C Darknet that was built without CUDA goes on
        warn("there is no CUDA device, so the CPU is used")


def reset_rnn(net: Handle) -> None:
    """Make recurrent layers forget the pictures so far."""
    net.state.clear()


def predict(network: Handle, floats: Any) -> Any:
    """As `predict_image`, for a pointer to floats (C, H, W) that have the network's size already."""
    shape = (1, *network.graph.input_shape)
    return network.predict(np.ctypeslib.as_array(floats, shape).reshape(shape))


network_predict = predict


def predict_image_letterbox(network: Handle, image: IMAGE) -> Any:
    """As AlexeyAB's `predict_image`, but the image keeps its proportions and gets grey borders."""
    return network.predict_image(image, "letterbox")


def names_of(names: Sequence[str] | METADATA, net: Handle, instead: Sequence[str] | None = None) -> Sequence[Any]:
    """A name for each of the network's classes. METADATA's are bytes, unless others are given `instead`."""
    classes = net.graph.classes
    found = (instead or names.names[: names.classes])[:classes] if isinstance(names, METADATA) else names
    if len(found) < classes:
        raise DarknetError(f"there are only {len(found)} names for {classes} classes")
    return found


def ranked(probabilities: Any, names: Sequence[Any]) -> list[tuple[Any, float]]:
    """Each name with its probability, likeliest first, from what `predict_image` gave."""
    if not probabilities:
        raise DarknetError("this network is a detector; call detect, and not classify")
    return sorted(zip(names, probabilities[: len(names)], strict=True), key=lambda pair: -pair[1])


# Images


def make_image(w: int, h: int, c: int) -> IMAGE:
    return image_of(np.zeros((c, h, w), np.float32))


def load_image(path: CPath, w: int = 0, h: int = 0) -> IMAGE:
    """Read a picture, and stretch it to `w` by `h` if both are given."""
    if not isinstance(path, str | bytes | os.PathLike):
        raise DarknetError(
            f"expected a path, not {type(path).__name__}; for pixels, see array_to_image and detect_image in "
            "darknet_py.darknet, or darknet_py.Detector"
        )
    rgb = pictures.as_rgb(pictures.as_frame(os.fsdecode(path), 3, as_darknet=True).pixels)
    planes = np.divide(pictures.planes(rgb), 255, dtype=np.float32)
    return image_of(_refitted(planes, (w, h), "stretch") if w and h else planes)


def letterbox_image(image: IMAGE, w: int, h: int) -> IMAGE:
    """A copy of the image that is scaled to fit `w` by `h`, keeping its proportions, with grey borders."""
    return image_of(_refitted(planes_of(image), (w, h), "letterbox").copy())


def rgbgr_image(image: IMAGE) -> None:
    """Swap the red and blue channels in place."""
    planes = planes_of(image)
    planes[[0, 2]] = planes[[2, 0]]


def image_of(planes: Floats) -> IMAGE:
    """Wrap floats (C, H, W) as an IMAGE."""
    channels, height, width = planes.shape
    return IMAGE(width, height, channels, _float_pointer(planes))


def planes_of(image: IMAGE) -> Floats:
    """A view of an IMAGE's floats as (C, H, W)."""
    if not isinstance(image, IMAGE):
        raise DarknetError(f"expected an IMAGE from load_image or make_image, not {type(image).__name__}")
    return np.ctypeslib.as_array(image.data, (image.c, image.h, image.w))


def interleaved(batch: Floats) -> Floats:
    """Turn C's planes (N, C, H, W) into float32 (N, H, W, C)."""
    merged = [pictures.interleave(planes) for planes in np.asarray(batch, np.float32)]
    return merged[0][None] if len(merged) == 1 else np.stack(merged)


def _refitted(planes: Floats, size: Size, fit: Fit) -> Floats:
    """Resize RGB floats (C, H, W) in [0, 1] as Darknet does. As in C, a picture of the right size is left alone."""
    _, height, width = planes.shape
    if (width, height) == size:
        return planes
    # `fitted` takes 0 to 255 in OpenCV's channel order, and `as_rgb` swaps the order either way.
    as_if_bytes: Any = interleaved(planes[None] * 255)[0]
    return fitted(pictures.as_rgb(as_if_bytes), size, fit).transpose(2, 0, 1)


# Detections


def get_network_boxes(
    network: Handle, w: int, h: int, thresh: float, hier: float, map: Any, relative: int, count: Any, letter: int = 0
) -> Any:
    """Give the last prediction's DETECTIONs before NMS, and write how many there are through the pointer `count`.

    Boxes are in pixels of a `w` by `h` picture unless `relative`. `letter` says that the input was letterboxed.
    """
    found = network.candidates((w, h), thresh, bool(relative), bool(letter))[0]
    number = count._obj if hasattr(count, "_obj") else count.contents  # `count` is from byref() or from pointer()
    number.value = len(found.boxes)
    return detections_of(found)


def do_nms_sort(detections: Any, total: int, classes: int, thresh: float) -> None:
    """Do NMS for each class, in place: a suppressed score becomes 0, and the array is sorted by score as in C."""
    views = [_scores_of(found, classes) for found in detections[:total]]
    if not views:
        return
    boxes = np.array([box_of(found) for found in detections[:total]], np.float32)
    scores = np.stack(views)
    for view, after in zip(views, scores_after_nms(boxes, scores, thresh), strict=True):
        view[:] = after
    _reorder(detections, np.lexsort(-scores.T).tolist())


def do_nms_obj(detections: Any, total: int, classes: int, thresh: float) -> None:
    """Do NMS by objectness across all classes, in place: a suppressed box loses its objectness and all its scores."""
    boxes = np.array([box_of(found) for found in detections[:total]], np.float32).reshape(-1, 4)
    objectness = np.array([found.objectness for found in detections[:total]], np.float32)
    for index in np.flatnonzero(scores_after_nms(boxes, objectness[:, None], thresh) == 0):
        detections[index].objectness = 0
        _scores_of(detections[index], classes).fill(0)
    _reorder(detections, np.argsort(-objectness, kind="stable").tolist())


def scores_after_nms(boxes: Floats, scores: Floats, thresh: float) -> Floats:
    """NMS as C shows it: every box keeps its row of the (n, classes) scores, and a suppressed score is 0."""
    kept = non_max_suppression(boxes, scores, 0, thresh, None)
    after = np.zeros_like(scores)
    after[kept] = scores[kept]
    return after


def detections_of(found: Candidates) -> Any:
    """A C array with a DETECTION for each candidate. `best_class_idx` is -1 where every score is 0."""
    best = np.where(found.scores.any(1), found.scores.argmax(1), -1)
    records = [
        DETECTION(BOX(*box), len(scores), label, _float_pointer(scores), objectness=objectness)
        for box, scores, objectness, label in zip(*found, best, strict=True)
    ]
    return cast(c_array(DETECTION, records), POINTER(DETECTION))


def box_of(detection: DETECTION) -> Box:
    return detection.bbox.x, detection.bbox.y, detection.bbox.w, detection.bbox.h


def _scores_of(detection: DETECTION, classes: int) -> Floats:
    """A view of the first `classes` scores, so changes to it reach the structure."""
    return np.ctypeslib.as_array(detection.prob, (min(classes, detection.classes),))


def remove_negatives(detections: Any, class_names: Sequence[Any], num: int) -> list[Found]:
    """List the name, score and box for every score that is not 0."""
    return [
        (class_names[label], found.prob[label], box_of(found))
        for found in detections[:num]
        for label in np.flatnonzero(_scores_of(found, len(class_names))).tolist()
    ]


def _reorder(detections: Any, order: Sequence[int]) -> None:
    """Put a C array of DETECTIONs into this order, in place.

    It moves their bytes, since assigning structures would change which memory the array keeps alive.
    """
    if len(order):
        records = np.ctypeslib.as_array(cast(detections, POINTER(c_uint8)), (len(order), sizeof(DETECTION)))
        records[:] = records[list(order)]


# Memory


def c_array(ctype: Any, values: Sequence[Any]) -> Any:
    return (ctype * len(values))(*values)


def _float_pointer(values: Floats) -> Any:
    """A C pointer to the values as float32. It keeps them alive, and so does any structure that it is put in."""
    floats = np.require(values, np.float32, ["C_CONTIGUOUS", "WRITEABLE"])
    # ctypes.cast would make a reference cycle, and a video's frames would pile up until Python looked for cycles.
    return pointer(c_float.from_buffer(floats.data)) if floats.size else FloatPtr()


def nothing_to_do(*_: object) -> None:
    """Python owns the memory, and frees it when the last reference goes."""


free_image = free_detections = free_ptrs = nothing_to_do
