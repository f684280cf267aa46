"""Checkpoints: weights files under C's names, each with a training state beside it.

A state holds what the weights do not, so that a run continues exactly. It is a NumPy .npz file with no pickled objects:
the optimiser's arrays, and JSON under the name "about". resuming.py tells how a run takes it up.
"""

import filecmp
import json
import math
import os
import re
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self, get_origin, get_type_hints

import numpy as np
import torch
from torch import Tensor

from ..base.errors import DarknetError, muting, option, warn
from ..base.files import StrPath, as_path, sha256_of, translating_os_errors
from ..base.outputs import atomic, atomic_folder, locked, reading_archive, remove_abandoned, set_aside
from ..data.dataset import DarknetDataset
from ..model.graph import Graph
from ..model.weights import write_weights
from ..network.network import Network, layer_arrays
from .recipe import write_used_cfg

STATE_VERSION = 4

_IF_DAMAGED = "this training state is damaged; delete it to go on from the weights alone"
_SETUP_KEYS_BEFORE_VERSION_4 = {
    "the layers": "layers",
    "the list of pictures": "pictures",
    "the labels": "labels",
    "the frozen layers": "freeze",
    "the precision": "precision",
    "the sparsity": "sparsity",
    "the teacher": "teacher",
    "the seed": "seed",
}


@dataclass
class TrainerState:
    """The plain values that a run needs in order to continue. The fields' names are keys in the state file."""

    seed: int
    started_at: int = 0  # the iteration from which batch norm's statistics have followed this data
    average_loss: float | None = None
    last_scored: int = 0  # the iteration
    scorings_since_best: int = 0
    best_score: float | None = None
    best_sha256: str | None = None  # of the weights file that has `best_score`
    last_sha256: str | None = None  # in the state of "final": of the "last" that it was made from
    fp16_scale: float | None = None
    fp16_good_updates: int | None = None  # since the loss scale last changed
    given: dict[str, Any] = field(default_factory=dict)  # the options that `resume` recalls
    setup: dict[str, str] = field(default_factory=dict)  # see `setup_of` in resuming.py


@dataclass(frozen=True)
class SavedState:
    """What a .state file holds.

    `arrays` is what `Optimizer.state` gives. If the weights have refreshed statistics, it also has those that training
    goes on with, under names such as "statistics/3.mean".
    """

    trainer: TrainerState
    arrays: dict[str, Tensor]


