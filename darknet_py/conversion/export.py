"""What the writer of a format is given, and how it checks its file: by running it beside the float32 network."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch

from ..base.errors import DarknetError
from ..base.types import Fit, Floats, Size
from ..model.converted import ONNX_VERSION
from ..model.graph import Graph
from ..model.model import Model
from ..network.network import Network
from .program import blank_state, expected_outputs, output_names, trial_input

Runner = Callable[..., Sequence[Any]]  # runs a converted model on NumPy arrays: the images, and then any state


class Check(NamedTuple):
    """The largest difference between the network and a written file, and what ran that file."""

    runtime: str
    difference: float
    remark: str = ""


@dataclass(frozen=True)
class Export:
    """Everything that a writer needs for one conversion."""

    model: Model
    network: Network
    path: Path  # in a scratch folder, where the files that go with it are written too
    options: SimpleNamespace  # the arguments of `convert`
    fit: Fit
    calibration: list[Floats] | None  # for int8: inputs of shape (1, H, W, C)

    @property
    def graph(self) -> Graph:
        return self.network.graph

    @property
    def dtype(self) -> torch.dtype:
        return torch.float16 if self.options.precision == "fp16" else torch.float32

    @property
    def dynamic_axes(self) -> dict[int, str]:
        """The axes of the (N, C, H, W) input that may vary, with their names."""
        batch = {0: "batch"} if self.options.dynamic_batch else {}
        size = {2: "height", 3: "width"} if self.options.dynamic_size else {}
        return batch | size

    def class_names(self) -> list[str]:
        return self.model.names(self.options.names) if self.graph.classes else []

    def metadata(self) -> str:
        """The JSON that is stored with the model, which its user needs to fit pictures, run NMS and name classes."""
        facts = {
            "version": ONNX_VERSION,
            "names": self.class_names(),
            "letterbox": self.fit == "letterbox",
            "nms_kind": self.graph.nms_rule.kind,
            "beta_nms": self.graph.nms_rule.beta,
            "size": self.graph.size,
            "layout": self.options.layout,
        }
        return json.dumps(facts)

    def trial_inputs(self) -> Iterator[Floats]:
        """One input of the network's own shape and, if the batch or the size is dynamic, one that differs in those."""
        yield trial_input(self.graph, 1, self.graph.size)
        if self.dynamic_axes:
            batch = 3 if self.options.dynamic_batch else 1
            size = other_size(self.graph) if self.options.dynamic_size else self.graph.size
            yield trial_input(self.graph, batch, size)

    def difference(self, runner: Runner, raw: bool) -> float:
        """The largest difference between the written model and the network, over the trial inputs."""
        return float(np.max([largest_difference(self.network, runner, x, raw) for x in self.trial_inputs()]))


def other_size(graph: Graph) -> Size:
    """A size that the network also runs at, with both sides and their ratio changed. Raises if it finds none."""
    width, height = graph.size
    for step in (32, 64, 128):
        with suppress(DarknetError):
            new_height = height - step if height > 2 * step else height + 2 * step
            return graph.resized((width + step, new_height)).size
    raise DarknetError(f"{graph.file} runs at {width}x{height} alone, so its size cannot be dynamic")


def largest_difference(network: Network, runner: Runner, x: Floats, raw: bool, with_boxes: bool = True) -> float:
    """How far the runner's outputs are from the network's, for the (N, C, H, W) input `x`.

    For a raw head, a difference is relative to the root mean square of the whole output.
    """
    images = torch.from_numpy(x)
    state = blank_state(network.graph, len(x))
    if state:  # zeros would hide mistakes, so take the state that an earlier frame leaves
        state = list(expected_outputs(network, images.flip(1), raw, state)[-len(state) :])
    names = output_names(network.graph, raw)
    ours = [output.numpy() for output in expected_outputs(network, images, raw, state)]
    theirs = [np.asarray(output) for output in runner(x, *(part.numpy() for part in state))]
    require_finite(ours)

    differences = []
    for name, expected, actual in zip(names, ours, theirs, strict=True):
        if actual.shape != expected.shape:
            raise DarknetError(f"the converted model's {name} has the shape {actual.shape}, not {expected.shape}")
        if name.startswith("head"):
            rms = np.sqrt(np.square(expected, dtype=float).mean())
            differences.append(np.abs(actual - expected).max() / max(rms, 1e-30))
        elif with_boxes or name != "boxes":
            differences.append(errors(actual, expected).max())
    return float(np.max(differences))


def errors(actual: Floats, expected: Floats) -> Floats:
    """Each difference: absolute where the expected value is within 1, and relative to that value beyond."""
    return np.abs(actual - expected) / np.abs(expected).clip(min=1)


def require_finite(outputs: Sequence[Floats]) -> None:
    if not all(np.isfinite(output).all() for output in outputs):
        raise DarknetError("the network overflows: its weights are damaged, barely trained, or for another cfg")
