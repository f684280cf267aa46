"""`prune` as people use it."""

import shlex
from pathlib import Path

import numpy as np
import pytest
import torch
from support import DEMO, DETECTOR, recording, shared, tolerates_warnings, trained, write

import darknet_py as dn

pytestmark = tolerates_warnings


def scores(*model):
    net = dn.load(*model, device="cpu")
    return net.decode(net(torch.linspace(0, 1, 3 * 64 * 64).reshape(1, 3, 64, 64)), (64, 64))


def test_the_classes_that_stay_keep_their_boxes_and_scores(cli):
    cli("prune", *trained("yolov4-tiny"), "--classes", "car, person", "--out", "two-0.1")
    assert Path("two-0.1.names").read_text() == "car\nperson\n"
    (boxes, before), (new_boxes, after) = scores(*trained("yolov4-tiny")), scores("two-0.1.cfg", "two-0.1.weights")
    torch.testing.assert_close((new_boxes, after), (boxes, before[..., [2, 0]]))
    assert dn.Detector("two-0.1.cfg", "two-0.1.weights")(shared("images/person.jpg")).name[0] == "person"


def test_counters_follow_their_classes(model):
    write(model[0], f"{DETECTOR}counters_per_class=7,9\n")
    dn.prune(*model, out="new/one", classes=[1])
    assert (
        Path("new/one.cfg").read_text()
        == DETECTOR.replace("=14", "=12").replace("classes=2", "classes=1") + "counters_per_class=9\n"
    )


def test_a_softmax_keeps_all_its_classes():
    cfg = recording("steps", "region")[0]
    with pytest.raises(dn.DarknetError, match="has a softmax or a tree"):
        dn.prune(cfg, cfg.with_suffix(".after5.weights"), out="a", classes=[0])


def test_a_head_whose_layer_has_another_reader_keeps_its_classes():
    tail = "[route]\nlayers=1\n[conv]\nfilters=14\nactivation=linear\n" + DETECTOR[DETECTOR.index("[yolo]") :]
    with pytest.raises(dn.DarknetError, match="other readers"):
        dn.prune(dn.load(write(Path("a.cfg"), DETECTOR + tail), device="cpu"), out="b", classes=[0])


def test_with_data_it_scores_and_its_command_fine_tunes(cli, data):
    lines = cli("prune", *DEMO[:2], "--keep-flops", 0.8, "--data", data, "--out", "s-0.8").stdout.splitlines()
    table = {line[:14].strip(): line[14:].split() for line in lines[1:6]}
    before, after = dn.load(*DEMO[:2]).graph.flops, dn.load("s-0.8.cfg", "s-0.8.weights").graph.flops
    assert 0.6 < after / before <= 0.8
    assert table["BFLOPs"] == [f"{before / 1e9:.3f}", f"{after / 1e9:.3f}"]
    assert table["mAP@0.5"] == [
        f"{dn.evaluate(data, *each).map:.2%}" for each in (DEMO[:2], ("s-0.8.cfg", "s-0.8.weights"))
    ]
    cli(*shlex.split(lines[-1])[1:], "--epochs", 1)
    assert Path("s-0.8-backup/s-0_final.weights").exists()  # not where those of s-0.5 would go


def test_a_folder_of_pictures_will_do_and_its_command_needs_no_labels(cli, data):
    for label in data.parent.rglob("[0-9]*.txt"):
        label.unlink()
    result = dn.prune(*DEMO[:2], out="small", keep_flops=0.8, data=data.parent)
    assert result.score is None and result.parameters[1] < result.parameters[0]
    cli(*shlex.split(str(result).splitlines()[-1])[1:], "--epochs", 1)
    assert Path("backup/small_final.weights").exists()


def test_labels_for_all_the_classes_score_those_that_stay(data):
    result = dn.prune(*DEMO[:2], out="small", classes=[2, 0], data=data)
    assert result.score == pytest.approx([np.mean(dn.evaluate(data, *DEMO[:2]).ap[[2, 0]])] * 2)


def test_labels_go_by_name_and_the_model_keeps_its_own(data):
    dn.prune(*DEMO[:2], out="turned", classes="triangle,circle,square")
    write(Path("other.names"), "a\nb\nc\n")
    write(data.with_name("shapes.names"), "Circle\nSquare\nTriangle\n")
    result = dn.prune("turned.cfg", "turned.weights", out="small", keep_flops=0.9, data=data)
    assert result.score[0] == pytest.approx(dn.evaluate(data, *DEMO[:2]).map)
    assert Path("small.names").read_text() == "triangle\ncircle\nsquare\n"
    assert "--no-labels" in str(result)  # since those labels would teach it other classes
    with pytest.raises(dn.DarknetError, match="has no class 'a'"):
        dn.prune(*DEMO[:2], out="refused", keep_flops=0.9, data=data, names="other.names")


def test_a_replaced_models_names_do_not_stay_behind(model):
    write(Path("out/a.names"), "cat\n")
    assert len(dn.prune(*model, out="out/a", classes=[1], force=True).files) == 2
    assert not Path("out/a.names").exists()


def test_a_classifier_is_pruned_too():
    result = dn.prune(*trained("tiny-darknet"), out="small", keep_flops=0.5)
    assert result.bflops[1] <= result.bflops[0] / 2
    assert len(dn.Classifier("small.cfg", "small.weights").names) == 1000


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "say what to keep"),
        ({"keep_flops": 30}, "between 0 and 1"),
        ({"keep_flops": float("nan")}, "between 0 and 1"),
        ({"keep_flops": 0.001}, r"can be pruned to 0\.\d+ of its BFLOPs at the least"),
        ({"classes": "circel", "names": ["circle", "b", "c"]}, "nearest name is 'circle'"),
        ({"classes": [0], "out": "taken"}, "taken.names exists.* force=True"),
        ({"classes": [0], "out": DEMO[0], "force": True}, "choose another out"),
        ({"classes": [0], "out": "new/"}, "is a folder"),
    ],
)
def test_a_mistake_is_named_and_nothing_is_written(options, message):
    write(Path("taken.names"), "mine")
    with pytest.raises(dn.DarknetError, match=message):
        dn.prune(*DEMO[:2], **{"out": "small"} | options)
    assert [path.read_text() for path in Path().iterdir()] == ["mine"]
