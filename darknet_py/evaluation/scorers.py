"""Runs a model over a data set's validation pictures, and scores it: by average precision, accuracy or recall.

A scorer reads the pictures' labels once, and then scores any number of networks of one cfg, as training does.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..base.boxes import iou, non_max_suppression
from ..base.process_group import current_group
from ..base.types import Device, Floats, Indices
from ..data.dataset import DarknetDataset, LabelledPictures, read_validation
from ..engines.spec import InferenceOptions
from ..formats.cfg import Tree
from ..model.classes import Names
from ..model.graph import Graph
from ..model.model import Model
from ..predict.options import DetectionOptions
from ..predict.pipeline import ClassificationPipeline, DetectionPipeline, Pipeline
from ..predict.results import Classifications, Detections, in_c_order, relative_boxes, survivors_of, without_pixels
from .average_precision import AveragePrecision

OnPicture = Callable[[Any, int], object]  # called with each picture's result and the total number of pictures

_MAP_THRESH = 0.005  # C detects with this threshold, whatever -thresh says (validate_detector_map)
_RECALL_THRESH = 0.001  # these three are fixed in C too (validate_detector_recall)
_RECALL_NMS = 0.4
_RECALL_IOU = 0.5


class Scored(NamedTuple):
    """One picture's detections beside its labels, which are (n, 5) rows of a class and a relative box."""

    picture: str
    found: Detections
    labels: Indices  # the class of each detection, as the labels number it
    truth: Floats
    difficult: Floats


class DetectionScorer:
    """Scores a detector by average precision. `classes` has the network's class for each class of the labels."""

    def __init__(self, dataset: DarknetDataset, graph: Graph, *, check_pictures: bool) -> None:
        map_in_cfg = graph.box_heads[-1].spec.map
        self.class_map = dataset.class_map(graph.classes) or (map_in_cfg.classes if map_in_cfg else None)
        self.classes = list(self.class_map or range(graph.classes))
        self._valid, self._difficult = read_validation(dataset, len(self.classes), check_pictures=check_pictures)
        self.pictures = self._valid.pictures

    def pipeline(self, model: Model, names: Names | None, inference: InferenceOptions) -> DetectionPipeline:
        """A pipeline that detects as C does for scoring: with a low threshold, so that the whole curve is seen."""
        detection = DetectionOptions(thresh=_MAP_THRESH, scored_classes=tuple(self.class_map or ()))
        return DetectionPipeline(model, names, inference, detection)

    def accumulate(
        self, detector: DetectionPipeline, watch: OnPicture | None, others: Sequence[Callable[[Scored], object]] = ()
    ) -> AveragePrecision:
        """Detect in every picture, and match the detections to the labels. The `others` are given each picture too."""
        names = detector.names
        accumulator = AveragePrecision([names[index] for index in self.classes])
        label_of = np.full(len(names), -1)  # the labels' class for each of the network's, or -1 if it has none
        label_of[self.classes] = range(len(self.classes))
        for index, found in enumerate(_results(detector, self.pictures, watch)):
            listed = in_c_order(found[label_of[found.class_id] >= 0])
            truth = self._valid.labels(index)
            truth = truth[truth[:, 1:].any(1)]  # without the labels that have a class and no box
            scored = Scored(self.pictures[index], listed, label_of[listed.class_id], truth, self._difficult[index])
            accumulator.add(relative_boxes(listed), scored.labels, listed.score, truth, scored.difficult)
            for add in others:
                add(scored)
        return accumulator


@dataclass(frozen=True)
class Accuracy:
    """What `evaluate` measured for a classifier. `ranks` is the place of each picture's true class, from 0."""

    ranks: NDArray[np.int64]
    k: int
    names: Sequence[str] = ()
    labels: Sequence[int] = field(default=(), repr=False)  # each picture's true class

    @classmethod
    def of(
        cls, rankings: Iterable[Indices], classes: Iterable[int], k: int, tree: Tree | None, names: Sequence[str] = ()
    ) -> "Accuracy":
        """Find each picture's true class in its ranking, which lists the classes best first."""
        labels = [int(label) for label in classes]
        ranks = []
        for ranking, label in zip(rankings, labels, strict=True):
            competitors = ranking[_competes(ranking, label, tree)]
            ranks.append(np.flatnonzero(competitors == label)[0])
        return cls(np.array(ranks, np.int64), k, list(names), labels)

    @property
    def top1(self) -> float:
        """The share of the pictures whose true class came first."""
        return float((self.ranks == 0).mean())

    @property
    def top_k(self) -> float:
        """The share of the pictures whose true class was among the first `k`."""
        return float((self.ranks < self.k).mean())

    @property
    def by_class(self) -> NDArray[np.float64]:
        """Each class's `top1`, which is NaN for a class that has no picture."""
        labels = np.array(self.labels, int)
        pictures = np.bincount(labels, minlength=len(self.names))
        right = np.bincount(labels[self.ranks[: len(labels)] == 0], minlength=len(pictures))
        return right / np.where(pictures, pictures, np.nan)

    def __str__(self) -> str:
        """The last line of C's `classifier valid`."""
        return f"{len(self.ranks) - 1}: top 1: {self.top1:f}, top {self.k}: {self.top_k:f}"


