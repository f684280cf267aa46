"""Augmentation: training samples for a detector or a classifier, as C's OpenCV build makes them.

Each picture is first cropped, flipped and recoloured at random. If the cfg asks for any of these mixes, half of the
samples then combine several such crops:

- Mixup averages two.
- CutMix, which is for classifiers, pastes a rectangle of one over another.
- Mosaic cuts the input at a point and fills the four tiles from four crops. That shows objects cut off and outside
  their usual context.

Within this module a label is a row of class, left, top, right and bottom, relative to the input. A pair of numbers is x
and y.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, repeat
from typing import NamedTuple, cast

import cv2
import numpy as np
from numpy.typing import NDArray

from ..base.boxes import as_xyxy, from_xyxy, labels_in_window
from ..base.limits import all_memory
from ..base.machine import allowed_cpus
from ..base.types import Floats, Pixels, Size
from ..data.dataset import LabelledPictures
from ..media.pictures import as_rgb, read_pixels, resized_by_opencv
from ..model.graph import Graph
from ..sections.net import NetOptions
from .schedule import random_scale

_LEVELS = np.arange(256)[:, None]
_BACKGROUND_BLUR = 17
_CORNERS = np.array([(0, 0), (1, 0), (0, 1), (1, 1)])  # the column and row of each of a mosaic's four tiles
_DEFAULT_BLUR = 15
_GREY = (127,) * 4
_KEPT_SCALE = 2  # times the input's size, which leaves room to zoom in
_MOST_KEPT_BYTES = 2e9
_PICTURES_IN_MIX = {"none": 1, "mixup": 2, "cutmix": 2, "mosaic": 4}

Margins = NDArray[np.int64]  # ((left, top), (right, bottom)): the pixels cut off, or added if negative


class Sample(NamedTuple):
    """One training example: uint8 (H, W, C) pixels, their truth, and the files that they were made from."""

    pixels: Pixels  # RGB
    truth: Floats
    pictures: list[str]


class _Crop(NamedTuple):
    """One augmented picture at the input's size with its labels (n, 5), before any mosaic or mixup."""

    pixels: Pixels
    labels: Floats
    picture: str
    borders: Margins  # what was added around the picture, in pixels of the input


@dataclass
class _FromPictures:
    """Decoding a photograph can cost more than learning it, so shrunk copies stay in memory if there is room."""

    graph: Graph
    dataset: LabelledPictures
    as_darknet: bool = False  # whether pictures are read as C reads them, and then none is shrunk

    def __post_init__(self) -> None:
        self._decoded: dict[int, Pixels] = {}
        self._bytes_left = min(all_memory() / allowed_cpus() / 4, _MOST_KEPT_BYTES)  # in each process that loads

    def _picture(self, index: int) -> Pixels:
        if index in self._decoded:
            return self._decoded[index]
        pixels = read_pixels(self.dataset.pictures[index], self.graph.input_shape.channels, self.as_darknet)
        size = np.array(pixels.shape[1::-1])
        scale = _KEPT_SCALE * (np.maximum(self.graph.size, self.graph.net.min_crop or 0) / size).max()
        if scale < 0.75 and not self.as_darknet:
            pixels = resized_by_opencv(pixels, tuple((scale * size).round().astype(int).tolist()))
        if self._bytes_left > pixels.nbytes:
            self._bytes_left -= pixels.nbytes
            self._decoded[index] = pixels
        return pixels


