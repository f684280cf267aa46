"""C's commands `detector map`, `detector valid`, `detector recall`, `detector calc_anchors` and `classifier valid`."""

import click

from ...base.errors import DarknetError, Report
from ...base.limits import COUNT
from ...base.outputs import atomic, report_path
from ...data.anchors import find_anchors
from ...data.dataset import open_dataset
from ...engines.spec import InferenceOptions
from ...evaluation.average_precision import Evaluation
from ...evaluation.coco import CocoIds, writing_coco, writing_voc
from ...evaluation.evaluate import evaluate
from ...evaluation.scorers import running_recall
from ...model.model import open_trained_model
from ...predict.options import DetectionOptions
from ...predict.pipeline import DetectionPipeline
from ...predict.results import in_c_order
from .. import console
from .commands import Arguments

_VALID_THRESH, _VALID_NMS = 0.001, 0.6


def map_(arguments: Arguments, data: str, cfg: str, weights: str) -> None:
    options = {name: arguments.get(name) for name in ("thresh", "iou_thresh", "points") if name in arguments}
    with console.counting_pictures() as count:
        result = evaluate(data, cfg, weights, device=arguments.device, pixels="darknet", on_picture=count, **options)
    console.say(f"\n{result.darknet if isinstance(result, Evaluation) else result}")


def accuracy(arguments: Arguments, data: str, cfg: str, weights: str) -> None:
    """Run `classifier valid`: print the top-1 and top-k accuracy."""
    with console.counting_pictures() as count:
        console.say(str(evaluate(data, cfg, weights, device=arguments.device, pixels="darknet", on_picture=count)))


def valid(arguments: Arguments, data: str, cfg: str, weights: str) -> None:
    """Run `detector valid`: write the detections in the files that VOC's or COCO's scorer reads (validate_detector)."""
    report = Report()
    dataset = open_dataset(data, report)
    pictures = dataset.pictures(dataset.scored_split)
    report.raise_or_warn()
    if (layout := dataset.settings.word("eval", "voc")) in ("imagenet", "bdd", "kitti"):
        raise DarknetError(f"{data}: eval={layout} is not supported; `valid` writes eval=voc and eval=coco")
    classes = dataset.class_map(COUNT)
    detection = DetectionOptions(
        thresh=_VALID_THRESH, nms=_VALID_NMS, scored_classes=tuple(classes or ()), nms_in_pixels=True
    )
    detector = DetectionPipeline(
        open_trained_model(cfg, weights), data, InferenceOptions(device=arguments.device, pixels="darknet"), detection
    )
    folder = dataset.settings.folder("results")
    if layout == "coco":
        target = report_path(folder / f"{arguments.get('out', 'coco_results')}.json", [], "-out")
        writing = writing_coco(target, CocoIds.made_up(pictures, detector.names, classes))
    else:
        writing = writing_voc(folder, arguments.get("out", "comp4_det_test_"), detector.names)
    with writing as add_picture, console.counting_pictures() as count:
        for found in detector.stream_pictures(pictures):
            add_picture(in_c_order(found))
            count(found, len(pictures))
    console.note(f"the results are in {folder}")


def recall(arguments: Arguments, data: str, cfg: str, weights: str) -> None:
    """Run `detector recall`: print the recall so far after each picture, to stderr as C does."""
    model, report = open_trained_model(cfg, weights), Report()
    dataset = open_dataset(data, report, pixels="darknet")
    labelled = dataset.read_boxes(dataset.scored_split, model.graph.classes, check_pictures=False)
    report.raise_or_warn()
    for total in running_recall(model, labelled, arguments.device):
        console.note(str(total))


def calc_anchors(arguments: Arguments, data: str, *_: str) -> None:
    """Run `detector calc_anchors`, which also writes anchors.txt and counters_per_class.txt, as C does."""
    if "width" not in arguments or "height" not in arguments:
        raise click.UsageError("calc_anchors needs -width and -height, such as -width 416 -height 416")
    size = arguments.get("width"), arguments.get("height")
    found = find_anchors(data, arguments.get("num_of_clusters", 5), size, pixels="darknet")
    anchors, counters = found.pairs("3.0f"), list(found.cfg_lines())[-1]
    for name, content in (("anchors.txt", anchors), ("counters_per_class.txt", counters)):
        with atomic(report_path(name, [], "name for that input")) as scratch:
            scratch.write_text(content)
    console.say(f"\n{counters}\n\n avg IoU = {100 * found.average_iou:.2f} % \n")
    console.say(f"Saving anchors to the file: anchors.txt \nanchors = {anchors}")
