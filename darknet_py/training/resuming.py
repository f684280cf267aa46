"""`--resume`: finding a run's last checkpoint, and the options that it was trained with.

Describes what decides the course of a run, so that a continued run can say whether it is the same one.
"""

import hashlib
import logging
import os
import re
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from ..base.errors import DarknetError, warn
from ..formats.cfg import Section
from ..model.graph import Graph
from ..model.model import Model
from ..model.weights import RandomWeights
from ..model.weights_file import WeightsFile
from .checkpoints import Checkpoints, Counters, read_state
from .options import TrainingOptions
from .task import Task

_log = logging.getLogger("darknet_py")


def resumed(model: Model, options: TrainingOptions, checkpoints: Checkpoints) -> tuple[Model, TrainingOptions]:
    """The model and the options to go on with.

    The line that started a run may be given again with `--resume`. Its weights and `--clear` then count only while
    there is no checkpoint.
    """
    is_own = checkpoints.label_of(model.weights.path) is not None and not options.clear
    path = model.weights.path if is_own and model.weights.path else checkpoints.path("last")
    if not path.exists():
        if isinstance(model.weights, RandomWeights) and not options.clear:
            raise DarknetError(f"there is no {path} to resume from; if the run had a --backup, give that again")
        _log.info("there is no %s yet, so the run starts", path)
        return model, options
    weights = WeightsFile(path, model.graph)
    if (state := read_state(path, weights.content.sha256)) is None:
        raise DarknetError(f"{path} has no .state file of its own to recall the options from; give it as WEIGHTS")
    try:
        options = options.recalling(_options_in(state.counters))
    except DarknetError as error:
        raise DarknetError(f"the options that {path} was trained with cannot be recalled: {error}") from None
    _log.info("resuming from %s", path)
    return Model(model.graph, weights), replace(options, clear=False, old_names=None)


def _options_in(counters: Counters) -> dict[str, Any]:
    """Before version 3, a state had only the batch, the size and the length."""
    if counters.given is not None:
        return counters.given
    options: dict[str, Any] = {"map": counters.best_score is not None}
    if flags := re.fullmatch(r"--batch (\d+) --subdivisions (\d+) --size (\d+)x(\d+)", counters.options or ""):
        batch, subdivisions, *size = map(int, flags.groups())
        options |= {"batch": batch, "subdivisions": subdivisions, "size": size}
    if (length := str((counters.setup or {}).get("max_batches"))).isdecimal():
        options["max_batches"] = int(length)
    return options


# These are in the flags, or change nothing that is learned.
_IGNORED_KEYS = {"names", "width", "height", "batch", "subdivisions"}


def flags_of(graph: Graph) -> str:
    """The batch and the size, as the flags that would set them."""
    return "--batch {} --subdivisions {} --size {}x{}".format(graph.net.batch, graph.net.subdivisions, *graph.size)


def setup_of(graph: Graph, task: Task, options: TrainingOptions, seed: int) -> dict[str, str]:
    """Each part of the setup, under the name that a message gives it. A data set that has moved is still the same."""
    net = {key.name: str(getattr(graph.net, key.name)) for key in fields(graph.net) if key.name not in _IGNORED_KEYS}
    layers = [(node.section.name, sorted(_entries(node.section))) for node in graph.nodes]
    train = task.train
    names = "\n".join(map(os.path.basename, train.pictures))
    return net | {
        "the layers": _digest(repr(layers).encode()),
        "the list of pictures": _digest(os.fsencode(names)),
        "the labels": _digest(train.rows.astype("<f4").tobytes() + train.ends.astype("<i8").tobytes()),
        "the frozen layers": str(graph.frozen),
        "the precision": options.precision,
        "the sparsity": str(options.sparsity),
        "the teacher": task.teacher.digest if task.teacher else "none",
        "the seed": str(seed),
    }


def say_how_it_continues(weights: Path | None, saved: Counters, now: Counters, is_on_cpu: bool) -> None:
    """Say whether the run that saved this state would have done just what this one will."""
    then = saved.setup or {}
    changed = [part for part, value in (now.setup or {}).items() if then.get(part, value) != value]
    # Raising max_batches is the way to go on for longer, so it is no warning. But schedules are shares of it.
    is_as_long = "max_batches" not in changed
    changed = [part for part in changed if part != "max_batches"]
    if saved.options not in (now.options, None):
        warn(f"{weights} was trained with {saved.options}, and goes on with {now.options}")
    elif not changed:
        is_exact = then and is_as_long and is_on_cpu  # a GPU's sums come in any order
        _log.info("continuing%s from the training state beside the weights", " exactly," if is_exact else "")
    if not is_as_long:
        _log.info("max_batches was %s, so whatever follows it, such as a poly or sgdr rate, jumps", then["max_batches"])
    if changed:
        warn(f"the run goes on from {weights}, but not as it would have, since this has changed: {', '.join(changed)}")


def _entries(section: Section) -> list[tuple[str, str]]:
    return [(key, "".join(entry.value.split())) for key, entry in section.entries.items()]


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
