"""`train`: from the user's files and options to a run."""

import logging
import os
import secrets
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from functools import wraps
from pathlib import Path
from typing import Any, Literal, TypeVar, cast

import torch

from ..base import process_group as ranks
from ..base.errors import DarknetError, Report, UnfitDeviceError, muting
from ..base.files import StrPath, as_path, recording_inputs
from ..base.limits import explaining_lack_of_memory, require_memory
from ..base.machine import allowed_cpus, fall_back_to_cpu
from ..base.types import Device, Size
from ..data.check import check_trainable
from ..data.dataset import DarknetDataset, PictureFolder, open_dataset, open_pictures
from ..data.warnings import warn_of_the_schedule
from ..layers.backends import require_precision
from ..model.classes import Names
from ..model.graph import Graph
from ..model.model import Model, open_model
from ..network.in_memory import unwrapped
from ..network.network import Network
from ..network.resolve import ModelArgument, resolve_model
from .checkpoints import Checkpoints, Counters, TrainingState, read_state
from .device_check import prove_training
from .distributed import ProcessGroup, process_group
from .loader import MiniBatches, load, refuse_to_train_while_starting, require_workers_to_start
from .logs import TrainingLogger, checked_chart, writing_tensorboard
from .loop import TO_SAVE_MEMORY, TrainingLoop
from .options import NetKeys, TrainingOptions, Update
from .recipe import starting_network, with_options
from .resuming import flags_of, resumed, say_how_it_continues, setup_of
from .schedule import RandomStream, SizeSchedule, random_for
from .task import read_task
from .teacher import open_teacher
from .update import Updater

_MAX_WORKERS = 12
_Function = TypeVar("_Function", bound=Callable[..., Any])

_log = logging.getLogger("darknet_py")


@dataclass(frozen=True)
class Training:
    """What `train` made. `weights` is "final", or "last" after StopTraining. `best` and its score need `map`."""

    network: Network
    weights: Path
    best: Path | None
    best_score: float | None
    loss: float | None
    iterations: int
    seed: int


def _noting_given_keywords(function: _Function) -> _Function:
    """Tell the function in `_given` which keywords got a value. It could not tell a default from the same, given."""

    @wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Any:
        given = frozenset(name for name, value in keywords.items() if value is not None)
        return function(*arguments, **keywords, _given=given)

    return cast(_Function, call)


@_noting_given_keywords
def train(
    data: StrPath,
    model: ModelArgument,
    weights: StrPath | None = None,
    *,
    clear: bool = False,
    map: bool = False,
    iou_thresh: float = 0.5,
    map_epochs: int = 4,
    seed: int | None = None,
    max_batches: int | None = None,
    batch: int | None = None,
    subdivisions: int | None = None,
    backup: StrPath | None = None,
    chart: StrPath | None = None,
    show_images: StrPath | None = None,
    device: Device | None = None,
    size: Size | None = None,
    precision: str = "fp32",
    workers: int | None = None,
    on_update: Callable[[Update], object] | None = None,
    resume: bool = False,
    freeze: int | Literal["backbone"] | None = None,
    lr: float | None = None,
    epochs: int | None = None,
    patience: int | None = None,
    set: NetKeys | None = None,
    tensorboard: bool = False,
    old_names: Names | None = None,
    sparsity: float = 0,
    teacher: ModelArgument | None = None,
    teacher_weights: StrPath | None = None,
    no_labels: bool = False,
    pixels: str = "auto",
    _given: frozenset[str] = frozenset(),
) -> Training:
    """Train a cfg on a .data file as C's CUDA build does. The options are those of `darknet-py train`.

    `model` may be a Network, of which a copy is trained. Ctrl-C, SIGTERM and SIGHUP save a checkpoint, and then raise
    KeyboardInterrupt.
    """
    refuse_to_train_while_starting()
    options = TrainingOptions(
        clear=clear, map=map, iou_thresh=iou_thresh, map_epochs=map_epochs, seed=seed, max_batches=max_batches,
        batch=batch, subdivisions=subdivisions, backup=backup, chart=chart, show_images=show_images, device=device,
        precision=precision, workers=workers, on_update=on_update, size=size, resume=resume, freeze=freeze, lr=lr,
        epochs=epochs, patience=patience, set=set, tensorboard=tensorboard, old_names=old_names, sparsity=sparsity,
        teacher=teacher, teacher_weights=teacher_weights, no_labels=no_labels, pixels=pixels, given=_given,
    )  # fmt: skip
    return train_with(data, model, weights, options)


