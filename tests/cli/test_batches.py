"""Long runs of `detect`: resuming, shards, and processes under torchrun."""

import json
import os
import shutil
from pathlib import Path

import PIL.Image
import pytest
from draw_shapes import write_data_set
from support import DEMO, STORED, json_lines, noise, start, torchrun, write, write_pictures
from videos import read_by_opencv, write_video

from darknet_py.base.outputs import locked

ROWS = "--jsonl", "a.jsonl", "--csv", "a.csv"


@pytest.fixture
def detect(model, cli):
    return lambda *arguments, **options: cli("detect", *model, *arguments, **options)


def contents(*names):
    return [Path(name).read_bytes() for name in names]


def as_if_killed(whole_lines, torn=0):
    lines = Path("a.jsonl").read_bytes().splitlines(keepends=True)
    write(Path("a.jsonl"), b"".join(lines[:whole_lines]) + b"".join(lines[whole_lines:])[:torn])
    run = Path("a.jsonl.run.json")
    write(run, json.dumps(json.loads(run.read_text()) | {"is_finished": False}))


@pytest.mark.parametrize("saving", [["--no-save"], []])
def test_wherever_a_run_was_killed_resuming_gives_the_same_files(saving, detect):
    sources = *write_pictures("a.png"), write_video("b.mp4", 3), "a.png", "b.mp4", *write_pictures("c.png")
    arguments = *sources, *ROWS, *saving, "--resume"
    detect(*arguments)
    expected = contents("a.jsonl", "a.csv")
    for done in range(10):
        as_if_killed(done, torn=done % 2 * 30)
        if done <= 8:  # the video's last row is the eighth, and the kill may have come before its file was closed
            Path("predictions/b.mp4").unlink(missing_ok=True)
        detect(*arguments)
        assert contents("a.jsonl", "a.csv") == expected
        assert saving or len(read_by_opencv("predictions/b.mp4")) == 3


def test_a_real_kill_loses_and_doubles_nothing(model, detect):
    names = write_pictures(*(f"in/{number:03}.png" for number in range(300)))
    arguments = "in", *ROWS, "--resume", "--save-labels", "labels", "--label-format", "coco"
    with start("detect", *model, *arguments) as process:
        while "in/020.png" not in process.stdout.readline():
            assert process.poll() is None
        process.kill()
    assert "resuming: " in detect(*arguments).stderr
    rows = json_lines("a.jsonl")
    assert [row["source"] for row in rows] == list(names)
    assert len(Path("a.csv").read_text().splitlines()) == 1 + sum(len(row["objects"]) for row in rows)
    assert len(json.loads(Path("labels/annotations.json").read_text())["images"]) == 300
    assert len(list(Path("predictions").glob("[!.]*"))) == 300  # the kill may have left a hidden .partial- file


def test_resuming_does_what_failed_or_is_new_however_the_paths_are_spelt(detect):
    write_pictures("in/a.png", "in/c.png")
    write(Path("in/b.png"), "not copied yet")
    detect("in", *ROWS, status=1)
    write_pictures("in/b.png", "in/d.png")
    assert "2 of 4 sources are done" in detect(Path("in").absolute(), *ROWS, "--resume").stderr
    assert [Path(row["source"]).stem for row in json_lines("a.jsonl")] == ["a", "c", "b", "d"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--thresh", "0.3"], "--thresh was 0.25, and is now 0.3"),
        (["--size", "64x64"], "--size was 32x32"),
        (["--classes", "1"], "--classes was not given"),
        (["--pixels", "darknet"], "--pixels was not given, and is now darknet"),
        (["--tile", "32"], "--tile was not given"),
        (["--shard", "0/2"], "--shard was not given"),
        (["--names", "other.txt"], "the class names changed"),
        (["--save-crops", "crops"], "--save-crops was not given"),
    ],
)
def test_other_settings_are_refused(flags, message, detect):
    detect(*write_pictures("a.png"), *ROWS)
    write(Path("other.txt"), "a\nb")
    before = contents("a.jsonl", "a.csv", "a.jsonl.run.json")
    assert message in detect("a.png", *ROWS, "--resume", *flags, status=1).stderr
    assert contents("a.jsonl", "a.csv", "a.jsonl.run.json") == before


