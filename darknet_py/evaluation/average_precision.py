"""Average precision (AP), which is that of C's `detector map` for each class (validate_detector_map).

A truth is a labelled box. For each class:

1. Each detection is matched to the truth of its class, in its picture, with which it has the highest IoU.
2. The detections of all the pictures are ranked by score.
3. A detection is a true positive (TP) if that IoU exceeds the threshold and no better detection took the same truth.
   Otherwise it is a false positive (FP).
4. Going down the ranking traces a curve. After the first i detections,

       precision = TP / i
       recall    = TP / truths

5. Each precision is raised to the highest one further down, which makes the curve fall steadily. AP is its area.

mAP is the mean over the classes that have truths. The matching is Pascal VOC's. COCO's own tool lets a detection whose
best truth is taken try its next best, so its figures differ a little.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..base.boxes import iou
from ..base.types import Floats, Indices

THRESHOLDS = np.arange(1, 100) / 100
RECALLS = np.linspace(0, 1, 101)


@dataclass(frozen=True)
class Evaluation:
    """What `evaluate` measured. Over a range of IoU thresholds, `ap` is the mean and the counts are at the lowest."""

    names: list[str]
    iou_thresholds: tuple[float, ...]
    points: int  # how many recalls the curve was sampled at, or 0 for its exact area
    thresh: float
    ap_by_iou: NDArray[np.float64]  # (thresholds, classes)
    tp: NDArray[np.int64]  # for each class, among the detections that score above `thresh`
    fp: NDArray[np.int64]
    truths: int
    detections: int
    average_iou: float
    coco: dict[str, float] | None = None  # COCO's twelve figures, if they were asked for
    unlabelled: tuple[int, ...] = ()  # the classes with no truths, whose `ap` is 0 and is left out of `map`
    darknet: "Evaluation | None" = field(default=None, repr=False)  # the same with C's mean and C's counts
    best_thresh: float = 0.25  # the one threshold, in hundredths, that gives the best F1 over all the classes
    own_thresholds: tuple[tuple[str, float], ...] = ()  # the classes that this would fail, each with its own best

    @property
    def ap(self) -> NDArray[np.float64]:
        """The average precision of each class."""
        return self.ap_by_iou.mean(0)

    @property
    def map(self) -> float:
        """The mean of `ap` over the classes that have truths."""
        labelled = np.delete(self.ap, list(self.unlabelled))
        return float(labelled.mean()) if len(labelled) else 0.0

    def __str__(self) -> str:
        """A report in C's layout, and then any of COCO's figures."""
        tp, fp = int(self.tp.sum()), int(self.fp.sum())
        precision = tp / max(tp + fp, 1)
        recall = tp / max(self.truths, 1)
        f1 = 2 * tp / max(tp + fp + self.truths, 1)
        shown_ap = ["none" if index in self.unlabelled else f"{ap:.2%}" for index, ap in enumerate(self.ap)]
        classes = (
            f"class_id = {index}, name = {name}, ap = {ap}   \t (TP = {hits}, FP = {misses}) "
            for index, (name, ap, hits, misses) in enumerate(zip(self.names, shown_ap, self.tp, self.fp, strict=True))
        )
        used = f"{self.points} Recall-points" if self.points else "Area-Under-Curve for each unique Recall"
        first, *others = self.iou_thresholds
        label = f"{first:.2f}"
        overlap = f"{100 * first:2.0f} %"
        if others:
            label = f"{label}:{others[-1]:.2f}"
            overlap = f"{overlap} to {100 * others[-1]:.0f} % with Darknet's matching"
        lines = [
            f" detections_count = {self.detections}, unique_truth_count = {self.truths}  ",
            *classes,
            f"\n for conf_thresh = {self.thresh:.2f}, precision = {precision:.2f}, recall = {recall:.2f}, "
            f"F1-score = {f1:.2f} ",
            f" for conf_thresh = {self.thresh:.2f}, TP = {tp}, FP = {fp}, FN = {self.truths - tp}, "
            f"average IoU = {100 * self.average_iou:.2f} % ",
        ]
        if self.unlabelled:
            names = ", ".join(self.names[index] for index in self.unlabelled)
            lines.append(f"\n left out of the mean, since they have no label here: {names} ")
        if self.darknet and self.darknet.map != self.map:
            lines.append(f" C Darknet counts each as 0, so its mean is {100 * self.darknet.map:.2f} % ")
        lines += [
            f"\n IoU threshold = {overlap}, used {used} ",
            f" mean average precision (mAP@{label}) = {self.map:f}, or {100 * self.map:.2f} % ",
        ]
        if self.coco:
            lines.append("\n COCO's figures, from 0 to 1; s, m and l are for small, medium and large objects ")
            lines += [f" {name:<5} = {'none' if value < 0 else f'{value:.3f}'} " for name, value in self.coco.items()]
        return "\n".join(lines)


class Ranking(NamedTuple):
    """One class's detections, with the best first, and its number of truths."""

    scores: Floats
    is_tp: NDArray[np.bool_]
    truths: int

    def average_precision(self, points: int) -> float:
        """With `points` of 0 it is the exact area under the curve: each TP adds a strip that is 1 / truths wide.

        Otherwise it is the mean precision at that many evenly spaced recalls, such as 11 for VOC 2007 or 101 for COCO.
        """
        if points:
            return float(self.precisions_at(np.arange(points) / (points - 1)).mean())
        return float(self.envelope()[self.is_tp].sum() / max(self.truths, 1))

    def precisions_at(self, recalls: NDArray[np.floating]) -> NDArray[np.float64]:
        """The highest precision at each of these recalls or beyond. A recall that is never reached gets 0."""
        reached = np.searchsorted(self.is_tp.cumsum() / max(self.truths, 1), recalls)
        return np.append(self.envelope(), 0)[reached]

    def envelope(self) -> NDArray[np.float64]:
        """For each detection, the highest precision at it or further down."""
        precision = self.is_tp.cumsum() / np.arange(1, len(self.is_tp) + 1)
        return np.maximum.accumulate(precision[::-1])[::-1]


