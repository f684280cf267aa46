"""Writing a video that a browser plays, with the timing and the sound of its source."""

import math
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from fractions import Fraction
from pathlib import Path
from typing import Any, Self, cast

import av
import av.filter
import cv2
from av.container import OutputContainer
from av.video.reformatter import VideoReformatter

from ..base.errors import warn
from ..base.file_kinds import PICTURE_SUFFIXES
from ..base.files import refused_by_system, suffix_of, translating_os_errors
from ..base.outputs import atomic, flush_to_disk
from ..base.types import Pixels
from .pictures import USUAL_RATE, Frame
from .video import SLACK_SECONDS, Decoder, opened

AddFrame = Callable[[Pixels, float], None]  # a BGR picture and its time in seconds

_H264_SUFFIXES = {".mp4", ".m4v", ".mov", ".mkv"}
_PIECE_SECONDS = 1
# An MP4's index comes last, so a file that is cut off has none. These options give each piece an index of its own, and
# make an ordinary MP4 of them at the end. Other containers ignore the first two.
_IN_PIECES = {"movflags": "hybrid_fragmented", "frag_duration": f"{_PIECE_SECONDS * 1_000_000}", "flush_packets": "1"}
_SAMPLES = 48_000  # of sound, each second
_TICK = Fraction(1, 90_000)  # of a second, which is the usual step of a video's clock
_SMPTE_170M = 6  # FFmpeg's number for the usual way from RGB to YUV. Untagged, a browser assumes another for HD


@contextmanager
def writing_video(
    path: Path, first: Frame, writing: Callable[[Path], AbstractContextManager[Path]] = atomic
) -> Iterator[AddFrame]:
    """Give a function that adds a frame. `first` says what the source is.

    The file is made by `writing`, and appears once it is complete. But a camera's cannot be made again, so it is a new
    file that grows in its place, and plays whenever it is cut off.
    """
    width, height = (side + side % 2 for side in first.size)  # colour is stored for two by two pixels
    rate = first.rate or USUAL_RATE
    converter = VideoReformatter()
    last = -1  # the last frame's time, in ticks
    synced = 0.0  # and the time up to which a camera's file is on the disk, in seconds

    def add(image: Pixels, seconds: float) -> None:
        nonlocal last, synced
        if image.shape[:2] != (height, width):
            image = cast(Pixels, cv2.resize(image, (width, height)))
        frame = converter.reformat(av.VideoFrame.from_numpy_buffer(image, "bgr24"), format="yuv420p")
        frame.pts = last = max(round(seconds / tick), last + 1)
        frame.time_base = tick
        frame.duration = round(1 / rate / tick)
        with _translating_errors(path):
            output.mux(video.encode(frame))
            if sound:
                sound.add_until(seconds)
            if first.timestamp and seconds >= synced + _PIECE_SECONDS:
                flush_to_disk(path)
                synced = seconds

    with (_new_file if first.timestamp else writing)(path) as file, _translating_errors(path), ExitStack() as stack:
        suffix = path.suffix.lower()
        options = _IN_PIECES if first.timestamp else {"movflags": "faststart"}
        output = stack.enter_context(av.open(os.path.abspath(file), "w", container_options=dict(options)))
        video = _video_stream(output, suffix, width, height, rate)
        if first.timestamp and suffix in _H264_SUFFIXES:
            video.codec_context.options["tune"] = "zerolatency"  # or x264 holds back frames
        tick = video.codec_context.time_base
        sound = None
        if suffix_of(first.source or "") not in PICTURE_SUFFIXES and os.path.isfile(first.source or ""):
            source = stack.enter_context(opened(Path(str(first.source))))
            if shape := source.stream.sample_aspect_ratio:  # a DVD's or an AVCHD camera's pixels are not square
                is_turned = first.size != (source.stream.codec_context.width, source.stream.codec_context.height)
                video.codec_context.sample_aspect_ratio = 1 / shape if is_turned else shape
            sound = Sound.of(source, output) if suffix in _H264_SUFFIXES else None
        yield add
        output.mux(video.encode(None))
        if sound:
            sound.finish(last * tick + 1 / rate)


@contextmanager
def _new_file(path: Path) -> Iterator[Path]:
    """Yield `path`, which no other run can then take. It is removed again if nothing was written to it."""
    with translating_os_errors(path, "write"):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch(exist_ok=False)
    try:
        yield path
    finally:
        if path.is_file() and not path.stat().st_size:
            path.unlink()