class Checkpoints:
    """A run's files in the backup folder, each named `<cfg>_<label>.weights`.

    The label is "last", "best", "final", "ema" or an iteration. "last" is rewritten every `save_every` updates, and a
    numbered file is added every `keep_every`.
    """

    def __init__(self, dataset: DarknetDataset, graph: Graph, backup: StrPath | None) -> None:
        settings = dataset.settings
        self.folder = settings.folder("backup") if backup is None else as_path(backup)
        self.save_every = settings.number("savelast", 100)
        self.keep_every = settings.number("saveweights", 1000 if graph.net.max_batches < 10_000 else 10_000)
        self.name = Path(graph.file).name.partition(".")[0]  # up to the first dot (basecfg)
        self.log = self.folder / f"{self.name}.csv"
        self.tensorboard = self.folder / "tensorboard" / self.name
        self._protected = {"final", "best"}  # an earlier run's file with such a label is set aside, not overwritten

    def path(self, label: str | int) -> Path:
        return self.folder / f"{self.name}_{label}.weights"

    def label_of(self, weights: Path | None) -> str | None:
        """The label under which these weights lie in the folder, by whichever path they were named."""
        if weights is None:
            return None
        real = Path(os.path.realpath(weights))
        label = real.stem.removeprefix(f"{self.name}_")
        return label if Path(os.path.realpath(self.path(label))) == real else None

    @contextmanager
    def claimed(self) -> Iterator[Self]:
        """Check that the folder can be written before hours are spent, and keep other runs of this name out of it."""
        with translating_os_errors(self.folder, "write"):
            self.folder.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryFile(dir=self.folder):
                pass
            remove_abandoned(self.folder)
        advice = f"stop it, rename the cfg, or use {option('backup')} for another"
        with locked(self.folder / self.name, f"another run is writing {self.path('*')}; {advice}"):
            yield self

    def prepare(self, start: Path | None, iteration: int, state: TrainerState) -> None:
        """Protect what an earlier run left in the folder.

        `start` is the weights file that this run starts from, at `iteration`. It is overwritten only if it is the
        "last" that the run continues. `state.best_score` is cleared unless it is that of the folder's "best".
        """
        last, final, best = map(self.path, ("last", "final", "best"))
        is_finished = last.exists() and final.exists() and _was_made_from(final, last)
        label = self.label_of(start)
        goes_on_for_longer = is_finished and label in ("last", "final") and iteration > 0
        if final.exists() and not goes_on_for_longer:
            warn(
                f"{final} is from a finished run. It will be kept under another name, but that run's "
                f"other checkpoints will be overwritten; use {option('backup')} for a new folder"
            )
        if label == "last" and iteration == 0:
            warn(f"this run starts again at iteration 0; to continue where {last} stopped, leave out {option('clear')}")
            self._set_aside("last")
        elif label != "last" and last.exists() and not is_finished:
            warn(f"{last} is from an unfinished run, which this one does not continue; to do so, train from that file")
            self._set_aside("last")
        if best.exists() and sha256_of(best) == state.best_sha256:
            self._protected.remove("best")
        else:  # the score to beat is not that of this folder's file
            state.best_score = None
        if label and label != "last":
            self._protected.add(label)

    def save(
        self, label: str | int, network: Network, state: SavedState | None = None, instead: Mapping[str, Tensor] = {}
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
        used = self.folder / f"{self.name}_used.cfg"

        def keep_if_different(new: Path, place: Path) -> None:
            if place == used and used.exists() and not filecmp.cmp(new, used, shallow=False):
                set_aside(used)

        with atomic_folder(self.folder, keep_if_different) as scratch:
            write_used_cfg(graph, scratch / used.name)  # with the tree and the map that it names

    def _set_aside(self, label: str | int) -> None:
        earlier = self.path(label)
        warn(f"the earlier {earlier.name} is kept as {set_aside(earlier, state_paths)}")


def _was_made_from(final: Path, last: Path) -> bool:
    """Whether the two are of the same update. They differ in batch norm's statistics if those were refreshed."""
    with suppress(DarknetError), muting():
        state = read_state(final, sha256_of(final))
        if state and state.trainer.last_sha256:
            return state.trainer.last_sha256 == sha256_of(last)
    return filecmp.cmp(last, final, shallow=False)


def state_paths(weights: Path) -> tuple[Path, Path]:
    """The state file of these weights, and the name that a new one has until the weights are in place."""
    return weights.with_suffix(".state"), weights.with_suffix(".state-new")


def write_state(path: Path, state: SavedState, checksum: str) -> None:
    about = json.dumps({"version": STATE_VERSION, "weights_sha256": checksum, "trainer": asdict(state.trainer)})
    arrays = {name: tensor.detach().cpu().contiguous().numpy() for name, tensor in state.arrays.items()}
    with atomic(path, durable=True) as scratch, scratch.open("wb") as file:
        np.savez(file, about=about, **arrays)  # type: ignore[arg-type]


def read_state(weights: Path, checksum: str) -> SavedState | None:
    """Read the state that was saved with exactly these weights, going by their checksum. Give None if there is none."""
    paths = [path for path in state_paths(weights) if path.exists()]
    for path in paths:
        with reading_archive(path, STATE_VERSION, _IF_DAMAGED) as (about, archive):
            if about["weights_sha256"] == checksum:
                values = about["trainer"] if about["version"] >= 4 else _as_version_4(about["counters"])
                arrays = {name: torch.from_numpy(archive[name]) for name in archive if name != "about"}
                return _checked(SavedState(TrainerState(**values), arrays))
    if paths:
        warn(f"{paths[0]} belongs to other weights, so momentum starts afresh")
    return None


def _as_version_4(old: dict[str, Any]) -> dict[str, Any]:
    """Bring the values of versions 1 to 3 up to date.

    Those had the batch and the size as flags, under "options". Version 1 had no setup, and the next two used phrases
    as its keys. Before version 3, those flags and the length were all that `resume` could recall.
    """
    values = dict(old)
    flags = dict(re.findall(r"--(batch|subdivisions|size) (\S+)", values.pop("options", None) or ""))
    setup = {_SETUP_KEYS_BEFORE_VERSION_4.get(key, key): value for key, value in (old.get("setup") or {}).items()}
    setup |= flags
    given = old.get("given")
    if given is None:
        given = {key: int(setup[key]) for key in ("batch", "subdivisions", "max_batches") if key in setup}
        given["map"] = old.get("best_score") is not None
        if "size" in setup:
            given["size"] = [int(side) for side in setup["size"].split("x")]
    return values | {"setup": setup, "given": given}


def _checked(state: SavedState) -> SavedState:
    """Raise a ValueError, which counts as damage, for a value that no run would have saved."""
    for name, kind in get_type_hints(TrainerState).items():
        value = getattr(state.trainer, name)
        if get_origin(kind) is dict:
            kind = dict
        is_right_type = isinstance(value, kind) or (isinstance(value, int) and isinstance(0.0, kind))
        if not is_right_type or (isinstance(value, int | float) and not math.isfinite(value)):
            raise ValueError(f"{name} is {value!r}")
    if state.trainer.seed < 0:
        raise ValueError("the seed is negative")
    if not all(array.is_floating_point() and array.isfinite().all() for array in state.arrays.values()):
        raise ValueError("an array holds something other than finite floats")
    return state