@dataclass
class DetectionSamples(_FromPictures):
    """Makes a detector's training samples, one for each call (load_data_detection).

    To crop a picture, jitter moves each of its edges in or out at random, and the window between them is stretched to
    the input's size. That one step shifts the objects, scales them and changes their proportions. A mix keeps the boxes
    of all its crops.
    """

    classification_share: float | None = None  # how often a class-only picture is drawn; None is as often as any other

    def __call__(self, size: Size, random: np.random.Generator, first: int | None = None) -> Sample:
        """Make a sample of this size, with at most the last head's `max` boxes.

        Its truth is (n, 5): the class, and the centre x, centre y, width and height relative to the input. A picture
        with a class and no box, as in YOLO9000's joint training, is never mixed and keeps its label unchanged.

        `first` is the index of the first picture to use, which is otherwise drawn like the rest.
        """
        net = self.graph.net
        is_mixed = random.random() < 0.5
        boxed, class_only = self._indices_by_kind
        share = len(class_only) / len(self.dataset) if self.classification_share is None else self.classification_share
        if first is not None:
            is_class_only = first in class_only
        else:
            is_class_only = len(class_only) > 0 and (len(boxed) == 0 or random.random() < share)
        if is_class_only:
            index = random.choice(class_only) if first is None else first
            crop = self._random_crop(index, size, random)
            return Sample(crop.pixels, self.dataset.labels(index), [crop.picture])
        indices = chain([] if first is None else [first], map(random.choice, repeat(boxed)))
        if is_mixed and net.has_mosaic:
            crops = [self._random_crop(next(indices), size, random, corner) for corner in _CORNERS]
            pixels, labels = self._mosaic(crops, size, random)
        elif is_mixed and net.has_mixup:
            crops = [self._random_crop(next(indices), size, random) for _ in range(2)]
            pixels = blended(crops[0].pixels, crops[1].pixels)
            labels = np.concatenate([crop.labels for crop in crops])
        else:
            crops = [self._random_crop(next(indices), size, random)]
            pixels = crops[0].pixels
            labels = crops[0].labels
        classes, xyxy = np.hsplit(labels[: self.graph.box_heads[-1].spec.max], [1])
        truth = np.hstack([classes, from_xyxy(xyxy)]).astype(np.float32)
        return Sample(np.atleast_3d(pixels), truth, [crop.picture for crop in crops])

    @cached_property
    def _indices_by_kind(self) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
        """The indices of the pictures for detection, and of those with a class and no box."""
        is_class_only = self.dataset.is_class_only & self.graph.box_heads[-1].spec.takes_class_only_labels
        return np.flatnonzero(~is_class_only), np.flatnonzero(is_class_only)

    def _random_crop(
        self, index: int, size: Size, random: np.random.Generator, corner: NDArray[np.int64] | None = None
    ) -> _Crop:
        """Load a picture and augment it on its own. `corner` is its tile, if it is for a mosaic."""
        net = self.graph.net
        source = self._picture(index)
        source_size = np.array(source.shape[1::-1])
        margins = self._random_margins(source_size, size, random)
        if corner is not None and random.random() < 0.5:  # the margins all move to the sides that face the cut
            margins = margins.sum(0) * np.stack([corner, 1 - corner])
        window = source_size - margins.sum(0)
        if (window <= 0).any() or (margins >= source_size).any():  # it missed the picture, so take all of that
            margins = np.zeros_like(margins)
            window = source_size

        classes, centres, sizes = np.hsplit(random.permutation(self.dataset.labels(index)), [1, 3])
        is_flipped = net.flip and random.random() < 0.5
        if is_flipped:
            centres = centres * (-1, 1) + (1, 0)
        low = ((centres - sizes / 2) * source_size - margins[0]) / window
        high = ((centres + sizes / 2) * source_size - margins[0]) / window
        labels = _visible(np.hstack([classes, low, high])[: self.graph.box_heads[-1].spec.max], size)

        pixels = recoloured(as_rgb(_cropped(source, margins, size, is_flipped)), net, random)
        if net.blur:
            pixels = _blurred_by_mode(pixels, labels, int(random.choice([0, 1, net.blur])))
        if net.gaussian_noise and random.random() < 0.5:
            pixels = noisy(pixels, net.gaussian_noise, random)
        # C scales the borders by the picture's size, not the window's (load_data_detection). With letter_box, which C
        # refuses in a mosaic, that would make them far too wide, so there the window's size is used.
        borders = (-margins).clip(min=0) * size // (window if net.letter_box else source_size)
        return _Crop(pixels, labels, self.dataset.pictures[index], borders)

    def _random_margins(self, source_size: NDArray[np.int64], size: Size, random: np.random.Generator) -> Margins:
        """Draw how far each edge of the picture moves inward, in its own pixels.

        `jitter` moves each edge on its own, by up to that share of the picture's size. `resize` adds a zoom, in or out
        by up to that factor; below 1 it only zooms out.
        """
        head = self.graph.box_heads[-1].spec
        margins = np.trunc(random.uniform(-1, 1, (2, 2)) * np.trunc(source_size * head.jitter))
        zoom = max(head.resize, 1 / head.resize)
        least = (1 - zoom) / 2
        most = (1 - 1 / zoom) / 2 if head.resize > 1 else 0
        margins += np.trunc(random.uniform(least, most, (2, 1)) * source_size)
        if self.graph.net.letter_box:  # the crop widens to the input's proportions
            margins -= ((source_size / size).max() * np.array(size) - source_size) / 2
        return cast(Margins, margins.astype(np.int64))

    def _mosaic(self, crops: list[_Crop], size: Size, random: np.random.Generator) -> tuple[Pixels, Floats]:
        """Cut the input at a random point into four tiles, and fill each from one crop. Give the pixels and labels.

        No crop is shrunk: the top left tile shows the bottom right part of its crop, and so on. A box is clipped to its
        tile with `mosaic_bound` or `letter_box`, and otherwise only to the input (blend_truth_mosaic).
        """
        canvas = np.empty_like(crops[0].pixels)
        input_size = np.array(size)
        labels = []
        cut = random.integers((0.2 * input_size).astype(int), (0.8 * input_size).astype(int), endpoint=True)
        for crop, corner in zip(crops, _CORNERS, strict=True):
            start, end = np.where(corner, cut, 0), np.where(corner, input_size, cut)  # of the tile
            # The crop slides until its corner is at the cut, and further to hide the borders added on that side.
            before, after = np.minimum(crop.borders, [cut, input_size - cut])
            shift = np.where(corner, cut - before, cut - input_size + after)
            canvas[_area(start, end)] = crop.pixels[_area(start - shift, end - shift)]
            boxes = crop.labels[:, 1:] + np.tile(shift / input_size, 2)
            if self.graph.net.mosaic_bound or self.graph.net.letter_box:
                boxes = boxes.clip(np.tile(start / input_size, 2), np.tile(end / input_size, 2))
            labels.append(_visible(np.hstack([crop.labels[:, :1], boxes]), size))
        return canvas, np.concatenate(labels)


