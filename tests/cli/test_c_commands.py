"""C's command line."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import cv2
import numpy as np
import pytest
from support import DEMO, PICTURES, noise, shared, start, tolerates_warnings, trained, weights_bytes, write

import darknet_py as dn

pytestmark = tolerates_warnings


@pytest.fixture
def demo():
    """The demo's .data file, cfg and weights, with its picture as a.png."""
    shutil.copy(DEMO[2], "a.png")
    write(Path("a.names"), 'circle\nsq"uare\ntriangle')
    return write(Path("a.data"), "names = a.names"), *DEMO[:2]


def untimed(text):
    return re.sub(r"in [\d.]+ milli", "in 0.000000 milli", text.replace("Enter Image Path: ", ""))


@pytest.mark.parametrize("name", ["yolov4-tiny", "yolov4-tiny.letterbox", "yolo-fastest", "yolo-lite"])
def test_lines_and_json_are_cs(name, cli):
    Path("images").symlink_to(shared("images"))
    names = shared("models/yolo-lite/voc.names" if name == "yolo-lite" else "data/coco-val128/coco.names")
    command = [
        "detector",
        "test",
        write(Path("a.data"), f"names={names}"),
        *trained(name.partition(".")[0]),
        "-dont_show",
    ]
    command += ["-letter_box"] * name.endswith("letterbox")
    paths = "".join(f"images/{picture}.jpg\r\n" for picture in PICTURES)
    assert (
        untimed(cli(*command, "-ext_output", input=paths).stdout) == shared(f"reference/trained/{name}.txt").read_text()
    )
    assert Path("predictions.jpg").exists()
    cli(*command, "-thresh", 0.1, "-out", "out.json", input=paths)
    texts = [path.read_text() for path in (Path("out.json"), shared(f"reference/trained/{name}.json"))]
    assert len({re.sub(r"-?\d+\.\d{6}", "", text) for text in texts}) == 1
    np.testing.assert_allclose(*(np.array(re.findall(r"-?\d+\.\d{6}", text), float) for text in texts), atol=1e-3)


def test_classifier_predict(cli):
    data = write(Path("a.data"), f"top=2\nnames={shared('models/tiny-darknet/imagenet.shortnames.list')}")
    lines = cli("classifier", "predict", data, *trained("tiny-darknet"), shared("images/dog.jpg")).stdout.splitlines()
    assert [line[:-3] for line in lines[1:]] == ["dogsled: 0.450", "malamute: 0.120"]


def test_each_path_is_answered_before_the_next_is_read(demo):
    with start("-nogpu", "detector", "test", *demo, "-out", "out.json", "-dont_show", stdin=subprocess.PIPE) as process:
        for path in ("a.png", "absent.png\na.png"):
            print(path, file=process.stdin, flush=True)
            assert "a.png: Predicted in" in "".join(process.stdout.readline() for _ in range(4))
        assert "absent.png" in process.communicate()[1]
    assert process.returncode == 1
    entries = json.loads(Path("out.json").read_text())
    assert [sorted(it["name"] for it in entry["objects"]) for entry in entries] == [
        ["circle", 'sq"uare', "triangle"]
    ] * 2


def test_save_labels_keeps_what_it_replaces(demo, cli, monkeypatch):
    monkeypatch.delenv("DISPLAY", raising=False)
    write(Path("a.txt"), "mine")
    for _ in range(2):
        result = cli("detector", "test", *demo, "a.png", "-save_labels")
    assert [path.read_text() for path in Path().glob("a.txt.bak*")] == ["mine"]
    assert re.fullmatch(r"(\d( 0\.\d{4}){4}\n){3}", Path("a.txt").read_text())
    assert "the picture is in predictions.jpg" in result.stderr


def test_flags_that_are_not_supported_are_named(demo, cli):
    command = "detector", "test", *demo, "a.png", "-dont_show"
    assert "-http_post_host is not supported" in cli(*command, "-http_post_host", "a", status=2).stderr
    assert "did you mean thresh" in cli(*command, "-tresh", 0.5, status=2).stderr
    assert "-avgframes is not supported" in cli(*command, "-avgframes", 3).stderr
    assert "darknet-py has test" in cli("detector", "draw", *demo, status=2).stderr


