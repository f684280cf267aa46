"""Passing a job's results on to viewers, who come and go, and may be slow."""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path

from ..base.types import Pixels
from ..media.pictures import encoded

MOST_VIEWERS = 32
ROWS_KEPT = 256
BOUNDARY = "mjpegstream"  # as in C (MJPG_sender)
MJPEG = f"multipart/x-mixed-replace; boundary={BOUNDARY}"
_BEAT_SECONDS = 1


class Broadcast:
    """Keeps the newest few messages. So the publisher never waits, and a viewer that falls behind loses some."""

    def __init__(self, kept: int) -> None:
        self._messages: deque[Callable[[], bytes]] = deque(maxlen=kept)
        self._count = 0
        self._is_closed = False
        self._changed = threading.Condition()
        self._making = threading.Lock()

    def publish(self, make: Callable[[], bytes]) -> None:
        """A message is made only if a viewer wants it: once, and on that viewer's thread."""
        with self._changed:
            self._messages.append(cache(make))
            self._count += 1
            self._changed.notify_all()

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()

    def newest(self) -> bytes | None:
        return self._made(self._messages[-1]) if self._messages else None

    def follow(self) -> Iterator[list[bytes]]:
        """The messages that are new each time. The list is empty at first, and after each second with none."""
        seen = self._count
        yield []

        def has_news() -> bool:
            return self._count > seen or self._is_closed

        while self._count > seen or not self._is_closed:
            with self._changed:
                self._changed.wait_for(has_news, _BEAT_SECONDS)
                new = list(self._messages)[seen - self._count :] if self._count > seen else []
                seen = self._count
            yield [self._made(make) for make in new]

    def _made(self, make: Callable[[], bytes]) -> bytes:
        with self._making:
            return make()


def as_jpeg(draw: Callable[[], Pixels], quality: int) -> bytes:
    return encoded(draw(), Path("frame.jpg"), quality)


def as_part(jpeg: bytes) -> bytes:
    """One frame of an MJPEG stream."""
    return f"--{BOUNDARY}\r\nContent-Type: image/jpeg\r\nContent-Length: {len(jpeg)}\r\n\r\n".encode() + jpeg
