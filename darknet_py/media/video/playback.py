"""What is read, and how: the address of a camera or a stream, and the options for video of any kind."""

import re
from dataclasses import dataclass
from numbers import Integral

from ...base.errors import DarknetError

USUAL_RATE = 30.0  # frames a second, for sources that state none


@dataclass(frozen=True)
class Live:
    """A camera's index or a stream's URL."""

    address: int | str

    def __str__(self) -> str:
        """The address without any password, since this ends up in logs and JSON."""
        if isinstance(self.address, int):
            return f"camera {self.address}"
        return re.sub(r"(?<=://)[^/]*@", "", self.address)


@dataclass(frozen=True)
class Playback:
    """The arguments of `Detector.stream` with the same names."""

    every: int = 1
    latest: bool = False
    reconnect: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.every, Integral) or self.every < 1:
            raise DarknetError(f"every must be a whole number from 1 up, not {self.every!r}")


EVERY_FRAME = Playback()


def plausible_rate(stated: float | None) -> float:
    return stated if stated and 0 < stated <= 1000 else USUAL_RATE
