"""The engines that run in PyTorch: `torch`, one layer at a time, and `compile`, through torch.compile."""

from typing import TYPE_CHECKING

from ....model.model import Model
from ...options import InferenceOptions
from ...spec import EngineSpec

if TYPE_CHECKING:
    from ...engine import Engine


class Torch(EngineSpec):
    """Runs the layers eagerly. It takes every network, so it is what `auto` falls back on."""

    name = "torch"
    devices = ("cpu", "cuda", "mps")
    precisions = ("fp32", "tf32", "fp16", "bf16")
    supports_state = True
    priority = 10

    def start(self, model: Model, options: InferenceOptions) -> "Engine":
        return _start(model, options, compiled=False)


class Compile(EngineSpec):
    """Runs the network through torch.compile. That takes minutes to start, so `auto` never chooses it."""

    name = "compile"
    devices = Torch.devices
    precisions = Torch.precisions

    def start(self, model: Model, options: InferenceOptions) -> "Engine":
        return _start(model, options, compiled=True)


def _start(model: Model, options: InferenceOptions, compiled: bool) -> "Engine":
    import torch

    from ....network.devices import pick_device, taking_turns
    from ....network.load import build
    from ....network.proof import prove
    from .cuda import CudaEngine
    from .host import OwnHeadsEngine, TorchEngine
    from .proof import trial

    device = pick_device(model.weights.device if options.device is None else options.device)
    kind: type[TorchEngine] = CudaEngine if device.type == "cuda" else OwnHeadsEngine
    if device.type == "cpu" and not model.weights.alteration:
        kind = TorchEngine
    with taking_turns(torch.device(model.weights.device or "cpu")):
        network = build(model)
    with taking_turns(device):
        engine = kind(network, device, options, compiled)
    job = "compiled inference" if compiled else "inference"
    prove(job, model, device, options.precision, lambda: trial(engine, network, options.precision))
    return engine
