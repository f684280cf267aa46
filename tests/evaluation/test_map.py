import json
import re
from pathlib import Path

import numpy as np
import pytest
from support import fixed_boxes, shared, tolerates_warnings, trained, write, write_pictures

import darknet_py as dn
from darknet_py.evaluation.average_precision import AveragePrecision

NUMBER = re.compile(r"\d+\.?\d*")


@tolerates_warnings
@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("yolov4-tiny.map", []),
        ("yolo-fastest.map", []),
        ("yolo-fastest.map-points11", ["-points", 11]),
        ("yolo-fastest.map-points101-iou75", ["-points", 101, "-iou_thresh", 0.75]),
    ],
)
def test_map_matches_c(name, flags, cli):
    ours = cli("detector", "map", shared("data/coco-val128/coco.data"), *trained(name.partition(".")[0]), *flags).stdout
    theirs = shared(f"reference/trained/{name}.txt").read_text()
    for our_line, their_line in zip(filter(None, ours.splitlines()), theirs.splitlines(), strict=True):
        assert NUMBER.sub("", our_line) == NUMBER.sub("", their_line)
        numbers = [list(map(float, NUMBER.findall(line))) for line in (our_line, their_line)]
        # A score can sit on the threshold of 0.005.
        np.testing.assert_allclose(*numbers, rtol=0, atol=2 if "detections_count" in our_line else 0.05)


def accumulated(boxes, scores, truth, difficult=()):
    """Boxes of one class and size, given by their x."""
    rows = [np.float32([[0, x, 0.5, 0.1, 0.1] for x in xs]).reshape(-1, 5) for xs in (boxes, truth, difficult)]
    counted = AveragePrecision(["a"])
    counted.add(rows[0][:, 1:], np.zeros(len(boxes), int), np.float32(scores), *rows[1:])
    return counted


def test_average_precision_worked_by_hand():
    counted = accumulated([0.1, 0.5, 0.11, 0.9], [0.9, 0.8, 0.7, 0.6], truth=[0.1, 0.9, 0.3])
    result = counted.result([0.5], 0, 0.25)
    assert (result.map, result.tp[0], result.fp[0]) == (pytest.approx((1 + 2 / 4) / 3), 2, 2)
    assert counted.result([0.5], 3, 0.25).map == pytest.approx((1 + 2 / 4 + 0) / 3)


def test_a_difficult_box_is_no_mistake_in_the_ranking():
    result = accumulated([0.5, 0.1], [0.9, 0.8], truth=[0.1], difficult=[0.5]).result([0.5], 0, 0.25)
    assert (result.map, result.detections, result.fp[0]) == (1, 1, 0)
    assert result.darknet.fp[0] == 1


def test_the_best_detection_takes_the_truth_but_in_c_the_first_does():
    result = accumulated([0.12, 0.1], [0.1, 0.9], truth=[0.1]).result([0.5], 0, 0.25)
    assert (result.tp[0], result.fp[0], result.average_iou) == (1, 0, pytest.approx(1))
    assert (result.darknet.tp[0], result.darknet.fp[0], result.darknet.average_iou) == (0, 1, 0)


@pytest.mark.parametrize(
    ("boxes", "scores", "best"),
    [
        ([0.1, 0.3], [0.999, 0.998], 0.5),  # F1 is 1 at every threshold
        ([0.1, 0.3, 0.9], [0.9, 0.805, 0.595], 0.7),  # it is 1 from 0.6 to 0.8
        ([0.1, 0.7, 0.9, 0.3], [0.805, 0.595, 0.4, 0.195], 0.7),  # it is 2/3 from 0.6 to 0.8, and from 0.01 to 0.19
    ],
)
def test_the_best_threshold_is_in_the_middle_of_the_widest_plateau(boxes, scores, best):
    assert accumulated(boxes, scores, truth=[0.1, 0.3]).result([0.5], 0, 0.25).best_thresh == best


