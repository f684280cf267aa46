"""Darknet's ways of fitting a picture to a network, from uint8 (H, W, C) to float (H, W, C) in [0, 1]."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from .._formats.weights import Floats
from .._media.pictures import Pixels
from .._nms import Indices
from .._sections.base import Size

_LETTERBOX_GREY = 0.5


def stretch(pixels: Pixels, size: Size) -> Tensor:
    """Bilinear with corners aligned and no antialiasing, in C's float32 (resize_image)."""
    width, height = size
    above, below, weight_above, weight_below = _taps(pixels.shape[0], height)
    if pixels.shape[0] > 1:
        # C leaves out the lower neighbour on the last row. Where rounding puts that row just short of the
        # picture's last, it comes out almost black, and networks were scored with that.
        weight_below[-1] = 0
    rows = _weighted_rows(pixels, above, weight_above) + _weighted_rows(pixels, below, weight_below)
    resized = F.interpolate(rows.permute(2, 0, 1)[None], (height, width), mode="bilinear", align_corners=True)
    resized = resized[0].permute(1, 2, 0)
    resized[:, -1] = rows[:, -1]
    return resized


def letterbox(pixels: Pixels, size: Size) -> Tensor:
    width, height = _fitted_size((pixels.shape[1], pixels.shape[0]), size)
    left, top = (size[0] - width) // 2, (size[1] - height) // 2
    canvas = torch.full((size[1], size[0], pixels.shape[2]), _LETTERBOX_GREY, dtype=torch.float32)
    canvas[top : top + height, left : left + width] = stretch(pixels, (width, height))
    return canvas


def without_letterbox(boxes: Floats, picture: Size, size: Size) -> Floats:
    """Centres and sizes relative to a letterboxed input, as relative to the picture.

    C takes off the exact half margin, though it pasted the picture at a whole pixel (correct_yolo_boxes).
    """
    share = np.array(_fitted_size(picture, size), np.float32) / np.array(size, np.float32)
    return np.concatenate([(boxes[:, :2] - (1 - share) / 2) / share, boxes[:, 2:] / share], axis=1)


def centre_crop(pixels: Pixels, size: Size) -> Tensor:
    """The short side is scaled to the network's width, even if its height differs (predict_classifier)."""
    short = min(pixels.shape[:2])
    height, width = (side * size[0] // short for side in pixels.shape[:2])
    resized = stretch(pixels, (width, height))
    rows = (torch.arange(size[1]) + int((height - size[1]) / 2)).clamp(0, height - 1)
    left = (width - size[0]) // 2
    return resized[rows, left : left + size[0]]


def _fitted_size(picture: Size, size: Size) -> Size:
    if np.float32(size[0] / picture[0]) < np.float32(size[1] / picture[1]):
        return size[0], max(picture[1] * size[0] // picture[0], 1)
    return max(picture[0] * size[1] // picture[1], 1), size[1]


def _taps(old: int, new: int) -> tuple[Indices, Indices, Floats, Floats]:
    """For each new pixel along an axis: the old ones on either side of it, and their weights."""
    places = np.arange(new, dtype=np.float32) * np.float32((old - 1) / max(new - 1, 1))
    before = places.astype(np.intp)
    fraction = places - before.astype(np.float32)
    return before, np.minimum(before + 1, old - 1), 1 - fraction, fraction


def _weighted_rows(pixels: Pixels, rows: Indices, weights: Floats) -> Tensor:
    return torch.from_numpy(pixels[rows]).float().mul_(torch.from_numpy(weights / 255)[:, None, None])
