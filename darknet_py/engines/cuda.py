"""What the torch engine does only on CUDA: it resizes pictures there, and replays the network as a CUDA graph."""

import threading
from collections.abc import Callable, Sequence
from itertools import groupby, islice
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..base.errors import warn
from ..base.types import Fit, Pixels
from ..layers.backends import tuning_cudnn, upload_together
from ..media.resize import LETTERBOX_GREY, sampling
from ..network.devices import first_line
from ..sections.spec import Shape

Forward = Callable[[Tensor], tuple[Tensor, ...]]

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
        self._forward = forward
        self._device = device
        self._tunes = tunes
        self._lock = threading.Lock()
        self._has_failed = False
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


@torch.inference_mode()
def fitted_on(device: torch.device, pictures: Sequence[Pixels], shape: Shape, fit: Fit) -> Tensor:
    """The input of a network of this shape. The pictures go up as uint8 in one copy, and are resized on the device."""
    channels, height, width = shape
    runs = [list(run) for _, run in groupby(pictures, lambda pixels: pixels.shape)]  # each is resized at once
    plans = [sampling(run[0].shape, (width, height), fit) for run in runs]
    stacks: list[Any] = []
    for run, plan in zip(runs, plans, strict=True):
        stacks += [run, plan.rows.places, plan.rows.weights / 255, *plan.columns]
    sent = iter(upload_together(stacks, device))
    x = torch.full((len(pictures), height, width, channels), LETTERBOX_GREY, dtype=torch.float32, device=device)
    for part, plan in zip(x.split([len(run) for run in runs]), plans, strict=True):
        part[:, plan.area[0], plan.area[1]] = _resized(*islice(sent, 5))
    return x.permute(0, 3, 1, 2)


def _resized(pixels: Tensor, rows: Tensor, down: Tensor, columns: Tensor, across: Tensor) -> Tensor:
    """What a `Sampling` does to a uint8 (N, H, W, C) batch, given the places and the weights of its taps."""
    between_rows = (pixels[:, rows] * down[..., None, None]).sum(1)
    resized = (between_rows[:, :, columns] * across[..., None]).sum(2)
    return torch.cat([resized[..., :3].flip(-1), resized[..., 3:]], dim=-1)  # from BGR to RGB
