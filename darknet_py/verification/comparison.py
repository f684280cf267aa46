"""Comparing our network with what C computed for one picture, and searching for the known causes of a difference."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from ..base.boxes import distance_penalty, iou, non_max_suppression
from ..base.types import Fit, Floats, Indices, Pixels
from ..conversion.export import plain_decoding
from ..media.resize import fitted, without_letterbox
from ..network.network import Network, decode
from .c_darknet import NMS, TOP
from .quirks import QUIRKS, AnyLayer, Quirk
from .recording import INPUT, Observation, ResultRows

LAYER_TOLERANCE = 1e-3  # as a share of the root mean square (rms) of C's output

_MIN_THRESH = 0.1
_MAX_CANDIDATES = 300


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

    @classmethod
    def of_ranking(cls, classes: np.ndarray, scores: np.ndarray) -> Self:
        """From a classifier's classes, best first. Its boxes are NaN."""
        rows = np.column_stack([classes, scores, np.full((len(classes), 4), np.nan)])
        return cls(rows[:TOP], rows[:0])


@dataclass(frozen=True)
class Match:
    """How many results each side has, how many differ with no excuse, and the largest errors among those paired."""

    ours: int
    theirs: int
    unmatched: int
    score_error: float
    box_error: float

    def __str__(self) -> str:
        errors = f"largest error {self.score_error:.1e} in a score"
        errors += f" and {self.box_error:.1e} in a box" if self.box_error else ""  # some programs print no boxes
        return f"{self.ours} here and {self.theirs} in C, {self.unmatched} unmatched; {errors}"


@dataclass(frozen=True)
class Comparison:
    """How far our network is from C on one picture."""

    errors: dict[int, float]  # for each layer that C showed, the largest difference as a share of C's rms
    found: ResultRows  # our results
    results: Match | None  # how they match C's, if C gave any

    @property
    def diverging(self) -> list[int]:
        """The indices of the layers whose error is over the tolerance, in order."""
        return [index for index, error in self.errors.items() if error > LAYER_TOLERANCE]

    @property
    def agrees(self) -> bool:
        return not self.diverging and not (self.results and self.results.unmatched)

    def is_closer_than(self, other: "Comparison") -> bool:
        """Whether this is a real improvement on `other`.

        It is if only some of the other's diverging layers still diverge, or if the first of them has less than half of
        its error and no earlier one diverges. Where no layer diverges, it is if fewer results are unmatched.
        """
        if set(self.diverging) < set(other.diverging):
            return True
        if other.diverging:
            first = other.diverging[0]
            return min(self.diverging, default=first) >= first and self.errors[first] < other.errors[first] / 2
        if self.diverging or self.results is None or other.results is None:
            return False
        return self.results.unmatched < other.results.unmatched


def explain(network: Network, observed: Observation, fit: Fit) -> tuple[Comparison, Comparison, list[Quirk]]:
    """Switch on known quirks of C's fork, one after another, for as long as each brings our network closer to C.

    Gives the comparison with no quirks, the closest comparison, and the quirks that it took.
    """
    plain = closest = compare(network, observed, fit, [])
    causes: list[Quirk] = []
    sections = [node.section for node in network.graph.nodes]
    possible = [
        quirk
        for quirk in QUIRKS
        if observed.fork in quirk.forks and (quirk.fit or any(map(quirk.layer, network.layers, sections)))
    ]
    while not closest.agrees:
        untried = [quirk for quirk in possible if quirk not in causes]
        additions = [[quirk] for quirk in untried]
        if len(untried) > 1 and not observed.layers:
            additions.append(untried)  # with only results to go by, no quirk may help until all are on together
        for added in additions:
            trial = compare(network, observed, fit, [*causes, *added])
            if trial.is_closer_than(closest):
                closest = trial
                causes += added
                break
        else:
            break
    return plain, closest, causes


@torch.no_grad()
def compare(network: Network, observed: Observation, fit: Fit, quirks: Sequence[Quirk]) -> Comparison:
    """Run our network with these quirks on the observed picture, and measure each layer and the results against C's.

    After a layer that diverges, C's output is used in place of ours, so that later layers are judged on their own.
    """
    graph = network.graph
    errors = {}
    layers = list(network.layers)
    for quirk in quirks:
        layers = [quirk.layer(layer, node.section) or layer for layer, node in zip(layers, graph.nodes, strict=True)]
    fit = next((quirk.fit for quirk in quirks if quirk.fit), fit)
    x = fitted(observed.pixels, graph.size, fit)

    def checked(index: int, ours: Tensor) -> Tensor:
        theirs = observed.layers.get(index)
        if theirs is None:
            return ours
        errors[index] = theirs.error(ours.cpu().numpy())
        is_replaceable = errors[index] > LAYER_TOLERANCE and len(theirs.values) == ours.numel()
        return torch.tensor(theirs.values, device=ours.device).view(ours.shape) if is_replaceable else ours

    outputs = {INPUT: checked(INPUT, torch.from_numpy(x).permute(2, 0, 1)[None].contiguous())}
    for node, layer in zip(graph.nodes, layers, strict=True):
        output = layer(*(outputs[source] for source in node.sources))
        outputs[node.index] = output if node.spec.has_no_output else checked(node.index, output)
    found = _results(network, layers, [outputs[index] for index in graph.outputs], observed, fit)
    if observed.found is None:
        return Comparison(errors, found.kept, None)
    return Comparison(errors, found.kept, match(found, observed.found, observed.thresh, observed.tolerance("fp32")))


