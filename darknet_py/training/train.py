"""`train`: it opens the user's files, settles the options and the device, and hands the run to a `Trainer`."""

import inspect
import os
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from datetime import timedelta
from typing import Any, ParamSpec

import torch

from ..base.errors import DarknetError, Report, UnfitDeviceError, muting, option
from ..base.files import recording_inputs
from ..base.limits import explaining_lack_of_memory
from ..base.machine import fall_back_to_cpu
from ..base.process_group import ProcessGroup, joining, rank, world_size
from ..base.types import Device
from ..data.check import check_trainable
from ..data.dataset import DarknetDataset, PictureFolder, is_importable, open_dataset, open_pictures
from ..layers.backends import require_precision
from ..model.graph import Graph
from ..model.model import Model, open_model
from ..network.devices import device_of_this_rank, pick_device
from ..network.load import unwrapped
from ..network.network import Network
from ..network.resolve import resolve_model
from .checkpoints import Checkpoints
from .device_check import check_training
from .loader import refuse_to_train_while_starting
from .options import INTERNAL, TrainingOptions
from .planned import train_planned
from .recipe import with_options
from .resuming import resumed
from .trainer import Trainer, Training, advice_on_memory

_LONGEST_WAIT = timedelta(hours=2)  # the other processes wait while the main one scores the validation set

_Arguments = ParamSpec("_Arguments")


def _with_the_arguments_of(
    options: Callable[_Arguments, TrainingOptions],
) -> Callable[[Callable[..., Training]], Callable[_Arguments, Training]]:
    """Show the options as a function's own arguments, to `help`, to editors and to type checkers."""

    def decorate(function: Any) -> Any:
        parameters = [each for each in inspect.signature(options).parameters.values() if each.name not in INTERNAL]
        function.__signature__ = inspect.Signature(parameters, return_annotation=Training)
        return function

    return decorate


@_with_the_arguments_of(TrainingOptions)
def train(*arguments: Any, **keywords: Any) -> Training:
    """Plan and run the training for a data set, or train a cfg on a .data file as C's CUDA build does.

    The options are those of `darknet-py train`.

    `model` may be a Network, of which a copy is trained. Ctrl-C, SIGTERM and SIGHUP save a checkpoint, and then raise
    KeyboardInterrupt.
    """
    refuse_to_train_while_starting()
    bound = inspect.signature(train).bind(*arguments, **keywords)
    given = {name: value for name, value in bound.kwargs.items() if value is not None}
    return train_with(TrainingOptions(*bound.args, **given), given)


@recording_inputs()
def train_with(options: TrainingOptions, given: Collection[str] = ()) -> Training:
    """`train`, with its arguments as one object. `given` names those that the user chose, which nothing overrules."""
    if is_importable(options.data) and not options.no_labels and not _resumes_without_labels(options):
        with muting(rank() > 0), joining_the_run(options.device) as (group, device):
            return train_planned(options, given, group, pick_device(device), _train_as_told)
    is_meant_as_a_data_set = options.model is None or options.out is not None or options.names is not None
    if is_meant_as_a_data_set and not os.path.exists(options.data):
        raise DarknetError(f"{options.data}: no such folder or file")
    if options.model is None:
        advice = "for a .data file, give a cfg; unpack an archive first"
        raise DarknetError(f"{options.data} is no folder, data.yaml or file of annotations: {advice}")
    if options.out is not None or options.names is not None:
        advice = f"a .data file has its own `names` and {option('backup')}"
        raise DarknetError(f"{option('out')} and {option('names')} are for a data set; {advice}")
    return _train_as_told(options, given)


def _resumes_without_labels(options: TrainingOptions) -> bool:
    """A run that learns from a teacher alone has a plain folder of pictures too, and `resume` recalls that."""
    if not (options.resume and options.out is None and isinstance(options.model, str | os.PathLike)):
        return False
    with suppress(DarknetError), muting():
        dataset = open_pictures(options.data, Report(), options.model)
        graph = open_model(options.model, None).graph
        return isinstance(dataset, PictureFolder) and Checkpoints(dataset, graph, options.backup).path("last").exists()
    return False


def _train_as_told(options: TrainingOptions, given: Collection[str]) -> Training:
    with muting(rank() > 0):
        dataset, model, options = _settled(options, given)
        with joining_the_run(options.device) as (group, named):
            device, precision = _proven_device(model.graph, named, options.precision)
            gpus = [] if device.type == "cpu" else [device]
            # The run seeds torch, which must not change the caller's random state.
            with (
                torch.random.fork_rng(gpus, device_type=device.type if gpus else "cuda"),
                explaining_lack_of_memory(f"training {model.graph.at_its_size}", advice_on_memory()),
            ):
                return Trainer(replace(options, precision=precision), dataset, model, device, group).run()


def _settled(options: TrainingOptions, given: Collection[str]) -> tuple[DarknetDataset, Model, TrainingOptions]:
    """Open the data and the model, fill in the options that were not given, and write them all into the graph."""
    model = _open_model(options)
    if options.resume:
        checkpoints = Checkpoints(open_pictures(options.data, Report(), options.model), model.graph, options.backup)
        model, options = resumed(model, options, given, checkpoints)
    open_data = open_pictures if options.no_labels or options.resume else open_dataset
    dataset = open_data(options.data, Report(), options.model, options.pixels)

    # These checks wait until now, since a resumed run may have recalled `teacher` and `no_labels`.
    if options.teacher is None and (options.no_labels or options.teacher_weights is not None):
        dependent = f"{option('no_labels')} and {option('teacher_weights')}"
        raise DarknetError(f"{dependent} go with {option('teacher')}, the detector to learn from")
    if isinstance(dataset, PictureFolder) and not options.no_labels:
        problem = f"a folder of pictures goes with {option('no_labels', True)}"
        raise DarknetError(f"{options.data}: {problem}; give the run's .data file")

    graph = with_options(model.graph, options, lambda: len(dataset.pictures("train")))
    report = Report()
    check_trainable(graph, report)
    report.raise_or_warn()
    return dataset, replace(model, graph=graph), options


def _open_model(options: TrainingOptions) -> Model:
    if isinstance(options.model, str | os.PathLike):
        return open_model(options.model, options.weights)
    assert options.model is not None
    model = resolve_model(options.model, options.weights, None)
    if alteration := model.weights.alteration:
        raise DarknetError(f"{alteration}, which no .weights file could hold; train this network in a loop of your own")
    network = unwrapped(options.model)
    if "loss" in vars(network) or type(network).loss is not Network.loss:
        raise DarknetError("train uses Darknet's loss, not this network's own; train it in your own loop with Dataset")
    return model


@contextmanager
def joining_the_run(device: Device | None) -> Iterator[tuple[ProcessGroup, Device | None]]:
    """Join torchrun's processes, if there are any. Yield the group, and what `device` means for this process."""
    on_cuda = False
    if world_size() > 1:
        device = device_of_this_rank(device)
        on_cuda = device.type == "cuda"
        if on_cuda:
            torch.cuda.set_device(device)
    with joining(_LONGEST_WAIT, on_cuda) as group:
        yield group, device


def _proven_device(graph: Graph, named: Device | None, precision: str) -> tuple[torch.device, str]:
    """The device and the precision to train with. If a GPU that we picked fails its check, the CPU takes over."""
    try:
        device = pick_device(named)
        require_precision(precision, device)
        check_training(graph, device, precision)
    except UnfitDeviceError as error:
        fall_back_to_cpu(error, named is not None, precision)
        return torch.device("cpu"), "fp32"
    return device, precision
