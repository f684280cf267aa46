"""What a writer is given, and what it gives back."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from ..base.types import Floats, Size
from ..model.classes import Names
from ..network.network import Network
from . import program as self_check
from . import tracing as traced
from .program import Program


@dataclass(frozen=True)
class ConvertOptions:
    """The options of `convert` that only some formats take. Any other format refuses all but the default."""

    dynamic_batch: bool = False
    dynamic_size: bool = False
    raw: bool = False
    precision: str = "fp32"
    opset: int | None = None
    layers: int | None = None
    size: Size | None = None
    names: Names | None = None
    letterbox: bool | None = None
    target: str = "host"
    layout: str | None = None
    thresh: float = 0.25
    nms: float = 0.45


@dataclass(frozen=True)
class Export:
    """Everything that a writer needs for one conversion."""

    network: Network
    path: Path  # in a scratch folder, where files that go with it are written too
    options: ConvertOptions
    names: Callable[[], list[str]]  # reads the class names, which not every format needs
    letterbox: bool
    calibration: list[Floats] | None  # for int8: inputs of shape (1, H, W, C)
    has_cfg: bool  # whether the user has a cfg file already, so that none need be written

    def difference(self, runner: self_check.Runner) -> float:
        """The largest difference between the written model and the network, over the trial inputs."""
        inputs = self_check.trial_inputs(self.network.graph, self.options.dynamic_batch, self.options.dynamic_size)
        return float(np.max([self_check.largest_difference(self.network, runner, x, self.options.raw) for x in inputs]))

    def program(self) -> Program:
        """The module to trace, in the precision that was asked for."""
        return Program(self.network, self.options.raw, self.dtype)

    @property
    def dtype(self) -> torch.dtype:
        return torch.float16 if self.options.precision == "fp16" else torch.float32

    @property
    def axes(self) -> dict[int, str]:
        return traced.dynamic_axes(self.options.dynamic_batch, self.options.dynamic_size)

    @property
    def metadata(self) -> object:
        return traced.metadata(self.network.graph, self.names(), self.letterbox, self.options.layout)


class Check(NamedTuple):
    """How a written file compares with the network, where the difference alone does not say enough."""

    difference: float
    runtime: str | None = None  # in place of the format's
    remark: str = ""
