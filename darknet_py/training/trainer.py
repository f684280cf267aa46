"""The `Trainer`: the loop around the updates, with its scoring, checkpoints and ways to stop (train_detector)."""

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field, replace
from itertools import count
from pathlib import Path

import torch

from ..base.errors import DarknetError, StopTraining, log, option, warn
from ..base.files import as_path, sha256_of
from ..base.limits import LackOfMemoryError, explaining_lack_of_memory, require_memory
from ..base.process_group import ProcessGroup
from ..data.dataset import DarknetDataset
from ..data.warnings import warn_of_the_schedule
from ..model.graph import Graph
from ..model.model import Model
from ..model.weights import WeightsFile
from ..network.load import NetworkWeights
from ..network.network import Network
from ..predict.results import NetworkOverflowError
from ..sections.net import NetOptions
from .checkpoints import Checkpoints
from .loader import STOP_SIGNALS, MiniBatch, MiniBatches, count_workers, load, require_workers_to_start
from .logs import TrainingLog, checked_chart, writing_tensorboard
from .options import LOSS_PARTS, TrainingOptions, Update
from .pace import Pace
from .recipe import starting_network, with_shared_batch
from .resuming import Start, setup_of
from .schedule import RandomStream, SizeSchedule, learning_rate, random_for
from .task import Task
from .update import Updater, refreshed

_MIN_UPDATES_BETWEEN_SCORES = 100


@dataclass(frozen=True)
class Training:
    """What `train` made. `weights` is "final", or "last" after StopTraining. `best` and its score need `map`.

    A run on a data set has a `folder`, whose model.weights are its `weights`. `str` gives what the command prints.
    """

    network: Network
    weights: Path
    best: Path | None
    best_score: float | None
    loss: float | None
    iterations: int
    seed: int
    folder: Path | None = None
    _summary: str = field(default="", repr=False)

    def __str__(self) -> str:
        best = [f"best score {self.best_score:.2%}: {self.best}"] if self.best else []
        return self._summary or "\n".join([*best, str(self.weights)])


