"""The torch engine on CUDA. A batch goes up as uint8 in one copy and is resized there, and one copy comes back.

Replaying a forward pass as a CUDA graph, which launches all its kernels in one call.
"""

import threading
from collections.abc import Sequence
from itertools import groupby, islice
from typing import NamedTuple

import torch
from torch import Tensor

from ..base.errors import warn
from ..base.types import Fit, Pixels
from ..layers.backends import tuning_cudnn, upload_together
from ..media.resize import LETTERBOX_GREY, sampling
from ..network.devices import first_line
from ..network.network import Network
from .pytorch import Forward, OwnHeadsEngine
from .spec import InferenceOptions

# A process can capture only one graph at a time. cuDNN's tuning must wait too, since it frees memory and synchronises.
_capturing = threading.Lock()


class _Captured(NamedTuple):
    """A graph always reads and writes the tensors that it was captured with."""

    graph: torch.cuda.CUDAGraph
    x: Tensor
    outputs: tuple[Tensor, ...]


class CudaGraphs:
    """Wraps a forward pass, and captures a graph once a batch size comes a second time. If that fails, it runs eagerly.

    The graphs share one pool of memory, so a replay may write over another's outputs. That does no harm, since they
    take turns and their outputs are copied at once.
    """

    def __init__(self, forward: Forward, device: torch.device, tunes: bool) -> None:
        self._forward, self._device, self._tunes = forward, device, tunes
        self._lock, self._has_failed = threading.Lock(), False
        self._seen: set[int] = set()
        self._by_size: dict[int, _Captured] = {}
        self._stream = torch.cuda.Stream(device)  # memory is reused only within one stream
        self._last_replay = torch.cuda.Event()

    def __call__(self, x: Tensor) -> tuple[Tensor, ...]:
        with self._lock, torch.cuda.device(self._device):
            if len(x) not in self._by_size and not self._has_failed:
                with _capturing, tuning_cudnn(self._tunes):
                    if len(x) not in self._seen:
                        outputs = self._forward(x)
                        self._seen.add(len(x))
                        return outputs
                    self._try_to_capture(x)
            return self._forward(x) if self._has_failed else self._replay(x)

    def _replay(self, x: Tensor) -> tuple[Tensor, ...]:
        captured = self._by_size[len(x)]
        torch.cuda.current_stream().wait_event(self._last_replay)  # another thread may use another stream
        captured.x.copy_(x)
        captured.graph.replay()
        outputs = tuple(output.clone() for output in captured.outputs)
        self._last_replay.record()
        return outputs

    def _try_to_capture(self, x: Tensor) -> None:
        if len(x) > max(self._by_size, default=0):
            self._by_size.clear()  # a pool cannot join its blocks, so the largest batch starts it and the rest fit in
        try:
            self._by_size[len(x)] = self._capture(x.clone())
        except RuntimeError as error:
            if isinstance(error, torch.OutOfMemoryError) and len(x) > 1:
                raise  # the pipeline halves the batch, whose graph may fit
            self._has_failed = True
            self._by_size.clear()
            warn(f"the network runs without a CUDA graph, which is slower, as capturing failed: {first_line(error)}")

    def _capture(self, x: Tensor) -> _Captured:
        graph = torch.cuda.CUDAGraph()
        pool = next((other.graph.pool() for other in self._by_size.values()), None)
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):  # `graph` would not give the caller's stream back after a failure
            self._forward(x)  # libraries set themselves up for a stream and a thread on first use
            with torch.cuda.graph(graph, pool, stream=self._stream, capture_error_mode="thread_local"):
                return _Captured(graph, x, self._forward(x))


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
