"""The page that `map --report` writes: how precision, recall and F1 follow the threshold, and what goes wrong."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..base.boxes import iou
from ..base.errors import command_line
from ..base.types import Floats, Indices
from ..predict.results import relative_boxes
from ..reports.page import Boxes, Figure, as_label, chart, figure_of, write_page
from .average_precision import RECALLS, THRESHOLDS, Curves, Evaluation, Ranking
from .scorers import Scored

BACKGROUND = -1  # the class of a label or a detection that is not there

# These keep the page small.
_WORST_KEPT = 24
_PIXELS = 200_000  # of each picture
_MOST_CLASSES = 300
_MOST_IN_MATRIX = 90
_MOST_COLOURS = 10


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
        self._thresh = np.float32(thresh)
        self._iou_thresh = np.float32(iou_thresh)
        self.pictures = 0
        self.confusions = Counter[tuple[int, int]]()  # by the label's class and then the detection's
        self.worst: list[Judged] = []

    def add(self, scored: Scored) -> None:
        order = np.argsort(-scored.found.score, kind="stable")[: (scored.found.score > self._thresh).sum()]
        rows = np.column_stack([scored.labels, relative_boxes(scored.found)]).astype(np.float32)[order]
        scores = scored.found.score[order]
        truth = scored.truth
        is_excused = self._touches_own_class(rows, scored.difficult) & ~self._touches_own_class(rows, truth)
        rows, scores = rows[~is_excused], scores[~is_excused]
        matches = self._match(rows, truth)
        said = rows[:, 0].astype(int)
        labelled = np.append(truth[:, 0], BACKGROUND).astype(int)[matches]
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
            self.worst = sorted([*self.worst, judged], reverse=True)[:_WORST_KEPT]

    def _match(self, rows: Floats, truth: Floats) -> Indices:
        """The label that each detection takes, or -1. The best choose first: in their own class, and then in others.

        In its own class a detection gets no second choice, so the right ones are the true positives of AP.
        """
        overlaps = self._overlapping(rows, truth)
        is_same_class = _same_class(rows, truth)
        matches = np.full(len(rows), -1)
        is_free = np.ones(len(truth), bool)
        if not len(truth):
            return matches
        is_first_choice = np.arange(len(truth)) == (overlaps * is_same_class).argmax(1, keepdims=True)
        for candidates in (overlaps * (is_same_class & is_first_choice), overlaps * ~is_same_class):
            for index in np.flatnonzero((matches < 0) & candidates.any(1)):
                choices = candidates[index] * is_free
                if choices.any():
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


class _ClassRow(NamedTuple):
    name: str
    ap: float
    curves: Curves

    @property
    def lines(self) -> list[str]:
        """The points of its two small curves, in a box of 90 by 30."""
        pairs = (RECALLS, self.curves.precisions), (THRESHOLDS, self.curves.f1)
        return [
            " ".join(f"{90 * x:.0f},{30 - 30 * y:.1f}" for x, y in zip(xs[::2], ys[::2], strict=True))
            for xs, ys in pairs
        ]


class _Matrix(NamedTuple):
    names: list[str]  # with the background last
    rows: list[list[tuple[int, float]]]  # each cell's count, and its share of the row's largest
    left_out: int


def write_report(
    path: Path, subject: tuple[object, object], result: Evaluation, rankings: Sequence[Ranking], mistakes: Mistakes
) -> None:
    """`subject` is the model and the list of pictures that it was scored on."""
    names = result.names
    overall = Curves.of_all(rankings)
    rows = [
        _ClassRow(name, ap, Curves(each))
        for name, ap, each in zip(names, result.ap, rankings, strict=True)
        if each.truths
    ]
    shown = sorted(rows, key=lambda row: row.ap)[:_MOST_CLASSES]
    own = [f"{row.name}={row.curves.threshold:g}" for row in rows[:_MOST_CLASSES] if row.curves.best_f1]
    between_classes = [
        (count, *pair) for pair, count in mistakes.confusions.most_common() if min(pair) >= 0 and pair[0] != pair[1]
    ]
    write_page(
        path,
        "map.html",
        model=subject[0],
        listed=subject[1],
        iou=result.iou_thresholds[0],
        result=result,
        overall=overall,
        mistakes=mistakes,
        unlabelled=[names[index] for index in result.unlabelled],
        pr_chart=_curves_chart(shown, overall, RECALLS, lambda curves: curves.precisions, "recall", "precision"),
        f1_chart=_curves_chart(shown, overall, THRESHOLDS, lambda curves: curves.f1, "threshold", "F1"),
        flags=command_line("--thresh", overall.threshold, *(word for each in own for word in ("--class-thresh", each))),
        classes=shown,
        classes_left_out=len(rows) - len(shown),
        confusions=[(count, names[truth], names[said]) for count, truth, said in between_classes[:10]],
        matrix=_matrix(mistakes.confusions, names),
        worst=list(filter(None, (_figure(judged, names) for judged in mistakes.worst))),
    )


def _curves_chart(
    rows: Sequence[_ClassRow], overall: Curves, xs: Any, ys_of: Callable[[Curves], Any], xlabel: str, ylabel: str
) -> str:
    """A few classes each get a colour. Many are grey, and the table has a curve for each."""

    def draw(axes: Any) -> None:
        for row in rows:
            is_named = len(rows) <= _MOST_COLOURS
            style = {"label": as_label(row.name)} if is_named else {"color": "grey", "alpha": 0.25, "linewidth": 0.7}
            axes.plot(xs, ys_of(row.curves), **style)
        axes.plot(xs, ys_of(overall), color="black", linewidth=2.5, label="all together")
        axes.set(xlabel=xlabel, ylabel=ylabel, xlim=(0, 1), ylim=(0, 1.02))
        axes.grid(alpha=0.3)

    return chart(draw)


def _matrix(confusions: Counter[tuple[int, int]], names: Sequence[str]) -> _Matrix:
    totals = Counter[int]()
    for pair, count in confusions.items():
        totals.update({label: count for label in pair if label != BACKGROUND})
    labels = [*sorted(label for label, _ in totals.most_common(_MOST_IN_MATRIX)), BACKGROUND]
    counts = np.array([[confusions[truth, said] for said in labels] for truth in labels])
    shares = counts / counts.max(1, keepdims=True).clip(min=1)
    rows = [list(zip(*pair, strict=True)) for pair in zip(counts.tolist(), shares.tolist(), strict=True)]
    return _Matrix([*(names[label] for label in labels[:-1]), "background"], rows, len(totals) + 1 - len(labels))


def _figure(judged: Judged, names: Sequence[str]) -> Figure | None:
    wrong = (
        f"{names[int(label)]} {score:.0%}" for label, score in zip(judged.wrong[:, 0], judged.wrong_scores, strict=True)
    )
    groups = [
        Boxes("ignored", judged.difficult[:, 1:]),
        Boxes("plain", judged.right[:, 1:]),
        Boxes("missed", judged.missed[:, 1:], (names[int(label)] for label in judged.missed[:, 0])),
        Boxes("wrong", judged.wrong[:, 1:], wrong),
    ]
    caption = f"{len(judged.missed)} missed, {len(judged.wrong)} wrong, {len(judged.right)} found in {judged.picture}"
    return figure_of(judged.picture, caption, groups, _PIXELS)
