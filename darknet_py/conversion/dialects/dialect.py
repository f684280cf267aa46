"""What a dialect says about itself, and the translation that follows from that."""

from pathlib import Path
from typing import ClassVar

from ...base.discovery import by_name, subclasses_in
from ...base.errors import DarknetError
from ...base.types import Floats, Size
from ...formats.files import StrPath
from ...model.catalogue import find_cfg, find_weights
from ...model.graph import Graph
from ...model.model import Model
from ...model.weights_file import WeightsFile
from ...network.in_memory import NetworkWeights
from ...network.load import build_partly
from .checkpoint import is_checkpoint
from .draft import Draft

Layers = list[dict[str, Floats]]  # each layer's arrays, by the names of its params


class Dialect:
    """One translation of one model. The steps run in this order."""

    name: ClassVar[str]

    def __init__(self, draft: Draft, path: Path) -> None:
        self.draft = draft
        self.path = path  # of the checkpoint or the weights

    def translate_cfg(self) -> None:
        """Rewrite the draft in AlexeyAB's terms, with every layer keeping its number."""

    def read_checkpoint(self, path: Path, graph: Graph) -> Layers:
        raise DarknetError(f"{path}: the dialect {self.name} has .weights files, and this is a PyTorch checkpoint")

    def read_weights(self, path: Path, graph: Graph) -> tuple[Layers, int]:
        """The arrays of a .weights file, and the pictures that it has seen."""
        (file := WeightsFile(path, graph)).require_match(graph)
        return [dict(arrays) for arrays in file.layers(graph)], file.header.seen

    def translate_weights(self, layers: Layers, graph: Graph) -> None:
        """Change the arrays in place. It may insert layers, into them and into the draft alike."""


def translated(name: str, cfg: object, weights: StrPath | None, size: Size | None) -> Model:
    known = by_name(
        subclasses_in(f"{__package__}.known", Dialect), lambda kind: [kind.name] if "name" in vars(kind) else []
    )
    if name not in known:
        raise DarknetError(f"there is no dialect {name!r}; use {', '.join(sorted(known))}")
    if not isinstance(cfg, str | Path) or weights is None:
        raise DarknetError("--dialect takes a cfg, and its checkpoint or weights")
    draft = Draft.read(find_cfg(cfg))
    path = find_weights(weights)
    dialect = known[name](draft, path)
    dialect.translate_cfg()
    graph = dialect.draft.graph(name, is_final=False)
    layers, seen = (
        (dialect.read_checkpoint(path, graph), 0) if is_checkpoint(path) else dialect.read_weights(path, graph)
    )
    dialect.translate_weights(layers, graph)
    graph = dialect.draft.graph(name, is_final=True)
    graph = graph if size is None else graph.resized(size)
    network = build_partly(graph, path, layers, seen, variance=1)
    return Model(graph, NetworkWeights(network))
