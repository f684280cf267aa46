"""What Detector and Classifier share: opening a model, and feeding it frames in batches."""

import copy
from collections.abc import Iterable, Iterator, Sequence
from typing import Generic, TypeVar

import numpy as np
import torch
from torch import Tensor

from .._class_names import Names
from .._engines.choice import engine_class
from .._errors import DarknetError
from .._formats.files import StrPath
from .._formats.weights import Floats
from .._graph import Graph
from .._load import Device, network_on, pick_device
from .._media.pictures import CHANNEL_COUNTS, Frame, Picture, as_frame
from .._media.sources import OnError, Source, expand, frames, handing_errors_to
from .._media.video import Live
from .._model import as_model
from .._network import Network
from .._sections.base import Size

Result = TypeVar("Result")

_GPU_BATCH = 8


class Predictor(Generic[Result]):
    def __init__(
        self,
        model: StrPath | Network,
        weights: StrPath | None,
        names: Names | None,
        device: Device | None,
        size: Size | None,
        engine: str,
        precision: str,
    ) -> None:
        make_engine = engine_class(engine, precision)
        opened = as_model(model, weights, size)
        self._graph = opened.graph
        self._require_suitable(self._graph)
        self._device = pick_device(_device_of(model) if device is None and isinstance(model, Network) else device)
        network = network_on(model, opened, self._device)
        self._names = tuple(opened.names(names))
        self.engine = "torch"
        self._heads = [network._layers[head.index] for head in self._graph.heads]
        self._engine = make_engine(network)

    @property
    def names(self) -> list[str]:
        return list(self._names)

    def __call__(self, image: Picture) -> Result:
        """The result for a path, a PIL image, or a uint8 array that is grey, BGR or BGRA."""
        return self._predict([as_frame(image, self._graph.input_shape.channels)])[0]

    def stream(self, source: Source, batch: int | None = None, *, on_error: OnError | None = None) -> Iterator[Result]:
        """A result for each picture or frame of `source`, lazily and in order.

        An unreadable item raises, unless `on_error` is there to be handed the error.
        """
        if batch is not None and (not isinstance(batch, int) or batch < 1):
            raise DarknetError(f"batch must be a whole number from 1 up, not {batch!r}")
        return (result for group in self._batches(source, batch, on_error) for result in self._predict(group))

    def _require_suitable(self, graph: Graph) -> None:
        if (channels := graph.input_shape.channels) not in CHANNEL_COUNTS:
            raise DarknetError(f"{graph.file} takes {channels} channels, which no picture has; use darknet_py.load")

    def _fit(self, frame: Frame) -> Floats:
        """The frame at the network's size, as (H, W, C)."""
        raise NotImplementedError

    def _results(self, outputs: tuple[Tensor, ...], batch: Sequence[Frame]) -> list[Result]:
        raise NotImplementedError

    @torch.inference_mode()
    def _predict(self, batch: Sequence[Frame]) -> list[Result]:
        x = torch.from_numpy(np.stack([self._fit(frame) for frame in batch])).to(self._device)
        with torch.autocast(self._device.type, enabled=False):
            return self._results(self._engine(x.permute(0, 3, 1, 2)), batch)

    def _batches(self, source: Source, size: int | None, on_error: OnError | None) -> Iterable[list[Frame]]:
        batch: list[Frame] = []
        try:
            for frame, is_live in self._frames(source, on_error):
                batch.append(frame)
                if len(batch) >= (size or (1 if is_live or self._device.type == "cpu" else _GPU_BATCH)):
                    full, batch = batch, []
                    yield full
                else:  # it has to wait, and whoever made it may fill the same array again
                    batch[-1] = copy.deepcopy(frame)
        except DarknetError:
            if batch:
                yield batch
            raise
        if batch:
            yield batch

    def _frames(self, source: Source, on_error: OnError | None) -> Iterator[tuple[Frame, bool]]:
        for item in expand(source, on_error):
            with handing_errors_to(on_error):
                for frame in frames(item, self._graph.input_shape.channels):
                    yield frame, isinstance(item, Live)


def _device_of(network: Network) -> torch.device | None:
    return next((tensor.device for tensor in (*network.parameters(), *network.buffers())), None)


class NetworkOverflowError(DarknetError):
    pass


def require_finite(values: Floats, frame: Frame) -> None:
    if not np.isfinite(values).all():
        raise NetworkOverflowError(
            f"the network overflows on {frame.source or 'this picture'}: its weights are damaged, barely trained, "
            "or for another cfg"
        )
