"""Decoding video with FFmpeg, from a file or a stream, and noticing where it is damaged."""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from fractions import Fraction
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple, cast

import av
import av.filter
import numpy as np
from av.container import InputContainer

from ..base.errors import DarknetError
from ..base.files import translating_os_errors
from ..base.types import Pixels
from . import blank
from .decoding import with_channels
from .pictures import Frame, Reading, plausible_rate

_STATE_THEIR_LENGTH = {"mov", "avi", "matroska", "flv"}  # for other containers FFmpeg may only estimate it
_SKIP_DAMAGE_QUIETLY = {"matroska", "flv"}
SLACK_SECONDS = 0.5
_MOST_FAILED_READS = 100  # in a row, after which nothing more is to be had
_MOST_BYTES_BETWEEN_PACKETS = 200  # what a container itself puts there
_LEAST_PAUSE_BETWEEN_CLIPS = 10.0  # seconds. A shorter one is taken for lost frames
_HDR_TRANSFERS = {16, 18}  # FFmpeg's numbers for PQ and HLG
# Before release 19, which needs Python 3.12 and has no such argument, PyAV refuses a title that is not UTF-8.
_ANY_METADATA: dict[str, Any] = {"metadata_errors": "ignore"} if int(av.__version__.split(".")[0]) < 19 else {}

# A codec that is freed waits for its threads, and a forked child has none. So a child collects only its own garbage.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=gc.freeze)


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


@contextmanager
def opened(path: Path) -> Iterator["Decoder"]:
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


def open_container(address: str, options: dict[str, str], timeout: float | None = None) -> InputContainer:
    """Open a file or a URL for reading, with these options for FFmpeg."""
    return av.open(address, "r", options=options, timeout=timeout, **_ANY_METADATA)


class _Suspect(NamedTuple):
    """A packet of video that the container flagged as corrupt, or one of the next two."""

    is_corrupt: bool
    is_keyframe: bool
    pause: float  # the seconds since the end of the packet before it


class Decoder:
    """Iterating gives every frame that can be decoded, with its time. `require_whole` then tells of any others."""

    def __init__(self, container: InputContainer, name: object) -> None:
        stream = container.streams.best("video")
        if not isinstance(stream, av.VideoStream) or stream.codec_context is None:
            raise DarknetError(f"{name}: cannot open it: it holds no video that FFmpeg can decode")
        self.container = container
        self.stream = stream
        self._name = name
        self.format = container.format.name.partition(",")[0]
        self.rate = plausible_rate(float(stream.average_rate or stream.guessed_rate or 0))
        self.start = float((stream.start_time or 0) * (stream.time_base or 0))  # in seconds, on the container's clock
        self._frames = 0  # how many have been decoded
        self._seconds = -1 / self.rate  # the time of the last of them
        self._end = 0.0  # the time at which the last packet of any stream ends
        self._resets = 0.0  # the seconds by which the clock has been set back so far
        self._damaged_at: float | None = None
        self._has_lost_frames = False

    def __iter__(self) -> Iterator[tuple[av.VideoFrame, float]]:
        for packet in self._packets():
            try:
                frames = self.stream.decode(packet)
            except av.FFmpegError:
                self._note_damage()
                continue
            for frame in frames:
                self._seconds = self._time_of(frame)
                self._frames += 1
                if frame.is_corrupt:
                    self._note_damage()
                yield frame, self._seconds

    def image(self, frame: av.VideoFrame, as_darknet: bool) -> Pixels:
        """The frame as BGR, turned upright as a phone's recording asks."""
        is_hdr = frame.color_trc in _HDR_TRANSFERS and not as_darknet
        kind = frame.width, frame.height, frame.format.name, is_hdr
        idle = _idle_converters(os.getpid(), kind, frame.colorspace, frame.color_range)
        try:
            converter = idle.pop()
        except IndexError:
            converter = _to_bgr(*kind)
        converter.push(frame)
        image = cast(Pixels, converter.pull().to_ndarray())
        idle.append(converter)
        if frame.format.components[0].bits > 8 and not (as_darknet or is_hdr):
            image = _never_blank(frame, image)
        return np.ascontiguousarray(np.rot90(image, round(frame.rotation / 90)))

    @property
    def stated_seconds(self) -> float:
        """The length that the container gives, or 0. It may be that of the sound, where that runs longer."""
        if self.format == "avi":  # FFmpeg scales its duration down to fit a file that was cut short
            return float(self.stream.frames * (self.stream.time_base or 0))
        if self.stream.duration and self.stream.time_base:
            return float(self.stream.duration * self.stream.time_base)
        return (self.container.duration or 0) / av.time_base

    def require_whole(self) -> None:
        """After the last frame, raise if any part was lost."""
        if not self._frames:
            raise DarknetError(f"{self._name}: it opens, but gives no frame that FFmpeg can decode")
        done = f"the {self._frames} frames that could be read were used"
        if self.format in _STATE_THEIR_LENGTH and self._end < self.stated_seconds - max(SLACK_SECONDS, 2 / self.rate):
            raise DarknetError(f"{self._name}: it ends after {self._end:.1f} of {self.stated_seconds:.1f} s; {done}")
        if self._damaged_at is not None:
            raise DarknetError(f"{self._name}: it is damaged, first near {self._damaged_at:.1f} s; {done}")
        if self._has_lost_frames:
            raise DarknetError(f"{self._name}: it is damaged; {done}")

    def _time_of(self, frame: av.VideoFrame) -> float:
        """AVI has only the times of decoding, which run a few frames ahead where frames are reordered."""
        ticks = frame.dts if self.format == "avi" else frame.pts
        if ticks is None or not self.stream.time_base:
            return self._seconds + 1 / self.rate
        seconds = float(ticks * self.stream.time_base)
        if self.format == "avi" and not self._frames:
            self.start = seconds
        seconds += self._resets - self.start
        if self._frames and seconds < self._seconds - SLACK_SECONDS:  # as where two recordings were joined
            self._resets += self._seconds + 1 / self.rate - seconds
            return self._seconds + 1 / self.rate
        return seconds

    def _note_damage(self) -> None:
        if self._damaged_at is None:
            self._damaged_at = max(self._seconds, 0)

    def _packets(self) -> Iterator["av.Packet[Any] | None"]:
        """The video's packets, and then None, which has the decoder give up the frames that it still holds."""
        position = 0  # in bytes
        video_end = 0  # in the stream's ticks
        has_leapt = False
        suspects: list[_Suspect] = []
        for packet in self._demuxed():
            is_leap = 0 < position < (packet.pos or 0) - _MOST_BYTES_BETWEEN_PACKETS
            has_leapt |= is_leap
            position = max(position, packet.pos or 0) + packet.size
            if packet.pts is not None and packet.time_base:
                start = float(packet.pts * packet.time_base)
                length = float((packet.duration or 0) * packet.time_base)
                # Some containers pass over damage without a word. Only a leap in both place and time gives it away.
                if self.format in _SKIP_DAMAGE_QUIETLY and is_leap and start > self._end + 0.5 / self.rate:
                    self._note_damage()
                self._end = max(self._end, start + length)
            if packet.stream.index == self.stream.index:
                pause = float(((packet.dts or 0) - video_end) * (packet.time_base or 0))
                video_end = (packet.dts or 0) + (packet.duration or 1)
                if suspects or packet.is_corrupt:
                    suspects.append(_Suspect(packet.is_corrupt, packet.is_keyframe, pause))
                if len(suspects) == 3:
                    if not self._is_a_join(*suspects[1:]):
                        self._note_damage()
                    suspects.clear()
                yield packet
        if suspects:
            self._note_damage()
        # An AVI's clock only counts its frames, so there the lost time shows at the end.
        self._has_lost_frames = self.format == "avi" and has_leapt and video_end < self.stream.frames
        yield None

    def _is_a_join(self, last: _Suspect, first: _Suspect) -> bool:
        """Whether these two packets, which follow a flagged one, are the last of a .ts clip and the first of another.

        Each clip counts its packets from 0. FFmpeg takes that for a loss, and flags the frame before the last.
        """
        half_a_frame = 0.5 / self.rate
        ends_whole = not last.is_corrupt and last.pause < half_a_frame
        starts_whole = first.is_keyframe and not first.is_corrupt
        has_lost_frames = half_a_frame < first.pause < _LEAST_PAUSE_BETWEEN_CLIPS
        return self.format == "mpegts" and ends_whole and starts_whole and not has_lost_frames

    def _demuxed(self) -> Iterator["av.Packet[Any]"]:
        """The packets of all the streams. Reading goes on past bad data."""
        failures = 0
        while failures < _MOST_FAILED_READS:
            try:
                for packet in self.container.demux():
                    if packet.size:
                        failures = 0
                        yield packet
                return
            except IndexError:  # PyAV's, at the very end, if a stream has appeared since the file was opened
                return
            except av.InvalidDataError:
                self._note_damage()
                failures += 1


