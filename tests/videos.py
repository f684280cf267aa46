"""Videos for tests, and a camera on the network that is really a server on loopback."""

import threading
import time
from contextlib import contextmanager, suppress
from fractions import Fraction
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import av
import cv2
import numpy as np
from support import noise


def write_video(
    name, pictures, rate=10, *, codec="h264", times=None, sound=0, sound_codec="aac", options=None, pixel=1
):
    """`pictures` may be a count. `sound` is how many seconds of it there are: silence, and a tone from 1 s on."""
    pictures = [noise(seed=seed) for seed in range(pictures)] if isinstance(pictures, int) else pictures
    with av.open(str(name), "w", container_options=options or {}) as output:
        video = output.add_stream(codec, Fraction(rate), width=pictures[0].shape[1], height=pictures[0].shape[0])
        video.codec_context.gop_size = 5
        video.codec_context.sample_aspect_ratio = Fraction(pixel)
        if sound:
            audio = output.add_stream(sound_codec, 48000, layout="mono")
            seconds = np.arange(round(sound * 48000)) / 48000
            wave = (np.sin(seconds * 3000) * (seconds >= 1) / 2).astype(np.float32)[None]
            frame = av.AudioFrame.from_ndarray(wave, "fltp", "mono")
            frame.sample_rate, frame.pts = 48000, 0
            output.mux([*audio.encode(frame), *audio.encode(None)])
        for number, picture in enumerate(pictures):
            frame = av.VideoFrame.from_ndarray(picture, "bgr24")
            frame.pts = number if times is None else round(times[number] * rate)
            output.mux(video.encode(frame))
        output.mux(video.encode(None))
    return Path(name)


def write_patches(name, colours, weights, tags):
    """A lossless 10-bit frame of 32x32 patches, from R'G'B' in [0, 1] and luma's weights of red and blue.

    `tags` are FFmpeg's numbers for the matrix, the primaries and the transfer function.
    """
    luma = colours @ [weights[0], 1 - sum(weights), weights[1]]
    blue, red = ((colours[:, at] - luma) / (2 - 2 * weight) for at, weight in [(2, weights[1]), (0, weights[0])])
    frame = av.VideoFrame(32 * len(colours), 32, "yuv420p10le")
    for plane, values in zip(frame.planes, [64 + 876 * luma, 512 + 896 * blue, 512 + 896 * red], strict=True):
        row = np.resize(values.round().repeat(plane.width // len(colours)), plane.line_size // 2)
        plane.update(np.tile(row, plane.height).astype("<u2"))
    with av.open(name, "w") as output:
        video = output.add_stream("ffv1", 10, width=frame.width, height=frame.height)
        context = video.codec_context
        context.pix_fmt = "yuv420p10le"
        context.colorspace, context.color_primaries, context.color_trc = tags
        output.mux([*video.encode(frame), *video.encode(None)])
    return name


def read_by_opencv(path):
    capture, pictures = cv2.VideoCapture(str(path)), []
    while (read := capture.read())[0]:
        pictures.append(read[1])
    return pictures


@contextmanager
def serving(handle):
    """The URL of a server that calls `handle` with each request."""
    handler = type("Handler", (BaseHTTPRequestHandler,), {"do_GET": handle, "log_message": lambda *_: None})
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/video"
        finally:
            server.shutdown()


@cache  # so that a test may fork while a server's thread runs, which would otherwise hold OpenCV's locks
def grey_jpeg(shade):
    return cv2.imencode(".jpg", np.full((480, 640, 3), shade, np.uint8))[1].tobytes()


def network_camera(*connections, pause=0.005):
    """An MJPEG server. Each connection in turn has the shades of grey or the JPEGs to send, or None to be refused."""
    waiting = iter(connections)

    def handle(request):
        if (shades := next(waiting, None)) is None:
            return request.send_error(503)
        request.send_response(200)
        request.send_header("Content-Type", "multipart/x-mixed-replace; boundary=frame")
        request.end_headers()
        with suppress(ConnectionError):
            for shade in shades:
                jpeg = shade if isinstance(shade, bytes) else grey_jpeg(shade)
                head = f"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: {len(jpeg)}\r\n\r\n"
                request.wfile.write(head.encode() + jpeg + b"\r\n")
                time.sleep(pause)
        return None

    return serving(handle)
