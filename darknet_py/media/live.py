"""Reading a camera or a stream, which goes on whether or not its frames are taken, and may break off."""

import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import partial
from typing import cast

import av
import av.logging
import cv2

from ..base.errors import DarknetError, log, option
from ..base.types import Pixels
from .decoding import from_array, with_channels
from .pictures import Frame, Live, Playback, Reading, plausible_rate
from .video import Decoder, open_container

LAG_SECONDS = 2.0
STALL_SECONDS = 20.0
FIRST_PAUSE_SECONDS = 0.5
_LONGEST_PAUSE_SECONDS = 30.0
_OPTIONS = {"rtsp_flags": "prefer_tcp", "analyzeduration": "1000000"}  # FFmpeg would study a stream for 5 s
_UNTIMED = {"mpjpeg", "mjpeg", "jpeg_pipe", "h264", "hevc"}  # FFmpeg makes their times up, at 25 frames a second
_MOST_BYTES = 256_000_000  # past this the source itself has to wait


@dataclass(frozen=True)
class Arrival:
    """A frame as it came in. It is turned into BGR only if it is used."""

    image: Callable[[bool], Pixels]  # its argument is `as_darknet`
    size: int  # in bytes
    seconds: float
    rate: float
    is_live: bool = True  # False for a file behind a URL, which loses no frame by waiting
    is_snapshot: bool = False
    number: int = 0
    arrived: float = field(default_factory=time.monotonic)
    clock: datetime = field(default_factory=lambda: datetime.now().astimezone())

    @property
    def timestamp(self) -> str | None:
        return self.clock.isoformat(timespec="milliseconds") if self.is_live or self.is_snapshot else None


def read_live(source: Live, reading: Reading, playback: Playback) -> Iterator[Frame]:
    """The frames of a camera or a stream. It raises when that drops or stalls, unless it is to reconnect."""
    stop = threading.Event()
    arrivals = _across_connections(source, playback, stop)
    # A camera's driver keeps only a few frames, so a slow reader cannot fall far behind it.
    if playback.latest or isinstance(source.address, str):
        arrivals = _through_a_backlog(arrivals, stop, source, playback.latest)
    with closing(arrivals):
        for arrival in arrivals:
            image = arrival.image(reading.as_darknet)
            rate = arrival.rate / playback.every
            pixels = with_channels(image, reading.channels)
            yield Frame(
                image, pixels, str(source), arrival.number, arrival.seconds, rate, arrival.is_live, arrival.timestamp
            )


def _through_a_backlog(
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

    receiver = threading.Thread(target=receive, daemon=True)  # a stalled read must not keep Python alive
    receiver.start()
    may_warn = not latest
    try:
        while True:
            with changed:
                changed.wait_for(lambda: waiting or ending)
                if not waiting:
                    break
                was_full = is_full()
                arrival = waiting.popleft()
                changed.notify_all()
            if may_warn and arrival.is_live and (was_full or time.monotonic() - arrival.arrived > LAG_SECONDS):
                log.warning("%s: the results are falling behind it; %s skips frames", source, option("latest", True))
                may_warn = False
            yield arrival
        if ending[0]:
            raise ending[0]
    finally:
        with changed:
            stop.set()
            changed.notify_all()
        receiver.join(timeout=1)


def _across_connections(source: Live, playback: Playback, stop: threading.Event) -> Generator[Arrival, None, None]:
    """The wanted frames, whose numbers and times run on from one connection to the next."""
    connect: Callable[[Live], Iterator[Arrival]] = _camera if isinstance(source.address, int) else _stream
    number = 0
    pause = FIRST_PAUSE_SECONDS
    started = None
    is_live = True
    while not stop.is_set():
        offset = None
        try:
            for arrival in connect(source):
                if offset is None:
                    now = time.monotonic()
                    started = started or now
                    pause = FIRST_PAUSE_SECONDS
                    is_live = arrival.is_live
                    offset = now - started - arrival.seconds
                if number % playback.every == 0:
                    yield replace(arrival, number=number, seconds=arrival.seconds + offset)
                number += 1
            return
        except DarknetError as error:
            if not (playback.reconnect and is_live):  # a file would start again from its beginning
                raise
            log.warning("%s; trying again in %g s", error, pause)
        stop.wait(pause)
        pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)


def _camera(source: Live) -> Iterator[Arrival]:
    """OpenCV reads cameras, since it knows each system's way to find one by its index."""
    capture = cv2.VideoCapture(source.address)
    try:
        if not capture.isOpened():
            raise DarknetError(f"{source}: cannot open it: it is absent or gives no video")
        rate = plausible_rate(capture.get(cv2.CAP_PROP_FPS))
        while (read := capture.read())[0]:
            image = cast(Pixels, read[1])
            yield Arrival(partial(from_array, image, 3), image.nbytes, time.monotonic(), rate)
        raise DarknetError(f"{source}: it has stopped giving frames")
    finally:
        capture.release()


def _stream(source: Live) -> Iterator[Arrival]:
    """FFmpeg's log, if a program has turned it on, quotes requests with their passwords. So it is dropped here."""
    with av.logging.Capture() as captured:
        for arrival in _arrivals_from_url(source):
            captured.clear()
            yield arrival


def _arrivals_from_url(source: Live) -> Iterator[Arrival]:
    """A URL with a stated length is a file that lies elsewhere, whose end is no error."""
    try:
        container = open_container(str(source.address), _OPTIONS, STALL_SECONDS)
    except av.FFmpegError as error:  # whose own text has the URL, with any password
        raise DarknetError(f"{source}: cannot open it: {_cause(error)}") from None
    with container:
        decoder = Decoder(container, source)
        # A camera's snapshot is known by the suffix of its URL, or else by its bytes and its stated length.
        is_picture = decoder.format == "image2" or (decoder.format.endswith("_pipe") and (container.size or 0) > 0)
        is_live = not (container.duration or is_picture)
        try:
            for frame, seconds in decoder:
                moment = time.monotonic() if is_live and decoder.format in _UNTIMED else seconds
                size = sum(plane.buffer_size for plane in frame.planes)
                yield Arrival(partial(decoder.image, frame), size, moment, decoder.rate, is_live, is_picture)
        except av.FFmpegError as error:
            raise DarknetError(f"{source}: the stream dropped: {_cause(error)}") from None
        if is_live:
            raise DarknetError(f"{source}: the stream dropped: the other side ended it")
        decoder.require_whole()


def _cause(error: av.FFmpegError) -> str:
    return f"it stalled for {STALL_SECONDS:g} s" if isinstance(error, av.ExitError) else str(error.strerror)
