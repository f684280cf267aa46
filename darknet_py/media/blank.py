"""Pictures that C Darknet reads as nearly blank, and how a viewer shows them.

C keeps the top 8 bits of each value and drops the alpha channel (load_image_mat). That leaves little of a 12-bit or a
thermal picture, and nothing of a black drawing on a transparent ground. Wherever C's picture is usable, it is kept.
"""

import math
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from ..base.types import Pixels

_DARK = 64  # 14-bit values in a 16-bit file stay below this once they are cut to their top 8 bits
_FLAT = 32  # a picture that spans fewer of the 256 levels is nearly blank
_OUTLIERS = 0.001  # the share of values at each end that may be a sensor's hot or dead pixels
_SAMPLES = 500  # a picture is judged on about this many rows and columns

Mask = NDArray[np.bool_]


def to_8_bits(stored: NDArray[Any], as_in_c: Pixels | None) -> Pixels:
    """An 8-bit picture of deeper values. It is `as_in_c` where that is usable, and otherwise their range is stretched.

    `as_in_c` is None where C cannot read the picture.
    """
    sample = _sample_of(stored)
    marks = _no_data_marks(sample)
    is_data = np.isfinite(sample) & ~np.isin(sample, marks)
    if not is_data.any():
        return np.zeros(stored.shape, np.uint8)
    if as_in_c is not None and _is_usable(as_in_c, sample, is_data):
        return as_in_c
    low, high = _range_of(sample[is_data])
    values = np.where(np.isnan(stored) | np.isin(stored, marks), np.median(sample[is_data]), stored)
    scale = 255 / (high - low) if high > low else 0
    return np.rint((values.clip(low, high) - low) * scale).astype(np.uint8)


def is_flat(pixels: Pixels) -> bool:
    """Whether a picture is of nearly one colour."""
    glance = pixels[::4, ::4].reshape(-1, pixels.shape[2])
    if np.any(glance[::16].std(axis=0) >= _FLAT):  # which settles it quickly for most pictures
        return False
    low, high = np.quantile(glance, [_OUTLIERS, 1 - _OUTLIERS], axis=0)
    return bool(np.all(high - low < _FLAT))


def on_a_plain_ground(pixels: Pixels, alpha: Pixels) -> Pixels:
    """A picture of one colour, laid through its alpha channel over white, or over black if the colour is light."""
    if np.ptp(alpha) < _FLAT:
        return pixels
    ground = 255 if pixels.mean() < 128 else 0
    opacity = alpha.astype(np.float32) / 255
    return np.rint(pixels * opacity + ground * (1 - opacity)).astype(np.uint8)


def _sample_of(picture: NDArray[Any]) -> NDArray[Any]:
    step = math.ceil(math.sqrt(picture.shape[0] * picture.shape[1]) / _SAMPLES)
    return picture[::step, ::step]


def _is_usable(as_in_c: Pixels, sample: NDArray[Any], is_data: Mask) -> bool:
    if sample.min() < 0:  # C wraps these round to white
        return False
    if np.array_equal(sample, _sample_of(as_in_c).astype(np.int32) * 257):  # 8 bits that were widened lose nothing
        return True
    without_hot_pixels = np.atleast_3d(cv2.medianBlur(np.ascontiguousarray(as_in_c), 3))
    levels = _sample_of(without_hot_pixels)[_is_inside(is_data)]
    return bool(levels.size == 0 or (levels.max() >= _DARK and np.ptp(levels) >= _FLAT))


def _is_inside(is_data: Mask) -> Mask:
    """Leave out the pixels that touch a border, since the median there may be the border's value."""
    eroded = cv2.erode(is_data.astype(np.uint8), np.ones((3, 3), np.uint8))
    return np.atleast_3d(eroded).astype(bool)


def _range_of(values: NDArray[Any]) -> tuple[float, float]:
    """The values that become black and white."""
    low, high = np.quantile(values, [_OUTLIERS, 1 - _OUTLIERS], method="nearest")
    if low == high:  # a small object on a plain ground
        return float(values.min()), float(values.max())
    return float(low), float(high)


def _no_data_marks(sample: NDArray[Any]) -> list[float]:
    """The values by which a map or a scan marks where it has no data, such as -9999, 0 or 65535.

    A mark lies far outside the range of the rest. Unless it is far below 0 or is a small hole of zeros, it must also
    form a border, since it could otherwise be a plain ground or an overexposed object.
    """
    marks = []
    is_data = np.isfinite(sample)
    for extreme in (np.max, np.min):
        value = extreme(sample[is_data]) if is_data.any() else 0
        is_other = is_data & (sample != value)
        if not is_other.any():
            break
        low, high = _range_of(sample[is_other])
        is_far = max(low - float(value), float(value) - high) > 2.5 * (high - low) > 0
        is_a_hole = value < -999 or (value == 0 and np.mean(sample == 0) < 0.01)
        if is_far and (is_a_hole or _forms_a_border(sample == value, is_other)):
            marks.append(value)
            is_data = is_other
    return marks


def _forms_a_border(is_marked: Mask, is_other: Mask) -> bool:
    """Whether the marked pixels take a good part of the picture's edge, and leave one large region."""
    edge = np.concatenate([is_marked[0], is_marked[-1], is_marked[:, 0], is_marked[:, -1]])
    others = np.asarray(is_other.any(axis=2))
    _, regions = cv2.connectedComponents(others.astype(np.uint8))
    largest = np.bincount(regions[others]).max()
    return bool(edge.mean() >= 0.15 and largest >= max(0.25 * others.size, 0.95 * others.sum()))
