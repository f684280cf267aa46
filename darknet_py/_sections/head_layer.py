"""The base of the heads' torch modules: from a raw map to boxes and scores."""

from collections.abc import Mapping
from typing import TypeVar

import torch
from torch import Tensor

from .base import Node, Size
from .head import Head
from .layer import Layer

HeadT_co = TypeVar("HeadT_co", bound=Head, covariant=True)


class HeadLayer(Layer[HeadT_co]):
    """A prediction is the entries of one anchor in one cell. They are numbered by row, column and anchor.

    `forward` gives C's output buffer. Boxes are centre x, y, width and height, relative to the input.
    """

    anchors: Tensor

    def __init__(self, node: Node[HeadT_co], values: Mapping[str, Tensor]) -> None:
        super().__init__(node, values)
        anchors = [self.spec.anchor(index) for index in self.spec.anchor_indices]
        self.register_buffer("anchors", torch.tensor(anchors, dtype=torch.float32), persistent=False)

    def activated(self, predictions: Tensor) -> Tensor:
        """The predictions as C's output buffer holds them."""
        raise NotImplementedError

    def boxes(self, activated: Tensor, cells: Tensor, anchors: Tensor, grid: Size, size: Size) -> Tensor:
        raise NotImplementedError

    def scores(self, activated: Tensor) -> Tensor:
        raise NotImplementedError

    def is_ruled_out(self, predictions: Tensor, thresh: float) -> Tensor:
        """Which predictions C drops for their objectness alone."""
        raise NotImplementedError

    def predictions(self, x: Tensor) -> Tensor:
        """(N, predictions, entries): a view if `x` is channels-last."""
        return x.permute(0, 2, 3, 1).unflatten(3, (-1, self.spec.entries)).flatten(1, 3)

    def decode(self, x: Tensor, size: Size) -> tuple[Tensor, Tensor]:
        predictions = self.predictions(x)
        return self._decode(predictions, torch.arange(predictions.shape[1], device=x.device), x, size)

    def decode_likely(self, x: Tensor, size: Size, thresh: float) -> tuple[Tensor, Tensor, Tensor]:
        """The picture, box and scores of only those predictions that may pass `thresh`."""
        predictions = self.predictions(x)
        pictures, numbers = torch.nonzero(~self.is_ruled_out(predictions, thresh), as_tuple=True)
        return pictures, *self._decode(predictions[pictures, numbers], numbers, x, size)

    def _decode(self, predictions: Tensor, numbers: Tensor, x: Tensor, size: Size) -> tuple[Tensor, Tensor]:
        rows, columns = x.shape[2:]
        cell, anchor = numbers // len(self.anchors), numbers % len(self.anchors)
        cells = torch.stack([cell % columns, cell // columns], dim=-1)
        activated = self.activated(predictions.float())
        return self.boxes(activated, cells, self.anchors[anchor], (columns, rows), size), self.scores(activated)


def relative(xy: Tensor, size: Size) -> Tensor:
    """Pairs of x and y as shares of a width and height."""
    return torch.stack([xy[..., 0] / size[0], xy[..., 1] / size[1]], dim=-1)
