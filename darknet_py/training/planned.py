"""`train` on a data set: it plans the run, gives it a folder of its own, and ends with a model that is ready to use.

The folder is a project, as `init` writes one, so the training itself is that of a .data file:

    model.cfg, model.names, model.data, train.txt, valid.txt, pictures/    at the start
    backup/                                                                checkpoints, the log and the chart
    model.weights, report.html                                             at the end
"""

import ast
import math
import os
import re
import time
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from ..base.errors import DarknetError, Report, command_line, counted, log, muting, option, some_of, warn
from ..base.file_kinds import FileKind
from ..base.files import as_path, read_text, seen_from
from ..base.outputs import atomic, copy_file, free_path, set_aside, write_text
from ..base.process_group import ProcessGroup
from ..data.dataset import open_dataset
from ..data.importing import ImportedDataset
from ..data.planning import Plan, Situation, make_plan
from ..data.project import importing_for, write_project
from ..evaluation.average_precision import Evaluation
from ..evaluation.evaluate import evaluate
from ..evaluation.scorers import Accuracy
from ..formats.weights import Header
from ..model.classes import are_numbers, read_given_names
from ..model.model import Model, open_model, with_weights
from ..model.transfer import old_numbers, with_classes
from ..model.weights import RandomWeights, WeightsFile, write_weights
from ..network.load import build, load
from ..network.resolve import resolve_model
from .options import TrainingOptions, Update
from .recipe import scaled_schedule, with_options
from .trainer import Training

_USUAL_MODEL = "yolov4-tiny"
_RUNS = Path("runs")
_SHORT_UNDER = 20  # minutes
# What may be spent on one scoring for the curve, and on the last, in billions of operations for each minute of a CPU.
_BFLOPS_FOR_THE_CURVE = 100
_BFLOPS_FOR_THE_REPORT = 1000
_NOISE = 0.02  # in a score. An earlier checkpoint must win by more, or the last one is likely the better
_POOR = 0.6
_FEW_EXAMPLES = 30

Train = Callable[[TrainingOptions, Collection[str]], Training]


def train_planned(
    options: TrainingOptions, given: Collection[str], group: ProcessGroup, device: torch.device, train: Train
) -> Training:
    """Under torchrun, the main process prepares and finishes the folder."""
    scores: list[float] = []

    def watch(update: Update) -> None:
        if update.score is not None:
            scores.append(update.score)
        if options.on_update:
            options.on_update(update)

    prepared = _prepared(options, given, device) if group.is_main else None
    own = group.all_gather(prepared and replace(prepared, on_update=None, teacher=None, started=0))[0]
    assert own is not None
    folder = as_path(own.data).parent
    result = train(replace(own, on_update=watch, teacher=options.teacher, started=options.started), given)
    result = replace(result, folder=folder)
    is_stopped = result.weights.stem.endswith("_last")
    return result if is_stopped or not group.is_main else _finished(result, folder, scores, options)


