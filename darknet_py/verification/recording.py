"""What C computed for one picture, and the file that keeps it for machines with no Darknet."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from ..base.outputs import atomic, reading_archive
from ..base.types import PRECISIONS, Floats, Pixels

RECORDING_VERSION = 1
INPUT = -1  # the input's place among the layers

_IF_DAMAGED = "it is damaged, or was not written by `darknet-py verify --save`"
_SAMPLES = 32_768  # a recording keeps at least this many values of a layer that has them
_PRIME_STEPS = (1, 3, 7, 17, 37, 79, 163, 331, 673, 1361)  # so that samples do not line up with rows or channels

ResultRows = NDArray[np.float64]  # (n, 6): class, score, and relative centre x, centre y, width and height


@dataclass(frozen=True)
class Output:
    """Every `step`th value of a layer's flat output, which has `size` values in all."""

    values: Floats
    size: int
    step: int = 1

    def sampled(self) -> Self:
        """Thin the values out for a recording, by the largest step that leaves enough of them."""
        step = max(step for step in _PRIME_STEPS if step == 1 or len(self.values) // step >= _SAMPLES)
        return replace(self, values=np.array(self.values[::step]), step=self.step * step)

    def error(self, ours: Floats) -> float:
        """The largest difference from our output, as a share of C's rms. It is infinite for NaN or another size."""
        if ours.size != self.size:
            return np.inf
        rms = np.sqrt(np.square(self.values, dtype=np.float64).mean())
        gap = np.abs(ours.ravel()[:: self.step] - self.values).max()
        return float(np.nan_to_num(gap / (rms or 1), nan=np.inf, posinf=np.inf))


@dataclass(frozen=True)
class Observation:
    """What one fork of C computed for one picture. The fields' names are keys in a recording.

    `layers` holds the outputs that C showed, by index. `found` is None if C gave no results, and has NaN for boxes that
    it did not print.
    """

    name: str
    fork: str
    pixels: Pixels
    thresh: float
    layers: dict[int, Output] = field(default_factory=dict)
    found: ResultRows | None = None
    rounding: float = 0  # how far a printed score may be from the one that C computed

    def tolerance(self, precision: str) -> float:
        """How far a score or a box that was computed in this precision may be from one of `found`."""
        return PRECISIONS[precision].detections + self.rounding

    def sampled(self) -> Self:
        return replace(self, layers={index: output.sampled() for index, output in self.layers.items()})


def write_recording(path: Path, about: dict[str, Any], pictures: Sequence[Observation]) -> None:
    """Write a NumPy .npz file: each picture's arrays under "<number>/<name>", and the rest as JSON under "about"."""
    arrays: dict[str, Any] = {}
    listed = []
    for number, each in enumerate(pictures):
        arrays[f"{number}/pixels"] = each.pixels
        if each.found is not None:
            arrays[f"{number}/found"] = each.found
        arrays |= {f"{number}/{index}": output.values for index, output in each.layers.items()}
        layers = {index: (output.size, output.step) for index, output in each.layers.items()}
        listed.append(
            {"name": each.name, "fork": each.fork, "thresh": each.thresh, "rounding": each.rounding, "layers": layers}
        )
    with atomic(path) as scratch, scratch.open("wb") as file:
        np.savez_compressed(
            file, about=json.dumps({"version": RECORDING_VERSION, **about, "pictures": listed}), **arrays
        )


def read_recording(path: Path) -> tuple[dict[str, Any], list[Observation]]:
    """Give the JSON and the observations that `write_recording` wrote."""
    with reading_archive(path, RECORDING_VERSION, _IF_DAMAGED) as (about, archive):
        pictures = []
        for number, facts in enumerate(about["pictures"]):
            layers = {int(at): Output(archive[f"{number}/{at}"], *sizes) for at, sizes in facts["layers"].items()}
            arrays = {"pixels": archive[f"{number}/pixels"], "found": archive.get(f"{number}/found"), "layers": layers}
            pictures.append(Observation(**(facts | arrays)))
        if not (
            pictures
            and all(map(_is_well_formed, pictures))
            and about["hashes"].keys() == {"cfg", "weights"}
            and [type(value) for value in (*about["size"], about["letterbox"])] == [int, int, bool]
        ):
            raise ValueError("some part has another type or shape than a recording gives it")
        return about, pictures


def _is_well_formed(observed: Observation) -> bool:
    pixels, found = observed.pixels, observed.found
    outputs = observed.layers.values()
    return (
        isinstance(observed.name, str)
        and isinstance(observed.fork, str)
        and (pixels.dtype == np.uint8 and pixels.ndim == 3 and pixels.size > 0)
        and (found is None or (found.dtype == np.float64 and found.shape[1:] == (6,)))
        and math.isfinite(observed.thresh + observed.rounding)
        and all(min(each.size, each.step) > 0 and each.values.dtype == np.float32 for each in outputs)
        and all(each.values.shape == (len(range(0, each.size, each.step)),) for each in outputs)
    )
