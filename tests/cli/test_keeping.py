"""The rule on which files a run may replace. `fixed_boxes` finds one cat in every picture."""

import csv
import json
import multiprocessing
import os
import random
import shutil
import signal
import sqlite3
import sys
from contextlib import closing
from datetime import UTC, datetime
from itertools import count, repeat
from pathlib import Path

import av
import PIL.Image
import pytest
from support import DEMO, STORED, fixed_boxes, json_lines, noise, start, write, write_pictures
from videos import grey_jpeg, network_camera, read_by_opencv, serving, write_video

import darknet_py as dn

CAT = (0.5, 0.9, 0.01, 0.01)
ROW_FLAGS = ["--csv", "--jsonl", "--json"]


@pytest.fixture
def detect(cli):
    return lambda *arguments, **options: cli("detect", *fixed_boxes(CAT), *arguments, **options)


def files(folder="."):
    """The content of each file that a user sees."""
    paths = (path for path in Path(folder).rglob("[!.]*") if path.is_file())
    return {path.as_posix(): path.read_bytes() for path in paths}


def test_a_nightly_line_replaces_its_own_files_even_once_the_project_is_copied(detect, monkeypatch):
    write_pictures("project/in/a.png")
    monkeypatch.chdir("project")
    line = "in", "--out", "out", "--save-crops", "crops", "--csv", "a.csv", "--jsonl", "a.jsonl", "--json", "a.json"
    detect(*line)
    before = files()
    monkeypatch.chdir(shutil.copytree(".", "../copy", copy_function=shutil.copy))
    monkeypatch.setenv("DARKNET_PY_CACHE", os.path.abspath("../another-cache"))
    PIL.Image.fromarray(noise(32, 32)).save("in/a.png")
    detect(*line, "--thresh", 0.3)
    assert files().keys() == before.keys()
    assert all(files()[name] != before[name] for name in ("out/a.png", "crops/cat/a_1.jpg", "a.csv", "a.json"))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--out", "day1"], "no run is known to have made it"),
        (["--out", "out"], "was made from"),
        (["--save-crops", "crops", "--classes", "dog"], "was made from"),
        *(([flag, "list.txt"], "no run is known to have made it") for flag in ROW_FLAGS),
        (["--csv", "a.csv"], "has been changed"),
    ],
)
def test_a_named_output_is_refused_before_any_work_unless_forced(flags, message, detect):
    write_pictures("day1/a.png", "day2/0.png", "day2/a.png")
    detect("day1", "--out", "out", "--save-crops", "crops", "--csv", "a.csv")
    write(Path("a.csv"), Path("a.csv").read_text().replace("cat", "dog"))
    write(Path("list.txt"), "day1/a.png")
    before = files()
    assert message in detect("day2", *flags, status=1).stderr
    assert files() == before
    detect("day2", *flags, "--force")
    assert not before.items() <= files().items()


def test_the_default_folder_takes_a_new_name_where_it_must(detect):
    write_pictures("day1/a.png", "day2/a.png")
    for source, folder in [("day1", "predictions"), ("day2", "predictions-2")] * 2:
        assert f"saved {folder}/a.png" in detect(source).stderr
    write(Path("predictions/a.png"), "retouched")
    assert "has been changed since it was written; this run saves in predictions-3" in detect("day1").stderr
    assert "2 pictures in" in detect(".").stderr


def test_a_file_that_appears_during_a_run_is_kept():
    def intrude(_):
        write(Path("predictions/c.png"), "mine")

    with pytest.warns(dn.DarknetWarning, match="the new file is c-2.png"):
        dn.detect(*fixed_boxes(CAT), source=write_pictures("a.png", "b.png", "c.png"), on_result=intrude)
    assert Path("predictions/c.png").read_text() == "mine"


@pytest.mark.parametrize("flag", ROW_FLAGS)
def test_a_run_that_reads_nothing_leaves_the_last_rows(flag, detect):
    detect(*write_pictures("a.png"), flag, "rows")
    write(Path("a.png"), "no picture")
    before = files()
    detect("a.png", flag, "rows", status=1)
    assert files() == before