@lru_cache(maxsize=16)
def _idle_converters(*_: object) -> list[av.filter.Graph]:
    """Those for one kind of frame, which videos share.

    Only a full collection of garbage frees one, with its threads and its frames. So if each video had its own, a camera
    that keeps dropping would fill the memory.
    """
    return []


def _to_bgr(width: int, height: int, pixel_format: str, is_hdr: bool) -> av.filter.Graph:
    """Filters reuse their frames' memory, and so take a quarter of the time that PyAV's `reformat` does.

    For HDR, the perceptual intent keeps highlights, which FFmpeg's default clips.
    """
    scale = "out_primaries=bt709:out_transfer=bt709:intent=perceptual" if is_hdr else "flags=bicubic:threads=1"
    graph = av.filter.Graph()
    graph.link_nodes(
        graph.add_buffer(None, width, height, av.VideoFormat(pixel_format), time_base=Fraction(1)),
        graph.add("scale", scale),
        graph.add("format", "bgr24"),
        graph.add("buffersink"),
    ).configure()
    return graph


def _never_blank(frame: av.VideoFrame, image: Pixels) -> Pixels:
    """A frame of more than 8 bits may hold a sensor's raw values, which are treated as in a still picture."""
    if frame.format.is_rgb:
        return blank.to_8_bits(frame.to_ndarray(format="rgb48le")[..., ::-1], image)
    is_grey = frame.format.name.startswith("gray")
    if not is_grey and frame.format.components[0].bits < 16:  # ordinary 10-bit video, whose dark scenes are meant so
        return image
    plane = frame.planes[0] if frame.format.name.endswith("16le") else frame.reformat(format="gray16le").planes[0]
    brightness = np.frombuffer(bytes(plane), "<u2").reshape(plane.height, -1, 1)[:, : plane.width]
    top_bits = (brightness >> 8).astype(np.uint8)
    shown = blank.to_8_bits(brightness, top_bits)
    return image if shown is top_bits else with_channels(shown, 3)
