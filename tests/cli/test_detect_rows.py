"""What `detect` finds and reports. The boxes of `fixed_boxes` in a 64x48 picture are worked out by hand."""

import csv
import json
import os
import pty
import subprocess
import sys
import termios
from pathlib import Path

import pytest
from support import fixed_boxes, json_lines, start, write, write_pictures
from videos import network_camera, read_by_opencv, write_video

# A cat that may also be a dog, and a small "0".
BOXES = (0.5, 0.9, 0.4, 0.01), (0.125, 0.01, 0.01, 0.7)


@pytest.fixture
def detect(cli):
    return lambda *arguments, **options: cli("detect", *fixed_boxes(*BOXES), "--no-save", *arguments, **options)


@pytest.mark.parametrize(
    ("flags", "names"),
    [
        ([], ["cat", "0", "dog"]),
        (["--classes", "dog, cat,"], ["cat", "dog"]),
        (["--classes", "0", "--classes", "1"], ["0", "dog"]),  # a name wins over a number
        (["--class-thresh", "dog=.5", "--class-thresh", "cat = 0.95"], ["0"]),
        (["--agnostic-nms"], ["cat", "0"]),
    ],
)
def test_choosing_classes(flags, names, detect):
    row = json.loads(detect(*write_pictures("a.png"), "--jsonl", "-", *flags).stdout)
    assert [found["name"] for found in row["objects"]] == names


def test_a_mistyped_class_gets_the_nearest_name(detect):
    assert "the nearest name is 'dog'" in detect(*write_pictures("a.png"), "--classes", "dogs", status=1).stderr


def test_json_lines(detect):
    detect(
        *write_pictures("a.png"), write_video("b.mp4", 3), "--jsonl", "out/a.jsonl", "--classes", "cat", "--every", 2
    )
    cat = {"class_id": 0, "name": "cat", "score": pytest.approx(0.9), "x1": 16, "y1": 12, "x2": 48, "y2": 36}
    assert json_lines("out/a.jsonl") == [
        {"source": source, "frame": frame, "time": time, "width": 64, "height": 48, "objects": [cat]}
        for source, frame, time in [("a.png", None, None), ("b.mp4", 0, 0), ("b.mp4", 2, 0.2)]
    ]


def test_csv_keeps_text_as_text(detect):
    write(Path("odd.names"), '=SUM(A1)\n"собака", b\n@x')
    detect(*write_pictures("+1.png"), "--csv", "a.csv", "--names", "odd.names")
    with open("a.csv", encoding="utf-8", newline="") as file:
        header, *rows = csv.reader(file)
    assert header == ["source", "frame", "time", "class_id", "name", "score", "x1", "y1", "x2", "y2"]
    assert [row[4] for row in rows] == ["'=SUM(A1)", "'@x", '"собака", b']
    assert rows[0][:4] + rows[0][6:] == ["'+1.png", "", "", "0", "16.0", "12.0", "48.0", "36.0"]


def test_ids_go_into_every_output(detect):
    flags = "--track", "--classes", "cat", "--json", "a.json", "--jsonl", "a.jsonl", "--csv", "a.csv"
    assert "cat 90% #0" in detect(write_video("a.mp4", 2), *flags).stdout
    for entries in (json.loads(Path("a.json").read_text()), json_lines("a.jsonl")):
        assert [entry["objects"][0]["track_id"] for entry in entries] == [-1, 0]
    assert [row["track_id"] for row in csv.DictReader(Path("a.csv").read_text().splitlines())] == ["-1", "0"]


def test_a_run_ends_with_counts_even_if_it_is_quiet(detect):
    result = detect(*write_pictures("a.png", "b.png"), "--quiet")
    assert result.stdout == ""
    assert result.stderr.splitlines()[-1].startswith("2 pictures in ")
    assert result.stderr.endswith(" pictures a second: cat 2, 2 of class 0, dog 2\n")


def test_a_terminal_gets_progress_and_no_line_for_an_empty_frame(detect):
    arguments = [*fixed_boxes(*BOXES), write_video("a.mp4", 3), "--thresh", "0.99", "--no-save"]
    assert detect(*arguments[2:]).stdout.count("0 objects") == 3
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 80))
    subprocess.run(
        [sys.executable, "-m", "darknet_py", "detect", *arguments], stdout=terminal, stderr=terminal, check=True
    )
    shown = os.read(screen, 10_000).decode()
    os.close(terminal), os.close(screen)
    assert "0/3" in shown
    assert "0 objects" not in shown


def test_a_dropped_stream_fails_and_keeps_what_it_gave(cli):
    with network_camera(range(5)) as url:
        result = cli("detect", *fixed_boxes(*BOXES), url, "--jsonl", "a.jsonl", "--out", "out", status=1)
    assert "the stream dropped" in result.stderr
    assert len(json_lines("a.jsonl")) == len(read_by_opencv(*Path("out").glob("*.mp4"))) == 5


@pytest.mark.parametrize("option", ["--json", "--jsonl", "--csv"])
def test_no_input_is_overwritten_and_a_mistyped_source_costs_no_report(option, detect):
    write(Path("list.txt"), write_pictures("a.png")[0])
    assert "would be overwritten" in detect("list.txt", option, "list.txt", status=1).stderr
    write(Path("old"), "results")
    assert "no such file" in detect("lost.txt", option, "old", status=1).stderr
    assert (Path("list.txt").read_text(), Path("old").read_text()) == ("a.png", "results")


@pytest.mark.parametrize(
    "flags",
    [
        "--csv a --jsonl ./a",
        "--csv - --json -",
        "--resume",
        "--resume --jsonl a --json b",
        "--resume --jsonl a --track",
        "--label-format voc",
        "--blur cat",
        "--shard 4/4",
        "--class-thresh cat",
        "--tile big",
    ],
)
def test_options_that_make_no_sense_are_bad_usage(flags, detect):
    assert flags.split()[0] in detect("a.png", *flags.split(), status=2).stderr


def test_csv_on_stdout_is_utf8_in_any_locale():
    arguments = *fixed_boxes(*BOXES), *write_pictures("é.png"), "--csv", "-", "--no-save"
    with start("detect", *arguments, env=os.environ | {"PYTHONIOENCODING": "ascii"}, encoding="utf-8") as process:
        assert process.communicate()[0].splitlines()[1].startswith("é.png,")
