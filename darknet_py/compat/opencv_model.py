"""cv2.dnn.DetectionModel and ClassificationModel for Darknet files."""

from typing import Any, Self

import cv2
import numpy as np
from cv2 import dnn as opencv  # bound now, as a script may go on to write `cv2.dnn = dnn`

from ..base.errors import DarknetError
from .opencv_net import Net, hand_over_to_model, raising_both_kinds


class Model:
    """Wraps a `Net` with the preparation of a frame before it, under OpenCV's method names."""

    def __init__(self, net: Net) -> None:
        self._net = net
        self.setInputParams()

    def setInputParams(
        self, scale: Any = 1.0, size: Any = (), mean: Any = 0, swapRB: bool = False, crop: bool = False
    ) -> None:
        self._blob_options: dict[str, Any] = {
            "scalefactor": scale,
            "size": size,
            "mean": mean,
            "swapRB": swapRB,
            "crop": crop,
        }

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

    @raising_both_kinds()
    def predict(self, frame: Any) -> Any:
        """Turn a frame into a blob, and give each head's rows as `Net.forward` does."""
        if not len(self._blob_options["size"]):
            raise DarknetError("the model has no input size yet; call setInputParams first")
        if not isinstance(frame := _as_array(frame), np.ndarray) or not frame.size:
            raise DarknetError("the frame is not a picture; cv2.imread gives None for a file that it cannot read")
        first, *others = np.ravel(self._blob_options["scalefactor"]).tolist()
        options: dict[str, Any] = self._blob_options | {"scalefactor": 1 if any(others) else first}
        blob = opencv.blobFromImage(frame, **options)
        if any(others):  # each channel has its own scale
            blob = blob * np.array([first, *others, 0, 0], np.float32)[: blob.shape[1], None, None]
        self._net.setInput(blob)
        return self._net.forward(self._net.getUnconnectedOutLayersNames())

    def _set(self, **options: Any) -> Self:
        self._blob_options |= options
        return self


class ClassificationModel(Model):
    def __init__(self, net: Net) -> None:
        super().__init__(net)
        hand_over_to_model(net, is_detector=False)
        self._does_softmax = False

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


class DetectionModel(Model):
    def __init__(self, net: Net) -> None:
        super().__init__(net)
        self._across_classes = False
        self._needs_objectness = hand_over_to_model(net, is_detector=True).needs_objectness

    def setNmsAcrossClasses(self, value: bool) -> Self:
        self._across_classes = value
        return self

    def getNmsAcrossClasses(self) -> bool:
        return self._across_classes

    @raising_both_kinds()
    def detect(self, frame: Any, confThreshold: float = 0.5, nmsThreshold: float = 0.0) -> tuple[Any, Any, Any]:
        """Give each box's best class (n,), its score (n,), and its left, top, width and height (n, 4).

        Boxes are in whole pixels and clipped to the frame. As in OpenCV, no detections give three empty tuples.
        """
        frame = _as_array(frame)
        min_objectness = min(confThreshold, 1) if self._needs_objectness else 0
        rows = np.concatenate([each[each[:, 4] >= min_objectness] for each in self.predict(frame)])
        rows = rows[rows[:, 5:].max(1) >= np.float32(confThreshold)]
        classes, scores = rows[:, 5:].argmax(1).astype(np.int32), rows[:, 5:].max(1)
        frame_size = np.array(frame.shape[1::-1], np.int32)
        centres, sizes = np.hsplit((rows[:, :4] * np.tile(frame_size, 2).astype(np.float32)).astype(np.int32), 2)
        corners = (centres - sizes // 2).clip(0, frame_size - 1)
        boxes = np.hstack([corners, sizes.clip(1, frame_size - corners)])
        kept = np.arange(len(rows))
        if nmsThreshold:
            groups = [kept] if self._across_classes else [kept[classes == label] for label in np.unique(classes)]
            survivors = (
                group[list(opencv.NMSBoxes(boxes[group].tolist(), scores[group].tolist(), confThreshold, nmsThreshold))]
                for group in groups
            )
            kept = np.concatenate([kept[:0], *survivors])
        return (classes[kept], scores[kept], boxes[kept]) if len(kept) else ((), (), ())


def _as_array(frame: Any) -> Any:
    return frame.get() if isinstance(frame, cv2.UMat) else frame
