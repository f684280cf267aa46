"""From a data set in any form to its names, its split and each picture's labels."""

import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from ...base.discovery import subclasses_in
from ...base.errors import DarknetError, Report
from ...base.types import Size
from ...formats.folders import suffix_of
from ...formats.labels import c_label_path
from ...formats.names import names_file, read_names
from ...formats.sniff import DATA_SUFFIXES
from ..labelled import NO_LABELS, LabelledPictures
from ..picture_check import report_bad_pictures
from .form import ClassNames, Form, Labels
from .parts import Split, fresh_split
from .survey import Part, Survey

USUAL_VALID_SHARE = 0.2

_log = logging.getLogger("darknet_py")


@dataclass(frozen=True)
class Imported:
    """A data set as `init` writes it."""

    names: list[str]
    parts: dict[Part, list[Path]]
    labels: dict[Path, Labels]
    sizes: dict[Path, Size]

    def labelled(self, part: Part) -> LabelledPictures:
        pictures = self.parts[part]
        labelled = LabelledPictures.of(pictures, [self.labels[picture].rows for picture in pictures])
        return replace(labelled, sizes=np.array([self.sizes[picture] for picture in pictures]))


def import_dataset(path: Path, names: Path | None, valid_share: float | None, seed: int, report: Report) -> Imported:
    """Read a data set, and say what was found. It keeps its own split, unless there is a `valid_share`."""
    form = _form_of(path, report)
    split = form.split() if valid_share is None else None
    pictures = sorted({picture for part in split.parts.values() for picture in part}) if split else form.pictures
    if len(pictures) < 2:
        causes = "".join(f"\n{problem}" for problem in report.merged()[:5])
        raise DarknetError(f"{path}: expected labelled pictures, at least two, but found {len(pictures)}{causes}")
    classes = _given_names(names, report) if names else form.names()
    if classes and (not classes.names or "" in classes.names):
        raise DarknetError(f"{names or path}: the class names are missing or one is blank; write one name a line")
    sizes = report_bad_pictures(pictures, path, report)
    labels, unlabelled = _labels(form, sizes, classes)
    report.raise_if_stopping("loading")
    if not any(len(each.rows) for each in labels.values()):
        raise DarknetError(f"{path}: none of its {len(pictures)} pictures has a label")
    if left_out := len(form.pictures) - len(pictures):
        form.changes["pictures are in no part, and are left out"] = left_out
    if split:
        split, pictures = _without_unlabelled_parts(split, labels, path, report)
        labels = {picture: labels[picture] for picture in pictures}
    if unlabelled := [picture for picture in unlabelled if picture in labels]:
        message = f"{len(unlabelled)} of {len(labels)} pictures are background, with no label file, such as"
        report.warn(f"{message} {unlabelled[0]}", path)
    split = split or fresh_split(pictures, USUAL_VALID_SHARE if valid_share is None else valid_share, seed)
    classes = classes or _numbers(labels, path, report)
    if len({name.casefold() for name in classes.names}) < len(classes.names):
        twins = [
            name for name in classes.names if sum(name.casefold() == other.casefold() for other in classes.names) > 1
        ]
        report.warn(f"these classes differ at most in capitals, so they may be one: {_some(twins)}", path)
    _say_what_was_found(form, classes, split, labels)
    return Imported(classes.names, split.parts, labels, sizes)


def _form_of(path: Path, report: Report) -> Form:
    if not os.path.exists(path):
        raise DarknetError(f"{path}: no such folder or file")
    if suffix_of(path) in DATA_SUFFIXES and not path.is_dir():
        path = path.parent
    survey = Survey(path if path.is_dir() else path.parent)
    kinds = sorted(subclasses_in(f"{__package__}.forms", Form), key=lambda kind: kind.rank)
    for kind in kinds:
        if (form := kind(path, survey, report)).is_there:
            return form
    report.raise_if_stopping("loading")
    titles = ", ".join(kind.title for kind in kinds)
    if not path.is_dir():
        raise DarknetError(f"{path}: expected a folder, a data.yaml or a COCO file. Unpack an archive first")
    if not (pictures := survey.pictures):
        raise DarknetError(f"{path}: expected a folder of labelled pictures, at least two, but found 0")
    report.raise_or_warn()
    raise DarknetError(
        f"{path}: none of its {len(pictures)} pictures has a label in a form that init reads ({titles}). "
        f"Darknet's labels of {pictures[0]} belong in {c_label_path(pictures[0])}"
    )


def _given_names(path: Path, report: Report) -> ClassNames:
    return ClassNames(read_names(names_file(path, report), report), f"from {path}")


def _labels(form: Form, sizes: dict[Path, Size], classes: ClassNames | None) -> tuple[dict[Path, Labels], list[Path]]:
    """Each picture's labels, and the pictures that nothing speaks of."""
    labels, unlabelled = {}, []
    for picture, size in sizes.items():
        with form.report.catching():
            found = form.labels(picture, size, classes.names if classes else None)
            labels[picture] = found or Labels(NO_LABELS)
            unlabelled += [] if found else [picture]
    return labels, unlabelled


def _without_unlabelled_parts(
    split: Split, labels: dict[Path, Labels], path: Path, report: Report
) -> tuple[Split | None, list[Path]]:
    """What is left of the split, and its pictures. A competition's test pictures would count as background."""
    parts = {}
    for part, pictures in split.parts.items():
        if any(len(labels[picture].rows) or len(labels[picture].difficult) for picture in pictures):
            parts[part] = pictures
        else:
            report.warn(f"a part of {len(pictures)} pictures has no label, and is left out: {pictures[0]} and on", path)
    kept = sorted({picture for pictures in parts.values() for picture in pictures})
    if len(kept) < 2:
        raise DarknetError(f"{path}: expected labelled pictures, at least two, but found {len(kept)}")
    return Split.stated(parts, split.origin), kept


def _numbers(labels: dict[Path, Labels], path: Path, report: Report) -> ClassNames:
    count = 1 + max(int(each.rows[:, 0].max(initial=0)) for each in labels.values())
    report.warn("it has no file of class names, so the classes are named by their numbers; give --names", path)
    return ClassNames([str(number) for number in range(count)], "from the labels")


def _say_what_was_found(form: Form, classes: ClassNames, split: Split, labels: dict[Path, Labels]) -> None:
    boxes, difficult = (sum(len(each[kind]) for each in labels.values()) for kind in (0, 1))
    _log.info("found %s: %d pictures with %d boxes", form.title, len(labels), boxes)
    _log.info("classes, %s: %s", classes.origin, _some(classes.names))
    _log.info("split %s: %s", split.origin, ", ".join(f"{len(each)} {part}" for part, each in split.parts.items()))
    form.changes["difficult or crowd boxes are neither trained on nor scored"] = difficult
    for change, count in (+form.changes).items():
        _log.info("%d %s", count, change)
    for remark in form.remarks():
        _log.info("%s", remark)


def _some(names: Sequence[str], most: int = 10) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if names[most:] else "")