def _competes(ranking: Indices, label: int, tree: Tree | None) -> NDArray[np.bool_]:
    """In a WordTree only the leaves compete with the true class, since a parent is never less likely than its child."""
    return ~np.isin(ranking, tree.parents if tree else []) | np.equal(ranking, label)


class ClassificationScorer:
    """Scores a classifier by its top-1 and top-k accuracy (validate_classifier_single)."""

    def __init__(self, dataset: DarknetDataset, graph: Graph, *, check_pictures: bool) -> None:
        self._valid = dataset.read_classes(dataset.scored_split, graph.classes, check_pictures=check_pictures)
        self._k = min(dataset.settings.number("top", 1), graph.classes)
        self._tree = graph.word_tree

    def __call__(
        self,
        classifier: ClassificationPipeline,
        watch: OnPicture | None = None,
        add: Callable[[str, int, Classifications], object] | None = None,
    ) -> Accuracy:
        """`add` is given each picture, its true class, and the classes that compete for it."""
        pictures = self._valid.pictures
        labels = self._valid.rows[:, 0].astype(int).tolist()

        def rankings() -> Iterator[Indices]:
            for picture, label, ranked in zip(pictures, labels, _results(classifier, pictures, watch), strict=True):
                if add:
                    add(picture, label, ranked[_competes(ranked.class_id, label, self._tree)])
                yield ranked.class_id

        return Accuracy.of(rankings(), labels, self._k, self._tree, classifier.names)


class Scorer:
    """Gives the one figure that training and pruning go by: a detector's mAP, or a classifier's top-k accuracy."""

    def __init__(self, dataset: DarknetDataset, graph: Graph, names: list[str], device: Device | None = None) -> None:
        kind = DetectionScorer if graph.box_heads else ClassificationScorer
        self._scorer = kind(dataset, graph, check_pictures=True)
        self._names = names
        self._inference = InferenceOptions(device=device, pixels=dataset.pixels)
        numbers = self._scorer.classes if isinstance(self._scorer, DetectionScorer) else []
        self.classes = [names[number] for number in numbers]  # those that have an AP

    def score(
        self, model: Model, iou_thresh: float = 0.5, like_c: bool = False
    ) -> tuple[float, tuple[float, ...] | None]:
        """The figure, and a detector's AP for each class, which is NaN for one that has no label."""
        if isinstance(self._scorer, ClassificationScorer):
            return self._scorer(ClassificationPipeline(model, self._names, self._inference)).top_k, None
        detector = self._scorer.pipeline(model, self._names, self._inference)
        result = self._scorer.accumulate(detector, None).result([iou_thresh], points=0, thresh=0.25)
        if like_c and result.darknet:
            result = result.darknet
        ap = [math.nan if number in result.unlabelled else ap for number, ap in enumerate(result.ap.tolist())]
        return result.map, tuple(ap)


def recall_lines(model: Model, labelled: LabelledPictures, inference: InferenceOptions) -> Iterator[str]:
    """The line that C's `detector recall` prints after each picture, with the totals so far (validate_detector_recall).

    A truth is found by any proposal, whatever its class. A proposal is a box that survives NMS by its objectness alone.
    """
    pipeline = DetectionPipeline(model, None, inference, DetectionOptions(thresh=_RECALL_THRESH, nms=0))
    proposals = truths = hits = 0
    iou_sum = 0.0  # of each truth with its best proposal
    for index, found in enumerate(pipeline.stream_pictures(labelled.pictures)):
        boxes, _, objectness = survivors_of(found).candidates
        kept, _ = non_max_suppression(boxes, objectness[:, None], _RECALL_THRESH, _RECALL_NMS, None)
        best = iou(labelled.labels(index)[:, None, 1:], boxes[kept]).max(1, initial=0)
        proposals += len(kept)
        truths += len(best)
        hits += int((best > _RECALL_IOU).sum())
        iou_sum += float(best.sum())
        shares = f"IOU: {iou_sum / max(truths, 1):.2%}\tRecall:{hits / max(truths, 1):.2%}"
        yield f"{index:5} {hits:5} {truths:5}\tRPs/Img: {proposals / (index + 1):.2f}\t{shares}"


def _results(pipeline: Pipeline[Any], pictures: Sequence[str], watch: OnPicture | None) -> Iterator[Any]:
    """The pipeline's result for each picture, which `watch` sees first."""
    group = current_group()
    results = pipeline.stream_pictures(group.share(pictures))
    for result in results if group.world_size == 1 else group.in_order(map(without_pixels, results)):
        if watch:
            watch(result, len(pictures))
        yield result
