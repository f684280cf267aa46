"""What a user can choose about a training run, and what the run tells of each update.

Each option is declared once, as a field of `TrainingOptions`. The keywords of `train`, the command's flags and what
`resume` recalls all follow from that. `--help` imports this module, so it imports no torch.
"""

# ruff: noqa: RUF009  (`flag` gives a dataclass field)

import os
import time
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import KW_ONLY, dataclass, field, fields, replace
from numbers import Real
from pathlib import Path
from typing import Any, Literal, Self

from ..base.errors import DarknetError, option
from ..base.files import StrPath
from ..base.flags import flag, flags_of, read_size
from ..base.limits import checked_fraction, checked_size, is_as_darknet
from ..base.machine import require
from ..base.types import Device, Size
from ..formats.cfg import as_cfg_value
from ..model.classes import Names
from ..network.resolve import ModelArgument

LOSS_PARTS = ("box_loss", "objectness_loss", "class_loss")
MOST_AVERAGED = 20

_PRECISIONS = ("fp32", "tf32", "bf16", "fp16")
_OPTION_OF_KEY = {"learning_rate": "lr", "width": "size", "height": "size"}  # any other has its key's name
# These say how a run starts or where it runs, so `resume` does not recall them. It recalls all the others.
_NOT_RECALLED = {
    "data", "model", "weights", "clear", "resume", "old_names", "seed", "backup", "show_images", "device", "workers",
    "on_update", "reports_like_c", "out", "names", "started", "valid_list",
}  # fmt: skip

INTERNAL = {"reports_like_c", "started", "valid_list", "pace"}

NetKeys = Mapping[str, object] | Iterable[str]  # values by key, or texts such as "momentum=0.9"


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