def _prepared(options: TrainingOptions, given: Collection[str], device: torch.device) -> TrainingOptions:
    """Find or write the run's folder, and give the options that train its .data file."""
    dataset = as_path(options.data)
    folder = as_path(options.out) if options.out is not None else _default_folder(dataset, options.resume)
    source = _data_set_of(folder)
    is_begun = options.resume and source is not None
    has_checkpoint = (as_path(options.backup or folder / "backup") / "model_last.weights").exists()
    if not is_begun and os.path.lexists(folder / "model.data"):
        advice = f"choose another {option('out')}, or go on with that one by {option('resume', True)}"
        raise DarknetError(f"{folder} has a run already; {advice}")
    if source and source.exists() and not source.samefile(dataset):  # one that is gone may have been moved
        raise DarknetError(f"the run in {folder} is on the data set {source}; give that, or another {option('out')}")
    is_lengthened = has_checkpoint and (options.epochs or options.max_batches)
    if is_begun and (folder / "model.weights").exists() and not is_lengthened:
        further = command_line("darknet-py", "train", dataset, folder)
        raise DarknetError(f"the run in {folder} has finished; to train further, start from it: {further}")
    own = replace(options, data=folder / "model.data", model=folder / "model.cfg", weights=None, out=None, names=None)
    if is_begun and has_checkpoint:
        return replace(own, valid_list=_list_to_score(folder, "curve"))
    if options.resume:
        log.info("there is no checkpoint to resume from, so a run starts; for one elsewhere, give %s", option("out"))

    base = _base_model(options)
    old_names = _old_names(base, options)
    if isinstance(base.weights, RandomWeights):
        log.info("no WEIGHTS were given; a model learns far faster from pretrained ones")
    elif base.weights.path:
        log.info("the training starts from %s", base.weights.path)
    with importing_for(base.graph, dataset, options.names, None, 0, options.size, folder) as (imported, tile):
        if not len(imported.labelled("valid").rows):
            raise DarknetError(f"{dataset}: no labelled picture is left to score on; label at least two")
        sources = [] if are_numbers(old_names) else old_numbers(imported.names, old_names)
        known = {number for number, source in enumerate(sources) if source is not None}
        situation = Situation(
            is_short=device.type == "cpu" and (options.minutes or math.inf) < _SHORT_UNDER,
            is_on_a_gpu=device.type != "cpu",
            is_pretrained=not isinstance(base.weights, RandomWeights),
            keeps_old_classes=bool(known - _labelled_classes(imported) - _from_labelimg(imported.names)),
            size=options.size,
            tile=tile,
        )
        plan = make_plan(base.graph, imported.labelled("train"), imported.names, situation)
        own = replace(
            own, freeze=plan.freeze if options.freeze is None else options.freeze, crop=options.crop or plan.crop
        )
        if length := options.max_batches:  # the plan's warm-up is a share of the run
            schedule = scaled_schedule(plan.graph.net, length)
            plan = replace(plan, graph=replace(plan.graph, net=replace(plan.graph.net, **schedule)))
        graph = with_options(plan.graph, own, lambda: len(imported.parts["train"]))
        plan = replace(plan, graph=graph, freeze=graph.frozen, crop=own.crop)
        own = replace(own, map=True, resume=False, clear=True)
        pace = _say_the_plan(plan, own, imported, device)
        if is_begun:  # the plan may differ from that of the first try
            write_text(folder / "model.cfg", graph.cfg_text())
        else:
            notes = ["savelast = 500", "saveweights = 1000000", f"# made from {seen_from(folder, dataset)!a}"]
            notes += ["# split within one scene"] if imported.is_optimistic else []
            write_project(imported, graph, folder / "model.cfg", "model", notes)
    log.info("the run's folder is %s", folder)

    bflops = graph.flops / 1e9 / (options.minutes or 60) / (1 if device.type == "cpu" else 20)
    curve = _write_list_to_score(folder, "curve", _BFLOPS_FOR_THE_CURVE / bflops)
    report = _write_list_to_score(folder, "report", _BFLOPS_FOR_THE_REPORT / bflops)
    own = replace(own, valid_list=_list_to_score(folder, "curve"), pace={**pace, "last_scores": 1 + report / curve})
    return _with_starting_weights(own, base, plan, old_names, imported)


def _default_folder(dataset: Path, resumes: bool) -> Path:
    """A new folder under runs/, or the newest run on this data set, of which unfinished ones come first."""
    begun = sorted(_RUNS.glob("*/model.data"), key=os.path.getmtime, reverse=True) if resumes else []
    own = [data.parent for data in begun if _data_set_of(data.parent) == Path(os.path.abspath(dataset))]
    if own:
        return min(own, key=lambda folder: (folder / "model.weights").exists())
    name = Path(os.path.abspath(dataset if dataset.is_dir() else dataset.parent)).name
    return free_path(_RUNS / re.sub(r"\W", "-", name or "run"))


def _data_set_of(folder: Path) -> Path | None:
    """Where the data set was from which the run in this folder was made."""
    with suppress(SyntaxError, ValueError, TypeError):  # there is no such note, or an edited one
        return Path(os.path.abspath(folder / ast.literal_eval(_note(folder, "made from") or "")))
    return None


def _note(folder: Path, words: str) -> str | None:
    """What follows these words in a comment of the run's .data file."""
    path = folder / "model.data"
    found = re.search(rf"(?m)^# {words} (.*)", str(read_text(path, FileKind.DATA))) if path.is_file() else None
    return found[1].strip() if found else None


def _base_model(options: TrainingOptions) -> Model:
    if isinstance(options.model, str | os.PathLike | None):
        return open_model(*with_weights(options.model or _USUAL_MODEL, options.weights))
    return resolve_model(options.model, options.weights, None)


def _old_names(base: Model, options: TrainingOptions) -> list[str]:
    """The classes that the starting weights have outputs for. They are numbers if their names are not known."""
    count = base.weights.classes_that_fit(base.graph) if isinstance(base.weights, WeightsFile) else base.graph.classes
    if isinstance(base.weights, RandomWeights) or not count:
        return []
    if options.old_names is not None:
        names, origin = read_given_names(options.old_names, Report())
        if len(names) != count:
            raise DarknetError(f"{origin} has {len(names)} names, but the weights are for {count} classes")
        return names
    with muting():
        return base.names(None) if count == base.graph.classes else list(map(str, range(count)))


