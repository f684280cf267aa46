"""The `init` command: it turns a base cfg and anyone's labelled pictures into a project that C can train too.

A project holds all that it needs and has only relative paths, so it can be moved. Its pictures are hard links to the
originals where the disk allows that, so they take no room.

What `init` changes in the base cfg, so that it trains on a data set.
"""

import logging
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import chain, count
from pathlib import Path

import numpy as np

from ..base.errors import DarknetError, Report, warn
from ..base.files import StrPath, as_path
from ..base.outputs import atomic_folder
from ..base.types import Floats, Size
from ..formats.cfg import Edits
from ..formats.weights import Header
from ..model import transfer
from ..model.catalogue import find_cfg
from ..model.graph import Graph, open_graph, prediction_layers
from ..model.weights_file import expected_size
from ..sections.heads import AnchorHead, MaskedHead
from .anchors import Anchors, average_iou, cluster
from .check import check_trainable
from .dataset import LabelledPictures
from .importing import Imported, import_dataset
from .warnings import anchors_in_pixels, covering_masks, room_for_boxes

BATCH, _SUBDIVISIONS = 64, 16
_BATCHES_PER_CLASS, _FEWEST_BATCHES, _LONGEST_BURN_IN = 2000, 6000, 1000  # as in AlexeyAB's README and custom cfgs

_log = logging.getLogger("darknet_py")


def cfg_edits(graph: Graph, classes: int, train: LabelledPictures, fits_anchors: bool, seed: int) -> Edits:
    """A batch size, a schedule, and heads that predict this many classes and can learn every box."""
    edits = {graph.net_section.line: _net_edits(graph, classes, len(train))}
    feeders = {head.index: feeder for head, feeder in prediction_layers(graph)}
    masks, most = covering_masks(graph), room_for_boxes(graph, train)
    anchors = {"anchors": _fitted_anchors(graph, train, seed)} if fits_anchors else {}
    for head in graph.box_heads:
        if (feeder := feeders.get(head.index)) is None or not feeder.spec.width_key:
            raise DarknetError(f"{head} is not fed by one layer whose size init could set; edit this cfg by hand")
        own: dict[str, object] = {"classes": classes, "counters_per_class": None, "map": None, "tree": None, **anchors}
        width = head.spec.input_size_for(classes)
        if mask := masks.get(head.index):
            own["mask"], width = ",".join(map(str, mask)), width // len(head.spec.anchor_sizes) * len(mask)
            _log.info("%s gets mask=%s, so that every anchor has a head", head, own["mask"])
        own[transfer.BASE_ANCHORS_KEY] = transfer.base_anchors_comment(head.spec) if mask or anchors else None
        if most > head.spec.max:
            own["max"] = most
        edits[head.section.line], edits[feeder.section.line] = own, {feeder.spec.width_key: width}
    return edits


def _net_edits(graph: Graph, classes: int, pictures: int) -> dict[str, object]:
    batches = max(_BATCHES_PER_CLASS * classes, pictures, _FEWEST_BATCHES)
    edits: dict[str, object] = {
        "batch": BATCH,
        "subdivisions": _SUBDIVISIONS,
        "max_batches": batches,
        "policy": "steps",
        "steps": f"{batches * 8 // 10},{batches * 9 // 10}",
        "scales": ".1,.1",
    }
    if graph.net.burn_in > _LONGEST_BURN_IN:
        edits["burn_in"] = _LONGEST_BURN_IN
    if graph.net.letter_box and graph.net.mosaic:
        warn("C Darknet refuses mosaic with letter_box, so the new cfg has mosaic=0; darknet-py trains with either")
        edits["mosaic"] = 0
    return edits


def _fitted_anchors(graph: Graph, train: LabelledPictures, seed: int) -> str:
    """A [yolo] head's anchors are in the input's pixels, and a [region]'s in the cells of its grid."""
    head = graph.box_heads[-1]
    if not isinstance(head.spec, AnchorHead) or any(other.spec.num != head.spec.num for other in graph.box_heads):
        raise DarknetError(f"{graph.file} has no one list of anchors to fit; leave out --fit-anchors")
    sizes = train.box_sizes(graph.size, graph.net.letter_box)
    before = average_iou(sizes, anchors_in_pixels(graph))
    if is_in_cells := not isinstance(head.spec, MaskedHead):
        sizes = sizes * np.divide((head.shape.width, head.shape.height), graph.size, dtype=np.float32)
    centres = cluster(sizes, head.spec.num, abs(seed), "the training pictures")
    fitted = Anchors(centres, average_iou(sizes, centres), [], is_in_cells)
    _log.info(
        "anchors %s fit the boxes with an IoU of %.0f%%, where the cfg's had %.0f%%",
        fitted.pairs(),
        100 * fitted.average_iou,
        100 * before,
    )
    return fitted.pairs()


# C decodes a picture by its content, so a wrong suffix is harmless, but it finds labels only for these.
_C_SUFFIXES = {".jpg", ".jpeg", ".png", ".bmp", ".ppm", ".tiff"}
_UNFIT_FOR_A_LIST = re.compile(r'[\x00-\x1f\\"\ud800-\udfff]|\.(?=jpe?g|png|bmp|ppm|tiff)', re.IGNORECASE)


