"""How far an int8 model's answers agree with those of float32, on the calibration pictures."""

from collections.abc import Iterable, Sequence

import numpy as np

from ..base.types import Floats, Indices
from ..ops.iou import iou
from ..ops.nms import non_max_suppression

_THRESH, _NMS, _SAME_BOX = 0.25, 0.45, 0.5

Outputs = Sequence[Floats]  # for one picture: (1, K, 4) boxes and (1, K, classes) scores, or (1, classes) probabilities


def agreement(pairs: Iterable[tuple[Outputs, Outputs]], exponent: float | None) -> str:
    """A sentence about pairs of float32's and int8's outputs."""
    pictures = same_first = expected = given = 0
    changes: list[float] = []
    for pair in pairs:
        pictures += 1
        if is_a_classifier := len(pair[0]) == 1:
            same_first += int(pair[0][0].argmax() == pair[1][0].argmax())
            continue
        (boxes, labels, scores), (rough_boxes, rough_labels, rough_scores) = (
            _detections(each, exponent) for each in pair
        )
        expected, given = expected + len(boxes), given + len(rough_boxes)
        overlaps = iou(boxes[:, None], rough_boxes) * (labels[:, None] == rough_labels)
        for row, score in zip(overlaps, scores, strict=True):
            if row.max(initial=0) > _SAME_BOX:
                changes.append(abs(score - rough_scores[match := row.argmax()]))
                overlaps[:, match] = 0
    where = f"on the {pictures} calibration pictures"
    if is_a_classifier:
        return f"{where}, int8 puts the same class first as fp32 in {same_first}"
    scores_too = f", with scores {np.mean(changes):.3f} apart on average" if changes else ""
    found = f"{len(changes)} of fp32's {expected} detections"
    return f"{where}, int8 finds {found}{scores_too}, and {given - len(changes)} others"


def _detections(outputs: Outputs, exponent: float | None) -> tuple[Floats, Indices, Floats]:
    boxes, scores = (part[0] for part in outputs)
    rows, labels = non_max_suppression(boxes, scores, _THRESH, _NMS, exponent)
    return boxes[rows], labels, scores[rows, labels]
