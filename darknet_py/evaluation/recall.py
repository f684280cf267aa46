"""How many truths are found by any box at all, whatever its class (validate_detector_recall)."""

from collections.abc import Iterator
from dataclasses import dataclass

from ..base.types import Device
from ..data.labelled import LabelledPictures
from ..engines.options import InferenceOptions
from ..model.model import Model
from ..ops.iou import iou
from ..ops.nms import non_max_suppression
from ..predict.options import DetectionOptions
from ..predict.pipeline import DetectionPipeline
from ..predict.results import survivors_of

_THRESH, _NMS, _IOU_THRESH = 0.001, 0.4, 0.5


@dataclass(frozen=True)
class Recall:
    """The totals after some number of pictures."""

    pictures: int = 0
    proposals: int = 0
    truths: int = 0
    found: int = 0
    iou_sum: float = 0  # of each truth with its best proposal

    def __str__(self) -> str:
        """The line that C's `detector recall` prints after each picture."""
        counts = f"{self.pictures - 1:5} {self.found:5} {self.truths:5}"
        truths = max(self.truths, 1)
        shares = f"IOU: {self.iou_sum / truths:.2%}\tRecall:{self.found / truths:.2%}"
        return f"{counts}\tRPs/Img: {self.proposals / self.pictures:.2f}\t{shares}"


def running_recall(model: Model, labelled: LabelledPictures, device: Device | None) -> Iterator[Recall]:
    """The totals after each picture. A proposal is a box that survives NMS by its objectness alone."""
    inference = InferenceOptions(device=device, letterbox=False, pixels="darknet")
    pipeline = DetectionPipeline(model, None, inference, DetectionOptions(thresh=_THRESH, nms=0))
    total = Recall()
    for index, found in enumerate(pipeline.stream_pictures(labelled.pictures)):
        boxes, _, objectness = survivors_of(found).candidates
        proposals, _ = non_max_suppression(boxes, objectness[:, None], _THRESH, _NMS, None)
        best = iou(labelled.labels(index)[:, None, 1:], boxes[proposals]).max(1, initial=0)
        total = Recall(
            pictures=index + 1,
            proposals=total.proposals + len(proposals),
            truths=total.truths + len(best),
            found=total.found + int((best > _IOU_THRESH).sum()),
            iou_sum=total.iou_sum + float(best.sum()),
        )
        yield total
