"""From the `model` and `weights` arguments of a public function to a Model. Files are resolved without torch."""

import os
from typing import TYPE_CHECKING, Union

from ..base.errors import DarknetError
from ..base.files import StrPath, as_path
from ..base.types import Size
from ..model.model import Model, open_trained_model, with_weights

if TYPE_CHECKING:
    from torch import nn

# A cfg, a model's name or folder, a .safetensors file, or a Network, which may be in one of torch's wrappers.
ModelArgument = Union[StrPath, "nn.Module", Model]


def model_files(model: ModelArgument, weights: StrPath | None) -> list[StrPath] | None:
    """The paths of a model's files, or None for a network."""
    if not isinstance(model, str | os.PathLike):
        return None
    return [as_path(path) for path in with_weights(model, weights) if path is not None]


def resolve_model(model: ModelArgument, weights: StrPath | None, size: Size | None, *, like_c: bool = False) -> Model:
    """Make a Model whose weights are a file or a network. Anything else raises, so random weights are never run.

    With `like_c`, the input is the cfg's, whatever the weights were trained for.
    """
    if isinstance(model, str | os.PathLike):
        return open_trained_model(*with_weights(model, weights), size, like_c=like_c)
    if isinstance(model, Model):  # one that a command has opened itself
        return model if size is None else model.resized(size)
    from ..layers.layer import Layer
    from .load import NetworkWeights, unwrapped

    network = unwrapped(model)
    if weights is not None:
        raise DarknetError("a network from load() has its weights already; give them to load() instead")
    for head in network.graph.heads:
        if not isinstance(network.layers[head.index], Layer):
            raise DarknetError(f"{head} was replaced by a module that cannot decode; call the network yourself")
    return Model(network.graph.resized(network.size if size is None else size), NetworkWeights(network))
