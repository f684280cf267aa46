"""Checkpoints: weights files under C's names, with a training state beside them.

The training state: what a checkpoint holds besides the weights, so that a run continues exactly.

A state is a NumPy .npz file with no pickled objects. It holds the optimiser's arrays, and JSON under the name "about".
"""

import filecmp
import json
import math
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from itertools import count
from pathlib import Path
from typing import Any, get_type_hints

import numpy as np
import torch
from torch import Tensor

from ..base.errors import DarknetError, muting, warn
from ..base.files import sha256_of, translating_os_errors
from ..base.outputs import atomic, locked, reading_archive, remove_abandoned, scratch_folder
from ..model.graph import Graph
from ..model.weights_file import write_weights
from ..network.network import Network, layer_arrays
from .recipe import write_used_cfg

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


class Checkpoints:
    """A run's files in the backup folder, each named `<cfg>_<label>.weights`.

    The label is "last", "best", "final", "ema" or an iteration. "last" is rewritten every `save_every` updates, and a
    numbered file is added every `keep_every`.
    """

    def __init__(self, folder: Path, cfg: str, *, save_every: int, keep_every: int) -> None:
        self.save_every, self.keep_every = save_every, keep_every
        self.folder = folder
        self.name = Path(cfg).name.partition(".")[0]  # up to the first dot (basecfg)
        self._protected = {"final", "best"}  # an earlier run's file with such a label is set aside, not overwritten

    def path(self, label: str | int) -> Path:
        return self.folder / f"{self.name}_{label}.weights"

    @property
    def log(self) -> Path:
        return self.folder / f"{self.name}.csv"

    @property
    def used_cfg(self) -> Path:
        return self.folder / f"{self.name}_used.cfg"

    def label_of(self, weights: Path | None) -> str | None:
        """The label under which these weights lie in the folder, by whichever path they were named."""
        if weights is None:
            return None
        real = Path(os.path.realpath(weights))
        label = real.stem.removeprefix(f"{self.name}_")
        return label if Path(os.path.realpath(self.path(label))) == real else None

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Check that the folder can be written before hours are spent, and keep other runs of this name out of it."""
        with translating_os_errors(self.folder, "write"):
            self.folder.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryFile(dir=self.folder):
                pass
            remove_abandoned(self.folder)
        if_taken = f"another run is writing {self.path('*')}; stop it, rename the cfg, or use --backup for another"
        with locked(self.folder / self.name, if_taken):
            yield

    def prepare(self, start: Path | None, iteration: int, counters: Counters) -> None:
        """Protect what an earlier run left in the folder.

        `start` is the weights file that this run starts from, at `iteration`. It is overwritten only if it is the
        "last" that the run continues. `counters.best_score` is cleared unless it is that of the folder's "best".
        """
        last, final, best = map(self.path, ("last", "final", "best"))
        is_finished = last.exists() and final.exists() and _was_made_from(final, last)
        label = self.label_of(start)
        goes_on_for_longer = is_finished and label in ("last", "final") and iteration > 0
        if final.exists() and not goes_on_for_longer:
            warn(
                f"{final} is from a finished run. It will be kept under another name, but that run's "
                "other checkpoints will be overwritten; use --backup for a new folder"
            )
        if label == "last" and iteration == 0:
            warn(f"this run starts again at iteration 0; to continue where {last} stopped, leave out --clear")
            self._set_aside("last")
        elif label != "last" and last.exists() and not is_finished:
            warn(f"{last} is from an unfinished run, which this one does not continue; to do so, train from that file")
            self._set_aside("last")
        if best.exists() and sha256_of(best) == counters.best_sha256:
            self._protected.remove("best")
        else:  # the score to beat is not that of this folder's file
            counters.best_score = None
        if label and label != "last":
            self._protected.add(label)

    def save(
        self, label: str | int, network: Network, state: TrainingState | None = None, instead: Mapping[str, Tensor] = {}
    ) -> Path:
        """Write the weights, and the state if one is given. Tensors in `instead` replace the network's of that name.

        A kill at any point leaves weights with a matching state, either both old or both new: the new state is written
        under a pending name, then the weights are replaced, and only then does the state take its real name.
        """
        path = self.path(label)
        current, pending = state_paths(path)
        with atomic(path, durable=True) as scratch:
            write_weights(scratch, network.graph.nodes, network.header, layer_arrays(network, path, instead))
            if str(label) in self._protected and path.exists():
                self._set_aside(label)
            self._protected.discard(str(label))
            if state:
                write_state(pending, state, sha256_of(scratch))
        if state:
            with translating_os_errors(current, "write"):
                pending.replace(current)
        return path

    def save_cfg(self, graph: Graph) -> None:
        """Write the cfg that the run uses. Another that is there goes with earlier weights, and so is kept."""
        with translating_os_errors(self.used_cfg, "write"), scratch_folder(self.folder) as scratch:
            write_used_cfg(graph, new := scratch / self.used_cfg.name)
            if self.used_cfg.exists() and not filecmp.cmp(new, self.used_cfg, shallow=False):
                choices = (self.used_cfg.with_suffix(f".old{number}.cfg") for number in count(1))
                self.used_cfg.rename(next(path for path in choices if not path.exists()))
            for file in scratch.iterdir():  # with the tree and the map that it names
                file.replace(self.folder / file.name)

    def _set_aside(self, label: str | int) -> None:
        """Copy a checkpoint and its state to the first free label of the form `<label>.old<number>`."""
        earlier = self.path(label)
        choices = (self.path(f"{label}.old{number}") for number in count(1))
        kept = next(path for path in choices if not path.exists())
        for old, new in zip((earlier, *state_paths(earlier)), (kept, *state_paths(kept)), strict=True):
            if old.exists():
                with atomic(new) as scratch:
                    shutil.copyfile(old, scratch)
        warn(f"the earlier {earlier.name} is kept as {kept}")


def _was_made_from(final: Path, last: Path) -> bool:
    """Whether the two are of the same update. They differ in batch norm's statistics if those were refreshed."""
    with suppress(DarknetError), muting(True):
        if (state := read_state(final, sha256_of(final))) and state.counters.last_sha256:
            return state.counters.last_sha256 == sha256_of(last)
    return filecmp.cmp(last, final, shallow=False)
