"""Reading a PyTorch checkpoint without running any code that it may hold."""

import pickle
import re
from argparse import Namespace
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ...base.errors import DarknetError
from ...base.types import Floats
from ...export.quiet import silenced
from ...formats.files import kind_of, translating_os_errors
from ...formats.inputs import note_input
from ...formats.sniff import FileKind
from ...network.network import Network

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
