"""The predictions of a head, or of several heads together, as a loss takes them."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

from ...base.types import Size
from .grid import Grid, constant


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
    def split(cls, activated: Tensor, boxes: Tensor, grids: Sequence[Grid], size: Size, classes: int) -> "Predictions":
        """From the (N, K, entries) activated predictions and their decoded boxes."""
        box_entries, objectness, probabilities = activated.split([activated.shape[2] - 1 - classes, 1, classes], -1)
        return cls(box_entries, objectness, probabilities, boxes, grids, size)

    def in_cell_of(self, points: Tensor) -> Tensor:
        """For (..., 2) points, the (..., A) numbers of the predictions in each one's cell, in every head."""
        return torch.cat([start + grid.in_cell_of(points) for start, grid in self._numbered_grids], dim=-1)

    def head_of(self, numbers: Tensor) -> Tensor:
        """For (...) numbers of predictions, (..., heads) booleans that are true for each one's own head."""
        ranges = tuple((start, start + grid.count) for start, grid in self._numbered_grids)
        starts, ends = constant(ranges, numbers.device, torch.long).T
        return (starts <= numbers[..., None]) & (numbers[..., None] < ends)

    def encode(self, xy: Tensor, wh: Tensor, numbers: Tensor) -> tuple[Tensor, Tensor]:
        """The reverse of decoding: where boxes lie as seen from the predictions with these (N, P) `numbers`.

            offset = xy * grid - cell        ratio = wh * size / anchor

        `xy` and `wh` are (N, P, 2) shares of the input, and both results have that shape.
        """
        offsets, anchors = self.grids[0].seen_from(numbers, xy)
        for start, grid in self._numbered_grids[1:]:
            is_later = numbers[..., None] >= start
            later_offsets, later_anchors = grid.seen_from(numbers - start, xy)
            offsets, anchors = later_offsets.where(is_later, offsets), later_anchors.where(is_later, anchors)
        return offsets, wh * constant(self.size, wh.device) / anchors

    @property
    def _numbered_grids(self) -> list[tuple[int, Grid]]:
        """Each head's grid, after the number of its first prediction."""
        return list(zip(accumulate((grid.count for grid in self.grids), initial=0), self.grids, strict=False))
