"""C's commands that train and score.

They are `train` and `valid` of both `detector` and `classifier`, `detector map`, `recall` and `calc_anchors`, and
`partial`. What needs torch is imported where it is used, so that scoring starts without it.
"""

import os
import subprocess
import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import click

from ..base.errors import DarknetError, Report, warn
from ..base.limits import COUNT
from ..base.machine import keep_freed_memory
from ..base.outputs import copy_file, report_path, write_text
from ..base.process_group import rank
from ..data.anchors import find_anchors
from ..data.dataset import open_dataset
from ..evaluation.average_precision import Evaluation
from ..evaluation.coco import CocoIds, writing_coco, writing_voc
from ..evaluation.evaluate import evaluate
from ..evaluation.scorers import recall_lines
from ..model.model import open_trained_model
from ..predict.options import DetectionOptions
from ..predict.pipeline import DetectionPipeline
from ..predict.results import in_c_order
from ..training.options import TrainingOptions, Update
from . import console
from .c_commands import Flags

_CHART = Path("chart.png")
_VALID_THRESH = 0.001
_VALID_NMS = 0.6


def train(flags: Flags, data: str, cfg: str, weights: str | None = None) -> None:
    """Run `detector train`, printing C's line for each update (train_detector)."""

    def show(update: Update) -> None:
        console.say(
            f"\n {update.iteration}: {update.loss:f}, {update.average_loss:f} avg loss, {update.rate:f} rate, "
            f"{update.seconds:f} seconds, {update.seen} images, {_hours_left(update):f} hours left"
        )
        if update.score is not None:
            console.say(f"\n mean_average_precision (mAP@{flags.get('iou_thresh', 0.5):.2f}) = {update.score:f} ")

    _train(flags, data, cfg, weights, show, flags.get("mAP_epochs", 4))


def train_classifier(flags: Flags, data: str, cfg: str, weights: str | None = None) -> None:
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

    _train(flags, data, cfg, weights, show, map_epochs=2)


def _train(
    flags: Flags, data: str, cfg: str, weights: str | None, show: Callable[[Update], None], map_epochs: int
) -> None:
    """Train with C's flags, and leave the chart under both of C's names. Several GPUs are run through torchrun."""
    gpus = flags.gpus
    if len(gpus) > 1 and "RANK" not in os.environ:
        sys.exit(_under_torchrun(gpus))
    from ..training.train import train_with

    keep_freed_memory()
    options = TrainingOptions(
        data, cfg, weights, reports_like_c=True, pixels="darknet",
        clear="clear" in flags, map="map" in flags or "topk" in flags,
        iou_thresh=flags.get("iou_thresh", 0.5), map_epochs=map_epochs, chart=_CHART, on_update=show,
        show_images="." if "show_imgs" in flags else None, device="cuda" if len(gpus) > 1 else flags.device,
    )  # fmt: skip
    train_with(options)
    if not rank():
        try:
            copy_file(_CHART, Path(f"chart_{Path(cfg).name.partition('.')[0]}.png"))
        except DarknetError as error:  # the weights are saved, and that is what counts
            warn(str(error))


def _hours_left(update: Update) -> float:
    return (update.max_batches - update.iteration) * update.seconds / 3600


def partial(_: Flags, cfg: str, weights: str, out: str, layers: str) -> None:
    """Run `partial`: write the weights of the first `layers` layers, as a backbone to train from."""
    from ..conversion.convert import convert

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


def map_(flags: Flags, data: str, cfg: str, weights: str) -> None:
    """Run `detector map` or `classifier valid`: print the average precision, or the top-1 and top-k accuracy."""
    options = {name: flags[name] for name in ("thresh", "iou_thresh", "points") if name in flags}
    model = open_trained_model(cfg, weights, like_c=True)
    with console.counting_pictures() as count:
        result = evaluate(data, model, device=flags.device, pixels="darknet", on_picture=count, **options)
    console.say(f"\n{result.darknet}" if isinstance(result, Evaluation) else str(result))


def valid(flags: Flags, data: str, cfg: str, weights: str) -> None:
    """Run `detector valid`: write the detections in the files that VOC's or COCO's scorer reads (validate_detector)."""
    dataset = open_dataset(data, Report())
    pictures = dataset.pictures(dataset.scored_split)
    dataset.report.raise_or_warn()
    layout = dataset.settings.word("eval", "voc")
    if layout in ("imagenet", "bdd", "kitti"):
        raise DarknetError(f"{data}: eval={layout} is not supported; `valid` writes eval=voc and eval=coco")
    classes = dataset.class_map(COUNT)
    detection = DetectionOptions(
        thresh=_VALID_THRESH, nms=_VALID_NMS, scored_classes=tuple(classes or ()), nms_in_pixels=True
    )
    detector = DetectionPipeline(open_trained_model(cfg, weights, like_c=True), data, flags.inference, detection)
    folder = dataset.settings.folder("results")
    if layout == "coco":
        target = report_path(folder / f"{flags.get('out', 'coco_results')}.json", [], "-out")
        writing = writing_coco(target, CocoIds.made_up(pictures, detector.names, classes))
    else:
        writing = writing_voc(folder, flags.get("out", "comp4_det_test_"), detector.names)
    with writing as add_picture, console.counting_pictures() as count:
        for found in detector.stream_pictures(pictures):
            add_picture(in_c_order(found))
            count(found, len(pictures))
    console.note(f"the results are in {folder}")


def recall(flags: Flags, data: str, cfg: str, weights: str) -> None:
    """Run `detector recall`: print the recall so far after each picture, to stderr as C does."""
    model = open_trained_model(cfg, weights, like_c=True)
    dataset = open_dataset(data, Report(), pixels="darknet")
    labelled = dataset.read_boxes(dataset.scored_split, model.graph.classes, check_pictures=False)
    dataset.report.raise_or_warn()
    for line in recall_lines(model, labelled, replace(flags.inference, letterbox=False)):
        console.note(line)


def calc_anchors(flags: Flags, data: str, *_: str) -> None:
    """Run `detector calc_anchors`, which also writes anchors.txt and counters_per_class.txt, as C does."""
    if "width" not in flags or "height" not in flags:
        raise click.UsageError("calc_anchors needs -width and -height, such as -width 416 -height 416")
    size = flags["width"], flags["height"]
    found = find_anchors(data, flags.get("num_of_clusters", 5), size, pixels="darknet")
    anchors = found.pairs("3.0f")
    counters = list(found.cfg_lines())[-1]
    for name, content in (("anchors.txt", anchors), ("counters_per_class.txt", counters)):
        write_text(report_path(name, [], "name for that input"), content)
    console.say(f"\n{counters}\n\n avg IoU = {100 * found.average_iou:.2f} % \n")
    console.say(f"Saving anchors to the file: anchors.txt \nanchors = {anchors}")
