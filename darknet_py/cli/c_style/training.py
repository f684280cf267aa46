"""C's commands `detector train`, `classifier train` and `partial`."""

import os
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import click

from ...base.errors import DarknetError, Report, warn
from ...base.machine import keep_freed_memory
from ...base.outputs import atomic
from ...base.process_group import rank
from ...conversion.convert import convert
from ...data.dataset import open_dataset
from ...training.options import TrainingOptions, Update
from ...training.train import train_with
from .. import console
from .commands import Arguments

_CHART = Path("chart.png")


def train(arguments: Arguments, data: str, cfg: str, weights: str | None = None) -> None:
    """Run `detector train`, printing C's line for each update (train_detector)."""

    def show(update: Update) -> None:
        console.say(
            f"\n {update.iteration}: {update.loss:f}, {update.average_loss:f} avg loss, {update.rate:f} rate, "
            f"{update.seconds:f} seconds, {update.seen} images, {_hours_left(update):f} hours left"
        )
        if update.score is not None:
            console.say(f"\n mean_average_precision (mAP@{arguments.get('iou_thresh', 0.5):.2f}) = {update.score:f} ")

    _train(arguments, data, cfg, weights, show, arguments.get("mAP_epochs", 4))


def train_classifier(arguments: Arguments, data: str, cfg: str, weights: str | None = None) -> None:
    """Run `classifier train`, printing C's line for each update."""
    dataset = open_dataset(data, Report())  # the trainer reports its problems
    pictures = len(dataset.pictures("train"))

    def show(update: Update) -> None:
        console.say(
            f"{update.iteration}, {update.seen / pictures:.3f}: {update.loss:f}, {update.average_loss:f} avg, "
            f"{update.rate:f} rate, {update.seconds:f} seconds, {update.seen} images, "
            f"{_hours_left(update):f} hours left"
        )
        if update.score is not None:
            console.say(f"\n accuracy top{dataset.settings.number('top', 1)} = {update.score:f} ")

    _train(arguments, data, cfg, weights, show, map_epochs=2)


def _train(
    arguments: Arguments, data: str, cfg: str, weights: str | None, show: Callable[[Update], None], map_epochs: int
) -> None:
    """Train with C's flags, and leave the chart under both of C's names. Several GPUs are run through torchrun."""
    if len(gpus := arguments.gpus) > 1 and "RANK" not in os.environ:
        sys.exit(_under_torchrun(gpus))
    keep_freed_memory()
    options = TrainingOptions(
        data, cfg, weights, reports_like_c=True, pixels="darknet",
        clear="clear" in arguments, map="map" in arguments or "topk" in arguments,
        iou_thresh=arguments.get("iou_thresh", 0.5), map_epochs=map_epochs, chart=_CHART, on_update=show,
        show_images="." if "show_imgs" in arguments else None, device="cuda" if len(gpus) > 1 else arguments.device,
    )  # fmt: skip
    train_with(options)
    if not rank():
        try:
            with atomic(Path(f"chart_{Path(cfg).name.partition('.')[0]}.png")) as scratch:
                shutil.copyfile(_CHART, scratch)
        except DarknetError as error:  # the weights are saved, and that is what counts
            warn(str(error))


def _hours_left(update: Update) -> float:
    return (update.max_batches - update.iteration) * update.seconds / 3600


def partial(_: Arguments, cfg: str, weights: str, out: str, layers: str) -> None:
    """Run `partial`: write the weights of the first `layers` layers, as a backbone to train from."""
    if not layers.isdecimal():
        raise click.UsageError(f"the number of layers to keep comes last, but that is {layers!r}")
    console.note(str(convert(cfg, weights, out=out, layers=int(layers), force=True)))


def _under_torchrun(gpus: list[int]) -> int:
    """Run this same command line again with one process for each GPU, and give its exit status."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    chosen = ",".join(visible[index] if visible[0] and index < len(visible) else str(index) for index in gpus)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={len(gpus)}"]
    return subprocess.run(
        [*torchrun, "-m", "darknet_py", *sys.argv[1:]], env=os.environ | {"CUDA_VISIBLE_DEVICES": chosen}
    ).returncode
