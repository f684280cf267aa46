"""What a network learns from and is scored by: a detector's boxes, a classifier's classes, or a teacher's boxes.

`Dataset` gives the same training samples to people who write their own loop.
"""

import os
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.utils import data as torch_data

from ..base.boxes import from_xyxy, iou
from ..base.errors import DarknetError, Report, option, warn
from ..base.files import StrPath
from ..base.limits import is_as_darknet
from ..base.types import Device, Floats
from ..data.dataset import DarknetDataset, LabelledPictures, open_dataset, read_training
from ..data.warnings import warn_of_the_data
from ..engines.spec import InferenceOptions
from ..evaluation.scorers import Scorer
from ..media.pictures import as_frame, as_rgb
from ..model.classes import Names, are_numbers, class_names
from ..model.graph import Graph
from ..model.model import Model, open_model
from ..network.load import unwrapped
from ..network.resolve import ModelArgument, resolve_model
from ..predict.options import DetectionOptions
from ..predict.pipeline import DetectionPipeline
from ..predict.results import Detections
from .augmentation import ClassificationSamples, DetectionSamples, WindowSamples
from .loader import MiniBatch, Samples
from .options import TrainingOptions

_SURE = 0.25  # the score from which a box is taught
_SAME_OBJECT = 0.45  # the IoU with a label, above which the label is taken and the teacher's box is not

Score = Callable[[Model], tuple[float, tuple[float, ...] | None]]  # the score, and a detector's AP for each class


class Task:
    """All that differs between training a detector and training a classifier."""

    def __init__(self, dataset: DarknetDataset, graph: Graph, options: TrainingOptions, device: Device) -> None:
        """Read the labels and the class names. Faults in them go into `dataset.report`, for the caller to show."""
        self.teacher = _open_teacher(options, graph, device)
        self.train = dataset.read_pictures("train") if options.no_labels else read_training(dataset, graph)
        is_named = not options.no_labels or len(dataset.listed_names()) == graph.classes
        self.names: list[str] = class_names(dataset.names() if is_named else None, graph, None)
        if self.teacher:
            self.teacher.compare_names(self.names)
            self.names = self.teacher.names if are_numbers(self.names) else self.names
        if not options.no_labels:
            warn_of_the_data(dataset, graph, self.train, self.names)
        self.samples: Samples = samples_of(dataset, graph, self.train, has_windows=options.crop is not None)
        self.score: Score | None = None  # mAP or top-k accuracy on the validation pictures, if the run is scored
        self.scored_classes: Sequence[str] = ()  # those that have an AP
        if options.map:
            scorer = Scorer(replace(dataset, valid_list=options.valid_list), graph, self.names)
            self.score = partial(scorer.score, iou_thresh=options.iou_thresh, like_c=options.reports_like_c)
            self.scored_classes = scorer.classes

    def add_pseudo_labels(self, mini_batch: MiniBatch) -> MiniBatch:
        return self.teacher.add_pseudo_labels(mini_batch) if self.teacher else mini_batch


def samples_of(dataset: DarknetDataset, graph: Graph, train: LabelledPictures, has_windows: bool = False) -> Samples:
    """What makes augmented pictures of `train`, as the cfg says."""
    as_darknet = is_as_darknet(dataset.pixels)
    if not graph.box_heads:
        return ClassificationSamples(graph, train, as_darknet)
    if graph.net.has_cutmix:
        message = "cutmix is for classifiers, so it is ignored, as in C"
        dataset.report.warn(message, graph.file, graph.net_section.line_of("cutmix"))
    kind = WindowSamples if has_windows else DetectionSamples
    return kind(graph, train, as_darknet, dataset.settings.share("classification_share"))


