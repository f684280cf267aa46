"""Precision, recall and F1 as the threshold changes."""

from collections.abc import Sequence

import numpy as np

from .average_precision import Ranking

THRESHOLDS = np.arange(1, 100) / 100
RECALLS = np.linspace(0, 1, 101)


class Curves:
    """`f1` has a value for each of THRESHOLDS, and `precisions` the best precision at each of RECALLS or beyond."""

    def __init__(self, ranking: Ranking) -> None:
        scores, is_tp, self.truths = ranking
        hits = np.append(0, is_tp.cumsum())  # among the first 0, 1, 2, ... detections
        kept = np.searchsorted(-scores, -THRESHOLDS.astype(np.float32))  # those that score above each threshold
        self.f1 = 2 * hits[kept] / np.maximum(kept + self.truths, 1)
        ties = np.flatnonzero(self.f1 == self.f1.max())
        best = ties[len(ties) // 2]  # the middle of a plateau leaves room on both sides
        self.threshold, self.best_f1 = float(THRESHOLDS[best]), float(self.f1[best])
        self.best_precision = hits[kept[best]] / max(kept[best], 1)
        self.best_recall = hits[kept[best]] / max(self.truths, 1)
        envelope = np.maximum.accumulate((hits[1:] / np.arange(1, len(hits)))[::-1])[::-1]
        self.precisions = np.append(envelope, 0)[np.searchsorted(hits[1:] / max(self.truths, 1), RECALLS)]

    @classmethod
    def of_all(cls, rankings: Sequence[Ranking]) -> "Curves":
        """Those of all classes taken as one."""
        scores, is_tp = (np.concatenate([ranking[part] for ranking in rankings]) for part in (0, 1))
        order = np.argsort(-scores, kind="stable")
        return cls(Ranking(scores[order], is_tp[order], sum(ranking.truths for ranking in rankings)))
