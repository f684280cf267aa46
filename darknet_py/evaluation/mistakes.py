"""What a detector gets wrong at one threshold: which classes it confuses, and in which pictures."""

import heapq
from collections import Counter
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from ..base.types import Floats, Indices
from ..ops.iou import iou
from ..predict.results import relative_boxes
from .scorers import Scored

BACKGROUND = -1
_WORST_KEPT = 24


@dataclass(frozen=True, order=True)
class Judged:
    """One picture's mistakes. The boxes are (n, 5) rows of a class and a relative box."""

    badness: float
    picture: str = field(compare=False)
    right: Floats = field(compare=False)  # detections
    wrong: Floats = field(compare=False)
    wrong_scores: Floats = field(compare=False)
    missed: Floats = field(compare=False)  # labels
    difficult: Floats = field(compare=False)


class Mistakes:
    """Collects one picture after another, and keeps only the counts and the worst pictures."""

    def __init__(self, thresh: float, iou_thresh: float) -> None:
        self._thresh, self._iou_thresh = np.float32(thresh), np.float32(iou_thresh)
        self.pictures = 0
        self.confusions = Counter[tuple[int, int]]()  # by the label's class and then the detection's
        self._worst: list[Judged] = []

    @property
    def worst(self) -> list[Judged]:
        return sorted(self._worst, reverse=True)

    def add(self, scored: Scored) -> None:
        order = np.argsort(-scored.found.score, kind="stable")[: (scored.found.score > self._thresh).sum()]
        rows = np.column_stack([scored.labels, relative_boxes(scored.found)]).astype(np.float32)[order]
        scores, truth = scored.found.score[order], scored.truth
        is_excused = self._touches_own_class(rows, scored.difficult) & ~self._touches_own_class(rows, truth)
        rows, scores = rows[~is_excused], scores[~is_excused]
        matches = self._match(rows, truth)
        said, labelled = rows[:, 0].astype(int), np.append(truth[:, 0], BACKGROUND).astype(int)[matches]
        is_right = said == labelled
        is_wrong = ~is_right
        self.confusions.update(zip(labelled.tolist(), said.tolist(), strict=True))
        unseen = np.setdiff1d(range(len(truth)), matches)
        self.confusions.update((int(truth[index, 0]), BACKGROUND) for index in unseen)
        missed = truth[~np.isin(range(len(truth)), matches[is_right])]
        self.pictures += 1
        # The share of mistakes counts too, or the fullest pictures would always be the worst.
        if mistakes := len(missed) + 2 * float(scores[is_wrong].sum()):
            badness = mistakes * mistakes / (mistakes + is_right.sum())
            judged = Judged(
                badness, scored.picture, rows[is_right], rows[is_wrong], scores[is_wrong], missed, scored.difficult
            )
            (heapq.heappush if len(self._worst) < _WORST_KEPT else heapq.heappushpop)(self._worst, judged)

    def _match(self, rows: Floats, truth: Floats) -> Indices:
        """The label that each detection takes, or -1. The best choose first: in their own class, and then in others.

        In its own class a detection gets no second choice, so the right ones are the true positives of AP.
        """
        overlaps = self._overlapping(rows, truth)
        is_same_class = _same_class(rows, truth)
        matches, is_free = np.full(len(rows), -1), np.ones(len(truth), bool)
        if not len(truth):
            return matches
        is_first_choice = np.arange(len(truth)) == (overlaps * is_same_class).argmax(1, keepdims=True)
        for candidates in (overlaps * (is_same_class & is_first_choice), overlaps * ~is_same_class):
            for index in np.flatnonzero((matches < 0) & candidates.any(1)):
                if (choices := candidates[index] * is_free).any():
                    matches[index] = choices.argmax()
                    is_free[matches[index]] = False
        return matches

    def _touches_own_class(self, rows: Floats, others: Floats) -> NDArray[np.bool_]:
        return np.any(self._overlapping(rows, others) * _same_class(rows, others), axis=1)

    def _overlapping(self, rows: Floats, others: Floats) -> Floats:
        """The IoU of each pair, or 0 where it is not above the threshold."""
        overlaps = iou(rows[:, None, 1:], others[:, 1:])
        return np.where(overlaps > self._iou_thresh, overlaps, 0)


def _same_class(rows: Floats, others: Floats) -> NDArray[np.bool_]:
    return np.equal(rows[:, :1], others[:, 0])
