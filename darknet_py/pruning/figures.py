"""What `prune` measures before and after, and prints."""

import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ..engines.choice import start_engine
from ..engines.options import InferenceOptions
from ..media.pictures import seeded_picture
from ..model.model import Model

_LEAST_SECONDS, _LEAST_RUNS = 0.3, 3


@dataclass(frozen=True)
class Pruning:
    """What `prune` wrote. Each figure is a pair, for before and after. `score` needs labelled data."""

    files: tuple[Path, ...]
    layers: tuple[int, ...]
    parameters: tuple[int, ...]
    bflops: tuple[float, ...]
    ms: tuple[float, ...]
    score: tuple[float, ...] | None
    _score_name: str
    _advice: str

    def __str__(self) -> str:
        rows = [
            ("", "{}", ("before", "after")),
            ("layers", "{}", self.layers),
            ("parameters", "{:,}", self.parameters),
            ("BFLOPs", "{:.3f}", self.bflops),
            ("ms on this CPU", "{:.2f}", self.ms),
            (self._score_name, "{:.2%}", self.score),
        ]
        table = [
            f"{name:14}" + "".join(f"{form.format(each):>13}" for each in pair) for name, form, pair in rows if pair
        ]
        return "\n".join(filter(None, [*table, f"wrote {', '.join(map(str, self.files))}", self._advice]))


def forward_ms(models: Sequence[Model]) -> tuple[float, ...]:
    """The median time of each model's forward pass on the CPU. They take turns, so that other work slows all alike."""
    graph = models[0].graph
    engines = [start_engine(model, InferenceOptions(device="cpu")) for model in models]
    picture = seeded_picture(graph.size, graph.input_shape.channels, 0)
    inputs = [engine.prepare([picture], "stretch") for engine in engines]
    times: list[list[float]] = [[] for _ in models]
    while len(times[0]) < _LEAST_RUNS or sum(times[0]) < _LEAST_SECONDS:
        for engine, x, own in zip(engines, inputs, times, strict=True):
            engine.forward(x)  # which wakes its threads and fills the cache
            started = time.perf_counter()
            engine.forward(x)
            own.append(time.perf_counter() - started)
    return tuple(1000 * statistics.median(own) for own in times)
