"""Reads a data set in any of the `FORMATS` into its class names, its split and each picture's labels."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ..base.errors import DarknetError, Report, log, option, some_of
from ..base.file_kinds import DATA_SUFFIXES
from ..base.files import suffix_of
from ..formats.labels import c_label_path, find_labels
from ..formats.names import names_file, read_names
from .class_folders import ClassFolders
from .coco import Coco
from .dataset import NO_LABELS, LabelledPictures
from .dataset_format import ClassNames, DatasetFormat, Infos, Labels, class_name
from .file_index import FileIndex, Part, indexes_around
from .holdout import hold_out
from .labelling_tools import Cvat, LabelMe, LabelStudio, Voc, unread_format
from .pictures import examine_pictures, warn_of_rotations
from .splits import Split
from .yolo import DarknetFolder, LabelsApart, TextFormat, Ultralytics

# Where a folder holds several formats, the first of these is read.
FORMATS: list[type[DatasetFormat]] = [
    Ultralytics, DarknetFolder, Coco, Voc, Cvat, LabelMe, LabelStudio, LabelsApart, ClassFolders
]  # fmt: skip

_USUAL_VALID_SHARE = 0.2


@dataclass(frozen=True)
class ImportedDataset:
    """A data set in memory, the same whatever format it came in. Every picture of a part has labels and an info."""

    names: list[str]
    parts: dict[Part, list[Path]]
    labels: dict[Path, Labels]
    infos: Infos
    is_for_classifiers: bool = False  # then each picture's one label is its class, with a box of zeros
    is_optimistic: bool = False  # whether the split cuts through one scene, so that the score is too good

    def labelled(self, part: Part) -> LabelledPictures:
        pictures = self.parts[part]
        sizes = np.array([self.infos[picture].size for picture in pictures])
        return LabelledPictures.of(pictures, [self.labels[picture].rows for picture in pictures], sizes)


def import_dataset(
    path: Path, names: Path | None, valid_share: float | None, seed: int | None, report: Report
) -> ImportedDataset:
    """Read a data set, and say what was found. It keeps its own split, unless there is a `valid_share`.

    With no `seed`, none is made: the pictures of a set that states no split are all in the part "train".
    """
    from ..media.decoding import count_frames  # only here, so that checking a cfg does not need OpenCV

    source = _find_format(path, report)
    split = source.split() if valid_share is None else None
    pictures = split.pictures if split else source.pictures()
    source.notes["pictures are in no part, and are left out"] = len(source.pictures()) - len(pictures)
    _warn_of_unread_labels(source)
    _require_two(pictures, path, report)

    classes = ClassNames(read_names(names_file(names, report), report), f"from {names}") if names else source.names()
    if classes and (not classes.names or "" in classes.names):
        raise DarknetError(f"{names or path}: the class names are missing or one is blank; write one name a line")
    infos = examine_pictures(pictures, path, report)
    labels = source.read_labels(infos, classes.names if classes else [], infos)
    if report.stopping("loading") and not any(len(each.rows) for each in labels.values()):
        _refuse_unread_format(path, source.index)  # KITTI and DOTA have a labels/ folder of .txt files too
    report.raise_if_stopping("loading")
    if isinstance(source, TextFormat):
        classes = _add_labels_from_xml(source, infos, labels, classes, may_add_classes=names is None)
        report.raise_if_stopping("loading")
    if not any(len(each.rows) for each in labels.values()):
        raise _refusal(f"{path}: none of its {len(pictures)} pictures has a label", report)

    videos = {picture for picture in pictures if picture not in labels and count_frames(picture) > 1}
    source.notes["files have several pages or frames and no labels, so they are left out as videos"] = len(videos)
    pictures = [picture for picture in pictures if picture not in videos]
    if split:
        parts = _parts_with_labels(split, labels, videos, path, report)
        pictures = Split(parts, split.origin).pictures
        split = Split.stated(parts, split.origin)
    _require_two(pictures, path, report)

    warn_of_rotations([picture for picture in pictures if picture not in source.turned], infos, path, report)
    if backgrounds := [picture for picture in pictures if picture not in labels]:
        message = f"{len(backgrounds)} of {len(pictures)} pictures are background, with no label file"
        report.warn(f"{message}, such as {backgrounds[0]}", path)
    labels = {picture: labels.get(picture, Labels(NO_LABELS)) for picture in pictures}
    classes = classes or _numbered_classes(labels, path, report)
    if split is None and seed is not None:
        share = _USUAL_VALID_SHARE if valid_share is None else valid_share
        split = hold_out(labels, infos, share, seed, source.index.folder)
    split = split or Split({"train": pictures}, "not stated")
    spellings = Counter(name.casefold() for name in classes.names)
    if twins := [name for name in classes.names if spellings[name.casefold()] > 1]:
        report.warn(f"these classes differ at most in capitals, so they may be one: {some_of(twins)}", path)
    _say_what_was_found(source, classes, split, labels)
    is_for_classifiers = isinstance(source, ClassFolders)
    return ImportedDataset(classes.names, split.parts, labels, infos, is_for_classifiers, split.is_optimistic)


def _find_format(path: Path, report: Report) -> DatasetFormat:
    if not os.path.exists(path):
        raise DarknetError(f"{path}: no such folder or file")
    if suffix_of(path) in DATA_SUFFIXES and not path.is_dir():
        path = path.parent
    index = FileIndex(path if path.is_dir() else path.parent)
    for each in FORMATS:
        source = each(path, index, report)
        if source.is_present():
            return source
    report.raise_if_stopping("loading")
    _refuse_unread_format(path, index)
    if not path.is_dir():
        expected = "a folder, a data.yaml or a file that annotates a whole data set"
        raise DarknetError(f"{path}: expected {expected}. Unpack an archive first")
    if not (pictures := index.pictures):
        raise DarknetError(f"{path}: expected a folder of labelled pictures, at least two, but found 0")
    index.warn_of_orphan_labels(report)
    titles = ", ".join(dict.fromkeys(each.title for each in FORMATS))
    raise _refusal(
        f"{path}: none of its {len(pictures)} pictures has a label in a format that is read ({titles}). "
        f"Darknet's labels of {pictures[0]} belong in {c_label_path(pictures[0])}",
        report,
    )


def _refuse_unread_format(path: Path, index: FileIndex) -> None:
    if message := unread_format(index.files if path.is_dir() else [path]):
        raise DarknetError(message)


def _require_two(pictures: Sequence[Path], path: Path, report: Report) -> None:
    if len(pictures) < 2:
        raise _refusal(f"{path}: expected labelled pictures, at least two, but found {len(pictures)}", report)


def _refusal(message: str, report: Report) -> DarknetError:
    """An error, followed by the warnings so far, which are its likely causes."""
    return DarknetError("\n".join([message, *map(str, report.merged()[:5])]))


def _warn_of_unread_labels(source: DatasetFormat) -> None:
    """Warn of label files with no picture, and of labelled pictures that the data set does not name."""
    named = set(source.pictures())
    indexes = [source.index] if source.path.is_dir() else []
    if isinstance(source, TextFormat):
        indexes = indexes_around(named, source.index.folder)
        for index in indexes:
            index.warn_of_orphan_labels(source.report)
    for index in indexes:
        in_xml = {file.stem for file in index.with_suffix(".xml")} - {picture.stem for picture in named}
        others = [each for each in index.pictures if each not in named and (each.stem in in_xml or find_labels(each))]
        if others:
            message = f"{len(others)} labelled pictures are left out, since {source.title} does not name them"
            source.report.warn(f"{message}, such as {others[0]}", source.path)


def _add_labels_from_xml(
    source: TextFormat, infos: Infos, labels: dict[Path, Labels], classes: ClassNames | None, may_add_classes: bool
) -> ClassNames | None:
    """Label from VOC's XML the pictures that have no .txt file, and return the classes with any that this adds.

    labelImg saves each picture in the format that is selected at the time, so one folder may have both.
    """
    unlabelled = [picture for picture in infos if picture not in labels]
    if {picture.stem for picture in unlabelled}.isdisjoint(file.stem for file in source.index.with_suffix(".xml")):
        return classes
    voc = Voc(source.path, source.index, source.report, source.notes, source.turned)
    used = voc.names_in(unlabelled)
    if used and not classes:
        message = "some pictures have class numbers in .txt files, and others class names in XML"
        raise DarknetError(f"{source.path}: {message}; give {option('names')} to say which number is which")
    if classes:
        lacking = used - set(map(class_name, classes.names))
        # A class that is also in the XML of pictures with a .txt file was left out when those were converted.
        dropped = lacking & voc.names_in(labels)
        for annotation in voc.annotations.values():
            annotation.boxes[:] = [box for box in annotation.boxes if box.name not in dropped]
        if may_add_classes and lacking - dropped:
            classes = ClassNames([*classes.names, *sorted(lacking - dropped)], f"{classes.origin} and the XML files")
    from_xml = voc.read_labels(unlabelled, classes.names if classes else [], infos)
    labels.update(from_xml)
    source.notes["pictures have no .txt file, and are labelled from their XML"] = len(from_xml)
    return classes


def _parts_with_labels(
    split: Split, labels: dict[Path, Labels], videos: set[Path], path: Path, report: Report
) -> dict[Part, list[Path]]:
    """The parts that have any box, without the `videos`. A competition's test pictures would count as background."""
    with_boxes = {picture for picture, each in labels.items() if len(each.rows) or len(each.difficult)}
    parts = {}
    for part, pictures in split.parts.items():
        if with_boxes.isdisjoint(pictures):
            report.warn(f"a part of {len(pictures)} pictures has no label, and is left out: {pictures[0]} and on", path)
        else:
            parts[part] = [picture for picture in pictures if picture not in videos]
    return parts


