"""A GPU is checked against the CPU before a model's results are trusted to it. A successful check is cached.

A driver or a kernel that is wrong gives believable numbers, and only a comparison shows it. This module has what the
three checks share, and that of a network from `load`. The torch engine and training each bring their own comparisons.
"""

import copy
import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..base import cache
from ..base.errors import UnfitDeviceError, log
from ..base.limits import SMALLER_SIZE, explaining_lack_of_memory
from ..base.types import PRECISIONS
from ..model.graph import Graph
from ..model.model import Model
from .devices import describe, first_line, taking_turns
from .network import Network

_TRUST = "DARKNET_PY_TRUST_DEVICE"
_NEGLIGIBLE = 1e-5  # so that values which are all but 0 may differ. fp16 holds nothing between 0 and 6e-8

_passed: set[str] = set()  # for a process that cannot write to the cache


class Comparison(NamedTuple):
    """`tolerance` bounds the root mean square (rms) of the differences, as a share of that of the CPU's values."""

    what: str
    on_device: Tensor
    on_cpu: Tensor
    tolerance: float
    least: float = 0  # the rms that the CPU's values must reach for a fault to show

    @property
    def is_telling(self) -> bool:
        """Whether a wrong device would have failed. Random weights, for one, let a deep network's values die away."""
        return self.least <= float(self.on_cpu.detach().double().square().mean().sqrt()) < math.inf

    def fault(self) -> str | None:
        ours, expected = (values.detach().cpu().double() for values in (self.on_device, self.on_cpu))
        if not expected.isfinite().all():  # the model is to blame, and its results will say so
            return None
        if not ours.isfinite().all():
            return f"{self.what} is not finite"
        error = float((ours - expected).norm() / (expected.norm() + _NEGLIGIBLE * math.sqrt(expected.numel())))
        if error > self.tolerance:
            return f"{self.what} differs from the CPU's by {error:.2%}, where rounding explains {self.tolerance:.2%}"
        return None


def prove(
    job: str, model: Model, device: torch.device, precision: str, trial: Callable[[], Iterable[Comparison]]
) -> None:
    """Raise an UnfitDeviceError unless the `trial` passes, or once did with the same job, model and software."""
    if device.type == "cpu" or os.environ.get(_TRUST) == "1":
        return
    graph = model.graph
    content = model.weights.content
    try:  # even `describe` fails, where another cuDNN than torch's own is on the path
        key = cache.cache_key(job, str(graph.source.text), content and content.sha256, precision, describe(device))
        if key in _passed or cache.fetch(key) is not None:
            return
        log.info("checking %s on %s against the CPU, which is done once", job, device)
        with (
            explaining_lack_of_memory(f"checking {graph.at_its_size} on {device}", f"{SMALLER_SIZE}, or the CPU"),
            taking_turns(device),
            torch.autocast("cpu", enabled=False),
            torch.autocast(device.type, enabled=False),
        ):
            comparisons = [each._replace(on_device=each.on_device.cpu()) for each in trial()]
    except (RuntimeError, TypeError) as error:  # MPS raises the second for a type that it lacks
        raise UnfitDeviceError(
            f"{job} of {graph.file} fails on {device} in {precision}: {first_line(error)}"
        ) from error
    if fault := next(filter(None, map(Comparison.fault, comparisons)), None):
        others = "another release of torch" if precision == "fp32" else "fp32"
        raise UnfitDeviceError(
            f"{job} of {graph.file} is wrong on {device} in {precision}: {fault}. "
            f"Try {others}, or set {_TRUST}=1 to skip this check"
        )
    if all(comparison.is_telling for comparison in comparisons):
        _passed.add(key)
        cache.store(key, [])


def compare_outputs(
    graph: Graph, on_device: Sequence[Tensor], on_cpu: Sequence[Tensor], precision: str
) -> Iterator[Comparison]:
    """Compare what the heads receive.

    An xnor layer keeps only signs, so one rounding can change all that follows. Then the values need only be finite.
    """
    has_signs = any(getattr(node.spec, "xnor", False) for node in graph.nodes)
    tolerance = math.inf if has_signs else PRECISIONS[precision].on_a_gpu
    assert tolerance
    for index, ours, expected in zip(graph.outputs, on_device, on_cpu, strict=True):
        yield Comparison(f"the output of {graph.nodes[index]}", ours, expected, tolerance, least=100 * _NEGLIGIBLE)


def seeded_input(graph: Graph, pictures: int) -> Tensor:
    """Noise on the CPU, with another brightness for each picture. It leaves torch's random state alone."""
    noise = torch.rand(pictures, *graph.input_shape, generator=torch.Generator().manual_seed(0), device="cpu")
    return noise * torch.linspace(1, 0.3, pictures, device="cpu")[:, None, None, None]


def prove_network(model: Model, network: Network, device: torch.device) -> None:
    """Prove the forward pass of the model's network, which is on the CPU and stays there."""

    def trial() -> Iterator[Comparison]:
        x = seeded_input(model.graph, 1)
        with torch.no_grad():
            on_device = copy.deepcopy(network).to(device)(x.to(device))
            return compare_outputs(model.graph, on_device, network(x), "fp32")

    prove("the forward pass", model, device, "fp32", trial)
