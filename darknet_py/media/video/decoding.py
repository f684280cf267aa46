"""Decoding the video in an open file or stream, and noticing where it is damaged."""

from collections.abc import Iterator
from typing import Any, cast

import av
import numpy as np
from av.container import InputContainer
from av.video.reformatter import VideoReformatter

from ...base.errors import DarknetError
from ...base.types import Pixels
from .playback import plausible_rate

_STATE_THEIR_LENGTH = {"mov", "avi", "matroska", "flv"}  # for other containers FFmpeg may only estimate it
_SKIP_DAMAGE_QUIETLY = {"matroska", "flv"}
_SLACK_SECONDS = 0.5
_MOST_FAILED_READS = 100  # in a row, after which nothing more is to be had
_MOST_BYTES_BETWEEN_PACKETS = 200  # what a container itself puts there
# Before release 19, which needs Python 3.12 and has no such argument, PyAV refuses a title that is not UTF-8.
_ANY_METADATA: dict[str, Any] = {"metadata_errors": "ignore"} if int(av.__version__.split(".")[0]) < 19 else {}


def open_container(address: str, options: dict[str, str], timeout: float | None = None) -> InputContainer:
    """Open a file or a URL for reading, with these options for FFmpeg."""
    return av.open(address, "r", options=options, timeout=timeout, **_ANY_METADATA)


class Decoder:
    """Iterating gives every frame that can be decoded, with its time. `require_whole` then tells of any others."""

    def __init__(self, container: InputContainer, name: object) -> None:
        stream = container.streams.best("video")
        if not isinstance(stream, av.VideoStream) or stream.codec_context is None:
            raise DarknetError(f"{name}: cannot open it: it holds no video that FFmpeg can decode")
        self.container, self.stream, self._name = container, stream, name
        self.format = container.format.name.partition(",")[0]
        self.rate = plausible_rate(float(stream.average_rate or stream.guessed_rate or 0))
        self.start = float((stream.start_time or 0) * (stream.time_base or 0))  # in seconds, on the container's clock
        self._converter = VideoReformatter()
        self._frames, self._seconds, self._end = 0, -1 / self.rate, 0.0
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

    def image(self, frame: av.VideoFrame) -> Pixels:
        """The frame as BGR, turned upright as a phone's recording asks."""
        image = self._converter.reformat(frame, format="bgr24", interpolation="BICUBIC").to_ndarray()
        return cast(Pixels, np.ascontiguousarray(np.rot90(image, round(frame.rotation / 90))))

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
        if self.format in _STATE_THEIR_LENGTH and self._end < self.stated_seconds - max(_SLACK_SECONDS, 2 / self.rate):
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
        if self._frames and seconds < self._seconds - _SLACK_SECONDS:  # as where two recordings were joined
            self._resets += self._seconds + 1 / self.rate - seconds
            return self._seconds + 1 / self.rate
        return seconds

    def _note_damage(self) -> None:
        if self._damaged_at is None:
            self._damaged_at = max(self._seconds, 0)

    def _packets(self) -> Iterator["av.Packet[Any] | None"]:
        """The video's packets, and then None, which has the decoder give up the frames that it still holds."""
        position, has_leapt, video_end = 0, False, 0
        for packet in self._demuxed():
            is_leap = 0 < position < (packet.pos or 0) - _MOST_BYTES_BETWEEN_PACKETS
            position, has_leapt = max(position, packet.pos or 0) + packet.size, has_leapt or is_leap
            if packet.pts is not None and packet.time_base:
                start, length = (float(ticks * packet.time_base) for ticks in (packet.pts, packet.duration or 0))
                # Some containers pass over damage without a word. Only a leap in both place and time gives it away.
                if self.format in _SKIP_DAMAGE_QUIETLY and is_leap and start > self._end + 0.5 / self.rate:
                    self._note_damage()
                self._end = max(self._end, start + length)
            if packet.stream.index == self.stream.index:
                video_end = (packet.dts or 0) + (packet.duration or 1)
                if packet.is_corrupt:
                    self._note_damage()
                yield packet
        # An AVI's clock only counts its frames, so there the lost time shows at the end.
        self._has_lost_frames = self.format == "avi" and has_leapt and video_end < self.stream.frames
        yield None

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
