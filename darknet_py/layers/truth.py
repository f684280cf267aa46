"""Labels in the form that the losses take, and their pairing with the predictions that are to learn them.

A *truth* is one labelled object. Its box is centre x, centre y, width and height, as shares of the picture.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import torch
from torch import Tensor

from ..base.boxes import iou
from ..base.errors import DarknetError
from ..base.types import Floats
from ..sections.heads import Head
from .backends import upload


@dataclass(frozen=True)
class Truth:
    """The truths of N pictures in their order, padded to T for each picture."""

    boxes: Tensor  # (N, T, 4)
    classes: Tensor  # (N, T)
    is_real: Tensor  # (N, T): false for padding
    class_only: "Truth | None" = None  # with T = 1: the labels that have a class and no box

    @classmethod
    def from_rows(
        cls, rows: object, pictures: int, classes: int, device: torch.device, head: Head | None = None
    ) -> Self:
        """From (n, 6) rows of image, class, centre x, centre y, width and height. `head` may remap the classes."""
        table = _checked(rows, pictures, classes, head)
        has_box = table[:, 2:].any(1)
        if head and head.map:
            table[has_box, 1] = np.take(head.map.classes, table[has_box, 1].astype(int))
        boxed = cls._padded(table[has_box], pictures, device)
        if has_box.all():
            return boxed
        whole = cls._padded(table[~has_box], pictures, device)
        return replace(boxed, class_only=Truth(whole.boxes[:, :1], whole.classes[:, :1], whole.is_real[:, :1]))

    @classmethod
    def _padded(cls, table: Floats, pictures: int, device: torch.device) -> Self:
        """Group the rows by picture on the host, and send them to the device in one copy."""
        table = table[table[:, 0].argsort(kind="stable")]
        counts = np.bincount(table[:, 0].astype(int), minlength=pictures)
        is_real = np.arange(max(counts.max(), 1)) < counts[:, None]
        padded = np.zeros((*is_real.shape, 6), np.float32)  # is_real, class and box
        padded[..., 2:] = 0.5  # padding is a valid box, so that its logarithms stay finite
        padded[is_real, 0] = 1
        padded[is_real, 1:] = table[:, 1:]
        sent = upload(torch.from_numpy(padded), device)
        return cls(sent[..., 2:], sent[..., 1].long(), sent[..., 0] > 0)

    def nearest(self, boxes: Tensor) -> tuple[Tensor, "Truth"]:
        """For (N, K, 4) boxes, each one's highest IoU with a truth of its picture, and that truth.

        The IoU is (N, K, 1). The truths are (N, K), and are not real for a box that overlaps none.
        """
        real_boxes = self.boxes * self.is_real[..., None]
        best, which = iou(boxes[:, :, None], real_boxes[:, None]).max(-1)
        nearest = Truth(self.boxes.take_along_dim(which[..., None], 1), self.classes.gather(1, which), best > 0)
        return best[..., None], nearest

    def where(self, chosen: Tensor) -> Self:
        """The same truths, with those that are not `chosen`, (N, T), turned into padding."""
        return replace(self, is_real=self.is_real & chosen)

    def repeated(self, times: int) -> "Truth":
        """Each truth that many times in a row."""
        boxes, classes, is_real = (part.repeat_interleave(times, 1) for part in self._parts)
        return Truth(boxes, classes, is_real)

    def followed_by(self, later: "Truth") -> "Truth":
        """For each picture, these truths and then the `later` ones."""
        boxes, classes, is_real = (torch.cat(both, dim=1) for both in zip(self._parts, later._parts, strict=True))
        return Truth(boxes, classes, is_real)

    @property
    def _parts(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.boxes, self.classes, self.is_real


def _checked(rows: object, pictures: int, classes: int, head: Head | None) -> Floats:
    """The rows as an (n, 6) float table on the host. A row that no loss could use is an error."""
    table = torch.as_tensor(rows).detach().to("cpu", torch.float32, copy=True).numpy()
    if not table.size:
        return table.reshape(0, 6)
    if table.ndim != 2 or table.shape[1] != 6:
        raise DarknetError(f"truth must be (n, 6): image, class, x, y, width and height, not {table.shape}")
    for column, (name, count) in enumerate([("image", pictures), ("class", classes)]):
        numbers = table[:, column]
        wrong = numbers[(numbers < 0) | (numbers >= count) | (numbers != numbers.round())]
        if len(wrong):
            raise DarknetError(f"truth has {name} {wrong[0]:g}, but they are numbered from 0 to {count - 1}")
    is_inside = ((table[:, 2:4] >= 0) & (table[:, 2:4] <= 1) & (table[:, 4:] > 0) & (table[:, 4:] <= 2)).all(1)
    highest = table[is_inside, 1].max(initial=-1)
    if head and head.map and highest >= len(head.map.classes):
        raise DarknetError(f"truth has class {highest:g}, but the cfg's map has only {len(head.map.classes)} lines")
    if head and head.takes_class_only_labels:
        is_inside |= ~table[:, 2:].any(1)
    wrong = table[~is_inside, 2:]
    if len(wrong):
        raise DarknetError(f"truth has the box {wrong[0].tolist()}; give centre and size as shares of the picture")
    return table


def class_targets(truth: object, pictures: int, classes: int, device: torch.device) -> Tensor:
    """A classifier's (N, classes) target probabilities, from `truth` in that form or as (N,) class numbers."""
    given = torch.as_tensor(truth).detach()
    if given.shape == (pictures, classes):
        return upload(given.float(), device)
    if given.shape != (pictures,) or ((given < 0) | (given >= classes) | (given % 1 != 0)).any():
        raise DarknetError(f"a classifier's truth must be {pictures} class numbers, each from 0 to {classes - 1}")
    return one_hot(upload(given, device), classes).float()


