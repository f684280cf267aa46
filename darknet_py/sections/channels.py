"""How a section's channels relate, which is all that `prune` needs to know of it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..base.types import Floats, Indices

Channels = Indices  # a number for each channel of one layer's output, which no other layer's channel has


@dataclass(frozen=True)
class Ties:
    """The rules for removing channels around one layer. Any channel that no rule names can go by itself."""

    together: Sequence[tuple[Channels, Channels]] = ()  # channel i of the one goes only with channel i of the other
    equal_parts: Sequence[tuple[Channels, int]] = ()  # cut into so many parts, each must lose as many as the others
    mixes: bool = False  # each output is computed from many inputs, so the work is the product of the two counts
    shares_with: int | None = None  # a layer whose weights it uses, so that neither may lose an input or an output


def one_to_one(output: Channels, *inputs: Channels) -> Ties:
    """For a layer whose channel i is computed from channel i of each input, if that has one."""
    return Ties(together=[(output[: len(x)], x[: len(output)]) for x in inputs])


class Kept(NamedTuple):
    """Which of a layer's channels stay, as masks. `input` is the first, and `input_means` its channels' mean values."""

    output: NDArray[np.bool_]
    input: NDArray[np.bool_]
    input_means: Floats