def test_an_output_that_cannot_be_saved_stops_no_other(detect):
    PIL.Image.new("L", (17000, 4)).save("a.gif")
    sources = "a.gif", *write_pictures("b" * 250 + ".png", "c.png")
    line = *sources, "--save-crops", "crops", "--jsonl", "a.jsonl", "--resume"
    assert "2 sources failed" in detect(*line, status=1).stderr
    assert len(json_lines("a.jsonl")) == 3
    assert {"predictions/c.png", "crops/cat/c_1.jpg"} <= files().keys()
    detect(*line)


@pytest.mark.parametrize(("source", "out"), [("a.mp4", "result.mp4"), ("a.png", "sub/result.jpg")])
def test_out_may_name_the_file_for_one_source(source, out, detect):
    write_video("a.mp4", 3), write_pictures("a.png")
    for _ in range(2):
        detect(source, "--out", out)
    assert Path(out).is_file()
    assert "several sources" in detect("a.mp4", "a.png", "--out", out, status=1).stderr
    assert "is no name for" in detect(*{"a.mp4", "a.png"} - {source}, "--out", out, status=1).stderr


def rows_in(flag):
    with open("rows", newline="") as file:
        return list({"--csv": csv.DictReader, "--json": json.load}.get(flag, lambda _: map(json.loads, file))(file))


@pytest.mark.parametrize("flag", ROW_FLAGS)
def test_a_restarted_camera_adds_to_what_it_has_and_pictures_do_not_replace_that(flag, detect):
    started = datetime.now(UTC).replace(microsecond=0)
    with network_camera([10] * 2, [200] * 3) as url:
        for _ in range(2):
            detect(url, "--out", "rec", "--save-crops", "crops", flag, "rows", status=1)
    times = [datetime.fromisoformat(row["timestamp"]) for row in rows_in(flag)]
    assert (len(times), times) == (5, sorted(times))
    assert started <= times[0] <= times[-1] <= datetime.now(UTC)
    assert [len(read_by_opencv(name)) for name in sorted(files("rec"))] == [2, 3]
    assert len(files("crops")) == 5
    assert "rows from a camera" in detect(*write_pictures("a.png"), flag, "rows", status=1).stderr


def test_a_cameras_rows_from_before_timestamps_are_kept_and_added_to(detect):
    old = "source,frame,time,class_id,name,score,x1,y1,x2,y2\r\nrtsp://door/live,0,0.0,1,dog,0.5,1,2,3,4\r\n"
    write(Path("rows"), old.encode())
    detect(*write_pictures("a.png"), "--csv", "rows", status=1)
    with network_camera([10]) as url:
        detect(url, "--csv", "rows", status=1)
    assert [(row["name"], bool(row["timestamp"])) for row in rows_in("--csv")] == [("dog", False), ("cat", True)]


@pytest.mark.parametrize("flag", ["--jsonl", "--json"])
def test_a_camera_goes_on_after_a_row_that_a_power_cut_tore(flag, detect):
    with network_camera([10] * 2, [10]) as url:
        detect(url, flag, "rows", status=1)
        os.truncate("rows", os.path.getsize("rows") - 20)
        detect(url, flag, "rows", status=1)
    assert [row["frame"] for row in rows_in(flag)] == [0, 0]


def test_a_camera_goes_on_after_its_rows_were_edited(detect):
    with network_camera([10], [10]) as url:
        detect(url, "--json", "rows", "--csv", "a.csv", status=1)
        write(Path("rows"), Path("rows").read_text().replace("]}", '], "note": "seen"}'))
        resaved = write(Path("a.csv"), Path("a.csv").read_text().replace(",", ";")).read_bytes()
        detect(url, "--json", "rows", "--csv", "a.csv", status=1)
    assert [row.get("note") for row in rows_in("--json")] == ["seen", None]
    assert Path("a.csv.bak").read_bytes() == resaved


@pytest.mark.parametrize("suffix", [".jpg", ""])
def test_each_snapshot_of_a_camera_is_kept(suffix, detect):
    jpeg = Path(*write_pictures("a.jpg")).read_bytes()

    def send(request):
        request.send_response(200)
        request.send_header("Content-Length", len(jpeg))
        request.end_headers()
        request.wfile.write(jpeg)

    with serving(send) as url:
        for _ in range(2):
            detect(url + suffix, "--out", "out", "--csv", "rows")
    assert len({row["timestamp"] for row in rows_in("--csv")}) == len(list(Path("out").glob("*.jpg"))) == 2