@dataclass
class WindowSamples(DetectionSamples):
    """Makes samples that are windows on pictures of the graph's size. This is ours, for the option `crop`.

    A convolutional network learns from a part of a picture just what it would learn there from the whole. Half of the
    windows show a chosen object, since small objects would otherwise be rare.
    """

    def _random_crop(
        self, index: int, size: Size, random: np.random.Generator, corner: NDArray[np.int64] | None = None
    ) -> _Crop:
        """The window zooms by up to the head's `resize`, and each of its sides by up to `jitter` more."""
        net = self.graph.net
        head = self.graph.box_heads[-1].spec
        centre = random.random(2)
        spread = 0.0
        if size != self.graph.size and len(self._chances) and random.random() < 0.5:
            row = np.searchsorted(self._chances, random.random() * self._chances[-1])
            index = int(np.searchsorted(self.dataset.ends, row, "right")) - 1
            centre[:] = self.dataset.rows[row, 1:3]
            spread = 0.45
        source = self._picture(index)
        source_size = np.array(source.shape[1::-1])
        zoom = head.resize ** random.uniform(-1, 1) * (1 + head.jitter) ** random.uniform(-1, 1, 2)
        window = size / (self._fitted(source_size) * zoom)  # relative to the picture, as `start` is
        start = centre + (random.uniform(-spread, spread, 2) - 0.5) * window
        start = start.clip(np.minimum(1 - window, 0), np.maximum(1 - window, 0))

        step = window * source_size / size  # the source's pixels for each new one
        matrix = np.column_stack([np.diag(step), start * source_size + step / 2 - 0.5])
        flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
        pixels = cast(Pixels, np.atleast_3d(cv2.warpAffine(source, matrix, size, flags=flags, borderValue=_GREY)))
        labels = labels_in_window(self.dataset.labels(index), start, window)
        if net.flip and random.random() < 0.5:
            pixels = np.ascontiguousarray(pixels[:, ::-1])
            labels[:, 1] = 1 - labels[:, 1]
        labels[:, 1:] = as_xyxy(labels[:, 1:])
        pixels = recoloured(as_rgb(pixels), net, random)
        return _Crop(pixels, labels, self.dataset.pictures[index], np.zeros((2, 2), np.int64))

    @cached_property
    def _chances(self) -> NDArray[np.float64]:
        """Each box's chance to be chosen, summed up. Those of rare classes are chosen more often."""
        classes = self.dataset.rows[:, 0].astype(int)
        return np.cumsum(np.bincount(classes)[classes] ** -0.5)

    def _fitted(self, source_size: NDArray[np.int64]) -> NDArray[np.float64]:
        """The size that a picture has at the network's input."""
        scales = self.graph.size / source_size
        return cast(NDArray[np.float64], source_size * (scales.min() if self.graph.net.letter_box else scales))


