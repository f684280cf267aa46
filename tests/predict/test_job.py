"""The detect job without the command line. `fixed_boxes` finds one cat in every picture."""

import json
from dataclasses import dataclass
from pathlib import Path

import pytest
from support import STORED, fixed_boxes, json_lines, write, write_pictures

import darknet_py as dn
from darknet_py.predict.job import DetectJob
from darknet_py.predict.options import JobOptions


def job_on(*sources, **options):
    return DetectJob(*fixed_boxes((0.5, 0.9, 0.01, 0.01)), sources, JobOptions(**options))


def test_a_job_prints_nothing_and_reports_through_its_callbacks(capsys):
    write_pictures("in/a.png", "in/c.png")
    write(Path("in/b.png"), "no picture")
    started, results, errors = [], [], []
    summary = job_on("in", csv="a.csv", save_crops="crops").run(started.extend, results.append, errors.append)
    assert [Path(item).stem for item in started] == ["a", "b", "c"]
    assert [(Path(found.source).stem, found.name) for found in results] == [("a", ["cat"]), ("c", ["cat"])]
    assert (summary.pictures, summary.counts, summary.errors) == (2, {"cat": 2}, [str(errors[0])])
    assert len(Path("a.csv").read_text().splitlines()) == 3
    assert Path("crops/cat/c_1.jpg").exists()
    assert capsys.readouterr() == ("", "")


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
        return DetectJob(*fixed_boxes((0.5, 0.9, 0.01, 0.01)), ["a.png"], options).run(len, len, pytest.fail)

    write_pictures("a.png")
    run(JobOptions(jsonl="a.jsonl"))
    assert run(Later(jsonl="a.jsonl", resume=True)).pictures == 0
    with pytest.raises(dn.DarknetError, match="flip was not given, and is now on"):
        run(Later(jsonl="a.jsonl", resume=True, flip=True))


def test_a_message_names_the_keywords():
    with pytest.raises(dn.DarknetError, match=r"^label_format is for save_labels$"):
        JobOptions(label_format="voc")
