"""Several cameras and streams at once."""

import json
import os
import subprocess
import threading
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from itertools import islice, repeat, takewhile
from pathlib import Path

import av
import cv2
import numpy as np
import pytest
from support import DEMO, eventually, free_port, json_lines, program, shapes, write
from videos import grey_jpeg, network_camera, read_by_opencv, serving, write_video

import darknet_py as dn
from darknet_py.media import cameras, live


def by_source(results):
    grouped = defaultdict(list)
    for found in results:
        grouped[found.source].append(found)
    return grouped


def in_step(*jpegs_of_cameras):
    """Frames for cameras that send none until all of them have been asked for one, and then keep pace."""
    barrier = threading.Barrier(len(jpegs_of_cameras), timeout=30)
    return [(jpeg for jpeg in jpegs if barrier.wait() >= 0) for jpegs in jpegs_of_cameras]


def test_a_camera_that_never_answers_or_is_down_holds_up_no_other(model):
    over = threading.Event()
    with serving(lambda _: over.wait(30)) as silent, network_camera() as down, network_camera(range(60)) as door:
        stream = dn.Detector(*model).stream([silent, down, door, DEMO[2]], reconnect=True)
        assert [(found.source, found.frame) for found in islice(stream, 60)] == [(door, n) for n in range(60)]
        over.set()
        stream.close()


def test_a_fast_camera_cannot_crowd_out_a_slow_one(model):
    """Each has sent all of its frames before the reader takes its third."""
    with network_camera(range(90), pause=0) as fast, network_camera(range(30), pause=0) as slow:
        stream = dn.Detector(*model).stream([fast, slow], on_error=lambda _: None)
        before = set(threading.enumerate())
        list(islice(stream, 2))  # which opens both
        eventually(lambda: set(threading.enumerate()) <= before)
        sources = [found.source for found in stream]
    assert sources[:56] in ([fast, slow] * 28, [slow, fast] * 28)


def test_files_behind_urls_keep_their_order_however_slow_the_first(model, monkeypatch):
    def send(request):
        if request.path.endswith("0"):
            assert second_is_sent.wait(30)
        request.send_response(200), request.send_header("Content-Length", len(grey_jpeg(0))), request.end_headers()
        request.wfile.write(grey_jpeg(0))
        second_is_sent.set()

    second_is_sent = threading.Event()
    monkeypatch.setattr(cameras, "_OPENING_SECONDS", 0)
    with serving(send) as url:
        sources = [f"{url}/0", f"{url}/1", str(DEMO[2]), f"{url}/2"]
        assert [found.source for found in dn.Detector(*model).stream(sources)] == sources


def test_each_camera_has_its_own_tracker_and_files():
    pictures = shapes(2)
    jpegs = [[cv2.imencode(".jpg", picture)[1].tobytes()] * 40 for picture in pictures]
    results = []
    with ExitStack() as stack:
        urls = [stack.enter_context(network_camera(frames)) for frames in in_step(*jpegs)]
        run = dn.detect(*DEMO[:2], source=urls, track=True, out="rec", jsonl="seen.jsonl", on_result=results.append)
    assert (run.pictures, len(run.errors), len(json_lines("seen.jsonl"))) == (80, 2, 80)
    assert results[0].source in {found.source for found in results[40:]}  # so they did come mixed
    for url, picture in zip(urls, pictures, strict=True):
        own = by_source(results)[url]
        assert {tuple(sorted(found.track_id)) for found in own[1:]} == {tuple(range(len(own[0])))}
        [video] = Path("rec").glob(f"*-{url.split(':')[2].partition('/')[0]}-*.mp4")
        frames = read_by_opencv(video)
        assert len(frames) == 40
        assert all(np.median(cv2.absdiff(frame, picture)) < 12 for frame in frames)


@pytest.mark.parametrize("step", [1, -1])
def test_a_videos_copy_is_completed_while_a_camera_goes_on(model, step):
    def frames():
        yield from takewhile(lambda _: not os.path.exists("rec/clip.mp4"), repeat(0, 2000))
        copies.append(read_by_opencv("rec/clip.mp4"))

    copies = []
    with network_camera(frames()) as door:
        dn.detect(*model, source=[door, write_video("clip.mp4", 30)][::step], out="rec", latest=True)
    assert list(map(len, copies)) == [30]


