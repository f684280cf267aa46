"""The frames of a live source that wait for a slower reader."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import dataclass, field

from ...base.types import Pixels

LAG_SECONDS = 2.0
_MOST_BYTES = 256_000_000  # past this the source itself has to wait

_log = logging.getLogger("darknet_py")


@dataclass(frozen=True)
class Arrival:
    """A frame as it came in. It is turned into BGR only if it is used."""

    image: Callable[[bool], Pixels]  # its argument is `as_darknet`
    size: int  # in bytes
    seconds: float
    rate: float
    is_live: bool = True  # False for a file behind a URL, which loses no frame by waiting
    number: int = 0
    arrived: float = field(default_factory=time.monotonic)


def through_a_backlog(
    arrivals: Generator[Arrival, None, None], stop: threading.Event, source: object, latest: bool
) -> Generator[Arrival, None, None]:
    """Take the arrivals on a thread as they come, and hand them on: all in order, or with `latest` only the newest.

    `stop` is set once the caller has had enough.
    """
    waiting: deque[Arrival] = deque()
    ending: list[Exception | None] = []
    changed = threading.Condition()

    def is_full() -> bool:
        return bool(waiting) and len(waiting) * waiting[-1].size > _MOST_BYTES

    def receive() -> None:
        failure = None
        try:
            with closing(arrivals):
                for arrival in arrivals:
                    with changed:
                        if latest and arrival.is_live:
                            waiting.clear()
                        changed.wait_for(lambda: stop.is_set() or not is_full())
                        if stop.is_set():
                            break
                        waiting.append(arrival)
                        changed.notify_all()
        except Exception as error:  # it is raised in the caller's thread, after the frames that came before it
            failure = error
        with changed:
            ending.append(failure)
            changed.notify_all()

    (receiver := threading.Thread(target=receive, daemon=True)).start()  # a stalled read must not keep Python alive
    may_warn = not latest
    try:
        while True:
            with changed:
                changed.wait_for(lambda: waiting or ending)
                if not waiting:
                    break
                was_full, arrival = is_full(), waiting.popleft()
                changed.notify_all()
            if may_warn and arrival.is_live and (was_full or time.monotonic() - arrival.arrived > LAG_SECONDS):
                _log.warning("%s: the results are falling behind it; --latest skips frames to keep up", source)
                may_warn = False
            yield arrival
        if ending[0]:
            raise ending[0]
    finally:
        with changed:
            stop.set()
            changed.notify_all()
        receiver.join(timeout=1)