def updates_to_average(done: int) -> int:
    """How many updates a printed or charted loss is the mean of, once so many are done.

    C's running average is no use for this. The first loss may be a thousand times the later ones, and while that fades
    from the average, a flat run seems to improve.
    """
    return min(max(done // 10, 1), MOST_AVERAGED)


def _parse_freeze(text: str) -> int | str:
    if text != "backbone" and not text.isdecimal():
        raise ValueError(f"{text!r} is neither a number of layers nor backbone")
    return int(text) if text.isdecimal() else text


@dataclass(frozen=True)
class TrainingOptions:
    """The arguments of `train`, which docs/training.md explains. None leaves a choice to the cfg or to the machine."""

    data: StrPath
    model: ModelArgument | None = None
    weights: StrPath | None = None
    _: KW_ONLY

    out: StrPath | None = flag(
        None, "The run's folder.  [default: a new one under runs/]", "DIR", heading="For a data set"
    )
    names: StrPath | None = flag(None, "The class names, in place of those that the data set has.", "FILE")

    clear: bool = flag(False, "Start at iteration 0, whatever the weights have seen.", heading="Where the run starts")
    resume: bool = flag(False, "Go on from the run's last checkpoint, with the options that it had.")
    old_names: Names | None = flag(None, "The classes of WEIGHTS, so that those that stay are kept.", "FILE")
    seed: int | None = flag(
        None, "Decides all random draws.  [default: that of the run continued, or a new one]", "N", least=0
    )

    minutes: float | None = flag(
        None,
        "The time for the whole command. The schedule is fitted to it.",
        "N",
        parse=float,
        heading="The recipe, in place of the plan's or the cfg's",
    )
    epochs: int | None = flag(None, "The run's length. The warm-up and the steps scale with it.", "N", least=1)
    max_batches: int | None = flag(None, "The number of updates. The steps stay as they are.", "N", least=1)
    batch: int | None = flag(None, "The pictures in an update.", "N", least=1)
    subdivisions: int | None = flag(None, "The parts of a batch. More take less memory.", "N", least=1)
    lr: float | None = flag(None, "The learning rate.", "X", parse=float)
    set: NetKeys | None = flag(None, "Any other key of [net].", "KEY=VALUE", repeats=True)
    freeze: int | Literal["backbone"] | None = flag(
        None, "Leave the first layers as they are.", "N|backbone", parse=_parse_freeze
    )
    crop: Size | None = flag(None, "Train on windows of this size, which costs less.", "WxH", parse=read_size)
    any_orientation: bool = flag(False, "Also turn pictures by quarters, as for overhead and microscope pictures.")
    sparsity: float = flag(0, "An L1 penalty on batch norm's scales, for prune.", "S", parse=float)
    teacher: ModelArgument | None = flag(None, "A detector of the same classes, whose boxes are learned too.", "MODEL")
    teacher_weights: StrPath | None = flag(None, "The teacher's weights.", "FILE")
    no_labels: bool = flag(False, "Learn from the teacher alone. DATA may then be a folder of pictures.")

    map: bool = flag(False, "Score the valid list now and then, and keep the best weights.", heading="Scoring")
    iou_thresh: float = flag(0.5, "The IoU at which --map counts a hit.", "T", parse=float)
    map_epochs: int = flag(4, "The epochs between two scorings.", "N", least=0)
    patience: int | None = flag(None, "End after so many scorings with no new best.", "N", least=1)

    backup: StrPath | None = flag(
        None, "Where checkpoints go, in place of the .data file's folder.", "DIR", heading="Outputs"
    )
    chart: StrPath | None = flag(None, "A PNG, JPEG, SVG or PDF.  [default: chart.png in the backup folder]", "FILE")
    tensorboard: bool = flag(False, "Also log to tensorboard/ in the backup folder.")
    show_images: StrPath | None = flag(None, "Write the first update's augmented pictures, with their boxes.", "DIR")

    precision: str = flag("fp32", "fp32, tf32 on CUDA, or mixed bf16 or fp16.", "NAME", heading="Running the model")
    workers: int | None = flag(None, "Processes that load pictures.", "N", least=0)

    # These three have the flags that other commands have.
    device: Device | None = None
    size: Size | None = None
    pixels: str = "auto"

    on_update: Callable[[Update], object] | None = None

    # The rest are no keywords.
    reports_like_c: bool = False  # C's command line scores by C's mean, and charts C's average loss
    started: float = field(default_factory=lambda: time.monotonic())  # from when `minutes` count
    valid_list: Path | None = None  # a part of the valid list, if scoring it all would take too long
    pace: Mapping[str, Any] | None = None  # the state of a `Pace`, for a run whose length is not fixed

    def __post_init__(self) -> None:
        self._check_each()
        plain = {
            "iou_thresh": checked_fraction("iou_thresh", self.iou_thresh),
            "sparsity": checked_fraction("sparsity", self.sparsity),
            "lr": None if self.lr is None else float(self.lr),
            "size": None if self.size is None else checked_size(self.size),
            "crop": None if self.crop is None else checked_size(self.crop),
            "minutes": None if self.minutes is None else float(self.minutes),
            "set": _as_texts(self.set) or None,
            "map": bool(self.map or self.patience),
        }
        for name, value in plain.items():
            object.__setattr__(self, name, value)
        self._check_together()

    @property
    def net_keys(self) -> dict[str, str]:
        """`set`, as texts by key."""
        return _as_texts(self.set)

    def to_recall(self) -> dict[str, Any]:
        """The options that differ from their defaults, as JSON for the training state."""
        values = {}
        for each in fields(self):
            value = getattr(self, each.name)
            if each.name not in _NOT_RECALLED and value != each.default:
                values[each.name] = os.fspath(value) if isinstance(value, os.PathLike) else value
        if not isinstance(values.get("teacher"), str):  # a network cannot be stored
            values.pop("teacher", None)
        return values

    def recalling(self, earlier: Mapping[str, Any], given: Collection[str]) -> Self:
        """These options, with the `earlier` run's for all but those `given`, which win even at their default values."""
        overruled = {*given, *(_OPTION_OF_KEY.get(key, key) for key in self.net_keys)}
        if "map" in given and not self.map:
            overruled.add("patience")  # which would turn it on again
        if "teacher" in given:
            overruled.add("teacher_weights")
        if overruled & {"epochs", "max_batches"}:
            overruled |= {"minutes", "pace"}
        if overruled & {"epochs", "max_batches", "minutes"}:
            overruled |= {"epochs", "max_batches"}
        recalled = {each.name for each in fields(self)} - _NOT_RECALLED - overruled
        values = {name: value for name, value in earlier.items() if name in recalled}
        values["set"] = _as_texts(earlier.get("set")) | self.net_keys
        if self.epochs:
            values["set"].pop("max_batches", None)
        return replace(self, **values)

    def _check_each(self) -> None:
        for name, declared in flags_of(TrainingOptions).items():
            value = getattr(self, name)
            if declared.least is None or value is None:
                continue
            if not (isinstance(value, int) and declared.least <= value < 2**63):
                raise DarknetError(f"{option(name)} must be a whole number from {declared.least} up, not {value!r}")
        if self.precision not in _PRECISIONS:
            raise DarknetError(f"training takes the precision {' or '.join(_PRECISIONS)}, not {self.precision!r}")
        if self.lr is not None and not (isinstance(self.lr, Real) and 0 < self.lr < 1000):
            raise DarknetError(f"{option('lr')} must be a number above 0, such as 0.001, not {self.lr!r}")
        if self.minutes is not None and not (isinstance(self.minutes, Real) and 0 < self.minutes < 1e7):
            raise DarknetError(f"{option('minutes')} must be a number above 0, not {self.minutes!r}")
        if self.freeze not in (None, "backbone") and not (isinstance(self.freeze, int) and self.freeze >= 0):
            raise DarknetError(f"{option('freeze')} must be a number of layers or backbone, not {self.freeze!r}")
        is_as_darknet(self.pixels)
        if self.tensorboard:
            require("tensorboard", option("tensorboard", True))

    def _check_together(self) -> None:
        if self.no_labels and self.map:
            scoring = f"{option('map')} and {option('patience')}"
            raise DarknetError(f"{option('no_labels')} opens no label file, so it cannot score as {scoring} do")
        lengths = {"minutes": self.minutes, "epochs": self.epochs}
        lengths["max_batches"] = self.max_batches or "max_batches" in self.net_keys
        if len(given := [option(name) for name, value in lengths.items() if value]) > 1:
            raise DarknetError(f"{given[0]} and {given[1]} both set the run's length; give one")


def _as_texts(given: NetKeys | None) -> dict[str, str]:
    if isinstance(given, Mapping):
        return {str(key).lower(): as_cfg_value(value) for key, value in given.items()}
    lines = [given] if isinstance(given, str) else given or ()
    if not isinstance(lines, Iterable):
        raise DarknetError(f"set must be a dict of [net]'s keys, not {given!r}")
    texts = {}
    for line in lines:
        key, _, value = str(line).partition("=")
        if not value.strip():
            raise DarknetError(f"{option('set')} takes KEY=VALUE, such as momentum=0.9, not {key!r}")
        texts[key.strip().lower()] = as_cfg_value(value)
    return texts
