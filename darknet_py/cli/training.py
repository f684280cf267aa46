"""The commands that make and score a model: `init`, `train`, `map`, `anchors` and `prune`."""

import os
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from statistics import fmean
from typing import Any

import click

from ..base.errors import command_line, muting
from ..base.flags import read_size
from ..base.machine import keep_freed_memory
from ..base.process_group import rank, sharing_pictures
from ..base.types import Size
from ..training.options import MOST_AVERAGED, TrainingOptions, Update, updates_to_average
from . import console, options
from .help import command, heading

_COUNT = click.IntRange(min=1)
_MAX_UPDATES_BETWEEN_LINES = 100


def _is_given(option: str) -> bool:
    """Whether the user named this option, even if with its default value."""
    return click.get_current_context().get_parameter_source(option) is not click.core.ParameterSource.DEFAULT


@command("yolov4-tiny labelled/ --out project")
@click.argument("base_cfg")
@click.argument("dataset")
@click.option("--names", metavar="FILE", help="The class names, in place of those that the data set has.")
@click.option("--out", default="project", show_default=True, metavar="DIR", help="Where the project goes.")
@click.option(
    "--valid",
    type=options.FRACTION,
    default=0.2,
    help="Split afresh, and keep this share for validation.  [default: the set's own split, or else 0.2]",
)
@click.option("--seed", type=int, default=0, show_default=True, help="Decides a new split.")
@options.size
@click.option("--fit-anchors", is_flag=True, help="Choose anchors that suit the boxes.")
def init(base_cfg: str, dataset: str, valid: float, **settings: Any) -> None:
    """Turn labelled pictures into a Darknet project. Its cfg is planned, for you to edit or to train in C.

    DATASET is a folder, a data.yaml or a file of annotations, as labelling tools export them. It is never changed.
    """
    from ..data.project import init

    project = init(base_cfg, dataset, valid=valid if _is_given("valid") else None, **settings)
    console.note("the project is ready, with labels of its own. Train with:")
    console.say(str(project))
    best = project.data.with_name("backup") / f"{project.cfg.stem}_best.weights"
    test = project.data.with_name("test.txt")
    score = ["darknet-py", "map", project.data, project.cfg, best, *(["--list", test] if test.exists() else [])]
    console.note(f"and then score it with:\n{command_line(*score)}")


@command("labelled/ --minutes 5", "obj.data my.cfg my.weights --clear --map")
@click.argument("data")
@click.argument("cfg", required=False)
@click.argument("weights", required=False)
@options.declared_by(TrainingOptions)
@options.device
@options.size
@options.pixels
def train(data: str, cfg: str | None, weights: str | None, **settings: Any) -> None:
    """Train a model on labelled pictures.

    If DATA is a data set, such as a folder, the training is planned. CFG WEIGHTS is the model to start from, by default
    yolov4-tiny. For a .data file, CFG is followed as in C Darknet, from a backbone, a model or a checkpoint.
    """
    given = {name: value for name, value in settings.items() if _is_given(name)}  # --resume recalls the others
    chosen = TrainingOptions(data, cfg, weights, **given)  # before torch is imported, which counts among the minutes
    # By default torch's threads spin while they wait. If any other program needs a core, that halves the speed.
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")
    from ..training.train import train_with

    keep_freed_memory()
    with _showing_updates() as show:
        result = train_with(replace(chosen, on_update=show), given)
    if not rank():
        console.say(str(result))


