"""The training state: what a checkpoint holds besides the weights, so that a run continues exactly.

A state is a NumPy .npz file with no pickled objects. It holds the optimiser's arrays, and JSON under the name "about".
"""

import json
import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, get_type_hints

import numpy as np
import torch
from torch import Tensor

from ..base.errors import warn
from ..formats.archive import reading_archive
from ..formats.atomic import atomic

STATE_VERSION = 3

_IF_DAMAGED = "this training state is damaged; delete it to go on from the weights alone"


@dataclass
class Counters:
    """The plain values that a run needs in order to continue. The fields' names are keys in the state file."""

    seed: int
    average_loss: float | None = None
    best_score: float | None = None
    last_scored: int = 0  # the iteration
    fp16_scale: float | None = None
    fp16_good_updates: int | None = None  # since the loss scale last changed
    best_sha256: str | None = None  # of the weights file that has `best_score`
    options: str | None = None  # the batch and the size, as flags
    setup: dict | None = None  # type: ignore[type-arg]  # see continuing.py; version 1 has none
    # Version 3 added the rest.
    started_at: int = 0  # the iteration from which batch norm's statistics have followed this data
    scorings_since_best: int = 0
    given: dict | None = None  # type: ignore[type-arg]  # the options that `resume` recalls
    last_sha256: str | None = None  # in the state of "final": of the "last" that it was made from


@dataclass(frozen=True)
class TrainingState:
    """What a checkpoint holds besides the weights.

    `arrays` is what `Optimizer.state` gives. If the weights have refreshed statistics, it also has those that training
    goes on with, under names such as "statistics/3.mean".
    """

    counters: Counters
    arrays: dict[str, Tensor] = field(default_factory=dict)


def state_paths(weights: Path) -> tuple[Path, Path]:
    """The state file of these weights, and the name that a new one has until the weights are in place."""
    return weights.with_suffix(".state"), weights.with_suffix(".state-new")


def write_state(path: Path, state: TrainingState, checksum: str) -> None:
    about = json.dumps({"version": STATE_VERSION, "weights_sha256": checksum, "counters": asdict(state.counters)})
    arrays = {name: tensor.detach().cpu().contiguous().numpy() for name, tensor in state.arrays.items()}
    with atomic(path, durable=True) as scratch, scratch.open("wb") as file:
        np.savez(file, about=about, **arrays)  # type: ignore[arg-type]


def read_state(weights: Path, checksum: str) -> TrainingState | None:
    """Read the state that was saved with exactly these weights, going by their checksum. Give None if there is none."""
    paths = [path for path in state_paths(weights) if path.exists()]
    for path in paths:
        with reading_archive(path, STATE_VERSION, _IF_DAMAGED) as (about, archive):
            if about["weights_sha256"] == checksum:
                return _parse(about, archive)
    if paths:
        warn(f"{paths[0]} belongs to other weights, so momentum starts afresh")
    return None


def _parse(about: dict[str, Any], archive: Mapping[str, Any]) -> TrainingState:
    arrays = {name: torch.from_numpy(archive[name]) for name in archive if name != "about"}
    counters = Counters(**about["counters"])
    for name, kind in get_type_hints(Counters).items():
        value = getattr(counters, name)
        is_right_type = isinstance(value, kind) or (isinstance(value, int) and isinstance(0.0, kind))
        if not is_right_type or (isinstance(value, int | float) and not math.isfinite(value)):
            raise ValueError(f"{name} is {value!r}")
    if counters.seed < 0 or not all(array.is_floating_point() and array.isfinite().all() for array in arrays.values()):
        raise ValueError("the seed is negative, or an array holds something other than finite floats")
    return TrainingState(counters, arrays)
