"""What the self-test's child process runs: a small network with every kernel, against C Darknet's numbers."""

import sys
from collections.abc import Iterator

import numpy as np

from ..base.files import Text
from ..base.types import Floats, Pixels
from ..formats.cfg import CfgSource
from ..model.graph import Graph, open_graph
from ..model.weights import Arrays
from .plan import make_plan
from .program import Program
from .resizing import NativeResize
from .targets import TARGETS, Target

CFG = """
[net] width=24 height=16 channels=3
[convolutional] filters=32 size=3 pad=1 activation=leaky
[convolutional] filters=32 size=3 pad=1 activation=mish
[shortcut] from=0
[convolutional] filters=132 activation=leaky
[convolutional] filters=132 groups=132 size=3 stride=2 pad=1 activation=swish
[convolutional] filters=132 groups=132 size=3 pad=1 activation=leaky
[maxpool] size=2 stride=2
[convolutional] filters=19 activation=normalize_channels_softmax
[upsample] stride=2
[reorg3d] stride=2
[maxpool] maxpool_depth=1 out_channels=19
[sam] from=7
[route] layers=-1,6
[local_avgpool] size=2 stride=2
[connected] output=12 activation=linear
""".replace(" ", "\n")

# What AlexeyAB's Darknet (commit 59596d78, without AVX) gives for `picture()` with `layers()`.
EXPECTED = (
    -9.720999, -0.08513, -0.64672, -0.88033, -9.788069, -4.825713,
    1.861395, 4.912055, -4.741669, 8.624297, 9.778821, 4.644678,
)  # fmt: skip


def graph() -> Graph:
    return open_graph(CfgSource("self-test", Text.of(CFG), None))


def picture() -> Pixels:
    return (127.5 + 127 * _scattered(23 * 37 * 3, 0)).astype(np.uint8).reshape(23, 37, 3)


def layers() -> Iterator[Arrays]:
    for node in graph().nodes:
        yield {
            param.name: (2 * param.spread or 0.1) * _scattered(param.size, node.index).reshape(param.shape)
            for param in node.params
        }


def run(target: Target) -> Floats:
    network = graph()
    x = NativeResize(target)(picture(), network.size, "stretch")
    return Program(make_plan(network, target, threads=2), layers())(x)[0].ravel()


def _scattered(count: int, seed: int) -> Floats:
    """Numbers from -1 to 1 that are the same everywhere, since only integers go into them."""
    numbers = np.arange(seed, seed + count, dtype=np.int64)
    return ((numbers * numbers * 7919 + numbers) % 2003 / 1001 - 1).astype(np.float32)


if __name__ == "__main__":
    error = np.abs(run(TARGETS[sys.argv[1]]) - EXPECTED).max()
    print("passed" if error < 1e-4 else f"its results are off by {error:.3g}")
