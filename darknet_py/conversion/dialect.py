"""What a dialect says about itself, and the translation that follows from that.

A cfg as plain sections and keys, while it is being translated.

Reading a PyTorch checkpoint without running any code that it may hold.
"""

import pickle
import re
from argparse import Namespace
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import torch

from ..base.errors import DarknetError, Report, muting
from ..base.file_kinds import FileKind
from ..base.files import StrPath, Text, kind_of, note_input, translating_os_errors
from ..base.types import Floats, Size
from ..formats.cfg import CfgSource, read_sections
from ..model.catalogue import find_cfg, find_weights
from ..model.graph import Graph, open_graph
from ..model.model import Model
from ..model.weights_file import WeightsFile
from ..network.in_memory import NetworkWeights
from ..network.load import build_partly
from ..network.network import Network
from .quiet import silenced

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


_NO_WEIGHTS = ("num_batches_tracked", "total_ops", "total_params")  # the last two are left by the profiler thop
# What comes before a layer's key. It is the network's place in a wrapper, such as DataParallel or a LightningModule.
_PREFIX = re.compile(r"(?:[^.]+\.)*?(?=(?:layers\.|module_list\.|conv|linear)\d+\.)")
_DIALECTS_BY_KEY = {
    r"module_list\.0\.conv_0\.": "eriklindernoren",  # Ultralytics' earlier releases had these keys, and its epsilon too
    r"module_list\.0\.Conv2d\.": "ultralytics-yolov3, ultralytics-yolov3-2019 or scaled-yolov4",
    r"conv0\.|layers\.0\.": "darknet-py",
}


def is_checkpoint(path: Path) -> bool:
    return kind_of(path) in (FileKind.ZIP, FileKind.PICKLE)


def read_checkpoint(path: Path) -> dict[str, Floats]:
    """The network's arrays by their keys. The file is a state dict or a whole `Network`, or a dict that holds one."""
    note_input(path)
    harmless = [Network, Namespace, type(path), *_numpy()]  # a training's settings are often saved beside the model
    with translating_os_errors(path), path.open("rb") as file, silenced(), torch.serialization.safe_globals(harmless):
        try:
            content = torch.load(file, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError as error:
            held = re.search(r"GLOBAL (\S+)", str(error))
            raise DarknetError(
                f"{path}: it holds {held[1] if held else 'more than tensors'}, and loading that could run any code. "
                "If you trust it, load it in its own project and save `model.state_dict()`"
            ) from None
        except Exception as error:  # torch's readers have many kinds of error for damaged bytes
            raise DarknetError(f"{path}: it is damaged, or is no PyTorch checkpoint") from error
    for key in ("model", "state_dict", "model_state_dict"):
        if isinstance(content, dict) and isinstance(content.get(key), dict | Network):
            content = content[key]
    if isinstance(content, Network):
        content = content.state_dict()
    if not (isinstance(content, dict) and content and all(isinstance(each, torch.Tensor) for each in content.values())):
        raise DarknetError(f"{path}: it has no state dict, neither alone nor under 'model' or 'state_dict'")
    prefix, *others = sorted({found[0] for key in content if (found := _PREFIX.match(str(key)))}) or [""]
    if others:
        raise DarknetError(f"{path}: it holds networks under {prefix!r} and {others[0]!r}; save one's state_dict()")
    return {
        str(key).removeprefix(prefix): tensor.detach().to_dense().float().numpy()
        for key, tensor in content.items()
        if str(key).startswith(prefix) and not str(key).endswith(_NO_WEIGHTS)
    }


def why_unfit(keys: Collection[str], dialect: str) -> str:
    """The advice for a checkpoint that lacks a key which this dialect expects."""
    for start, names in _DIALECTS_BY_KEY.items():
        if dialect not in names and any(re.match(start, key) for key in keys):
            return f"its keys are those of --dialect {names}"
    return "give the cfg that it was trained with"


def _numpy() -> list[Any]:
    """What arrays and scalars of numbers unpickle through, under NumPy's old name for its core and its new one."""
    makers: list[Any] = [np.zeros(0).__reduce__()[0], np.float64(0).__reduce__()[0]]
    named = [(maker, f"numpy.{core}.multiarray.{maker.__name__}") for maker in makers for core in ("core", "_core")]
    return [*named, np.ndarray, np.dtype, *{type(np.dtype(code)) for code in "?" + np.typecodes["AllInteger"] + "efd"}]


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
    from .ports import DIALECTS

    if name not in DIALECTS:
        raise DarknetError(f"there is no dialect {name!r}; use {', '.join(sorted(DIALECTS))}")
    if not isinstance(cfg, str | Path) or weights is None:
        raise DarknetError("--dialect takes a cfg, and its checkpoint or weights")
    draft = Draft.read(find_cfg(cfg))
    path = find_weights(weights)
    dialect = DIALECTS[name](draft, path)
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