@command("obj.data my.cfg my.weights", "labelled/ my.cfg my.weights --report map.html", name="map")
@click.argument("data")
@options.model_then("", None, most=0)
@heading("Scoring")
@click.option("--iou-thresh", default="0.5", show_default=True, metavar="T", help="For a hit; or a range, as 0.5:0.95.")
@click.option("--points", default=0, show_default=True, help="Recall points: 11 for VOC 2007, 101 for COCO, 0 for all.")
@click.option("--thresh", type=options.FRACTION, default=0.25, show_default=True, help="For the TP, FP and F1 lines.")
@click.option("--list", metavar="FILE", help="The pictures to score, such as test.txt, in place of the valid list.")
@click.option("--coco", is_flag=True, help="Also give COCO's twelve figures.")
@click.option("--annotations", metavar="FILE", help="A COCO file to take those from, in place of the labels.")
@heading("Outputs")
@click.option("--json", metavar="FILE", help="Write the detections as COCO results, for pycocotools.")
@options.report
@options.force
@options.inference
@options.pixels
def map_(data: str, cfg: str, weights: str | None, **settings: Any) -> None:
    """Score a model on labelled pictures. DATA is a data set, or a .data file with a valid list."""
    from ..evaluation.evaluate import evaluate

    with sharing_pictures() as group, console.counting_pictures() as count:
        settings["device"] = options.device_of_this_process(group, settings["device"], settings["engine"])
        with muting(not group.is_main):
            if not group.is_main:
                settings |= {"json": None, "coco": False, "annotations": None, "report": None}
            result = evaluate(data, cfg, weights, on_picture=count, **settings)
    if group.is_main:
        console.say(str(result))


@command("labelled/ --clusters 6 --size 416x416")
@click.argument("data")
@click.option("--clusters", type=_COUNT, required=True, metavar="K", help="How many anchors.")
@click.option("--size", type=read_size, required=True, metavar="WxH", help="The input, or a [region]'s grid.")
@click.option("--seed", type=click.IntRange(min=0), default=0, show_default=True, help="Decides the first guess.")
def anchors(data: str, clusters: int, size: Size, seed: int) -> None:
    """Find anchors that suit your labels. DATA is a data set or a .data file."""
    from ..data.anchors import find_anchors

    found = find_anchors(data, clusters, size, seed)
    console.say("\n".join([f"# average IoU {found.average_iou:.2%}", *found.cfg_lines()]))


@contextmanager
def _showing_updates() -> Iterator[Callable[[Update], None]]:
    """Yield the function that shows each update: as a progress bar on a terminal, and otherwise as a line at times."""
    losses: deque[float] = deque(maxlen=MOST_AVERAGED)
    with console.progress_bar(unit="update", smoothing=0.05) as bar:

        def show(update: Update) -> None:
            losses.append(update.loss)
            loss = fmean(list(losses)[-updates_to_average(update.iteration) :])
            status = f"loss {loss:.4g}, rate {update.rate:.3g}"
            line_every = min(update.max_batches // 10 or 1, _MAX_UPDATES_BETWEEN_LINES)
            if not bar.disable:
                if bar.total is None:  # the first update, which a continued run has part of the way along
                    bar.reset(update.max_batches)
                    bar.n = bar.initial = bar.last_print_n = update.iteration - 1
                bar.total = update.max_batches
                bar.set_postfix_str(status, refresh=False)
                bar.update()
            if update.score is not None:
                console.note(f"{update.iteration}/{update.max_batches}: {status}, score {update.score:.2%}")
            elif bar.disable and update.iteration % line_every == 0:
                left = bar.format_interval((update.max_batches - update.iteration) * update.seconds)
                console.note(f"{update.iteration}/{update.max_batches}: {status}, {left} left")

        yield show


@command("yolov4-tiny --classes person,car --out street", "my.cfg my.weights --keep-flops 0.5 --out small")
@options.model_then("", None, most=0)
@heading("What to keep")
@click.option(
    "--keep-flops", type=float, metavar="SHARE", help="Remove channels until this share of the BFLOPs is left."
)
@click.option("--classes", metavar="A,B", help="Keep only these classes, numbered in this order.")
@click.option("--data", metavar="DATA", help="A .data file or a folder of pictures, to rank the channels on.")
@options.pixels
@options.names
@heading("Outputs")
@click.option("--out", required=True, metavar="STEM", help="It writes STEM.cfg, STEM.weights and STEM.names.")
@options.force
def prune(cfg: str, weights: str | None, **settings: Any) -> None:
    """Make a model smaller, with fewer classes or channels."""
    from ..pruning.prune import prune

    keep_freed_memory()
    console.say(str(prune(cfg, weights, **settings)))
