"""`prune`: from the user's files and options to a smaller cfg and weights, with figures for before and after."""

import math
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from numbers import Real
from pathlib import Path

import numpy as np
import torch

from ..base.errors import DarknetError, Report, command_line, log, option, warn
from ..base.files import StrPath, as_path, recording_inputs
from ..base.ledger import Outputs, Source
from ..base.limits import SMALLER_SIZE, explaining_lack_of_memory
from ..base.outputs import require_not_input
from ..conversion.export import plain_decoding
from ..data.dataset import DarknetDataset, open_pictures
from ..media.pictures import seeded_picture
from ..model.classes import ClassKey, Names, are_numbers, class_numbers
from ..model.graph import prediction_layers
from ..model.model import Model
from ..model.transfer import BASE_ANCHORS_KEY, old_rows
from ..network.load import NetworkWeights, build
from ..network.network import Network
from ..network.resolve import ModelArgument, model_files, resolve_model
from ..predict.bench import forward_ms
from ..training.task import can_teach
from .channels import pruned_by_loss, slimmed
from .examples import Examples, for_classes, has_labels
from .groups import arrays_of, rebuilt

_TIMED_SECONDS = 0.2
_SUFFIXES = (".cfg", ".weights", ".names")
# docs/pruning.md has the figures for this recipe.
_RECIPE = (
    "--epochs 30 --batch 8 --subdivisions 1 --lr 0.003 --set adam=1 --set decay=0 --set policy=sgdr --set burn_in=20"
)


