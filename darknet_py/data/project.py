"""The `init` command: it turns a base cfg and anyone's labelled pictures into a project that C can train too.

A project holds all that it needs and has only relative paths, so it can be moved. Its pictures are hard links to the
originals where the disk allows that, so they take no room. Those that C cannot read are converted.
"""

import os
import re
import shutil
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from ..base.errors import DarknetError, Report, log, option, warn
from ..base.files import StrPath, as_path, suffix_of
from ..base.outputs import atomic_folder, free_path
from ..base.types import Floats, Size
from ..formats.cfg import Edits
from ..formats.weights import Header
from ..media.pictures import encoded, read_pixels
from ..model import transfer
from ..model.catalogue import find_cfg
from ..model.graph import Graph, open_graph, prediction_layers
from ..model.weights import expected_size
from ..sections.heads import AnchorHead, MaskedHead
from .anchors import Anchors, anchors_in_pixels, average_iou, cluster, covering_masks
from .check import check_trainable
from .dataset import LabelledPictures
from .importing import ImportedDataset, import_dataset
from .pictures import PictureInfo
from .warnings import room_for_boxes

_BATCH = 64
_SUBDIVISIONS = 16
# The schedule is that of AlexeyAB's README and custom cfgs.
_BATCHES_PER_CLASS = 2000
_FEWEST_BATCHES = 6000
_LONGEST_BURN_IN = 1000

# C finds labels only for pictures with these suffixes (replace_image_to_label).
_C_SUFFIXES = {".jpg", ".jpeg", ".png", ".bmp", ".ppm", ".tiff"}
_SYNONYMS = {".jpe": ".jpg", ".jfif": ".jpg", ".tif": ".tiff", ".pgm": ".ppm", ".pbm": ".ppm", ".pnm": ".ppm"}
_LOSSY_SUFFIXES = {".heic", ".heif", ".hif", ".avif", ".jpg", ".jpeg"}  # such photos would make huge PNG files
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
    graph = open_graph(find_cfg(base), size)
    folder = as_path(out)
    report = Report()
    # The new cfg gets its own batch and schedule, so faults in those of the base do not matter.
    sound_net = replace(graph.net, batch=_BATCH, subdivisions=1, max_batches=1, policy="constant")
    check_trainable(replace(graph, net=sound_net), report)
    report.raise_if_stopping("loading")
    if not graph.box_heads:
        raise DarknetError(f"{graph.file} is not a detector; init takes a cfg such as yolov4-tiny")
    if os.path.lexists(folder / "obj.data"):  # known before a large set is read
        raise DarknetError(f"{folder} already has obj.data; nothing was written, so choose another {option('out')}")
    imported = import_dataset(as_path(dataset), None if names is None else as_path(names), valid_share, seed, report)
    report.raise_or_warn()

    cfg = f"{Path(graph.file).stem.replace('.', '_').replace(' ', '_')}-custom.cfg"
    edits = _cfg_edits(graph, len(imported.names), imported.labelled("train"), fit_anchors, seed)
    with atomic_folder(folder) as scratch:
        inner = free_path(folder / "pictures").name  # the user may have a folder of that name there
        lists = _write_pictures(imported, scratch, inner, graph.input_shape.channels)
        data = {"classes": len(imported.names), "root": ".", **lists, "names": "obj.names", "backup": "backup"}
        _write_lines(scratch / "obj.names", imported.names)
        _write_lines(scratch / "obj.data", (f"{key} = {value}" for key, value in data.items()))
        _write_lines(scratch / cfg, [graph.cfg_text(edits)])
        if not (folder / "backup").is_dir():
            (scratch / "backup").mkdir()
    test = folder / lists["test"] if "test" in lists else None
    return Project(folder / "obj.data", folder / cfg, _weights_of(graph), test)


