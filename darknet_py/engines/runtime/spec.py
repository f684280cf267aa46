"""An engine that exports the network to ONNX, has a runtime build that, and keeps the result in the cache."""

import hashlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from ...base.extras import quietly_import
from ...base.types import Floats
from ...formats import cache
from ...model.model import Model
from ..options import InferenceOptions
from ..spec import EngineSpec

if TYPE_CHECKING:
    from ..engine import Engine

Session = Callable[[Sequence[Floats]], list[Floats]]  # runs one built model, from its inputs to its outputs


class RuntimeSpec(EngineSpec):
    """A subclass gives `build` and `open`. torch is needed only to export a model that is not in the cache."""

    def build(self, onnx: bytes, precision: str, calibration: Sequence[Floats]) -> bytes:
        """From an ONNX file to what `open` takes, and the cache keeps."""
        raise NotImplementedError

    def open(self, built: bytes, precision: str, threads: int) -> Session:
        raise NotImplementedError

    def identity(self, precision: str) -> str:
        """What a built model depends on besides the network. Raises if this machine lacks the precision."""
        return str(quietly_import(self.name).__version__)  # not its distribution's, which may be onnxruntime-gpu

    def suits_auto(self, model: Model, options: InferenceOptions) -> bool:
        """A network in memory has no file to be cached by, so it would be built anew every time."""
        return model.weights.content is not None or options.precision == "int8"

    def start(self, model: Model, options: InferenceOptions) -> "Engine":
        from ...media.calibration import calibration_inputs
        from .engine import RuntimeEngine

        graph, precision, calibration = model.graph, options.precision, []
        if options.calibrate is not None:
            fit = graph.fit(options.letterbox)
            calibration = calibration_inputs(options.calibrate, graph.input_shape, fit, options.as_darknet)
        key = self._cache_key(model, precision, calibration)
        identity = self.identity(precision).encode()
        if key and (parts := cache.fetch(key)) and parts[0] == identity:
            with suppress(Exception):  # ONNX Runtime's errors share no narrower base. A refused entry is built again
                return RuntimeEngine(self, graph, precision, parts[1])

        from .building import build_and_check

        engine, built = build_and_check(self, model, precision, calibration)
        if key:
            cache.store(key, [identity, built])
        return engine

    def _cache_key(self, model: Model, precision: str, calibration: Sequence[Floats]) -> str | None:
        if (content := model.weights.content) is None:
            return None
        graph, pictures = model.graph, [hashlib.sha256(x.tobytes()).digest() for x in calibration]
        return cache.cache_key(self.name, precision, graph.cfg_text(), graph.source.linked, content.sha256, pictures)
