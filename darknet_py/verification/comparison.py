"""Comparing our network with what C computed for one picture, and searching for the known causes of a difference."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ..base.precisions import PRECISIONS
from ..base.types import Fit, Pixels
from ..media.resize import fitted, without_letterbox
from ..network.network import Network, decode
from ..ops.nms import non_max_suppression
from .c_darknet import NMS, TOP
from .matching import Match, Results, match
from .quirks import QUIRKS, AnyLayer, Quirk
from .recording import INPUT, Observation, ResultRows

LAYER_TOLERANCE = 1e-3  # as a share of the root mean square (rms) of C's output

_MIN_THRESH = 0.1
_MAX_CANDIDATES = 300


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
                closest, causes = trial, [*causes, *added]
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
        if (theirs := observed.layers.get(index)) is None:
            return ours
        errors[index] = theirs.error(ours.cpu().numpy())
        is_replaceable = errors[index] > LAYER_TOLERANCE and len(theirs.values) == ours.numel()
        return torch.tensor(theirs.values, device=ours.device).view(ours.shape) if is_replaceable else ours

    outputs = {INPUT: checked(INPUT, torch.from_numpy(x).permute(2, 0, 1)[None].contiguous())}
    for node, layer in zip(graph.nodes, layers, strict=True):
        output = layer(*(outputs[source] for source in node.sources))
        outputs[node.index] = output if node.spec.has_no_output else checked(node.index, output)
    found = _results(network, layers, [outputs[index] for index in graph.outputs], observed, fit)
    return Comparison(errors, found.kept, match_results(found, observed.found, observed, "fp32"))


def match_results(ours: Results, theirs: ResultRows | None, observed: Observation, precision: str) -> Match | None:
    """Match our results with `theirs`, if there are any, within the tolerance of this precision."""
    if theirs is None:
        return None
    return match(ours, theirs, observed.thresh, PRECISIONS[precision].detections + observed.rounding)


@torch.no_grad()
def comparison_thresh(network: Network, pixels: Pixels, fit: Fit) -> float:
    """Choose the score threshold for a picture. For a classifier it is the best score that misses the top five.

    A detector's is low, so that there is much to compare, yet high enough that untrained weights do not flood C's NMS.
    """
    if not network.graph.heads:
        return 0
    decoded = network.decode(network(torch.from_numpy(fitted(pixels, network.size, fit)).permute(2, 0, 1)[None]))
    scores = (decoded[1] if isinstance(decoded, tuple) else decoded).flatten().sort(descending=True).values
    if not network.graph.box_heads:
        return float(scores[TOP]) if len(scores) > TOP else 0
    return max(_MIN_THRESH, float(scores[_MAX_CANDIDATES]) if len(scores) > _MAX_CANDIDATES else 0)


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
        return ranked_rows(np.argsort(-scores)[:TOP], np.sort(scores)[::-1][:TOP])
    boxes, scores, objectness = decoded
    scores = scores * (objectness > observed.thresh) if graph.needs_objectness else scores
    height, width = observed.pixels.shape[:2]
    relative = without_letterbox(boxes, (width, height), graph.size) if fit == "letterbox" else boxes
    exponent = heads[-1].spec.nms_rule.exponent
    with np.errstate(all="ignore"):
        kept = non_max_suppression(relative, scores, observed.thresh, NMS, exponent)
    return Results.of(relative, scores, kept, observed.thresh, exponent)


def ranked_rows(classes: np.ndarray, scores: np.ndarray) -> Results:
    """A classifier's top classes as results, with NaN for the boxes."""
    rows = np.column_stack([classes, scores, np.full((len(classes), 4), np.nan)])
    return Results(rows, rows[:0])