def _cfg_edits(graph: Graph, classes: int, train: LabelledPictures, fits_anchors: bool, seed: int) -> Edits:
    """Give the cfg a batch size, a schedule, and heads that predict this many classes and can learn every box."""
    edits = {graph.net_section.line: _net_edits(graph, classes, len(train))}
    feeders = {head.index: feeder for head, feeder in prediction_layers(graph)}
    masks = covering_masks(graph)
    most = room_for_boxes(graph, train)
    anchors = {"anchors": _fitted_anchors(graph, train, seed)} if fits_anchors else {}
    for head in graph.box_heads:
        feeder = feeders.get(head.index)
        if feeder is None or not feeder.spec.width_key:
            raise DarknetError(f"{head} is not fed by one layer whose size init could set; edit this cfg by hand")
        own: dict[str, object] = {"classes": classes, "counters_per_class": None, "map": None, "tree": None, **anchors}
        width = head.spec.input_size_for(classes)
        if mask := masks.get(head.index):
            own["mask"] = ",".join(map(str, mask))
            width = width // len(head.spec.anchor_sizes) * len(mask)
            log.info("%s gets mask=%s, so that every anchor has a head", head, own["mask"])
        own[transfer.BASE_ANCHORS_KEY] = transfer.base_anchors_comment(head.spec) if mask or anchors else None
        if most > head.spec.max:
            own["max"] = most
        edits[head.section.line] = own
        edits[feeder.section.line] = {feeder.spec.width_key: width}
    return edits


def _net_edits(graph: Graph, classes: int, pictures: int) -> dict[str, object]:
    batches = max(_BATCHES_PER_CLASS * classes, pictures, _FEWEST_BATCHES)
    edits: dict[str, object] = {
        "batch": _BATCH,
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
        raise DarknetError(f"{graph.file} has no one list of anchors to fit; leave out {option('fit_anchors')}")
    sizes = train.box_sizes(graph.size, graph.net.letter_box)
    before = average_iou(sizes, anchors_in_pixels(graph))
    is_in_cells = not isinstance(head.spec, MaskedHead)
    if is_in_cells:
        sizes = sizes * np.divide((head.shape.width, head.shape.height), graph.size, dtype=np.float32)
    centres = cluster(sizes, head.spec.num, abs(seed), "the training pictures")
    fitted = Anchors(centres, average_iou(sizes, centres), [], is_in_cells)
    log.info(
        "anchors %s fit the boxes with an IoU of %.0f%%, where the cfg's had %.0f%%",
        fitted.pairs(),
        100 * fitted.average_iou,
        100 * before,
    )
    return fitted.pairs()


def _write_pictures(imported: ImportedDataset, folder: Path, inner: str, channels: int) -> dict[str, str]:
    """Put each picture and its labels into `inner`, and write the lists. Return their names by their .data keys.

    C takes difficult boxes from the labels of a second list, in the order of the first (validate_detector_map).
    """
    (folder / inner).mkdir()
    taken = set[str]()
    names = {}
    for picture in sorted(imported.labels):
        written = _add_picture(picture, imported.infos[picture], folder / inner, taken, channels)
        _write_labels(written, imported.labels[picture].rows)
        names[picture] = written.name
    if converted := [picture for picture in names if not _is_read_by_c(picture, imported.infos[picture])]:
        log.info("%d pictures that C cannot read became JPEG or PNG files, such as %s", len(converted), converted[0])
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


def _add_picture(picture: Path, info: PictureInfo, folder: Path, taken: set[str], channels: int) -> Path:
    """Put a picture into the folder as a file that C reads, and return that file.

    It keeps its stem, unless that is among the `taken` ones or C would miss its labels.
    """
    suffix = _SYNONYMS.get(suffix_of(picture), suffix_of(picture))
    is_converted = not _is_read_by_c(picture, info)
    if is_converted:
        suffix = ".jpg" if suffix in _LOSSY_SUFFIXES and channels != 4 else ".png"
    elif picture.suffix == suffix.upper():
        suffix = picture.suffix
    name = _UNFIT_FOR_A_LIST.sub("_", picture.stem) + suffix
    target = free_path(folder / name, is_taken=lambda path: path.stem.casefold() in taken)
    taken.add(target.stem.casefold())
    if is_converted:
        target.write_bytes(encoded(read_pixels(picture, max(channels, 3)), target))
        return target
    try:
        os.link(os.path.realpath(picture), target)
    except OSError:  # on another disk, or one that has no links
        shutil.copyfile(picture, target)
    return target


def _is_read_by_c(picture: Path, info: PictureInfo) -> bool:
    return not info.differs_from_c and (suffix_of(picture) in _C_SUFFIXES or suffix_of(picture) in _SYNONYMS)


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
