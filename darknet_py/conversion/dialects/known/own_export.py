"""Our own checkpoints: the state dict of a `Network` or of the .py export, after the user has trained it."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch

from ....base.errors import DarknetError
from ....export.standalone import tensors_by_key
from ....model.graph import Graph
from ....model.weights import Arrays, Weights
from ....network.load import build_partly
from ....network.network import layer_arrays
from ..checkpoint import read_checkpoint, why_unfit
from ..dialect import Dialect, Layers


class OwnCheckpoint(Weights):
    """It fits its cfg as that is written, so `convert` takes it with no translation."""

    path: Path

    def __init__(self, path: Path) -> None:
        self.path = path

    def layers(self, graph: Graph) -> Iterator[Arrays]:
        """The cfg is built, or exported again, to learn which tensor each key stands for."""
        path, stored = self.path, read_checkpoint(self.path)
        network = build_partly(graph, path, [], 0, variance=1).eval().requires_grad_(False)
        own = network.state_dict(keep_vars=True)
        trained = {id(tensor) for tensor in own.values()}
        is_exported = any(key.startswith(("conv", "linear")) for key in stored)
        for key, tensor in (tensors_by_key(network) if is_exported else own).items():
            array = stored.pop(key, None)
            if id(tensor) not in trained:  # a constant of the cfg, such as the anchors. A raw export lacks those
                if array is not None and not (array.shape == tensor.shape and np.allclose(array, tensor, rtol=1e-2)):
                    raise DarknetError(f"{path}: its {key} differs from the cfg's; write it into the cfg")
            elif array is None or array.shape != tensor.shape:
                advice = why_unfit(stored, OwnExport.name)
                raise DarknetError(f"{path}: it has no {key} of the shape {tuple(tensor.shape)}; {advice}")
            else:
                tensor.copy_(torch.from_numpy(array))
        if stored:
            raise DarknetError(f"{path}: the cfg has no place for its {next(iter(stored))}")
        return layer_arrays(network, path)


class OwnExport(Dialect):
    name = "darknet-py"

    def read_checkpoint(self, path: Path, graph: Graph) -> Layers:
        return [dict(arrays) for arrays in OwnCheckpoint(path).layers(graph)]
