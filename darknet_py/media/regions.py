"""Cutting out and blurring the parts of a picture that boxes cover."""

import cv2
import numpy as np

from ..base.types import Floats, Pixels

_BLURRED_CELLS = 6  # along a box's longer side, which is too few to show a face or a number plate


def regions(image: Pixels, xyxy: Floats) -> list[Pixels]:
    """For each box, a view of every pixel that it touches. A box outside the picture gets the nearest pixel."""
    size = np.array(image.shape[1::-1])
    starts = np.floor(xyxy[:, :2]).clip(0, size - 1).astype(int)
    ends = np.ceil(xyxy[:, 2:]).clip(starts + 1, size).astype(int)
    return [image[top:bottom, left:right] for (left, top), (right, bottom) in zip(starts, ends, strict=True)]


def blurred(image: Pixels, xyxy: Floats) -> Pixels:
    """A copy in which each box is reduced to a few averages. A Gaussian blur would keep detail that can be restored."""
    image = image.copy()
    for region in regions(image, xyxy):
        height, width = region.shape[:2]
        cell = max(width / _BLURRED_CELLS, height / _BLURRED_CELLS, 4)
        cells = max(round(width / cell), 1), max(round(height / cell), 1)
        region[:] = cv2.resize(cv2.resize(region, cells, interpolation=cv2.INTER_AREA), (width, height))
    return image
