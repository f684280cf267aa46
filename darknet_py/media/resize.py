"""Darknet's ways of bringing a picture to a network's size (resize_image, letterbox_image).

There are three fits:

- "stretch" resizes to the network's width and height, and so distorts the picture. Detectors do this by default.
- "letterbox" keeps the proportions, and centres the picture between grey borders.
- "crop" keeps the proportions, and cuts out the middle. Classifiers do this by default.

All three interpolate bilinearly, with the corners aligned and with no antialiasing. Along each axis:

    place  = i * (old_length - 1) / (new_length - 1)
    before = floor(place),  fraction = place - before
    new[i] = (1 - fraction) * old[before] + fraction * old[before + 1]

That is torch's `interpolate(mode="bilinear", align_corners=True)`, but for the last row: see `sampling`. OpenCV's and
Pillow's resizes align the pixels' centres instead, so a network gives other scores with them.

The places and the weights depend only on the sizes. So `sampling` works them out once, and the `Sampling` that it
returns applies them to any number of pictures.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from ..base.types import Fit, Floats, Pixels, Size
from .pictures import as_rgb

LETTERBOX_GREY = 0.5
_REMAP_IS_EXACT = cv2.getVersionMajor() >= 5  # OpenCV 4 rounds the weights to 1/32
_REMAP_SIDE = 2**15 - 1  # cv2.remap takes only sides shorter than this
_REMAP_SCALE = 16  # for a picture more than this many times the input's area, converting it all to floats is too slow


class Taps(NamedTuple):
    """For each new pixel along one axis, the two old pixels that it blends and their weights. Both are (2, new)."""

    places: NDArray[np.intp]
    weights: Floats

    def at(self, chosen: NDArray[np.intp]) -> "Taps":
        """The taps of the chosen new pixels alone."""
        return Taps(self.places[:, chosen], self.weights[:, chosen])


@dataclass(frozen=True, eq=False)
class Sampling:
    """A plan for fitting pictures of one size to a network's input, whose size is `size`. Call it on a picture."""

    rows: Taps
    columns: Taps
    size: Size
    channels: int

    @property
    def area(self) -> tuple[slice, slice]:
        """The rows and columns of the input that the picture covers. The rest is grey."""
        height, width = self.rows.places.shape[1], self.columns.places.shape[1]
        left, top = (self.size[0] - width) // 2, (self.size[1] - height) // 2
        return slice(top, top + height), slice(left, left + width)

    def __call__(self, pixels: Pixels) -> Floats:
        """Fit a uint8 picture in OpenCV's channel order. The result is RGB in [0, 1], and both are (H, W, C)."""
        width, height = self.size
        is_small = max(pixels.shape) < _REMAP_SIDE and pixels.size <= _REMAP_SCALE * width * height * self.channels
        resized = self._resize_by_remap(pixels) if is_small and _REMAP_IS_EXACT else self._resize_by_indexing(pixels)
        if resized.shape[:2] == (height, width):
            return resized
        canvas = np.full((height, width, self.channels), LETTERBOX_GREY, np.float32)
        canvas[self.area] = resized
        return canvas

    def _resize_by_indexing(self, pixels: Pixels) -> Floats:
        """Blend the rows, and then the columns. Only the rows in the taps are read, so a large picture is cheap."""
        above, below = self.rows.places
        left, right = self.columns.places
        down = self.rows.weights[..., None, None] / 255
        across = self.columns.weights.repeat(self.channels, axis=1)
        rows = as_rgb(pixels[above]) * down[0] + as_rgb(pixels[below]) * down[1]
        first, second = (rows.take(side, axis=1).reshape(len(rows), -1) for side in (left, right))
        return (first * across[0] + second * across[1]).reshape(len(rows), -1, self.channels)

    def _resize_by_remap(self, pixels: Pixels) -> Floats:
        """The same result through cv2.remap, in a quarter of the time."""
        x, y = self._maps
        remapped: Any = cv2.remap(as_rgb(pixels).astype(np.float32), x, y, cv2.INTER_LINEAR, None, cv2.BORDER_REPLICATE)
        remapped = np.atleast_3d(remapped)
        remapped *= self.rows.weights.sum(0)[:, None, None] / 255  # the sum is 1 but on the last row
        return remapped

    @cached_property
    def _maps(self) -> Sequence[Floats]:
        """The x and the y in the picture that each new pixel samples, both (new height, new width)."""
        x, y = ((taps.places[0] + taps.weights[1]).astype(np.float32) for taps in (self.columns, self.rows))
        return np.meshgrid(x, y)


def fitted(pixels: Pixels, size: Size, fit: Fit) -> Floats:
    """A uint8 (H, W, C) picture as the input of a network of this size: RGB in [0, 1], as (H, W, C)."""
    return sampling(pixels.shape, size, fit)(pixels)


@lru_cache(maxsize=2)
def sampling(shape: tuple[int, int, int], size: Size, fit: Fit) -> Sampling:
    """The plan that fits pictures of this (H, W, C) shape to `size`."""
    height, width, channels = shape
    new_width, new_height = resized_size((width, height), size, fit)
    rows, columns = _taps(height, new_height), _taps(width, new_width)
    # C copies the picture's last column, and does not interpolate it (resize_image).
    columns.places[:, -1] = width - 1
    columns.weights[:, -1] = 1, 0
    if height > 1:
        # C leaves out the lower neighbour on the last row (resize_image). Where rounding puts that row just short
        # of the picture's last, it comes out almost black, and networks were scored with that.
        rows.weights[1, -1] = 0
    if fit == "crop":
        rows = rows.at((np.arange(size[1]) + int((new_height - size[1]) / 2)).clip(0, new_height - 1))
        columns = columns.at(np.arange(size[0]) + (new_width - size[0]) // 2)
    return Sampling(rows, columns, size, channels)


def without_letterbox(boxes: Floats, picture: Size, size: Size) -> Floats:
    """Convert boxes that are relative to a letterboxed input into boxes that are relative to the picture.

    `boxes` is (n, 4) of centre x, centre y, width and height, and `size` is the input's. C takes off the exact half
    margin, though it pasted the picture at a whole pixel (correct_yolo_boxes).
    """
    share = covered_share(picture, size)
    return np.concatenate([(boxes[:, :2] - (1 - share) / 2) / share, boxes[:, 2:] / share], axis=1)


def covered_share(picture: Size, size: Size) -> Floats:
    """How much of the input's width and height a letterboxed picture covers."""
    return np.divide(resized_size(picture, size, "letterbox"), size, dtype=np.float32)


def resized_size(picture: Size, size: Size, fit: Fit) -> Size:
    """The size that the picture is resized to, before any border is added or anything is cropped."""
    width, height = picture
    if fit == "stretch":
        return size
    if fit == "crop":  # the short side goes to the network's width, even if its height differs (predict_classifier)
        return width * size[0] // min(picture), height * size[0] // min(picture)
    if np.float32(size[0] / width) < np.float32(size[1] / height):
        return size[0], max(height * size[0] // width, 1)
    return max(width * size[1] // height, 1), size[1]


def _taps(old: int, new: int) -> Taps:
    """The taps that resize an axis of `old` pixels to `new`, by the equation at the top of this file."""
    places = np.arange(new, dtype=np.float32) * np.float32((old - 1) / max(new - 1, 1))  # in float32, as in C
    before = places.astype(np.intp)
    fraction = places - before.astype(np.float32)
    return Taps(np.stack([before, np.minimum(before + 1, old - 1)]), np.stack([1 - fraction, fraction]))
