"""Which kernel computes a convolution. It is decided by a model of their costs, so results never depend on timing."""

from collections.abc import Iterator
from dataclasses import fields
from functools import lru_cache, partial
from typing import Any, NamedTuple

from .convolution import Convolution, Direct, tiles_for
from .depthwise import Depthwise
from .kernel import ceil_div
from .winograd import Winograd

_SIDES = (2, 4, 6)
_FEWEST_CHANNELS = 16
_WIDEST_BLOCK = 4  # vectors
_USUAL_THREADS = 2
_SURELY_CACHED = 130_000  # floats


class _Costs(NamedTuple):
    """In cycles, from fits to the times of some hundreds of kernels. Only their ratios matter."""

    load: float  # of one vector, where multiplying one takes 0.8
    start_a_tile: float
    transform: float  # of one vector, for each pixel of a square's side
    transform_uncached: float  # what one vector costs more if the scratch is large
    from_memory: float  # one float
    from_shared_cache: float  # one float
    direct_slowdown: float  # against what the processor could do at best
    late_thread: float  # how long the others wait for it, as a share of a task


_ON_A_ZEN_3 = _Costs(0.12, 210, 5.1, 1.7, 0.96, 0.37, 2.5, 0.35)
_COSTS = {"avx512": _Costs(0.7, 180, 5, 30, 1.3, 0.35, 2.7, 0.3), "avx2": _ON_A_ZEN_3, "aarch64": _ON_A_ZEN_3}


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
    for batch in sorted({ceil_div(squares, ceil_div(squares, most)) for most in (6, 12, 18, 28, 56)}):
        tiles = tiles_for(plain.target, batch, min(vectors, _WIDEST_BLOCK))
        tiles = [tile for tile in tiles if vectors % tile.vectors == 0 and tile.vectors <= tile.pixels]
        for tile in tiles[1:] or tiles:  # one vector wide is the last resort, as it loads for every multiplication
            for panels in (1, 2):
                if vectors % (tile.vectors * panels) == 0 and tile.vectors * panels <= _WIDEST_BLOCK:
                    yield Winograd(**geometry, side=side, tile=tile, runs=ceil_div(batch, tile.pixels), panels=panels)


def _direct_cycles(kernel: Direct, threads: int) -> float:
    cost = _COSTS[kernel.target.name]
    return (cost.direct_slowdown * kernel.cycles + cost.from_memory * kernel.weight_floats) / threads


def _cycles(kernel: Winograd, threads: int) -> float:
    """The time of the thread with the most tasks: its products, its transforms, and its waits for data."""
    cost = _COSTS[kernel.target.name]
    channels = kernel.source.channels
    tile = kernel.tile
    tasks = ceil_div(kernel.tasks, threads)
    scratch = kernel.scratch_floats

    step = 0.8 * tile.pixels * tile.vectors + cost.load * (tile.pixels + tile.vectors)
    products = tasks * kernel.places * kernel.runs * kernel.panels * (channels * step + cost.start_a_tile)

    patches = kernel.places * kernel.batch * channels  # the floats of one batch
    floats = ceil_div(tasks, kernel.blocks) * patches + tasks * kernel.places * kernel.batch * kernel.block_width
    vectors = floats / kernel.target.lanes
    transforms = vectors * (cost.transform * kernel.side + cost.transform_uncached * _uncached(scratch))

    block = kernel.places * channels * kernel.block_width  # the floats of one block's weights
    weights = min(tasks, kernel.blocks) * block
    again = (tasks * block - weights) * _uncached(weights + scratch)
    again += tasks * patches * _uncached(scratch + min(block, scratch))
    waits = cost.from_memory * weights + cost.from_shared_cache * again
    return (products + transforms + waits) * (1 + cost.late_thread / tasks)


def _uncached(floats: int) -> float:
    """The share of so much data that a core's own cache will have lost when it is needed again."""
    return min(max(floats / _SURELY_CACHED - 1, 0), 1)
