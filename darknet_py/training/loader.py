"""Mini-batches of augmented pictures, as a torch.utils.data Dataset."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from ..base.errors import DarknetError
from ..base.types import Floats, Pixels, Size
from ..formats.outputs import require_not_input
from ..media.drawing import draw_boxes
from ..media.pictures import as_rgb, with_channels, write_picture
from ..ops.transfer import upload
from .augmentation.classification import ClassificationSamples
from .augmentation.detection import DetectionSamples, Sample
from .schedule import RandomStream, SizeSchedule, random_for

Samples = DetectionSamples | ClassificationSamples

_MOST_PICTURES = 2**32  # in a dynamic mini-batch, so that no two share a picture's number


class MiniBatch(NamedTuple):
    """The pictures of one forward pass. `number` counts mini-batches from iteration 0, and `pictures` are the files.

    A detector's `truth` is (boxes, 6): the picture's index in the mini-batch, the class, and the centre x, centre y,
    width and height relative to the input. A classifier's is (N, classes), with each class's share of the picture.
    """

    number: int
    pixels: Tensor  # uint8 (N, H, W, C)
    truth: Tensor
    pictures: list[str]

    @classmethod
    def of(cls, number: int, samples: Sequence[Sample]) -> "MiniBatch":
        pixels = np.stack([sample.pixels for sample in samples])
        if samples[0].truth.ndim == 2:  # a detector's boxes, each of which gets its picture's index
            truth = np.concatenate([np.insert(sample.truth, 0, at, axis=1) for at, sample in enumerate(samples)])
        else:
            truth = np.stack([sample.truth for sample in samples])
        pictures = [picture for sample in samples for picture in sample.pictures]
        return cls(number, torch.from_numpy(pixels), torch.from_numpy(truth), pictures)

    def by_picture(self, has_boxes: bool) -> Iterator[tuple[Pixels, Floats]]:
        """Each picture's pixels and truth, as its `Sample` had them."""
        truth = self.truth.numpy()
        for index, pixels in enumerate(self.pixels.numpy()):
            yield pixels, truth[truth[:, 0] == index, 1:] if has_boxes else truth[index]

    def input(self, device: torch.device) -> Tensor:
        """The network's input: RGB in [0, 1], as (N, C, H, W)."""
        return upload(self.pixels, device).permute(0, 3, 1, 2).float().div_(255)


@dataclass(frozen=True)
class MiniBatches(Dataset[MiniBatch | DarknetError]):
    """All the mini-batches of a run, by number. Each is the same whichever process makes it.

    Pictures are drawn with replacement, as in C.
    """

    samples: Samples
    sizes: SizeSchedule

    def __getitem__(self, number: int) -> MiniBatch | DarknetError:
        try:
            return self.at(number)
        except DarknetError as error:  # raised here, it would reach the user wrapped in a traceback
            return error

    def at(self, number: int) -> MiniBatch:
        return MiniBatch.of(number, self._samples(number))

    def at_the_cfgs_size(self, number: int) -> MiniBatch:
        """A mini-batch at the size that the model will detect at, whichever one multi-scale training would take."""
        return MiniBatch.of(number, self._samples(number, self.sizes.graph.size))

    def draw(self, mini_batches: Iterable[MiniBatch], names: Sequence[str], folder: Path) -> None:
        """Write the augmented pictures of these mini-batches into `folder`, with their labels drawn on them."""
        heads = self.sizes.graph.box_heads
        class_map = heads[-1].spec.map if heads else None
        pictures = (pair for each in mini_batches for pair in each.by_picture(has_boxes=bool(heads)))
        for index, (pixels, rows) in enumerate(pictures):
            image = as_rgb(with_channels(pixels, 3))
            if rows.ndim == 1:  # a classifier's classes are drawn as empty boxes, which show only the name
                rows = np.array([(label, 0, 0, 0, 0) for label in np.flatnonzero(rows)], np.float32)
            classes, centres, sizes = np.hsplit(rows, [1, 3])
            xyxy = np.hstack([centres - sizes / 2, centres + sizes / 2]) * (image.shape[1::-1] * 2)
            ids = [
                class_map.classes[int(label)] if class_map and size.any() else int(label)
                for [label], size in zip(classes, sizes, strict=True)
            ]
            drawn = draw_boxes(image, xyxy.clip(min=0), ids, [names[class_id] for class_id in ids])
            require_not_input(path := folder / f"aug_{index:03}.jpg", [], "--show-images")
            write_picture(path, drawn)

    def _samples(self, number: int, size: Size | None = None) -> list[Sample]:
        net = self.sizes.graph.net
        iteration = number // net.subdivisions
        size, count = (size, net.mini_batch) if size else (self.sizes.at(iteration), self.sizes.mini_batch(iteration))
        first = number * (_MOST_PICTURES if net.dynamic_minibatch else net.mini_batch)
        pictures = range(first, first + count)
        return [self.samples(size, random_for(self.sizes.seed, RandomStream.PICTURE, picture)) for picture in pictures]