def test_rows_of_the_last_release_are_replaced_but_not_once_they_are_edited(detect):
    for suffix in (".jsonl", ".jsonl.run.json"):
        shutil.copy(STORED / f"run-v1{suffix}", f"a{suffix}")
    for flags in ([], ["--resume"]):
        detect(*write_pictures("a.png"), "--jsonl", "a.jsonl", *flags)
    write(Path("a.jsonl"), Path("a.jsonl").read_text().replace("cat", "dog"))
    detect("a.png", "--jsonl", "a.jsonl", "--resume")
    assert "has been changed" in detect("a.png", "--jsonl", "a.jsonl", status=1).stderr


def test_a_pictures_crops_are_not_taken_for_frames_of_another(detect):
    for name in write_pictures("a_202401.png", "a.png"):
        detect(name, "--save-crops", "crops", "--force")
    assert len(files("crops")) == 2


def test_a_camera_is_saved_in_segments(detect):
    with network_camera([10] * 40) as url:
        detect(url, "--out", "rec", "--segment", 0.05, status=1)
    lengths = [len(read_by_opencv(name)) for name in files("rec")]
    assert len(lengths) > 2
    assert sum(lengths) == 40


@pytest.mark.skipif(sys.platform == "win32", reason="needs signals")
@pytest.mark.parametrize(
    ("ending", "seconds_lost"), [pytest.param("SIGHUP", 0, marks=pytest.mark.long), ("SIGKILL", 2)]
)
def test_a_recording_plays_however_its_run_ends(ending, seconds_lost):
    flags = "--out", "rec", "--latest", "--jsonl", "-"
    with network_camera(repeat(10)) as url, start("detect", *fixed_boxes(CAT), url, *flags) as process:
        while (reached := json.loads(process.stdout.readline())["time"]) < 2.5:
            pass
        process.send_signal(signal.Signals[ending])
        process.communicate()
    [name] = files("rec")
    with av.open(name) as video:
        times = [frame.time for frame in video.decode()]
    assert times[-1] - times[0] > reached - seconds_lost - 0.1


def test_cs_demo_keeps_a_cameras_earlier_files(cli):
    data = write(Path("a.data"), f"names={DEMO[0].with_suffix('.names')}")
    flags = "-dont_show", "-out_filename", "a.mp4", "-json_file_output", "a.json"
    with network_camera([10] * 2, [10] * 3) as url:
        for _ in range(2):
            cli("detector", "demo", data, *DEMO[:2], url, *flags, status=1)
    assert [len(read_by_opencv(name)) for name in ("a.old1.mp4", "a.mp4")] == [2, 3]
    assert [len(json.loads(Path(name).read_text())) for name in ("a.old1.json", "a.json")] == [2, 3]


@pytest.mark.parametrize(
    ("line", "name"),
    [
        ("map DATA MODEL --json OUT", "a.json"),
        ("convert MODEL OUT", "a.weights"),
        ("prune MODEL --classes 0 --out OUT", "a.weights"),
        pytest.param("map DATA MODEL --report OUT", "a.html", marks=pytest.mark.long),
        pytest.param("check DATA --report OUT", "a.html", marks=pytest.mark.long),
        *(pytest.param("convert MODEL OUT", f"a.{kind}", marks=pytest.mark.long) for kind in ("onnx", "o")),
        pytest.param("convert MODEL OUT", "a.pt2", marks=pytest.mark.slow),
    ],
)
def test_other_commands_keep_the_rule(line, name, cli, data, monkeypatch):
    model = [shutil.copy(path, f"my{path.suffix}") for path in DEMO[:2]]
    words = [
        each for word in line.split() for each in {"MODEL": model, "DATA": [data], "OUT": [name]}.get(word, [word])
    ]
    path = write(Path(name), "mine")
    assert "--force" in cli(*words, status=1).stderr
    assert path.read_text() == "mine"
    cli(*words, "--force")
    write(Path("my.weights"), Path("my.weights").read_bytes()[:-4] + bytes(4))
    if path.suffix != ".weights":  # the others are plainly ours, as an earlier release's are
        monkeypatch.setenv("DARKNET_PY_CACHE", os.path.abspath("another-cache"))
    cli(*words)
    write(path, path.read_bytes() + b" ")
    assert "has been changed" in cli(*words, status=1).stderr


