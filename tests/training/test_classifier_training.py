"""Training and scoring classifiers."""

import re
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from support import ROOT, tolerates_warnings, weights_bytes, write

import darknet_py as dn
from darknet_py.base.errors import Report
from darknet_py.data.dataset import open_dataset
from darknet_py.model.graph import open_graph
from darknet_py.training.augmentation import ClassificationSamples

COLOURS = {"red": (0, 0, 255), "green": (0, 255, 0), "blue": (255, 0, 0)}


def classifier(net="", tail=""):
    text = f"[net]\nbatch=8\nmax_batches=20\nwidth=20\nheight=20\nchannels=3\n{net}\n"
    return write(Path("a.cfg"), f"{text}[conv]\nfilters=3\nactivation=linear\n[avgpool]\n[softmax]\n{tail}")


def data_of(paths, labels=tuple(COLOURS)):
    write(Path("list.txt"), "\n".join(paths))
    write(Path("a.labels"), "\n".join(labels))
    return write(Path("a.data"), "train=list.txt\nvalid=list.txt\nlabels=a.labels\ntop=2\nbackup=backup")


@pytest.fixture
def colours():
    for name, colour in COLOURS.items():
        cv2.imwrite(f"{name}.png", np.full((30, 40, 3), colour, np.uint8))
    return data_of([f"{name}.png" for name in COLOURS])


@pytest.mark.parametrize(
    ("net", "tail", "delta", "cost"),
    [
        ("", "", [0.5, -0.25, -0.25], np.log(2)),
        ("label_smooth_eps=0.1", "", [0.4, -0.2, -0.2], np.log(2 * 4 * 4)),
        ("", "[cost]", [1, -0.5, -0.5], (np.log(2) + 0.375) / 2),
        # The first class is the parent of the others, and alone in its group.
        ("", "tree=a.tree", [0, 0, 0], 0),
    ],
)
def test_the_loss_worked_by_hand(net, tail, delta, cost, device):
    write(Path("a.tree"), "a -1\nb 0\nc 0")
    x = torch.tensor([0.5, 0.25, 0.25], device=device).log().view(1, 3, 1, 1).requires_grad_()
    loss = dn.load(classifier(net, tail), device=device).loss([x], torch.tensor([0]))
    loss.backward()
    assert ((-x.grad).flatten().tolist(), loss.item()) == (pytest.approx(delta), pytest.approx(cost))


def test_labels_come_from_paths():
    paths = ["cat/dog_and_me.jpg", "x/bobcat_1.jpg", "cat_or_dog/all/1_dog.jpg", "dog/2020/may/1.jpg"]
    data = open_dataset(data_of(paths, ["cat", "dog", "bobcat"]), report := Report())
    assert data.read_classes("train", 3, check_pictures=False).rows[:, 0].tolist() == [0, 2, 1, 1]
    assert not report.problems


def test_a_path_with_no_label_or_two_is_named():
    open_dataset(data_of(["red/more/blue.jpg", "x.jpg"]), report := Report()).read_classes(
        "train", 3, check_pictures=False
    )
    assert [problem.message.partition(";")[0] for problem in report.problems] == [
        "the path red/more/blue.jpg holds blue and red",
        "the path x.jpg holds none of the labels in a.labels",
    ]


def samples(data, net):
    dataset = open_dataset(data, Report()).read_classes("train", 3, check_pictures=False)
    draw = ClassificationSamples(open_graph(classifier(net)), dataset)
    return [draw((20, 20), np.random.default_rng(seed)) for seed in range(400)]


@pytest.mark.parametrize(("net", "most"), [("", 1), ("mixup=1", 2), ("cutmix=1", 2), ("mosaic=1", 3)])
def test_each_class_gets_its_share_of_the_pixels(net, most, colours):
    drawn = samples(colours, f"min_crop=30\n{net}")
    assert max(np.count_nonzero(sample.truth) for sample in drawn) == most
    for pixels, truth, _ in drawn:
        np.testing.assert_allclose(pixels.mean((0, 1)) / 255, truth, atol=0.06)


@pytest.mark.parametrize(
    ("net", "widths", "proportions", "is_turned"),
    [("max_crop=20", (8, 8), (1, 1), False), ("max_crop=40", (8, 16), (1, 1), False),
     ("max_crop=20\naspect=0.7", (8 * 0.7, 8 / 0.7**2), (0.7, 1.4), False),
     ("max_crop=20\nangle=45", (8, 11), (1, 1), True)],
)  # fmt: skip
def test_crop_aspect_and_angle(net, widths, proportions, is_turned):
    cv2.imwrite("red.png", np.pad(np.full((40, 40), 255, np.uint8), 30))
    squares = [sample.pixels[..., 0] > 127 for sample in samples(data_of(["red.png"]), net)]
    sides = np.array([(square.any(0).sum(), square.any(1).sum()) for square in squares])
    whole = [not (square[[0, -1]].any() or square[:, [0, -1]].any()) for square in squares]
    ratios = sides[whole, 0] / sides[whole, 1]
    assert (sides[whole].min(), sides.max()) == pytest.approx(widths, abs=1.1)
    assert (ratios.min(), ratios.max()) == pytest.approx(proportions, abs=0.17)
    assert any(square.sum() < 0.8 * side.prod() for square, side in zip(squares, sides, strict=True)) == is_turned


def test_top_1_and_top_k(colours, cli):
    # Red is taken for red, green has red before it, and blue comes last.
    weights = write(Path("a.weights"), weights_bytes([2, 1, 0, *[0] * 9]))
    assert cli("classifier", "valid", colours, classifier(), weights).stdout == "2: top 1: 0.333333, top 2: 0.666667\n"
    assert dn.evaluate(colours, classifier(), weights).ranks.tolist() == [0, 1, 2]


def test_classifier_train_learns_and_prints_cs_line(colours, cli):
    lines = cli("classifier", "train", colours, classifier("learning_rate=0.5"), "-topk", "-dont_show").stdout
    assert re.match(r"1, 2\.667: [\d.]+, [\d.]+ avg, 0\.500000 rate, [\d.]+ seconds, 8 images", lines)
    assert dn.evaluate(colours, "a.cfg", "backup/a_final.weights").top1 == 1


@tolerates_warnings
@pytest.mark.parametrize(
    "name", ["darknet19", *(pytest.param(name, marks=pytest.mark.slow) for name in ("darknet53", "csdarknet53-omega"))]
)
def test_each_bundled_classifier_trains(name, colours, device):
    text = (ROOT / "cfg" / f"{name}.cfg").read_text().replace("filters=1000", "filters=3")
    run = dn.train(
        colours, write(Path("a.cfg"), text), max_batches=2, batch=2, subdivisions=1, size=(64, 64), device=device
    )
    assert (run.network.seen, run.loss > 0) == (4, True)
    for path in Path("backup").iterdir():
        path.unlink()