def _with_starting_weights(
    options: TrainingOptions, base: Model, plan: Plan, old_names: list[str], imported: ImportedDataset
) -> TrainingOptions:
    """Heads keep their outputs for boxes and objectness, which find objects of any class, and for known classes."""
    graph, weights = plan.graph, base.weights
    if isinstance(weights, RandomWeights) or not (old_names or plan.backbone):
        return replace(options, weights=weights.path)
    nodes = graph.nodes[: plan.backbone]
    if isinstance(weights, WeightsFile):
        old = list(weights.layers(base.graph, len(old_names) or None))
    else:
        old = list(weights.complete_layers(base.graph))
    if plan.backbone:
        layers = old[: plan.backbone]
    else:
        old += [old[plan.copies[node.index]] if node.index in plan.copies else {} for node in nodes[len(old) :]]
        sources = old_numbers(imported.names, old_names)
        layers = list(with_classes(graph, old, len(old_names), sources))
        # Added heads leave the classes that have no labels to the old ones.
        labelled = _labelled_classes(imported)
        sources = [source if number in labelled else None for number, source in enumerate(sources)]
        for_added_heads = list(with_classes(graph, old, len(old_names), sources))
        layers = [for_added_heads[index] if index in plan.copies else each for index, each in enumerate(layers)]
    path = as_path(options.data).parent / "backup" / "start.weights"
    with atomic(path) as scratch:
        write_weights(scratch, nodes, Header(), layers)
    return replace(options, weights=path, old_names=None)


def _from_labelimg(names: Sequence[str]) -> set[int]:
    """labelImg puts 15 classes of its own in front of the user's, who never asked to keep them."""
    return set(range(15)) if list(names[:6]) == ["dog", "person", "cat", "tv", "car", "meatballs"] else set()


def _labelled_classes(imported: ImportedDataset) -> set[int]:
    return {int(label) for each in imported.labels.values() for label in each.rows[:, 0]}


def _say_the_plan(
    plan: Plan, options: TrainingOptions, imported: ImportedDataset, device: torch.device
) -> dict[str, int]:
    """Return what `Pace` needs to know of it."""
    *lines, length = plan.lines(len(imported.parts["train"]))
    is_fixed = options.epochs or options.max_batches or "max_batches" in options.net_keys
    if options.minutes:
        lines.append(f"length: as many updates as fit in {options.minutes:g} min")
    else:
        minutes = math.ceil(plan.graph.net.max_batches * _seconds_for_an_update(plan, device) / 60)
        time_left = f"about {counted(minutes if is_fixed else min(minutes, 60), 'minute')}"
        sooner = f", or less if the score levels off; {option('minutes')} sets the time"
        lines += [length, f"time: {time_left}{'' if is_fixed else sooner}"]
    log.info("the plan:\n  %s", "\n  ".join(lines))
    return {} if options.minutes or is_fixed else {"most": plan.graph.net.max_batches}


def _seconds_for_an_update(plan: Plan, device: torch.device) -> float:
    """Time the second of two passes. The optimiser, the pictures and the scoring add about a third."""
    graph = plan.graph.resized(plan.crop or plan.graph.size)
    with torch.random.fork_rng([]):
        network = build(Model(graph, RandomWeights())).to(device, memory_format=torch.channels_last).train()  # type: ignore[call-overload]
    for layer in network.layers[: plan.freeze]:
        layer.requires_grad_(False)
    x = torch.ones(graph.net.mini_batch, *graph.input_shape, device=device).to(memory_format=torch.channels_last)
    for _ in range(2):
        started = time.perf_counter()
        total = torch.stack([output.sum() for output in network(x)]).sum()
        total.backward()
        total.item()  # which waits for a GPU
    return 1.33 * graph.net.subdivisions * (time.perf_counter() - started)


def _write_list_to_score(folder: Path, name: str, most: float) -> int:
    """List evenly spaced validation pictures if there are more than `most`. Return how many are to be scored."""
    valid = (folder / "valid.txt").read_text("utf-8").splitlines()
    count = min(max(int(most), 4), len(valid))
    if count < len(valid):
        chosen = np.linspace(0, len(valid) - 1, count).astype(int)
        write_text(folder / f"valid-for-the-{name}.txt", "".join(f"{valid[index]}\n" for index in chosen))
    return count


