"""The connection to one camera or stream, which may break off and be made again."""

import threading
import time
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import partial
from typing import cast

import av
import av.logging
import cv2

from ..base.errors import DarknetError, log
from ..base.types import Pixels
from .decoding import from_array
from .pictures import Live, Playback, plausible_rate
from .video import Decoder, open_container

STALL_SECONDS = 20.0
FIRST_PAUSE_SECONDS = 0.5
_LONGEST_PAUSE_SECONDS = 30.0
_OPTIONS = {"rtsp_flags": "prefer_tcp", "analyzeduration": "1000000"}  # FFmpeg would study a stream for 5 s
_UNTIMED = {"mpjpeg", "mjpeg", "jpeg_pipe", "h264", "hevc"}  # FFmpeg makes their times up, at 25 frames a second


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


def across_connections(
    source: Live, playback: Playback, stop: threading.Event, on_state: Callable[[str, str], object]
) -> Generator[Arrival, None, None]:
    """The wanted frames, whose numbers and times run on from one connection to the next.

    It raises when the source drops or stalls, unless it is to reconnect.
    """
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
                    on_state("live", "")
                if number % playback.every == 0:
                    yield replace(arrival, number=number, seconds=arrival.seconds + offset)
                number += 1
            return
        except DarknetError as error:
            if not (playback.reconnect and is_live):  # a file would start again from its beginning
                raise
            if not stop.is_set():
                log.warning("%s; trying again in %g s", error, pause)
                on_state("reconnecting", str(error))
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
