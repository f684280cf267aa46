"""The torch engine on CUDA. A batch goes up as uint8 in one copy and is resized there, and one copy comes back."""

from collections.abc import Sequence
from itertools import groupby, islice

import torch
from torch import Tensor

from ....base.types import Fit, Pixels
from ....media.resize import LETTERBOX_GREY, sampling
from ....network.network import Network
from ....ops.transfer import upload_together
from ...options import InferenceOptions
from .graphs import CudaGraphs
from .host import OwnHeadsEngine


class CudaEngine(OwnHeadsEngine):
    """It also resizes on the GPU, and replays the network as a CUDA graph."""

    batch = 16

    def __init__(self, network: Network, device: torch.device, options: InferenceOptions, compiled: bool) -> None:
        super().__init__(network, device, options, compiled)
        self._forward = CudaGraphs(self._forward, device, tunes=options.is_size_fixed)

    @torch.inference_mode()
    def prepare(self, pictures: Sequence[Pixels], fit: Fit) -> Tensor:
        """Each run of pictures of one size is resized at once."""
        runs = [list(run) for _, run in groupby(pictures, lambda pixels: pixels.shape)]
        plans = [sampling(run[0].shape, self.graph.size, fit) for run in runs]
        stacks = [
            stack
            for run, plan in zip(runs, plans, strict=True)
            for stack in (run, plan.rows.places, plan.rows.weights / 255, *plan.columns)
        ]
        sent = iter(upload_together(stacks, self.device))
        channels, height, width = self.graph.input_shape
        x = torch.full(
            (len(pictures), height, width, channels), LETTERBOX_GREY, dtype=torch.float32, device=self.device
        )
        for part, plan in zip(x.split([len(run) for run in runs]), plans, strict=True):
            part[:, plan.area[0], plan.area[1]] = _resized(*islice(sent, 5))
        return x.permute(0, 3, 1, 2)


def _resized(pixels: Tensor, rows: Tensor, down: Tensor, columns: Tensor, across: Tensor) -> Tensor:
    """What a `Sampling` does to a uint8 (N, H, W, C) batch, given the places and the weights of its taps."""
    between_rows = (pixels[:, rows] * down[..., None, None]).sum(1)
    resized = (between_rows[:, :, columns] * across[..., None]).sum(2)
    return torch.cat([resized[..., :3].flip(-1), resized[..., 3:]], dim=-1)  # from BGR to RGB
