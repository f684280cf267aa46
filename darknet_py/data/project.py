"""The `init` command: it turns a base cfg and a folder of labelled pictures into a project that C can train too."""

import os
import random
import re
import shutil
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from ..base.errors import DarknetError, Report, warn
from ..formats.atomic import atomic_folder
from ..formats.cfg import Edits, edited
from ..formats.files import StrPath, as_path
from ..formats.folders import files_under, with_suffixes
from ..formats.labels import c_label_path, find_labels
from ..formats.names import names_file, read_names
from ..formats.sniff import PICTURE_SUFFIXES
from ..model.catalogue import find_cfg
from ..model.graph import Graph, open_graph, prediction_layers
from .check import check_trainable
from .labelled import LabelledPictures, with_txt_labels
from .picture_check import report_bad_pictures

_BATCH, _SUBDIVISIONS = 64, 16
_BATCHES_PER_CLASS, _FEWEST_BATCHES = 2000, 6000  # the advice of AlexeyAB's README
# The pictures whose labels C can find, and the label files that it reads correctly.
_C_SUFFIXES = {
    spelling(suffix)
    for suffix in (".jpg", ".jpeg", ".png", ".bmp", ".ppm", ".tiff")
    for spelling in (str.lower, str.upper)
}
_C_LABELS = re.compile(rb"\s*([0-9]+([ \t]+[-+0-9.eE]+){4}(\s+|\Z))*")


def create_project(
    base: StrPath, folder: StrPath, names: StrPath, out: StrPath, valid_share: float, seed: int
) -> tuple[Path, Path]:
    """Write a cfg, a .data file, the class names and the two picture lists into `out`.

    A random `valid_share` of the pictures is held out for validation. Returns the paths of the .data file and the cfg.
    """
    graph, root = open_graph(find_cfg(base)), as_path(out).absolute()
    report = Report()
    classes = read_names(names_file(as_path(names), report), report)
    if not classes or "" in classes:
        raise DarknetError(f"{names}: it is empty or has a blank line; write one class name a line")
    # The new cfg gets its own batch and schedule, so faults in those of the base do not matter.
    sound_net = replace(graph.net, batch=_BATCH, subdivisions=1, max_batches=1, policy="constant")
    check_trainable(replace(graph, net=sound_net), report)
    dataset = _read_folder(as_path(folder), len(classes), report)
    report.raise_or_warn()

    cfg = f"{Path(graph.file).stem.replace('.', '_').replace(' ', '_')}-custom.cfg"
    # C deletes the blanks in a .data file, so if the folder's path has any, the paths are written relative to it.
    place = Path() if re.search(r"\s", str(root)) else root
    data = {
        "classes": len(classes),
        "train": place / "train.txt",
        "valid": place / "valid.txt",
        "names": place / "obj.names",
        "backup": place / "backup",
    }
    with atomic_folder(root) as scratch:
        pictures = [_path_for_c(dataset, index, scratch, root) for index in range(len(dataset))]
        random.Random(seed).shuffle(pictures)
        held_out = min(max(round(valid_share * len(pictures)), 1), len(pictures) - 1)
        _write_lines(scratch / "valid.txt", sorted(pictures[:held_out]))
        _write_lines(scratch / "train.txt", sorted(pictures[held_out:]))
        _write_lines(scratch / "obj.names", classes)
        _write_lines(scratch / "obj.data", (f"{key} = {value}" for key, value in data.items()))
        _write_lines(scratch / cfg, [edited(graph.sections, _cfg_edits(graph, len(classes), len(pictures) - held_out))])
        if not (root / "backup").is_dir():
            (scratch / "backup").mkdir()
    return as_path(out) / "obj.data", as_path(out) / cfg


def _read_folder(folder: Path, classes: int, report: Report) -> LabelledPictures:
    pictures = list(map(Path, with_suffixes(files_under(folder), PICTURE_SUFFIXES, folder)))
    if len(pictures) < 2:
        raise DarknetError(f"{folder}: expected a folder of labelled pictures, at least two, but found {len(pictures)}")
    report_bad_pictures(pictures, folder, report)
    return with_txt_labels(pictures, classes, folder, report)


def _path_for_c(dataset: LabelledPictures, index: int, scratch: Path, root: Path) -> str:
    """The path to list for a picture. If C would miss or misread its labels, that is a copy's, with clean labels.

    The copy is written under `scratch`, which becomes `root` once the project is complete.
    """
    picture = Path(os.path.abspath(dataset.pictures[index]))
    labels = find_labels(picture)
    if picture.suffix in _C_SUFFIXES and labels == c_label_path(picture) and _C_LABELS.fullmatch(labels.read_bytes()):
        return str(picture)
    # C decodes a picture by its content, so a wrong suffix is harmless, but it finds labels only for some suffixes.
    suffix = picture.suffix if picture.suffix in _C_SUFFIXES else ".jpg"
    copy = Path("pictures", f"{index:06}_{picture.stem.replace('.', '_')}{suffix}")
    (scratch / copy).parent.mkdir(exist_ok=True)
    shutil.copyfile(picture, scratch / copy)
    rows = (f"{label:.0f} {' '.join(map(str, box))}" for label, *box in dataset.labels(index))
    _write_lines((scratch / copy).with_suffix(".txt"), rows)
    return str(root / copy)


def _cfg_edits(graph: Graph, classes: int, pictures: int) -> Edits:
    """The changes to the base cfg: a batch size, a schedule, and heads that predict this many classes."""
    if not graph.box_heads:
        raise DarknetError(f"{graph.file} is not a detector; init takes a cfg such as yolov4-tiny")
    batches = max(_BATCHES_PER_CLASS * classes, pictures, _FEWEST_BATCHES)
    schedule = {
        "max_batches": batches,
        "policy": "steps",
        "steps": f"{batches * 8 // 10},{batches * 9 // 10}",
        "scales": ".1,.1",
    }
    net: dict[str, object] = {"batch": _BATCH, "subdivisions": _SUBDIVISIONS, **schedule}
    if graph.net.letter_box and graph.net.mosaic:
        warn("C Darknet refuses mosaic with letter_box, so the new cfg has mosaic=0; darknet-py trains with either")
        net["mosaic"] = 0
    edits = {graph.net_section.line: net}
    feeders = {head.index: feeder for head, feeder in prediction_layers(graph)}
    for head in graph.box_heads:
        if (feeder := feeders.get(head.index)) is None or not feeder.spec.width_key:
            raise DarknetError(f"{head} is not fed by one layer whose size init could set; edit this cfg by hand")
        edits[head.section.line] = {"classes": classes, "counters_per_class": None, "map": None, "tree": None}
        edits[feeder.section.line] = {feeder.spec.width_key: head.spec.input_size_for(classes)}
    return edits


def _write_lines(path: Path, lines: Iterable[str]) -> None:
    path.write_bytes("".join(f"{line}\n" for line in lines).encode(errors="surrogateescape"))