@dataclass(frozen=True)
class Project:
    """The files that the next commands take. `weights` are the base cfg's own, if they were found."""

    data: Path
    cfg: Path
    weights: Path | None
    test: Path | None


def create_project(
    base: StrPath,
    dataset: StrPath,
    out: StrPath,
    *,
    names: StrPath | None,
    valid_share: float | None,
    seed: int,
    size: Size | None,
    fit_anchors: bool,
) -> Project:
    """Write a cfg, a .data file, the class names, the lists and the labelled pictures into `out`."""
    graph, folder, report = open_graph(find_cfg(base), size), as_path(out), Report()
    # The new cfg gets its own batch and schedule, so faults in those of the base do not matter.
    sound_net = replace(graph.net, batch=BATCH, subdivisions=1, max_batches=1, policy="constant")
    check_trainable(replace(graph, net=sound_net), report)
    report.raise_if_stopping("loading")
    if not graph.box_heads:
        raise DarknetError(f"{graph.file} is not a detector; init takes a cfg such as yolov4-tiny")
    if os.path.lexists(folder / "obj.data"):  # known before a large set is read
        raise DarknetError(f"{folder} already has obj.data; nothing was written, so choose another --out")
    imported = import_dataset(as_path(dataset), None if names is None else as_path(names), valid_share, seed, report)
    report.raise_or_warn()

    cfg = f"{Path(graph.file).stem.replace('.', '_').replace(' ', '_')}-custom.cfg"
    edits = cfg_edits(graph, len(imported.names), imported.labelled("train"), fit_anchors, seed)
    with atomic_folder(folder) as scratch:
        lists = _write_pictures(imported, scratch, _free_name("pictures", folder))
        data = {"classes": len(imported.names), "root": ".", **lists, "names": "obj.names", "backup": "backup"}
        _write_lines(scratch / "obj.names", imported.names)
        _write_lines(scratch / "obj.data", (f"{key} = {value}" for key, value in data.items()))
        _write_lines(scratch / cfg, [graph.cfg_text(edits)])
        if not (folder / "backup").is_dir():
            (scratch / "backup").mkdir()
    test = folder / lists["test"] if "test" in lists else None
    return Project(folder / "obj.data", folder / cfg, _weights_of(graph), test)


def _write_pictures(imported: Imported, folder: Path, inner: str) -> dict[str, str]:
    """Put each picture and its labels into `inner`, and write the lists. Gives their names, by their key in obj.data.

    C takes difficult boxes from the labels of a second list, in the order of the first (validate_detector_map).
    """
    (folder / inner).mkdir()
    taken = set[str]()
    names = {picture: _name_for_c(picture, taken) for picture in sorted(imported.labels)}
    for picture, name in names.items():
        _link_or_copy(picture, folder / inner / name)
        _write_labels(folder / inner / name, imported.labels[picture].rows)
    lists: dict[str, list[str]] = {
        part: [f"{inner}/{names[each]}" for each in pictures] for part, pictures in imported.parts.items()
    }
    scored = [*imported.parts["valid"], *imported.parts.get("test", [])]
    if any(len(imported.labels[picture].difficult) for picture in scored):
        (folder / "difficult").mkdir()
        lists["difficult"] = [f"difficult/{names[picture]}" for picture in scored]
        for picture in scored:
            _write_labels(folder / "difficult" / names[picture], imported.labels[picture].difficult)
    for key, lines in lists.items():
        _write_lines(folder / f"{key}.txt", lines)
    return {key: f"{key}.txt" for key in lists}


def _free_name(name: str, folder: Path) -> str:
    """The project may be written beside the user's own folder of that name."""
    return next(each for each in _numbered(name) if not os.path.lexists(folder / each))


def _numbered(name: str) -> Iterator[str]:
    return chain([name], (f"{name}-{copy}" for copy in count(2)))


def _name_for_c(picture: Path, taken: set[str]) -> str:
    """The picture's own name, unless another has taken it or C would miss its labels."""
    stem, suffix = _UNFIT_FOR_A_LIST.sub("_", picture.stem), picture.suffix
    stem = next(each for each in _numbered(stem) if each.casefold() not in taken)
    taken.add(stem.casefold())
    if suffix.lower() not in _C_SUFFIXES:
        return f"{stem}.jpg"
    return stem + (suffix if suffix.isupper() else suffix.lower())


def _link_or_copy(source: Path, target: Path) -> None:
    try:
        os.link(os.path.realpath(source), target)
    except OSError:  # on another disk, or one that has no links
        shutil.copyfile(source, target)


def _write_labels(picture: Path, rows: Floats) -> None:
    _write_lines(picture.with_suffix(".txt"), (f"{label:.0f} {' '.join(map(str, box))}" for label, *box in rows))


def _write_lines(path: Path, lines: Iterable[str]) -> None:
    path.write_bytes("".join(f"{line}\n" for line in lines).encode(errors="replace"))


def _weights_of(graph: Graph) -> Path | None:
    """Weights of the cfg's name and size: beside it, or where `download` puts them."""
    beside = Path(graph.file).with_suffix(".weights")
    places = (beside, Path("weights", beside.name), Path(beside.name))
    size = expected_size(graph, Header())  # an old header is 4 bytes shorter
    return next((path for path in places if path.is_file() and path.stat().st_size in (size, size - 4)), None)
