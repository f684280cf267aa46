"""The page that `map --report` writes: the scores, what the model confuses, and the labels that are likely wrong."""

import os
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..base.boxes import as_xyxy, iou
from ..base.errors import DarknetError, command_line
from ..base.types import Floats, Pixels
from ..media.pictures import read_pixels
from ..predict.results import Classifications, relative_boxes
from ..reports.page import Boxes, Figure, figure_of, write_page
from .average_precision import RECALLS, THRESHOLDS, Curves, Evaluation, Ranking
from .scorers import Accuracy, Scored

Values = dict[str, Any]  # for the template

BACKGROUND = -1  # the class of a label or a detection that is not there
_NO_BOXES = np.empty((0, 4), np.float32)

_SAME_OBJECT = 0.5  # two boxes are of one object above this IoU
_NEAR = 0.1  # above this one, a label may be a badly drawn box of the object
_LEAST_DOUBT = 0.25
_LEAST_SKILL = 0.4  # with a lower F1, or less of the way from guessing to perfect, a model cannot judge labels

# These keep the page small.
_MOST_SUSPECTS = 60
_MOST_OF_A_PICTURE = 6
_PIXELS = 90_000  # of each cut-out
_MOST_CLASSES = 300
_MOST_IN_MATRIX = 90

_FAULTS = {
    "missing": "Missing label\nThe model sees {said} ({score:.0%}), which has no label.",
    "class": "Wrong class\nIt is labelled {labelled}, but the model sees {said} ({score:.0%}).",
    "box": "Box far off\nThe model sees this {said} ({score:.0%}) in another place or size.",
    "nothing": "Nothing there\nIt is labelled {labelled}, but the model sees no such thing.",
}


class Suspect(NamedTuple):
    """A label that the model disputes. The `doubt`, up to 1, is by how much score its own view beats the label's."""

    doubt: float
    fault: str  # a key of _FAULTS
    picture: str
    said: int
    score: float
    detection: Floats = _NO_BOXES  # one relative box, or none
    labelled: int = BACKGROUND
    label: Floats = _NO_BOXES


class Mistakes:
    """Collects, from one picture after another, where a classifier and the labels disagree."""

    def __init__(self) -> None:
        self.pictures = 0
        self.confusions = Counter[tuple[int, int]]()  # by the label's class and then the model's
        self._suspects: list[Suspect] = []

    def add_ranked(self, picture: str, label: int, ranked: Classifications) -> None:
        said = int(ranked.class_id[0])
        self.pictures += 1
        self.confusions[label, said] += 1
        doubt = ranked.score[0] - ranked.score[ranked.class_id == label][0]
        if doubt > _LEAST_DOUBT:
            self._suspects.append(Suspect(doubt, "class", picture, said, ranked.score[0], labelled=label))

    def suspects(self) -> list[Suspect]:
        return self._suspects


