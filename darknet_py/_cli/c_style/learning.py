"""detector train and partial."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import click

from ..._convert import convert
from ..._formats.files import atomic
from ..._machine import keep_freed_memory
from ..._training.journal import Update
from ..._training.train import train as train_network
from .. import console
from .flags import Arguments

_CHART = Path("chart.png")


def train(arguments: Arguments, data: str, cfg: str, weights: str | None = None) -> None:
    if len(gpus := arguments.gpus) > 1 and "RANK" not in os.environ:
        sys.exit(_under_torchrun(gpus))
    iou_thresh = arguments.get("iou_thresh", 0.5)

    def show(update: Update) -> None:
        hours = (update.max_batches - update.iteration) * update.seconds / 3600
        console.say(
            f"\n {update.iteration}: {update.loss:f}, {update.average_loss:f} avg loss, {update.rate:f} rate, "
            f"{update.seconds:f} seconds, {update.seen} images, {hours:f} hours left"
        )
        if update.score is not None:
            console.say(f"\n mean_average_precision (mAP@{iou_thresh:.2f}) = {update.score:f} ")

    keep_freed_memory()
    train_network(
        data, cfg, weights, clear="clear" in arguments, map="map" in arguments, iou_thresh=iou_thresh,
        map_epochs=arguments.get("mAP_epochs", 4), chart=_CHART, show_images="." if "show_imgs" in arguments else None,
        device="cuda" if len(gpus) > 1 else arguments.device, on_update=show,
    )  # fmt: skip
    if os.environ.get("RANK", "0") == "0":
        with atomic(Path(f"chart_{Path(cfg).name.partition('.')[0]}.png")) as scratch:
            shutil.copyfile(_CHART, scratch)


def partial(_: Arguments, cfg: str, weights: str, out: str, layers: str) -> None:
    if not layers.isdecimal():
        raise click.UsageError(f"the number of layers to keep comes last, but that is {layers!r}")
    console.note(str(convert(cfg, weights, out=out, layers=int(layers), force=True)))


def _under_torchrun(gpus: list[int]) -> int:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    chosen = ",".join(visible[index] if visible[0] and index < len(visible) else str(index) for index in gpus)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={len(gpus)}"]
    return subprocess.run(
        [*torchrun, "-m", "darknet_py", *sys.argv[1:]], env=os.environ | {"CUDA_VISIBLE_DEVICES": chosen}
    ).returncode
