"""The detect job in Python. `fixed_boxes` finds one cat in every picture."""

import csv
import inspect
import io
import json
import re
import shlex
from dataclasses import dataclass
from pathlib import Path

import pytest
from support import ROOT, STORED, fixed_boxes, json_lines, write, write_pictures
from videos import write_video

import darknet_py as dn
from darknet_py.cli.detect import detect as command
from darknet_py.predict.job import DetectJob
from darknet_py.predict.options import JobOptions

CAT = (0.5, 0.9, 0.01, 0.01)
MANUAL = (ROOT / "docs/detect.md").read_text(encoding="utf-8")
RECIPES = re.findall(r"```sh\n(darknet-py detect [^`]*)```\n\n```python\n([^`]*)```", MANUAL)


def job_on(*sources, **options):
    return DetectJob(*fixed_boxes(CAT), sources, JobOptions(**options))


def test_a_job_prints_nothing_and_says_what_it_did(capsys):
    write_pictures("in/a.png", "in/c.png")
    write(Path("in/b.png"), "no picture")
    results = []
    outputs = {"csv": Path("a.csv"), "save_crops": "crops", "keep_rows": True}
    run = dn.detect(*fixed_boxes(CAT), source=Path("in"), on_result=results.append, **outputs)
    assert [(Path(found.source).stem, found.name) for found in results] == [("a", ["cat"]), ("c", ["cat"])]
    assert (run.pictures, run.counts, [error[:8] for error in run.errors]) == (2, {"cat": 2}, ["in/b.png"])
    written = ["a.csv", "crops/cat/a_1.jpg", "crops/cat/c_1.jpg", "predictions/a.png", "predictions/c.png"]
    assert sorted(run.files) == list(map(Path, written))
    as_text = [{key: "" if value is None else str(value) for key, value in row.items()} for row in run.to_dicts()]
    assert as_text == list(csv.DictReader(Path("a.csv").read_text().splitlines()))
    assert capsys.readouterr() == ("", "")


def test_every_option_of_the_command_is_a_keyword():
    options = {each.name for each in command.params} - {"arguments"}
    assert set(inspect.signature(dn.detect).parameters) - options == {
        "model",
        "weights",
        "source",
        "on_result",
        "keep_rows",
    }
    assert options <= set(inspect.signature(dn.detect).parameters)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"source": "missing.png"}, "no such file"),
        ({"source": b"bytes"}, "Detector.stream takes"),
        ({"shard": (4, 4)}, "is not a shard"),
        ({"segment": 0}, "above 0"),
        ({"save_labels": "labels", "label_format": "xml"}, "is one of"),
    ],
)
def test_what_a_program_gets_wrong_is_named(keywords, message):
    with pytest.raises(dn.DarknetError, match=message):
        dn.detect(*fixed_boxes(CAT), **{"source": write_pictures("a.png")} | keywords)


def test_a_network_is_resumed_only_with_the_same_weights():
    network = dn.load(*fixed_boxes(CAT))
    job = {"source": write_pictures("a.png"), "jsonl": "a.jsonl", "resume": True, "classes": 0}
    assert [dn.detect(network, **job).pictures for _ in range(2)] == [1, 0]
    network.layers[0].bias.data += 1
    with pytest.raises(dn.DarknetError, match="the weights changed"):
        dn.detect(network, **job)


def test_every_python_recipe_has_a_command_to_compare_with():
    assert len(RECIPES) == MANUAL.count("```python") > 0