class Curves:
    """`f1` has a value for each of THRESHOLDS, and `precisions` the best precision at each of RECALLS or beyond."""

    def __init__(self, ranking: Ranking) -> None:
        scores, is_tp, self.truths = ranking
        hits = np.append(0, is_tp.cumsum())  # among the first 0, 1, 2, ... detections
        kept = np.searchsorted(-scores, -THRESHOLDS.astype(np.float32))  # those that score above each threshold
        self.f1 = 2 * hits[kept] / np.maximum(kept + self.truths, 1)
        ties = np.flatnonzero(self.f1 == self.f1.max())
        plateau = max(np.split(ties, np.flatnonzero(np.diff(ties) > 1) + 1), key=len)
        best = plateau[len(plateau) // 2]  # the middle of the widest one leaves the most room on both sides
        self.threshold = float(THRESHOLDS[best])
        self.best_f1 = float(self.f1[best])
        self.best_precision = hits[kept[best]] / max(kept[best], 1)
        self.best_recall = hits[kept[best]] / max(self.truths, 1)
        self.precisions = ranking.precisions_at(RECALLS)

    def is_failed_by(self, threshold: float) -> bool:
        """Whether it loses over half of the best F1, as the common classes' threshold may for a rare one."""
        return bool(self.f1[np.searchsorted(THRESHOLDS, threshold)] < self.best_f1 / 2)

    @classmethod
    def of_all(cls, rankings: Sequence[Ranking]) -> "Curves":
        """The curves of all the classes, taken as one."""
        scores = np.concatenate([ranking.scores for ranking in rankings])
        is_tp = np.concatenate([ranking.is_tp for ranking in rankings])
        order = np.argsort(-scores, kind="stable")
        return cls(Ranking(scores[order], is_tp[order], sum(ranking.truths for ranking in rankings)))


class AveragePrecision:
    """Collects the detections of one picture after another, and then scores them. It knows nothing of the model."""

    # A row is one detection. "truth" numbers its best match among the truths of all the pictures, and "iou" is with it.
    _ROW = np.dtype([("class", "i4"), ("score", "f4"), ("truth", "i8"), ("iou", "f4"), ("difficult_iou", "f4")])

    def __init__(self, names: list[str]) -> None:
        self._names = names
        self._truths = np.zeros(len(names), np.int64)
        self._rows = [np.empty(0, self._ROW)]

    def add(self, boxes: Floats, classes: Indices, scores: Floats, truth: Floats, difficult: Floats) -> None:
        """Match one picture's detections to its truths.

        `boxes` is (n, 4) of centre x, centre y, width and height, relative to the picture, and `classes` and `scores`
        are (n,). `truth` and `difficult` are (m, 5) of a class and such a box. The detections must come in C's order
        (`in_c_order`), which C's own TP and FP counts depend on.
        """
        rows = np.empty(len(boxes), self._ROW)
        rows["class"] = classes
        rows["score"] = scores
        rows["iou"], nearest = _best_match(boxes, classes, truth)
        rows["truth"] = nearest + self._truths.sum()
        rows["difficult_iou"] = _best_match(boxes, classes, difficult)[0]
        self._rows.append(rows)
        self._truths += np.bincount(truth[:, 0].astype(int), minlength=len(self._names))

    def result(self, iou_thresholds: Sequence[float], points: int, thresh: float) -> Evaluation:
        """AP at each IoU threshold, and the TP and FP counts of the detections that score above `thresh`."""
        lowest = iou_thresholds[0]
        rankings = self.rankings(lowest)
        by_iou = chain([rankings], map(self.rankings, iou_thresholds[1:]))
        ap = [[ranking.average_precision(points) for ranking in at_one_iou] for at_one_iou in by_iou]
        ranked = _without_difficult(self._ranked, lowest)
        best = Curves.of_all(rankings).threshold
        by_class = zip(self._names, map(Curves, rankings), strict=True)
        # C counts TP and FP before it ranks the detections (validate_detector_map). So an earlier detection takes the
        # truth even if it scores less, and even if it is below `thresh`. A match with a difficult box is an FP.
        darknet = Evaluation(
            names=self._names,
            iou_thresholds=tuple(iou_thresholds),
            points=points,
            thresh=thresh,
            ap_by_iou=np.array(ap),
            truths=int(self._truths.sum()),
            detections=len(ranked),
            best_thresh=best,
            own_thresholds=tuple((name, own.threshold) for name, own in by_class if own.is_failed_by(best)),
            **self._counts(np.concatenate(self._rows), lowest, thresh),
        )
        unlabelled = tuple(np.flatnonzero(self._truths == 0).tolist())
        return replace(darknet, unlabelled=unlabelled, darknet=darknet, **self._counts(ranked, lowest, thresh))

    def rankings(self, iou_thresh: float) -> list[Ranking]:
        """Each class's detections, best first, from which its curves are drawn."""
        rows = _without_difficult(self._ranked, iou_thresh)
        starts = np.searchsorted(rows["class"], range(1, len(self._names)))
        by_class = zip(np.split(rows, starts), self._truths.tolist(), strict=True)
        return [Ranking(own["score"], _true_positives(own, iou_thresh), truths) for own, truths in by_class]

    @cached_property
    def _ranked(self) -> NDArray[np.void]:
        """All the rows by class, and within a class with the best first."""
        rows = np.concatenate(self._rows)
        return rows[np.lexsort([-rows["score"], rows["class"]])]

    def _counts(self, rows: NDArray[np.void], iou_thresh: float, thresh: float) -> dict[str, Any]:
        """The figures of the detections that score above `thresh`, if the rows take their truths in this order."""
        is_tp = _true_positives(rows, iou_thresh)
        is_confident = rows["score"] > np.float32(thresh)
        return {
            "tp": np.bincount(rows["class"][is_confident & is_tp], minlength=len(self._names)),
            "fp": np.bincount(rows["class"][is_confident & ~is_tp], minlength=len(self._names)),
            "average_iou": float(rows["iou"][is_confident & is_tp].sum() / max(is_confident.sum(), 1)),
        }


def _best_match(boxes: Floats, classes: Indices, truth: Floats) -> tuple[Floats, Indices]:
    """For each detection, its highest IoU with a truth of its own class, and that truth's row. Without one, 0."""
    best = np.zeros(len(boxes), np.float32)
    nearest = np.zeros(len(boxes), np.intp)
    for label in np.unique(truth[:, 0]):
        detections = np.flatnonzero(classes == label)
        truths = np.flatnonzero(truth[:, 0] == label)
        overlaps = iou(boxes[detections, None], truth[truths, 1:])
        best[detections] = overlaps.max(1)
        nearest[detections] = truths[overlaps.argmax(1)]
    return best, nearest


def _without_difficult(rows: NDArray[np.void], iou_thresh: float) -> NDArray[np.void]:
    """Drop the detections that match a difficult box and no truth. They are neither TP nor FP."""
    return rows[(rows["iou"] > np.float32(iou_thresh)) | (rows["difficult_iou"] <= np.float32(iou_thresh))]


def _true_positives(rows: NDArray[np.void], iou_thresh: float) -> NDArray[np.bool_]:
    """Which rows are TP. Each truth goes to the first row that matches it, and later rows get no second choice."""
    matched = np.flatnonzero(rows["iou"] > np.float32(iou_thresh))
    is_tp = np.zeros(len(rows), bool)
    _, first_of_each_truth = np.unique(rows["truth"][matched], return_index=True)
    is_tp[matched[first_of_each_truth]] = True
    return is_tp
