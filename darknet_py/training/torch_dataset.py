"""The public `Dataset`, for people who write their own training loop."""

import os
from collections import Counter
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.utils import data as torch_data

from ..base.errors import DarknetError, Report
from ..data.dataset import open_dataset
from ..data.splits import read_training
from ..formats.files import StrPath
from ..model.model import open_model
from ..network.in_memory import unwrapped
from ..network.resolve import ModelArgument
from .loader import Samples
from .task import samples_of


class Dataset(torch_data.Dataset[tuple[Tensor, Tensor]]):
    """The training pictures of a .data file, at a model's size and with its cfg's augmentation.

    Item i is made from picture i, joined with others if the cfg has mosaic or mixup. It is the (C, H, W) input and its
    truth, and is augmented differently each time that it is taken.
    """

    def __init__(self, data: StrPath, model: ModelArgument, seed: int = 0, *, pixels: str = "auto") -> None:
        if not isinstance(seed, int | np.integer) or seed < 0:
            raise DarknetError(f"seed must be a whole number from 0 up, not {seed!r}")
        graph = open_model(model, None).graph if isinstance(model, str | os.PathLike) else unwrapped(model).graph
        if not graph.heads:
            raise DarknetError(f"{graph.file} has no head, so it takes no labels")
        graph.require("training")
        dataset = open_dataset(data, Report(), model)
        dataset.pixels = pixels
        self._samples: Samples = samples_of(dataset, graph, read_training(dataset, graph))
        dataset.report.raise_or_warn()
        self._seed: int = seed
        self._visits: Counter[int] = Counter()

    def __len__(self) -> int:
        return len(self._samples.dataset)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        """A DataLoader's workers get a new copy of the counts for each epoch, but also a new seed from torch."""
        index, worker = range(len(self))[index], torch_data.get_worker_info()
        random = np.random.default_rng([self._seed, index, self._visits[index], worker.seed if worker else 0])
        self._visits[index] += 1
        sample = self._samples(self._samples.graph.size, random, index)
        return torch.from_numpy(sample.pixels.transpose(2, 0, 1) / np.float32(255)), torch.from_numpy(sample.truth)

    @staticmethod
    def collate(items: Sequence[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
        """Join items into the `x` that a network takes and the `truth` that its `loss` takes."""
        inputs, truths = zip(*items, strict=True)
        if truths[0].dim() == 1:  # a classifier's
            return torch.stack(inputs), torch.stack(truths)
        numbered = [torch.nn.functional.pad(rows, (1, 0), value=number) for number, rows in enumerate(truths)]
        return torch.stack(inputs), torch.cat(numbered)
