"""How a run resumes.

1. `resume` only fills in arguments. `resumed` finds the run's last checkpoint, and recalls the options that it had.
2. Whichever weights a run is given, `Start` looks for the training state beside them (see checkpoints.py). With one,
   the run takes up its seed, its best score and its optimiser. The weights themselves tell the iteration.
3. Nothing else needs restoring, since every random draw follows from the seed and a counter (see schedule.py).
4. The state also holds the run's setup, which is all that decides its course. The user is told of any change in it.
5. Before it writes, a run sets aside what is not its own, and whatever of its own it would otherwise lose.
"""

import hashlib
import os
import secrets
from collections.abc import Collection, Sequence
from dataclasses import fields, replace
from pathlib import Path

import torch

from ..base.errors import DarknetError, log, option, warn
from ..base.files import StrPath, recorded_inputs, seen_from, sha256_of
from ..base.outputs import atomic_folder, write_text
from ..base.process_group import ProcessGroup
from ..formats.cfg import Section
from ..model.classes import are_numbers
from ..model.graph import Graph
from ..model.model import Model
from ..model.weights import RandomWeights, WeightsFile
from ..network.network import Network
from .checkpoints import Checkpoints, SavedState, TrainerState, are_same, read_state, state_paths
from .logs import read_log
from .options import TrainingOptions
from .task import Task

# The parts of a setup that are hashes, with the words for them in a message.
_HASHED = {"layers": "the layers", "pictures": "the list of pictures", "labels": "the labels", "teacher": "the teacher"}


def resumed(
    model: Model, options: TrainingOptions, given: Collection[str], checkpoints: Checkpoints
) -> tuple[Model, TrainingOptions]:
    """The model and the options to go on with. The options that were `given` win over those that the run had.

    The command that started a run may be given again with `resume`. Its weights and `clear` then count only while there
    is no checkpoint. Another experiment's counts as none.
    """

    def start_afresh(reason: str, advice: str) -> tuple[Model, TrainingOptions]:
        if isinstance(model.weights, RandomWeights) and not options.clear:
            raise DarknetError(f"{reason}; {advice}")
        log.info("%s, so the run starts", reason)
        return model, options

    label = None if options.clear else checkpoints.label_of(model.weights.path)
    path = checkpoints.path(label or "last")
    if not path.exists():
        advice = f"if the run had a {option('backup')}, give that again"
        return start_afresh(f"there is no {path} to resume from", advice)
    weights = WeightsFile(path, model.graph)
    saved = read_state(path, weights.content.sha256)
    if saved is None:
        reason = f"{path} has no .state file of its own to recall the options from"
        if options.clear:
            return start_afresh(reason, "")
        raise DarknetError(f"{reason}; give it as WEIGHTS")
    other = None if label else _other_input(saved.trainer.origin, _origin_of(model, checkpoints))
    if other or not weights.covers_all_layers(model.graph):
        advice = f"leave out {option('resume')} to start this one, or give that file as WEIGHTS to go on from it"
        return start_afresh(f"{path} is of another experiment, with {other or 'other layers'}", advice)
    try:
        options = options.recalling(saved.trainer.given, given)
    except DarknetError as error:
        raise DarknetError(f"the options that {path} was trained with cannot be recalled: {error}") from None
    log.info("resuming from %s", path)
    return Model(model.graph, weights), replace(options, clear=False, old_names=None)


def _origin_of(model: Model, checkpoints: Checkpoints) -> dict[str, str]:
    """What tells one experiment from another: the path and a digest of its cfg, its data and its first weights."""
    pictures = checkpoints.dataset.pictures("train")
    sizes = [os.path.getsize(picture) for picture in filter(os.path.exists, pictures[:100])]
    inputs: dict[str, tuple[StrPath, object]] = {
        "cfg": (model.graph.file, [(section.name, _entries(section)) for section in model.graph.sections]),
        "data": (checkpoints.dataset.path, [*map(os.path.basename, pictures), *sizes]),
    }
    origin = {"cfg_size": f"{model.graph.net.width}x{model.graph.net.height}"}
    for key, (path, content) in inputs.items():
        origin[key] = seen_from(checkpoints.folder, path)
        origin[f"{key}_digest"] = _digest(repr(content).encode())
    weights = model.weights
    origin["weights"] = seen_from(checkpoints.folder, weights.path) if weights.path else ""
    origin["weights_digest"] = weights.content.sha256 if weights.content else ""
    return origin


