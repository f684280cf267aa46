"""What a user can choose about a training run, beyond what the cfg says.

What a run tells of each update.
"""

import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, fields, replace
from numbers import Real
from typing import Any, Literal, Self

from ..base.errors import DarknetError
from ..base.extras import require
from ..base.files import StrPath
from ..base.limits import checked_fraction, checked_size, is_as_darknet
from ..base.types import Device, Size
from ..layers.backends import DTYPES
from ..model.classes import Names
from ..network.resolve import ModelArgument

LOSS_PARTS = ("box_loss", "objectness_loss", "class_loss")
MOST_AVERAGED = 20


def updates_to_average(done: int) -> int:
    """How many updates a printed or charted loss is the mean of, once so many are done.

    C's running average is no use for this. The first loss may be a thousand times the later ones, and while that fades
    from the average, a flat run seems to improve.
    """
    return min(max(done // 10, 1), MOST_AVERAGED)


@dataclass(frozen=True)
class Update:
    """One iteration of training.

    `average_loss` is C's running average, which lags. `rate` is the learning rate and `seen` counts the pictures
    trained on so far. `score` is the mAP, or a classifier's top-k accuracy, if it was measured at this iteration.
    A detector's `loss` is the sum of the three that follow `score`. With a score it has the `ap` of each class, which
    is NaN for one that has no validation label.
    """

    iteration: int
    max_batches: int
    loss: float
    average_loss: float
    rate: float
    seconds: float
    seen: int
    score: float | None
    box_loss: float | None = None
    objectness_loss: float | None = None
    class_loss: float | None = None
    ap: tuple[float, ...] | None = None


NetKeys = Mapping[str, object] | Iterable[str]  # values by key, or texts such as "momentum=0.9"

_LEAST = {
    **dict.fromkeys(["max_batches", "batch", "subdivisions", "epochs", "patience"], 1),
    **dict.fromkeys(["seed", "workers", "map_epochs"], 0),
}
_FLAGS = {"learning_rate": "lr", "width": "size", "height": "size"}  # the keys whose options have another name
# These are about how a run starts or where it runs, so `resume` does not recall them.
_NOT_RECALLED = {"clear", "resume", "old_names", "seed", "backup", "show_images", "device", "workers", "on_update",
                 "as_darknet", "given"}  # fmt: skip


@dataclass(frozen=True, kw_only=True)
class TrainingOptions:
    """The keywords of `train`, which docs/training.md explains."""

    clear: bool = False
    resume: bool = False
    map: bool = False
    iou_thresh: float = 0.5
    map_epochs: int = 4
    patience: int | None = None
    seed: int | None = None
    max_batches: int | None = None
    epochs: int | None = None
    batch: int | None = None
    subdivisions: int | None = None
    size: Size | None = None
    lr: float | None = None
    set: NetKeys | None = None
    freeze: int | Literal["backbone"] | None = None
    old_names: Names | None = None
    sparsity: float = 0
    teacher: ModelArgument | None = None
    teacher_weights: StrPath | None = None
    no_labels: bool = False
    backup: StrPath | None = None
    chart: StrPath | None = None
    tensorboard: bool = False
    show_images: StrPath | None = None
    device: Device | None = None
    precision: str = "fp32"
    pixels: str = "auto"
    workers: int | None = None
    on_update: Callable[[Update], object] | None = None
    # These two are not keywords.
    as_darknet: bool = False  # for C's command line, which scores by C's mean and charts C's average loss
    given: frozenset[str] = frozenset()  # the options that the user named, even if at their default values

    def __post_init__(self) -> None:
        for name, least in _LEAST.items():
            value = getattr(self, name)
            if value is not None and not (isinstance(value, int) and least <= value < 2**63):
                raise DarknetError(f"{name} must be a whole number from {least} up, not {value!r}")
        if not isinstance(self.precision, str) or self.precision not in DTYPES:
            raise DarknetError(f"training takes the precision {' or '.join(DTYPES)}, not {self.precision!r}")
        if self.lr is not None and not (isinstance(self.lr, Real) and 0 < self.lr < 1000):
            raise DarknetError(f"lr must be a number above 0, such as 0.001, not {self.lr!r}")
        if not (isinstance(self.sparsity, Real) and 0 <= self.sparsity <= 1):
            raise DarknetError(f"sparsity must be a number from 0 to 1, such as 0.01, not {self.sparsity!r}")
        if self.no_labels and (self.map or self.patience):
            raise DarknetError("--no-labels opens no label file, so it cannot score as --map and --patience do")
        if self.freeze not in (None, "backbone") and not (isinstance(self.freeze, int) and self.freeze >= 0):
            raise DarknetError(f"freeze must be a number of layers or backbone, not {self.freeze!r}")
        is_as_darknet(self.pixels)
        if self.tensorboard:
            require("tensorboard", "--tensorboard")
        if self.epochs and (self.max_batches or "max_batches" in self.net_keys):
            raise DarknetError("--epochs and --max-batches both set the run's length; give one")
        object.__setattr__(self, "iou_thresh", checked_fraction("iou_thresh", self.iou_thresh))
        object.__setattr__(self, "lr", self.lr and float(self.lr))
        object.__setattr__(self, "sparsity", float(self.sparsity))
        object.__setattr__(self, "size", None if self.size is None else checked_size(self.size))
        object.__setattr__(self, "set", _as_texts(self.set) or None)
        object.__setattr__(self, "map", bool(self.map or self.patience))

    @property
    def net_keys(self) -> dict[str, str]:
        """`set`, as texts by key."""
        return _as_texts(self.set)

    def to_recall(self) -> dict[str, Any]:
        """The options that differ from their defaults, as JSON for the training state."""
        values = {
            field.name: getattr(self, field.name)
            for field in fields(self)
            if field.name not in _NOT_RECALLED and getattr(self, field.name) != field.default
        }
        if not isinstance(self.teacher, str | os.PathLike):
            values.pop("teacher", None)
        return {name: os.fspath(value) if isinstance(value, os.PathLike) else value for name, value in values.items()}

    def recalling(self, earlier: Mapping[str, Any]) -> Self:
        """These options, with the `earlier` run's for those that were not given."""
        recalled = {field.name for field in fields(self)} - _NOT_RECALLED - self.given
        recalled -= {_FLAGS.get(key, key) for key in self.net_keys}
        if "map" in self.given and not self.map:
            recalled -= {"patience"}  # which would turn it on again
        if "teacher" in self.given:
            recalled -= {"teacher_weights"}
        if (self.given | self.net_keys.keys()) & {"epochs", "max_batches"}:
            recalled -= {"epochs", "max_batches"}
        values = {name: value for name, value in earlier.items() if name in recalled}
        values["set"] = _as_texts(earlier.get("set")) | self.net_keys
        if self.epochs:
            values["set"].pop("max_batches", None)
        return replace(self, **values)


def _as_texts(given: NetKeys | None) -> dict[str, str]:
    if isinstance(given, Mapping):
        return {str(key).lower(): as_cfg_value(value) for key, value in given.items()}
    lines = [given] if isinstance(given, str) else given or ()
    if not isinstance(lines, Iterable):
        raise DarknetError(f"set must be a dict of [net]'s keys, not {given!r}")
    pairs = [str(line).partition("=") for line in lines]
    if lacking := [key for key, _, value in pairs if not value.strip()]:
        raise DarknetError(f"--set takes KEY=VALUE, such as momentum=0.9, not {lacking[0]!r}")
    return {key.strip().lower(): as_cfg_value(value) for key, _, value in pairs}


def as_cfg_value(value: object) -> str:
    """A value as a cfg writes it."""
    if isinstance(value, tuple | list):
        return ",".join(map(as_cfg_value, value))
    return "".join(str(int(value) if isinstance(value, bool) else value).split())
