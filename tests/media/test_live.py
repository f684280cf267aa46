"""Cameras and streams. The tests wait for events, and never for a time."""

import threading
from itertools import islice
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
from support import noise
from videos import network_camera, serving, write_video

import darknet_py as dn
from darknet_py.media import cameras, live
from darknet_py.media.pictures import Playback, Reading
from darknet_py.media.sources import frames_of


def watch(source, on_error=None, **playback):
    return frames_of(source, Reading(3), on_error, playback=Playback(**playback))


def shades(frames):
    return [int(frame.image[0, 0, 0]) for frame in frames]


def test_a_stream_that_ends_is_an_error_after_its_frames():
    errors = []
    with network_camera(range(0, 100, 10)) as url:
        frames = list(watch(url.replace("//", "//me:secret@"), errors.append))
    assert shades(frames) == pytest.approx(range(0, 100, 10), abs=1)
    assert [(frame.source, frame.number) for frame in frames] == [(url, number) for number in range(10)]
    assert [str(error).rpartition(": ")[0] for error in errors] == [f"{url}: the stream dropped"]


def test_a_stream_that_stalls_is_an_error(monkeypatch):
    def stalling():
        yield from range(40)
        over.wait(30)

    over = threading.Event()
    monkeypatch.setattr(live, "STALL_SECONDS", 0.5)
    with network_camera(stalling()) as url, pytest.raises(dn.DarknetError, match=r"it stalled for 0\.5 s"):
        list(watch(url))
    over.set()


def test_a_stream_that_is_refused_does_not_give_its_password_away():
    with network_camera() as url, pytest.raises(dn.DarknetError, match="cannot open it") as raised:
        next(watch(url.replace("//", "//me:secret@")))
    assert "secret" not in str(raised.value)


def test_reconnecting_pauses_longer_each_time_and_goes_on_counting(monkeypatch, caplog):
    monkeypatch.setattr(live, "FIRST_PAUSE_SECONDS", 0.01)
    with network_camera([10] * 3, None, None, [200] * 3) as url:
        frames = list(islice(watch(url, reconnect=True), 6))
    assert shades(frames) == pytest.approx([10] * 3 + [200] * 3, abs=1)
    assert [frame.number for frame in frames] == list(range(6))
    assert [frame.time for frame in frames] == sorted({frame.time for frame in frames})
    assert [message.split()[-2] for message in caplog.messages[:3]] == ["0.01", "0.02", "0.04"]


def watched_slowly(monkeypatch, **playback):
    """The numbers of the frames that a reader gets who is busy from its first frame until the stream has ended."""

    def stream_then_say_so(source):
        try:
            yield from stream(source)
        finally:
            has_ended.set()

    def sent():
        yield from range(40)
        has_started.wait(30)
        yield from range(10)

    stream, has_started, has_ended = live._stream, threading.Event(), threading.Event()
    monkeypatch.setattr(live, "_stream", stream_then_say_so)
    monkeypatch.setattr(cameras, "LAG_SECONDS", 0)
    with network_camera(sent()) as url:
        first = next(frames := watch(url, lambda _: None, **playback))
        has_started.set()
        assert has_ended.wait(30)
        return [frame.number for frame in (first, *frames)]


def test_latest_gives_a_slow_reader_the_newest_frame(monkeypatch, caplog):
    assert watched_slowly(monkeypatch, latest=True)[1:] == [49]
    assert not caplog.messages


def test_otherwise_it_gets_them_all_and_one_warning(monkeypatch, caplog):
    assert watched_slowly(monkeypatch) == list(range(50))
    assert caplog.text.count("falling behind it; latest=True") == 1


def test_a_file_behind_a_url_loses_no_frame_and_may_end():
    def send_the_file(request):
        request.send_response(200)
        request.send_header("Content-Length", str(len(content)))
        request.end_headers()
        request.wfile.write(content)

    content = write_video("a.mp4", 20, options={"movflags": "faststart"}).read_bytes()
    with serving(send_the_file) as url:
        assert [frame.number for frame in watch(url, latest=True, reconnect=True, every=5)] == [0, 5, 10, 15]


@pytest.mark.parametrize("latest", [False, True])
def test_a_camera_that_is_unplugged_is_an_error(latest, monkeypatch):
    reads, released, errors = iter([(True, noise()), (True, noise()), (False, None)]), [], []
    camera = SimpleNamespace(
        isOpened=lambda: True, get=lambda _: 0, read=lambda: next(reads), release=lambda: released.append(True)
    )
    monkeypatch.setattr(cv2, "VideoCapture", lambda index: camera)
    assert list(watch(2, errors.append, latest=latest))[-1].number == 1
    assert list(map(str, errors)) == ["camera 2: it has stopped giving frames"]
    assert released == [True]


def test_a_snapshot_behind_a_url_may_end(model):
    jpeg = cv2.imencode(".jpg", np.zeros((48, 64, 3), np.uint8))[1].tobytes()

    def handle(request):
        request.send_response(200), request.send_header("Content-Length", len(jpeg)), request.end_headers()
        request.wfile.write(jpeg)

    with serving(handle) as url:
        assert len(list(dn.Detector(*model).stream(url))) == 1
