"""The .pt of our own .py export, after the user has trained it."""

from pathlib import Path

import numpy as np
import torch

from ....base.errors import DarknetError
from ....export.standalone import tensors_by_key
from ....model.graph import Graph
from ....network.load import build_partly
from ....network.network import layer_arrays
from ..checkpoint import read_checkpoint
from ..dialect import Dialect, Layers


class OwnExport(Dialect):
    name = "darknet-py"

    @torch.no_grad()
    def read_checkpoint(self, path: Path, graph: Graph) -> Layers:
        """The cfg is exported again, to learn which tensor each key stands for."""
        network, stored = build_partly(graph, path, [], 0, variance=1).eval(), read_checkpoint(path)
        trained = {id(tensor) for tensor in network.state_dict(keep_vars=True).values()}
        for key, tensor in tensors_by_key(network).items():
            array = stored.pop(key, None)
            if id(tensor) not in trained:  # a constant of the cfg, such as the anchors. A raw export lacks those
                if array is not None and not (array.shape == tensor.shape and np.allclose(array, tensor, rtol=1e-2)):
                    raise DarknetError(f"{path}: its {key} differs from the cfg's; write it into the cfg")
            elif array is None or array.shape != tensor.shape:
                raise DarknetError(
                    f"{path}: it has no {key} of the shape {tuple(tensor.shape)}; give the cfg that was exported"
                )
            else:
                tensor.copy_(torch.from_numpy(array))
        if stored:
            raise DarknetError(f"{path}: the cfg has no place for its {next(iter(stored))}")
        return [dict(arrays) for arrays in layer_arrays(network, path)]
