"""The network that a run starts from."""

import logging
from collections.abc import Callable, Iterable

from ..base.errors import DarknetError, Report, muting, warn
from ..model.changed_classes import with_classes
from ..model.class_names import Names, class_names, read_given_names
from ..model.model import Model
from ..model.weights import Arrays, RandomWeights
from ..model.weights_file import WeightsFile
from ..network.in_memory import NetworkWeights
from ..network.load import build_partly
from ..network.network import Network

_log = logging.getLogger("darknet_py")


def starting_network(model: Model, old_names: Names | None, new_names: Callable[[], Names | None]) -> Network:
    """Build the network from a full weights file, a backbone, weights for another class count, a network or nothing.

    Whatever the weights do not cover takes Darknet's initial values, in which a variance is 0
    (make_convolutional_layer).
    """
    graph, weights = model.graph, model.weights
    _require_values_to_freeze(model)
    if old_names is not None:
        with muting(True):  # the data set is read later, and says what there is to say
            names = class_names(new_names(), graph, None)
        return build_partly(graph, weights.path, _by_name(model, old_names, names), seen=0, variance=0)
    if isinstance(weights, NetworkWeights):
        return weights.copy_for(graph).cpu()
    return build_partly(graph, weights.path, *weights.to_train_from(graph), variance=0)


def _require_values_to_freeze(model: Model) -> None:
    graph, weights = model.graph, model.weights
    covered = weights.layers_covered(graph) if isinstance(weights, WeightsFile) else None
    unloaded = graph.nodes[0 if isinstance(weights, RandomWeights) else covered or graph.frozen : graph.frozen]
    if node := next((node for node in unloaded if node.params), None):
        raise DarknetError(f"{node} would keep its random values for good; give weights that cover the frozen layers")


def _by_name(model: Model, old_names: Names, names: list[str]) -> Iterable[Arrays]:
    """The model's arrays, in which each class that the weights know keeps its outputs. Capitals do not count."""
    graph, weights = model.graph, model.weights
    old, origin = read_given_names(old_names, report := Report())
    report.raise_or_warn()
    if isinstance(weights, RandomWeights):
        raise DarknetError("--old-names names the classes of WEIGHTS, so give those")
    count = weights.classes_that_fit(graph) if isinstance(weights, WeightsFile) else graph.classes
    if count != len(old):
        known = f"was trained for {count} classes" if count else "does not hold this cfg's heads"
        raise DarknetError(f"{origin} has {len(old)} names, but {weights.path} {known}")
    numbers = {name.casefold(): number for number, name in reversed(list(enumerate(old)))}
    sources = [old.index(name) if name in old else numbers.get(name.casefold()) for name in names]
    if new := [name for name, source in zip(names, sources, strict=True) if source is None]:
        (warn if len(new) == len(names) else _log.info)(
            f"{len(new)} of the {len(names)} classes are not in {origin}, and start afresh: {', '.join(new[:10])}"
        )
    layers = (
        weights.layers(graph, count) if isinstance(weights, WeightsFile) else weights.frozen().checked_layers(graph)
    )
    return with_classes(graph, layers, count, sources)
