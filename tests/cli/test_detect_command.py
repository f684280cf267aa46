import json
import signal
from pathlib import Path

import cv2
import pytest
from support import DEMO, noise, start, write


def picture(path):
    return write(Path(path), cv2.imencode(Path(path).suffix, noise())[1].tobytes())


def video(path, frames):
    writer = cv2.VideoWriter(path, cv2.VideoWriter.fourcc(*"MJPG"), 10, (64, 48))
    for _ in range(frames):
        writer.write(noise())
    writer.release()
    return path


def frames_in(path):
    return cv2.VideoCapture(path).get(cv2.CAP_PROP_FRAME_COUNT)


def saved():
    return sorted(path.relative_to("predictions").as_posix() for path in Path("predictions").rglob("[!.]*.*"))


@pytest.mark.parametrize("sources", [["in"], ["in/**/*.*"], ["in/a/x.jpg", "in/é b/x.jpg"], ["list.txt"]])
def test_sources_keep_their_relative_paths(sources, model, cli):
    paths = [picture("in/a/x.jpg"), picture("in/é b/x.jpg")]
    write(Path("list.txt"), "\r\n".join(map(str, paths)))
    cli("detect", *model, *sources)
    assert saved() == ["a/x.jpg", "é b/x.jpg"]


def test_a_source_is_never_overwritten(model, cli):
    before = picture("x.jpg").read_bytes()
    assert "would be overwritten" in cli("detect", *model, "x.jpg", "--out", ".", status=1).stderr
    assert "would be overwritten" in cli("detect", *model, "x.jpg", "--json", "x.jpg", status=1).stderr
    assert Path("x.jpg").read_bytes() == before


def test_an_unreadable_picture_loses_no_other(model, cli):
    sources = picture("a.jpg"), write(Path("b.jpg"), "no picture"), picture("c.png")
    assert "b.jpg" in cli("detect", *model, *sources, "--json", "out.json", status=1).stderr
    assert [entry["filename"] for entry in json.loads(Path("out.json").read_text())] == ["a.jpg", "c.png"]
    assert saved() == ["a.jpg", "c.png"]


def test_names_stay_text_in_json(model, cli):
    names = ['a "b" \\', "собака"]
    write(Path("a.names"), "\n".join(names))
    [entry] = json.loads(cli("detect", *model, picture("a.jpg"), "--json", "-", "--no-save").stdout)
    assert {found["name"] for found in entry["objects"]} == set(names)
    assert (entry["frame_id"], entry["width"], entry["height"]) == (1, 64, 48)


def test_video(model, cli):
    entries = json.loads(cli("detect", *model, video("a.avi", 3), "--json", "-").stdout)
    assert [(entry["frame"], entry["time"]) for entry in entries] == [(0, 0), (1, 0.1), (2, 0.2)]
    assert frames_in("predictions/a.avi.mp4") == 3


def test_ctrl_c_leaves_valid_json_and_a_video_that_plays(model):
    with start("detect", *model, video("a.avi", 1000), "--json", "out.json") as process:
        while "frame 3" not in process.stdout.readline():
            assert process.poll() is None
        process.send_signal(signal.SIGINT)
        process.communicate()
    assert process.returncode == 130
    assert 3 <= len(json.loads(Path("out.json").read_text())) < 1000
    assert frames_in("predictions/a.avi.mp4") >= 3


def test_bad_usage_exits_with_2(model, cli):
    assert "608x352" in cli("detect", *model, "a.jpg", "--size", "big", status=2).stderr


def test_json_taken_for_a_switch_costs_no_picture(model, cli):
    before = picture("a.png").read_bytes()
    assert "would overwrite a.png" in cli("detect", *model, "--json", "a.png", picture("b.png"), status=1).stderr
    assert Path("a.png").read_bytes() == before


def test_a_misspelt_flag_of_cs_is_named(model, cli):
    assert "did you mean thresh" in cli("detect", *model, "a.png", "-tresh", 0.5, status=2).stderr


@pytest.mark.parametrize(("flag", "said"), [("--no-letterbox", "stretched"), ("--letterbox", "letterboxed")])
def test_it_says_how_pictures_are_fitted(flag, said, model, cli):
    assert f"pictures are {said} to 32x32" in cli("detect", *model, DEMO[2], "--no-save", flag).stderr