def test_a_stream_that_waits_to_reconnect_is_closed_by_another_thread(model, caplog):
    with network_camera() as down, ThreadPoolExecutor(1) as other:
        stream = dn.Detector(*model).stream(down, reconnect=True)
        reading = other.submit(list, stream)
        eventually(lambda: "trying again" in caplog.text)
        stream.close()
        assert reading.result(30) == []
        assert list(stream) == []


def test_a_lists_camera_is_waited_for_where_ctrl_c_reaches(model, monkeypatch):
    def interrupt(*_):
        waiters.append(threading.current_thread())
        raise KeyboardInterrupt

    waiters = []
    monkeypatch.setattr(cameras.Cameras, "one_round", interrupt)
    with network_camera() as down, pytest.raises(KeyboardInterrupt):
        list(dn.Detector(*model).stream(write(Path("cameras.txt"), down), reconnect=True))
    assert waiters == [threading.current_thread()]


def test_an_error_closes_the_other_cameras(model):
    with network_camera(repeat(0)) as door, network_camera() as down:
        before = set(threading.enumerate())
        with pytest.raises(dn.DarknetError, match="cannot open it") as kept:
            list(dn.Detector(*model).stream([door, down]))
        eventually(lambda: set(threading.enumerate()) <= before)
    assert down in str(kept.value)


@contextmanager
def rtsp_camera(port):
    """MediaMTX with a password, and a thread that sends it H.264."""
    user = {"user": "me", "pass": "hunter2", "permissions": [{"action": "read"}, {"action": "publish"}]}
    settings = dict.fromkeys(["rtmp", "hls", "webrtc", "srt"], False) | {"paths": {"live": {}}, "logLevel": "info"}
    settings |= {"rtspAddress": f"127.0.0.1:{port}", "rtspTransports": ["tcp"], "authInternalUsers": [user]}
    url = f"rtsp://me:hunter2@127.0.0.1:{port}/live"
    command = [program("mediamtx"), write(Path(f"{port}.yml"), json.dumps(settings))]

    def publish():
        picture = cv2.imread(str(DEMO[2]))
        with suppress(av.FFmpegError), av.open(url, "w", "rtsp", {"rtsp_transport": "tcp"}) as output:
            options = {"tune": "zerolatency", "preset": "ultrafast", "g": "5"}
            video = output.add_stream("h264", 25, options, width=picture.shape[1], height=picture.shape[0])
            while server.poll() is None:
                output.mux(video.encode(av.VideoFrame.from_ndarray(picture, "bgr24")))
                time.sleep(0.04)

    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server, ThreadPoolExecutor(1) as publisher:
        try:
            next(line for line in server.stdout if "listener opened" in line)
            publisher.submit(publish)
            next(line for line in server.stdout if "is publishing" in line)
            yield url
        finally:
            server.kill()


@pytest.mark.long
def test_real_rtsp_with_a_password_and_a_restart(caplog, monkeypatch):
    monkeypatch.setattr(live, "_LONGEST_PAUSE_SECONDS", 0.5)
    detector, port = dn.Detector(*DEMO[:2]), free_port()
    with rtsp_camera(free_port()) as steady:
        with rtsp_camera(port) as restarted:
            with pytest.raises(dn.DarknetError, match="401 Unauthorized"):
                next(detector.stream(restarted.replace("hunter2", "wrong")))
            stream, results = detector.stream([restarted, steady], reconnect=True), []
            names = [url.replace("me:hunter2@", "") for url in (restarted, steady)]
            while min(len(by_source(results)[name]) for name in names) < 10:
                results.append(next(stream))
        while "trying again" not in caplog.text or {found.source for found in results[-20:]} != {names[1]}:
            results.append(next(stream))
        with rtsp_camera(port):
            before = len(by_source(results)[names[0]])
            while len(by_source(results)[names[0]]) < before + 10:
                results.append(next(stream))
        stream.close()
    for own in by_source(results).values():
        assert [found.frame for found in own] == list(range(len(own)))
        assert sorted(own[-1].name) == ["circle", "square", "triangle"]
    assert "hunter2" not in caplog.text