@pytest.mark.parametrize("command", ["detector", "classifier", "yolo", "partial"])
def test_each_command_in_the_help_runs_as_far_as_its_first_file(command, cli):
    usages = re.findall(rf"(?m)^  ({command} +[a-z_]*)([A-Z ]+)", cli(command, "--help").stdout)
    assert usages
    for verb, positions in usages:
        words = ["7" if position == "LAYERS" else "absent" for position in positions.split()]
        assert "error: absent" in cli(*verb.split(), *words, "-width", 8, "-height", 8, status=1).stderr


def test_detect_takes_cs_flags(demo, cli):
    cli("detect", "-thresh", 0.9999, *demo[1:], "-dont_show", "a.png", "-out", "out.json", "--no-save")
    assert json.loads(Path("out.json").read_text())[0]["objects"] == []


def test_demo(demo, cli):
    writer = cv2.VideoWriter("in.avi", cv2.VideoWriter.fourcc(*"MJPG"), 10, (512, 384))
    for _ in range(3):
        writer.write(cv2.imread("a.png"))
    writer.release()
    text = cli("detector", "demo", *demo, "in.avi", "-ext_output", "-out_filename", "out.avi", "-prefix", "f").stdout
    assert (
        len(re.findall(r"(?m)^circle: \d+% \t\(left_x: +\d+   top_y: +\d+   width: +\d+   height: +\d+\)$", text)) == 3
    )
    assert cv2.VideoCapture("out.avi").get(cv2.CAP_PROP_FRAME_COUNT) == len(list(Path().glob("f_0000000?.jpg"))) == 3


def test_training_and_its_helpers(data, recipe, cli):
    text = cli("detector", "train", data, recipe(), "-map", "-dont_show", "-clear").stdout
    number = r"\d+\.\d{6}"
    assert re.search(
        rf"\n 4: {number}, {number} avg loss, 0.001000 rate, {number} seconds, 16 images, {number} hours left\n", text
    )
    assert Path("chart.png").exists()
    cli("partial", recipe(), data.parent / "backup" / "toy_final.weights", "toy.conv.1", 1)
    assert Path("toy.conv.1").stat().st_size == 20 + 4 * 124
    text = cli("detector", "calc_anchors", data, "-num_of_clusters", 2, "-width", 64, "-height", 48).stdout
    assert re.fullmatch(r" +\d+, +\d+,  +\d+, +\d+", Path("anchors.txt").read_text())
    assert text.endswith(f"anchors = {Path('anchors.txt').read_text()}\n")


def test_scoring(data, cli):
    files = data, *DEMO[:2]
    assert cli("detector", "map", *files, "-points", 11).stdout == "\n" + cli("map", *files, "--points", 11).stdout
    truths = sum(len(path.read_text().splitlines()) for path in data.parent.glob("pictures/0000[0-3].txt"))
    last = cli("detector", "recall", *files).stderr.splitlines()[-1]
    assert re.fullmatch(rf"    3 +\d+ +{truths}\tRPs/Img: [\d.]+\tIOU: [\d.]+%\tRecall:[\d.]+%", last)
    cli("detector", "valid", *files)
    voc = [
        line.split() for path in Path("results").glob("comp4_det_test_*.txt") for line in path.read_text().splitlines()
    ]
    write(data, f"{data.read_text()}eval=coco")
    cli("detector", "valid", *files)
    coco = json.loads(Path("results/coco_results.json").read_text())
    assert len(voc) == len(coco)
    line, entry = max(voc, key=lambda line: float(line[1])), max(coco, key=lambda entry: entry["score"])
    assert (int(line[0]), float(line[2])) == (entry["image_id"], pytest.approx(entry["bbox"][0] + 1, abs=1e-4))


def test_detect_and_yolo_test_on_yolov1(cli):
    text = "[net]\nwidth=1\nheight=1\nchannels=3\n[connected]\noutput=25\nactivation=linear\n"
    cfg = write(Path("a.cfg"), text + "[detection]\nclasses=20\nside=1\ncoords=4\nsqrt=1")
    # The dog at 0.9 with a confidence of 0.5, centred at (0.5, 0.25), and with the roots of its sides.
    weights = write(Path("a.weights"), weights_bytes([*0.9 * np.eye(20)[11], 0.5, 0.5, 0.25, 0.5, 0.5, *[0] * 75]))
    cv2.imwrite("a.png", noise())
    assert cli("yolo", "test", cfg, weights, "a.png", "-dont_show").stdout.splitlines()[1:] == ["dog: 45%"]
    np.testing.assert_allclose(dn.Detector(cfg, weights)("a.png").xyxy, [[24, 6, 40, 18]], atol=1e-4)
