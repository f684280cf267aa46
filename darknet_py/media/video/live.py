"""Reading a camera or a stream, which goes on whether or not its frames are taken, and may break off."""

import logging
import threading
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import cast

import av
import av.logging
import cv2

from ...base.errors import DarknetError
from ...base.types import Pixels
from ..decoding import from_array
from ..pictures import Frame, Reading, with_channels
from .backlog import Arrival, through_a_backlog
from .decoding import Decoder, open_container
from .playback import Live, Playback, plausible_rate

STALL_SECONDS = 20.0
FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.5, 30.0
_OPTIONS = {"rtsp_flags": "prefer_tcp", "analyzeduration": "1000000"}  # FFmpeg would study a stream for 5 s
_UNTIMED = {"mpjpeg", "mjpeg", "jpeg_pipe", "h264", "hevc"}  # FFmpeg makes their times up, at 25 frames a second

_log = logging.getLogger("darknet_py")


def read_live(source: Live, reading: Reading, playback: Playback) -> Iterator[Frame]:
    """The frames of a camera or a stream. It raises when that drops or stalls, unless it is to reconnect."""
    stop = threading.Event()
    arrivals = _across_connections(source, playback, stop)
    # A camera's driver keeps only a few frames, so a slow reader cannot fall far behind it.
    if playback.latest or isinstance(source.address, str):
        arrivals = through_a_backlog(arrivals, stop, source, playback.latest)
    with closing(arrivals):
        for arrival in arrivals:
            image, rate = arrival.image(reading.as_darknet), arrival.rate / playback.every
            pixels = with_channels(image, reading.channels)
            yield Frame(image, pixels, str(source), arrival.number, arrival.seconds, rate, arrival.is_live)


def _across_connections(source: Live, playback: Playback, stop: threading.Event) -> Generator[Arrival, None, None]:
    """The wanted frames, whose numbers and times run on from one connection to the next."""
    connect: Callable[[Live], Iterator[Arrival]] = _camera if isinstance(source.address, int) else _stream
    number, pause, started, is_live = 0, FIRST_PAUSE_SECONDS, None, True
    while not stop.is_set():
        offset = None
        try:
            for arrival in connect(source):
                if offset is None:
                    now = time.monotonic()
                    started, pause, is_live = started or now, FIRST_PAUSE_SECONDS, arrival.is_live
                    offset = now - started - arrival.seconds
                if number % playback.every == 0:
                    yield replace(arrival, number=number, seconds=arrival.seconds + offset)
                number += 1
            return
        except DarknetError as error:
            if not (playback.reconnect and is_live):  # a file would start again from its beginning
                raise
            _log.warning("%s; trying again in %g s", error, pause)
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
    with av.logging.Capture() as log:
        for arrival in _arrivals_from_url(source):
            log.clear()
            yield arrival


def _arrivals_from_url(source: Live) -> Iterator[Arrival]:
    """A URL with a stated length is a file that lies elsewhere, whose end is no error."""
    try:
        container = open_container(str(source.address), _OPTIONS, STALL_SECONDS)
    except av.FFmpegError as error:  # whose own text has the URL, with any password
        raise DarknetError(f"{source}: cannot open it: {_cause(error)}") from None
    with container:
        decoder = Decoder(container, source)
        is_picture = decoder.format.endswith("_pipe") and (container.size or 0) > 0  # such as a camera's snapshot
        is_live = not (container.duration or is_picture)
        try:
            for frame, seconds in decoder:
                moment = time.monotonic() if is_live and decoder.format in _UNTIMED else seconds
                size = sum(plane.buffer_size for plane in frame.planes)
                yield Arrival(partial(decoder.image, frame), size, moment, decoder.rate, is_live)
        except av.FFmpegError as error:
            raise DarknetError(f"{source}: the stream dropped: {_cause(error)}") from None
        if is_live:
            raise DarknetError(f"{source}: the stream dropped: the other side ended it")
        decoder.require_whole()


def _cause(error: av.FFmpegError) -> str:
    return f"it stalled for {STALL_SECONDS:g} s" if isinstance(error, av.ExitError) else str(error.strerror)