class Trainer:
    """One run. Every process of the group does the updates, and only the main one scores, logs and saves.

    Making it finds whatever is wrong with the weights or the data. Nothing is written before `run`.
    """

    def __init__(
        self, options: TrainingOptions, dataset: DarknetDataset, model: Model, device: torch.device, group: ProcessGroup
    ) -> None:
        self.options = options
        self.device = device
        self.group = group
        self.start = Start(model, options)
        seed = self.start.seed(group)

        graph = with_shared_batch(model.graph, group.world_size)
        self.pace = Pace(options, graph.net) if options.minutes or options.pace else None
        if self.pace:
            graph = replace(graph, net=self.pace.net)
        sizes = SizeSchedule(graph.resized(options.crop or graph.size), seed)
        sizes.require_all_fit()
        if device.type == "cpu":
            _require_room_for_a_mini_batch(graph.resized(sizes.at(0)))
        torch.manual_seed(random_for(seed, RandomStream.START, 0).integers(2**63))
        self.network = starting_network(replace(model, graph=graph), options, dataset)
        self.first = self.start.iteration(self.network)

        warn_of_the_schedule(model.graph, dataset.report)
        self.task = Task(dataset, graph, options, device)
        self.mini_batches = MiniBatches(self.task.samples, sizes, options.any_orientation)
        self.checkpoints = Checkpoints(dataset, graph, options.backup)
        dataset.report.raise_or_warn()
        self.chart = checked_chart(as_path(options.chart or self.checkpoints.folder / "chart.png"), dataset)

        self.updater = Updater(self.network, device, group, seed, options.precision, options.sparsity)
        self.state = self.start.state(seed, self.first, setup_of(model.graph, self.task, options, seed))
        if self.start.saved:
            self.updater.restore(self.start.saved)
            self.start.say_how_it_continues(self.state, device)

        self._loggers: list[Callable[[Update], None]] = []
        self._refreshed: Network | None = None
        self._seen_at_last_save: int | None = None
        self._has_updated = False
        self._was_asked_to_stop = False
        self._should_stop_early = False

    def run(self) -> Training:
        """Train until `max_batches`, until the patience runs out, or until `on_update` raises StopTraining."""
        workers = count_workers(self.options.workers, self.device, self.group)
        if workers:
            require_workers_to_start()
        numbers = self.mini_batches.numbers_from(self.first, self.group, has_an_end=self.pace is None)
        with ExitStack() as stack:
            training_log = self._open_outputs(stack) if self.group.is_main else None
            loaded = stack.enter_context(closing(load(self.mini_batches, numbers, workers, self.device)))
            signals = stack.enter_context(_deferring_signals())
            if training_log:
                stack.callback(training_log.draw)
            is_finished = self._train(map(self.task.add_pseudo_labels, loaded), signals)

        network = self._network_to_detect_with() if is_finished else self.network
        network.mini_batch_index = 0
        network.graph = replace(network.graph, frozen=0)
        network.requires_grad_().eval().zero_grad()
        return Training(
            network=network,
            weights=self.checkpoints.path("final" if is_finished else "last"),
            best=None if self.state.best_score is None else self.checkpoints.path("best"),
            best_score=self.state.best_score,
            loss=self.state.average_loss,
            iterations=self.iteration,
            seed=self.state.seed,
        )

    @property
    def net(self) -> NetOptions:
        return self.network.graph.net

    @property
    def iteration(self) -> int:
        """How many updates are done."""
        return self.network.seen // self.net.batch_size

    def _open_outputs(self, stack: ExitStack) -> TrainingLog:
        """Claim the backup folder, write what a run starts with, and attach the loggers."""
        options = self.options
        checkpoints = stack.enter_context(self.checkpoints.claimed())
        checkpoints.claim_chart(self.chart)
        self.start.take_over(checkpoints, self.first, self.state, self.network.graph, self.task.names)

        training_log = TrainingLog(
            checkpoints.log,
            self.chart,
            self.first,
            own_chart=checkpoints.chart,
            classes=self.task.scored_classes if self.network.graph.box_heads else None,
            charts_cs_average=options.reports_like_c,
        )
        self._loggers.append(training_log.add)
        if options.tensorboard:
            board = writing_tensorboard(checkpoints.tensorboard, self.first, self.task.scored_classes)
            self._loggers.append(stack.enter_context(board))

        end = f"for {options.minutes:g} min in all" if options.minutes else f"to {self.net.max_batches}"
        log.info("training from iteration %d %s on %s, with seed %d", self.first, end, self.device, self.state.seed)
        if frozen := self.network.graph.frozen:
            log.info("layers 0 to %d are frozen", frozen - 1)
        if options.show_images is not None:
            numbers = range(self.first * self.net.subdivisions, (self.first + 1) * self.net.subdivisions)
            shown = (self.task.add_pseudo_labels(self.mini_batches.at(number)) for number in numbers)
            self.mini_batches.draw(shown, self.task.names, as_path(options.show_images))
        return training_log

    def _train(self, mini_batches: Iterator[MiniBatch], signals: list[float]) -> bool:
        """Do the updates, and say whether the run has finished or has only been stopped.

        A signal raises KeyboardInterrupt. Whatever ends the run, the finished updates are saved first.
        """
        try:
            if self.group.is_main:
                self._score_the_earlier_best()
            for iteration in count(self.first + 1):
                self._update(iteration, mini_batches)
                has_signal, was_asked_to_stop, should_stop_early = self._in_any_process(
                    bool(signals), self._was_asked_to_stop, self._should_stop_early
                )
                if should_stop_early or iteration >= self.net.max_batches:
                    break
                if has_signal:
                    raise KeyboardInterrupt
                if was_asked_to_stop:
                    raise StopTraining
        except BaseException as error:
            if self.group.is_main:
                self._save_on_the_way_out()
            if isinstance(error, StopTraining):
                return False
            raise
        if self.group.is_main:
            self._save_last()
            self._save_final()
        return True

    def _update(self, iteration: int, mini_batches: Iterator[MiniBatch]) -> None:
        self._refreshed = None
        can_halve = self.device.type != "cpu" and self.options.precision in ("fp32", "tf32")
        started = time.perf_counter()
        with explaining_lack_of_memory(f"{self.net.mini_batch} pictures at a time", advice_on_memory(can_halve)):
            loss = self.updater(iteration - 1, mini_batches)
        self._has_updated = True
        seconds = time.perf_counter() - started
        if self.pace:
            self.pace.after_update(iteration, seconds)
            self._take_up_the_pace(self.pace)
        if self.group.is_main:
            self._record(iteration, loss, seconds)

    def _take_up_the_pace(self, pace: Pace) -> None:
        """All processes follow the main one's clock."""
        pace.state = self.group.all_gather(pace.state)[0]
        self.network.graph = replace(self.network.graph, net=pace.net)
        self.state.given["pace"] = pace.state

    def _record(self, iteration: int, loss: float, seconds: float) -> None:
        """Log a finished update, with the score and the checkpoints that are due. The average loss is C's."""
        state = self.state
        state.average_loss = loss if state.average_loss is None else 0.9 * state.average_loss + 0.1 * loss
        score, ap = self._score(iteration) if self._is_scoring_due(iteration) else (None, None)
        parts = dict(zip(LOSS_PARTS, self.updater.loss_parts, strict=True)) if self.network.graph.box_heads else {}
        update = Update(
            iteration=iteration,
            max_batches=self.net.max_batches,
            loss=loss,
            average_loss=state.average_loss,
            rate=learning_rate(self.net, iteration, state.seed),
            seconds=seconds,
            seen=self.network.seen,
            score=score,
            ap=ap,
            **parts,
        )
        for logger in self._loggers:
            logger(update)
        if iteration % self.checkpoints.keep_every == 0:
            self.checkpoints.save(iteration, self.network, self.updater.state(state))
        if iteration % self.checkpoints.save_every == 0:
            self._save_last()
        if self.options.on_update:
            try:
                self.options.on_update(update)
            except StopTraining:
                self._was_asked_to_stop = True

    def _in_any_process(self, *flags: bool) -> list[bool]:
        """Whether each flag is set in any process, so that all stop after the same update."""
        if self.group.world_size == 1:
            return list(flags)
        return self.group.all_reduce(torch.tensor(flags, dtype=torch.float32, device=self.device)).bool().tolist()

    def _is_scoring_due(self, iteration: int) -> bool:
        """It is due every `map_epochs` epochs once burn-in is over, and at the last iteration."""
        if self.pace and self.options.map_epochs == TrainingOptions.map_epochs:
            return self.pace.is_scoring_due(iteration, self.state.last_scored)
        gap = max(self.options.map_epochs * len(self.task.train) // self.net.batch_size, _MIN_UPDATES_BETWEEN_SCORES)
        return iteration >= min(max(self.state.last_scored + gap, self.net.burn_in), self.net.max_batches)

    def _score(self, iteration: int) -> tuple[float | None, tuple[float, ...] | None]:
        """Score the validation pictures, if the run has any, and save the weights as "best" unless earlier ones won."""
        if not self.task.score:
            return None, None
        state = self.state
        state.last_scored = iteration
        started = time.perf_counter()
        try:
            score, ap = self.task.score(Model(self.network.graph, NetworkWeights(self._network_to_detect_with())))
        except NetworkOverflowError:
            warn(f"the score at iteration {iteration} is 0, as batch norm's running statistics have not settled yet")
            score, ap = 0, None
        except LackOfMemoryError as error:
            warn(f"iteration {iteration} is not scored, since {error}")
            return None, None
        is_better = state.best_score is None or score > state.best_score
        state.scorings_since_best = 0 if is_better else state.scorings_since_best + 1
        if self.options.patience and state.scorings_since_best >= self.options.patience:
            log.info("%d scorings have brought no new best, so the run ends here", state.scorings_since_best)
            self._should_stop_early = True
        if is_better or score == state.best_score:
            state.best_score = score
            state.best_sha256 = sha256_of(self.checkpoints.save("best", self._network_to_detect_with()))
        if self.pace:
            self.pace.after_scoring(iteration, time.perf_counter() - started, state.scorings_since_best)
        return score, ap

    def _score_the_earlier_best(self) -> None:
        """Measure the score to beat afresh. The stored one may be of other pictures, another IoU or C's mean."""
        if self.task.score and self.state.best_score is not None:
            graph = self.network.graph
            with suppress(NetworkOverflowError, LackOfMemoryError):  # the run's own scorings will warn of these
                best = Model(graph, WeightsFile(self.checkpoints.path("best"), graph))
                self.state.best_score, _ = self.task.score(best)

    def _network_to_detect_with(self) -> Network:
        """The network as it is scored, and saved as "best" and "final": with fresh statistics while they are young."""
        if self._refreshed is None:
            age = (self.iteration - self.state.started_at) * self.net.subdivisions
            try:
                with explaining_lack_of_memory("a copy of the network", advice_on_memory()):
                    self._refreshed = refreshed(self.network, self.mini_batches, age, self.updater.layout)
            except DarknetError as error:
                warn(f"batch norm's statistics are not refreshed, so the model may score badly: {error}")
                self._refreshed = self.network
        return self._refreshed

    def _save_last(self) -> None:
        """Write "last" and the moving average, unless they are up to date."""
        if self._seen_at_last_save != self.network.seen:
            self.checkpoints.save("last", self.network, self.updater.state(self.state))
            if ema := self.updater.optimizer.ema:
                self.checkpoints.save("ema", self.network, instead=ema)
            self._seen_at_last_save = self.network.seen

    def _save_final(self) -> Path:
        network = self._network_to_detect_with()
        state = replace(self.state, last_sha256=sha256_of(self.checkpoints.path("last")))
        saved = self.updater.state(state, with_statistics=network is not self.network)
        return self.checkpoints.save("final", network, saved)

    def _save_on_the_way_out(self) -> None:
        """Save "last", if the weights are new and sound. A failure to do so must not hide what ended the run."""
        if not (self._has_updated and self.updater.is_sound):
            return
        try:
            self._save_last()
            if self.iteration >= self.net.max_batches:  # only the last scoring was left
                log.info("all updates are done, and saved as %s", self._save_final())
            else:
                message = "stopped at iteration %d; to continue, add %s, or train from %s"
                log.info(message, self.iteration, option("resume", True), self.checkpoints.path("last"))
        except DarknetError as error:
            warn(f"the updates since the last checkpoint are lost: {error}")


def advice_on_memory(can_halve: bool = False) -> str:
    """It names fp16 and not bf16, which cards before Ampere, such as the T4, only emulate."""
    advice = f"raise {option('subdivisions')}, or use a smaller size"
    return f"{advice}, or {option('precision', 'fp16')}" if can_halve else advice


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
    require_memory(4 * pictures * sum(kept.values()), job, advice_on_memory())


@contextmanager
def _deferring_signals() -> Iterator[list[float]]:
    """Hold back the signals to stop, so that the current update can end and be saved. A second Ctrl-C stops at once.

    It yields a list that receives the time of each signal.
    """
    received: list[float] = []

    def note(number: int, _: object) -> None:
        # A quick repeat does not count: torchrun passes on the Ctrl-C that its workers have had already.
        if number == signal.SIGINT and received and time.monotonic() - received[0] > 2:
            raise KeyboardInterrupt
        received.append(time.monotonic())

    numbers = STOP_SIGNALS if threading.current_thread() is threading.main_thread() else []
    # `nohup` starts a run with SIGHUP ignored, so that it outlives its terminal.
    numbers = [each for each in numbers if each.name != "SIGHUP" or signal.getsignal(each) != signal.SIG_IGN]
    previous = {number: signal.signal(number, note) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
