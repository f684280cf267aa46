"""The bytes of a .weights file: a header, then little-endian float32 arrays with nothing between them."""

import math
import struct
from ctypes import c_int32
from pathlib import Path
from typing import BinaryIO, Literal, NamedTuple, Self

import numpy as np

from ..base.errors import DarknetError
from ..base.types import Floats

FLOAT_BYTES = 4
BATCH_NORM_EPSILON = 1e-5  # added to a stored variance before its root is taken (normalize_cpu)

Transposed = Literal["never", "always", "if ancient"]  # in the file. The oldest files have [connected] transposed


class Header(NamedTuple):
    """The start of a .weights file: a version, and `seen`, the number of pictures that training has gone through.

    `seen` takes 8 bytes from version 0.2 on and 4 before it, so a header has 20 bytes or 16.
    """

    major: int = 0
    minor: int = 2
    revision: int = 5
    seen: int = 0

    @classmethod
    def parse(cls, start: bytes, path: Path) -> Self:
        """Read the header from the first bytes of the file at `path`."""
        try:
            version_only = cls(*struct.unpack_from("<3i", start))
            return cls(*version_only._layout.unpack_from(start))
        except struct.error:
            raise DarknetError(
                f"{path}: expected Darknet weights, but its {len(start)} bytes do not even hold a header; "
                "copy or download it again"
            ) from None

    @property
    def _layout(self) -> struct.Struct:
        # The oldest files hold floats where the version is, and C's sum overflows (load_weights_upto).
        return struct.Struct("<3iQ" if c_int32(10 * self.major + self.minor).value >= 2 else "<3iI")

    @property
    def size(self) -> int:
        return self._layout.size

    def __bytes__(self) -> bytes:
        return self._layout.pack(self.major, self.minor, self.revision, self.seen)


class Param(NamedTuple):
    """Describes one array of a layer: its shape, how it is stored and how it trains. It holds no values.

    Where no weights are loaded, the values are drawn uniformly from `initial - spread` to `initial + spread`.
    """

    name: str
    shape: tuple[int, ...]
    initial: float = 0
    spread: float = 0
    is_weight: bool = False  # as opposed to a bias or a batch norm scale; the key `clip` bounds only these
    decays: bool = False  # whether weight decay applies
    is_statistic: bool = False  # a running mean or variance, which training tracks and does not learn
    is_variance: bool = False
    is_stored: bool = True
    transposed: Transposed = "never"

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def parse(self, stored: bytearray, header: Header) -> Floats:
        """This array from its bytes in the file, in the layout that torch uses."""
        values = np.frombuffer(stored, "<f4")
        if self._is_transposed(header):
            values = np.ascontiguousarray(values.reshape(-1, self.shape[0]).T)
        return values.reshape(self.shape)

    def write(self, file: BinaryIO, header: Header, values: Floats) -> None:
        """Write this array at the file's current position, in the layout that C reads."""
        if self._is_transposed(header):
            values = values.reshape(self.shape[0], -1).T
        file.write(np.ascontiguousarray(values, "<f4").data)

    def _is_transposed(self, header: Header) -> bool:
        is_ancient = header.major > 1000 or header.minor > 1000
        return self.transposed == "always" or (self.transposed == "if ancient" and is_ancient)
