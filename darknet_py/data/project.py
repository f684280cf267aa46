"""A project is a planned cfg with labelled pictures, in the form that C trains on. `init` writes one, as does `train`.

It holds all that it needs and has only relative paths, so it can be moved. Its pictures are hard links to the
originals where the disk allows that, so they take no room. Those that C cannot read are converted.
"""

import math
import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path

import numpy as np

from ..base import limits
from ..base.boxes import labels_in_window
from ..base.errors import DarknetError, Report, command_line, counted, log, option
from ..base.file_kinds import FileKind
from ..base.files import StrPath, as_path, read_text, suffix_of
from ..base.machine import allowed_cpus
from ..base.outputs import atomic_folder, free_path, write_text
from ..base.types import Floats, Size
from ..formats.weights import Header
from ..media.pictures import encoded, read_pixels
from ..model.catalogue import PUBLISHED, find_cfg, is_name
from ..model.classes import built_in_names
from ..model.graph import Graph, open_graph
from ..model.model import open_model, published_weights
from ..model.weights import expected_size
from .check import check_trainable
from .dataset import NO_LABELS, open_dataset
from .dataset_format import Labels
from .importing import ImportedDataset, import_dataset
from .pictures import PictureInfo, files_in_both
from .planning import Plan, Situation, make_plan, tile_side, with_fitted_anchors

# C finds labels only for pictures with these suffixes (replace_image_to_label).
_C_SUFFIXES = {".jpg", ".jpeg", ".png", ".bmp", ".ppm", ".tiff"}
_SYNONYMS = {".jpe": ".jpg", ".jfif": ".jpg", ".tif": ".tiff", ".pgm": ".ppm", ".pbm": ".ppm", ".pnm": ".ppm"}
_LOSSY_SUFFIXES = {".heic", ".heif", ".hif", ".avif", ".jpg", ".jpeg"}  # such photos would make huge PNG files
_UNFIT_FOR_A_LIST = re.compile(r'[\x00-\x1f\\"\ud800-\udfff]|\.(?=jpe?g|png|bmp|ppm|tiff)', re.IGNORECASE)


@dataclass(frozen=True)
class Project:
    """What `init` made. `commands` are the lines that train it, and `str` gives them too."""

    data: Path
    cfg: Path
    commands: tuple[str, ...]

    def __str__(self) -> str:
        return "\n".join(self.commands)


def init(
    model: StrPath,
    dataset: StrPath,
    *,
    out: StrPath,
    names: StrPath | None = None,
    valid: float | None = None,
    seed: int = 0,
    size: Size | None = None,
    fit_anchors: bool = False,
) -> Project:
    """Plan a model like `model` for a data set, and write its cfg, a .data file and the labelled pictures into `out`.

    A project that is there already gains the pictures that it lacks. The options are those of `darknet-py init`.
    """
    base = open_graph(find_cfg(model))
    folder = as_path(out)
    cfg = folder / f"{Path(base.file).stem.replace('.', '_').replace(' ', '_')}-custom.cfg"
    share = None if valid is None else limits.checked_fraction("valid", valid)
    new_folder = None if os.path.lexists(folder / "obj.data") else folder
    with importing_for(base, as_path(dataset), names, share, seed, size, new_folder) as (imported, tile):
        train = imported.labelled("train")
        plan = make_plan(base, train, imported.names, Situation(size=size, tile=tile))
        if fit_anchors:
            plan = with_fitted_anchors(plan, base, train, seed)
        if new_folder:
            write_project(imported, plan.graph, cfg, "obj")
            log.info("the plan:\n  %s", "\n  ".join(plan.lines(len(train))))
        else:
            _add_to_project(imported, folder, base.input_shape.channels)
            if not os.path.lexists(cfg):
                write_text(cfg, plan.graph.cfg_text())
            elif open_graph(cfg).size != plan.graph.size:  # the crops must suit the cfg that is there
                plan = make_plan(base, train, imported.names, Situation(size=open_graph(cfg).size))
    return Project(folder / "obj.data", cfg, tuple(_commands(model, base, plan, folder / "obj.data", cfg)))


def _commands(model: StrPath, base: Graph, plan: Plan, data: Path, cfg: Path) -> Iterator[str]:
    """The lines that train a project, from the base cfg's own weights if there are any, with the rest of the plan."""
    published = PUBLISHED.get(f"{model}.weights") if is_name(model) else None
    weights = published_weights(str(model), fetch=False) if published else _weights_beside(base)
    if published and not weights:
        yield command_line("darknet-py", "download", model, "--to", "weights")
        weights = Path("weights", published.name)
    line: list[object] = ["darknet-py", "train", data, cfg]
    if weights and plan.backbone:
        backbone = data.with_name("backbone.weights")
        yield command_line("darknet-py", "convert", model, weights, backbone, "--layers", plan.backbone)
        line += [backbone, "--clear", "--freeze", plan.freeze]
    elif weights:
        old_names = cfg.with_suffix(".old-names")
        known = built_in_names(published) if published else open_model(model, weights).names(None)
        _write_lines(old_names, known or map(str, range(base.classes)))
        line += [weights, "--old-names", old_names, "--freeze", plan.freeze]
    else:
        log.info("no weights were found beside %s; a model learns far faster from pretrained ones", base.file)
    yield command_line(*line, *(["--crop", "{}x{}".format(*plan.crop)] if plan.crop else []), "--map")


