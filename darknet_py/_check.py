"""Finding every problem in a model's files at once."""

from collections.abc import Iterable
from pathlib import Path

from ._catalogue import bundled_cfgs, find_cfg, find_weights
from ._class_names import check_names
from ._errors import DarknetError, Report
from ._formats.data import read_data
from ._formats.files import as_path, explaining
from ._formats.names import names_key, read_names
from ._formats.sniff import SNIFF_BYTES, Kind, sniff
from ._graph import Graph, read_graph
from ._weights import WeightsFile, require_sound

_BY_SUFFIX = {
    ".cfg": Kind.CFG,
    ".weights": Kind.WEIGHTS,
    ".backup": Kind.WEIGHTS,
    ".data": Kind.DATA,
    ".names": Kind.NAMES,
    ".labels": Kind.NAMES,
    ".list": Kind.NAMES,
    ".txt": Kind.NAMES,
}


def check_files(files: Iterable[str]) -> Report:
    """Weights, names and .data files are checked against the cfg, wherever it stands among them."""
    report = Report()
    kinds = {}
    for file in files:
        with report.catching():
            kinds[file] = _kind_of(file)
    cfgs = [file for file, kind in kinds.items() if kind is Kind.CFG]
    graph = None
    for file in cfgs:
        with report.catching():
            graph = read_graph(find_cfg(file), report)
    if len(cfgs) > 1:
        graph = None
    checks = {Kind.WEIGHTS: _check_weights, Kind.NAMES: _check_names, Kind.DATA: _check_data}
    for file, kind in kinds.items():
        if kind in checks:
            with report.catching():
                checks[kind](as_path(file), graph, report)
                if graph is None:
                    report.warn("not compared with a cfg, which takes exactly one cfg that loads", file)
    return report


def _kind_of(file: str) -> Kind:
    path = as_path(file)
    with explaining(path):
        if file in bundled_cfgs() and not path.is_file():
            return Kind.CFG
        by_suffix = Kind.WEIGHTS if path.suffix[1:].isdigit() else _BY_SUFFIX.get(path.suffix.lower())
        if by_suffix and (by_suffix is not Kind.NAMES or not path.is_file()):
            return by_suffix
        with path.open("rb") as opened:
            by_content = sniff(opened.read(SNIFF_BYTES))
    if by_content in (Kind.CFG, Kind.WEIGHTS):
        return by_content
    if by_suffix:
        return by_suffix
    looks = f"this appears to be {by_content.value}, but " if by_content else ""
    raise DarknetError(f"{path}: {looks}check takes .cfg, .weights, .names and .data files")


def _check_weights(path: Path, graph: Graph | None, report: Report) -> None:
    weights = WeightsFile.open(find_weights(path))
    if graph is None:
        return
    weights.require_fit(graph)
    for node, arrays in zip(graph.nodes, weights.layers(graph), strict=True):
        with report.catching():
            require_sound(path, node, arrays)


def _check_names(path: Path, graph: Graph | None, report: Report) -> list[str]:
    names = read_names(path, report)
    if graph and graph.classes:
        check_names(names, str(path), graph, report)
    return names


def _check_data(path: Path, graph: Graph | None, report: Report) -> None:
    data = read_data(path, report)
    entry = data.entries.get("classes")
    if entry and graph and entry.value != str(graph.classes):
        message = f"classes = {entry.value}, but the cfg has {graph.classes}, and that is what counts"
        report.warn(f"{message}; make them agree", path, entry.line)
    _check_names(data.file(names_key(data), report), graph, report)
