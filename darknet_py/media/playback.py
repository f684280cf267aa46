"""What is read, and how: the address of a camera or a stream, and the options for video of any kind."""

import hmac
import os
from dataclasses import dataclass
from functools import cache, cached_property
from numbers import Integral

from ..base.addresses import HIDDEN, shown_address
from ..base.cache import fetch, store
from ..base.errors import DarknetError

USUAL_RATE = 30.0  # frames a second, for sources that state none


@dataclass(frozen=True, repr=False)
class Live:
    """A camera's index or a stream's URL. As text it is its `name`, so only `address` has any secret."""

    address: int | str

    def __repr__(self) -> str:
        return self.name

    @cached_property
    def name(self) -> str:
        """For messages and rows. Where a part is hidden, a tag tells this camera from others that differ only there."""
        if isinstance(self.address, int):
            return f"camera {self.address}"
        shown = shown_address(self.address)
        if HIDDEN not in shown:
            return shown
        tag = hmac.digest(_tag_key(), self.address.encode(errors="backslashreplace"), "sha256")
        return f"{shown} #{tag[:4].hex()}"


@cache
def _tag_key() -> bytes:
    """Random bytes that stay in the user's cache. Against a plain hash, anyone could try out passwords."""
    entry = b"the key for the tags of cameras.".hex()
    if not (parts := fetch(entry)):
        parts = [os.urandom(32)]
        store(entry, parts)
    return parts[0]


@dataclass(frozen=True)
class Playback:
    """The arguments of `Detector.stream` with the same names."""

    every: int = 1
    latest: bool = False
    reconnect: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.every, Integral) or self.every < 1:
            raise DarknetError(f"every must be a whole number from 1 up, not {self.every!r}")


EVERY_FRAME: Playback = Playback()


def plausible_rate(stated: float | None) -> float:
    return stated if stated and 0 < stated <= 1000 else USUAL_RATE
