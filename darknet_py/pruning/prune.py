"""`prune`: from the user's files and options to a smaller cfg and weights."""

import logging
import math
import os
from collections.abc import Iterable, Sequence
from numbers import Real

import torch

from ..base.errors import DarknetError, Report, warn
from ..base.memory import SMALLER_SIZE, explaining_lack_of_memory
from ..data.dataset import DatasetReader
from ..data.unlabelled import open_pictures
from ..formats.files import StrPath
from ..formats.inputs import recording_inputs
from ..model.class_choice import ClassKey, class_numbers, typed_class_numbers
from ..model.class_names import Names, are_numbers
from ..model.model import Model
from ..network.in_memory import NetworkWeights
from ..network.load import build
from ..network.network import Network
from ..network.resolve import ModelArgument, resolve_model
from ..training.teacher import can_teach
from .channels import pruned_by_loss, slimmed
from .classes import with_only_classes
from .examples import Examples, has_labels
from .figures import Pruning, forward_ms
from .labels import for_classes
from .outputs import Outputs

_log = logging.getLogger("darknet_py")


@recording_inputs()
def prune(
    model: ModelArgument,
    weights: StrPath | None = None,
    *,
    out: StrPath,
    keep_flops: float | None = None,
    classes: Iterable[ClassKey] | None = None,
    data: StrPath | None = None,
    names: Names | None = None,
    force: bool = False,
    pixels: str = "auto",
) -> Pruning:
    """Write a smaller model as `out` with .cfg, .weights and .names. The options are those of `darknet-py prune`."""
    if keep_flops is None and classes is None:
        raise DarknetError("say what to keep, with --keep-flops, --classes or both")
    if keep_flops is not None and not (isinstance(keep_flops, Real) and 0 < keep_flops < 1):
        raise DarknetError(f"keep_flops must be a share between 0 and 1, such as 0.3, not {keep_flops!r}")
    whole = _open(model, weights)
    dataset = None if data is None else open_pictures(data, Report(), model)
    all_names = _names_of(whole, names, dataset)
    kept = _kept_classes(classes, all_names)
    kept_names = [all_names[number] for number in kept]
    outputs = Outputs.of(out, [model, weights, names], force)
    is_labelled = dataset is not None and has_labels(dataset, whole.graph)
    renumbered = for_classes(dataset, all_names, kept) if dataset and is_labelled and whole.graph.box_heads else dataset
    if renumbered:
        renumbered.pixels = pixels

    job = f"pruning {whole.graph.at_its_size}"
    with torch.random.fork_rng([]), torch.inference_mode(False), explaining_lack_of_memory(job, SMALLER_SIZE):
        network = build(whole) if classes is None else with_only_classes(build(whole), kept)
        with_all_channels = _as_model(network)
        examples = None if renumbered is None else Examples(renumbered, with_all_channels, kept_names)
        if keep_flops is not None:
            network = _with_fewer_channels(network, keep_flops, whole.graph.flops, examples)
        models = whole, _as_model(network)
        scores = [examples.score(each) for each in (with_all_channels, models[1])] if examples else []
        ms = forward_ms(models)

    files = [each for each in (model, weights) if isinstance(each, str | os.PathLike)]
    teacher = files if classes is None and can_teach(whole.graph) else []
    return Pruning(
        files=outputs.write(network, None if are_numbers(all_names) else kept_names),
        layers=tuple(len(each.graph.nodes) for each in models),
        parameters=tuple(sum(param.size for node in each.graph.nodes for param in node.params) for each in models),
        bflops=tuple(each.graph.flops / 1e9 for each in models),
        ms=ms,
        score=tuple(score for score in scores if score is not None) or None,
        _score_name="mAP@0.5" if whole.graph.box_heads else "accuracy",
        _advice=outputs.advice(data, is_labelled and renumbered is dataset, teacher) if keep_flops else "",
    )


def _open(model: ModelArgument, weights: StrPath | None) -> Model:
    opened = resolve_model(model, weights, None)
    if not opened.graph.heads:
        raise DarknetError(f"{opened.graph.file} has no head, so there is no telling what must be kept")
    if alteration := opened.weights.alteration:
        raise DarknetError(f"{alteration}, which no cfg could say; prune the network before changing it")
    return opened


def _names_of(model: Model, given: Names | None, dataset: DatasetReader | None) -> list[str]:
    """The model's own names. If it has none, the data set's, if those are as many."""
    names = model.names(given)
    listed = dataset.listed_names() if dataset and given is None else []
    return listed if are_numbers(names) and len(listed) == len(names) else names


def _kept_classes(classes: Iterable[ClassKey] | None, names: Sequence[str]) -> Sequence[int]:
    if classes is None:
        return range(len(names))
    return typed_class_numbers([classes], names) if isinstance(classes, str) else class_numbers(classes, names)


def _as_model(network: Network) -> Model:
    return Model(network.graph, NetworkWeights(network))


def _with_fewer_channels(network: Network, share: float, full: int, examples: Examples | None) -> Network:
    """Ranking by scale is quick, so it also finds out first whether so little can remain."""
    graph, smaller = network.graph, slimmed(network, share * full)
    if smaller.graph.flops > share * full:
        least = math.ceil(1000 * smaller.graph.flops / full) / 1000
        limit = f"can be pruned to {least:g} of its BFLOPs at the least" if least < 1 else "has no channel that can go"
        raise DarknetError(f"{graph.file} {limit}")
    if frozen := graph.frozen_layer_count:
        warn(
            f"{graph.nodes[frozen]} has stopbackward=1; delete that from the new cfg, or the layers before cannot heal"
        )
    if examples:
        return pruned_by_loss(network, share * full, examples)
    _log.info("channels are ranked by their scales. With --data, which may be a folder of pictures, far less is lost")
    return smaller
