"""A camera's password reaches no message, row, file name or exception."""

import json
import logging
import shutil
import traceback
from pathlib import Path

import av.logging
import pytest
from support import DEMO, write
from videos import network_camera

import darknet_py as dn
from darknet_py.base.addresses import shown_address, without_secrets
from darknet_py.base.errors import Problem, warn
from darknet_py.media import pictures
from darknet_py.media.pictures import Reading
from darknet_py.media.sources import frames_of

URL = "rtsp://me:hunter2@door/live?pwd=hunter2"


@pytest.mark.parametrize(
    ("address", "shown"),
    [
        ("rtsp://me:p@ss word@door:554/live", "rtsp://door:554/live"),
        ("rtsp://me:12/34@door/live", "rtsp://***"),
        ("rtsp://me:a#b=c@door/live", "rtsp://***"),
        ("http://door/video.cgi?user=a&pwd=b&channel=2", "http://door/video.cgi?user=***&pwd=***&channel=2"),
        ("rtsp://admin:1234#a=b@door/x", "rtsp://***"),
        ("rtsp://me:p@ss?a=b@door/x", "rtsp://***"),
        ("http://door/video?pwd=pass&12/live#x=1", "http://door/video?pwd=***&***/***#***"),
        ("http://door/correct-horse-battery.mjpg", "http://door/***"),
        ("http://door/live/user/hunter2.mp4", "http://door/live/***/***"),
        ("http://door/video?pin=123&stream=hunter2", "http://door/video?***&stream=***"),
        ("http://[::1]:81/video?123", "http://[::1]:81/video?***"),
        ("rtsp://door/user=a_password=b_channel=1.sdp", "rtsp://door/user=***_password=***_channel=1.sdp"),
        ("rtsp://door/john/1234/stream1", "rtsp://door/***/***/stream1"),
        ("rtmp://door/live/mykey", "rtmp://door/live/***"),
        ("https://door/hls/mykey.m3u8", "https://door/hls/***"),
        ("rtsp:/me:pass@door/live", "rtsp:/door/live"),
        ("http//me:pass@door/live", "http//door/live"),
    ],
)
def test_what_is_hidden(address, shown):
    assert shown_address(address) == shown
    for each in (address, shown):
        assert without_secrets(f"cannot open '{each}': it is {each}.") == f"cannot open '{shown}': it is {shown}."


@pytest.mark.parametrize(
    "text",
    [
        "rtsp://door/Streaming/Channels/101",
        "rtsp://door/cam/realmonitor?channel=1&subtype=0",
        "rtsp://door/h264Preview_01_main",
        "http://door/axis-cgi/mjpg/video.cgi?resolution=1920x1080",
        "http://door/videos/camera1.mp4",
        "https://github.com/AlexeyAB/darknet/releases/download/yolov4/yolov4-tiny.conv.29",
        r"C:\data\a@2x.png and data/day=1/a.jpg:12: no such file",
    ],
)
def test_what_is_shown(text):
    assert without_secrets(text) == text


@pytest.mark.parametrize(
    "typed",
    [
        "localhost:81/live?pwd=hunter2",
        "cam.local/live?pwd=hunter2",
        "cam/live?pwd=hunter2",
        "10.0.0.1/live?pwd=hunter2",
        "10.0.0.1/live/hunter2.mp4",
        "me:hunter2@door/live",
        "//me:hunter2@door/live",
        "http//me:hunter2@door:81/live",
        "rtsp;//me:hunter2@door/live",
        "rtsp:me:hunter2@door/live",
        "http:/door:81/live?pwd=a hunter2",
    ],
)
def test_an_address_with_no_scheme_or_a_mistyped_one(typed, model, cli):
    Path("10.0.0.1").mkdir()
    said = cli("detect", *model, typed, write(Path("list.txt"), typed), status=1).output
    assert "starts with its scheme" in said
    assert "2 sources failed" in said
    said += cli("detect", *model, "a.png", "--every", typed, status=2).output
    detector = dn.Detector(*model)
    for attempt in (detector, lambda source: next(detector.stream(source))):
        with pytest.raises(dn.DarknetError) as raised:
            attempt(typed)
        said += "".join(traceback.format_exception(raised.value))
    assert "hunter" not in said


