"""The HTML reports of `map` and `check`."""

import base64
import html
import re
import shlex
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import pytest
from support import DEMO, fixed_boxes, json_lines, weights_bytes, write, write_pictures

import darknet_py as dn
from darknet_py.evaluation.average_precision import Curves, Ranking
from darknet_py.evaluation.report import BACKGROUND, BoxMistakes, Suspect, _cut_out, _worst
from darknet_py.evaluation.scorers import Scored

HOSTILE = ["<script>alert(1)</script>", 'it\'s "$x$" & {{ 7 }}', "_猫"]


def page():
    text = Path("a.html").read_text("utf-8")
    assert "<script" not in text and not re.search(r'(src|href)="(?!data:)', text)
    return text


def matrix():
    rows = re.findall(r"<tr><th>([^<]+)(.*)", page().partition('class="matrix')[2])
    return {name: [int(cell or 0) for cell in re.findall(r"<td[^>]*>(\d*)", cells)] for name, cells in rows}


def captions():
    """The fault, its explanation and the picture, for each label that the page doubts."""
    return [html.unescape(text).split("\n") for text in re.findall(r"<figcaption>([^<]*)", page())]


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
    assert matrix() == {"cat": [1, 0, 1], "dog": [1, 0, 0], "background": [2, 0, 0]}
    assert "too often wrong to judge" in page() and not captions()  # its F1 is 2/7


def test_each_planted_fault_is_named_and_no_right_label_is():
    """The model sees the first class in the middle of each picture, with a score of 0.9."""
    right = "0 .5 .5 .5 .5"
    labels = {f"right{number}": right for number in range(8)}
    labels |= {"missing": "", "class": "1 .5 .5 .5 .5", "box": "0 .7 .6 .5 .5", "nothing": f"{right}\n0 .1 .1 .5 .5"}
    for stem, text in labels.items():
        write(Path(f"{stem}.txt"), text)
    write(Path("list.txt"), "\n".join(write_pictures(*(f"{stem}.png" for stem in labels))))
    write(Path("a.names"), "\n".join(HOSTILE))
    data = write(Path("a.data"), "valid=list.txt\nnames=a.names")
    dn.evaluate(data, *fixed_boxes((0.5, 0.9, 0.01, 0.01)), report="a.html")
    assert [(fault, Path(picture).stem) for fault, _, picture in captions()] == [
        ("Missing label", "missing"),
        ("Box far off", "box"),
        ("Wrong class", "class"),  # whose label has a score of 0.01 to its credit
        ("Nothing there", "nothing"),
    ]
    assert captions()[2][1] == f"It is labelled “{HOSTILE[1]}”, but the model sees “{HOSTILE[0]}” (90%)."
    assert '<path class="marked" d="M100 75H300V225H100Z"/>' in page()  # so small a picture stays whole


def test_one_picture_does_not_fill_the_list():
    suspects = [Suspect(0.5, "missing", "other.png", 0, 0.5)] + [Suspect(0.9, "missing", "full.png", 0, 0.9)] * 100
    assert [each.picture for each in _worst(suspects)] == ["full.png"] * 6 + ["other.png"]


def test_a_cut_out_is_around_its_box():
    """A box of 24 pixels gets 100 around it, which start at the picture's edge. The page makes them 400."""
    image = np.zeros((200, 1000, 3), np.uint8)
    image[8:32, 588:612] = 255
    suspect = Suspect(1, "nothing", "a.png", 0, 0, labelled=0, label=np.float32([[0.6, 0.1, 0.0241, 0.12]]))
    figure = _cut_out(image, suspect, ["cat"], "a.png")
    assert dict(figure.outlines)["label"] == "M152 32H248V128H152Z"
    shown = cv2.imdecode(np.frombuffer(base64.b64decode(figure.image.partition(",")[2]), np.uint8), 0)
    assert cv2.boundingRect(np.uint8(shown > 128)) == (38, 8, 24, 24)


@pytest.mark.parametrize("strays", [1, 16])
def test_a_classifier_gets_its_accuracy_its_confusions_and_its_doubts(strays, cli):
    """The model names a picture's strongest colour. Some green pictures are in the folder of the red ones."""
    layers = "[avgpool]\n[softmax]\ntemperature=0.25"
    cfg = write(Path("a.cfg"), f"[net]\nwidth=8\nheight=8\nchannels=3\n{layers}")
    colours = [("red", (0, 0, 255))] * 3 + [("red", (0, 255, 0))] * strays + [("green", (0, 255, 0))] * 2
    pictures = [
        write(Path(name, f"{number}.png"), cv2.imencode(".png", np.full((8, 8, 3), bgr, np.uint8))[1].tobytes())
        for number, (name, bgr) in enumerate(colours)
    ]
    write(Path("list.txt"), "\n".join(map(str, pictures)))
    write(Path("a.names"), "red\ngreen\n<script>")
    data = write(Path("a.data"), "valid=list.txt\nlabels=a.names")
    cli("map", data, cfg, write(Path("a.weights"), weights_bytes([])), "--report", "a.html")
    assert matrix() == {"red": [3, strays], "green": [0, 2]}
    if strays == 1:
        assert re.findall(r'"name">(\w+)<td>(\d+)<td>([\d.]+)', page()) == [
            ("red", "4", "75.0"),
            ("green", "2", "100.0"),
        ]
        [(_, words, picture)] = captions()
        assert words == "It is labelled “red”, but the model sees “green” (96%)."  # e^4 / (e^4 + 2)
        assert Path(picture).name == "3.png" and "<b>83.3%</b>top-1" in page()
    else:
        assert "too often wrong to judge" in page() and not captions()


def test_the_matrix_has_the_true_positives_that_map_prints():
    """Both detections overlap both labels, and both are nearest to the first. The second gets no other choice."""
    truth = np.float32([[0, 0.5, 0.5, 0.4, 0.4], [0, 0.56, 0.5, 0.4, 0.4]])
    found = dn.Detector(*fixed_boxes((0.5, 0.9, 0.01, 0.01))[:2])(np.zeros((100, 100, 3), np.uint8))[[0, 0]]
    found = replace(found, xyxy=np.float32([[30, 30, 70, 70], [31, 30, 71, 70]]))
    mistakes = BoxMistakes(0.25, 0.5)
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
