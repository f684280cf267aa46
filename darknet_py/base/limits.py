"""Refusing what cannot be done: sizes past a limit, options out of range, and jobs that the memory cannot hold.

The limits are checked before anything is allocated, and docs/files.md lists them.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from math import inf
from numbers import Integral, Real
from pathlib import Path

import proclimits

from .errors import DarknetError
from .types import Size

TEXT_BYTES = 8_000_000  # a cfg, .data or .names file
LIST_BYTES = 500_000_000  # a list of pictures
WEIGHTS_BYTES = 4_100_000_000  # a .weights or .safetensors file, with room for PARAMETERS
LAYERS = 5_000
COUNT = 1_000_000  # filters, channels, classes, anchors
SIDE = 16_384  # the input's width and height; a window, stride or padding
LAYER_VALUES = 1_000_000_000  # in one layer's output, for one picture
PARAMETERS = 1_000_000_000
TREE_DEPTH = 256  # each level of a WordTree is a step of its own
PICTURE_BYTES = 2_000_000_000
PICTURE_PIXELS = 2**30  # OpenCV's own limit: 32,768 by 32,768
TILES = 20_000  # of one picture; the largest one has 10,000 at 416 pixels
DRAWN_BOXES = 10_000  # on one picture, which they cover long before that
DRAWN_PIXELS = 1_000  # a line's thickness, or the height of a label's text


SMALLER_SIZE = "use a smaller size"

# What torch, CUDA, MPS, OpenCV, ONNX Runtime, OpenVINO and C++ say. Few of their errors have a class of their own.
_FAILED_ALLOCATION = re.compile(
    "can't allocate memory|not enough memory|out of memory|failed to allocate|alloc_failed|bad_alloc", re.IGNORECASE
)


class LackOfMemoryError(DarknetError, MemoryError):
    """The job is within the limits, but too large for this machine."""


class TooLargeError(DarknetError):
    """A picture has more pixels than its limit."""


def checked_size(size: object) -> Size:
    """Return a user's (width, height) as two ints, or raise if it is anything else or past the limit."""
    match size:
        case (Integral() as width, Integral() as height):
            if all(1 <= int(side) <= SIDE for side in (width, height)):
                return int(width), int(height)
            raise DarknetError(f"size {width}x{height}: each side must be from 1 to the limit of {SIDE:,}")
    raise DarknetError(f"size must be (width, height), such as (416, 416), not {size!r}")


def checked_fraction(name: str, value: float) -> float:
    """Return the value of the option `name` as a float, or raise if it is not from 0 to 1."""
    if not (isinstance(value, Real) and 0 <= value <= 1):
        raise DarknetError(f"{name} must be a number from 0 to 1, not {value!r}")
    return float(value)


def is_as_darknet(pixels: object) -> bool:
    """Read the option `pixels`: whether to read every picture as C Darknet does, even if that leaves it blank."""
    if pixels not in ("auto", "darknet"):
        raise DarknetError(f"pixels must be auto or darknet, not {pixels!r}")
    return pixels == "darknet"


def require_memory(needed: int, job: str, advice: str) -> None:
    """Refuse a job that needs more bytes than this process could ever get.

    Linux grants more memory than it has and then kills the process that uses it, so a known need is checked up front.
    """
    most = all_memory()
    if needed > most:
        raise LackOfMemoryError(
            f"there is too little memory for {job}: it needs at least {needed / 1e9:,.1f} GB, "
            f"and this machine has {most / 1e9:,.1f} GB; {advice}"
        )


@contextmanager
def explaining_lack_of_memory(job: str, advice: str) -> Iterator[None]:
    """Raise a LackOfMemoryError if an allocation in the block fails, in whichever library."""
    try:
        yield
    except DarknetError:
        raise
    except Exception as error:
        if isinstance(error, MemoryError) or _FAILED_ALLOCATION.search(str(error)):
            raise LackOfMemoryError(f"there is too little memory for {job}; {advice}") from error
        raise


def all_memory() -> float:
    """The bytes of memory and swap on Linux, within a container's limit. Other systems refuse what they lack."""
    try:
        kibibytes = dict(re.findall(r"(\w+): +(\d+)", Path("/proc/meminfo").read_text()))
    except OSError:
        return inf
    budget = proclimits.get_memory_budget()
    memory = budget.limit if budget else 1024 * int(kibibytes["MemTotal"])
    return memory + 1024 * int(kibibytes["SwapTotal"])
