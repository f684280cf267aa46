"""The `bench` command: it times each stage of a prediction, for each engine and precision that this machine has."""

import tempfile
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..base.errors import DarknetError, DarknetWarning, UnfitDeviceError
from ..base.files import StrPath
from ..base.limits import is_as_darknet
from ..base.machine import fall_back_to_cpu
from ..base.types import Device, Floats, Pixels, StageTime
from ..conversion.export import plain_decoding
from ..engines.choice import ENGINES, start_engine
from ..engines.spec import AUTO, InferenceOptions
from ..media.pictures import Frame, as_frame, seeded_picture
from ..media.sources import Source
from ..model.graph import prediction_layers
from ..model.model import Model
from ..model.weights import WeightsFile
from ..network.devices import pick_device
from ..network.load import build
from .pipeline import Pipeline, unnamed_pipeline

_SEEDED_SIZE = (768, 576)
_ROUNDS = 3
_GPU_WARM_UPS = 3
_SETTLE_SECONDS = 0.1  # idle threads of the last engine spin for a while

Stages = Sequence[Callable[[Any], Any]]  # the first takes the pictures, and each other what the one before gives


@dataclass(frozen=True, kw_only=True)
class BenchOptions:
    """The options of `darknet-py bench`. With no engine or no precision, all are timed."""

    engine: str | None = None
    precision: str | None = None
    device: Device | None = None
    letterbox: bool | None = None
    calibrate: Source | None = None
    image: StrPath | None = None
    pixels: str = "auto"
    batch: int = 1
    seconds: float = 2

    def inference(self, engine: str, precision: str, device: Device) -> InferenceOptions:
        """The options for one row."""
        shared = InferenceOptions(letterbox=self.letterbox, pixels=self.pixels)
        return replace(shared, engine=engine, precision=precision, device=device, calibrate=self.calibrate)


@dataclass(frozen=True)
class Timing:
    """One row of the table. Its times are for one picture, but for `load_s`, the time to the first result.

    `error` is the largest difference of a score from the plain float32 network's. `unavailable` says why the engine did
    not start, and then there are no figures.
    """

    engine: str
    precision: str
    load_s: float | None = None
    pre_ms: float | None = None
    forward_ms: float | None = None
    post_ms: float | None = None
    pictures_per_s: float | None = None
    error: float | None = None
    unavailable: str | None = None


def bench(model: Model, options: BenchOptions) -> list[Timing]:
    """A row for each engine and precision. Those that did not start come last."""
    try:
        device = pick_device(options.device)
    except UnfitDeviceError as unfit:
        fall_back_to_cpu(unfit, options.device is not None)
        device = torch.device("cpu")
    frame = _frame(model, options)
    model = with_some_weights(model)
    running, unavailable = _start_all(model, options, device, frame)
    expected = plain_decoding(build(model), frame.pixels, model.graph.fit(options.letterbox))
    frames = [frame] * options.batch

    def stages_of(each: Pipeline[Any]) -> Stages:
        """The three stages apart, and then a whole call, which an engine may have a quicker way for."""
        first_two = partial(each.engine.prepare, fit=each.fit), each.engine.forward
        return [*first_two, lambda outputs: list(each.results(outputs, frames)), lambda _: each.predict(frames)]

    jobs = list(map(stages_of, running))
    times = _median_ms(jobs, [frame.pixels] * options.batch, options.seconds, device)
    timings = []
    for (pipeline, row), batch_ms in zip(running.items(), times, strict=True):
        pre, forward, post, whole = (ms / options.batch for ms in batch_ms)
        error = _score_error(pipeline, frame, expected)
        timings.append(Timing(row.engine, row.precision, row.load_s, pre, forward, post, 1000 / whole, error))
    return timings + unavailable


def forward_ms(models: Sequence[Model], seconds: float) -> tuple[float, ...]:
    """The time of each model's forward pass on the CPU, in the engine that `auto` chooses."""
    engines = [start_engine(model, InferenceOptions(device="cpu")) for model in models]
    jobs: list[Stages] = [[partial(engine.prepare, fit="stretch"), engine.forward] for engine in engines]
    picture = seeded_picture(models[0].graph.size, models[0].graph.input_shape.channels, 0)
    return tuple(forward for _, forward in _median_ms(jobs, [picture], seconds, torch.device("cpu")))


def table(timings: Sequence[Timing]) -> Iterator[str]:
    """The lines that the command prints."""
    yield "engine       precision  load s  pre ms  forward ms  post ms  pictures/s    error"
    for row in timings:
        if row.unavailable:
            yield f"{row.engine:12} {row.precision:9}  not available: {row.unavailable}"
        else:
            stages = f"{row.load_s:7.2f} {row.pre_ms:7.2f} {row.forward_ms:11.2f} {row.post_ms:8.2f}"
            yield f"{row.engine:12} {row.precision:9} {stages} {row.pictures_per_s:11.1f} {row.error:8.1e}"


