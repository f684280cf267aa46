"""Replaying a forward pass as a CUDA graph, which launches all its kernels in one call."""

import threading
from typing import NamedTuple

import torch
from torch import Tensor

from ....base.errors import warn
from ....network.devices import first_line
from ....ops.tuning import tuning_cudnn
from .body import Forward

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
