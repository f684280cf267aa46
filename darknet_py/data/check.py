"""The `check` command: it reports every problem in a model's files at once, and does not stop at the first."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import SupportsIndex

from ..base.errors import DarknetError, Report, log
from ..base.file_kinds import DATA_SUFFIXES, SNIFF_BYTES, FileKind, sniff
from ..base.files import as_path, translating_os_errors
from ..base.limits import is_as_darknet
from ..formats.keys import untrained_keys
from ..formats.names import YAML_SUFFIXES, names_key, read_data_yaml
from ..model.catalogue import find_cfg, find_weights, is_name, model_in
from ..model.classes import check_names, read_given_names
from ..model.converted import SafetensorsFile
from ..model.graph import Graph, read_graph
from ..model.weights import Arrays, WeightsFile, require_valid_values
from .dataset import LabelledPictures, Split, is_importable, open_dataset, read_training, read_validation
from .file_index import indexes_around
from .in_memory import DatasetInMemory
from .warnings import warn_of_the_data, warn_of_the_schedule

_BY_SUFFIX = {
    ".cfg": FileKind.CFG,
    ".weights": FileKind.WEIGHTS,
    ".backup": FileKind.WEIGHTS,
    ".safetensors": FileKind.SAFETENSORS,
    **dict.fromkeys(DATA_SUFFIXES, FileKind.DATA),
    **dict.fromkeys([".names", ".labels", ".list", ".txt", *YAML_SUFFIXES], FileKind.NAMES),
}


@dataclass
class CheckedData:
    """What could be read of a data set."""

    path: Path
    graph: Graph | None
    names: list[str] = field(default_factory=list)
    splits: dict[Split, LabelledPictures] = field(default_factory=dict)
    as_darknet: bool = False  # how its pictures are read

    def name(self, label: SupportsIndex) -> str:
        return self.names[label] if int(label) < len(self.names) else str(label)


def check_files(files: Iterable[str], pixels: str = "auto") -> tuple[Report, list[CheckedData]]:
    """Check each file. If exactly one is a cfg, the weights, names and data sets are also compared with it."""
    report = Report()
    kinds = {}
    for given in files:
        pair = None if is_name(given) else model_in(as_path(given))
        for file in map(str, pair or [given]):
            with report.catching():
                kinds[file] = _kind_of(file)
    cfgs = [file for file, kind in kinds.items() if kind in (FileKind.CFG, FileKind.SAFETENSORS)]
    graphs = [_check_model(file, kinds.pop(file), report) for file in cfgs]
    graph = graphs[0] if len(graphs) == 1 else None
    datasets = []
    for file, kind in kinds.items():
        with report.catching():
            if kind is FileKind.WEIGHTS:  # beside a data set, they may be weights to train from
                _check_weights(as_path(file), graph, report, may_be_partial=FileKind.DATA in kinds.values())
            elif kind is FileKind.NAMES:
                _check_names(as_path(file), graph, report)
            else:
                datasets.append(CheckedData(as_path(file), graph, as_darknet=is_as_darknet(pixels)))
                if is_importable(file):
                    _check_import(datasets[-1], report)
                    continue
                _check_data(datasets[-1], report, pixels)
            if graph is None:
                report.warn("not compared with a cfg, which takes exactly one cfg that loads", file)
    return report, datasets


def _kind_of(file: str) -> FileKind:
    """Tell a file's kind by its suffix, or by its first bytes if the suffix leaves doubt, as .txt does."""
    path = as_path(file)
    with translating_os_errors(path):
        if is_name(file):
            return FileKind.CFG
        is_yaml = path.suffix.lower() in YAML_SUFFIXES  # which may have only names
        if is_importable(path) and (not is_yaml or "train" in map(str.lower, read_data_yaml(path).entries)):
            return FileKind.DATA
        by_suffix = FileKind.WEIGHTS if path.suffix[1:].isdigit() else _BY_SUFFIX.get(path.suffix.lower())
        if by_suffix and (by_suffix is not FileKind.NAMES or not path.is_file()):
            return by_suffix
        with path.open("rb") as opened:
            by_content = sniff(opened.read(SNIFF_BYTES))
    if by_content in (FileKind.CFG, FileKind.WEIGHTS, FileKind.DATA):
        return by_content
    if by_suffix:
        return by_suffix
    looks = f"this appears to be {by_content.value}, but " if by_content else ""
    raise DarknetError(f"{path}: {looks}check takes .cfg, .weights, .names and .data files, and data sets")


def _check_model(given: str, kind: FileKind, report: Report) -> Graph | None:
    """Check a cfg, or a .safetensors file with its cfg and its weights. Return the graph, unless it does not load."""
    with report.catching():
        if kind is FileKind.CFG:
            return read_graph(find_cfg(given), report)
        path = as_path(given)
        file = SafetensorsFile(path)
        if graph := read_graph(file.source, report):
            file.require_match(graph)
            _check_arrays(path, graph, file.layers(graph), report)
            return graph
    return None


def _check_weights(path: Path, graph: Graph | None, report: Report, may_be_partial: bool) -> None:
    """Check that the weights fit the cfg and hold valid numbers.

    With `may_be_partial` they are a start for training, so they may cover only the first layers, or be for another
    number of classes.
    """
    weights = WeightsFile(find_weights(path), graph)
    if graph is None:
        return
    classes = None
    if not may_be_partial:
        weights.require_match(graph)
    elif weights.layers_covered(graph) is None:
        classes = weights.classes_that_fit(graph)
        if classes:
            report.warn(f"it was trained for {classes} classes, so with this cfg it serves only to train from", path)
        else:
            weights.require_match(graph)
    _check_arrays(path, graph, weights.layers(graph, classes), report)


