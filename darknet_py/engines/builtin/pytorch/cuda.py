"""The torch engine on CUDA. A batch goes up as uint8 in one copy and is resized there, and one copy comes back."""

import threading
from collections.abc import Sequence
from itertools import groupby, islice

import torch
from torch import Tensor

from ....base.types import Fit, Pixels
from ....media.resize import LETTERBOX_GREY, sampling
from ....network.network import Network
from ....ops.transfer import upload_together
from ...options import InferenceOptions
from .body import Forward
from .host import OwnHeadsEngine


class CudaEngine(OwnHeadsEngine):
    """It also resizes on the GPU, and replays the network as a CUDA graph."""

    batch = 16

    def __init__(self, network: Network, device: torch.device, options: InferenceOptions, compiled: bool) -> None:
        super().__init__(network, device, options, compiled)
        self._forward = _CudaGraphs(self._forward, device)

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


class _CudaGraphs:
    """Wraps a forward pass, and records it as a CUDA graph once a batch size comes a second time.

    Replaying the graph launches all the kernels in one call. It always reads and writes the tensors that it was
    recorded with, so the input is copied in and the outputs are copied out.
    """

    def __init__(self, forward: Forward, device: torch.device) -> None:
        self._forward, self._device, self._lock = forward, device, threading.Lock()
        self._seen: set[int] = set()
        self._graphs: dict[int, tuple[torch.cuda.CUDAGraph, Tensor, tuple[Tensor, ...]]] = {}

    def __call__(self, x: Tensor) -> tuple[Tensor, ...]:
        with self._lock, torch.cuda.device(self._device):
            if len(x) not in self._seen:
                self._seen.add(len(x))
                return self._forward(x)
            if len(x) not in self._graphs:
                self._graphs[len(x)] = self._capture(x.clone())
            graph, static_input, outputs = self._graphs[len(x)]
            static_input.copy_(x)
            graph.replay()
            return tuple(output.clone() for output in outputs)  # the next replay writes over them

    def _capture(self, static_input: Tensor) -> tuple[torch.cuda.CUDAGraph, Tensor, tuple[Tensor, ...]]:
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):  # libraries set themselves up for a stream on first use
            self._forward(static_input)
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            outputs = self._forward(static_input)
        return graph, static_input, outputs