def test_a_class_that_the_best_threshold_would_hide_gets_its_own():
    """Three cats are found at 0.9, with four false ones at 0.3. The dog, at 0.205, is not worth a lower threshold."""
    boxes = np.array([[x, 0.5, 0.05, 0.05] for x in np.arange(1, 9) / 10], np.float32)
    truth = np.column_stack([[0, 0, 0, 1], boxes[[0, 1, 2, 7]]])
    scorer = AveragePrecision(["cat", "dog", "unseen"])
    scorer.add(boxes, np.array([0] * 7 + [1]), np.array([0.9] * 3 + [0.3] * 4 + [0.205]), truth, np.empty((0, 5)))
    result = scorer.result([0.5], 0, 0.25)
    assert (result.best_thresh, result.own_thresholds) == (0.6, (("dog", 0.11),))


def test_accuracy_by_class():
    result = dn.Accuracy.of(np.array([[0, 1, 2], [2, 0, 1], [2, 1, 0]]), [0, 0, 2], 1, None, ["a", "b", "c"])
    np.testing.assert_equal(result.by_class, [0.5, np.nan, 1])


def test_with_no_truth_at_all_the_mean_is_0():
    assert accumulated([0.1], [0.9], truth=[]).result([0.5], 0, 0.25).map == 0


@pytest.fixture
def no_dog():
    """The .data file, cfg and weights of a perfect model, for one picture that has two of its three classes."""
    model = fixed_boxes((0.5, 0.9, 0.001, 0.9))
    write(Path("a.txt"), "0 .5 .5 .5 .5\n2 .5 .5 .5 .5")
    write(Path("list.txt"), *write_pictures("a.png"))
    return write(Path("a.data"), "train=list.txt\nvalid=list.txt\nnames=fixed.names\nbackup=backup"), *model


@tolerates_warnings
def test_a_class_with_no_label_is_named_and_left_out_of_the_mean(no_dog, cli):
    ours = cli("map", *no_dog, "--report", "a.html").stdout
    assert ours.endswith("= 1.000000, or 100.00 % \n")
    assert "no label here: dog" in ours and "its mean is 66.67 %" in ours and "dog, ap = none" in ours
    assert re.search(r"no label here:\s+dog\.\s+C Darknet .* 66\.7%", Path("a.html").read_text("utf-8"))
    theirs = cli("detector", "map", *no_dog).stdout
    assert theirs.endswith("= 0.666667, or 66.67 % \n") and "no label" not in theirs
    assert dn.prune(*no_dog[1:], classes="cat,dog", data=no_dog[0], out="small").score == (1, 1)


@tolerates_warnings
def test_training_scores_as_map_does_even_after_a_best_by_the_mean_of_c(no_dog, cli):
    data, cfg, weights = no_dog
    write(cfg, cfg.read_text().replace("[net]", "[net]\nlearning_rate=0\nmax_batches=1\nbatch=2"))
    assert "(mAP@0.50) = 0.666667" in cli("detector", "train", data, cfg, weights, "-map").stdout
    assert dn.train(data, cfg, resume=True, max_batches=3, on_update=stop).best_score == 1  # before its own scoring
    assert dn.train(data, cfg, resume=True).best_score == 1
    assert Path("backup/fixed.csv").read_text().splitlines()[-1].endswith(",1,,1")  # the AP of each class


def stop(_):
    raise dn.StopTraining


def test_a_range_averages_its_thresholds():
    result = accumulated([0.12], [0.9], truth=[0.1]).result([0.5, 0.6, 0.7, 0.8], 0, 0.25)  # its IoU is 2/3
    assert result.map == 0.5
    assert "Darknet's matching" in str(result)


def test_coco_results(data):
    demo = Path(dn.__file__).parent / "_demo"
    result = dn.evaluate(data, demo / "shapes.cfg", demo / "shapes.weights", iou_thresh="0.5:0.95", json="coco.json")
    entries = json.loads(Path("coco.json").read_text())
    assert (len(entries), len(result.iou_thresholds)) == (result.detections, 10)
    best = max((entry for entry in entries if entry["image_id"] == 0), key=lambda entry: entry["score"])
    truths = np.loadtxt(data.parent / "pictures" / "00000.txt", ndmin=2)
    boxes = np.hstack([truths[:, 1:3] - truths[:, 3:] / 2, truths[:, 3:]]) * (64, 48, 64, 48)
    assert np.abs(boxes[truths[:, 0] == best["category_id"]] - best["bbox"]).max(1).min() < 3