def _video_stream(output: OutputContainer, suffix: str, width: int, height: int, rate: float) -> av.VideoStream:
    """H.264, but for the suffixes that C's `-out_filename` may be given and that call for another codec."""
    codec = "h264" if suffix in _H264_SUFFIXES else "vp8" if suffix == ".webm" else "mpeg4"
    stream = cast(av.VideoStream, output.add_stream(codec, Fraction(rate).limit_denominator(1001)))
    context = stream.codec_context
    context.width, context.height = width, height
    context.pix_fmt = "yuv420p"
    context.colorspace = _SMPTE_170M
    context.thread_type = "FRAME"
    # An AVI has a frame for each tick, and MPEG-4 cannot divide a second into more than 65,535.
    context.time_base = Fraction(1 / rate).limit_denominator(65_535) if codec == "mpeg4" else _TICK
    if codec == "h264":
        context.options = {"preset": "superfast", "crf": "23"}
    else:
        context.bit_rate = round(width * height * rate / 4)
    return stream


@contextmanager
def _translating_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except (av.FFmpegError, OSError, ValueError) as error:  # the last is PyAV's for an unknown suffix or codec
        raise refused_by_system(f"{path}: cannot write it", error) from error


class Sound:
    """Carries a video's sound over. It reads the source a second time, in step with the frames that are written.

    The sound is always encoded anew, as AAC: an MP4 cannot hold every codec, and a browser stops at a damaged packet.
    """

    def __init__(self, source: Decoder, track: av.AudioStream, output: OutputContainer) -> None:
        self._source = source
        self._track = track
        self._output = output
        layout = "mono" if track.codec_context.channels == 1 else "stereo"
        self._encoder = output.add_stream("aac", _SAMPLES, layout=layout, options={"aac_coder": "fast"})
        self._packets = self._demuxed()
        self._filters: av.filter.Graph | None = None
        self._reached = -math.inf  # the time of the source's last video packet that was read
        self._has_gaps = False
        # Where clips were joined, the clock starts again. Each clip's sound is delayed as its frames are.
        self._delays = [0.0]  # in seconds, for each clip that the video has reached
        self._clip = 0  # the one that the sound has reached
        self._sound_reached = -math.inf

    @classmethod
    def of(cls, source: Decoder, output: OutputContainer) -> Self | None:
        track = source.container.streams.best("audio")
        return cls(source, track, output) if isinstance(track, av.AudioStream) and track.codec_context else None

    def add_until(self, seconds: float) -> None:
        """Add the sound that comes before the first frame after this time, or all of it if there is no such frame."""
        while self._reached <= seconds and (packet := next(self._packets, None)) is not None:
            if packet.stream.index == self._track.index:
                self._add(packet)
            elif packet.dts is not None and packet.time_base:
                reached = float(packet.dts * packet.time_base) - self._source.start + self._delays[-1]
                if reached < self._reached - SLACK_SECONDS:
                    delay = self._reached + 1 / self._source.rate - reached
                    self._delays.append(self._delays[-1] + delay)
                    reached += delay
                self._reached = reached

    def finish(self, seconds: float) -> None:
        self.add_until(seconds)
        if self._filters:
            self._filters.push(None)
            self._encode_filtered(self._filters)
        self._output.mux(self._encoder.encode(None))
        if self._has_gaps:
            warn(f"{self._source.container.name}: some of its sound cannot be read, and is left out")

    def _demuxed(self) -> Iterator["av.Packet[Any]"]:
        try:
            yield from self._source.container.demux(self._source.stream, self._track)
        except av.FFmpegError:
            self._has_gaps = True

    def _add(self, packet: "av.Packet[Any]") -> None:
        if packet.pts is not None and packet.time_base:
            seconds = float(packet.pts * packet.time_base)
            if seconds < self._sound_reached - SLACK_SECONDS:
                self._clip += 1
            self._sound_reached = seconds
            delay = self._delays[min(self._clip, len(self._delays) - 1)]
            packet.pts += round(delay / packet.time_base)
        try:
            for frame in self._track.decode(packet):
                self._filters = self._filters or self._filters_for(frame)
                self._filters.push(frame)
        except av.FFmpegError:
            self._has_gaps = True
        if self._filters:
            self._encode_filtered(self._filters)

    def _filters_for(self, frame: av.AudioFrame) -> av.filter.Graph:
        """They put the sound on the video's clock, with silence in any gap, so that the two stay in step."""
        graph = av.filter.Graph()
        graph.link_nodes(
            graph.add_abuffer(None, frame.sample_rate, frame.format, frame.layout, time_base=self._track.time_base),
            graph.add("asetpts", f"PTS-({self._source.start})/TB"),
            graph.add("aresample", f"{_SAMPLES}:async=1:first_pts=0"),
            graph.add("abuffersink"),
        ).configure()
        return graph

    def _encode_filtered(self, filters: av.filter.Graph) -> None:
        with suppress(av.BlockingIOError, av.EOFError):  # which say that there is no more for now
            while True:
                frame = cast(av.AudioFrame, filters.pull())
                frame.time_base = Fraction(1, _SAMPLES)
                self._output.mux(self._encoder.encode(frame))
