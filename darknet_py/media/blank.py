"""Pictures that C Darknet reads as nearly blank, and how a viewer shows them.

C keeps the top 8 bits of each value and drops the alpha channel (load_image_mat). That leaves little of a 12-bit or a
thermal picture, and nothing of a black drawing on a transparent ground. Wherever C's picture is usable, it is kept.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..base.types import Pixels

_DARK = 64  # 14-bit values in a 16-bit file stay below this once they are cut to their top 8 bits
_FLAT = 32  # a picture that spans fewer of the 256 levels is nearly blank
_OUTLIERS = 0.001  # the share of values at each end that may be a sensor's hot or dead pixels
_SAMPLES = 500  # a picture's range is judged on about this many rows and columns
_NO_DATA = -9999  # maps mark their borders with this, or with 0, NaN or the least or greatest value of their type


def to_8_bits(stored: NDArray[Any], as_in_c: Pixels | None) -> Pixels:
    """An 8-bit picture of deeper values. It is `as_in_c` where that is usable, and otherwise their range is stretched.

    `as_in_c` is None where C cannot read the picture.
    """
    step = math.ceil(math.sqrt(stored.shape[0] * stored.shape[1]) / _SAMPLES)
    sample = stored[::step, ::step]
    is_data = _is_data(sample)
    if not is_data.any():  # nothing but black and white
        is_data = np.isfinite(sample)
    values = sample[is_data]
    if as_in_c is not None and _is_usable(as_in_c[::step, ::step][is_data], values):
        return as_in_c
    low, high = _range_to_show(values, has_zeros=bool(np.any(sample == 0)))
    shown = np.clip(np.nan_to_num(stored.astype(np.float32), nan=low), low, high)
    border = np.concatenate([stored[0], stored[-1], stored[:, 0], stored[:, -1]])
    marks = np.unique(border[~_is_data(border)])
    shown[np.isin(stored, marks[marks != 0])] = np.median(values) if values.size else low
    return np.rint((shown - low) * (255 / (high - low))).astype(np.uint8)


def is_flat(pixels: Pixels) -> bool:
    """Whether a picture is of nearly one colour."""
    if np.any(np.ptp(pixels[::16, ::16], axis=(0, 1)) >= _FLAT):  # a glance settles it for most pictures
        return False
    return bool(np.all(np.ptp(pixels, axis=(0, 1)) < _FLAT))


def on_a_plain_ground(pixels: Pixels, alpha: Pixels) -> Pixels:
    """A picture of one colour, laid through its alpha channel over white, or over black if the colour is light."""
    if is_flat(alpha):
        return pixels
    ground = 255 if pixels.mean() < 128 else 0
    opacity = alpha.astype(np.float32) / 255
    return np.rint(pixels * opacity + ground * (1 - opacity)).astype(np.uint8)


def _is_data(values: NDArray[Any]) -> NDArray[np.bool_]:
    limits = np.finfo(values.dtype) if values.dtype.kind == "f" else np.iinfo(values.dtype)
    return (values > limits.min) & (values < limits.max) & (values != 0) & (values != _NO_DATA)


def _is_usable(as_in_c: Pixels, stored: NDArray[Any]) -> bool:
    if stored.min() < 0:  # C wraps these round to white
        return False
    if np.array_equal(stored, as_in_c.astype(np.int32) * 257):  # 8 bits that were widened, so C loses nothing
        return True
    low, high = np.quantile(as_in_c, [_OUTLIERS, 1 - _OUTLIERS])
    return bool(high >= _DARK and high - low >= _FLAT)


def _range_to_show(values: NDArray[Any], has_zeros: bool) -> tuple[float, float]:
    """The values that become black and white."""
    if not values.size:
        return 0, 1
    low, high = map(float, np.quantile(values.astype(np.float64), [_OUTLIERS, 1 - _OUTLIERS], method="nearest"))
    if low == high:  # a small object on a plain ground
        low, high = float(values.min()), float(values.max())
    is_zero_black = low == high or low < 4 * (high - low)  # far below the rest, it marks a border
    if has_zeros and is_zero_black:
        low = min(low, 0)
    return (low, high) if low < high else (low - 1, high + 1)
