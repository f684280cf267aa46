"""`--teacher`: learning from another detector, which is known as distillation.

The teacher looks at each augmented picture, and the boxes that it finds become truths. The student learns those with
its own head's loss, as it would learn labels. So the two need share nothing but their classes.
"""

from collections.abc import Sequence

import numpy as np
import torch

from ..base.boxes import iou
from ..base.errors import DarknetError, warn
from ..base.types import Device, Floats
from ..engines.spec import InferenceOptions
from ..media.pictures import as_frame, as_rgb
from ..model.classes import Names
from ..model.graph import Graph
from ..model.model import Model
from ..network.resolve import resolve_model
from ..predict.options import DetectionOptions
from ..predict.pipeline import DetectionPipeline
from ..predict.results import Detections
from .loader import MiniBatch
from .options import TrainingOptions

_SURE = 0.25  # the score from which a box is taught
_SAME_OBJECT = 0.45  # the IoU with a label, above which the label is taken and the teacher's box is not


class Teacher:
    """Runs at its own cfg's size and in the fastest engine, and is never changed."""

    def __init__(self, model: Model, student: Graph, device: Device, names: Names | None = None) -> None:
        graph = model.graph
        for each in graph, student:
            if not can_teach(each):
                raise DarknetError(f"{each.file}: a teacher and its student must be detectors, with no state or map")
        if graph.classes != student.classes:
            raise DarknetError(
                f"the teacher has {graph.classes} classes, and {student.file} has {student.classes}. They must have "
                "the same; `darknet-py prune --classes` makes a teacher with fewer"
            )
        self._pipeline = DetectionPipeline(
            model, names, InferenceOptions(device=device), DetectionOptions(thresh=_SURE)
        )
        self._most = student.box_heads[-1].spec.max
        self.digest = model.weights.content.sha256 if model.weights.content else "a network"

    @property
    def names(self) -> list[str]:
        return list(self._pipeline.names)

    def compare_names(self, names: Sequence[str]) -> None:
        """Classes go by their numbers, so another order would be learned without any sign."""
        for number, (own, other) in enumerate(zip(self.names, names, strict=True)):
            if own.casefold() != other.casefold() and str(number) not in (own, other):
                warn(f"the teacher's class {number} is {own}, and the student's is {other}; check their order")
                return

    def taught(self, mini_batch: MiniBatch) -> MiniBatch:
        """The mini-batch with the teacher's boxes after its labels."""
        pictures, labels = zip(*mini_batch.by_picture(has_boxes=True), strict=True)
        frames = [as_frame(as_rgb(pixels), self._pipeline.channels, as_darknet=True) for pixels in pictures]
        rows = []
        for number, (found, own) in enumerate(zip(self._pipeline.predict(frames), labels, strict=True)):
            taught = _as_labels(found, pictures[number].shape[1::-1])
            is_new = (iou(taught[:, None, 1:], own[None, :, 1:]) <= _SAME_OBJECT).all(1)
            rows.append(np.insert(np.concatenate([own, taught[is_new]])[: self._most], 0, number, axis=1))
        return mini_batch._replace(truth=torch.from_numpy(np.concatenate(rows)))


def can_teach(graph: Graph) -> bool:
    """The same goes for learning. A map would renumber the classes, and a state needs its frames in order."""
    return bool(graph.box_heads) and not (graph.recurrent or graph.box_heads[-1].spec.map)


def open_teacher(options: TrainingOptions, student: Graph, device: Device) -> Teacher | None:
    if options.teacher is None:
        return None
    try:
        model = resolve_model(options.teacher, options.teacher_weights, None)
    except DarknetError as error:
        raise DarknetError(f"--teacher takes a cfg, and --teacher-weights its weights: {error}") from None
    return Teacher(model.frozen(), student, device)


def _as_labels(found: Detections, size: Sequence[int]) -> Floats:
    """Rows of class, centre x, centre y, width and height. Like labels, the boxes end at the picture's edges."""
    low, high = np.hsplit((found.xyxy / np.tile(size, 2)).clip(0, 1), 2)
    rows = np.column_stack([found.class_id, (low + high) / 2, high - low]).astype(np.float32)
    return rows[((high - low) * size >= 1).all(1)]