def comparison_thresh(network: Network, pixels: Pixels, fit: Fit) -> float:
    """Choose the score threshold for a picture. For a classifier it is the best score that misses the top five.

    A detector's is low, so that there is much to compare, yet high enough that untrained weights do not flood C's NMS.
    """
    if not network.graph.heads:
        return 0
    decoded = plain_decoding(network, pixels, fit)
    if not network.graph.box_heads:
        return _score_after(TOP, decoded[0])
    _, scores, objectness = decoded
    if network.graph.needs_objectness:  # it must pass the threshold too
        scores = np.minimum(scores, objectness)
    return max(_MIN_THRESH, _score_after(_MAX_CANDIDATES, scores))


def _score_after(count: int, scores: Floats) -> float:
    """The best score that is not among the `count` best, or 0 if there is none."""
    return float(np.sort(scores, axis=None)[-count - 1]) if scores.size > count else 0


def _results(
    network: Network, layers: list[AnyLayer], received: list[Tensor], observed: Observation, fit: Fit
) -> Results:
    """Decode what the heads received into a detector's boxes, before and after NMS, or a classifier's top classes."""
    graph = network.graph
    if not graph.heads:
        return Results(np.empty((0, 6)), np.empty((0, 6)))
    heads = [layers[head.index] for head in graph.heads]
    decoded = [part[0].numpy() for part in decode(heads, received, graph.size, as_c=True)]
    if not graph.box_heads:
        [scores] = decoded
        return Results.of_ranking(np.argsort(-scores), np.sort(scores)[::-1])
    boxes, scores, objectness = decoded
    scores = np.where(objectness > observed.thresh, scores, 0) if graph.needs_objectness else scores
    height, width = observed.pixels.shape[:2]
    relative = without_letterbox(boxes, (width, height), graph.size) if fit == "letterbox" else boxes
    exponent = heads[-1].spec.nms_rule.exponent
    with np.errstate(all="ignore"):
        kept = non_max_suppression(relative, scores, observed.thresh, NMS, exponent)
    return Results.of(relative, scores, kept, observed.thresh, exponent)


def match(ours: Results, theirs: ResultRows, thresh: float, tolerance: float) -> Match:
    """Pair each of C's results with a candidate of ours, where the class is the same and the rest within `tolerance`.

    The closest go first, and those that we kept before those that we suppressed. A result is unmatched if it has no
    partner and is clear of `thresh`, or if either side's NMS should have decided otherwise.

    The lists after NMS cannot simply be compared. Rounding may decide a tie or a threshold, and one close call changes
    which boxes are left to suppress others. So C's results are looked up among our boxes before NMS.
    """
    candidates = np.vstack([ours.kept, ours.suppressed])
    kept = len(ours.kept)
    with np.errstate(invalid="ignore"):
        differences = np.abs(candidates[:, None] - theirs)  # (ours, theirs, 6)
        box_gaps = np.nan_to_num(differences[..., 2:] / np.abs(theirs[:, 2:]).clip(min=1)).max(2)
    score_gaps = differences[..., 1]
    gaps = np.maximum(score_gaps, box_gaps)
    close = np.argwhere((differences[..., 0] == 0) & (gaps <= tolerance)).tolist()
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


def _nms_faults(
    candidates: ResultRows, chosen: list[int], thresh: float, tolerance: float, exponent: float | None
) -> int:
    """How many boxes are wrongly kept or missing, if NMS kept the `chosen` candidates, however close calls went.

    No two kept boxes may overlap too much, and each dropped box needs a kept one, no worse, that does.
    """
    kept = candidates[chosen]
    dropped = np.delete(candidates, chosen, axis=0)
    slack = 5 * tolerance  # an overlap moves further than the sides of its boxes do
    surplus = np.triu(_overlaps(kept, kept, exponent) > NMS + slack, 1).any(axis=0)
    is_no_worse = kept[:, 1] >= dropped[:, None, 1] - 2 * tolerance
    has_cause = (is_no_worse & (_overlaps(dropped, kept, exponent) > NMS - slack)).any(axis=1)
    missing = dropped[~has_cause].astype(np.float32)
    scores = np.where(missing[:, :1] == np.unique(missing[:, 0]), missing[:, 1:2], 0)
    rows, _ = non_max_suppression(missing[:, 2:], scores, thresh + tolerance, NMS, exponent)  # one for each object
    return int(surplus.sum()) + len(rows)


def _overlaps(first: ResultRows, second: ResultRows, exponent: float | None) -> Floats:
    """The overlap of each pair as NMS measures it. It is minus infinity for two classes, or boxes that lie apart."""
    a, b = first[:, None, 2:].astype(np.float32), second[:, 2:].astype(np.float32)
    with np.errstate(all="ignore"):
        shared = iou(a, b)
        overlaps = shared if exponent is None else shared - distance_penalty(a, b) ** exponent
    return np.where((first[:, None, 0] == second[:, 0]) & (shared > 0), overlaps, -np.inf)