def _other_input(then: dict[str, str], now: dict[str, str]) -> str | None:
    """The input that shows a state to be another experiment's. A file that was only edited, or only moved, does not."""
    for key in ("cfg", "data", "weights"):
        if key in then and now[key] and all(then.get(part) != now[part] for part in (key, f"{key}_digest")):
            return f"the {key} {then[key]}" if then[key] else "no WEIGHTS"
    return None


class Start:
    """What a run starts from: a `weights` file or none, and the state `saved` beside it if the run continues that."""

    def __init__(self, model: Model, options: TrainingOptions) -> None:
        self._model = model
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

    def take_over(
        self, checkpoints: Checkpoints, iteration: int, state: TrainerState, graph: Graph, names: Sequence[str]
    ) -> None:
        """Make room in the folder for a run that starts at `iteration`, and write the cfg and names that it uses.

        It continues the folder's run if it starts from one of that run's checkpoints, and not at 0. Otherwise that
        whole run is set aside. Files that were given to this run stay where they are, and are copied.
        """
        own_label = checkpoints.label_of(self.weights)
        label = "last" if self.weights and are_same(self.weights, checkpoints.path("last")) else own_label
        continues = label is not None and iteration > 0
        origin = _origin_of(self._model, checkpoints)
        if continues and own_label:  # the run's first weights are still those that it had, if they are known
            del origin["weights"], origin["weights_digest"]
        state.origin = state.origin | origin
        best = checkpoints.path("best")
        if not (continues and best.exists() and sha256_of(best) == state.best_sha256):
            state.best_score = state.best_sha256 = None

        files = checkpoints.files()
        given = {os.path.realpath(path) for path in (*recorded_inputs(), self._model.weights.path) if path}
        staying = {path for path in files if os.path.realpath(path) in given}
        if own_label and self.saved:
            staying.update(state_paths(checkpoints.path(own_label)))
        with atomic_folder(checkpoints.folder, lambda *_: None) as scratch:
            used_cfg = scratch / checkpoints.used_cfg.name
            graph.write_cfg(used_cfg)  # with the tree and the map that it names
            if graph.frozen:  # no key freezes exactly, so that is a comment
                used_cfg.write_bytes(f"# Trained with --freeze {graph.frozen}\n".encode() + used_cfg.read_bytes())
            if not are_numbers(names):
                write_text(used_cfg.with_suffix(".names"), "".join(f"{name}\n" for name in names))
            if continues:
                leaving, copied = self._at_risk(checkpoints, str(label), iteration, state)
                if leaving or copied or not are_same(used_cfg, checkpoints.used_cfg):
                    copied += [checkpoints.folder / new.name for new in scratch.iterdir()]
                files = [path for path in files if path in (*leaving, *copied)]
                staying.update(copied)
            checkpoints.set_aside(files, staying)

    def _at_risk(
        self, checkpoints: Checkpoints, label: str, iteration: int, state: TrainerState
    ) -> tuple[list[Path], list[Path]]:
        """What a run that continues from `label` would replace: the files to move away, and those to leave a copy of.

        From "last", that is as a rule nothing. From an older checkpoint, it is all that came after.
        """
        last = checkpoints.path("last")
        made_from = self.saved.trainer.last_sha256 if self.saved else None
        is_at_the_end = label == "last" or (last.exists() and sha256_of(last) == made_from)
        labels = filter(None, map(checkpoints.label_of, checkpoints.files()))
        later = ["final", *(each for each in labels if each.isdecimal() and int(each) > iteration)]
        if not is_at_the_end:
            later += ["last", "ema"]

        def files_of(labels: list[str]) -> list[Path]:
            paths = filter(Path.exists, map(checkpoints.path, labels))
            unkept = (path for path in paths if not checkpoints.was_set_aside(path))
            return [file for path in unkept for file in (path, *state_paths(path))]

        leaving = files_of(later)
        copied = []
        # A "best" that the state does not know may still be this run's: C's, or one saved shortly before a kill.
        if state.best_sha256 is None and (self._options.map or not self.saved):
            copied += files_of(["best"])
        elif state.best_sha256 is None:
            leaving += files_of(["best"])
        rows, is_whole = read_log(checkpoints.log)
        then = self.saved.trainer.setup if self.saved else {}
        will_be_redone = is_at_the_end and all(then.get(key) == state.setup[key] for key in ("batch", "size"))
        if not is_whole or (any(row["iteration"] > iteration for row in rows) and not will_be_redone):
            copied += [checkpoints.log, checkpoints.chart]
        return leaving, copied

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
