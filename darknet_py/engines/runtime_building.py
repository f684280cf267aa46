"""Building a network for a runtime, and checking the result before it is used or cached."""

from collections.abc import Sequence

import numpy as np
import torch

from ..base.errors import DarknetError, UnsuitedError
from ..base.limits import SMALLER_SIZE, explaining_lack_of_memory
from ..base.types import Floats
from ..conversion.program import TOLERANCES, Body, Decoder, trial_input
from ..conversion.tracing import quick_onnx
from ..model.model import Model
from ..network.load import build
from .runtime_engine import RuntimeEngine
from .runtimes import RuntimeSpec


def build_and_check(
    runtime: RuntimeSpec, model: Model, precision: str, calibration: Sequence[Floats]
) -> tuple[RuntimeEngine, bytes]:
    """The engine, and its built model for the cache. In float32 it must match torch on a seeded picture."""
    x = np.ascontiguousarray(trial_input(model.graph, 1, model.graph.size).transpose(0, 2, 3, 1))
    try:
        with explaining_lack_of_memory(model.graph.at_its_size, SMALLER_SIZE):
            onnx, received, expected = _exported(model, torch.from_numpy(x))
            built = runtime.build(onnx, precision, calibration)
            del onnx  # a large network is in memory often enough
            engine = RuntimeEngine(runtime, model.graph, precision, built)
            # In a lower precision the network's numbers differ, so only the decoding can be checked.
            decoded = engine.decode(engine.forward(x) if precision == "fp32" else [received])
    except DarknetError:
        raise
    except Exception as error:  # ONNX Runtime's errors share no narrower base
        raise UnsuitedError(f"{runtime.name} cannot run this network: {' '.join(str(error).split())[:300]}") from error
    tolerance = TOLERANCES["fp32"]
    for ours, theirs in zip(expected, decoded, strict=True):
        if not np.allclose(theirs, ours, tolerance, tolerance, equal_nan=True):
            raise UnsuitedError(f"{runtime.name} gives other numbers than torch for this network")
    return engine, built


@torch.no_grad()
def _exported(model: Model, x: torch.Tensor) -> tuple[bytes, list[Floats], list[Floats]]:
    """The ONNX file of the network up to its heads, and for `x` what they receive in torch and decode."""
    network = build(model)
    body, decoder = Body(network), Decoder(network)
    del network
    received = body(x)
    return quick_onnx(body, (x,)), [part.numpy() for part in received], [part.numpy() for part in decoder(*received)]
