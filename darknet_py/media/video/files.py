"""Reading a video file."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import av

from ...base.errors import DarknetError
from ...formats.files import translating_os_errors
from ..pictures import Frame, Reading, with_channels
from .decoding import Decoder, open_container


@contextmanager
def opened(path: Path) -> Iterator[Decoder]:
    with translating_os_errors(path):
        try:
            # FFmpeg would take a relative "a:b" for a protocol, and would follow a playlist onto the network.
            container = open_container(str(path.absolute()), {"protocol_whitelist": "file"})
        except (FileNotFoundError, PermissionError, IsADirectoryError):
            raise
        except av.FFmpegError as error:
            raise DarknetError(f"{path}: cannot open it: it is damaged or not a video") from error
    with container:
        try:
            yield Decoder(container, path)
        except av.FFmpegError as error:
            raise DarknetError(f"{path}: cannot read it to its end: {error.strerror}") from error


def read_file(path: Path, reading: Reading, every: int) -> Iterator[Frame]:
    """One in `every` frames. Damage is passed over, and is raised once the rest has been given."""
    with opened(path) as decoder:
        decoder.stream.codec_context.thread_type = "AUTO"
        for number, (decoded, seconds) in enumerate(decoder):
            if number % every == 0:
                image = decoder.image(decoded, reading.as_darknet)
                pixels = with_channels(image, reading.channels)
                yield Frame(image, pixels, str(path), number, seconds, decoder.rate / every)
        decoder.require_whole()


def stated_frames(path: Path) -> int:
    """About how many frames a video has, or 0 if it does not say. A pipe can be read only once, so it gives 0."""
    if path.is_file():
        with suppress(DarknetError), opened(path) as decoder:
            return decoder.stream.frames or round(decoder.stated_seconds * decoder.rate)
    return 0