def _list_to_score(folder: Path, name: str) -> Path | None:
    path = folder / f"valid-for-the-{name}.txt"
    return path if path.exists() else None


def _finished(result: Training, folder: Path, scores: Sequence[float], options: TrainingOptions) -> Training:
    """Choose the weights, write the cfg as it was used and the report, and sum the run up."""
    data, cfg, weights, report = (folder / name for name in ("model.data", "model.cfg", "model.weights", "report.html"))
    network = result.network
    is_past_its_best = result.best and result.best_score and scores and result.best_score > scores[-1] + _NOISE
    write_text(cfg, network.graph.cfg_text())
    for earlier in filter(os.path.lexists, [weights, report]):  # as when the run was taken further
        warn(f"the earlier {earlier.name} is kept as {set_aside(earlier, move=True)}")
    copy_file(result.best if result.best and is_past_its_best else result.weights, weights)
    (folder / "backup" / "start.weights").unlink(missing_ok=True)
    with muting():  # the run has said what there is to say of the data
        if is_past_its_best:
            network = load(cfg, weights, device=next(network.parameters()).device)
        scored = _list_to_score(folder, "report")
        score = evaluate(data, cfg, weights, list=scored, report=report, device=options.device)
        dataset = open_dataset(data, Report())
        picture = dataset.pictures("valid")[0]
        lines = [*_score_lines(score, len(replace(dataset, valid_list=scored).pictures("valid")))]
    if _note(folder, "split within") is not None:
        lines.append("The score is optimistic, since those pictures are of the same scene as the others.")
    if (score.map if isinstance(score, Evaluation) else score.top1) < _POOR:
        lines.append(f"The score is poor. {_likely_cause(result, folder, score, scores)}")
    line: list[object] = ["darknet-py", "detect" if isinstance(score, Evaluation) else "classify", folder, picture]
    if isinstance(score, Evaluation):
        line += ["--thresh", f"{score.best_thresh:g}"]
        for name, thresh in score.own_thresholds:
            line += ["--class-thresh", f"{name}={thresh:g}"]
    lines += [f"report: {report}", f"model: {folder}. Try it with:", command_line(*line)]
    return replace(result, network=network, weights=weights, _summary="\n".join(lines))


def _score_lines(score: Evaluation | Accuracy, pictures: int) -> list[str]:
    held_out = f"on {counted(pictures, 'picture')} that it was not trained on"
    if isinstance(score, Evaluation):
        title = f"mAP@0.5 {score.map:.1%} {held_out}; the best threshold is {score.best_thresh:g}"
        if own := [f"{thresh:g} for {name}" for name, thresh in score.own_thresholds]:
            title += f", but {some_of(own)}"
        by_class = [math.nan if number in score.unlabelled else ap for number, ap in enumerate(score.ap)]
    else:
        title = f"accuracy {score.top1:.1%} {held_out}"
        by_class = list(score.by_class)
    width = max(map(len, score.names))
    pairs = list(zip(score.names, by_class, strict=True))
    lines = [title, *(f"  {name:{width}}  {share:6.1%}" for name, share in pairs if not math.isnan(share))]
    if unscored := [name for name, share in pairs if math.isnan(share)]:
        lines.append(f"These classes have no label in those pictures, and so no score: {some_of(unscored)}.")
    return lines


def _likely_cause(result: Training, folder: Path, score: Evaluation | Accuracy, scores: Sequence[float]) -> str:
    graph = result.network.graph
    with muting():
        dataset = open_dataset(folder / "model.data", Report())
        read = dataset.read_boxes if graph.box_heads else dataset.read_classes
        train = read("train", graph.classes, check_pictures=False)
    examples = np.bincount(train.rows[:, 0].astype(int), minlength=graph.classes)
    rare = [name for name, count in zip(score.names, examples, strict=True) if 0 < count < _FEW_EXAMPLES]
    is_rising = len(scores) > 2 and scores[-1] > scores[len(scores) // 2] + 5 * _NOISE
    if result.iterations < 300 or (is_rising and len(rare) < len(score.names) / 2):
        return (
            f"It was still learning after {counted(result.iterations, 'update')}, so give it more {option('minutes')}."
        )
    if graph.box_heads and np.median(train.box_sizes(graph.size, False).min(1)) < 10:
        return f"Half of the objects are under 10 pixels wide at the input, so give a larger {option('size')}."
    if len(rare) >= np.count_nonzero(examples) / 3:
        return f"These classes have under {_FEW_EXAMPLES} examples each, so label more: {some_of(rare)}."
    return "Labels may be missing or at odds with each other. The report lists those that are most likely wrong."
