"""Reading a PyTorch checkpoint without running any code that it may hold, and the weights in one of our own."""

import pickle
import re
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..base.errors import DarknetError, muting, option
from ..base.file_kinds import FileKind
from ..base.files import kind_of, note_input, translating_os_errors
from ..base.types import Floats
from ..model.graph import Graph
from ..model.weights import Arrays, Weights
from ..network.load import build_partly
from ..network.network import Network, layer_arrays
from .source_code import tensors_by_key

_NO_WEIGHTS = ("num_batches_tracked", "total_ops", "total_params")  # the last two are left by the profiler thop
# What comes before a layer's key. It is the network's place in a wrapper, such as DataParallel or a LightningModule.
_PREFIX = re.compile(r"(?:[^.]+\.)*?(?=(?:layers\.|module_list\.|conv|linear)\d+\.)")
_DIALECTS_BY_KEY = {
    r"module_list\.0\.conv_0\.": ["eriklindernoren"],  # Ultralytics' earlier releases had its keys and its epsilon
    r"module_list\.0\.Conv2d\.": ["ultralytics-yolov3", "ultralytics-yolov3-2019", "scaled-yolov4"],
    r"conv0\.|layers\.0\.": ["darknet-py"],
}


def is_checkpoint(path: Path) -> bool:
    return kind_of(path) in (FileKind.ZIP, FileKind.PICKLE)


def read_checkpoint(path: Path) -> dict[str, Floats]:
    """The network's arrays by their keys. The file is a state dict or a whole `Network`, or a dict that holds one."""
    note_input(path)
    harmless = [Network, Namespace, type(path), *_numpy_globals()]  # settings are often saved beside the model
    with translating_os_errors(path), path.open("rb") as file, muting(), torch.serialization.safe_globals(harmless):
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
    matches = [_PREFIX.match(str(key)) for key in content]
    prefix, *others = sorted({match[0] for match in matches if match}) or [""]
    if others:
        raise DarknetError(f"{path}: it holds networks under {prefix!r} and {others[0]!r}; save one's state_dict()")
    return {
        str(key).removeprefix(prefix): tensor.detach().to_dense().float().numpy()
        for key, tensor in content.items()
        if str(key).startswith(prefix) and not str(key).endswith(_NO_WEIGHTS)
    }


def _numpy_globals() -> list[Any]:
    """What arrays and scalars of numbers unpickle through, under NumPy's old name for its core and its new one."""
    makers: list[Any] = [np.zeros(0).__reduce__()[0], np.float64(0).__reduce__()[0]]
    named = [(maker, f"numpy.{core}.multiarray.{maker.__name__}") for maker in makers for core in ("core", "_core")]
    return [*named, np.ndarray, np.dtype, *{type(np.dtype(code)) for code in "?" + np.typecodes["AllInteger"] + "efd"}]


class Checkpoint:
    """A checkpoint that is read in some dialect. Each array is taken once, so that any that are left over show."""

    def __init__(self, path: Path, dialect: str) -> None:
        self._path = path
        self._dialect = dialect
        self.unread = read_checkpoint(path)

    def take(self, key: str, shape: tuple[int, ...]) -> Floats:
        array = self.unread.pop(key, None)
        if array is not None and array.shape == shape:
            return array
        fault = f"it has no {key}" if array is None else f"its {key} has the shape {array.shape}, not the cfg's {shape}"
        for start, names in _DIALECTS_BY_KEY.items():
            if self._dialect not in names and any(re.match(start, other) for other in self.unread):
                dialects = " or ".join(option("dialect", name) for name in names)
                raise DarknetError(f"{self._path}: {fault}; its keys are those of {dialects}")
        raise DarknetError(f"{self._path}: {fault}; give the cfg that it was trained with")

    def require_all_taken(self) -> None:
        if self.unread:
            raise DarknetError(f"{self._path}: the cfg has no place for its {next(iter(self.unread))}")


class OwnCheckpoint(Weights):
    """The state dict of a `Network` or of its .py export. It fits the cfg as written, and needs no translation."""

    path: Path

    def __init__(self, path: Path) -> None:
        self.path = path

    def layers(self, graph: Graph) -> Iterator[Arrays]:
        """The cfg is built, or exported again, to learn which tensor each key stands for."""
        path = self.path
        checkpoint = Checkpoint(path, "darknet-py")
        network = build_partly(graph, path, [], 0, variance=1).eval().requires_grad_(False)
        own = network.state_dict(keep_vars=True)
        trained = {id(tensor) for tensor in own.values()}
        is_exported = any(re.match(r"[a-z_]+\d", key) for key in checkpoint.unread)  # such as conv0.weight
        loaded = set()
        for key, tensor in (tensors_by_key(network) if is_exported else own).items():
            if id(tensor) not in trained:  # a constant of the cfg, such as the anchors. A raw export lacks those
                array = checkpoint.unread.pop(key, None)
                if array is not None and not (array.shape == tensor.shape and np.allclose(array, tensor, rtol=1e-2)):
                    raise DarknetError(f"{path}: its {key} differs from the cfg's; write it into the cfg")
            elif key in checkpoint.unread or id(tensor) not in loaded:  # a shared one need only be under its first key
                tensor.copy_(torch.from_numpy(checkpoint.take(key, tuple(tensor.shape))))
                loaded.add(id(tensor))
        checkpoint.require_all_taken()
        return layer_arrays(network, path)