def test_another_model_is_refused(model, detect):
    detect(*write_pictures("a.png"), *ROWS)
    write(model[1], model[1].read_bytes()[:-4] + bytes(4))
    assert "the weights changed" in detect("a.png", *ROWS, "--resume", status=1).stderr
    write(model[0], model[0].read_text().replace("leaky", "relu"))
    assert "the cfg changed" in detect("a.png", *ROWS, "--resume", status=1).stderr


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl.run.json", None, "is missing"),
        ("a.jsonl.run.json", '{"version": 1', "is damaged"),
        ("a.jsonl.run.json", '{"version": 3}', "from a later darknet-py"),
        ("a.jsonl", '\n{"source": "a.png"}\n', "a.jsonl:2: this is not a line"),
    ],
)
def test_a_run_that_cannot_be_trusted_is_refused_and_left_alone(name, content, message, detect):
    detect(*write_pictures("a.png"), *ROWS)
    Path(name).unlink() if content is None else write(Path(name), content)
    before = contents("a.jsonl", "a.csv")
    assert message in detect("a.png", *ROWS, "--resume", status=1).stderr
    assert contents("a.jsonl", "a.csv") == before


def test_rows_whose_paths_are_from_another_folder_are_not_doubled(detect, monkeypatch):
    detect(*write_pictures("in/a.png"), "--jsonl", "a.jsonl", "--no-save")
    monkeypatch.chdir("in")
    assert "so go there" in detect("a.png", "--jsonl", "../a.jsonl", "--no-save", "--resume", status=1).stderr


def test_a_picture_of_the_same_name_in_another_folder_is_not_done(detect, monkeypatch):
    write_pictures("one/a.png", "two/a.png")
    PIL.Image.fromarray(noise(seed=9)).save("two/a.png")
    monkeypatch.chdir("one")
    detect("a.png", "--jsonl", "../a.jsonl", "--no-save")
    monkeypatch.chdir("../two")
    assert "so go there" in detect("a.png", "--jsonl", "../a.jsonl", "--no-save", "--resume", status=1).stderr


def test_rows_follow_their_files(detect, monkeypatch):
    write_pictures("project/in/a.png", "project/in/b.png", "project/in/c.png")
    monkeypatch.chdir("project")
    arguments = *ROWS, "--no-save", "--resume"
    detect("in", *arguments)
    PIL.Image.fromarray(noise(32, 32)).save("in/a.png")
    assert "2 of 3 sources are done" in detect("in", *arguments).stderr
    Path("in").rename("renamed")
    assert "3 of 3 sources are done" in detect("renamed", *arguments).stderr
    monkeypatch.chdir(shutil.copytree(".", "../copied", copy_function=shutil.copy))
    assert "3 of 3 sources are done" in detect("renamed", *arguments).stderr
    rows = [(row["source"], row["width"]) for row in json_lines("a.jsonl")]
    assert rows == [("renamed/b.png", 64), ("renamed/c.png", 64), ("renamed/a.png", 32)]
    assert {line.split(",")[0] for line in Path("a.csv").read_text().splitlines()[1:]} == set(dict(rows))


def test_rows_with_no_stamps_are_not_doubled_either(detect):
    detect(*write_pictures("in/a.png"), *ROWS, "--no-save")
    Path(".a.jsonl.db").unlink()
    Path("in").rename("renamed")
    assert "which is gone" in detect("renamed", *ROWS, "--no-save", "--resume", status=1).stderr


def test_a_run_goes_on_in_the_folder_that_it_took(detect):
    write_pictures("in/a.png", "predictions/a.png")
    detect("in", *ROWS)
    write_pictures("in/b.png")
    detect("in", *ROWS, "--resume")
    assert Path("predictions-2/b.png").exists()


def test_a_forgotten_resume_keeps_the_unfinished_run(detect):
    detect(*write_pictures("a.png", "b.png"), *ROWS)
    assert "unfinished" not in detect("a.png", "b.png", *ROWS).stderr
    as_if_killed(1)
    assert "it is kept as a.jsonl.bak" in detect("a.png", "b.png", *ROWS).stderr
    assert (len(json_lines("a.jsonl.bak")), len(json_lines("a.jsonl"))) == (1, 2)
    as_if_killed(2)
    detect("a.png", *ROWS)
    assert [len(json_lines(name)) for name in ("a.jsonl.bak", "a.jsonl.bak2")] == [1, 2]


def test_two_runs_cannot_write_one_file(detect):
    with locked(Path("a.jsonl"), ""):
        assert "another run is writing" in detect(*write_pictures("a.png"), *ROWS, status=1).stderr