class Teacher:
    """Another detector to learn from, which is known as distillation.

    The teacher looks at each augmented picture, and the boxes that it finds become truths. The student learns those
    with its own head's loss, as it would learn labels. So the two need share nothing but their classes. The teacher
    runs at its own cfg's size and in the fastest engine, and is never changed.
    """

    def __init__(self, model: Model, student: Graph, device: Device, names: Names | None = None) -> None:
        graph = model.graph
        for each in graph, student:
            if not can_teach(each):
                raise DarknetError(f"{each.file}: a teacher and its student must be detectors, with no state or map")
        if graph.classes != student.classes:
            raise DarknetError(
                f"the teacher has {graph.classes} classes, and {student.file} has {student.classes}. They must have "
                "the same; `darknet-py prune --classes` makes a teacher with fewer"
            )
        self._pipeline = DetectionPipeline(
            model, names, InferenceOptions(device=device), DetectionOptions(thresh=_SURE)
        )
        self.names: list[str] = list(self._pipeline.names)
        self._most = student.box_heads[-1].spec.max
        self.digest = model.weights.content.sha256 if model.weights.content else "a network"

    def compare_names(self, names: Sequence[str]) -> None:
        """Classes go by their numbers, so another order would be learned without any sign."""
        for number, (own, other) in enumerate(zip(self.names, names, strict=True)):
            if own.casefold() != other.casefold() and str(number) not in (own, other):
                warn(f"the teacher's class {number} is {own}, and the student's is {other}; check their order")
                return

    def add_pseudo_labels(self, mini_batch: MiniBatch) -> MiniBatch:
        """The mini-batch with the teacher's boxes after its labels."""
        pictures, labels = zip(*mini_batch.by_picture(has_boxes=True), strict=True)
        frames = [as_frame(as_rgb(pixels), self._pipeline.channels, as_darknet=True) for pixels in pictures]
        rows = []
        for number, (found, own) in enumerate(zip(self._pipeline.predict(frames), labels, strict=True)):
            taught = _as_labels(found, pictures[number].shape[1::-1])
            is_new = (iou(taught[:, None, 1:], own[None, :, 1:]) <= _SAME_OBJECT).all(1)
            rows.append(np.insert(np.concatenate([own, taught[is_new]])[: self._most], 0, number, axis=1))
        return mini_batch._replace(truth=torch.from_numpy(np.concatenate(rows)))


def can_teach(graph: Graph) -> bool:
    """The same goes for learning. A map would renumber the classes, and a state needs its frames in order."""
    return bool(graph.box_heads) and not (graph.recurrent or graph.box_heads[-1].spec.map)


def _open_teacher(options: TrainingOptions, student: Graph, device: Device) -> Teacher | None:
    if options.teacher is None:
        return None
    try:
        model = resolve_model(options.teacher, options.teacher_weights, None)
    except DarknetError as error:
        usage = f"{option('teacher')} takes a cfg, and {option('teacher_weights')} its weights"
        raise DarknetError(f"{usage}: {error}") from None
    return Teacher(model.frozen(), student, device)


def _as_labels(found: Detections, size: Sequence[int]) -> Floats:
    """Rows of class, centre x, centre y, width and height. Like labels, the boxes end at the picture's edges."""
    boxes = from_xyxy((found.xyxy / np.tile(size, 2)).clip(0, 1))
    rows = np.column_stack([found.class_id, boxes]).astype(np.float32)
    return rows[(boxes[:, 2:] * size >= 1).all(1)]


class Dataset(torch_data.Dataset[tuple[Tensor, Tensor]]):
    """The training pictures of a .data file, at a model's size and with its cfg's augmentation.

    Item i is made from picture i, joined with others if the cfg has mosaic or mixup. It is the (C, H, W) input and its
    truth, and is augmented differently each time that it is taken.
    """

    def __init__(self, data: StrPath, model: ModelArgument, seed: int = 0, *, pixels: str = "auto") -> None:
        if not isinstance(seed, int | np.integer) or seed < 0:
            raise DarknetError(f"seed must be a whole number from 0 up, not {seed!r}")
        graph = open_model(model, None).graph if isinstance(model, str | os.PathLike) else unwrapped(model).graph
        if not graph.heads:
            raise DarknetError(f"{graph.file} has no head, so it takes no labels")
        graph.require("training")
        dataset = open_dataset(data, Report(), model, pixels)
        self._samples: Samples = samples_of(dataset, graph, read_training(dataset, graph))
        dataset.report.raise_or_warn()
        self._seed: int = seed
        self._visits: Counter[int] = Counter()

    def __len__(self) -> int:
        return len(self._samples.dataset)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        """A DataLoader's workers get a new copy of the counts for each epoch, but also a new seed from torch."""
        index = range(len(self))[index]
        worker = torch_data.get_worker_info()
        random = np.random.default_rng([self._seed, index, self._visits[index], worker.seed if worker else 0])
        self._visits[index] += 1
        sample = self._samples(self._samples.graph.size, random, index)
        return torch.from_numpy(sample.pixels.transpose(2, 0, 1) / np.float32(255)), torch.from_numpy(sample.truth)

    @staticmethod
    def collate(items: Sequence[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
        """Join items into the `x` that a network takes and the `truth` that its `loss` takes."""
        inputs, truths = zip(*items, strict=True)
        if truths[0].dim() == 1:  # a classifier's
            return torch.stack(inputs), torch.stack(truths)
        numbered = [torch.nn.functional.pad(rows, (1, 0), value=number) for number, rows in enumerate(truths)]
        return torch.stack(inputs), torch.cat(numbered)
