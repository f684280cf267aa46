"""Reading several cameras and streams at once. Each has a thread, and they take turns to hand over a frame.

A URL may also be a file that lies elsewhere, which shows only once it is open. Files keep the order they were given in.
"""

import re
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING

from ..base.errors import DarknetError, log, option
from ..base.machine import explaining_a_slim_install
from .decoding import with_channels
from .pictures import Frame, Live, Playback, Reading

if TYPE_CHECKING:  # it imports PyAV, which pictures do without
    from .live import Arrival

LAG_SECONDS = 2.0
_OPENING_SECONDS = 0.25  # how long a source that has not answered yet keeps the next from being opened
_POLL_SECONDS = 0.05
_MOST_BYTES = 256_000_000  # of all the frames that wait. Past this, the sources themselves have to wait
_NAMED_AS_A_FILE = re.compile(r"https?://[^?]*\.(mp4|m4v|mov|avi|mkv|webm)(\?.*)?", re.IGNORECASE)


@dataclass(eq=False)
class _Camera:
    """One source that is being read. `waiting` ends with None, or with the error that ended the source."""

    source: Live
    item: int
    waiting: deque["Arrival | Exception | None"] = field(default_factory=deque)
    is_live: bool | None = None  # False for a file, and None until that is known
    has_lagged: bool = False
    opened: float = field(default_factory=time.monotonic)
    thread: threading.Thread = field(init=False)


class Cameras:
    """The live sources of one run. Each method that waits yields their frames and errors meanwhile."""

    def __init__(self, reading: Reading, playback: Playback) -> None:
        self._reading = reading
        self._playback = playback
        self._cameras: list[_Camera] = []
        self._changed = threading.Condition()
        self._closed = threading.Event()

    def open(self, source: Live, item: int) -> Iterator[Frame | DarknetError]:
        """Start reading `source`, once the files before it are done."""
        with explaining_a_slim_install():
            from .live import across_connections
        yield from self._until(lambda: self._may_open(source))
        camera = _Camera(source, item)
        arrivals = across_connections(source, self._playback, self._closed, partial(self._set_state, camera))
        camera.thread = threading.Thread(target=self._receive, args=(camera, arrivals), daemon=True)  # a read may stall
        camera.thread.start()
        self._cameras.append(camera)

    def until_files_end(self) -> Iterator[Frame | DarknetError]:
        return self._until(lambda: all(camera.is_live for camera in self._cameras))

    def until_all_end(self) -> Iterator[Frame | DarknetError]:
        return self._until(lambda: not self._cameras)

    def one_round(self, *open_files: int) -> Iterator[Frame | DarknetError]:
        """A frame of each source that has one. This does not wait. It is given the item of any file that is open."""
        for camera in self._in_turn():
            if camera.waiting:
                yield from self._take(camera, open_files)

    def close(self) -> None:
        with self._changed:
            self._closed.set()
            self._changed.notify_all()
        deadline = time.monotonic() + 1
        for camera in self._cameras:
            camera.thread.join(deadline - time.monotonic())

    def _may_open(self, source: Live) -> bool:
        """A camera that is slow to answer holds up no other. A video is not opened early, or its server may hang up."""
        others = [camera for camera in self._cameras if not camera.is_live]
        if _NAMED_AS_A_FILE.fullmatch(str(source.address)):
            return not others
        return all(camera.is_live is None and time.monotonic() > camera.opened + _OPENING_SECONDS for camera in others)

    def _in_turn(self) -> list[_Camera]:
        """Those that are live, and the first that may be a file."""
        first = next((camera for camera in self._cameras if not camera.is_live), None)
        return [camera for camera in self._cameras if camera.is_live or camera is first]

    def _until(self, is_done: Callable[[], bool]) -> Iterator[Frame | DarknetError]:
        while not (is_done() or self._playback.stop.is_set()):
            with self._changed:
                self._changed.wait_for(lambda: any(camera.waiting for camera in self._in_turn()), _POLL_SECONDS)
            yield from self.one_round()

    def _take(self, camera: _Camera, open_files: tuple[int, ...]) -> Iterator[Frame | DarknetError]:
        with self._changed:
            arrival = camera.waiting.popleft()
            self._changed.notify_all()
        if arrival is None or isinstance(arrival, DarknetError):
            self._cameras.remove(camera)
            if arrival is not None:
                yield arrival
        elif isinstance(arrival, Exception):
            raise arrival
        else:
            self._warn_of_lag(camera, arrival)
            image = arrival.image(self._reading.as_darknet)
            yield Frame(
                image,
                with_channels(image, self._reading.channels),
                source=str(camera.source),
                number=arrival.number,
                time=arrival.seconds,
                rate=arrival.rate / self._playback.every,
                is_live=arrival.is_live,
                timestamp=arrival.timestamp,
                item=camera.item,
                open_items=(*open_files, *(each.item for each in self._cameras)),
            )

    def _warn_of_lag(self, camera: _Camera, arrival: "Arrival") -> None:
        is_half_full = self._is_full(camera, 2 * arrival.size)
        is_behind = is_half_full or time.monotonic() - arrival.arrived > LAG_SECONDS
        if is_behind and arrival.is_live and not (self._playback.latest or camera.has_lagged):
            log.warning("%s: the results are falling behind it; %s skips frames", camera.source, option("latest", True))
            camera.has_lagged = True

    def _is_full(self, camera: _Camera, frame_bytes: int) -> bool:
        return len(camera.waiting) * frame_bytes * len(self._cameras) > _MOST_BYTES

    def _set_state(self, camera: _Camera, state: str, cause: str = "") -> None:
        if state == "reconnecting":  # which may take for ever, so nothing can wait for it
            camera.is_live = True
        self._playback.on_state(camera.item, state, cause)

    def _receive(self, camera: _Camera, arrivals: Generator["Arrival", None, None]) -> None:
        """Run on the camera's own thread. An error is raised in the caller's, after the frames that came before it."""
        ending = None
        try:
            with closing(arrivals):
                for arrival in arrivals:
                    if self._closed.is_set():
                        break
                    self._add(camera, arrival)
            self._set_state(camera, "ended")
        except Exception as error:
            self._set_state(camera, "failed", str(error))
            ending = error
        with self._changed:
            camera.waiting.append(ending)
            self._changed.notify_all()

    def _add(self, camera: _Camera, arrival: "Arrival") -> None:
        """A local camera has no backlog here. Its driver keeps a few frames, so a reader never falls far behind."""
        is_local = isinstance(camera.source.address, int)

        def has_room() -> bool:
            return not camera.waiting or not (is_local or self._is_full(camera, arrival.size))

        with self._changed:
            camera.is_live = arrival.is_live
            if self._playback.latest and arrival.is_live:
                camera.waiting.clear()
            self._changed.wait_for(lambda: has_room() or self._closed.is_set())
            camera.waiting.append(arrival)
            self._changed.notify_all()
