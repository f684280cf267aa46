"""What the torch engine must show on a GPU: that its resizing, its network and its decoding give the CPU's numbers."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from ....base.errors import Report
from ....base.precisions import PRECISIONS
from ....media.pictures import CHANNEL_COUNTS, seeded_picture
from ....media.resize import fitted
from ....network.network import Network, decode, head_layers
from ....network.proof import Comparison, compare_outputs, seeded_input
from ....ops.candidates import Candidates
from ...engine import Engine

_PICTURE_SIZE = (320, 240)


def trial(engine: Engine, network: Network, precision: str) -> Iterator[Comparison]:
    """A batch runs other kernels, on other strides, than a single picture. Compiling for it would take minutes more."""
    for pictures in (2, 1) if engine.batch > 1 and engine.name != "compile" else (1,):
        yield from _batch_trial(engine, network, precision, pictures)


@torch.no_grad()
def _batch_trial(engine: Engine, network: Network, precision: str, count: int) -> Iterator[Comparison]:
    """Run seeded pictures through the engine, and through the same network as it is on the CPU."""
    graph, in_float32 = network.graph, PRECISIONS["fp32"].on_a_gpu
    assert in_float32
    if (channels := graph.input_shape.channels) in CHANNEL_COUNTS:
        pictures = [seeded_picture(_PICTURE_SIZE, channels, seed) for seed in range(count)]
        x = engine.prepare(pictures, "stretch")
        expected = torch.from_numpy(np.stack([fitted(picture, graph.size, "stretch") for picture in pictures]))
        yield Comparison("the resized picture", x, expected.permute(0, 3, 1, 2), in_float32)
    else:
        x = engine.as_input(seeded_input(graph, count).permute(0, 2, 3, 1).numpy())

    for _ in range(2):  # so that a CUDA graph is captured on another picture, and then replayed on this one
        engine.forward(torch.zeros_like(x))
    outputs = engine.forward(x)
    yield from compare_outputs(graph, outputs, network(x.cpu()), precision)

    if graph.box_heads and not Report(graph.problems).stopping("decoding"):
        found = map(np.stack, zip(*engine.candidates(outputs, -np.inf), strict=True))
        decoded = decode(head_layers(network), [output.cpu() for output in outputs], graph.size, as_c=True)
        for name, ours, theirs in zip(Candidates._fields, found, decoded, strict=True):
            yield Comparison(
                f"the decoding of the {name}", torch.from_numpy(ours).flatten(), theirs.flatten(), in_float32
            )

        # Most pictures of most videos have no candidate, and empty tensors take other paths through a GPU's library.
        heads: Sequence[Any] = head_layers(network)
        pairs = zip(heads, outputs, strict=True)
        on_cpu = sum(len(head.decode_candidates(output.cpu(), graph.size, np.inf)[0]) for head, output in pairs)
        on_device = sum(len(candidates.boxes) for candidates in engine.candidates(outputs, np.inf))
        yield Comparison(
            "the count of candidates in an empty picture", torch.tensor(on_device), torch.tensor(on_cpu), 0
        )