def bench_layers(model: Model, options: BenchOptions) -> list[StageTime]:
    """Time each stage of the forward pass of one picture, on a CPU."""
    if options.batch != 1:
        raise DarknetError("--per-layer times one picture, so leave out --batch")
    inference = options.inference(options.engine or AUTO, options.precision or "fp32", options.device or "cpu")
    pipeline = unnamed_pipeline(with_some_weights(model), inference)
    x = pipeline.engine.prepare([_frame(model, options).pixels], pipeline.fit)
    return pipeline.engine.time_stages(x, options.seconds)


def layer_table(stages: Sequence[StageTime]) -> Iterator[str]:
    """The lines that `bench --per-layer` prints."""
    total = sum(stage.ms for stage in stages)
    yield "layers         ms  of all  of peak  tasks  kernels"
    for stage in stages:
        layers = "-".join(map(str, sorted({*stage.layers[:1], *stage.layers[-1:]}))) or "input"
        shares = f"{stage.ms / total:7.1%} {stage.share_of_peak:8.0%}"
        yield f"{layers:8} {stage.ms:8.3f} {shares} {stage.tasks:6}  {', '.join(stage.kernels)}"
    yield f"all      {total:8.3f} {1:7.1%} {sum(stage.ms * stage.share_of_peak for stage in stages) / total:8.0%}"


def _frame(model: Model, options: BenchOptions) -> Frame:
    picture = seeded_picture(_SEEDED_SIZE, 3, 0) if options.image is None else options.image
    return as_frame(picture, model.graph.input_shape.channels, is_as_darknet(options.pixels))


def _start_all(
    model: Model, options: BenchOptions, device: torch.device, frame: Frame
) -> tuple[dict[Pipeline[Any], Timing], list[Timing]]:
    """Start the engines. Gives the rows of those that started, and those of the others. At least one must start."""
    running = {}
    unavailable = []
    for engine, precision in _engines_and_precisions(options, device):
        started = time.perf_counter()
        try:
            with warnings.catch_warnings():
                if options.precision is None:  # a precision that is only emulated is timed only if it was named
                    warnings.filterwarnings("error", ".* is emulated", DarknetWarning)
                row = options if precision == "int8" else replace(options, calibrate=None)
                pipeline = unnamed_pipeline(model, row.inference(engine, precision, device))
        except (DarknetError, DarknetWarning) as error:
            unavailable.append(Timing(engine, precision, unavailable=str(error)))
        else:
            pipeline.predict([frame])
            running[pipeline] = Timing(pipeline.engine.name, precision, time.perf_counter() - started)
    if not running:
        raise DarknetError(str(unavailable[0].unavailable))
    return running, unavailable


def _engines_and_precisions(options: BenchOptions, device: torch.device) -> Iterator[tuple[str, str]]:
    """The engine and the precision of each row: those that the options name, or else all that suit the device."""
    usual = [name for name, spec in reversed(ENGINES.items()) if spec.is_automatic and device.type in spec.devices]
    for engine in [options.engine] if options.engine else usual:
        offered = ENGINES[engine].precisions if engine in ENGINES else ("fp32",)
        for precision in [options.precision] if options.precision else offered:
            yield engine, precision


@torch.no_grad()
def with_some_weights(model: Model) -> Model:
    """The model itself if it has weights, or else with random ones that act like trained ones.

    Activations then do not die away, and little is found.
    """
    if model.weights.content:
        return model
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        network = build(model)
        for name, tensor in network.named_parameters():
            if name.endswith("bias"):
                tensor.uniform_(-0.5, 0.5)
    for _, layer in prediction_layers(model.graph):
        network.layers[layer.index].bias -= 3
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "generated.weights")
        network.save_weights(path)
        return Model(model.graph, WeightsFile(path))


def _median_ms(jobs: list[Stages], pictures: list[Pixels], seconds: float, device: torch.device) -> list[list[float]]:
    """Time each stage of each job. They take turns in short bursts, so that a busy machine slows them all alike."""

    def run(stages: Stages) -> list[float]:
        value = pictures
        marks = [time.perf_counter()]
        for stage in stages:
            value = stage(value)
            if device.type != "cpu":
                torch.accelerator.synchronize(device)
            marks.append(time.perf_counter())
        return np.diff(marks).tolist()

    samples: list[list[list[float]]] = [[] for _ in jobs]
    for _ in range(_ROUNDS):
        for stages, own in zip(jobs, samples, strict=True):
            time.sleep(_SETTLE_SECONDS)
            for _ in range(1 if device.type == "cpu" else _GPU_WARM_UPS):
                run(stages)
            end = time.perf_counter() + seconds / _ROUNDS
            own.append(run(stages))
            while time.perf_counter() < end:
                own.append(run(stages))
    return [(1000 * np.median(own, axis=0)).tolist() for own in samples]


def _score_error(pipeline: Pipeline[Any], frame: Frame, expected: Sequence[Floats]) -> float:
    """The largest difference between the engine's scores, or a classifier's probabilities, and those in `expected`."""
    engine = pipeline.engine
    decoded = engine.decode(engine.forward(engine.prepare([frame.pixels], pipeline.fit)))
    scores_at = 1 if pipeline.graph.box_heads else 0
    return float(np.abs(decoded[scores_at] - expected[scores_at]).max())