def turned(samples: Callable[[Size, np.random.Generator], Sample], size: Size, random: np.random.Generator) -> Sample:
    """A sample that is turned by a random number of quarters. With the cfg's `flip`, that gives all eight ways up."""
    quarters = int(random.integers(4))
    pixels, truth, pictures = samples(size[::-1] if quarters % 2 else size, random)
    for _ in range(quarters if truth.ndim == 2 else 0):  # counterclockwise, as the pixels are turned
        label, x, y, width, height = truth.T
        truth = np.column_stack([label, y, np.where(width > 0, 1 - x, 0), height, width])
    return Sample(np.rot90(pixels, quarters), truth, pictures)


@dataclass
class ClassificationSamples(_FromPictures):
    """Makes a classifier's training samples, one for each call (load_data_augment).

    In a mix, each class counts by its picture's share of the pixels.
    """

    def __call__(self, size: Size, random: np.random.Generator, first: int | None = None) -> Sample:
        """Make a sample of this size. Its truth is (classes,), with each class's share of the picture.

        `first` is the index of the first picture to use, which is otherwise drawn like the rest.
        """
        net = self.graph.net
        is_on = {"mixup": net.has_mixup, "cutmix": net.has_cutmix, "mosaic": net.has_mosaic}
        mixes = [mix for mix in is_on if is_on[mix]]
        mix = str(random.choice(mixes)) if mixes and random.random() < 0.5 else "none"
        indices = random.integers(len(self.dataset), size=_PICTURES_IN_MIX[mix])
        if first is not None:
            indices[0] = first
        crops = [self._random_crop(index, size, random) for index in indices]
        if mix == "mixup":
            pixels = blended(*crops)
            shares = np.full(2, 0.5)
        else:
            owners = _owners(mix, size, random)
            pixels = crops[0] if mix == "none" else np.choose(owners[..., None], crops)
            shares = np.bincount(owners.ravel(), minlength=len(crops)) / owners.size
        if net.blur and random.random() < 0.25:
            pixels = blurred(pixels, _DEFAULT_BLUR if net.blur == 1 else net.blur)
        truth = np.bincount(self.dataset.rows[indices, 0].astype(int), shares, self.graph.classes)
        return Sample(pixels, truth.astype(np.float32), [self.dataset.pictures[index] for index in indices])

    def _random_crop(self, index: int, size: Size, random: np.random.Generator) -> Pixels:
        """Load a picture and augment it on its own, giving RGB pixels of this size (random_augment_image).

        The picture is stretched by up to `aspect`, scaled so that its short side is between `min_crop` and `max_crop`,
        and turned by up to `angle` degrees. A square is then cut from a random place. One affine warp does all that.
        """
        net = self.graph.net
        side = max(size)
        source = self._picture(index)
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


