"""The labels that a caller gives to `Network.loss`, checked and put in the form that the losses take.

A *truth* is one labelled object. Its box is centre x, centre y, width and height, as shares of the picture.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from ...base.errors import DarknetError
from ...base.types import Floats
from ...ops.iou import iou
from ...ops.transfer import upload
from .classes import one_hot
from .spec import Head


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
        padded[is_real, 0], padded[is_real, 1:] = 1, table[:, 1:]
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


def class_targets(truth: object, pictures: int, classes: int, device: torch.device) -> Tensor:
    """A classifier's (N, classes) target probabilities, from `truth` in that form or as (N,) class numbers."""
    given = torch.as_tensor(truth).detach()
    if given.shape == (pictures, classes):
        return upload(given.float(), device)
    if given.shape != (pictures,) or ((given < 0) | (given >= classes) | (given % 1 != 0)).any():
        raise DarknetError(f"a classifier's truth must be {pictures} class numbers, each from 0 to {classes - 1}")
    return one_hot(upload(given, device), classes).float()


def _checked(rows: object, pictures: int, classes: int, head: Head | None) -> Floats:
    """The rows as an (n, 6) float table on the host. A row that no loss could use is an error."""
    table = torch.as_tensor(rows).detach().to("cpu", torch.float32, copy=True).numpy()
    if not table.size:
        return table.reshape(0, 6)
    if table.ndim != 2 or table.shape[1] != 6:
        raise DarknetError(f"truth must be (n, 6): image, class, x, y, width and height, not {table.shape}")
    for column, (name, count) in enumerate([("image", pictures), ("class", classes)]):
        numbers = table[:, column]
        if len(wrong := numbers[(numbers < 0) | (numbers >= count) | (numbers != numbers.round())]):
            raise DarknetError(f"truth has {name} {wrong[0]:g}, but they are numbered from 0 to {count - 1}")
    is_inside = ((table[:, 2:4] >= 0) & (table[:, 2:4] <= 1) & (table[:, 4:] > 0) & (table[:, 4:] <= 2)).all(1)
    if head and head.map and len(wrong := table[is_inside & (table[:, 1] >= len(head.map.classes)), 1]):
        raise DarknetError(f"truth has class {wrong[0]:g}, but the cfg's map has only {len(head.map.classes)} lines")
    if head and head.takes_class_only_labels:
        is_inside |= ~table[:, 2:].any(1)
    if len(wrong := table[~is_inside, 2:]):
        raise DarknetError(f"truth has the box {wrong[0].tolist()}; give centre and size as shares of the picture")
    return table