def copy_stored_run(version):
    for suffix in (".jsonl", ".jsonl.run.json"):
        shutil.copy(STORED / f"run-v{version}{suffix}", f"a{suffix}")


@pytest.fixture
def resume_stored(cli):
    """Goes on with the settings of the stored runs."""
    settings = "--names", write(Path("two.names"), "cat\ndog"), "--classes", "dog", *ROWS, "--resume"
    model = STORED / "spp.cfg", STORED / "spp.weights"
    return lambda *arguments, **options: cli("detect", *model, *settings, *arguments, **options)


@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_run_goes_on(version, resume_stored):
    copy_stored_run(version)
    resume_stored(*write_pictures("a.png", "b.png"))
    assert json_lines("a.jsonl")[0] == json_lines(STORED / f"run-v{version}.jsonl")[0]
    assert [row["source"] for row in json_lines("a.jsonl")] == ["a.png", "b.png"]
    run = json.loads(Path("a.jsonl.run.json").read_text())
    assert run["version"] == 2
    assert all(key.isidentifier() for key in run | run["settings"])


def test_every_setting_of_version_1_is_still_compared(resume_stored):
    line = """--shard 0/2 --letterbox --thresh 0.257 --nms 0.5 --class-thresh cat=0.9 --agnostic-nms --tile 64x48
        --overlap 0.3 --every 2 --out drawn --save-crops crops --save-labels labels --label-format voc --blur cat"""
    flags = line.split()
    write_pictures("in/a.png", "in/b.png", "in/c.png")
    copy_stored_run("1-options")
    assert "--pixels was not given" in resume_stored("in", *flags, "--pixels", "darknet", status=1).stderr
    run = json.loads(Path("a.jsonl.run.json").read_text())
    for key in run["settings"]:
        write(Path("a.jsonl.run.json"), json.dumps(run | {"settings": run["settings"] | {key: "other"}}))
        change = f"{key} was other" if key.startswith("--") else f"{key} changed"
        assert f"other settings: {change}" in resume_stored("in", *flags, status=1).stderr
    copy_stored_run("1-options")
    for _ in range(2):  # as version 1, and then as it was written back
        assert "2 of 2 sources are done" in resume_stored("in", *flags).stderr


def test_the_pages_that_a_version_1_run_did_not_read_are_done_once(resume_stored):
    copy_stored_run(1)
    write(Path("a.jsonl"), Path("a.jsonl").read_text().replace("a.png", "a.tif"))
    first, *others = (PIL.Image.fromarray(noise(seed=seed)) for seed in range(3))
    first.save("a.tif", save_all=True, append_images=others)
    write(Path("a.jsonl.run.json"), Path("a.jsonl.run.json").read_text().replace("/tmp/run", Path.cwd().as_posix()))
    resume_stored(*write_pictures("b.png"))  # which must not make the run forget what it lacks
    for _ in range(2):
        resume_stored("a.tif", "b.png")
        assert [row["frame"] for row in json_lines("a.jsonl") if row["source"] == "a.tif"] == [None, 1, 2]


def test_shards_split_the_sources_however_they_are_listed(detect):
    names = write_pictures("in/a.png", "in/B.png", "in/c.png", "in/sub/d.png", "in/é.png")
    write(Path("list.txt"), "\n".join(str(Path(name).absolute()) for name in reversed(names)))

    def shard(source, index):
        rows = detect(source, "--shard", f"{index}/3", "--jsonl", "-").stdout.splitlines()
        return [Path(json.loads(row)["source"]).stem for row in rows]

    for source in ("in", "list.txt"):
        assert [shard(source, index) for index in range(3)] == [["B", "d"], ["a", "é"], ["c"]]
    assert Path("predictions/sub/d.png").exists()


def test_a_shard_is_not_resumed_once_the_sources_have_changed(detect):
    write_pictures("in/b.png", "in/c.png")
    detect("in", "--shard", "0/2", *ROWS)
    write_pictures("in/a.png")
    assert "the sources to shard changed" in detect("in", "--shard", "0/2", *ROWS, "--resume", status=1).stderr


