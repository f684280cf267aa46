"""What every kernel states about itself, the maps that it reads and writes, and the activations that it applies."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ...base.types import Floats
from ...sections.spec import Shape
from ..ir import Code, Int, Pointer, Scalar, Vector

LINE = 16  # floats in a line of the cache


class Border(NamedTuple):
    """Rows and columns of zeros around a map, which let a kernel read past its edge without testing for that."""

    top: int = 0
    left: int = 0
    bottom: int = 0
    right: int = 0


class Strides(NamedTuple):
    """The floats from one row of a map to the next, and from one pixel to the next. Channels lie side by side."""

    row: int
    pixel: int


@dataclass(frozen=True)
class Map:
    """A map of features in memory, while a kernel is being written."""

    origin: Pointer
    strides: Strides

    def at(self, y: Int, x: Int, channel: Int = 0) -> Pointer:
        return self.origin + y * self.strides.row + x * self.strides.pixel + channel


@dataclass(frozen=True)
class Arguments:
    task: Scalar
    previous_task: Scalar  # the one that this thread did last in this stage, or one past the last task
    inputs: Sequence[Map]
    output: Map
    weights: Pointer
    scratch: Pointer  # the thread's own


@dataclass(frozen=True, kw_only=True)
class Kernel:
    """An operation at fixed shapes. Equal kernels on equal strides share one function, as addresses are arguments.

    Its work is cut into tasks that threads take in any order, so no task may depend on another, and each output must
    be computed by one task alone. Unless a kernel says otherwise, task y computes row y of the output.
    """

    shape: Shape  # of the output

    @property
    def tasks(self) -> int:
        return self.shape.height

    @property
    def works_by_rows(self) -> bool:
        """Whether task y writes row y and nothing else. Then one task can run it together with its neighbours."""
        return True

    def reads_own_row(self, input_number: int) -> bool:
        """Whether row y of the output needs only row y of that input."""
        return False

    @property
    def border(self) -> Border:
        """What it reads around its first input."""
        return Border()

    @property
    def weight_floats(self) -> int:
        return 0

    @property
    def scratch_floats(self) -> int:
        return 0

    @property
    def multiplications(self) -> int:
        """Those that it really does, for `bench --per-layer`."""
        return 0

    @property
    def label(self) -> str:
        return type(self).__name__.lower()

    def pack(self, packed: Floats, *values: Floats) -> None:
        """Fill `weight_floats` zeros with the operation's values, in the order in which the loops read them."""

    def write(self, code: Code, given: Arguments) -> None:
        """Write the loops of one task."""
        raise NotImplementedError


def ceil_div(number: int, divisor: int) -> int:
    return -(-number // divisor)


def round_up(number: int, unit: int) -> int:
    return ceil_div(number, unit) * unit


# Darknet's activations on vectors, with the constants of layers/elementwise.py. Each gives NaN for NaN.

# Adding this rounds a float to a whole number n, and leaves n + 127 in its lowest bits.
_ROUNDER = 1.5 * 2**23 + 127
# The polynomial of degree 5 through e^r at Chebyshev's nodes for |r| <= ln(2) / 2, highest power first.
_EXP_COEFFICIENTS = (0.00836914982, 0.0419175166, 0.166665052, 0.499988693, 1.00000001, 1.00000008)


def exp(x: Vector, most: float = 88.7) -> Vector:
    """e^x = 2^n * e^r, where x = n ln 2 + r. Past `most`, x counts as that; by default the result is then infinite."""
    x = x.at_least(-87).at_most(most)
    rounded = x * math.log2(math.e) + _ROUNDER
    r = x + (rounded - _ROUNDER) * -math.log(2)
    polynomial = x.like(_EXP_COEFFICIENTS[0])
    for coefficient in _EXP_COEFFICIENTS[1:]:
        polynomial = polynomial * r + coefficient
    return polynomial * rounded.bits_shifted(23)


def logistic(x: Vector) -> Vector:
    return 1 / (exp(-x, 80) + 1)


def _mish(x: Vector) -> Vector:
    """x * tanh(ln(1 + e^x)), which is x * n / (n + 2) for n = e^x * (e^x + 2)."""
    grown = exp(x, 20)
    n = grown * (grown + 2)
    return x * (n / (n + 2))


def _tanh(x: Vector) -> Vector:
    return logistic(x * 2) * 2 - 1


def _elu(x: Vector, alpha: float) -> Vector:
    return x.if_positive(x, (exp(x, 1) - 1) * alpha)


def _clamped_with_slope(x: Vector, slope: float) -> Vector:
    inside = x.at_least(0).at_most(1)
    return inside + (x - inside) * slope


def _stair(x: Vector) -> Vector:
    step = (x * 0.5).floor()
    return step + (x - step * 2 - 1).at_least(0)


ACTIVATIONS: dict[str, Callable[[Vector], Vector]] = {
    "linear": lambda x: x,
    "leaky": lambda x: x.at_least(x * 0.1),
    "revleaky": lambda x: x.at_least(x * 0.1),
    "relie": lambda x: x.at_least(x * 0.01),
    "ramp": lambda x: x * 0.1 + x.at_least(0),
    "relu": lambda x: x.at_least(0),
    "relu6": lambda x: x.at_least(0).at_most(6),
    "elu": lambda x: _elu(x, 1),
    "selu": lambda x: _elu(x, 1.6732) * 1.0507,
    "gelu": lambda x: x * logistic((x * x * 0.044715 + 1) * x * (2 * math.sqrt(2 / math.pi))),
    "logistic": logistic,
    "loggy": lambda x: logistic(x) * 2 - 1,
    "tanh": _tanh,
    "hardtan": lambda x: x.at_least(-1).at_most(1),
    "lhtan": lambda x: _clamped_with_slope(x, 0.001),
    "plse": lambda x: _clamped_with_slope(x * 0.125 + 0.5, 0.01 / 0.125),
    "stair": _stair,
    "swish": lambda x: x / (exp(-x, 80) + 1),
    "mish": _mish,
    "hard_mish": lambda x: x * (x * 0.5 + 1).at_least(0).at_most(1),
}
