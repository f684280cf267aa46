"""`darknet-py serve`, in a process of its own."""

import io
import json
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import islice, repeat
from pathlib import Path
from types import SimpleNamespace

import cv2
import numpy as np
import PIL.Image
import pytest
from support import DEMO, eventually, json_lines, shapes
from videos import network_camera, read_by_opencv, write_video

import darknet_py as dn
from darknet_py.predict.job import DetectJob
from darknet_py.serving import app, sources
from darknet_py.serving.broadcast import MOST_VIEWERS, Broadcast

PICTURE = DEMO[2].read_bytes()
JPEG = cv2.imencode(".jpg", cv2.imread(str(DEMO[2])))[1].tobytes()
SHAPES = ["circle", "square", "triangle"]


def names(response):
    return sorted(found["name"] for found in response.json()["objects"])


def begun_upload(server, length):
    """A connection on which the server is waiting for a picture's bytes."""
    connection = socket.create_connection(("127.0.0.1", server.port), timeout=30)
    head = f"POST /detect HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length}\r\nExpect: 100-continue\r\n\r\n"
    connection.sendall(head.encode())
    assert connection.recv(1000).startswith(b"HTTP/1.1 100")
    return connection


def test_a_picture_gets_the_row_that_detect_writes(server, cli):
    row = json.loads(cli("detect", *DEMO, "--no-save", "--jsonl", "-").stdout) | {"source": None}
    assert server.post("/detect", PICTURE).json() == row
    assert server.post("/detect", files={"image": PICTURE}).json() == row
    assert server.post("/detect", iter([PICTURE[:100], PICTURE[100:]])).json() == row
    assert names(server.post("/detect?classes=circle,2", PICTURE)) == ["circle", "triangle"]
    assert names(server.post("/detect?thresh=1", PICTURE)) == []
    assert names(server.post("/detect", PICTURE)) == SHAPES
    assert server.get("/health").status_code == 200


def test_many_clients_get_the_answers_of_one(server):
    pictures = [cv2.imencode(".jpg", picture)[1].tobytes() for picture in shapes(16)]
    alone = [server.post("/detect", picture).json() for picture in pictures]
    assert len({json.dumps(row) for row in alone}) == 16
    with ThreadPoolExecutor(64) as clients:
        assert list(clients.map(lambda picture: server.post("/detect", picture).json(), pictures * 8)) == alone * 8


def test_deepstacks_clients_get_its_answer(server):
    def ask(**fields):
        return server.post("/v1/vision/detection", fields, files={"image": PICTURE}).json()

    found = dn.Detector(*DEMO[:2])(PICTURE).clipped()
    answer = ask(api_key="")  # Frigate's request
    assert answer["success"] is True
    assert [each["label"] for each in answer["predictions"]] == found.name
    assert [each["confidence"] for each in answer["predictions"]] == pytest.approx(found.score)
    corners = [[each[key] for key in ("x_min", "y_min", "x_max", "y_max")] for each in answer["predictions"]]
    assert corners == found.xyxy.round().tolist()
    assert len(ask(api_key="", min_confidence=1e-7)["predictions"]) > 20  # Home Assistant's


