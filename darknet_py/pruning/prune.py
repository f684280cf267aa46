"""`prune`: from the user's files and options to a smaller cfg and weights."""

import math
import os
from collections.abc import Iterable, Sequence
from numbers import Real
from pathlib import Path

import torch

from ..base.errors import DarknetError, Report
from ..base.memory import SMALLER_SIZE, explaining_lack_of_memory
from ..base.shell import command_line
from ..data.dataset import DatasetReader
from ..data.unlabelled import open_pictures
from ..formats.atomic import scratch_folder
from ..formats.files import StrPath, as_path, translating_os_errors
from ..formats.inputs import recording_inputs
from ..formats.outputs import require_not_input
from ..model.class_choice import ClassKey, class_numbers, typed_class_numbers
from ..model.class_names import Names, read_given_names
from ..model.model import Model
from ..network.in_memory import NetworkWeights
from ..network.load import build
from ..network.network import Network
from ..network.resolve import ModelArgument, resolve_model
from .channels import pruned_by_loss, slimmed
from .classes import WithOnlyClasses, with_only_classes
from .examples import Examples
from .figures import Pruning, forward_ms

# The recipe that docs/pruning.md measured.
_TO_FINE_TUNE = (
    "--epochs 30 --batch 8 --subdivisions 1 --lr 0.003 --set adam=1 --set decay=0 --set policy=sgdr --set burn_in=20"
)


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
) -> Pruning:
    """Write a smaller model as `out` with .cfg, .weights and .names. The options are those of `darknet-py prune`."""
    if keep_flops is None and classes is None:
        raise DarknetError("say what to keep, with --keep-flops, --classes or both")
    if keep_flops is not None and not (isinstance(keep_flops, Real) and 0 < keep_flops < 1):
        raise DarknetError(f"keep_flops must be a share between 0 and 1, such as 0.3, not {keep_flops!r}")
    opened = resolve_model(model, weights, None)
    if not opened.graph.heads:
        raise DarknetError(f"{opened.graph.file} has no head, so there is no telling what must be kept")
    if alteration := opened.weights.alteration:
        raise DarknetError(f"{alteration}, which no cfg could say; prune the network before changing it")
    dataset = None if data is None else open_pictures(data, Report(), model)
    known = opened.names(_names_of(dataset, opened.graph.classes) if names is None else names)
    kept: Sequence[int] = range(len(known)) if classes is None else _chosen(classes, known)
    new_names = [known[number] for number in kept]
    has_names = classes is not None or not all(name == str(number) for number, name in enumerate(known))
    files = _free_paths(out, [".cfg", ".weights", ".names"][: 2 + has_names], [model, weights, names], force)

    with torch.random.fork_rng([]), explaining_lack_of_memory(f"pruning {opened.graph.at_its_size}", SMALLER_SIZE):
        network = build(opened) if classes is None else with_only_classes(build(opened), kept)
        uncut, examples, fits_the_labels = _as_model(network), None, True
        if dataset:
            fits_the_labels = classes is None or _lists(dataset, new_names)
            dataset = dataset if fits_the_labels else WithOnlyClasses(dataset, len(known), kept)
            examples = Examples(dataset, uncut, new_names)
        if keep_flops is not None:
            network = _with_fewer_channels(network, keep_flops, opened.graph.flops, examples)
        models = opened, _as_model(network)
        score = [examples.score(each) for each in (uncut, models[1])] if examples else []
        ms = forward_ms(models)
    _write(network, new_names, files)
    labels = data if examples and examples.has_labels and fits_the_labels else None
    teacher = (
        [model, weights]
        if classes is None and isinstance(model, str | os.PathLike) and opened.graph.box_heads
        else None
    )
    return Pruning(
        files=tuple(files),
        layers=tuple(len(each.graph.nodes) for each in models),
        parameters=tuple(sum(param.size for node in each.graph.nodes for param in node.params) for each in models),
        bflops=tuple(each.graph.flops / 1e9 for each in models),
        ms=ms,
        score=tuple(each for each in score if each is not None) or None,
        _score_name="mAP@0.5" if opened.graph.box_heads else "accuracy",
        _advice="" if keep_flops is None else _how_to_fine_tune(files, labels, data, teacher),
    )


def _as_model(network: Network) -> Model:
    return Model(network.graph, NetworkWeights(network))


def _with_fewer_channels(network: Network, share: float, full: int, examples: Examples | None) -> Network:
    """Ranking by scale is quick, so it also finds out first whether so little can remain."""
    smaller = slimmed(network, flops := share * full)
    if smaller.graph.flops > flops:
        least = math.ceil(1000 * smaller.graph.flops / full) / 1000
        raise DarknetError(f"{network.graph.file} can be pruned to {least:g} of its BFLOPs at the least")
    return pruned_by_loss(network, flops, examples) if examples else smaller


def _chosen(classes: Iterable[ClassKey], names: Sequence[str]) -> Sequence[int]:
    return typed_class_numbers([classes], names) if isinstance(classes, str) else class_numbers(classes, names)


def _listed(dataset: DatasetReader | None) -> list[str]:
    names = dataset.names() if dataset else None
    return [] if names is None else read_given_names(names, Report())[0]


def _names_of(dataset: DatasetReader | None, classes: int) -> list[str] | None:
    """The data set's names, if they are for all of the model's classes."""
    return listed if len(listed := _listed(dataset)) == classes else None


def _lists(dataset: DatasetReader, names: list[str]) -> bool:
    return _listed(dataset) == names


def _free_paths(out: StrPath, suffixes: list[str], inputs: list[object], force: bool) -> list[Path]:
    """The stem may have dots of its own, as in tiny-0.3, and may be given with a suffix."""
    stem = as_path(out)
    if not stem.name or stem.is_dir():
        raise DarknetError(f"{stem} is a folder; give --out a name for the files, such as {stem / 'small'}")
    stem = stem.with_suffix("") if stem.suffix in (".cfg", ".weights") else stem
    paths = [stem.with_name(stem.name + suffix) for suffix in suffixes]
    for path in paths:
        require_not_input(path, inputs, "--out")
        if path.exists() and not force:
            raise DarknetError(f"{path} exists; use --force to replace it")
    return paths


def _write(network: Network, names: list[str], files: list[Path]) -> None:
    """Nothing is moved into place before everything is written. A tree or map file comes along with the cfg."""
    folder = files[0].parent
    with translating_os_errors(files[0], "write"), scratch_folder(folder) as scratch:
        network.graph.write_cfg(scratch / files[0].name)
        network.save_weights(scratch / files[1].name)
        for path in files[2:]:
            (scratch / path.name).write_text("".join(f"{name}\n" for name in names), encoding="utf-8", newline="\n")
        for written in sorted(scratch.iterdir()):
            written.replace(folder / written.name)


def _how_to_fine_tune(
    files: list[Path], labels: StrPath | None, data: StrPath | None, teacher: Sequence[object] | None
) -> str:
    """With labels if there are some that fit, or else from the whole model if that can teach."""
    words: list[object] = [labels or "DATA", *files[:2], *_TO_FINE_TUNE.split()]
    if teacher and not labels:
        words[0] = data or "PICTURES"
        words += ["--no-labels", "--teacher", teacher[0], *(["--teacher-weights", teacher[1]] if teacher[1] else [])]
    return f"it has lost accuracy. Fine-tune it with:\n{command_line('darknet-py', 'train', *words)}"