@pytest.mark.long
def test_under_torchrun_detect_gives_the_result_of_one_process(model, detect):
    write_pictures(*(f"in/{name}.png" for name in "acefg"))
    write(Path("in/b.png"), "no picture")
    write_video("in/d.mp4", 3)
    arguments = "in", *ROWS, "--json", "a.json", "--save-labels", "labels", "--label-format", "coco", "--device", "cpu"
    files = "a.jsonl", "a.csv", "a.json", "labels/annotations.json", "predictions/a.png", "predictions/f.png"
    printed, expected = detect(*arguments, status=1).stdout, contents(*files)
    for name in files:
        Path(name).unlink()
    result = torchrun("-m", "darknet_py", "detect", *model, *arguments)
    assert (result.stdout, contents(*files)) == (printed, expected)
    assert result.stderr.count("error: in/b.png") == result.stderr.count("error: 1 source failed") == 1
    assert result.stderr.count("8 pictures in") == 1


@pytest.mark.long
def test_under_torchrun_map_gives_the_result_of_one_process(cli, tmp_path):
    arguments = "map", write_data_set(tmp_path / "shapes", 25), *DEMO[:2], "--json", "a.json", "--device", "cpu"
    printed, expected = cli(*arguments).stdout, contents("a.json")
    Path("a.json").unlink()
    result = torchrun("-m", "darknet_py", *arguments)
    assert (result.returncode, result.stdout, contents("a.json")) == (0, printed, expected)


@pytest.mark.parametrize(
    ("flags", "status", "message"),
    [
        (["a.png", "--class-thresh", "0=0.6,1=0.3"], 2, "repeat the option"),
        (["a.png", "--overlap", "0.5"], 2, "--overlap is for --tile"),
    ],
)
def test_options_that_could_not_do_what_they_say_are_refused(flags, status, message, detect):
    assert message in detect(*flags, status=status).stderr


def test_resuming_finishes_a_video_that_failed_or_was_killed_earlier(detect):
    whole = write_video("a.mp4", 30, options={"movflags": "faststart"}).read_bytes()
    write(Path("a.mp4"), whole[: len(whole) // 2])
    detect("a.mp4", *ROWS, "--no-save", status=1)
    detect(*write_pictures("b.png"), *ROWS, "--no-save", "--resume")
    write(Path("a.mp4"), whole)
    detect("b.png", "a.mp4", *ROWS, "--no-save", "--resume")
    assert [row["frame"] for row in json_lines("a.jsonl") if row["source"] == "a.mp4"] == list(range(30))


def test_another_folder_of_sources_cannot_take_the_names_of_saved_files(detect):
    write_pictures("day1/a.png", "day2/a.png")
    detect("day1", *ROWS)
    assert "the folder that holds all the sources" in detect("day2", *ROWS, "--resume", status=1).stderr


@pytest.mark.parametrize(("flags", "rest"), [([], [2, 3, 11]), (["--shard", "0/2"], [3])])
def test_a_run_that_went_in_the_order_of_text_resumes_with_each_picture_once(flags, rest, detect):
    """An earlier release took 1, 10, 11, 2 and 3 in that order, so its first shard of two is 1, 11 and 3."""
    write_pictures(*(f"in/{number}.png" for number in (1, 2, 3, 10, 11)))
    done = ["1", "11" if flags else "10"]
    detect("in", *ROWS, *flags)
    lines = {Path(row["source"]).stem: json.dumps(row) + "\n" for row in json_lines("a.jsonl")}
    assert list(lines) == sorted(lines, key=int)
    write(Path("a.jsonl"), "".join(lines[stem] for stem in done))
    as_if_killed(2)
    detect("in", *ROWS, *flags, "--resume")
    assert [Path(row["source"]).stem for row in json_lines("a.jsonl")] == [*done, *map(str, rest)]


def test_tracking_puts_a_glob_that_the_shell_expanded_in_natural_order(detect):
    pytest.importorskip("trackers")
    write_pictures("1.png", "2.png", "10.png")
    for given, expected in [("1 10 2", "1 2 10"), ("10 2 1", "10 2 1")]:
        detect(*(f"{stem}.png" for stem in given.split()), "--track", "--no-save", *ROWS)
        assert [Path(row["source"]).stem for row in json_lines("a.jsonl")] == expected.split()


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_sigterm_ends_the_wait_for_a_pipe(model):
    os.mkfifo("p.jpg")
    with start("detect", *model, "p.jpg") as process, open("p.jpg", "wb"):  # which waits for the reader
        process.terminate()
        assert process.wait(60) == 130