@contextmanager
def importing_for(
    base: Graph,
    dataset: Path,
    names: StrPath | None,
    valid_share: float | None,
    seed: int,
    size: Size | None,
    out: Path | None,
) -> Iterator[tuple[ImportedDataset, int | None]]:
    """Read a data set for a model like `base`. Unless a `size` is chosen, huge pictures are cut into tiles, whose side
    comes with it. `out` is the folder that is to become a project.
    """
    report = Report()
    # The plan has its own batch and schedule, so faults in those of the base do not matter.
    sound_net = replace(base.net, batch=4, subdivisions=1, max_batches=1, policy="constant")
    check_trainable(replace(base, net=sound_net), report)
    report.raise_if_stopping("loading")
    imported = import_dataset(dataset, None if names is None else as_path(names), valid_share, seed, report)
    report.raise_or_warn()
    if out:
        _require_nothing_hidden(imported, dataset, out)
    tile = None if size else tile_side(base, imported.labelled("train"))
    with tempfile.TemporaryDirectory() as scratch:
        yield (_tiled(imported, tile, Path(scratch)) if tile else imported), tile


def _require_nothing_hidden(imported: ImportedDataset, dataset: Path, out: Path) -> None:
    """A project's folder is never read as data, so within the data set it would hide the pictures that it holds."""
    place = Path(os.path.abspath(out))
    top = os.path.abspath(dataset if dataset.is_dir() else dataset.parent)
    if place.is_relative_to(top) and any(picture.is_relative_to(place) for picture in imported.labels):
        raise DarknetError(f"{out} holds the data set's pictures; choose a new folder for {option('out')}")


def _tiled(imported: ImportedDataset, side: int, folder: Path) -> ImportedDataset:
    """The same data set as square tiles, which are written into `folder`."""
    labels: dict[Path, Labels] = {}
    infos: dict[Path, PictureInfo] = {}

    def cut(number: int, picture: Path) -> list[Path]:
        pixels = read_pixels(picture, 3)
        size = np.array(pixels.shape[1::-1])
        width, height = np.minimum(size, side).tolist()
        starts = [np.linspace(0, max(length - side, 0), math.ceil(length / side)).astype(int) for length in size]
        tiles = []
        (folder / str(number)).mkdir()
        for left, top in product(*starts):
            path = folder / str(number) / f"{picture.stem}_{left}_{top}.jpg"
            path.write_bytes(encoded(pixels[top : top + height, left : left + width], path))
            window = np.array([(left, top), (width, height)]) / size
            labels[path] = Labels(*(labels_in_window(rows, *window) for rows in imported.labels[picture]))
            infos[path] = imported.infos[picture]._replace(size=(width, height), orientation=1, differs_from_c=False)
            tiles.append(path)
        return tiles

    with ThreadPoolExecutor(allowed_cpus()) as pool:
        cuts = dict(zip(imported.labels, pool.map(cut, range(len(imported.labels)), imported.labels), strict=True))
    parts = {part: [tile for each in pictures for tile in cuts[each]] for part, pictures in imported.parts.items()}
    return replace(imported, parts=parts, labels=labels, infos=infos)


def write_project(imported: ImportedDataset, graph: Graph, cfg: Path, stem: str, notes: Sequence[str] = ()) -> None:
    """Write `cfg`, and beside it STEM.data, STEM.names, the lists and the pictures. `notes` are lines for the .data."""
    folder = cfg.parent
    with atomic_folder(folder) as scratch:
        inner = free_path(folder / "pictures").name  # the user may have a folder of that name there
        places = _write_pictures(imported, scratch, inner, graph.input_shape.channels, set())
        lists = _write_lists(scratch, {part: [places[each] for each in own] for part, own in imported.parts.items()})
        names_key = "labels" if imported.is_for_classifiers else "names"
        data = {"classes": len(imported.names), "root": ".", **lists, names_key: f"{stem}.names", "backup": "backup"}
        data |= {"names": f"{stem}.names", "top": 1} if imported.is_for_classifiers else {}
        _write_lines(scratch / f"{stem}.names", imported.names)
        _write_lines(scratch / f"{stem}.data", [*(f"{key} = {value}" for key, value in data.items()), *notes])
        _write_lines(scratch / cfg.name, [graph.cfg_text()])
        if not (folder / "backup").is_dir():
            (scratch / "backup").mkdir()


