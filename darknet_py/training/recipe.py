"""What a run starts with: the user's cfg with the options written over its [net], and the network's first values."""

import math
import os
from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import zip_longest
from typing import Any

from ..base.errors import DarknetError, Report, log, muting, option, some_of, warn
from ..base.files import Text
from ..data.dataset import DarknetDataset
from ..formats.cfg import CfgSource, read_sections
from ..formats.keys import keys_of, read_keys, suggest
from ..model.classes import Names, class_names, read_given_names
from ..model.graph import Graph
from ..model.model import Model
from ..model.transfer import backbone_length, old_numbers, with_classes
from ..model.weights import Arrays, RandomWeights, WeightsFile
from ..network.load import NetworkWeights, build_partly, unwrapped
from ..network.network import Network
from ..sections.net import NetOptions
from .options import TrainingOptions

_SHAPE_KEYS = {"channels", "inputs"}


def with_options(graph: Graph, options: TrainingOptions, count_pictures: Callable[[], int]) -> Graph:
    """The graph with the options in place of the keys that they stand for. An option of its own wins over `set`."""
    flags: dict[str, Any] = {key: getattr(options, key) for key in ("max_batches", "batch", "subdivisions")}
    flags["learning_rate"] = options.lr
    chosen = _read(options.net_keys) | {key: value for key, value in flags.items() if value}
    net = replace(graph.net, **chosen)
    size = options.size or (chosen.get("width", graph.size[0]), chosen.get("height", graph.size[1]))
    if options.crop and not graph.box_heads:
        raise DarknetError(f"{option('crop')} is for detectors; a classifier's cfg has min_crop and max_crop")
    if options.epochs:
        samples = count_pictures() * math.prod(size) / math.prod(options.crop or size)
        updates = math.ceil(options.epochs * samples / net.batch_size)
        net = replace(net, **scaled_schedule(graph.net, updates) | chosen)
        net = replace(net, max_batches=updates)
    graph = graph.resized(size)
    net = replace(net, width=graph.net.width, height=graph.net.height)  # the graph has the size, and these the cfg's
    return replace(graph, net=net, frozen=_frozen_layers(graph, options))


def with_shared_batch(graph: Graph, processes: int) -> Graph:
    """Keep the batch, and raise `subdivisions` if need be until every process has equally many mini-batches.

    The processes share out the mini-batches of each update, so the batch and the learning rate stay those of the cfg.
    """
    net = graph.net
    divisors = (count for count in range(net.subdivisions, net.batch_size + 1) if net.batch_size % count == 0)
    subdivisions = next((count for count in divisors if count % processes == 0), None)
    if subdivisions is None:
        raise DarknetError(f"batch={net.batch_size} cannot be shared by {processes} processes; make it a multiple")
    if subdivisions != net.subdivisions:
        warn(f"subdivisions={subdivisions} is used, so that each of the {processes} processes has a share")
    return replace(graph, net=replace(net, batch=net.batch_size, subdivisions=subdivisions))


def _read(texts: dict[str, str]) -> dict[str, Any]:
    """The values of `set`, read as a cfg's are. What would be a warning in a cfg is an error here."""
    keys = keys_of(NetOptions)
    for name in texts:
        if name not in keys or name in _SHAPE_KEYS:
            hint = suggest(name, keys.keys() - _SHAPE_KEYS) or "; for any other, edit the cfg"
            allowed = "the keys of [net] that leave the layers as they are"
            raise DarknetError(f"{option('set')} takes {allowed}, not {name}{hint}")
    lines = ["[net]", *(f"{keys[name].name}={value}" for name, value in texts.items())]
    report = Report()
    [section] = read_sections(CfgSource(option("set"), Text(lines, "utf-8"), None), report)
    net = read_keys(NetOptions, section, report)
    if report.problems:
        raise DarknetError(f"{option('set')} {report.problems[0].message}")
    return {keys[name].field: getattr(net, keys[name].field) for name in texts}


