"""The steps of translating a model from another project's dialect into AlexeyAB's. The dialects are in dialects.py."""

from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from ..base.errors import DarknetError, Report, muting, option
from ..base.files import Text
from ..base.types import Floats, Size
from ..formats.cfg import CfgSource, read_sections
from ..model.graph import Graph, open_graph
from ..model.model import Model
from ..model.weights import WeightsFile
from ..network.load import NetworkWeights, build_partly
from .checkpoints import is_checkpoint

Layers = list[dict[str, Floats]]  # each layer's arrays, by the names of its params

_TRANSLATED = "# Translated by darknet-py"
_SPELLINGS = {"gaussian_yolo": "Gaussian_yolo", "b1": "B1", "b2": "B2"}  # C is particular about capitals


@dataclass
class DraftLayer:
    """A section of the cfg, with its keys as text."""

    name: str  # in lower case
    keys: dict[str, str]
    place: str  # its file and line

    def number(self, key: str, default: int) -> int:
        try:
            return int(self.keys.get(key, default))
        except ValueError:
            raise self.refusal(f"{key}={self.keys[key]} is not one whole number, as it must be in C") from None

    def drop(self, *keys: str) -> None:
        for key in keys:
            self.keys.pop(key, None)

    def references(self, index: int, key: str) -> list[int]:
        """The layers that a key names, given this one's index."""
        try:
            numbers = [int(each) for each in self.keys.get(key, "").split(",") if each]
        except ValueError:
            raise self.refusal(f"{key} must be numbers of layers") from None
        return [number if number >= 0 else index + number for number in numbers]

    def refusal(self, why: str) -> DarknetError:
        return DarknetError(f"{self.place}: [{self.name}] cannot be translated: {why}")


class Dialect:
    """The translation of one model. `translate` runs the steps, and a dialect overrides those in which it differs."""

    name: ClassVar[str]

    def __init__(self, cfg: Path, path: Path) -> None:
        self.path = path  # of the checkpoint or the weights
        self._source = CfgSource.read(cfg)
        report = Report()
        sections = read_sections(self._source, report)
        if self._source.text.lines[0].startswith(_TRANSLATED):
            raise DarknetError(f"{cfg} has been translated already, so leave out {option('dialect')}")
        report.raise_if_stopping("loading")
        self.draft: list[DraftLayer] = []  # the cfg's layers while they are being translated
        for section in sections:
            keys = {key: entry.value for key, entry in section.entries.items()}
            self.draft.append(DraftLayer(section.name.lower(), keys, f"{cfg}:{section.line}"))
        self.net = self.draft.pop(0)

    def translate(self, size: Size | None) -> Model:
        self.translate_cfg()
        graph = self.graph_of(self.draft)
        if is_checkpoint(self.path):
            layers = self.read_checkpoint(graph)
            seen = 0
        else:
            layers, seen = self.read_weights(graph)
        self.translate_weights(layers, graph)
        graph = self.graph_of(self.draft, is_final=True)
        if size is not None:
            graph = graph.resized(size)
        return Model(graph, NetworkWeights(build_partly(graph, self.path, layers, seen, variance=1)))

    def translate_cfg(self) -> None:
        """Rewrite the draft in AlexeyAB's terms, with every layer keeping its number."""
        for index, layer in enumerate(self.draft):
            self.translate_layer(index, layer)

    def translate_layer(self, index: int, layer: DraftLayer) -> None:
        """Rewrite one section in place."""

    def read_checkpoint(self, graph: Graph) -> Layers:
        raise DarknetError(f"{self.path}: the dialect {self.name} has .weights files, and this is a PyTorch checkpoint")

    def read_weights(self, graph: Graph) -> tuple[Layers, int]:
        """The arrays of a .weights file, and the pictures that it has seen."""
        file = WeightsFile(self.path, graph)
        file.require_match(graph)
        return [dict(arrays) for arrays in file.layers(graph)], file.header.seen

    def translate_weights(self, layers: Layers, graph: Graph) -> None:
        """Change the arrays in place. It may insert layers, into them and into the draft alike."""

    def insert_layer(self, index: int, layer: DraftLayer) -> None:
        """Put a layer before layer `index` of the draft. Every reference still names the layer that it did."""

        def moved(number: int) -> int:
            return number + 1 if number >= index else number

        for own, other in enumerate(self.draft):
            for key in other.keys.keys() & {"layers", "from"}:
                other.keys[key] = ",".join(str(moved(source) - moved(own)) for source in other.references(own, key))
        self.draft.insert(index, layer)

    def graph_of(self, layers: list[DraftLayer], is_final: bool = False) -> Graph:
        """These layers as a graph. Only the final one gives warnings, which name lines of the new cfg."""
        lines = [f"{_TRANSLATED} from the dialect {self.name}."]
        for layer in (self.net, *layers):
            lines += ["", f"[{_SPELLINGS.get(layer.name, layer.name)}]"]
            lines += [f"{_SPELLINGS.get(key, key)}={value}" for key, value in layer.keys.items()]
        source = CfgSource(f"{self._source.name}, once translated", Text([*lines, ""], "utf-8"), self._source.folder)
        with muting(not is_final):
            return open_graph(source)