def _add_to_project(imported: ImportedDataset, folder: Path, channels: int) -> None:
    """Add the pictures that a project lacks, going by their bytes. Those that it has keep their parts and labels."""
    project = open_dataset(folder / "obj.data", Report())
    lists = {part: _lines_of(folder / f"{part}.txt") for part in ("train", "valid", "test")}
    has_the_classes = "root" in project.settings.entries and project.listed_names() == imported.names
    if not (has_the_classes and lists["train"]):
        raise DarknetError(f"{folder} already has obj.data, of other classes; choose another {option('out')}")
    old = [folder / line for lines in lists.values() for line in lines]
    inner = Path(lists["train"][0]).parts[0]
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=folder) as name:
        scratch = Path(name)
        taken = {file.stem.casefold() for file in (folder / inner).rglob("*")}
        places = _write_pictures(imported, scratch, inner, channels, taken)
        known = files_in_both(old, [scratch / place for place in places.values()])
        new = {picture: place for picture, place in places.items() if scratch / place not in known}
        if len(new) == len(places):
            raise DarknetError(
                f"{folder} already has obj.data, of other pictures; to add to it, give a data set that has those too, "
                f"or else choose another {option('out')}"
            )
        for part, pictures in imported.parts.items():
            lists[part] += [new[each] for each in pictures if each in new]
        for place in map(Path, new.values()):
            for file in (place, place.with_suffix(".txt"), _twin_of(place).with_suffix(".txt")):
                if (scratch / file).exists():
                    (folder / file).parent.mkdir(exist_ok=True)
                    (scratch / file).rename(folder / file)
    entries = _write_lists(folder, {part: lines for part, lines in lists.items() if lines})
    missing = [f"{key} = {value}" for key, value in entries.items() if key not in project.settings.entries]
    if missing:
        _write_lines(folder / "obj.data", [*_lines_of(folder / "obj.data", FileKind.DATA), *missing])
    log.info("%s gains %s, and its others stay as they are", folder, counted(len(new), "picture"))


def _write_pictures(
    imported: ImportedDataset, folder: Path, inner: str, channels: int, taken: set[str]
) -> dict[Path, str]:
    """Put each picture and its labels into `inner`, and return their paths from `folder`.

    A classifier's picture has no label file, and goes into a folder named for its class.
    """
    places = {}
    for picture in sorted(imported.labels):
        rows, difficult = imported.labels[picture]
        place = folder / inner / (imported.names[int(rows[0, 0])] if imported.is_for_classifiers else "")
        place.mkdir(parents=True, exist_ok=True)
        written = _add_picture(picture, imported.infos[picture], place, taken, channels)
        places[picture] = written.relative_to(folder).as_posix()
        if not imported.is_for_classifiers:
            _write_labels(written, rows)
        if len(difficult):
            _write_labels(folder / _twin_of(written), difficult)
    if converted := [picture for picture in places if not _is_read_by_c(picture, imported.infos[picture])]:
        log.info("%d pictures that C cannot read became JPEG or PNG files, such as %s", len(converted), converted[0])
    return places


def _write_lists(folder: Path, lists: Mapping[str, list[str]]) -> dict[str, str]:
    """Write each part's list, and return their names by their .data keys.

    C takes difficult boxes from the labels of a second list, in the order of the first (validate_detector_map).
    """
    twins = [_twin_of(Path(line)) for part in ("valid", "test") for line in lists.get(part, ())]
    lacking = [folder / twin for twin in twins if not (folder / twin).with_suffix(".txt").exists()]
    if len(lacking) < len(twins):
        for twin in lacking:
            _write_labels(twin, NO_LABELS)
        lists = {**lists, "difficult": [twin.as_posix() for twin in twins]}
    for key, lines in lists.items():
        _write_lines(folder / f"{key}.txt", lines)
    return {key: f"{key}.txt" for key in lists}


def _twin_of(picture: Path) -> Path:
    return Path("difficult", picture.name)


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
    write_text(path, "".join(f"{line}\n" for line in lines))


def _lines_of(path: Path, kind: FileKind = FileKind.LIST) -> list[str]:
    return list(filter(None, read_text(path, kind, limits.LIST_BYTES).lines)) if path.exists() else []


def _weights_beside(graph: Graph) -> Path | None:
    """Weights of the cfg's name and size: beside it, or where `download` puts such files."""
    beside = Path(graph.file).with_suffix(".weights")
    places = (beside, Path("weights", beside.name), Path(beside.name))
    size = expected_size(graph, Header())  # an old header is 4 bytes shorter
    return next((path for path in places if path.is_file() and path.stat().st_size in (size, size - 4)), None)