def _cropped(source: Pixels, margins: Margins, size: Size, is_flipped: bool) -> Pixels:
    """Cut out the window that the margins leave, stretch it to `size`, and mirror it if asked.

    The margins are those of the mirrored picture. Where the window overhangs the picture, it takes the mean colour.
    """
    (left, top), (right, bottom) = margins.tolist()
    if is_flipped:
        left, right = right, left
    inside = source[max(top, 0) : len(source) - max(bottom, 0), max(left, 0) : source.shape[1] - max(right, 0)]
    above, below, before, after = (max(-margin, 0) for margin in (top, bottom, left, right))
    window = cv2.copyMakeBorder(inside, above, below, before, after, cv2.BORDER_CONSTANT, value=cv2.mean(source))
    resized = cv2.resize(window, size)
    return cast(Pixels, np.atleast_3d(cv2.flip(resized, 1) if is_flipped else resized))


def _visible(labels: Floats, size: Size) -> Floats:
    """Clip the boxes to the input in place, and drop those left with a side of less than a pixel.

    As in C, a box stays however little of its object shows (fill_truth_detection).
    """
    labels[:, 1:] = labels[:, 1:].clip(0, 1)
    return labels[((labels[:, 3:] - labels[:, 1:3]) * size >= 1).all(1)]


def _area(start: NDArray[np.int64], end: NDArray[np.int64]) -> tuple[slice, slice]:
    """The rows and columns from the point `start` up to the point `end`, as an index into pixels."""
    return slice(start[1], end[1]), slice(start[0], end[0])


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


def recoloured(rgb: Pixels, net: NetOptions, random: np.random.Generator) -> Pixels:
    """Change the colours of uint8 (H, W, C) pixels at random in HSV, to imitate other lighting and cameras.

    The hue shifts by up to `net.hue` of the colour circle. Saturation and value are multiplied or divided by up to
    `net.saturation` and `net.exposure`. As in C this is done in 8 bits, and a hue stops at 0 and does not wrap round
    (image_data_augmentation).
    """
    hue = random.uniform(-1, 1) * net.hue
    gains = [1, random_scale(random, net.saturation), random_scale(random, net.exposure)]
    if not hue and gains == [1, 1, 1]:
        return rgb
    table = (_LEVELS * gains + [179 * hue, 0, 0]).round().clip(0, 255).astype(np.uint8)
    if rgb.shape[2] == 1:
        return table[rgb, 2]
    shifted = cv2.cvtColor(cv2.LUT(cv2.cvtColor(rgb, cv2.COLOR_RGB2HSV), table[None]), cv2.COLOR_HSV2RGB)
    return cast(Pixels, shifted if rgb.shape[2] == 3 else np.dstack([shifted, rgb[..., 3]]))


def blurred(pixels: Pixels, size: int) -> Pixels:
    """Apply a Gaussian blur whose kernel is `size` pixels wide, rounded up to an odd number."""
    odd = size // 2 * 2 + 1
    return cast(Pixels, cv2.GaussianBlur(pixels, (odd, odd), 0).reshape(pixels.shape))


def _blurred_by_mode(pixels: Pixels, labels: Floats, blur: int) -> Pixels:
    """Blur nothing if `blur` is 0, only what is outside the boxes if it is 1, and otherwise everything.

    In the last case `blur` is the kernel's size, which is capped at an eighth of the shortest side of any box.
    """
    boxes = (labels[:, 1:] * (pixels.shape[1::-1] * 2)).astype(int)
    if blur > 1:
        blur = min(blur, int((boxes[:, 2:] - boxes[:, :2]).min()) // 8 if len(boxes) else 0)
    if blur != 1:
        return blurred(pixels, blur) if blur > 0 else pixels
    background = blurred(pixels, _BACKGROUND_BLUR)
    for box in boxes:
        background[_area(box[:2], box[2:])] = pixels[_area(box[:2], box[2:])]
    return background


def noisy(pixels: Pixels, spread: int, random: np.random.Generator) -> Pixels:
    """Add Gaussian noise with the standard deviation `spread`. C's noise is unsigned, so it only brightens."""
    noise = random.standard_normal(pixels.shape, np.float32).clip(min=0) * min(spread, 127)
    return (pixels + noise).round().clip(max=255).astype(np.uint8)


def blended(first: Pixels, second: Pixels) -> Pixels:
    """Average two pictures, for mixup."""
    return cast(Pixels, cv2.addWeighted(first, 0.5, second, 0.5, 0).reshape(first.shape))
