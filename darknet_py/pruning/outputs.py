"""The files that `prune` writes, and the command that fine-tunes them."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from ..base.errors import DarknetError
from ..base.shell import command_line
from ..formats.atomic import scratch_folder
from ..formats.files import StrPath, as_path, translating_os_errors
from ..formats.outputs import require_not_input
from ..network.network import Network

_SUFFIXES = (".cfg", ".weights", ".names")
# docs/pruning.md has the figures for this recipe.
_RECIPE = (
    "--epochs 30 --batch 8 --subdivisions 1 --lr 0.003 --set adam=1 --set decay=0 --set policy=sgdr --set burn_in=20"
)


@dataclass(frozen=True)
class Outputs:
    cfg: Path
    weights: Path
    names: Path

    @classmethod
    def of(cls, out: StrPath, inputs: Sequence[object], force: bool) -> Self:
        """The stem may have dots of its own, as in tiny-0.3, and may be given with one of the suffixes."""
        stem = as_path(out)
        if not stem.name or stem.is_dir() or os.fspath(out).endswith(("/", os.sep)):
            raise DarknetError(f"{stem} is a folder; give --out a name for the files, such as {stem / 'small'}")
        stem = stem.with_suffix("") if stem.suffix in _SUFFIXES else stem
        paths = [stem.with_name(stem.name + suffix) for suffix in _SUFFIXES]
        for path in paths:
            require_not_input(path, inputs, "--out")
            if path.exists() and not force:
                raise DarknetError(f"{path} exists; use --force to replace it")
        return cls(*paths)

    def write(self, network: Network, names: Sequence[str] | None) -> tuple[Path, ...]:
        """Nothing is moved into place before all is written. A tree or map file comes along with the cfg."""
        folder = self.cfg.parent
        with translating_os_errors(self.cfg, "write"), scratch_folder(folder) as scratch:
            network.graph.write_cfg(scratch / self.cfg.name)
            network.save_weights(scratch / self.weights.name)
            if names:
                (scratch / self.names.name).write_bytes("".join(f"{name}\n" for name in names).encode())
            else:
                self.names.unlink(missing_ok=True)  # it was the replaced model's, and would be taken for this one's
            for written in sorted(scratch.iterdir()):
                written.replace(folder / written.name)
        return (self.cfg, self.weights, self.names) if names else (self.cfg, self.weights)

    def advice(self, data: StrPath | None, has_labels: bool, teacher: Sequence[StrPath]) -> str:
        """Fine-tune on `data` if its labels fit, or else from the `teacher`, which is a model's files or is empty."""
        options: list[object] = [*_RECIPE.split()]
        if has_labels:
            how = "Fine-tune it with"
        elif teacher:
            how, data = "The whole model can teach it, on pictures like those that it will see", data or "PICTURES"
            options += [
                "--no-labels",
                "--teacher",
                teacher[0],
                *(["--teacher-weights", teacher[1]] if teacher[1:] else []),
            ]
        else:
            how, data = "Fine-tune it on a data set with just its classes, in its order", "DATA"
        line = command_line("darknet-py", "train", data, self.cfg, self.weights, *options)
        return f"it has lost accuracy. {how}:\n{line}"
