"""The loop around the updates: scoring, checkpoints and stopping (train_detector)."""

import logging
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from ..base.errors import DarknetError, StopTraining, warn
from ..base.files import sha256_of
from ..base.limits import LackOfMemoryError, explaining_lack_of_memory
from ..layers.backends import DTYPES
from ..model.model import Model
from ..model.weights_file import WeightsFile
from ..network.in_memory import NetworkWeights
from ..network.network import Network
from ..predict.results import NetworkOverflowError
from .checkpoints import Checkpoints, Counters
from .distributed import ProcessGroup
from .loader import MiniBatch, MiniBatches
from .logs import TrainingLogger
from .options import LOSS_PARTS, TrainingOptions, Update
from .schedule import learning_rate
from .signals import deferring_signals
from .task import Task
from .update import Updater, refreshed

TO_SAVE_MEMORY = "raise --subdivisions, or use a smaller size"
_MIN_UPDATES_BETWEEN_SCORES = 100

_log = logging.getLogger("darknet_py")


@dataclass
class TrainingLoop:
    """Runs the updates, and logs, scores and saves between them.

    Every process runs it, but only the main one has a logger and writes files.
    """

    updater: Updater
    task: Task
    mini_batches: MiniBatches
    group: ProcessGroup
    counters: Counters
    checkpoints: Checkpoints
    logger: TrainingLogger | None
    options: TrainingOptions

    def __post_init__(self) -> None:
        self._network, self._net = self.updater.network, self.updater.network.graph.net
        self._has_updated = self._is_stopped = self._is_impatient = False
        self._seen_at_last: int | None = None
        self._refreshed: Network | None = None

    def run(self, first: int, mini_batches: Iterator[MiniBatch]) -> bool:
        """Train on from `first` finished updates, and say whether the run has finished, or has only been stopped.

        It finishes at `max_batches`, or when it runs out of patience. A signal raises KeyboardInterrupt. Whatever ends
        it, the finished updates are saved first, unless the weights are no longer sound.
        """
        with deferring_signals() as signals:
            try:
                if self.logger:
                    self._score_the_earlier_best()
                for iteration in range(first + 1, self._net.max_batches + 1):
                    self._update(iteration, mini_batches)
                    has_signal, is_stopped, is_impatient = self._in_any_process(
                        bool(signals), self._is_stopped, self._is_impatient
                    )
                    if is_impatient or iteration == self._net.max_batches:
                        break
                    if has_signal or is_stopped:
                        raise KeyboardInterrupt if has_signal else StopTraining
            except BaseException as error:
                if self.logger:
                    self._save_on_the_way_out()
                    self.logger.draw()
                if isinstance(error, StopTraining):
                    return False
                raise
            if self.logger:
                self._save_last()
                self._save_final()
                self.logger.draw()
        return True

    def network_to_detect_with(self) -> Network:
        """The network as it is scored, and saved as "best" and "final": with fresh statistics while they are young."""
        if self._refreshed is None:
            age = (self._network.seen // self._net.batch_size - self.counters.started_at) * self._net.subdivisions
            try:
                with explaining_lack_of_memory("a copy of the network", TO_SAVE_MEMORY):
                    self._refreshed = refreshed(
                        self._network, self.mini_batches, len(self.task.train), age, self.updater.layout
                    )
            except DarknetError as error:
                warn(f"batch norm's statistics are not refreshed, so the model may score badly: {error}")
                self._refreshed = self._network
        return self._refreshed

    def _update(self, iteration: int, mini_batches: Iterator[MiniBatch]) -> None:
        started, self._refreshed = time.perf_counter(), None
        with explaining_lack_of_memory(f"{self._net.mini_batch} pictures at a time", self._advice_on_memory):
            loss = self.updater(iteration - 1, mini_batches)
        self._has_updated = True
        if self.logger:
            self._record(self.logger, iteration, loss, time.perf_counter() - started)

    @property
    def _advice_on_memory(self) -> str:
        """It names fp16, since cards before Ampere, such as the T4, only emulate bf16."""
        can_halve = self.group.device.type != "cpu" and DTYPES[self.options.precision] == torch.float32
        return TO_SAVE_MEMORY + (", or --precision fp16" if can_halve else "")

    def _record(self, logger: TrainingLogger, iteration: int, loss: float, seconds: float) -> None:
        """Log a finished update, with the score and the checkpoints that are due. The average loss is C's."""
        counters, net = self.counters, self._net
        counters.average_loss = loss if counters.average_loss is None else 0.9 * counters.average_loss + 0.1 * loss
        rate = learning_rate(net, iteration, counters.seed)
        score, ap = self._score(iteration)
        parts = dict(zip(LOSS_PARTS, self.updater.loss_parts, strict=True)) if self._network.graph.box_heads else {}
        update = Update(
            iteration,
            net.max_batches,
            loss,
            counters.average_loss,
            rate,
            seconds,
            self._network.seen,
            score,
            ap=ap,
            **parts,
        )
        logger.add(update)
        if iteration % self.checkpoints.keep_every == 0:
            self._save(iteration)
        if iteration % self.checkpoints.save_every == 0:
            self._save_last()
        if self.options.on_update:
            try:
                self.options.on_update(update)
            except StopTraining:
                self._is_stopped = True

    def _score_the_earlier_best(self) -> None:
        """Measure the score to beat afresh. The stored one may be of other pictures, another IoU or C's mean."""
        if self.task.score and self.counters.best_score is not None:
            graph = self._network.graph
            with suppress(NetworkOverflowError, LackOfMemoryError):  # the run's own scorings will warn of these
                best = Model(graph, WeightsFile(self.checkpoints.path("best"), graph))
                self.counters.best_score, _ = self.task.score(best)

    def _score(self, iteration: int) -> tuple[float | None, tuple[float, ...] | None]:
        """Score the validation pictures if that is due, and save the weights as "best" unless earlier ones won.

        It is due every `map_epochs` epochs once burn-in is over, and at the last iteration.
        """
        counters, net = self.counters, self._net
        gap = max(self.options.map_epochs * len(self.task.train) // net.batch_size, _MIN_UPDATES_BETWEEN_SCORES)
        due = min(max(counters.last_scored + gap, net.burn_in), net.max_batches)
        if not self.task.score or iteration < due:
            return None, None
        counters.last_scored = iteration
        try:
            score, ap = self.task.score(Model(self._network.graph, NetworkWeights(self.network_to_detect_with())))
        except NetworkOverflowError:
            warn(f"the score at iteration {iteration} is 0, as batch norm's running statistics have not settled yet")
            score, ap = 0, None
        except LackOfMemoryError as error:
            warn(f"iteration {iteration} is not scored, since {error}")
            return None, None
        is_better = counters.best_score is None or score > counters.best_score
        counters.scorings_since_best = 0 if is_better else counters.scorings_since_best + 1
        if self.options.patience and counters.scorings_since_best >= self.options.patience:
            _log.info("%d scorings have brought no new best, so the run ends here", counters.scorings_since_best)
            self._is_impatient = True
        if is_better or score == counters.best_score:
            counters.best_score = score
            counters.best_sha256 = sha256_of(self.checkpoints.save("best", self.network_to_detect_with()))
        return score, ap

    def _save_on_the_way_out(self) -> None:
        """Save "last" if there is anything to save. A failure to do so must not hide what ended the run."""
        if not (self.updater.is_sound and self._has_updated):
            return
        iteration = self._network.seen // self._net.batch_size
        try:
            self._save_last()
            if iteration >= self._net.max_batches:  # only the last scoring was left, so there is nothing to continue
                _log.info("all updates are done, and saved as %s", self._save_final())
                return
        except DarknetError as error:
            warn(f"the updates since the last checkpoint are lost: {error}")
        else:
            _log.info(
                "stopped at iteration %d; to continue, add --resume, or train from %s",
                iteration,
                self.checkpoints.path("last"),
            )

    def _save_last(self) -> None:
        """Write "last" and the moving average, unless they are up to date."""
        if self._seen_at_last != self._network.seen:
            self._save("last")
            if ema := self.updater.optimizer.ema:
                self.checkpoints.save("ema", self._network, instead=ema)
            self._seen_at_last = self._network.seen

    def _save_final(self) -> Path:
        network = self.network_to_detect_with()
        counters = replace(self.counters, last_sha256=sha256_of(self.checkpoints.path("last")))
        return self.checkpoints.save("final", network, self.updater.state(counters, network is not self._network))

    def _save(self, label: str | int) -> Path:
        return self.checkpoints.save(label, self._network, self.updater.state(self.counters))

    def _in_any_process(self, *flags: bool) -> list[bool]:
        """Whether each flag is set in any process, so that all stop after the same update."""
        if self.group.world_size == 1:
            return list(flags)
        return self.group.all_reduce(torch.tensor(flags, dtype=torch.float32, device=self.group.device)).bool().tolist()
