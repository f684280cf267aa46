"""A model is a graph with the source of its weights. This module opens one, and describes it for `info`.

Whatever the user names, be it a cfg with its weights, a folder, a published model, a .safetensors or an .onnx file,
becomes a `Model` once. Networks and engines are built from that.
"""

import json
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from ..base.cache import cache_folder
from ..base.errors import DarknetError, log, option
from ..base.files import StrPath, as_path, sha256_of
from ..base.types import Size
from ..formats.weights import Header
from ..sections.spec import Node, Spec
from .catalogue import PUBLISHED, files_in, find_cfg, find_weights, is_name, model_in, require_model_in
from .classes import Names, class_names
from .converted import OnnxFile, SafetensorsFile, only_for_running
from .graph import Graph, open_graph
from .weights import RandomWeights, Weights, WeightsFile, expected_size

# The headings of the layer table, each with its alignment.
_COLUMNS = {"layer": ">", "line": ">", "section": "<", "settings": "<", "output": ">", "parameters": ">", "BFLOPs": ">"}


@dataclass(frozen=True, eq=False)
class Model:
    """A network's structure and the source of its values. Nothing is built from it yet."""

    graph: Graph
    weights: Weights

    def names(self, given: Names | None) -> list[str]:
        """The class names: those given, else those stored with the weights, else any that can be found."""
        if given is None:
            given = self.weights.class_names
        return class_names(given, self.graph, self.weights)

    def resized(self, size: Size) -> Self:
        """The same model for an input of another (width, height)."""
        return replace(self, graph=self.graph.resized(size))

    def frozen(self) -> Self:
        """A model that stays as it is now, even if it is a network that goes on training."""
        return replace(self, weights=self.weights.frozen())

    def for_first_layers(self, count: int) -> Self:
        """The model cut down to `count` layers if the weights hold only those rightly, and otherwise the whole one.

        They may be a longer backbone, or for another number of classes. C's `partial` takes both (load_weights_upto).
        """
        if isinstance(self.weights, WeightsFile) and (backbone := self.weights.backbone(self.graph, count)):
            return replace(self, graph=replace(self.graph, nodes=self.graph.nodes[:count]), weights=backbone)
        return self


def open_model(model: StrPath, weights: StrPath | None, size: Size | None = None) -> Model:
    """Open a cfg, the name of a bundled one, a folder or a .safetensors file. Nothing is fetched.

    A cfg with no `weights` gets random ones. Whether the weights fit the graph is not checked yet.
    """
    if weights is None and os.path.isdir(as_path(model)) and not (isinstance(model, str) and is_name(model)):
        model, weights = require_model_in(as_path(model))
    path = find_cfg(model)
    if is_onnx(path):
        raise DarknetError(only_for_running(model))
    if is_safetensors(path):
        if weights is not None:
            raise DarknetError(f"{model} holds its own weights, so give no others")
        file = SafetensorsFile(path)
        return Model(open_graph(file.source, size), file)
    graph = open_graph(path, size)
    if is_safetensors(weights):
        raise DarknetError(f"{weights} holds its own cfg, so give it alone, in place of both")
    return Model(graph, RandomWeights() if weights is None else WeightsFile(find_weights(weights), graph))


def open_trained_model(
    model: StrPath, weights: StrPath | None, size: Size | None = None, *, like_c: bool = False
) -> Model:
    """Open a model as `open_model` does, but raise if any weights would be random. It takes our .onnx too.

    A published model's name brings its weights, and weights from a run of ours bring the input that they were trained
    for. Neither holds for the stand-ins of other programs, which are `like_c`.
    """
    if not like_c:
        model, weights = with_weights(model, weights)
    if is_onnx(model):
        if weights is not None:
            raise DarknetError(f"{model} holds its own weights, so give no others")
        file = OnnxFile(find_cfg(model), size)
        return Model(file.graph, file)
    opened = open_model(model, weights, size)
    if opened.weights.content is None:
        raise DarknetError(f"{opened.graph.file} needs its weights, or the results would be random")
    for node in opened.graph.nodes:
        if node.params and node.spec.dontload:
            raise DarknetError(f"{node} has dontload, so the results would be random; delete that key")
    return opened if like_c else as_trained(opened, keeps_size=size is not None)


def as_trained(model: Model, keeps_size: bool) -> Model:
    """The model with the size and `letter_box` that its training was given in place of the cfg's, if there were any.

    A cfg whose size was edited since keeps it, as raising it is the usual way to find small objects. So does a cfg that
    lies beside the weights under the same name, as those two were made for each other.
    """
    graph = model.graph
    weights = model.weights
    beside_the_cfg = Path(graph.file).resolve().with_suffix(".weights")
    if not isinstance(weights, WeightsFile) or weights.path.resolve() == beside_the_cfg:
        return model
    try:
        state = _state_of(weights)
        keys = state["given"].get("set") or {}
        size = state["given"].get("size") or (keys.get("width", graph.size[0]), keys.get("height", graph.size[1]))
        size = int(size[0]), int(size[1])
        letter_box = bool(int(keys.get("letter_box", graph.net.letter_box)))
        size_now = "{}x{}".format(*graph.size)
        was_edited = state.get("origin", {}).get("cfg_size", size_now) != size_now
    except (LookupError, TypeError, ValueError, AttributeError):  # there is no state, or a damaged one
        return model
    if size != graph.size and not keeps_size and not was_edited:
        message = "%s was trained at %dx%d, so it runs at that size unless given %s"
        log.info(message, weights.path, *size, option("size"))
        graph = graph.resized(size)
    if letter_box != graph.net.letter_box:
        log.info("%s was trained with letter_box=%d, which replaces the cfg's", weights.path, letter_box)
        graph = replace(graph, net=replace(graph.net, letter_box=letter_box))
    return replace(model, graph=graph)


