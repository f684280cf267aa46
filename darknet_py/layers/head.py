"""What the heads share: the way from a raw map to boxes and scores, and from hand-written deltas to autograd."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate
from typing import Any, Self, TypeVar

import torch
from torch import Tensor

from ..base.types import Size
from ..sections.heads import Head
from ..sections.spec import Node
from .layer import Layer
from .truth import Truth

HeadT_co = TypeVar("HeadT_co", bound=Head, covariant=True)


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

    def deltas(
        self, heads: Sequence[Self], maps: Sequence[Tensor], truth: Truth, size: Size, seen: int
    ) -> tuple[list[Tensor], Tensor]:
        """The delta of each head in this one's `loss_group`, and their total cost. A head provides this or `delta`.

        A loss is hundreds of small operations, and a GPU takes longer to launch each than to compute it.
        """
        delta, cost = self.delta(maps[0], truth, size, seen)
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
        predictions = self.predictions(x).float()
        grid = self.grid(x)
        objectness = self.objectness(predictions)[..., 0]
        least = thresh if self.spec.needs_objectness else -torch.inf
        pictures, numbers = torch.nonzero(~(objectness <= least), as_tuple=True)  # NaN stays, to be reported
        activated = self.activated(predictions[pictures, numbers])
        boxes = self.boxes(activated, *grid.place(numbers), grid.size, size)
        return pictures, boxes, self.scores(activated), objectness[pictures, numbers]

    def every_box(self, x: Tensor, size: Size) -> tuple[Tensor, Tensor]:
        """The activated predictions (N, K, entries) and their boxes (N, K, 4), in float32."""
        activated = self.activated(self.predictions(x).float())
        grid = self.grid(x)
        return activated, self.boxes(activated, *grid.places(x), grid.size, size)


@dataclass(frozen=True)
class Grid:
    """Where a head's predictions lie.

    Each cell makes one prediction for each of A anchors. Its number is (row * columns + column) * A + anchor.
    """

    size: Size  # columns and rows
    anchors: Tensor  # (A, 2): widths and heights

    @property
    def count(self) -> int:
        """K, the number of predictions."""
        return self.size[0] * self.size[1] * len(self.anchors)

    def place(self, numbers: Tensor) -> tuple[Tensor, Tensor]:
        """For (...) prediction numbers, their (..., 2) columns and rows, and their (..., 2) anchors."""
        cell = numbers // len(self.anchors)
        anchor = numbers % len(self.anchors)
        return torch.stack([cell % self.size[0], cell // self.size[0]], dim=-1), self.anchors[anchor]

    def places(self, like: Tensor) -> tuple[Tensor, Tensor]:
        """`place` for all K predictions, as (1, K, 2). It uses no integer arithmetic, which some ONNX runtimes lack."""
        columns, rows = self.size
        column, row = (torch.arange(side, dtype=torch.float32, device=like.device) for side in self.size)
        blank = row.new_zeros((rows, columns, len(self.anchors), 1))
        cells = torch.cat([blank + column[:, None, None], blank + row[:, None, None, None]], dim=-1)
        return cells.reshape(1, -1, 2), (blank + self.anchors).reshape(1, -1, 2)

    def in_cell_of(self, points: Tensor) -> Tensor:
        """For (..., 2) points as shares of the input, the (..., A) numbers of the predictions in each one's cell."""
        column, row = ((points[..., axis] * side).long().clamp(0, side - 1) for axis, side in enumerate(self.size))
        count = len(self.anchors)
        return (row * self.size[0] + column)[..., None] * count + torch.arange(count, device=points.device)


@dataclass(frozen=True)
class Predictions:
    """The K activated predictions of each of N pictures, split into their parts.

    Those of several heads stand one head after another, so that a loss goes through its operations only once.
    """

    box_entries: Tensor  # (N, K, 4), or 8 with uncertainties: the numbers that a box is decoded from
    objectness: Tensor  # (N, K, 1)
    classes: Tensor  # (N, K, C)
    boxes: Tensor  # (N, K, 4): centre x, centre y, width and height, as shares of the input
    grids: Sequence[Grid]  # one for each head
    size: Size  # of the input, in the anchors' unit: pixels for [yolo] and cells for [region]

    @classmethod
    def split(cls, activated: Tensor, boxes: Tensor, grids: Sequence[Grid], size: Size, classes: int) -> Predictions:
        """From the (N, K, entries) activated predictions and their decoded boxes."""
        box_entries, objectness, probabilities = activated.split([activated.shape[2] - 1 - classes, 1, classes], -1)
        return cls(box_entries, objectness, probabilities, boxes, grids, size)

    def in_cell_of(self, points: Tensor) -> Tensor:
        """For (..., 2) points, the (..., A) numbers of the predictions in each one's cell, in every head."""
        pairs = zip(self._starts, self.grids, strict=False)
        return torch.cat([start + grid.in_cell_of(points) for start, grid in pairs], dim=-1)

    def head_of(self, numbers: Tensor) -> Tensor:
        """For (...) numbers of predictions, the index of each one's head in `grids`."""
        ends = constant(self._starts[1:], numbers.device, torch.long)
        return (numbers[..., None] >= ends).sum(-1)

    def encode(self, xy: Tensor, wh: Tensor, numbers: Tensor) -> tuple[Tensor, Tensor]:
        """The reverse of decoding: where boxes lie as seen from the predictions with these (N, P) `numbers`.

            offset = xy * grid - cell        ratio = wh * size / anchor

        `xy` and `wh` are (N, P, 2) shares of the input, and both results have that shape.
        """
        places = zip(*(grid.places(xy) for grid in self.grids), strict=True)
        cells, anchors = (torch.cat(by_head, dim=1)[0, numbers] for by_head in places)
        grids = constant(tuple(grid.size for grid in self.grids), xy.device)[self.head_of(numbers)]
        return xy * grids - cells, wh * constant(self.size, wh.device) / anchors

    @property
    def _starts(self) -> tuple[int, ...]:
        """The number of each head's first prediction, and then K."""
        return tuple(accumulate((grid.count for grid in self.grids), initial=0))


def relative(xy: Tensor, size: Size) -> Tensor:
    """Divide (..., 2) pairs of x and y by a width and a height."""
    return torch.cat([xy[..., :1] / size[0], xy[..., 1:] / size[1]], dim=-1)


@lru_cache(maxsize=256)
def constant(values: tuple[Any, ...], device: torch.device, dtype: torch.dtype = torch.float32) -> Tensor:
    """The values as a tensor. It is cached, because a copy to a GPU makes the host wait, however small."""
    return torch.tensor(values, dtype=dtype, device=device)


def inject(maps: Sequence[Tensor], deltas: Sequence[Tensor], cost: Tensor) -> Tensor:
    """A scalar that holds `cost`, and whose gradient with respect to each of `maps` is minus its delta.

    A head writes its delta by hand, so there is no loss to differentiate. This behaves like one.
    """
    return _Injection.apply(cost, deltas, *maps)  # type: ignore[no-untyped-call]


class _Injection(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, cost: Tensor, deltas: Sequence[Tensor], *maps: Tensor) -> Tensor:
        ctx.save_for_backward(*deltas)
        return cost.clone()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *(delta * -upstream for delta in ctx.saved_tensors)