@pytest.mark.parametrize(("line", "code"), RECIPES, ids=range(len(RECIPES)))
def test_both_forms_of_a_recipe_give_the_same_files(line, code, cli, monkeypatch):
    if "--track" in line:
        pytest.importorskip("trackers")
    cfg, weights = (path.absolute() for path in fixed_boxes((0.5, 0.9, 0.4, 0.01), (0.25, 0.01, 0.01, 0.7)))
    write(Path("fixed.names"), "person\ndog\ncar")
    clip = write_video("clip.mp4", 6).read_bytes()

    def run_in(folder, run):
        monkeypatch.chdir(write(cfg.parent / folder / "street.mp4", clip).parent)
        inputs = {"street.mp4", *write_pictures("photos/a.png", "photo.jpg")}
        run()
        outputs = (path for path in Path().rglob("[!.]*.*") if path.as_posix() not in inputs)
        return {path: path.read_bytes().replace(folder.encode(), b"") for path in outputs}

    # The small model stands in for whichever one the page names.
    words = shlex.split(re.sub("darknet-py detect (yolov4-tiny|my.cfg my.weights)", "", line))
    code = re.sub('"yolov4-tiny"|"my.cfg", "my.weights"', "cfg, weights", code)
    by_command = run_in("by-command", lambda: cli("detect", cfg, weights, *words))
    by_program = run_in("by-program", lambda: exec(code, {"dn": dn, "cfg": cfg, "weights": weights}))
    assert by_command
    assert by_command == by_program


def test_a_detector_takes_an_open_file_and_points_to_stream_for_a_video():
    detector = dn.Detector(*fixed_boxes(CAT))
    written = io.BytesIO()
    written.write(Path(*write_pictures("a.png")).read_bytes())
    with open("a.png", "rb") as file:
        assert [found.name for found in (detector(written), *detector.stream([file]))] == [["cat"]] * 2
    with open("a.png") as text, pytest.raises(dn.DarknetError, match="open for reading bytes"):
        detector(text)
    for source in (write_video("a.mp4", 1), "http://127.0.0.1:9/snap.jpg"):
        with pytest.raises(dn.DarknetError, match="use stream"):
            detector(source)


def test_rows_are_chosen_by_class_name():
    found = dn.Detector(*fixed_boxes((0.5, 0.9, 0.4, 0.3)))(*write_pictures("a.png"))
    assert (found["dog"].name, found["0", "cat"].name, found[[0]].name) == (["dog"], ["cat", "0"], ["cat"])
    with pytest.raises(dn.DarknetError, match="the nearest name is 'dog'"):
        found["dgo"]


def test_the_summary_tells_a_numbered_class_from_its_count(cli):
    said = cli("detect", *fixed_boxes((0.5, 0.9, 0.01, 0.7)), *write_pictures("a.png"), "--quiet").stderr
    assert said.endswith("cat 1, 1 of class 0\n")
    assert "stretched" not in said


def test_a_stopped_job_keeps_its_rows_and_counts_as_unfinished():
    job = job_on(*write_pictures("a.png", "b.png"), json="a.json", jsonl="a.jsonl")
    job.run(len, lambda _: job.stop(), pytest.fail)
    assert len(json_lines("a.jsonl")) == len(json.loads(Path("a.json").read_text())) == 1
    assert not json.loads(Path("a.jsonl.run.json").read_text())["is_finished"]


def test_the_settings_have_the_keys_of_their_version():
    job_on(*write_pictures("a.png"), jsonl="a.jsonl").run(len, len, pytest.fail)
    paths = Path("a.jsonl.run.json"), STORED / "run-v2.jsonl.run.json"
    written, stored = (json.loads(path.read_text()) for path in paths)
    assert (written["version"], written["settings"].keys()) == (stored["version"], stored["settings"].keys())


def test_a_new_option_is_compared_on_resuming_and_its_default_suits_an_earlier_run():
    @dataclass(frozen=True, kw_only=True)
    class Later(JobOptions):
        flip: bool = False

    def run(options):
        return DetectJob(*fixed_boxes(CAT), ["a.png"], options).run(len, len, pytest.fail)

    write_pictures("a.png")
    run(JobOptions(jsonl="a.jsonl"))
    assert run(Later(jsonl="a.jsonl", resume=True)).pictures == 0
    with pytest.raises(dn.DarknetError, match="flip was not given, and is now on"):
        run(Later(jsonl="a.jsonl", resume=True, flip=True))


def test_a_message_names_the_keywords():
    with pytest.raises(dn.DarknetError, match=r"^label_format is for save_labels$"):
        JobOptions(label_format="voc")
