"""Carrying a video's sound over into the annotated copy.

It is always encoded anew, as AAC: an MP4 cannot hold every codec, and a browser stops at a damaged packet.
"""

import math
from collections.abc import Iterator
from contextlib import suppress
from fractions import Fraction
from typing import Any, Self, cast

import av
import av.filter
from av.container import OutputContainer

from ...base.errors import warn
from .decoding import SLACK_SECONDS, Decoder

_SAMPLES = 48_000  # a second


class Sound:
    """Reads the source a second time, in step with the frames that are written."""

    def __init__(self, source: Decoder, track: av.AudioStream, output: OutputContainer) -> None:
        self._source, self._track, self._output = source, track, output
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