def scaled_schedule(net: NetOptions, updates: int) -> dict[str, Any]:
    """The keys that count updates, for a run of this length, so that the learning rate keeps its shape."""
    if net.max_batches < 1:
        return {}
    factor = updates / net.max_batches
    scaled: dict[str, Any] = {
        "burn_in": round(net.burn_in * factor),
        "steps": tuple(round(step * factor) for step in net.steps),
    }
    if net.policy in ("step", "sigmoid"):
        scaled["step"] = max(round(net.step * factor), 1)
    if net.policy == "sigmoid":
        scaled["gamma"] = net.gamma / factor
    if net.policy == "exp" and 0 < net.gamma <= 1:
        scaled["gamma"] = net.gamma ** (1 / factor)
    if net.sgdr_cycle:
        scaled["sgdr_cycle"] = max(round(net.sgdr_cycle * factor), 1)
    return scaled


def _frozen_layers(graph: Graph, options: TrainingOptions) -> int:
    count = backbone_length(graph) if options.freeze == "backbone" else options.freeze or 0
    last = max((node.index for node in graph.nodes if node.params), default=0)
    if count > last:
        reason = f"layer {last} is the last with weights"
        raise DarknetError(f"{option('freeze', count)} would leave nothing to learn, as {reason}")
    return count


def starting_network(model: Model, options: TrainingOptions, dataset: DarknetDataset) -> Network:
    """Build the network from a full weights file, a backbone, weights for another class count, a network or nothing.

    Whatever the weights do not cover takes Darknet's initial values, in which a variance is 0
    (make_convolutional_layer).
    """
    graph, weights = model.graph, model.weights
    if options.old_names is not None:
        with muting():  # the data set is read later, and says what there is to say
            names = class_names(dataset.names(), graph, None)
        network = _built(model, _by_name(model, options.old_names, names), seen=0)
    elif isinstance(weights, NetworkWeights):
        network = weights.copy_for(graph).cpu()
    else:
        network = _built(model, *weights.to_train_from(graph))
    if not isinstance(options.model, str | os.PathLike | None):  # what the user froze in their own network stays frozen
        for name, tensor in unwrapped(options.model).named_parameters():
            if not tensor.requires_grad:
                network.get_parameter(name).requires_grad_(False)
    return network


def _built(model: Model, layers: Iterable[Arrays], seen: int) -> Network:
    graph = model.graph
    layers = list(layers)
    for node, arrays in zip_longest(graph.nodes[: graph.frozen], layers[: graph.frozen]):
        if node.stored_params and not arrays:
            advice = "give weights that cover the frozen layers"
            raise DarknetError(f"{node} would keep its random values for good; {advice}")
    return build_partly(graph, model.weights.path, layers, seen, variance=0)


def _by_name(model: Model, old_names: Names, names: list[str]) -> Iterable[Arrays]:
    """The model's arrays, in which each class that the weights know keeps its outputs."""
    graph, weights = model.graph, model.weights
    report = Report()
    old, origin = read_given_names(old_names, report)
    report.raise_or_warn()
    if isinstance(weights, RandomWeights):
        raise DarknetError(f"{option('old_names')} names the classes of WEIGHTS, so give those")
    count = weights.classes_that_fit(graph) if isinstance(weights, WeightsFile) else graph.classes
    if count != len(old):
        known = f"was trained for {count} classes" if count else "does not hold this cfg's heads"
        raise DarknetError(f"{origin} has {len(old)} names, but {weights.path} {known}")
    sources = old_numbers(names, old)
    if new := [name for name, source in zip(names, sources, strict=True) if source is None]:
        log.info("%d of the %d classes are new to the weights: %s", len(new), len(names), some_of(new))
    layers = (
        weights.layers(graph, count) if isinstance(weights, WeightsFile) else weights.frozen().complete_layers(graph)
    )
    return with_classes(graph, layers, count, sources)