class BoxMistakes(Mistakes):
    """The same for a detector, whose confusions are counted at one threshold."""

    def __init__(self, thresh: float, iou_thresh: float) -> None:
        super().__init__()
        self._thresh = np.float32(thresh)
        self._iou_thresh = np.float32(iou_thresh)
        self._support = defaultdict[object, list[float]](list)  # the labels' scores, by class and by size
        self._unseen: list[Suspect] = []

    def add(self, scored: Scored) -> None:
        order = np.argsort(-scored.found.score, kind="stable")
        rows = np.column_stack([scored.labels, relative_boxes(scored.found)]).astype(np.float32)[order]
        scores = scored.found.score[order]
        is_excused = self._touches_own_class(rows, scored.difficult) & ~self._touches_own_class(rows, scored.truth)
        self.pictures += 1
        self._count(rows[~is_excused & (scores > self._thresh)], scored.truth)
        self._judge(scored.picture, rows[~is_excused], scores[~is_excused], scored.truth)

    def suspects(self) -> list[Suspect]:
        """A label that the model misses is as doubtful as the model is good at others of its class and of its size."""
        usual = {group: float(np.mean(scores)) for group, scores in self._support.items()}
        unseen = [
            each._replace(doubt=min(usual[group] for group in _groups(each.labelled, each.label[0])) - each.score)
            for each in self._unseen
        ]
        return self._suspects + unseen

    def _judge(self, picture: str, rows: Floats, scores: Floats, truth: Floats) -> None:
        """Find the likely fault behind each confident detection that fits no label. `rows` has the best first."""
        overlaps = iou(rows[:, None, 1:], truth[:, 1:])
        is_same_class = _same_class(rows, truth)
        fits = is_same_class & (overlaps > _SAME_OBJECT)
        support = (fits * scores[:, None]).max(0, initial=0)  # the score that the model gives each label
        is_open = support <= _LEAST_DOUBT  # the labels that no detection accounts for
        is_listed = np.zeros(len(truth), bool)
        for index in np.flatnonzero((scores > _LEAST_DOUBT) & ~fits.any(1)).tolist():
            said = int(rows[index, 0])
            score = scores[index]
            box = rows[[index], 1:]
            is_near = is_same_class[index] & is_open & (overlaps[index] > _NEAR)
            candidates = overlaps[index] * (is_near | (overlaps[index] > _SAME_OBJECT))
            if not candidates.any():
                repeated = iou(box, rows[:index, 1:]).max(initial=0)  # it may be a second box on one object
                self._suspects.append(Suspect(score * (1 - repeated), "missing", picture, said, score, box))
                continue
            nearest = candidates.argmax()
            if not is_listed[nearest]:
                is_listed[nearest] = True
                labelled = int(truth[nearest, 0])
                fault = "box" if labelled == said else "class"
                doubt = score - support[nearest]
                self._suspects.append(Suspect(doubt, fault, picture, said, score, box, labelled, truth[[nearest], 1:]))
        seen = ((overlaps > _NEAR) * is_same_class * scores[:, None]).max(0, initial=0)
        for index, label in enumerate(truth[:, 0].astype(int).tolist()):
            for group in _groups(label, truth[index, 1:]):
                self._support[group].append(support[index])
            if is_open[index] and not is_listed[index]:
                unseen = Suspect(0, "nothing", picture, label, seen[index], labelled=label, label=truth[[index], 1:])
                self._unseen.append(unseen)

    def _count(self, rows: Floats, truth: Floats) -> None:
        """Pair the detections with labels. The best choose first: in their own class, and then in others.

        In its own class a detection gets no second choice, so the right ones are the true positives of AP.
        """
        overlaps = self._overlapping(rows, truth)
        in_own_class = overlaps * _same_class(rows, truth)
        is_first_choice = np.arange(len(truth)) == np.argsort(-in_own_class, kind="stable")[:, :1]
        labelled = np.full(len(rows), BACKGROUND)  # the class of the label that each detection takes
        is_free = np.ones(len(truth), bool)
        for candidates in (in_own_class * is_first_choice, overlaps - in_own_class):
            for index in np.flatnonzero((labelled == BACKGROUND) & candidates.any(1)):
                choices = candidates[index] * is_free
                if choices.any():
                    labelled[index] = truth[choices.argmax(), 0]
                    is_free[choices.argmax()] = False
        self.confusions.update(zip(labelled.tolist(), rows[:, 0].astype(int).tolist(), strict=True))
        self.confusions.update((int(label), BACKGROUND) for label in truth[is_free, 0])

    def _touches_own_class(self, rows: Floats, others: Floats) -> NDArray[np.bool_]:
        return np.any(self._overlapping(rows, others) * _same_class(rows, others), axis=1)

    def _overlapping(self, rows: Floats, others: Floats) -> Floats:
        """The IoU of each pair, or 0 where it is not above the threshold."""
        overlaps = iou(rows[:, None, 1:], others[:, 1:])
        return np.where(overlaps > self._iou_thresh, overlaps, 0)


def _same_class(rows: Floats, others: Floats) -> NDArray[np.bool_]:
    return np.equal(rows[:, :1], others[:, 0])


def _groups(label: int, box: Floats) -> tuple[object, object]:
    """The two groups that a label is compared with: its class, and the boxes whose area has the same power of 2."""
    return label, ("size", int(np.frexp(box[2] * box[3])[1]))


def write_report(path: Path, subject: Values, result: Evaluation, rankings: list[Ranking], mistakes: Mistakes) -> None:
    """A detector's page. `subject` has the `model`, and the pictures that it was scored on as `listed`."""
    overall = Curves.of_all(rankings)
    rows = [
        {"name": name, "score": ap, "count": each.truths, "curves": Curves(each)}
        for name, ap, each in zip(result.names, result.ap, rankings, strict=True)
        if each.truths
    ]
    own = [f"{row['name']}={row['curves'].threshold:g}" for row in rows[:_MOST_CLASSES] if row["curves"].best_f1]
    flags = command_line("--thresh", overall.threshold, *(word for each in own for word in ("--class-thresh", each)))
    shared = _shared(result, mistakes, rows, can_judge=overall.best_f1 >= _LEAST_SKILL)
    curves = {"overall": overall, "flags": flags, "recalls": RECALLS, "thresholds": THRESHOLDS}
    write_page(path, "map.html", **subject, **shared, **curves)