@dataclass(frozen=True)
class Pairs:
    """P pairs of a truth and a prediction for each of N pictures, in C's order. Each picture has K predictions.

    C loops over the truths and writes into the delta of each one's prediction. Here all pairs are handled at once. Two
    truths may share a prediction, and then C's result depends on their order, which these methods reproduce.

    A pair whose `truth.is_real` is false is padding, and has no effect. Padding keeps every shape independent of the
    values on the device, so the host never waits for a GPU.
    """

    truth: Truth  # (N, P)
    numbers: Tensor  # (N, P): the number of each pair's prediction
    predictions: int  # K

    @classmethod
    def one_each(cls, truth: Truth) -> "Pairs":
        """Pair prediction k with truth k of the (N, K) truths."""
        pictures, count = truth.classes.shape
        return cls(truth, torch.arange(count, device=truth.classes.device).expand(pictures, count), count)

    def followed_by(self, later: "Pairs") -> "Pairs":
        """These pairs and then the `later` ones, as one list."""
        numbers = torch.cat([self.numbers, later.numbers], dim=1)
        return Pairs(self.truth.followed_by(later.truth), numbers, self.predictions)

    def gather(self, values: Tensor) -> Tensor:
        """Give each pair its prediction's values: (N, K, E) to (N, P, E)."""
        return values.gather(1, self._index(values))

    def sum(self, values: Tensor) -> Tensor:
        """Give each prediction the sum over its pairs, or 0 if it has none: (N, P, E) to (N, K, E)."""
        return self._sum_of(values, self.truth.is_real[..., None])

    def first(self, values: Tensor) -> Tensor:
        """Give each prediction the values of its first pair, or 0 if it has none: (N, P, E) to (N, K, E)."""
        return self._sum_of(values, self._order == self.gather(self._first_order))

    def overwrite(self, before: Tensor | float, values: Tensor, is_written: Tensor | None = None) -> Tensor:
        """The (N, K, E) values `before`, after each pair in turn has written its (N, P, E) `values` over them.

        The last pair of a prediction therefore wins. With `is_written`, a pair writes only the entries marked there.
        """
        is_real = self.truth.is_real[..., None]
        order = self._order.where(is_real if is_written is None else is_real & is_written, -1)
        last_order = self._reduce(order, "amax", initial=-1)
        return self._sum_of(values, self._order == self.gather(last_order)).where(last_order >= 0, before)

    @cached_property
    def is_paired(self) -> Tensor:
        """(N, K, 1): whether each prediction is in some pair."""
        return self._first_order < self.numbers.shape[1]

    @cached_property
    def _order(self) -> Tensor:
        """(P, 1): each pair's place in the list."""
        return torch.arange(self.numbers.shape[1], dtype=torch.int32, device=self.numbers.device)[:, None]

    @cached_property
    def _first_order(self) -> Tensor:
        """(N, K, 1): the place of each prediction's first pair, or P if it has none."""
        none = self.numbers.shape[1]
        return self._reduce(self._order.where(self.truth.is_real[..., None], none), "amin", initial=none)

    def _sum_of(self, values: Tensor, is_counted: Tensor) -> Tensor:
        total = values.new_zeros(len(values), self.predictions, values.shape[2])
        return total.scatter_add_(1, self._index(values), values.where(is_counted, 0))

    def _reduce(self, values: Tensor, how: str, initial: int) -> Tensor:
        result = values.new_full((len(values), self.predictions, values.shape[2]), initial)
        return result.scatter_reduce_(1, self._index(values), values, how)

    def _index(self, values: Tensor) -> Tensor:
        return self.numbers[..., None].expand(-1, -1, values.shape[2])


# What the losses of several heads share


def one_hot(classes: Tensor, count: int) -> Tensor:
    """From (...) class numbers, (..., count) booleans. Unlike torch's own, it never reads a value on the host."""
    return classes[..., None] == torch.arange(count, device=classes.device)


def focal_factor(probabilities: Tensor, classes: Tensor) -> Tensor:
    """What focal loss (arXiv 1708.02002), with alpha 1/2 and gamma 2, multiplies a prediction's class deltas by.

        factor = (1 - p) * (1 - p - 2 * p * ln p) / 2

    `probabilities` is (..., C), `classes` is (...) and the result is (..., 1). Here p is the probability of the true
    class, and C uses this one factor for the other classes too (delta_yolo_class, delta_region_class).

    A [region] with no softmax has raw scores in place of probabilities. C takes the logarithm of a negative one and
    trains on NaN from then on. Here it counts as 0.
    """
    p = probabilities.gather(-1, classes[..., None]).clamp(min=0) + 1e-15
    return 0.5 * (1 - p) * (1 - p - 2 * p * p.log())


def squared_parts(delta: Tensor, classes: int) -> Tensor:
    """The (3,) sums of squares of a (N, K, entries) delta's box, objectness and classes. C prints their total."""
    box, objectness, scores = delta.square().sum((0, 1)).tensor_split((-classes - 1, -classes))
    return torch.stack([box.sum(), objectness[0], scores.sum()])
