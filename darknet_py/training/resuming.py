"""How a run resumes.

1. `resume` only fills in arguments. `resumed` finds the run's last checkpoint, and recalls the options that it had.
2. Whichever weights a run is given, `Start` looks for the training state beside them (see checkpoints.py). With one,
   the run takes up its seed, its best score and its optimiser. The weights themselves tell the iteration.
3. Nothing else needs restoring, since every random draw follows from the seed and a counter (see schedule.py).
4. The state also holds the run's setup, which is all that decides its course. The user is told of any change in it.
"""

import hashlib
import os
import secrets
from collections.abc import Collection
from dataclasses import fields, replace

import torch

from ..base.errors import DarknetError, log, option, warn
from ..base.process_group import ProcessGroup
from ..formats.cfg import Section
from ..model.graph import Graph
from ..model.model import Model
from ..model.weights import RandomWeights, WeightsFile
from ..network.network import Network
from .checkpoints import Checkpoints, SavedState, TrainerState, read_state
from .options import TrainingOptions
from .task import Task

# The parts of a setup that are hashes, with the words for them in a message.
_HASHED = {"layers": "the layers", "pictures": "the list of pictures", "labels": "the labels", "teacher": "the teacher"}


def resumed(
    model: Model, options: TrainingOptions, given: Collection[str], checkpoints: Checkpoints
) -> tuple[Model, TrainingOptions]:
    """The model and the options to go on with. The options that were `given` win over those that the run had.

    The command that started a run may be given again with `resume`. Its weights and `clear` then count only while there
    is no checkpoint.
    """
    path = model.weights.path
    if path is None or options.clear or checkpoints.label_of(path) is None:
        path = checkpoints.path("last")
    if not path.exists():
        if isinstance(model.weights, RandomWeights) and not options.clear:
            advice = f"if the run had a {option('backup')}, give that again"
            raise DarknetError(f"there is no {path} to resume from; {advice}")
        log.info("there is no %s yet, so the run starts", path)
        return model, options
    weights = WeightsFile(path, model.graph)
    saved = read_state(path, weights.content.sha256)
    if saved is None:
        raise DarknetError(f"{path} has no .state file of its own to recall the options from; give it as WEIGHTS")
    try:
        options = options.recalling(saved.trainer.given, given)
    except DarknetError as error:
        raise DarknetError(f"the options that {path} was trained with cannot be recalled: {error}") from None
    log.info("resuming from %s", path)
    return Model(model.graph, weights), replace(options, clear=False, old_names=None)


class Start:
    """What a run starts from: a `weights` file or none, and the state `saved` beside it if the run continues that."""

    def __init__(self, model: Model, options: TrainingOptions) -> None:
        self._options = options
        content = model.weights.content
        self.weights = model.weights.path if content else None
        self.saved: SavedState | None = None
        starts_afresh = options.clear or options.old_names
        if self.weights and content and not starts_afresh and model.weights.covers_all_layers(model.graph):
            self.saved = read_state(self.weights, content.sha256)

    def seed(self, group: ProcessGroup) -> int:
        """The user's, or else that of the run continued, or else one that the main process draws for all."""
        if self._options.seed is not None:
            return self._options.seed
        if self.saved:
            return self.saved.trainer.seed
        return group.all_gather(secrets.randbelow(2**31))[0]

    def iteration(self, network: Network) -> int:
        """How many updates count as done: the pictures that the weights have seen, divided by this cfg's batch.

        As in C, the batch that the weights were really trained with plays no part (get_current_batch).
        """
        if self._options.clear or (self._options.epochs and not self.saved):  # a fine-tune gets all of its epochs
            return 0
        net = network.graph.net
        done = network.seen // net.batch_size
        if done < net.max_batches:
            return done
        if self._options.resume and self.saved:
            lengths = f"{option('epochs')} or {option('max_batches')}"
            raise DarknetError(f"the run has finished, at iteration {done:,}; to go on, raise {lengths}")
        raise DarknetError(
            f"{self.weights or 'the network'} has seen {network.seen:,} pictures, which is iteration {done:,} with "
            f"this cfg and not before max_batches={net.max_batches}; use {option('clear', True)} to start at 0, or "
            f"raise {option('max_batches')}"
        )

    def state(self, seed: int, iteration: int, setup: dict[str, str]) -> TrainerState:
        """The trainer's state at the start."""
        earlier = self.saved.trainer if self.saved else TrainerState(seed, started_at=iteration)
        return replace(earlier, seed=seed, setup=setup, given=self._options.to_recall(), last_sha256=None)

    def continues_the_log(self, checkpoints: Checkpoints, now: TrainerState) -> bool:
        """Whether the log's rows after the first iteration are this run's own, and may be written over."""
        if self.saved is None or checkpoints.label_of(self.weights) != "last":
            return False
        return all(self.saved.trainer.setup.get(key) == now.setup[key] for key in ("batch", "subdivisions", "size"))

    def say_how_it_continues(self, now: TrainerState, device: torch.device) -> None:
        """Say whether the run that saved the state would have done just what this one will."""
        then = self.saved.trainer.setup if self.saved else {}
        changed = [key for key, value in now.setup.items() if then.get(key, value) != value]
        # Raising max_batches is the way to go on for longer, so it is no warning.
        doubtful = [_HASHED.get(key, f"{key} (it was {then[key]})") for key in changed if key != "max_batches"]
        if doubtful:
            reason = f"this has changed: {', '.join(doubtful)}"
            warn(f"the run goes on from {self.weights}, but not as it would have, since {reason}")
        elif not changed and "layers" in then and device.type == "cpu":  # a GPU's sums come in any order
            log.info("continuing exactly, from the training state beside the weights")
        else:
            log.info("continuing from the training state beside the weights")
        if "max_batches" in changed:
            message = "max_batches was %s, so whatever follows it, such as a poly or sgdr rate, jumps"
            log.info(message, then["max_batches"])


def setup_of(graph: Graph, task: Task, options: TrainingOptions, seed: int) -> dict[str, str]:
    """All that decides the course of a run. The keys are stored in .state files, so they must not be renamed.

    A data set that has moved is still the same.
    """
    ignored = {"names", "width", "height"}  # the first changes nothing that is learned, and `size` has the others
    net = {key.name: str(getattr(graph.net, key.name)) for key in fields(graph.net) if key.name not in ignored}
    layers = [(node.section.name, sorted(_entries(node.section))) for node in graph.nodes]
    train = task.train
    return net | {
        "size": "{}x{}".format(*graph.size),
        "layers": _digest(repr(layers).encode()),
        "pictures": _digest(os.fsencode("\n".join(map(os.path.basename, train.pictures)))),
        "labels": _digest(train.rows.astype("<f4").tobytes() + train.ends.astype("<i8").tobytes()),
        "freeze": str(graph.frozen),
        "precision": options.precision,
        "sparsity": str(options.sparsity),
        "teacher": task.teacher.digest if task.teacher else "none",
        "seed": str(seed),
    }


def _entries(section: Section) -> list[tuple[str, str]]:
    return [(key, "".join(entry.value.split())) for key, entry in section.entries.items()]


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