def _state_of(weights: WeightsFile) -> dict[str, Any]:
    """The values of the training state that knows these weights by their checksum (see training/checkpoints.py)."""
    folder = weights.path.resolve().parent
    states: dict[str, dict[str, Any]] = {}  # by the checksum of their weights
    for path in sorted([*folder.glob("*.state*"), *folder.glob("*.old[0-9]*/*.state*")]):
        with suppress(Exception), np.load(path) as archive:  # a damaged one matters only to training
            about = json.loads(archive["about"].item())
            state = states[about["weights_sha256"]] = about.get("trainer") or about["counters"]
            states.setdefault(state.get("best_sha256"), state)
    name, _, label = weights.path.resolve().stem.rpartition("_")
    last = folder / f"{name}_last.weights"
    if states and weights.content.sha256 not in states and label in ("best", "ema") and last.exists():
        return states.get(sha256_of(last), {})  # these two have no state of their own, and may be newer than any
    return states.get(weights.content.sha256, {}) if states else {}


def with_weights(model: StrPath, weights: StrPath | None) -> tuple[StrPath, StrPath | None]:
    """Both files of a model that was given as a folder or as a published name. The user's folder wins over a name."""
    if weights is not None:
        return model, weights
    if pair := model_in(as_path(model)):
        return pair
    return model, published_weights(str(model), fetch=True) if is_name(model) else None


def published_weights(name: str, fetch: bool) -> Path | None:
    """The weights of a published model such as yolov4-tiny, from weights/, the working folder or the cache.

    If they are not there, they are fetched into the cache if `fetch` allows it. Any other name gives None.
    """
    entry = PUBLISHED.get(f"{name}.weights")
    if entry is None:
        return None
    cached = cache_folder() / "weights" / entry.name
    nearby = [*files_in(Path("weights"), ".weights"), *files_in(Path(), ".weights")]
    named = [path for path in nearby if path.name == entry.name]
    renamed = [path for path in nearby if path not in named and path.stat().st_size == entry.size]
    for path in (*named, cached, *renamed):
        with suppress(DarknetError):
            has_no_sure_checksum = entry.seen_on_mirror_only or not entry.hashes
            if WeightsFile(path).published == entry or (path == cached and has_no_sure_checksum):
                return path
        if path in named:
            log.warning("%s is not used, as it lacks the published checksum; to use it, give it as WEIGHTS", path)
    if not fetch:
        return None
    from .download import download_to_cache  # requests is slow to import

    return download_to_cache(entry, cached)


def is_safetensors(model: object) -> bool:
    return isinstance(model, str | Path) and str(model).lower().endswith(".safetensors")


def is_onnx(model: object) -> bool:
    return isinstance(model, str | Path) and str(model).lower().endswith(".onnx")


def describe_graph(graph: Graph) -> Iterator[str]:
    """Yield the lines of the layer table, and then the totals."""
    rows = [list(_COLUMNS), *map(_row, graph.nodes)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = zip(row, _COLUMNS.values(), widths, strict=True)
        yield "  ".join(f"{cell:{align}{width}}" for cell, align, width in cells).rstrip()
    yield ""
    letterboxed = ", letterboxed" if graph.net.letter_box else ""
    yield f"input: {graph.input_shape} (width x height x channels){letterboxed}"
    if graph.classes:
        yield f"classes: {graph.classes}"
    parameters = sum(param.size for node in graph.nodes for param in node.params)
    yield f"parameters: {parameters:,}, batch norm statistics included"
    yield f"BFLOPs: {graph.flops / 1e9:.3f}"
    with_old_header = expected_size(graph, Header(minor=1))
    yield f"expected weights: {expected_size(graph, Header()):,} bytes, or {with_old_header:,} with the old header"


def describe_weights(weights: Weights, graph: Graph) -> Iterator[str]:
    """Yield lines about the weights file, if there is one, and then raise if it does not fit the graph."""
    if weights.content is None:
        return
    header = weights.header
    yield f"weights: {weights.path}, {weights.content.size:,} bytes"
    yield f"header: version {header.major}.{header.minor}.{header.revision}, {header.size} bytes"
    yield f"seen: {header.seen:,} pictures, which is {header.seen // graph.net.batch_size:,} iterations of this cfg"
    weights.require_match(graph)
    yield "the weights fit the cfg"


def _row(node: Node[Spec]) -> list[str]:
    parameters = sum(param.size for param in node.params)
    flops = node.spec.flops(*node.input_shapes)
    layer = [str(node.index), str(node.section.line), node.spec.names[0], node.spec.summary(), str(node.shape)]
    return [*layer, f"{parameters:,}" if parameters else "", f"{flops / 1e9:.3f}" if flops else ""]