def write_classifier_report(path: Path, subject: Values, result: Accuracy, mistakes: Mistakes) -> None:
    shares = result.by_class
    rows = [
        {"name": result.names[label], "score": shares[label], "count": count}
        for label, count in sorted(Counter(result.labels).items())
    ]
    chance = 1 / len(result.names)
    can_judge = float(np.nanmean(shares)) >= chance + _LEAST_SKILL * (1 - chance)
    write_page(path, "map.html", **subject, **_shared(result, mistakes, rows, can_judge))


def _shared(result: Evaluation | Accuracy, mistakes: Mistakes, rows: list[Values], can_judge: bool) -> Values:
    """What the two pages share. `rows` has each labelled class's name, score and count."""
    is_detector = isinstance(result, Evaluation)
    suspects = [each for each in mistakes.suspects() if can_judge and each.doubt > _LEAST_DOUBT]
    worst = _worst(suspects)
    files = [each.picture for each in worst]
    folder = os.path.dirname(files[0]) if len(set(map(os.path.dirname, files))) == 1 else ""
    confused = [(pair, count) for pair, count in mistakes.confusions.most_common() if 0 <= min(pair) < max(pair)]
    return {
        "result": result,
        "is_detector": is_detector,
        "pictures": mistakes.pictures,
        "classes": sorted(rows, key=lambda row: row["score"])[:_MOST_CLASSES],
        "labelled_classes": len(rows),
        "confusions": confused[:10],
        **_matrix(mistakes.confusions, result.names, is_detector),
        "can_judge": can_judge,
        "suspects": len(suspects),
        "folder": folder,
        "shown": _figures(worst, result.names, folder),
    }


def _matrix(confusions: Counter[tuple[int, int]], names: Sequence[str], has_background: bool) -> Values:
    """The counts of the commonest classes, their names, and how many classes are left out."""
    totals = Counter[int]()
    for pair, count in confusions.items():
        totals.update({label: count for label in pair if label != BACKGROUND})
    labels = sorted(label for label, _ in totals.most_common(_MOST_IN_MATRIX))
    rarer = len(totals) - len(labels)
    if has_background:
        labels.append(BACKGROUND)
    counts = [[confusions[truth, said] for said in labels] for truth in labels]
    headings = ["background" if label == BACKGROUND else names[label] for label in labels]
    return {"matrix": counts, "headings": headings, "rarer": rarer}


def _worst(suspects: Sequence[Suspect]) -> list[Suspect]:
    """The most doubtful, but few of each picture, or one that was never labelled would fill the list."""
    taken = Counter[str]()
    worst = []
    for suspect in sorted(suspects, key=lambda each: -each.doubt):
        taken[suspect.picture] += 1
        if taken[suspect.picture] <= _MOST_OF_A_PICTURE:
            worst.append(suspect)
    return worst[:_MOST_SUSPECTS]


def _figures(suspects: Sequence[Suspect], names: Sequence[str], folder: str) -> list[Figure]:
    """A figure for each suspect whose picture can still be read. Each picture is decoded once."""
    figures = {}
    for picture in {each.picture for each in suspects}:
        with suppress(DarknetError):
            image = read_pixels(picture, 3)
            for place, each in enumerate(suspects):
                if each.picture == picture:
                    figures[place] = _cut_out(image, each, names, picture.removeprefix(folder + os.sep))
    return [figure for _, figure in sorted(figures.items()) if figure]


def _cut_out(image: Pixels, suspect: Suspect, names: Sequence[str], file: str) -> Figure | None:
    """The suspect's boxes with some of their surroundings. A classifier's picture has no boxes, and stays whole."""
    fault = _FAULTS[suspect.fault].format(
        labelled=f"“{names[suspect.labelled]}”", said=f"“{names[suspect.said]}”", score=suspect.score
    )
    size = np.array(image.shape[1::-1])
    start = np.zeros(2, int)
    extent = size
    corners = as_xyxy(np.vstack([suspect.label, suspect.detection])).clip(0, 1).reshape(-1, 2) * size
    if len(corners):
        extent = np.minimum(int(1.5 * np.ptp(corners, axis=0).max()) + 64, size)
        start = ((corners.min(0) + corners.max(0) - extent) / 2).clip(0, size - extent).astype(int)
    groups = [
        Boxes(kind, (boxes * np.tile(size, 2) - [*start, 0, 0]) / np.tile(extent, 2))
        for kind, boxes in (("label", suspect.label), ("marked", suspect.detection))
    ]
    cut = image[start[1] :, start[0] :][: extent[1], : extent[0]]
    return figure_of(cut, f"{fault}\n{file}", groups, _PIXELS)
