"""Augmented pictures with their classes, as C makes them (load_data_augment).

Each picture is randomly cropped, turned, flipped and recoloured. If the cfg asks for any of these mixes, half of the
samples combine several pictures by one of them:

- Mixup averages two pictures.
- CutMix pastes a rectangle of one picture over another.
- Mosaic cuts the input at a point, and fills the four tiles from four pictures.

The target is mixed likewise: each class counts by its picture's share of the pixels.
"""

import math
from dataclasses import dataclass
from typing import cast

import cv2
import numpy as np

from ...base.types import Pixels, Size
from ...data.labelled import LabelledPictures
from ...media.pictures import as_rgb, read_pixels, resized_by_opencv
from ...model.graph import Graph
from ..schedule import random_scale
from .colour import blended, blurred, recoloured
from .detection import Sample

_DEFAULT_BLUR = 15
_PICTURES_IN_MIX = {"none": 1, "mixup": 2, "cutmix": 2, "mosaic": 4}


@dataclass(frozen=True)
class ClassificationSamples:
    """Makes a classifier's training samples, one for each call."""

    graph: Graph
    dataset: LabelledPictures
    as_darknet: bool = False  # how pictures are read

    def __call__(self, size: Size, random: np.random.Generator, first: int | None = None) -> Sample:
        """Make a sample of this size. Its truth is (classes,), with each class's share of the picture.

        `first` is the index of the first picture to use, which is otherwise drawn like the rest.
        """
        net = self.graph.net
        is_on = {"mixup": net.has_mixup, "cutmix": net.has_cutmix, "mosaic": net.has_mosaic}
        mixes = [mix for mix in is_on if is_on[mix]]
        mix = str(random.choice(mixes)) if mixes and random.random() < 0.5 else "none"
        indices = random.integers(len(self.dataset), size=_PICTURES_IN_MIX[mix])
        indices[0] = indices[0] if first is None else first
        crops = [self._random_crop(self.dataset.pictures[index], size, random) for index in indices]
        if mix == "mixup":
            pixels, shares = blended(*crops), np.full(2, 0.5)
        else:
            owners = _owners(mix, size, random)
            pixels = crops[0] if mix == "none" else np.choose(owners[..., None], crops)
            shares = np.bincount(owners.ravel(), minlength=len(crops)) / owners.size
        if net.blur and random.random() < 0.25:
            pixels = blurred(pixels, _DEFAULT_BLUR if net.blur == 1 else net.blur)
        truth = np.bincount(self.dataset.rows[indices, 0].astype(int), shares, self.graph.classes)
        return Sample(pixels, truth.astype(np.float32), [self.dataset.pictures[index] for index in indices])

    def _random_crop(self, picture: str, size: Size, random: np.random.Generator) -> Pixels:
        """Load a picture and augment it on its own, giving RGB pixels of this size (random_augment_image).

        The picture is stretched by up to `aspect`, scaled so that its short side is between `min_crop` and `max_crop`,
        and turned by up to `angle` degrees. A square is then cut from a random place. One affine warp does all that.
        """
        net, side = self.graph.net, max(size)
        source = read_pixels(picture, self.graph.input_shape.channels, self.as_darknet)
        source_size = np.array(source.shape[1::-1])
        aspect = random_scale(random, net.aspect)
        least, most = sorted((net.min_crop or size[0], net.max_crop or 2 * size[0]))
        short_side = random.integers(least, most, endpoint=True)
        step = np.array([aspect, 1]) * min(source_size * (aspect, 1)) / short_side  # source pixels for each new one
        shift = random.uniform(-1, 1, 2) * ((source_size / step - side) / 2).clip(min=0)
        angle = math.radians(random.uniform(-1, 1) * net.angle)
        to_source = np.array([[math.cos(angle), -math.sin(angle)], [math.sin(angle), math.cos(angle)]]) * step
        matrix = np.column_stack([to_source, to_source @ (shift - side / 2) + source_size / 2])
        crop = cv2.warpAffine(source, matrix, (side, side), flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP)
        if net.flip and random.random() < 0.5:
            crop = cv2.flip(crop, 1)
        return recoloured(as_rgb(resized_by_opencv(cast(Pixels, crop), size)), net, random)


def _owners(mix: str, size: Size, random: np.random.Generator) -> np.ndarray:
    """For each pixel of the input, as (H, W), the index of the picture that it comes from."""
    owners = np.zeros(size[::-1], np.intp)
    input_size = np.array(size)
    if mix == "cutmix":
        width, height = (random.uniform(0.3, 0.8, 2) * input_size).astype(int)
        left, top = random.integers(input_size - (width, height))
        owners[top : top + height, left : left + width] = 1
    elif mix == "mosaic":
        column, row = (random.uniform(0.2, 0.8, 2) * input_size).astype(int)
        owners[:, column:] += 1
        owners[row:] += 2
    return owners
