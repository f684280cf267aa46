"""The base of the heads' torch modules: from a raw map to boxes and scores."""

from collections.abc import Mapping, Sequence
from typing import Protocol, Self, TypeVar

import torch
from torch import Tensor

from ...base.types import Size
from ..layer import Layer
from ..spec import Node
from .grid import Grid
from .spec import Head
from .truth import Truth

HeadT_co = TypeVar("HeadT_co", bound=Head, covariant=True)


class AnyHead(Protocol):
    """What the module of every head offers, a classifier's [softmax] included. `x` is what the head receives."""

    def decode(self, x: Tensor, size: Size) -> tuple[Tensor, ...]:
        """Boxes (N, K, 4) and scores (N, K, classes), or a classifier's (N, classes) probabilities alone."""

    def decode_as_c(self, x: Tensor, size: Size) -> tuple[Tensor, ...]:
        """Decode with the scores that C reports. For a detector, the objectness (N, K, 1) follows them."""

    def adversarial_delta(self, x: Tensor, size: Size, seen: int) -> Tensor:
        """The direction in which to move `x` so that it shows no objects, for self-adversarial training."""


class HeadLayer(Layer[HeadT_co]):
    """The base of the heads that predict boxes.

    A head receives a map `x` of shape (N, anchors * entries, H, W). A prediction is the entries of one anchor in one
    cell, so there are K = H * W * anchors of them, numbered by row, column and anchor. Decoding has three steps:

    1. `predictions` rearranges the map as (N, K, entries).
    2. `activated` applies the logistic or the softmax to the entries that need one.
    3. `boxes` and `scores` turn those into (N, K, 4) and (N, K, classes).

    A box is its centre x, centre y, width and height, relative to the input. `size` is always the input's width and
    height in pixels. `forward` gives the layer's output as C lays it out, and detection does not use it.
    """

    anchors: Tensor

    def __init__(self, node: Node[HeadT_co], values: Mapping[str, Tensor]) -> None:
        super().__init__(node, values)
        self._entries = node.shape.channels // len(self.spec.anchor_sizes)
        self.register_buffer("anchors", torch.tensor(self.spec.anchor_sizes, dtype=torch.float32), persistent=False)

    def activated(self, predictions: Tensor) -> Tensor:
        """Apply the head's activations to raw (..., entries) predictions, which gives the values in C's output."""
        raise NotImplementedError

    def boxes(self, activated: Tensor, cells: Tensor, anchors: Tensor, grid: Size, size: Size) -> Tensor:
        """The (..., 4) boxes of activated predictions.

        `cells` holds each one's column and row, and `anchors` its anchor's width and height, both as (..., 2). `grid`
        is the number of columns and rows.
        """
        raise NotImplementedError

    def scores(self, activated: Tensor) -> Tensor:
        """The (..., classes) scores that C reports for activated predictions."""
        raise NotImplementedError

    def objectness(self, predictions: Tensor) -> Tensor:
        """The (..., 1) confidence that a box holds an object. It takes raw predictions, not activated ones."""
        raise NotImplementedError

    def delta(self, x: Tensor, truth: Truth, size: Size, seen: int) -> tuple[Tensor, Tensor]:
        """The delta that C passes back to `x`, in the shape of `x`, and the (3,) parts of the cost that C prints.

        A delta is the negative of a gradient. It and the cost are sums over the pictures, not means. `seen` is the
        number of pictures trained on so far.
        """
        raise NotImplementedError

    @property
    def loss_group(self) -> object:
        """Heads for which this is equal go through `deltas` together. By default each is alone."""
        return self

    @classmethod
    def deltas(
        cls, heads: Sequence[Self], maps: Sequence[Tensor], truth: Truth, size: Size, seen: int
    ) -> tuple[list[Tensor], Tensor]:
        """The delta of each head of a `loss_group`, and the sum of their costs. A head provides this or `delta`.

        A loss is hundreds of small operations, and a GPU takes longer to launch each than to compute it.
        """
        [head], [x] = heads, maps
        delta, cost = head.delta(x, truth, size, seen)
        return [delta], cost

    def adversarial_delta(self, x: Tensor, size: Size, seen: int) -> Tensor:
        """The direction in which to move `x` so that it shows no objects: the delta for pictures with no truths."""
        return self.delta(x, Truth.from_rows([], len(x), 1, x.device), size, seen)[0]

    def predictions(self, x: Tensor) -> Tensor:
        """Rearrange the map as (N, K, entries). No copy is made if `x` is channels-last."""
        return x.permute(0, 2, 3, 1).reshape(x.shape[0], -1, self._entries)

    def as_map(self, predictions: Tensor, x: Tensor) -> Tensor:
        """Undo `predictions`: rearrange (N, K, entries) in the shape of `x`."""
        return predictions.reshape(x.shape[0], *x.shape[2:], -1).permute(0, 3, 1, 2)

    def grid(self, x: Tensor) -> Grid:
        return Grid((x.shape[3], x.shape[2]), self.anchors)

    def decode(self, x: Tensor, size: Size) -> tuple[Tensor, Tensor]:
        """Every box (N, K, 4) with its scores (N, K, classes), which include the objectness."""
        activated, boxes = self.every_box(x, size)
        return boxes, self.joint_scores(activated)

    def decode_as_c(self, x: Tensor, size: Size) -> tuple[Tensor, Tensor, Tensor]:
        """Boxes, the scores that C reports, and the objectness that must pass the threshold as well."""
        activated, boxes = self.every_box(x, size)
        return boxes, self.scores(activated), self.objectness(self.predictions(x).float())

    def joint_scores(self, activated: Tensor) -> Tensor:
        """Scores that include the objectness, so that one threshold is all they need."""
        return self.scores(activated)

    def decode_candidates(self, x: Tensor, size: Size, thresh: float) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Decode only the n predictions whose objectness does not rule out a score above `thresh`.

        Returns each one's picture in the batch (n,), its box (n, 4), its scores (n, classes) and its objectness (n,).
        """
        predictions, grid = self.predictions(x).float(), self.grid(x)
        objectness = self.objectness(predictions)[..., 0]
        least = thresh if self.spec.needs_objectness else -torch.inf
        pictures, numbers = torch.nonzero(~(objectness <= least), as_tuple=True)  # NaN stays, to be reported
        activated = self.activated(predictions[pictures, numbers])
        boxes = self.boxes(activated, *grid.place(numbers), grid.size, size)
        return pictures, boxes, self.scores(activated), objectness[pictures, numbers]

    def every_box(self, x: Tensor, size: Size) -> tuple[Tensor, Tensor]:
        """The activated predictions (N, K, entries) and their boxes (N, K, 4), in float32."""
        activated, grid = self.activated(self.predictions(x).float()), self.grid(x)
        return activated, self.boxes(activated, *grid.places(x), grid.size, size)
