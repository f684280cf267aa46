"""Checkpoints: weights files under C's names, each with a training state beside it.

A state holds what the weights do not, so that a run continues exactly. It is a NumPy .npz file with no pickled objects:
the optimiser's arrays, and JSON under the name "about". resuming.py tells how a run takes it up.
A folder holds one run of each name. The files of earlier ones are in its subfolders NAME.old1, NAME.old2 and so on.
"""

import filecmp
import json
import math
import os
import re
import shutil
import tempfile
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self, get_origin, get_type_hints

import numpy as np
import torch
from torch import Tensor

from ..base.errors import option, warn
from ..base.files import StrPath, as_path, sha256_of, translating_os_errors
from ..base.outputs import atomic, copy_file, free_path, locked, reading_archive, set_aside
from ..data.dataset import DarknetDataset
from ..model.graph import Graph
from ..model.weights import write_weights
from ..network.network import Network, layer_arrays

STATE_VERSION = 4

_IF_DAMAGED = "this training state is damaged; delete it to go on from the weights alone"
_LABELS = r"last|best|final|ema|\d+"
# What follows the run's name in the names of its files. pjreddie's Darknet calls the last checkpoint NAME.backup.
_ENDINGS = rf"_({_LABELS})\.(weights|state|state-new)|_used(\.cfg|\.names|-\d+\.\w+)|\.csv|\.backup"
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
    origin: dict[str, str] = field(default_factory=dict)  # see `_origin_of` there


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
        self.dataset = dataset
        settings = dataset.settings
        self.folder = settings.folder("backup") if backup is None else as_path(backup)
        self.save_every = settings.number("savelast", 100)
        self.keep_every = settings.number("saveweights", 1000 if graph.net.max_batches < 10_000 else 10_000)
        self.name = Path(graph.file).name.partition(".")[0]  # up to the first dot (basecfg)
        self.log = self.folder / f"{self.name}.csv"
        self.tensorboard = self.folder / "tensorboard" / self.name
        self.chart = self.folder / f"chart_{self.name}.png"  # chart.png is shared, so C keeps this copy of it too
        self.used_cfg = self.folder / f"{self.name}_used.cfg"

    def path(self, label: str | int) -> Path:
        return self.folder / f"{self.name}_{label}.weights"

    def label_of(self, weights: Path | None) -> str | None:
        """The label under which these weights lie in the folder, by whichever path they were named."""
        if weights is None:
            return None
        real = Path(os.path.realpath(weights))
        label = real.stem.removeprefix(f"{self.name}_")
        is_checkpoint = re.fullmatch(_LABELS, label) and Path(os.path.realpath(self.path(label))) == real
        return label if is_checkpoint else None

    @contextmanager
    def claimed(self) -> Iterator[Self]:
        """Check that the folder can be written before hours are spent, and keep other runs of this name out of it."""
        with translating_os_errors(self.folder, "write"):
            self.folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self.folder).close()
        advice = f"stop it, rename the cfg, or use {option('backup')} for another"
        with locked(self.folder / self.name, f"another run is writing {self.path('*')}; {advice}"):
            yield self

    def files(self) -> list[Path]:
        """All that a run of this name has left in the folder, be it ours or C's."""
        endings = {path.name[len(self.name) :] for path in self.folder.iterdir()}
        named = [self.folder / f"{self.name}{ending}" for ending in endings if re.fullmatch(_ENDINGS, ending)]
        return [path for path in (*named, self.chart, self.tensorboard) if path.exists()]

    def set_aside(self, files: Collection[Path], staying: Collection[Path]) -> None:
        """Move files into a new subfolder, under their own names. Those that are `staying` are copied there.

        The subfolder gets its number only once it is complete, so after a kill the next run goes on filling it.
        "last" goes first, so that `resume` cannot take up a run that is half gone.
        """
        unfinished = self.folder / f"{self.name}.old"
        order = [self.path("last"), *state_paths(self.path("last")), *sorted(files)]
        with translating_os_errors(unfinished, "write"):
            for path in filter(files.__contains__, dict.fromkeys(order)):
                kept = free_path(unfinished / path.relative_to(self.folder))
                kept.parent.mkdir(parents=True, exist_ok=True)
                if path in staying:
                    copy_file(path, kept)
                elif path.is_symlink():  # a relative link would break
                    kept.symlink_to(path.resolve())
                    path.unlink()
                else:
                    shutil.move(path, kept)
            if unfinished.is_dir():
                whole = unfinished.rename(free_path(unfinished, "{stem}.old{n}", start=1))
                warn(f"the earlier files of {self.name} are kept in {whole}")

    def was_set_aside(self, path: Path) -> bool:
        copies = (folder / path.name for folder in self.folder.glob("*.old[0-9]*"))
        return any(are_same(path, copy) for copy in copies)

    def claim_chart(self, chart: Path) -> None:
        """Before a chart is drawn over, see that its run has a copy. C's runs and older ones of ours may have none.

        It is taken to be of the run that saved weights last.
        """
        copies = [*self.folder.glob("chart_*.png"), *self.folder.glob("*.old*/chart_*.png")]
        if not chart.is_file() or any(are_same(chart, copy) for copy in copies):
            return
        weights = filter(Path.is_file, self.folder.glob("*_*.weights"))
        newest = max(weights, key=os.path.getmtime, default=None)
        copy = newest and self.folder / f"chart_{newest.name.rpartition('_')[0]}.png"
        if copy and chart.suffix == ".png" and not copy.exists():
            copy_file(chart, copy)
        elif chart == self.folder / "chart.png":
            set_aside(chart)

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
            if state:
                write_state(pending, state, sha256_of(scratch))
        if state:
            with translating_os_errors(current, "write"):
                pending.replace(current)
        return path


def are_same(one: Path, other: Path) -> bool:
    return one.is_file() and other.is_file() and filecmp.cmp(one, other, shallow=False)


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