@recording_inputs()
def train_with(data: StrPath, model: ModelArgument, weights: StrPath | None, options: TrainingOptions) -> Training:
    """`train`, with its keywords as one object."""
    with muting(ranks.rank() > 0):
        opened = _open(model, weights)
        fixed = [] if isinstance(model, str | os.PathLike) else _fixed_tensors(unwrapped(model))
        if options.resume:
            checkpoints = _checkpoints(open_pictures(data, Report(), model), opened.graph, options)
            opened, options = resumed(opened, options, checkpoints)
        open_data = open_pictures if options.no_labels or options.resume else open_dataset
        dataset = open_data(data, Report(), model, options.pixels)
        if options.teacher is None and (options.no_labels or options.teacher_weights is not None):
            raise DarknetError("--no-labels and --teacher-weights go with --teacher, the detector to learn from")
        if isinstance(dataset, PictureFolder) and not options.no_labels:  # which only the resumed run could say
            raise DarknetError(f"{data}: a folder of pictures goes with --no-labels; give the run's .data file")
        opened = replace(opened, graph=with_options(opened.graph, options, lambda: len(dataset.pictures("train"))))
        report = Report()
        check_trainable(opened.graph, report)
        report.raise_or_warn()
        with _proven_group(opened.graph, options) as (group, options):
            gpus = [] if group.device.type == "cpu" else [group.device]
            # The run seeds torch, which must not change the caller's random state.
            with (
                torch.random.fork_rng(gpus, device_type=gpus[0].type if gpus else "cuda"),
                explaining_lack_of_memory(f"training {opened.graph.at_its_size}", TO_SAVE_MEMORY),
            ):
                return _train(dataset, opened, options, group, fixed)


def _open(model: ModelArgument, weights: StrPath | None) -> Model:
    if isinstance(model, str | os.PathLike):
        return open_model(model, weights)
    opened = resolve_model(model, weights, None)
    if alteration := opened.weights.alteration:
        raise DarknetError(f"{alteration}, which no .weights file could hold; train this network in a loop of your own")
    network = unwrapped(model)
    if "loss" in vars(network) or type(network).loss is not Network.loss:
        raise DarknetError("train uses Darknet's loss, not this network's own; train it in your own loop with Dataset")
    return opened


def _fixed_tensors(network: Network) -> list[str]:
    return [name for name, tensor in network.named_parameters() if not tensor.requires_grad]


def _checkpoints(dataset: DarknetDataset, graph: Graph, options: TrainingOptions) -> Checkpoints:
    return Checkpoints(
        dataset.settings.folder("backup") if options.backup is None else as_path(options.backup),
        graph.file,
        save_every=dataset.settings.number("savelast", 100),
        keep_every=dataset.settings.number("saveweights", 1000 if graph.net.max_batches < 10_000 else 10_000),
    )


@contextmanager
def _proven_group(graph: Graph, options: TrainingOptions) -> Iterator[tuple[ProcessGroup, TrainingOptions]]:
    """Join the run's processes on a device that proves itself, or else go on with the CPU, if that may take over."""
    with ExitStack() as stack:
        try:
            group = stack.enter_context(process_group(options.device))
            require_precision(options.precision, group.device)
            prove_training(graph, group.device, options.precision)
        except UnfitDeviceError as error:
            fall_back_to_cpu(error, options.device is not None or ranks.world_size() > 1, options.precision)
            group, options = ProcessGroup(torch.device("cpu")), replace(options, precision="fp32")
        yield group, options


