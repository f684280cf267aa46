"""Reading a PyTorch checkpoint without running any code that it may hold."""

import pickle
import re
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

_NO_WEIGHTS = ("num_batches_tracked", "total_ops", "total_params")  # the last two are left by the profiler thop


def is_checkpoint(path: Path) -> bool:
    return kind_of(path) in (FileKind.ZIP, FileKind.PICKLE)


def read_checkpoint(path: Path) -> dict[str, Floats]:
    """The model's arrays by their keys. The file is a state dict, or has one under "model" or "state_dict"."""
    note_input(path)
    with translating_os_errors(path), path.open("rb") as file, silenced(), torch.serialization.safe_globals(_numpy()):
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
    for key in ("model", "state_dict"):
        if isinstance(content, dict) and isinstance(content.get(key), dict):
            content = content[key]
    if not (isinstance(content, dict) and content and all(isinstance(each, torch.Tensor) for each in content.values())):
        raise DarknetError(f"{path}: it has no state dict, neither alone nor under 'model' or 'state_dict'")
    return {
        str(key).removeprefix("module."): tensor.detach().to_dense().float().numpy()
        for key, tensor in content.items()
        if not str(key).endswith(_NO_WEIGHTS)
    }


def _numpy() -> list[Any]:
    """What arrays and scalars of numbers unpickle through, under NumPy's old name for its core and its new one."""
    makers: list[Any] = [np.zeros(0).__reduce__()[0], np.float64(0).__reduce__()[0]]
    named = [(maker, f"numpy.{core}.multiarray.{maker.__name__}") for maker in makers for core in ("core", "_core")]
    return [*named, np.ndarray, np.dtype, *{type(np.dtype(code)) for code in "?" + np.typecodes["AllInteger"] + "efd"}]