def _check_arrays(path: Path, graph: Graph, layers: Iterable[Arrays], report: Report) -> None:
    """Report each layer whose weights hold invalid values."""
    for node, arrays in zip(graph.nodes, layers, strict=False):
        with report.catching():
            require_valid_values(path, node, arrays)


def _check_names(path: Path, graph: Graph | None, report: Report) -> list[str]:
    names, origin = read_given_names(path, report)
    if path.suffix.lower() in YAML_SUFFIXES:
        log.info("only the names in %s are checked, as it has no `train`", path)
    if graph and graph.classes:
        check_names(names, origin, graph, report)
    return names


def _check_data(data: CheckedData, report: Report, pixels: str) -> None:
    """Check a data set's names, pictures and labels, and put them into `data`."""
    dataset = open_dataset(data.path, report, pixels=pixels)
    graph = data.graph
    classes = graph.classes if graph else None  # without a cfg, the names will tell
    data.names = [str(number) for number in range(classes or 0)]
    with report.catching():
        entry = dataset.settings.entries.get("classes")
        if entry and graph and entry.value != str(graph.classes):
            message = f"classes = {entry.value}, but the cfg has {graph.classes}, and that is what counts"
            report.warn(f"{message}; make them agree", data.path, entry.line)
        names = dataset.settings.file(names_key(dataset.settings), report)
        data.names = _check_names(names, graph, report)[: classes or None]
        classes = classes or len(data.names)
    if dataset.has("train"):
        if graph:
            check_trainable(graph, report)
        with report.catching():
            if graph and graph.heads:
                warn_of_the_schedule(graph, report)
                data.splits["train"] = read_training(dataset, graph)
            elif not dataset.is_for_classifiers:
                data.splits["train"] = dataset.read_boxes("train", classes, check_pictures=True)
            if train := data.splits.get("train"):
                warn_of_the_data(dataset, graph, train, data.names)
    if dataset.has("valid"):
        is_for_a_classifier = not graph.box_heads if graph else dataset.is_for_classifiers
        if is_for_a_classifier:
            data.splits["valid"] = dataset.read_classes("valid", classes or 0, check_pictures=True)
        else:
            data.splits["valid"], _ = read_validation(dataset, classes, check_pictures=True)
    for index in indexes_around(Path(picture) for split in data.splits.values() for picture in split.pictures):
        index.warn_of_orphan_labels(report)


def _check_import(data: CheckedData, report: Report) -> None:
    """Reading it checks the files. A cfg for other classes is only a model to start from, so it has no say."""
    found = Report()
    try:
        dataset = replace(DatasetInMemory.of(data.path, found), report=report)
    except DarknetError:
        if not found.stopping("loading"):
            raise
        report.problems += found.problems  # of which the error has only the first
        return
    report.problems += found.problems
    data.names = dataset.listed_names()
    graph = data.graph
    if graph and (graph.classes != len(data.names) or bool(graph.box_heads) == dataset.is_for_classifiers):
        report.warn(f"not compared with {graph.file}, which is for other classes", data.path)
        data.graph = None
    splits: list[Split] = ["train", "valid"]
    data.splits = {split: dataset.imported.labelled(split) for split in splits if dataset.has(split)}
    warn_of_the_data(dataset, data.graph, data.splits["train"], data.names)


def check_trainable(graph: Graph, report: Report) -> None:
    """Report whatever keeps a cfg that loads from being trained."""
    report.problems += [replace(problem, stops="loading") for problem in graph.problems if problem.stops != "nothing"]
    if not graph.heads:
        report.add("it has no head, so there is no loss to train by", graph.file)
    net = graph.net
    section = graph.net_section
    faults = {}  # by the key of [net] that is at fault
    if graph.input_shape.channels not in (1, 3, 4):
        faults["channels"] = f"no picture has {graph.input_shape.channels} channels; train such a network in PyTorch"
    if net.batch_size == 1:
        faults["batch"] = "batch=1 is for testing; to train, write batch=64 and subdivisions=16"
    if net.max_batches < 1:
        faults["max_batches"] = "max_batches must be set, to 2000 for each class and at least 6000"
    if net.label_smooth_eps and graph.last.spec.word_tree:
        faults["label_smooth_eps"] = "darknet-py cannot train a tree with label_smooth_eps; delete it"
    if net.policy == "steps" and not 0 < len(net.steps) <= len(net.scales):
        faults["steps"] = "policy=steps needs steps, and a scale for each"
    for key, fault in faults.items():
        report.add(fault, section.file, section.line_of(key))
    for settings, where in [(net, section), *((node.spec, node.section) for node in graph.nodes)]:
        for key in untrained_keys(settings):
            report.add(f"darknet-py cannot train with {key}; delete it", where.file, where.line_of(key))
    for node in graph.nodes:
        if why := node.spec.why_untrainable():
            report.add(why, graph.file, node.section.line)
        has_batch_norm = node.index >= graph.frozen_layer_count and any(param.is_statistic for param in node.params)
        if has_batch_norm and net.mini_batch == 1 < net.batch_size and node.shape.grid == (1, 1):
            message = "batch norm on one value has nothing to normalise; lower subdivisions to below batch"
            report.add(message, graph.file, node.section.line)