def _train(
    dataset: DarknetDataset, model: Model, options: TrainingOptions, group: ProcessGroup, fixed: list[str]
) -> Training:
    """Set the run up and do it. Whatever is wrong with the weights or the data is found before anything is written."""
    saved = _saved_state(model, options)
    graph = replace(model.graph, net=group.with_shared_batch(model.graph.net))
    counters, net = _starting_counters(saved, options.seed, group), graph.net
    sizes = SizeSchedule(graph, counters.seed)
    sizes.require_all_fit()
    if group.device.type == "cpu":
        _require_room_for_a_mini_batch(graph.resized(sizes.at(0)))
    torch.manual_seed(random_for(counters.seed, RandomStream.START, 0).integers(2**63))
    network = starting_network(replace(model, graph=graph), options.old_names, dataset.names)
    for name in fixed:
        network.get_parameter(name).requires_grad_(False)
    start = model.weights.path if model.weights.content else None
    starts_afresh = options.clear or (options.epochs and not saved)  # so that a fine-tune gets all of its epochs
    first = 0 if starts_afresh else _first_iteration(network, start, options.resume and saved is not None)

    report = dataset.report
    warn_of_the_schedule(model.graph, report)
    task = read_task(dataset, graph, options, open_teacher(options, graph, group.device))
    checkpoints = _checkpoints(dataset, graph, options)
    report.raise_or_warn()
    chart = checked_chart(as_path(options.chart or checkpoints.folder / "chart.png"), dataset)

    updater = Updater(network, group, counters.seed, options.precision, options.sparsity)
    counters.started_at, counters.last_sha256 = counters.started_at if saved else first, None
    counters.options, counters.given = flags_of(model.graph), options.to_recall()
    counters.setup = setup_of(model.graph, task, options, counters.seed)
    if saved:
        updater.restore(saved)
        say_how_it_continues(start, saved.counters, counters, group.device.type == "cpu")
    mini_batches = MiniBatches(task.samples, sizes)
    numbers = (
        each for done in range(first, net.max_batches) for each in group.mini_batch_numbers(done, net.subdivisions)
    )
    workers = _default_workers(group) if options.workers is None else options.workers
    if workers:
        require_workers_to_start()
    with ExitStack() as stack:
        logger = None
        if group.is_main:
            stack.enter_context(checkpoints.claimed())
            checkpoints.prepare(start, first, counters)
            checkpoints.save_cfg(graph)
            has_same_batch = saved is not None and saved.counters.options == counters.options
            is_same_run = has_same_batch and checkpoints.label_of(start) == "last"
            classes = task.scored_classes if graph.box_heads else None
            logger = TrainingLogger(
                checkpoints.log, chart, first, is_same_run=is_same_run, classes=classes, as_darknet=options.as_darknet
            )
            if options.tensorboard:
                board = writing_tensorboard(checkpoints.folder / "tensorboard" / checkpoints.name, first, classes or ())
                logger.followers.append(stack.enter_context(board))
            message = "training from iteration %d to %d on %s, with seed %d"
            _log.info(message, first, net.max_batches, group.device, counters.seed)
            if options.show_images is not None:
                first_update = range(first * net.subdivisions, (first + 1) * net.subdivisions)
                shown = (task.taught(mini_batches.at(number)) for number in first_update)
                mini_batches.draw(shown, task.names, as_path(options.show_images))
        loaded = stack.enter_context(closing(load(mini_batches, numbers, workers, group.device)))
        loop = TrainingLoop(updater, task, mini_batches, group, counters, checkpoints, logger, options)
        is_finished = loop.run(first, (task.taught(each) for each in loaded))

    network = loop.network_to_detect_with() if is_finished else network
    network.mini_batch_index, network.graph = 0, replace(network.graph, frozen=0)
    network.requires_grad_().eval().zero_grad()
    return Training(
        network=network,
        weights=checkpoints.path("final" if is_finished else "last"),
        best=None if counters.best_score is None else checkpoints.path("best"),
        best_score=counters.best_score,
        loss=counters.average_loss,
        iterations=network.seen // net.batch_size,
        seed=counters.seed,
    )


def _require_room_for_a_mini_batch(graph: Graph) -> None:
    """The backward pass needs at least the input of each layer whose weights learn, for every picture."""
    skipped = graph.layers_without_backward(0)
    kept = {
        node.sources[0]: node.input_shapes[0].size
        for node in graph.nodes
        if node.params and node.sources and node.index not in skipped
    }
    pictures = graph.net.mini_batch
    job = f"training {graph.at_its_size} on {pictures:,} pictures at a time"
    require_memory(4 * pictures * sum(kept.values()), job, TO_SAVE_MEMORY)


def _saved_state(model: Model, options: TrainingOptions) -> TrainingState | None:
    """The state that was saved with these weights, if the run continues from them."""
    weights = model.weights
    if (
        weights.path
        and weights.content
        and not (options.clear or options.old_names)
        and weights.covers_all_layers(model.graph)
    ):
        return read_state(weights.path, weights.content.sha256)
    return None


def _starting_counters(saved: TrainingState | None, seed: int | None, group: ProcessGroup) -> Counters:
    if saved:
        return replace(saved.counters, seed=saved.counters.seed if seed is None else seed)
    return Counters(group.broadcast(secrets.randbelow(2**31)) if seed is None else seed)


def _first_iteration(network: Network, weights: Path | None, resumes: bool) -> int:
    """How many updates count as done: the pictures that the weights have seen, divided by this cfg's batch.

    As in C, the batch that the weights were really trained with plays no part (get_current_batch).
    """
    net = network.graph.net
    if (first := network.seen // net.batch_size) >= net.max_batches:
        if resumes:
            raise DarknetError(
                f"the run has finished, at iteration {first:,}; to go on, raise --epochs or --max-batches"
            )
        raise DarknetError(
            f"{weights or 'the network'} has seen {network.seen:,} pictures, which is iteration {first:,} with this "
            f"cfg and not before max_batches={net.max_batches}; use --clear to start at 0, or raise --max-batches"
        )
    return first


def _default_workers(group: ProcessGroup) -> int:
    """How many processes load pictures. Training on a CPU gets few, since they take cores from the network."""
    cpus = allowed_cpus() // group.world_size
    return min(cpus // 4 if group.device.type == "cpu" else max(cpus - 1, 1), _MAX_WORKERS)
