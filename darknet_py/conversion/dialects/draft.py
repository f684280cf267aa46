"""A cfg as plain sections and keys, while it is being translated."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

from ...base.errors import DarknetError, Report, muting
from ...formats.cfg import CfgSource, read_sections
from ...formats.files import Text
from ...model.graph import Graph, open_graph

_TRANSLATED = "# Translated by darknet-py"
_REFERENCES = ("layers", "from")


@dataclass
class DraftLayer:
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

    def pass_through(self) -> None:
        """Make it a layer that changes nothing, so that the others keep their numbers."""
        self.name, self.keys = "route", {"layers": "-1"}

    def refusal(self, why: str) -> DarknetError:
        return DarknetError(f"{self.place}: [{self.name}] cannot be translated: {why}")


@dataclass
class Draft:
    source: CfgSource
    net: DraftLayer
    layers: list[DraftLayer]

    @classmethod
    def read(cls, path: Path) -> Self:
        sections = read_sections(source := CfgSource.read(path), report := Report())
        if source.text.lines[0].startswith(_TRANSLATED):
            raise DarknetError(f"{path} has been translated already, so leave out --dialect")
        report.raise_if_stopping("loading")
        net, *layers = (
            DraftLayer(
                each.name.lower(), {key: entry.value for key, entry in each.entries.items()}, f"{path}:{each.line}"
            )
            for each in sections
        )
        return cls(source, net, layers)

    def insert(self, index: int, layer: DraftLayer) -> None:
        """Put a layer before layer `index`. Every reference still names the layer that it did."""
        for own, other in enumerate(self.layers):
            for key in (key for key in _REFERENCES if key in other.keys):
                moved = (source + (source >= index) for source in other.references(own, key))
                other.keys[key] = ",".join(str(source - own - (own >= index)) for source in moved)
        self.layers.insert(index, layer)

    def graph(self, dialect: str, *, is_final: bool) -> Graph:
        """Only the final one gives warnings. They name lines of the new cfg."""
        lines = [f"{_TRANSLATED} from the dialect {dialect}."]
        for layer in (self.net, *self.layers):
            lines += ["", f"[{_SPELLINGS.get(layer.name, layer.name)}]"]
            lines += [f"{_SPELLINGS.get(key, key)}={value}" for key, value in layer.keys.items()]
        source = CfgSource(f"{self.source.name}, once translated", Text([*lines, ""], "utf-8"), self.source.folder)
        with muting(not is_final):
            return open_graph(source)


_SPELLINGS = {"gaussian_yolo": "Gaussian_yolo", "b1": "B1", "b2": "B2"}  # C is particular about capitals
