"""The C types that darknet.py's users handle: the network and the structures. Python owns all their memory."""

from collections.abc import Sequence
from ctypes import POINTER, Structure, c_char_p, c_float, c_int, c_uint8, cast, pointer, sizeof
from typing import Any

import numpy as np

from ..base.boxes import Candidates
from ..base.errors import DarknetError
from ..base.files import StrPath
from ..base.limits import checked_fraction
from ..base.types import Fit, Floats, RecurrentState, Size
from ..engines.choice import start_engine
from ..engines.spec import InferenceOptions
from ..media.pictures import as_rgb, interleave
from ..media.resize import fitted, without_letterbox
from ..model.model import open_trained_model
from ..predict.results import require_finite

Box = tuple[float, float, float, float]  # centre x, centre y, width and height
Found = tuple[Any, Any, Box]  # a class's name, its score and the box

_Floats = POINTER(c_float)


class BOX(Structure):
    _fields_ = tuple((name, c_float) for name in "xywh")


class DETECTION(Structure):
    _fields_ = (
        ("bbox", BOX), ("classes", c_int), ("best_class_idx", c_int), ("prob", _Floats), ("mask", _Floats),
        ("objectness", c_float), ("sort_class", c_int), ("uc", _Floats), ("points", c_int), ("embeddings", _Floats),
        ("embedding_size", c_int), ("sim", c_float), ("track_id", c_int),
    )  # fmt: skip


class DETNUMPAIR(Structure):
    _fields_ = (("num", c_int), ("dets", POINTER(DETECTION)))


class IMAGE(Structure):
    _fields_ = (("w", c_int), ("h", c_int), ("c", c_int), ("data", _Floats))


class METADATA(Structure):
    _fields_ = (("classes", c_int), ("names", POINTER(c_char_p)))


class Handle:
    """Stands for C's pointer to a network. It predicts, and keeps the outputs until boxes are asked for."""

    def __init__(self, cfg: StrPath, weights: StrPath | None, device: str | None) -> None:
        self.model = open_trained_model(cfg, weights, like_c=True)
        self.graph = self.model.graph
        if not self.graph.heads:
            raise DarknetError(f"{self.graph.file} has no head; darknet_py.load gives its raw output")
        self.graph.require("decoding", "detection")
        self.engine = start_engine(self.model, InferenceOptions(device=device))
        self.state: RecurrentState = {}  # what recurrent layers carry from one prediction to the next
        self._outputs: Any = None

    def predict(self, batch: Floats) -> Floats | None:
        """Run RGB floats (N, C, H, W) of the network's size. Give a classifier's probabilities, or else None."""
        channels = self.graph.input_shape.channels
        if batch.shape[1] != channels:
            raise DarknetError(f"the image has {batch.shape[1]} channels, but {self.graph.file} takes {channels}")
        self._outputs = self.engine.forward(self.engine.as_input(interleaved(batch)), self.state)
        return None if self.graph.box_heads else self.engine.decode(self._outputs)[0]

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


def interleaved(batch: Floats) -> Floats:
    """Turn C's planes (N, C, H, W) into float32 (N, H, W, C)."""
    merged = [interleave(planes) for planes in np.asarray(batch, np.float32)]
    return merged[0][None] if len(merged) == 1 else np.stack(merged)


def refitted(planes: Floats, size: Size, fit: Fit) -> Floats:
    """Resize RGB floats (C, H, W) in [0, 1] as Darknet does. As in C, a picture of the right size is left alone."""
    _, height, width = planes.shape
    if (width, height) == size:
        return planes
    # `fitted` takes 0 to 255 in OpenCV's channel order, and `as_rgb` swaps the order either way.
    as_if_bytes: Any = interleaved(planes[None] * 255)[0]
    return fitted(as_rgb(as_if_bytes), size, fit).transpose(2, 0, 1)


def float_pointer(values: Floats) -> Any:
    """A C pointer to the values as float32. It keeps them alive, and so does any structure that it is put in."""
    floats = np.require(values, np.float32, ["C_CONTIGUOUS", "WRITEABLE"])
    # ctypes.cast would make a reference cycle, and a video's frames would pile up until Python looked for cycles.
    return pointer(c_float.from_buffer(floats.data)) if floats.size else _Floats()


def c_array(ctype: Any, values: Sequence[Any]) -> Any:
    return (ctype * len(values))(*values)


def array_pointer(ctype: Any, values: Sequence[Any]) -> Any:
    """A C pointer to a new array that holds these values."""
    return cast(c_array(ctype, values), POINTER(ctype))


def image_of(planes: Floats) -> IMAGE:
    """Wrap floats (C, H, W) as an IMAGE."""
    channels, height, width = planes.shape
    return IMAGE(width, height, channels, float_pointer(planes))


def planes_of(image: IMAGE) -> Floats:
    """A view of an IMAGE's floats as (C, H, W)."""
    if not isinstance(image, IMAGE):
        raise DarknetError(f"expected an IMAGE from load_image or make_image, not {type(image).__name__}")
    return np.ctypeslib.as_array(image.data, (image.c, image.h, image.w))


def detections_of(found: Candidates) -> Any:
    """A C array with a DETECTION for each candidate. `best_class_idx` is -1 where every score is 0."""
    best = np.where(found.scores.any(1), found.scores.argmax(1), -1)
    records = [
        DETECTION(BOX(*box), len(scores), label, float_pointer(scores), objectness=objectness)
        for box, scores, objectness, label in zip(*found, best, strict=True)
    ]
    return array_pointer(DETECTION, records)


def box_of(detection: DETECTION) -> Box:
    return detection.bbox.x, detection.bbox.y, detection.bbox.w, detection.bbox.h


def scores_of(detection: DETECTION, classes: int) -> Floats:
    """A view of the first `classes` scores, so changes to it reach the structure."""
    return np.ctypeslib.as_array(detection.prob, (min(classes, detection.classes),))


def scored(detections: Any, names: Sequence[Any], count: int) -> list[Found]:
    """The name, score and box for every score that is not 0."""
    return [
        (names[label], detections[index].prob[label], box_of(detections[index]))
        for index in range(count)
        for label in np.flatnonzero(scores_of(detections[index], len(names))).tolist()
    ]


def reorder(detections: Any, order: Sequence[int]) -> None:
    """Put a C array of DETECTIONs into this order, in place.

    It moves their bytes, since assigning structures would change which memory the array keeps alive.
    """
    if len(order):
        records = np.ctypeslib.as_array(cast(detections, POINTER(c_uint8)), (len(order), sizeof(DETECTION)))
        records[:] = records[list(order)]
