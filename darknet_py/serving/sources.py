"""What the server knows of each camera, stream or video that its job is reading."""

import time
from collections import Counter, deque
from collections.abc import Callable
from functools import partial

from ..base.types import Pixels
from ..predict.results import Detections
from ..predict.sinks import Row
from .broadcast import Broadcast, as_jpeg

_JPEG_QUALITY = 80
_RECENT_SECONDS = 5


class WatchedSource:
    """The job's threads write to it, and the server's read from it."""

    def __init__(self, name: str) -> None:
        self.video = Broadcast(kept=1)
        self._name = name
        self._state = "waiting"
        self._cause = ""
        self._frames = 0
        self._counts = Counter[str]()
        self._times: deque[float] = deque(maxlen=100)  # of the latest results

    def set_state(self, state: str, cause: str) -> None:
        self._state = state
        self._cause = cause.removeprefix(f"{self._name}: ")

    def add(self, found: Detections, draw: Callable[[], Pixels]) -> None:
        self._frames += 1
        self._counts = Counter(found.name)
        self._times.append(time.monotonic())
        self.video.publish(partial(as_jpeg, draw, _JPEG_QUALITY))

    def status(self) -> Row:
        """`rate` is the results in a second, of late. `counts` has the objects of the newest frame, by class."""
        now = time.monotonic()
        times = self._times.copy()
        interval = (times[-1] - times[0]) / len(times) if times else 0  # which is long with a slow model
        recent = [moment for moment in times if moment > now - _RECENT_SECONDS - 2 * interval]
        is_stalled = self._state == "live" and self._frames and not recent
        is_running = self._state == "live" and len(recent) > 1
        return {
            "name": self._name,
            "state": "stalled" if is_stalled else self._state,
            "error": self._cause or None,
            "rate": round((len(recent) - 1) / (now - recent[0]), 1) if is_running else 0,
            "frames": self._frames,
            "counts": dict(self._counts.most_common()),
        }
