"""What the torch engine must show on a GPU: that its resizing, its network and its decoding give the CPU's numbers."""

from collections.abc import Iterator

import numpy as np
import torch

from ....base.errors import Report
from ....base.precisions import PRECISIONS
from ....media.pictures import CHANNEL_COUNTS, seeded_picture
from ....media.resize import fitted
from ....network.network import Network, decode, head_layers
from ....network.proof import Comparison, compare_outputs, seeded_input
from ...engine import Engine

_PICTURE_SIZE = (320, 240)


@torch.no_grad()
def trial(engine: Engine, network: Network, precision: str) -> Iterator[Comparison]:
    """Run one seeded picture through the engine, and through the same network as it is on the CPU."""
    graph, in_float32 = network.graph, PRECISIONS["fp32"].on_a_gpu
    assert in_float32
    if (channels := graph.input_shape.channels) in CHANNEL_COUNTS:
        picture = seeded_picture(_PICTURE_SIZE, channels, 0)
        x = engine.prepare([picture], "stretch")
        expected = torch.from_numpy(fitted(picture, graph.size, "stretch")).permute(2, 0, 1)[None]
        yield Comparison("the resized picture", x, expected, in_float32)
    else:
        x = engine.as_input(seeded_input(graph, 1).permute(0, 2, 3, 1).numpy())

    for _ in range(2):  # so that a CUDA graph is captured on another picture, and then replayed on this one
        engine.forward(torch.zeros_like(x))
    outputs = engine.forward(x)
    yield from compare_outputs(graph, outputs, network(x.cpu()), precision)

    if graph.box_heads and not Report(graph.problems).stopping("decoding"):
        [found] = engine.candidates(outputs, -np.inf)
        decoded = decode(head_layers(network), [output.cpu() for output in outputs], graph.size, as_c=True)
        for name, ours, theirs in zip(found._fields, found, decoded, strict=True):
            yield Comparison(
                f"the decoding of the {name}", torch.from_numpy(ours).flatten(), theirs.flatten(), in_float32
            )