def test_a_stored_ledger_is_read_and_a_damaged_one_loses_nothing(detect):
    write_pictures("in/a.png")
    write(Path("out/a.png"), "an earlier copy")
    ledger = write(Path("out/.darknet-py.db"), "no database" * 100)
    detect("in", "--out", "out", status=1)
    assert not ledger.exists()
    shutil.copy(STORED / "ledger-v1.db", ledger)
    detect("in", "--out", "out")
    with closing(sqlite3.connect(ledger)) as database:
        database.execute("PRAGMA user_version = 2")
    assert "from a later darknet-py" in detect("in", "--out", "out", status=1).stderr


def run_and_kill(operations, model, job):
    """Run a job, and kill the process just before one of its operations on a file or on a database."""
    signal.alarm(60)  # a hang fails the test
    done = count()

    def watch(event, _):
        if event in ("open", "os.rename", "os.remove", "os.truncate", "sqlite3.connect") and next(done) == operations:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(watch)
    try:
        dn.detect(*model, **job)
    except dn.DarknetError:
        os._exit(1)


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 20))])
def test_no_sequence_of_jobs_and_kills_loses_a_file(seed):
    draw = random.Random(seed)
    for day, shade in (("day1", 60), ("day2", 180)):
        write_pictures(f"{day}/a.png", f"{day}/b.png"), write_video(f"{day}/c.mp4", 2)
        PIL.Image.new("L", (64, 48), shade).save(f"{day}/d.jpg")
    write(Path("day1/a.txt"), "0 0.5 0.5 0.1 0.1\n"), write(Path("notes.txt"), "mine")
    model = fixed_boxes(CAT)
    dn.detect(*model, source="day1", out="warm-up")
    owners = dict.fromkeys(files(), "user")  # or the source that a file was made from
    endings = set()
    grey_jpeg(10), grey_jpeg(90)

    with network_camera(*[[10, 90]] * 100) as camera:
        for _ in range(60):
            before = files()
            if draw.random() < 0.15:
                name = draw.choice([name for name in sorted(before) if name[-4:] in (".jpg", ".png", ".txt")])
                if owners[name] != "user" and not name.endswith("classes.txt"):
                    write(Path(name), before[name] + b" ")
                    owners[name] = "user"
                continue
            source = draw.choice(["day1", "day2", camera])
            job = {
                "source": source,
                "thresh": draw.choice([0.25, 0.95]),
                "out": draw.choice([None, None, "out", "out", "day1", "crops"]),
                "save_crops": draw.choice([None, None, "crops", "out"]),
                "save_labels": draw.choice([None, None, None, "labels", "day1"]),
                "blur": draw.choice([(), (), "cat"]),
                "csv": draw.choice([None, None, None, "a.csv", "b.csv", "notes.txt"]),
                "jsonl": draw.choice([None, None, "a.jsonl", "b.jsonl"]),
            }
            job["resume"] = bool(job["jsonl"]) and source != camera and draw.random() < 0.3
            operations = draw.choice([None, draw.randrange(10, 80)])
            process = multiprocessing.get_context("fork").Process(target=run_and_kill, args=(operations, model, job))
            process.start()
            process.join()
            endings.add(process.exitcode)

            after = files()
            for name, content in before.items():
                is_rows = name.endswith((".csv", ".jsonl", ".run.json"))
                if is_rows and owners[name] == camera:
                    assert after[name].startswith(content), job
                elif not is_rows and (owners[name] != source or source == camera):
                    assert after.get(name) == content, job
            changed = {name for name in after if after[name] != before.get(name)}
            for name in changed:
                has_no_frames = name.endswith((".csv", ".jsonl")) and b"http" not in after[name]
                owners[name] = "pictures" if has_no_frames else source
            if process.exitcode == 1:
                assert not changed, job
                assert source != camera or job["csv"] == "notes.txt", job
    assert endings == {0, 1, -signal.SIGKILL}
