"""Where a head's predictions lie.

Each cell of the grid makes one prediction for each of A anchors. Its number is (row * columns + column) * A + anchor.
"""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from ...base.types import Size


@dataclass(frozen=True)
class Grid:
    size: Size  # columns and rows
    anchors: Tensor  # (A, 2): widths and heights

    @property
    def count(self) -> int:
        """K, the number of predictions."""
        return self.size[0] * self.size[1] * len(self.anchors)

    def place(self, numbers: Tensor) -> tuple[Tensor, Tensor]:
        """For (...) prediction numbers, their (..., 2) columns and rows, and their (..., 2) anchors."""
        cell, anchor = numbers // len(self.anchors), numbers % len(self.anchors)
        return torch.stack([cell % self.size[0], cell // self.size[0]], dim=-1), self.anchors[anchor]

    def places(self, like: Tensor) -> tuple[Tensor, Tensor]:
        """`place` for all K predictions, as (1, K, 2). It uses no integer arithmetic, which some ONNX runtimes lack."""
        columns, rows = (torch.arange(side, dtype=torch.float32, device=like.device) for side in self.size)
        blank = rows.new_zeros((self.size[1], self.size[0], len(self.anchors), 1))
        cells = torch.cat([blank + columns[:, None, None], blank + rows[:, None, None, None]], dim=-1)
        return cells.reshape(1, -1, 2), (blank + self.anchors).reshape(1, -1, 2)

    def seen_from(self, numbers: Tensor, points: Tensor) -> tuple[Tensor, Tensor]:
        """The offsets of (..., 2) points within the cells of the predictions with these numbers, and their anchors."""
        cells, anchors = self.place(numbers)
        return points * constant(self.size, points.device) - cells, anchors

    def in_cell_of(self, points: Tensor) -> Tensor:
        """For (..., 2) points as shares of the input, the (..., A) numbers of the predictions in each one's cell."""
        column, row = ((points[..., axis] * side).long().clamp(0, side - 1) for axis, side in enumerate(self.size))
        count = len(self.anchors)
        return (row * self.size[0] + column)[..., None] * count + torch.arange(count, device=points.device)


def relative(xy: Tensor, size: Size) -> Tensor:
    """Divide (..., 2) pairs of x and y by a width and a height."""
    return torch.cat([xy[..., :1] / size[0], xy[..., 1:] / size[1]], dim=-1)


@lru_cache(maxsize=256)
def constant(values: tuple[Any, ...], device: torch.device, dtype: torch.dtype = torch.float32) -> Tensor:
    """The values as a tensor. It is cached, because a copy to a GPU makes the host wait, however small."""
    return torch.tensor(values, dtype=dtype, device=device)
