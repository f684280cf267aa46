"""The page that `map --report` writes."""

from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..base.plotting import as_label
from ..base.shell import command_line
from ..reports.charts import chart
from ..reports.figures import Boxes, Figure, figure_of
from ..reports.page import write_page
from .average_precision import Evaluation, Ranking
from .curves import RECALLS, THRESHOLDS, Curves
from .mistakes import BACKGROUND, Judged, Mistakes

_MOST_CLASSES, _MOST_IN_MATRIX, _MOST_COLOURS = 300, 90, 10
_PIXELS = 200_000  # of each picture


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
    names, overall = result.names, Curves.of_all(rankings)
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