def _numbered_classes(labels: dict[Path, Labels], path: Path, report: Report) -> ClassNames:
    count = 1 + max(int(each.rows[:, 0].max(initial=0)) for each in labels.values())
    report.warn(
        f"it has no file of class names, so the classes are named by their numbers; give {option('names')}", path
    )
    return ClassNames([str(number) for number in range(count)], "from the labels")


def _say_what_was_found(source: DatasetFormat, classes: ClassNames, split: Split, labels: dict[Path, Labels]) -> None:
    boxes = sum(len(each.rows) for each in labels.values())
    difficult = sum(len(each.difficult) for each in labels.values())
    with_boxes = "" if isinstance(source, ClassFolders) else f" with {boxes} boxes"
    log.info("found %s: %d pictures%s", source.title, len(labels), with_boxes)
    log.info("classes, %s: %s", classes.origin, some_of(classes.names))
    log.info("split %s: %s", split.origin, ", ".join(f"{len(each)} {part}" for part, each in split.parts.items()))
    if split.is_optimistic:
        log.info("the score will be optimistic, as there are too few scenes to hold out whole ones; add other scenes")
    source.notes["difficult or crowd boxes are neither trained on nor scored"] = difficult
    for words, count in source.notes.items():
        if count > 0:
            log.info("%d %s", count, words)
