"""`--resume`: finding a run's last checkpoint, and the options that it was trained with."""

import logging
import re
from dataclasses import replace
from typing import Any

from ..base.errors import DarknetError
from ..model.model import Model
from ..model.weights import RandomWeights
from ..model.weights_file import WeightsFile
from .checkpoints import Checkpoints
from .options import TrainingOptions
from .state import Counters, read_state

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
