"""The `init` command: it turns a base cfg and anyone's labelled pictures into a project that C can train too.

A project holds all that it needs and has only relative paths, so it can be moved. Its pictures are hard links to the
originals where the disk allows that, so they take no room.
"""

import os
import re
import shutil
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import chain, count
from pathlib import Path

from ..base.errors import DarknetError, Report
from ..base.types import Floats, Size
from ..formats.atomic import atomic_folder
from ..formats.files import StrPath, as_path
from ..formats.weights import Header
from ..model.catalogue import find_cfg
from ..model.graph import Graph, open_graph
from ..model.weights_file import expected_size
from .check import check_trainable
from .importing.reading import Imported, import_dataset
from .project_cfg import BATCH, cfg_edits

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
