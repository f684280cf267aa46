"""What changes with the iteration: the learning rate, the input's size and the random streams."""

import math
from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from ..base.errors import DarknetError
from ..base.types import Size
from ..model.graph import Graph
from ..sections.net import NetOptions

_RESIZE_EVERY = 10
_LAST_AT_LARGEST_SIZE = 100


class RandomStream(IntEnum):
    """The separate uses of chance in a run. A change in how one draws leaves the others as they were."""

    PICTURE, LAYERS, SIZE, RATE, START, ATTACK = range(6)


def random_for(seed: int, stream: RandomStream, number: int) -> np.random.Generator:
    """The generator for one use of chance, such as the augmentation of picture `number`.

    Every draw of a run follows from its seed and a counter, so there is no random state to save or to share.
    """
    return np.random.default_rng([seed, stream, number])


def random_scale(random: np.random.Generator, most: float) -> float:
    """Draw a factor between 1 and `most`, and invert it half of the time (rand_scale)."""
    factor = float(1 + random.random() * (most - 1))
    return factor if random.random() < 0.5 else factor**-1


def learning_rate(net: NetOptions, n: int, seed: int = 0) -> float:
    """The learning rate of update `n`, counted from 1 (get_current_rate).

    During burn-in, which is Darknet's word for warm-up, the rate rises from 0 as (n / burn_in) ** power, so that the
    large gradients of an untrained head do not wreck the weights. After that, `policy` scales the cfg's rate:

        constant  not at all
        steps     by each of `scales` once n reaches its entry in `steps`; YOLOv3 and v4 drop tenfold, twice
        step      by `scale` every `step` updates
        exp       by `gamma` every update
        poly      down to 0 at `max_batches`, along a curve of degree `power`
        sigmoid   along a smooth fall that is half way at `step`, and steeper for a larger `gamma`
        random    by a new uniform draw to the `power`, for each update
        sgdr      along half a cosine down to `learning_rate_min`, and then afresh; each cycle is `sgdr_mult` times
                  as long as the last (SGD with warm restarts, or cosine annealing)
    """
    if n < net.burn_in:
        return net.learning_rate * (n / net.burn_in) ** net.power
    match net.policy:
        case "constant":
            factor = 1.0
        case "steps":
            passed = next((index for index, step in enumerate(net.steps) if step > n), len(net.steps))
            factor = math.prod(net.scales[:passed])
        case "step":
            factor = net.scale ** (n // net.step)
        case "exp":
            factor = net.gamma**n
        case "poly":
            factor = max(1 - n / net.max_batches, 0) ** net.power
        case "sigmoid":
            factor = 1 / (1 + math.exp(min(net.gamma * (n - net.step), 700)))
        case "random":
            factor = random_for(seed, RandomStream.RATE, n).random() ** net.power
        case "sgdr":
            cycle = net.sgdr_cycle or net.max_batches
            while n > cycle:
                n -= cycle
                cycle *= net.sgdr_mult
            factor = (1 + math.cos(math.pi * n / cycle)) / 2
            return net.learning_rate_min + (net.learning_rate - net.learning_rate_min) * factor
    return net.learning_rate * factor


@dataclass(frozen=True)
class SizeSchedule:
    """Multi-scale training, which the last head's `random` turns on (train_detector).

    Every 10 updates the input takes a new random size around the cfg's, so that one set of weights learns to work at
    many resolutions. The first 10 updates use the largest size, so that a lack of memory shows at once. Roughly the
    last 100 use it too.
    """

    graph: Graph
    seed: int

    @property
    def is_fixed(self) -> bool:
        return not self._max_scale

    def at(self, iteration: int) -> Size:
        """The input's size once `iteration` updates are done."""
        if self.is_fixed:
            return self.graph.size
        block = iteration // _RESIZE_EVERY
        if block == 0 or block * _RESIZE_EVERY > self.graph.net.max_batches - _LAST_AT_LARGEST_SIZE:
            return self._scaled(self._max_scale)
        return self._scaled(random_scale(random_for(self.seed, RandomStream.SIZE, block), self._max_scale))

    def mini_batch(self, iteration: int) -> int:
        """The pictures in a mini-batch once `iteration` updates are done.

        With dynamic_minibatch, a smaller input takes more of them, to fill the memory that the largest size needs. C
        leaves a fifth of that free, unless the mini-batch would then be no larger than the cfg's.
        """
        usual = self.graph.net.mini_batch
        if self.is_fixed or not self.graph.net.dynamic_minibatch:
            return usual
        fitting = max(usual * math.prod(self._scaled(self._max_scale)) // math.prod(self.at(iteration)), 1)
        with_room = int(fitting * 0.8)
        return with_room if with_room > usual else fitting

    def require_all_fit(self) -> None:
        """Raise now if the network cannot take some size that may be drawn later."""
        if self.is_fixed:
            return
        for size in {self._scaled(self._max_scale**power) for power in np.linspace(-1, 1, 200)}:
            try:
                self.graph.resized(size)
            except DarknetError as error:
                raise DarknetError(f"with `random`, {error}; raise resize_step in [net], or set random=0") from None

    @property
    def _max_scale(self) -> float:
        return self.graph.box_heads[-1].spec.max_scale if self.graph.box_heads else 0

    def _scaled(self, factor: float) -> Size:
        """The cfg's size times `factor`, rounded to a multiple of `resize_step`, plus one such step, as in C.

        A factor below 1 never enlarges the input.
        """
        step = self.graph.net.resize_step
        usual = self.graph.size
        width, height = (int(factor * side / step + 1.5) * step for side in usual)
        return usual if factor < 1 and (width > usual[0] or height > usual[1]) else (width, height)