@pytest.mark.parametrize(
    ("path", "options", "status", "cause"),
    [
        ("/detect", {"data": b""}, 400, "it is empty"),
        ("/detect", {"data": str(DEMO[2])}, 400, "not a picture"),
        ("/detect", {"data": JPEG[: len(JPEG) // 2]}, 400, "damaged"),
        ("/detect", {"data": b"#?RADIANCE\nFORMAT=32-bit_rle_rgbe\n\n-Y 20000 +X 20000\n"}, 400, "not a picture"),
        ("/detect", {"files": {"image": (None, str(DEMO[2]))}}, 400, "needs a picture's file"),
        ("/detect", {"data": b"?", "headers": {"Content-Type": "multipart/form-data; boundary=a"}}, 400, ""),
        ("/detect?thresh=50", {"data": PICTURE}, 400, "thresh must be a number from 0 to 1"),
        ("/detect?classes=dog", {"data": PICTURE}, 400, "dog"),
        ("/detect?conf=0.5", {"data": PICTURE}, 400, "no setting 'conf'"),
        ("/detect", {"data": PICTURE, "headers": {"Origin": "http://example.com"}}, 403, "another site"),
        ("/detect", {"data": PICTURE, "headers": {"Origin": "http://127.0.0.1:1"}}, 403, "another site"),
        ("/detect", {"data": PICTURE, "headers": {"Host": "127.0.0.1.example.com"}}, 403, "under the name localhost"),
    ],
)
def test_a_bad_request_is_told_its_cause(server, path, options, status, cause):
    response = server.post(path, **options)
    assert response.status_code == status
    assert cause in response.json()["error"]


def test_what_is_past_a_limit_is_refused(server):
    PIL.Image.new("1", (8000, 8000)).save(huge := io.BytesIO(), "PNG")
    for body in (huge.getvalue(), bytes(app.MOST_BYTES + 1), repeat(bytes(1_000_000), 21)):
        response = server.post("/detect", body)
        assert (response.status_code, "limit" in response.json()["error"]) == (413, True)
    with ExitStack() as connections:
        for _ in range(app.MOST_WAITING):
            connections.enter_context(begun_upload(server, 10))
        viewers = [connections.enter_context(server.get("/events", stream=True)) for _ in range(MOST_VIEWERS + 1)]
        assert [viewer.status_code for viewer in viewers] == [200] * MOST_VIEWERS + [503]
        assert server.post("/detect", PICTURE).status_code == 503
    eventually(lambda: server.post("/detect", PICTURE).ok and server.get("/events", stream=True).ok)


def test_off_loopback_it_makes_a_token_and_wants_it(serve):
    server = serve("--host", "0.0.0.0", "--thresh", 1e-7)
    token = server.process.stdout.readline().strip().partition("/?token=")[2]
    assert len(token) >= 32
    for path in ("/", "/sources", "/events", "/sources/0/video", "/?token=wrong"):
        assert server.get(path).status_code == 401
    assert server.get("/health").status_code == 200
    for path in ("/detect", "/v1/vision/detection"):
        assert server.post(path, PICTURE).status_code == 401
        assert server.post(path, {"api_key": ""}, files={"image": PICTURE}).status_code == 401
        assert server.post(path, PICTURE, headers={"Authorization": f"Bearer {token}"}).ok
    frigates = server.post("/v1/vision/detection", {"api_key": token}, files={"image": PICTURE})
    assert len(frigates.json()["predictions"]) == 20  # its array has no more rows

    page = server.browser.get(f"{server.url}/?token={token}")
    assert (page.status_code, page.url) == (200, f"{server.url}/")
    assert "httponly; path=/; samesite=lax" in page.history[0].headers["Set-Cookie"].lower()
    assert token not in page.text
    assert server.browser.get(f"{server.url}/sources").json() == []
    assert server.browser.get(f"{server.url}/sources", headers={"Origin": "http://127.0.0.1:1"}).status_code == 403


def test_a_token_works_as_it_is_pasted(serve):
    token = "a+b/ voilà"
    server = serve(token=token)
    assert server.get(f"/sources?token={token}").ok
    for encoding in ("utf-8", "latin-1"):
        assert server.get("/sources", headers={"Authorization": f"Bearer {token}".encode(encoding)}).ok
    assert server.get("/sources", headers={"Authorization": f"Bearer {token[:-1]}"}).status_code == 401


def test_cameras_are_shown_while_another_is_down_and_sigterm_loses_nothing(serve):
    with network_camera(repeat(JPEG), pause=0.02) as door, network_camera() as down:
        secret = down.replace("//", "//me:hunter2@") + "?key=hunter2"
        server = serve(secret, door, "--out", "rec", "--jsonl", "seen.jsonl", "--blur", "circle", token="mine")
        assert server.get("/sources").status_code == 401  # a token that is set holds on loopback too
        eventually(lambda: server.get("/sources?token=mine").json()[1]["rate"])
        sources = server.get("/sources?token=mine").json()
        assert [source["state"] for source in sources] == ["reconnecting", "live"]
        assert sources[1]["counts"] == dict.fromkeys(SHAPES, 1)
        assert "cannot open it" in sources[0]["error"]
        assert "hunter2" not in json.dumps(sources)

        events = server.get("/events?token=mine", stream=True)
        rows = (json.loads(line[6:]) for line in events.iter_lines() if line.startswith(b"data: "))
        assert [(row["source"], len(row["objects"])) for row in islice(rows, 3)] == [(door, 3)] * 3

        detector = dn.Detector(*DEMO[:2])
        sharp = detector(JPEG)["circle"]
        [shown] = islice(detector.stream(f"{server.url}/sources/1/video?token=mine"), 1)  # as FFmpeg reads MJPEG
        left, top, right, bottom = sharp.xyxy[0].astype(int)
        edges = [
            np.abs(np.diff(each.image[top:bottom, left:right].astype(int), axis=1)).max() for each in (sharp, shown)
        ]
        assert edges[1] < edges[0] / 2

        server.process.send_signal(signal.SIGTERM)
        output, errors = server.process.communicate(timeout=30)
    assert server.process.returncode == 0
    assert "hunter2" not in errors
    assert "mine" not in output
    assert "Traceback" not in errors
    [video] = Path("rec").glob("*.mp4")
    assert len(read_by_opencv(video)) == pytest.approx(len(json_lines("seen.jsonl")), abs=1)


def test_sigterm_lets_an_open_request_finish_and_nothing_is_saved_unasked(serve):
    server = serve(write_video("clip.mp4", 3, rate=30))
    eventually(lambda: [(each["state"], each["frames"]) for each in server.get("/sources").json()] == [("ended", 3)])
    assert server.get("/sources/0/video?still").content.startswith(b"\xff\xd8")
    for path in ("/events", "/sources/0/video", "/health"):  # on one connection, so each answer has to end
        assert server.browser.head(server.url + path, timeout=30).ok
    with begun_upload(server, len(PICTURE)) as connection, server.get("/events", stream=True) as events:
        server.process.send_signal(signal.SIGTERM)
        list(events.iter_lines())  # which end once it has the signal
        connection.sendall(PICTURE)
        answer = connection.makefile("rb").read()
    assert sorted(each["name"] for each in json.loads(answer.partition(b"\r\n\r\n")[2])["objects"]) == SHAPES
    assert server.process.wait(30) == 0
    assert [path.name for path in Path().iterdir()] == ["clip.mp4"]


def test_a_job_that_is_stopped_as_by_its_window_ends_the_server(cli, monkeypatch):
    monkeypatch.setattr(DetectJob, "_open_windows", lambda job, _: job.viewers.append(lambda *_: job.stop()))
    with network_camera(repeat(JPEG)) as door:
        assert "listening on" in cli("serve", *DEMO[:2], door, "--show", "--port", 0).stdout


@pytest.mark.long
def test_a_camera_does_not_wait_for_the_video_before_it(serve):
    with network_camera(repeat(JPEG), pause=0.02) as door:
        server = serve(write_video("long.mp4", 200, rate=5), door)
        eventually(lambda: server.get("/sources").json()[1]["counts"])
        assert [source["name"] for source in server.get("/sources").json()] == ["long.mp4", door]


def test_it_says_why_it_cannot_start(server, cli):
    assert "Address already in use" in cli("serve", *DEMO[:2], "--port", server.port, status=1).stderr
    assert "drop it on the page" in cli("serve", *DEMO, "--port", 0, status=1).stderr
    assert "no such file" in cli("serve", *DEMO[:2], "a.mp4", "--port", 0, status=1).stderr
    assert "is for detect" in cli("serve", *DEMO[:2], "a.mp4", "--resume", "--port", 0, status=2).stderr
    assert "none is given" in cli("serve", *DEMO[:2], "--csv", "a.csv", "--port", 0, status=2).stderr


@pytest.mark.parametrize(
    ("moments", "now", "expected"),
    [([*range(100)], 100, ("live", 0.8)), ([*range(100), 120], 130, ("stalled", 0)), ([0, 20, 40], 55, ("live", 0))],
    ids=["steady", "a last frame is flushed when it stalls", "slow"],
)
def test_a_source_is_stalled_once_a_result_is_late(moments, now, expected, monkeypatch):
    monkeypatch.setattr(sources, "time", SimpleNamespace(monotonic=iter([*moments, now]).__next__))
    source = sources.WatchedSource("door")
    source.set_state("live", "")
    for _ in moments:
        source.add(SimpleNamespace(name=[]), draw=None)
    status = source.status()
    assert (status["state"], status["rate"]) == expected


def test_a_message_is_made_once_and_only_for_a_viewer_and_a_slow_one_loses_the_old():
    def publish(*messages):
        for message in messages:
            broadcast.publish(lambda message=message: made.append(message) or message)

    broadcast, made = Broadcast(kept=2), []
    publish(b"unwatched")
    quick, slow = broadcast.follow(), broadcast.follow()
    assert next(quick) == next(slow) == []
    publish(b"a")
    assert next(quick) == [b"a"]
    publish(b"b", b"c", b"d")
    broadcast.close()
    assert list(quick) == list(slow) == [[b"c", b"d"]]
    assert made == [b"a", b"c", b"d"]