@dataclass(frozen=True)
class Pruning:
    """What `prune` wrote. Each figure is a pair, for before and after. `score` needs labelled data."""

    files: tuple[Path, ...]
    layers: tuple[int, ...]
    parameters: tuple[int, ...]
    bflops: tuple[float, ...]
    ms: tuple[float, ...]
    score: tuple[float, ...] | None
    _score_name: str
    _advice: str

    def __str__(self) -> str:
        rows = [
            ("", "{}", ("before", "after")),
            ("layers", "{}", self.layers),
            ("parameters", "{:,}", self.parameters),
            ("BFLOPs", "{:.3f}", self.bflops),
            ("ms on this CPU", "{:.2f}", self.ms),
            (self._score_name, "{:.2%}", self.score),
        ]
        table = [
            f"{name:14}" + "".join(f"{form.format(each):>13}" for each in pair) for name, form, pair in rows if pair
        ]
        return "\n".join(filter(None, [*table, f"wrote {', '.join(map(str, self.files))}", self._advice]))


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
        raise DarknetError(f"say what to keep, with {option('keep_flops')}, {option('classes')} or both")
    if keep_flops is not None and not (isinstance(keep_flops, Real) and 0 < keep_flops < 1):
        raise DarknetError(f"{option('keep_flops')} must be a share between 0 and 1, such as 0.3, not {keep_flops!r}")
    whole = _open(model, weights)
    dataset = None if data is None else open_pictures(data, Report(), model, pixels)
    all_names = _names_of(whole, names, dataset)
    kept = range(len(all_names)) if classes is None else class_numbers(classes, all_names)
    kept_names = [all_names[number] for number in kept]
    outputs = _Files(out, model_files(model, weights), names, force)
    is_labelled = dataset is not None and has_labels(dataset, whole.graph)
    renumbered = for_classes(dataset, all_names, kept) if dataset and is_labelled and whole.graph.box_heads else dataset

    job = f"pruning {whole.graph.at_its_size}"
    with torch.random.fork_rng([]), torch.inference_mode(False), explaining_lack_of_memory(job, SMALLER_SIZE):
        network = build(whole) if classes is None else _with_only_classes(build(whole), kept)
        with_all_channels = _as_model(network)
        examples = None if renumbered is None else Examples(renumbered, with_all_channels, kept_names)
        if keep_flops is not None:
            network = _with_fewer_channels(network, keep_flops, whole.graph.flops, examples)
        models = whole, _as_model(network)
        scorer = examples.scorer if examples else None
        scores = tuple(scorer.score(each)[0] for each in (with_all_channels, models[1])) if scorer else None
        ms = forward_ms(models, _TIMED_SECONDS)

    files = [each for each in (model, weights) if isinstance(each, str | os.PathLike)]
    teacher = files if classes is None and can_teach(whole.graph) else []
    return Pruning(
        files=outputs.write(network, None if are_numbers(all_names) else kept_names),
        layers=tuple(len(each.graph.nodes) for each in models),
        parameters=tuple(sum(param.size for node in each.graph.nodes for param in node.params) for each in models),
        bflops=tuple(each.graph.flops / 1e9 for each in models),
        ms=ms,
        score=scores,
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


def _names_of(model: Model, given: Names | None, dataset: DarknetDataset | None) -> list[str]:
    """The model's own names. If it has none, the data set's, if those are as many."""
    names = model.names(given)
    listed = dataset.listed_names() if dataset and given is None else []
    return listed if are_numbers(names) and len(listed) == len(names) else names


def _as_model(network: Network) -> Model:
    return Model(network.graph, NetworkWeights(network))


def _with_fewer_channels(network: Network, share: float, full: int, examples: Examples | None) -> Network:
    """Ranking by scale is quick, so it also finds out first whether so little can remain."""
    graph = network.graph
    smaller = slimmed(network, share * full)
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
    advice = f"With {option('data')}, which may be a folder of pictures, far less is lost"
    log.info("channels are ranked by their scales. %s", advice)
    return smaller


def _with_only_classes(network: Network, classes: Sequence[int]) -> Network:
    """A new network for these classes, in this order. Each has outputs of its own, so their scores do not change."""
    graph = network.graph
    layers = arrays_of(network)
    feeders = {head.index: layer for head, layer in prediction_layers(graph)}
    edits: dict[int, dict[str, object]] = {}
    for head in graph.heads:
        if head.spec.predicts == "classes" or head.spec.word_tree or getattr(head.spec, "softmax", False):
            raise DarknetError(
                f"{head} has a softmax or a tree, in which each class's score depends on the others, so none can be "
                "removed; `detect --classes` leaves them out of the results"
            )
        feeder = feeders.get(head.index)
        if feeder is None or not feeder.spec.width_key or getattr(head.spec, "map", None):
            raise DarknetError(f"{head} has a map, or no layer of its own that predicts its classes")
        rows = old_rows(head.spec, graph.classes, classes)
        layers[feeder.index] = {name: array[rows] for name, array in layers[feeder.index].items()}
        counters = getattr(head.spec, "counters_per_class", ())
        has_counters = len(counters) == graph.classes
        edits[feeder.section.line] = {feeder.spec.width_key: len(rows)}
        edits[head.section.line] = {
            "classes": len(classes),
            "counters_per_class": ",".join(str(counters[number]) for number in classes) if has_counters else None,
            BASE_ANCHORS_KEY: None,
        }
    try:
        smaller = rebuilt(graph.edited(edits), layers)
        picture = seeded_picture(graph.size, graph.input_shape.channels, 0)
        before, after = (plain_decoding(each, picture, "stretch")[1] for each in (network, smaller))
        is_same = np.allclose(after, before[:, list(classes)], atol=1e-4)
    except (DarknetError, RuntimeError, ValueError):  # the layers no longer fit each other, or their weights
        is_same = False
    if not is_same:
        raise DarknetError(
            f"{graph.file}: a layer that feeds a head has groups or other readers, so its classes must stay"
        )
    return smaller


class _Files:
    """The files that `out` names. It may have dots of its own, as in tiny-0.3, and may have one of the suffixes."""

    def __init__(self, out: StrPath, source: Source, names: object, force: bool) -> None:
        stem = as_path(out)
        if not stem.name or stem.is_dir() or os.fspath(out).endswith(("/", os.sep)):
            raise DarknetError(
                f"{stem} is a folder; give {option('out')} a name for the files, such as {stem / 'small'}"
            )
        stem = stem.with_suffix("") if stem.suffix in _SUFFIXES else stem
        self.cfg, self.weights, self.names = (stem.with_name(stem.name + suffix) for suffix in _SUFFIXES)
        self.source = source
        self.outputs = Outputs("out", force)
        for path in (self.cfg, self.weights, self.names):
            require_not_input(path, [*(source or ()), names], option("out"))
            self.outputs.require_replaceable(path, source)

    def write(self, network: Network, names: Sequence[str] | None) -> tuple[Path, ...]:
        """Nothing is moved into place before all is written. A tree or map file comes along with the cfg."""
        with self.outputs.writing_together(self.cfg.parent, self.source) as scratch:
            network.graph.write_cfg(scratch / self.cfg.name)
            network.save_weights(scratch / self.weights.name)
            if names:
                (scratch / self.names.name).write_bytes("".join(f"{name}\n" for name in names).encode())
            elif self.outputs.why_kept(self.names, self.source) is None:
                self.names.unlink(missing_ok=True)  # it was the replaced model's, and would be taken for this one's
        return (self.cfg, self.weights, self.names) if names else (self.cfg, self.weights)

    def advice(self, data: StrPath | None, has_labels: bool, teacher: Sequence[StrPath]) -> str:
        """Fine-tune on `data` if its labels fit, or else from the `teacher`, which is a model's files or is empty."""
        options: list[object] = [*_RECIPE.split()]
        if has_labels:
            how = "Fine-tune it with"
        elif teacher:
            how = "The whole model can teach it, on pictures like those that it will see"
            data = data or "PICTURES"
            options += ["--no-labels", "--teacher", teacher[0]]
            if len(teacher) > 1:
                options += ["--teacher-weights", teacher[1]]
        else:
            how = "Fine-tune it on a data set with just its classes, in its order"
            data = "DATA"
        if "." in self.cfg.stem:  # checkpoints are named by what precedes the first dot, which other models may share
            options += ["--backup", self.cfg.with_name(f"{self.cfg.stem}-backup")]
        line = command_line("darknet-py", "train", data, self.cfg, self.weights, *options)
        return f"it has lost accuracy. {how}:\n{line}"
