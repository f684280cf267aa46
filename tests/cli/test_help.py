"""What `--help` shows, and the hints for those who come from Ultralytics."""

import re

import pytest

from darknet_py.cli.main import main


def test_commands_are_grouped_by_job_with_whole_summaries_and_cs_apart(cli):
    text = cli("--help").stdout
    groups = re.findall(r"(?m)^\S.*:\n((?:  [a-z].*\.\n)+)", text)
    assert [re.findall(r"(?m)^  (\w+)", group)[0] for group in groups] == ["detect", "train", "info", "detector"]
    assert sorted(re.findall(r"(?m)^  (\w+)", "".join(groups))) == sorted(main.commands)
    assert "..." not in "".join(groups)


@pytest.mark.parametrize("name", main.commands)
def test_a_commands_help_has_every_option_and_ends_with_examples(name, cli):
    text = cli(name, "--help").stdout
    for parameter in main.commands[name].params:
        assert parameter.param_type_name == "argument" or parameter.opts[0] in text
    assert re.search(rf"\nExamples:\n(  darknet-py {name}.*\n){{1,2}}\Z", text)


def test_an_option_stands_under_its_heading(cli):
    groups = dict(re.findall(r"(?m)^(\S.*):\n((?:  .*\n)+)", cli("detect", "--help").stdout))
    assert "--thresh" in groups["Choosing objects"]
    assert "--csv" in groups["Outputs"]
    assert "--quiet" in groups["Outputs"]
    assert "--engine" in groups["Running the model"]


@pytest.mark.parametrize(
    ("typed", "ours"),
    [("--conf 0.5", "--thresh"), ("--iou=0.5", "--nms"), ("--imgsz 640", "--size"), ("conf=0.5", "--thresh")],
)
def test_ultralytics_flags_point_to_ours(typed, ours, cli):
    assert f"here it is {ours}" in cli("detect", "yolov4-tiny", "a.jpg", *typed.split(), status=2).stderr
