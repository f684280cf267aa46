"""Whether two lists of results are the same, given that rounding can decide a tie or a threshold in NMS.

One close call changes which boxes are left to suppress others, so the lists after NMS may differ in boxes that were in
no close call themselves. Each of C's results is therefore looked up among our boxes before NMS. Then both sides'
choices from those same boxes are held to the rule of NMS.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from ..base.types import Floats, Indices
from ..ops.iou import distance_penalty, iou
from ..ops.nms import non_max_suppression
from .c_darknet import NMS
from .recording import ResultRows


class Results(NamedTuple):
    """Our results for a picture, and the candidates that NMS dropped. `exponent` is that of DIoU-NMS."""

    kept: ResultRows
    suppressed: ResultRows
    exponent: float | None = None

    @classmethod
    def of(cls, boxes: Floats, scores: Floats, kept: Sequence[Indices], thresh: float, exponent: float | None) -> Self:
        """From boxes (n, 4) and scores (n, classes). `kept` holds the row and the class of each that NMS kept."""

        def rows(box: Indices, label: Indices) -> ResultRows:
            return np.column_stack([label, scores[box, label], boxes[box]]).astype(float)

        is_suppressed = scores > thresh
        is_suppressed[tuple(kept)] = False
        return cls(rows(*kept), rows(*is_suppressed.nonzero()), exponent)


@dataclass(frozen=True)
class Match:
    """How many results each side has, how many differ with no excuse, and the largest errors among those paired."""

    ours: int
    theirs: int
    unmatched: int
    score_error: float
    box_error: float

    def __str__(self) -> str:
        errors = f"largest error {self.score_error:.1e} in a score and {self.box_error:.1e} in a box"
        return f"{self.ours} here and {self.theirs} in C, {self.unmatched} unmatched; {errors}"


def match(ours: Results, theirs: ResultRows, thresh: float, tolerance: float) -> Match:
    """Pair each of C's results with a candidate of ours, where the class is the same and the rest within `tolerance`.

    The closest go first, and those that we kept before those that we suppressed. A result is unmatched if it has no
    partner and is clear of `thresh`, or if either side's NMS should have decided otherwise.
    """
    candidates, kept = np.vstack([ours.kept, ours.suppressed]), len(ours.kept)
    score_gaps, box_gaps, gaps = _gaps(candidates, theirs)
    close = np.argwhere(gaps <= tolerance).tolist()
    pairs: dict[int, int] = {}
    for ours_at, theirs_at in sorted(close, key=lambda pair: (pair[0] >= kept, gaps[pair[0], pair[1]])):
        if ours_at not in pairs and theirs_at not in pairs.values():
            pairs[ours_at] = theirs_at
    paired = list(pairs), list(pairs.values())
    unmatched = np.count_nonzero(np.delete(theirs[:, 1], paired[1]) > thresh + tolerance)
    for chosen in (paired[0], list(range(kept))):
        unmatched += _nms_faults(candidates, chosen, thresh, tolerance, ours.exponent)
    errors = (float(gap[paired].max(initial=0)) for gap in (score_gaps, box_gaps))
    return Match(kept, len(theirs), int(unmatched), *errors)


def _gaps(ours: ResultRows, theirs: ResultRows) -> tuple[ResultRows, ResultRows, ResultRows]:
    """The differences between all pairs of results, as three arrays (ours, theirs).

    They are the difference in score, that in box, and the larger of the two, which is infinite if the classes differ.
    """
    with np.errstate(invalid="ignore"):
        scores = np.abs(ours[:, None, 1] - theirs[:, 1])
        boxes = np.nan_to_num(np.abs(ours[:, None, 2:] - theirs[:, 2:]) / np.abs(theirs[:, 2:]).clip(min=1)).max(2)
    return scores, boxes, np.where(ours[:, None, 0] == theirs[:, 0], np.maximum(scores, boxes), np.inf)


def _nms_faults(
    candidates: ResultRows, chosen: list[int], thresh: float, tolerance: float, exponent: float | None
) -> int:
    """How many boxes are wrongly kept or missing, if NMS kept the `chosen` candidates, however close calls went.

    No two kept boxes may overlap too much, and each dropped box needs a kept one, no worse, that does.
    """
    kept, dropped = candidates[chosen], np.delete(candidates, chosen, axis=0)
    slack = 5 * tolerance  # an overlap moves further than the sides of its boxes do
    surplus = np.triu(_overlaps(kept, kept, exponent) > NMS + slack, 1).any(axis=0)
    is_no_worse = kept[:, 1] >= dropped[:, None, 1] - 2 * tolerance
    has_cause = (is_no_worse & (_overlaps(dropped, kept, exponent) > NMS - slack)).any(axis=1)
    missing = dropped[~has_cause].astype(np.float32)
    scores = missing[:, 1:2] * (missing[:, :1] == np.unique(missing[:, 0]))
    rows, _ = non_max_suppression(missing[:, 2:], scores, thresh + tolerance, NMS, exponent)  # one for each object
    return int(surplus.sum()) + len(rows)


def _overlaps(first: ResultRows, second: ResultRows, exponent: float | None) -> Floats:
    """The overlap of each pair as NMS measures it. It is minus infinity for two classes, or boxes that lie apart."""
    a, b = first[:, None, 2:].astype(np.float32), second[:, 2:].astype(np.float32)
    with np.errstate(all="ignore"):
        shared = iou(a, b)
        overlaps = shared if exponent is None else shared - distance_penalty(a, b) ** exponent
    return np.where((first[:, None, 0] == second[:, 0]) & (shared > 0), overlaps, -np.inf)
