"""The public `evaluate`, which scores a detector or a classifier on a data set."""

from contextlib import ExitStack
from dataclasses import replace

from ..base.errors import DarknetError, Report, option
from ..base.files import StrPath, as_path, recording_inputs
from ..base.ledger import Outputs, marked_by
from ..base.limits import checked_fraction
from ..base.machine import require
from ..base.types import Device, Size
from ..data.in_memory import DatasetInMemory, open_any_dataset
from ..engines.spec import InferenceOptions
from ..media.sources import Source
from ..model.classes import Names
from ..network.resolve import ModelArgument, resolve_model
from ..predict.pipeline import ClassificationPipeline
from ..reports.page import page_path
from .average_precision import Evaluation
from .coco import Annotations, CocoIds, CocoScorer, writing_coco
from .report import BoxMistakes, Mistakes, write_classifier_report, write_report
from .scorers import Accuracy, ClassificationScorer, DetectionScorer, OnPicture

_IOU_STEP = 0.05
_COCO_RESULTS = marked_by(rb'\A\[\s+(\]|{"image_id":.+"category_id":.+"bbox":.+"score":)')


@recording_inputs()
def evaluate(
    data: StrPath,
    model: ModelArgument,
    weights: StrPath | None = None,
    *,
    iou_thresh: float | str | tuple[float, float] = 0.5,
    points: int = 0,
    thresh: float = 0.25,
    json: StrPath | None = None,
    list: StrPath | None = None,
    coco: bool = False,
    annotations: StrPath | None = None,
    report: StrPath | None = None,
    force: bool = False,
    device: Device | None = None,
    size: Size | None = None,
    engine: str = "auto",
    precision: str = "fp32",
    letterbox: bool | None = None,
    calibrate: Source | None = None,
    pixels: str = "auto",
    on_picture: OnPicture | None = None,
) -> Evaluation | Accuracy:
    """A detector's average precision or a classifier's accuracy, on the `valid` list of a .data file.

    `data` may also be any data set that `init` reads. Its classes are matched to the model's by name.

    `iou_thresh` may be a range such as "0.5:0.95". `points` is 0 for the area under the curve, or else the number of
    recall points. `thresh` decides only what counts as TP and FP. `json` is a file for COCO results. `list` is a
    list of pictures to score in place of the .data file's. `coco` adds COCO's figures, from the labels or from a COCO
    file of `annotations`. `report` is an HTML file to write. `force` lets those two replace a file of the user's.
    """
    thresholds = _iou_thresholds(iou_thresh)
    thresh = checked_fraction("thresh", thresh)
    if not isinstance(points, int) or not (points == 0 or 2 <= points <= 100_000):
        raise DarknetError(
            f"points must be 0, for the area under the curve, or a count such as 11 or 101, not {points!r}"
        )
    if coco or annotations is not None:
        require("coco", option("coco"))
    problems = Report()
    dataset = open_any_dataset(data, problems, pixels)
    if list is not None:
        dataset = replace(dataset, valid_list=as_path(list))
    names: Names | None = dataset.names()
    inference = InferenceOptions(
        engine=engine, precision=precision, device=device, letterbox=letterbox, calibrate=calibrate, pixels=pixels
    )
    opened = resolve_model(model, weights, size)
    graph = opened.graph
    if isinstance(dataset, DatasetInMemory):
        dataset = dataset.for_scoring(graph, opened.names(None))
        names = dataset.listed_names()
    page = None if report is None else page_path(report, force, json)
    subject = {"model": opened.weights.path or graph.file, "listed": dataset.origin(dataset.scored_split)}
    if not graph.box_heads:
        for keyword, value in {"json": json, "coco": coco or None, "annotations": annotations}.items():
            if value is not None:
                raise DarknetError(f"{option(keyword)} is for detectors, and {graph.file} is a classifier")
        classifier = ClassificationPipeline(opened, names, inference)
        accuracy_of = ClassificationScorer(dataset, graph, check_pictures=False)
        problems.raise_or_warn()
        confused = Mistakes()
        accuracy = accuracy_of(classifier, on_picture, confused.add_ranked if page else None)
        if page:
            write_classifier_report(page, subject, accuracy, confused)
        return accuracy

    scorer = DetectionScorer(dataset, graph, check_pictures=False)
    problems.raise_or_warn()
    detector = scorer.pipeline(opened, names, inference)
    needing_ids = scorer.pictures, detector.names, scorer.class_map
    stated = None if annotations is None else Annotations.read(as_path(annotations), *needing_ids)
    coco_scorer = CocoScorer(scorer.classes, stated) if coco or stated else None
    outputs = Outputs("json", force)
    results = None if json is None else outputs.report_path(json, _COCO_RESULTS)
    mistakes = BoxMistakes(thresh, thresholds[0])
    takers = [taker.add for taker in (coco_scorer, mistakes if page else None) if taker]
    with ExitStack() as stack:
        if results:
            add_picture = stack.enter_context(writing_coco(results, stated or CocoIds.made_up(*needing_ids)))
            takers.append(lambda scored: add_picture(scored.found))
        accumulator = scorer.accumulate(detector, on_picture, takers)
    if results:
        outputs.record(results)
    result = accumulator.result(thresholds, points, thresh)
    if coco_scorer:
        result = replace(result, coco=coco_scorer.figures())
    if page:
        write_report(page, subject, result, accumulator.rankings(thresholds[0]), mistakes)
    return result


def _iou_thresholds(given: float | str | tuple[float, float]) -> tuple[float, ...]:
    """The thresholds that a number or a range stands for: "0.5:0.95" and (0.5, 0.95) give 0.5, 0.55, ..., 0.95."""
    parts = given.split(":") if isinstance(given, str) else given
    try:
        ends = [float(part) for part in parts] if isinstance(parts, tuple | list) else [float(parts)]
    except (ValueError, TypeError):
        ends = []
    if len(ends) not in (1, 2) or not 0 <= ends[0] <= ends[-1] <= 1:
        raise DarknetError(f"the IoU threshold must be from 0 to 1, or a range such as 0.5:0.95, not {given!r}")
    count = int((ends[-1] - ends[0]) / _IOU_STEP + 1.001)  # the 0.001 keeps rounding from losing the last one
    return tuple(round(ends[0] + _IOU_STEP * step, 6) for step in range(count))