@pytest.mark.parametrize(
    "name", ["10.0.0.1/day/a.jpg", "2024-01-01T12:30:00@cam1.jpg", "at 12:30@cam1.jpg", "a?w=1.jpg"]
)
def test_a_local_file_keeps_its_name(name, model, cli):
    write(Path(name), "no picture")
    assert f"error: {name}: " in cli("detect", *model, name, status=1).stderr


def test_a_missing_file_in_a_local_folder_keeps_its_name(model, cli):
    Path("10.0.0.1").mkdir()
    assert (
        "error: 10.0.0.1/gone.jpg: no such file or folder\n"
        in cli("detect", *model, "10.0.0.1/gone.jpg", status=1).stderr
    )


def test_warnings_log_records_and_problems(caplog):
    with pytest.warns(dn.DarknetWarning) as warned:
        warn(URL)
    logging.getLogger("darknet_py").warning("%s", URL)
    assert {str(warned[0].message), *caplog.messages, str(Problem(URL))} == {"rtsp://door/live?pwd=***"}


def test_two_cameras_stay_apart_and_no_output_has_their_secrets(model, cli):
    with network_camera([10] * 2, [200] * 2) as url:
        sources = [f" {url.replace('//', '//me:hunter2@')}?token=hunter{number}" for number in (1, 2)]
        outputs = "--out out --jsonl a.jsonl --csv a.csv --json a.json --save-labels labels --label-format coco"
        said = cli("detect", *model, *sources, *outputs.split(), status=1).output
    names = [json.loads(line)["source"] for line in Path("a.jsonl").read_text().splitlines()]
    assert names[0] == names[1] != names[2] == names[3]
    assert names[0].startswith(f"{url}?token=*** #")
    assert f"{names[2]}: the stream dropped" in said
    assert {path.name.split("-")[-4] for path in Path("out").iterdir()} == {name.partition("#")[2] for name in names}
    assert "hunter" not in said
    assert not [path for path in Path().rglob("*.*") if b"hunter" in bytes(path) + path.read_bytes()]


def test_a_tag_lasts_from_run_to_run_and_cannot_be_worked_out_elsewhere(monkeypatch):
    def name_with_cache(folder):
        monkeypatch.setenv("DARKNET_PY_CACHE", folder)
        pictures._tag_key.cache_clear()
        return pictures.Live(URL).name

    assert name_with_cache("mine") == name_with_cache("mine") != name_with_cache("theirs")


@pytest.mark.parametrize(
    ("line", "status"),
    [
        ("detect CFG URL a.png", 1),
        ("detect CFG WEIGHTS URL --resume --jsonl a.jsonl", 1),
        ("detect CFG WEIGHTS a.png --every URL", 2),
        ("detect CFG WEIGHTS a.png --out URL", 2),
        ("detector demo a.data CFG WEIGHTS a.mp4 -out_filename URL", 1),
        ("check URL", 1),
        ("URL", 2),
    ],
)
def test_a_url_in_the_wrong_place(line, status, model, cli):
    write(Path("a.names"), "cat\ndog\n")
    write(Path("a.data"), "classes=2\nnames=a.names\n")
    words = {"CFG": model[0], "WEIGHTS": model[1], "URL": URL}
    said = cli(*(words.get(word, word) for word in line.split()), status=status).output
    assert "door" in said or "cannot be a URL" in said
    assert "hunter" not in said


def test_tracebacks_and_ffmpegs_own_log(model, caplog):
    caplog.set_level(1)
    av.logging.set_level(av.logging.DEBUG)
    try:
        with network_camera() as url:
            for attempt in (dn.Detector(*model), lambda source: next(frames_of(source, Reading(3), None))):
                with pytest.raises(dn.DarknetError) as raised:
                    attempt(url + URL[URL.index("?") :])
                assert "hunter" not in "".join(traceback.format_exception(raised.value)) + caplog.text
    finally:
        av.logging.set_level(None)


def test_resuming_does_not_spread_what_an_earlier_release_wrote(cli):
    line = ["detect", *DEMO[:2], shutil.copy(DEMO[2], "a.png"), "--no-save", "--jsonl", "a.jsonl", "--resume"]
    cli(*line)
    write(Path("a.jsonl"), Path("a.jsonl").read_text().replace("a.png", URL))
    cli(*line, "--csv", "a.csv")
    assert "rtsp://door/live?pwd=***," in Path("a.csv").read_text()
    assert "hunter" not in Path("a.csv").read_text()
