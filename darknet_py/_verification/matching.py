"""Whether two lists of results are the same, given that a score or an overlap can sit on a threshold."""

from dataclasses import dataclass

import numpy as np

from .._nms import pairwise_iou
from .c_darknet import NMS
from .evidence import Rows

# For a score, and for a box as a share of the picture. docs/verify.md gives the reasons.
TOLERANCES = {"fp32": 1e-3, "fp16": 0.02, "bf16": 0.08, "int8": 0.25}


@dataclass(frozen=True)
class Match:
    ours: int
    theirs: int
    unmatched: int
    score_error: float
    box_error: float

    def __str__(self) -> str:
        errors = f"largest error {self.score_error:.1e} in a score and {self.box_error:.1e} in a box"
        return f"{self.ours} here and {self.theirs} in C, {self.unmatched} unmatched; {errors}"


def match(ours: Rows, theirs: Rows, thresh: float, tolerance: float) -> Match:
    with np.errstate(invalid="ignore"):
        score_gaps = np.abs(ours[:, None, 1] - theirs[:, 1])
        box_gaps = np.nan_to_num(np.abs(ours[:, None, 2:] - theirs[:, 2:]) / np.abs(theirs[:, 2:]).clip(min=1)).max(2)
    gaps = np.where(ours[:, None, 0] == theirs[:, 0], np.maximum(score_gaps, box_gaps), np.inf)
    pairs: dict[int, int] = {}
    for ours_at, theirs_at in sorted(np.argwhere(gaps <= tolerance).tolist(), key=lambda pair: gaps[pair[0], pair[1]]):
        if ours_at not in pairs and theirs_at not in pairs.values():
            pairs[ours_at] = theirs_at
    paired = list(pairs), list(pairs.values())
    unmatched = sum(
        not _is_borderline(row, others, thresh, tolerance)
        for rows, taken, others in ((ours, paired[0], theirs), (theirs, paired[1], ours))
        for row in np.delete(rows, taken, axis=0)
    )
    return Match(len(ours), len(theirs), unmatched, score_gaps[paired].max(initial=0), box_gaps[paired].max(initial=0))


def _is_borderline(row: Rows, others: Rows, thresh: float, tolerance: float) -> bool:
    """Whether a change within the tolerance would drop it: below the threshold, or in favour of a rival."""
    rivals = others[(others[:, 0] == row[0]) & (others[:, 1] >= row[1] - 2 * tolerance)]
    overlaps = pairwise_iou(row[None, 2:].astype(np.float32), rivals[:, 2:].astype(np.float32))[0]
    is_tied = (np.abs(rivals[:, 1] - row[1]) <= 2 * tolerance) & (overlaps < 0.99)
    is_close_call = overlaps <= NMS + 5 * tolerance
    return bool(row[1] <= thresh + tolerance or ((overlaps > NMS - 5 * tolerance) & (is_tied | is_close_call)).any())
