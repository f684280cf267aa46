"""The HTML reports of `map` and `check`."""

import html
import re
import shlex
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from support import DEMO, fixed_boxes, json_lines, write, write_pictures

import darknet_py as dn
from darknet_py.evaluation.average_precision import Curves, Ranking
from darknet_py.evaluation.report import BACKGROUND, Mistakes
from darknet_py.evaluation.scorers import Scored

HOSTILE = ["<script>alert(1)</script>", 'it\'s "$x$" & {{ 7 }}', "_猫"]


def page():
    text = Path("a.html").read_text("utf-8")
    assert "<script" not in text and not re.search(r'(src|href)="(?!data:)', text)
    return text


def test_curves_worked_by_hand():
    """Of 3 objects, F1 is 2/4, 2/5, 4/6 and 4/7 after each detection, so it is best from 0.2 to 0.59."""
    curves = Curves(Ranking(np.float32([0.9, 0.8, 0.6, 0.2]), np.array([True, False, True, False]), 3))
    assert (curves.threshold, curves.best_f1, curves.best_recall) == pytest.approx((0.4, 4 / 6, 2 / 3))
    assert curves.precisions[[0, 33, 34, 66, 67]] == pytest.approx([1, 1, 2 / 3, 2 / 3, 0])


def test_the_confusion_matrix_worked_by_hand(cli):
    """Each picture gives a cat in its middle. It is labelled a cat, a dog, nothing, and a cat elsewhere."""
    labels = ["0 .5 .5 .5 .5", "1 .5 .5 .5 .5", "", "0 .1 .1 .1 .1"]
    for picture, text in zip(
        pictures := write_pictures(*(f"p{number}.png" for number in range(4))), labels, strict=True
    ):
        write(Path(picture).with_suffix(".txt"), text)
    write(Path("list.txt"), "\n".join(pictures))
    cfg, weights, *_ = fixed_boxes((0.5, 0.9, 0.01, 0.01))
    cli("map", write(Path("a.data"), "valid=list.txt"), cfg, weights, "--report", "a.html")
    rows = re.findall(r"<tr><th>([^<]+)(.*)", page().partition('class="matrix')[2])
    counts = {name: [int(cell or 0) for cell in re.findall(r"<td[^>]*>(\d*)", cells)] for name, cells in rows}
    assert counts == {"cat": [1, 0, 1], "dog": [1, 0, 0], "background": [2, 0, 0]}
    assert re.findall(r"found in (p\d)", page())[-1] == "p2" and "p0.png" not in page()


def test_the_matrix_has_the_true_positives_that_map_prints():
    """Both detections overlap both labels, and both are nearest to the first. The second gets no other choice."""
    truth = np.float32([[0, 0.5, 0.5, 0.4, 0.4], [0, 0.56, 0.5, 0.4, 0.4]])
    found = dn.Detector(*fixed_boxes((0.5, 0.9, 0.01, 0.01))[:2])(np.zeros((100, 100, 3), np.uint8))[[0, 0]]
    found = replace(found, xyxy=np.float32([[30, 30, 70, 70], [31, 30, 71, 70]]))
    mistakes = Mistakes(0.25, 0.5)
    mistakes.add(Scored("a.png", found, found.class_id, truth, truth[:0]))
    assert mistakes.confusions == {(0, 0): 1, (BACKGROUND, 0): 1, (0, BACKGROUND): 1}


def test_the_flags_can_be_pasted_whatever_the_names(data, cli):
    names = write(data.parent / "shapes.names", "\n".join(HOSTILE))
    cli("map", data, *DEMO[:2], "--report", "a.html")
    flags = shlex.split(html.unescape(re.search(r"<pre>(.*)</pre>", page())[1]))
    thresholds = dict(flag.rsplit("=", 1) for flag in flags[3::2])
    assert set(thresholds) == set(HOSTILE)
    cli("detect", *DEMO[:2], data.parent / "valid.txt", "--names", names, "--no-save", "--jsonl", "a.jsonl", *flags)
    found = [each for row in json_lines("a.jsonl") for each in row["objects"]]
    assert found and all(each["score"] > float(thresholds[each["name"]]) for each in found)


@pytest.mark.parametrize("has_cfg", [True, False])
def test_check_shows_the_counts_and_each_warning_with_its_pictures(has_cfg, data, recipe, cli):
    write(data.parent / "shapes.names", "\n".join(HOSTILE))
    for labels in data.parent.glob("pictures/*.txt"):
        write(labels, "0 .5 .5 .4 .4\n1 .3 .3 .2 .2\n1 .7 .7 .2 .2\n")
    write(data.parent / "pictures" / "00010.txt", "2 .5 .5 .4 .4\n2 .5 .5 .4 .4\n2 .1 .1 0 .1")
    cli("check", data, *([recipe()] if has_cfg else []), "--report", "a.html")
    problems, classes = re.split("<h2>", page())[1:3]
    assert re.findall(r"<td[^>]*>(\d+)", classes)[:8] == ["30", "15", "8", "4", "15", "15", "4", "4"]
    assert problems.count("00010.jpg</figcaption>") == 1 + has_cfg
    assert ('<path class="marked"' in problems, "What the network is trained on" in page()) == (has_cfg, has_cfg)


def test_a_set_with_errors_gets_its_report_too(data, recipe, cli):
    write(data.parent / "pictures" / "00010.txt", "7 .5 .5 .4 .4"), (data.parent / "pictures" / "00011.jpg").unlink()
    cli("check", data, recipe(), "--report", "a.html", status=1)
    assert "class 7 is out of range" in page() and "00011.jpg does not exist" in page()


def test_a_report_replaces_no_input(data, recipe, cli):
    before = data.read_bytes()
    assert "such as report.html" in cli("check", "--report", data, recipe(), status=1).stderr
    assert "give one .data file" in cli("check", recipe(), "--report", "a.html", status=1).stderr
    assert data.read_bytes() == before
