"""From a data set in any form to its names, its split and each picture's labels."""

import logging
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from ..base.errors import DarknetError, Report
from ..base.file_kinds import DATA_SUFFIXES
from ..base.files import suffix_of
from ..base.types import Size
from ..formats.labels import c_label_path, find_labels, report_other_conventions
from ..formats.names import names_file, read_names
from .coco import Coco
from .dataset import NO_LABELS, LabelledPictures
from .file_index import Part, Survey, surveys_around
from .dataset_format import ClassNames, Form, Labels, TextForm, class_name
from .pictures import report_bad_pictures
from .splits import Split, fresh_split
from .voc import Voc
from .yolo import DarknetFolder, Ultralytics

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
    _warn_of_unread_labels(form)
    if len(pictures) < 2:
        raise _refusal(f"{path}: expected labelled pictures, at least two, but found {len(pictures)}", report)
    classes = _given_names(names, report) if names else form.names()
    if classes and (not classes.names or "" in classes.names):
        raise DarknetError(f"{names or path}: the class names are missing or one is blank; write one name a line")
    form.sizes = report_bad_pictures(pictures, path, report)
    labels = _labels(form, form.sizes, classes)
    if isinstance(form, TextForm):
        rows = np.concatenate([NO_LABELS, *(each.rows for each in labels.values())])
        report_other_conventions(rows[:, 1:], path, report)
        report.raise_if_stopping("loading")
        classes = _add_labels_from_xml(form, labels, classes, may_add_classes=names is None)
    report.raise_if_stopping("loading")
    if not any(len(each.rows) for each in labels.values()):
        raise _refusal(f"{path}: none of its {len(pictures)} pictures has a label", report)
    # The warning that labels must fit the upright pictures is void once all their boxes have been turned.
    report.problems = [
        each for each in report.problems if not (each.pictures and form.turned >= {*map(Path, each.pictures)})
    ]
    unlabelled = [picture for picture in pictures if picture not in labels]
    labels |= dict.fromkeys(unlabelled, Labels(NO_LABELS))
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
    return Imported(classes.names, split.parts, labels, form.sizes)


def _form_of(path: Path, report: Report) -> Form:
    if not os.path.exists(path):
        raise DarknetError(f"{path}: no such folder or file")
    if suffix_of(path) in DATA_SUFFIXES and not path.is_dir():
        path = path.parent
    survey = Survey(path if path.is_dir() else path.parent)
    kinds = Ultralytics, DarknetFolder, Coco, Voc
    for kind in kinds:
        if (form := kind(path, survey, report)).is_there:
            return form
    report.raise_if_stopping("loading")
    titles = ", ".join(kind.title for kind in kinds)
    if not path.is_dir():
        raise DarknetError(f"{path}: expected a folder, a data.yaml or a COCO file. Unpack an archive first")
    if not (pictures := survey.pictures):
        raise DarknetError(f"{path}: expected a folder of labelled pictures, at least two, but found 0")
    survey.warn_of_orphan_labels(report)
    raise _refusal(
        f"{path}: none of its {len(pictures)} pictures has a label in a form that init reads ({titles}). "
        f"Darknet's labels of {pictures[0]} belong in {c_label_path(pictures[0])}",
        report,
    )


def _refusal(message: str, report: Report) -> DarknetError:
    """An error, followed by the warnings so far, which are its likely causes."""
    return DarknetError("\n".join([message, *map(str, report.merged()[:5])]))


def _warn_of_unread_labels(form: Form) -> None:
    """Label files with no picture, and labelled pictures that the form does not name."""
    surveys = [form.survey] if form.path.is_dir() else []
    if isinstance(form, TextForm):
        surveys = surveys_around(form.pictures, form.survey.folder)
        for survey in surveys:
            survey.warn_of_orphan_labels(form.report)
    named = set(form.pictures)
    for survey in surveys:
        in_xml = {file.stem for file in survey.with_suffix(".xml")} - {picture.stem for picture in named}
        others = [each for each in survey.pictures if each not in named and (each.stem in in_xml or find_labels(each))]
        if others:
            message = f"{len(others)} labelled pictures are left out, since {form.title} does not name them"
            form.report.warn(f"{message}, such as {others[0]}", form.path)


def _given_names(path: Path, report: Report) -> ClassNames:
    return ClassNames(read_names(names_file(path, report), report), f"from {path}")


def _labels(form: Form, pictures: Iterable[Path], classes: ClassNames | None) -> dict[Path, Labels]:
    """The labels of those pictures that the form speaks of."""
    labels = {}
    for picture in pictures:
        with form.report.catching():
            if found := form.labels(picture, classes.names if classes else None):
                labels[picture] = found
    return labels


def _add_labels_from_xml(
    form: Form, labels: dict[Path, Labels], classes: ClassNames | None, may_add_classes: bool
) -> ClassNames | None:
    """Label from VOC's XML the pictures that have no .txt file, and give the classes with any that this adds.

    labelImg saves each picture in the format that is selected at the time, so one folder may have both.
    """
    unlabelled = [picture for picture in form.sizes if picture not in labels]
    stems = {picture.stem for picture in unlabelled}
    if not (stems and any(file.stem in stems for file in form.survey.with_suffix(".xml"))):
        return classes
    voc = Voc(form.path, form.survey, form.report, form.sizes, form.turned)
    pictures = [picture for picture in unlabelled if picture in voc.annotations]
    used = voc.names_in(pictures)
    if used and not classes:
        message = "some pictures have class numbers in .txt files, and others class names in XML"
        raise DarknetError(f"{form.path}: {message}; give --names to say which number is which")
    if classes:
        lacking = used - set(map(class_name, classes.names))
        # A class that is also in the XML of pictures with a .txt file was left out when those were converted.
        voc.leave_out(lacking & voc.names_in(labels))
        added = sorted(lacking & voc.names_in(pictures))
        if added and may_add_classes:
            classes = ClassNames([*classes.names, *added], f"{classes.origin} and the XML files")
    labels |= _labels(voc, pictures, classes)
    form.changes["pictures have no .txt file, and are labelled from their XML"] = len(pictures)
    form.changes += voc.changes
    return classes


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
    form.changes["pictures were labelled before their EXIF rotation, so their boxes are turned too"] = len(form.turned)
    for change, count in (+form.changes).items():
        _log.info("%d %s", count, change)
    for remark in form.remarks():
        _log.info("%s", remark)


def _some(names: Sequence[str], most: int = 10) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if names[most:] else "")
