"""Which kernel computes a convolution. It is decided by a model of their costs, so results never depend on timing."""

from collections.abc import Iterator
from dataclasses import fields
from functools import lru_cache, partial
from typing import Any

from .convolution import Convolution, Direct, tiles_for
from .depthwise import Depthwise
from .kernel import ceil_div
from .winograd import Winograd

_SIDES = (2, 4, 6)
_FEWEST_CHANNELS = 16
_WIDEST_BLOCK = 4  # vectors
_USUAL_THREADS = 2

# Costs in cycles, from a fit to the times of some 600 kernels on a server with AVX-512. Only their ratios matter.
_MULTIPLY = 0.8  # one vector
_LOAD = 0.7  # one vector
_START_A_TILE = 180
_TRANSFORM = 5  # one vector, for each pixel of a square's side
_TRANSFORM_UNCACHED = 30  # what one vector costs more if the scratch is large
_FROM_MEMORY = 1.3  # one float
_FROM_SHARED_CACHE = 0.35  # one float
_DIRECT_SLOWDOWN = 2.7  # against what the processor could do at best
_LATE_THREAD = 0.3  # how long the others wait for it, as a share of a task
_SURELY_CACHED = 130_000  # floats


@lru_cache(maxsize=1024)
def best_kernel(plain: Direct, threads: int) -> Convolution:
    """The fastest kernel that gives what `plain` does.

    The method, which decides how the kernel rounds, is chosen without regard to `threads`. They decide only how its
    work is cut into tasks.
    """
    if plain.groups == plain.source.channels == plain.shape.channels:
        return Depthwise(**_geometry(plain))
    is_usual = (plain.window, plain.strides, plain.padding, plain.dilation, plain.groups) == ((3, 3), (1, 1), 1, 1, 1)
    if not is_usual or plain.source.channels < _FEWEST_CHANNELS or plain.shape.channels % plain.target.lanes:
        return plain
    cuts = (kernel for side in _SIDES for kernel in _cuts(plain, side))
    usual = min(cuts, key=partial(_cycles, threads=_USUAL_THREADS))
    if _direct_cycles(plain, _USUAL_THREADS) < _cycles(usual, _USUAL_THREADS):
        return plain
    return usual if threads == _USUAL_THREADS else min(_cuts(plain, usual.side), key=partial(_cycles, threads=threads))


def _geometry(kernel: Convolution) -> dict[str, Any]:
    return {field.name: getattr(kernel, field.name) for field in fields(Convolution)}


def _cuts(plain: Direct, side: int) -> Iterator[Winograd]:
    """The ways to cut Winograd's convolution into tasks and tiles."""
    geometry = _geometry(plain)
    vectors = plain.shape.channels // plain.target.lanes
    squares = ceil_div(plain.shape.height, side) * ceil_div(plain.shape.width, side)
    for batch in sorted({ceil_div(squares, ceil_div(squares, most)) for most in (6, 13, 18, 28, 56)}):
        tiles = tiles_for(plain.target, batch, min(vectors, _WIDEST_BLOCK))
        tiles = [tile for tile in tiles if vectors % tile.vectors == 0]
        for tile in tiles[1:] or tiles:  # one vector wide is the last resort, as it loads for every multiplication
            for panels in (1, 2):
                if vectors % (tile.vectors * panels) == 0 and tile.vectors * panels <= _WIDEST_BLOCK:
                    yield Winograd(**geometry, side=side, tile=tile, runs=ceil_div(batch, tile.pixels), panels=panels)


def _direct_cycles(kernel: Direct, threads: int) -> float:
    return (_DIRECT_SLOWDOWN * kernel.cycles + _FROM_MEMORY * kernel.weight_floats) / threads


def _cycles(kernel: Winograd, threads: int) -> float:
    """The time of the thread with the most tasks: its products, its transforms, and its waits for data."""
    channels = kernel.source.channels
    tile = kernel.tile
    tasks = ceil_div(kernel.tasks, threads)

    step = _MULTIPLY * tile.pixels * tile.vectors + _LOAD * (tile.pixels + tile.vectors)
    products = tasks * kernel.places * kernel.runs * kernel.panels * (channels * step + _START_A_TILE)

    patches = kernel.places * kernel.batch * channels  # the floats of one batch
    floats = ceil_div(tasks, kernel.blocks) * patches + tasks * kernel.places * kernel.batch * kernel.block_width
    vectors = floats / kernel.target.lanes
    transforms = vectors * (_TRANSFORM * kernel.side + _TRANSFORM_UNCACHED * _uncached(kernel.scratch_floats))

    block = kernel.places * channels * kernel.block_width  # the floats of one block's weights
    weights = min(tasks, kernel.blocks) * block
    again = (tasks * block - weights) * _uncached(weights + kernel.scratch_floats)
    again += tasks * patches * _uncached(kernel.scratch_floats + min(block, kernel.scratch_floats))
    waits = _FROM_MEMORY * weights + _FROM_SHARED_CACHE * again
    return (products + transforms + waits) * (1 + _LATE_THREAD / tasks)


def _uncached(floats: int) -> float:
    """The share of so much data that a core's own cache will have lost when it is needed again."""
    return min(max(floats / _SURELY_CACHED - 1, 0), 1)
