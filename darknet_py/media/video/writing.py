"""Writing a video that a browser plays, with the timing and the sound of its source."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from fractions import Fraction
from pathlib import Path
from typing import cast

import av
import cv2
from av.container import OutputContainer
from av.video.reformatter import VideoReformatter

from ...base.errors import DarknetError
from ...base.types import Pixels
from ...formats.atomic import atomic
from ...formats.folders import suffix_of
from ...formats.sniff import PICTURE_SUFFIXES
from ..pictures import Frame
from .files import opened
from .playback import USUAL_RATE
from .sound import Sound

AddFrame = Callable[[Pixels, float], None]  # a BGR picture and its time in seconds

_MP4_SUFFIXES = {".mp4", ".m4v", ".mov"}
_H264_SUFFIXES = {*_MP4_SUFFIXES, ".mkv"}
_TICK = Fraction(1, 90_000)  # of a second, which is the usual step of a video's clock
_SMPTE_170M = 6  # FFmpeg's number for the usual way from RGB to YUV. Untagged, a browser assumes another for HD


@contextmanager
def writing_video(path: Path, first: Frame) -> Iterator[AddFrame]:
    """Give a function that adds a frame. `first` says what the source is. The file appears once it is complete."""
    width, height = (side + side % 2 for side in first.size)  # colour is stored for two by two pixels
    rate, converter, last = first.rate or USUAL_RATE, VideoReformatter(), -1

    def add(image: Pixels, seconds: float) -> None:
        nonlocal last
        if image.shape[:2] != (height, width):
            image = cast(Pixels, cv2.resize(image, (width, height)))
        frame = converter.reformat(av.VideoFrame.from_numpy_buffer(image, "bgr24"), format="yuv420p")
        frame.pts = last = max(round(seconds / tick), last + 1)
        frame.time_base, frame.duration = tick, round(1 / rate / tick)
        with _translating_errors(path):
            output.mux(video.encode(frame))
            if sound:
                sound.add_until(seconds)

    with atomic(path) as scratch, _translating_errors(path), ExitStack() as stack:
        suffix = path.suffix.lower()
        options = {"movflags": "faststart"} if suffix in _MP4_SUFFIXES else {}
        output = stack.enter_context(av.open(str(scratch), "w", container_options=options))
        video = _video_stream(output, suffix, width, height, rate)
        tick, sound = video.codec_context.time_base, None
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
    except (av.FFmpegError, ValueError) as error:  # the second is PyAV's for a suffix or a codec that it does not know
        raise DarknetError(f"{path}: cannot write it: {getattr(error, 'strerror', error)}") from error
