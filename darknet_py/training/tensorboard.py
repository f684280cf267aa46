"""A run's numbers for TensorBoard."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

from ..formats.files import translating_os_errors
from .progress import LOSS_PARTS, Update


@contextmanager
def writing_tensorboard(folder: Path, first: int, classes: Sequence[str]) -> Iterator[Callable[[Update], None]]:
    """Give a function that logs an update. What the folder has for the updates after `first` is superseded."""
    from torch.utils.tensorboard.writer import SummaryWriter

    def add(update: Update) -> None:
        parts = {f"loss/{name.removesuffix('_loss')}": getattr(update, name) for name in LOSS_PARTS}
        ap = {
            f"ap/{number} {name}": value
            for number, (name, value) in enumerate(zip(classes, update.ap or (), strict=False))
        }
        for tag, value in {
            "loss/total": update.loss,
            **parts,
            "rate": update.rate,
            "score": update.score,
            **ap,
        }.items():
            if value is not None and not math.isnan(value):
                writer.add_scalar(tag, value, update.iteration)

    with translating_os_errors(folder, "write"):
        writer = SummaryWriter(str(folder), purge_step=first + 1, flush_secs=10)
    with closing(writer):
        yield add
