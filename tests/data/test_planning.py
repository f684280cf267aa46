"""The planner's rules, on made-up labels. yolov4-tiny's finest cell is 16 pixels, so it wants objects of 28."""

import numpy as np
import pytest
from support import ROOT

from darknet_py.data.dataset import LabelledPictures
from darknet_py.data.planning import Situation, make_plan, tile_side
from darknet_py.model.graph import open_graph

TINY = open_graph(ROOT / "cfg" / "yolov4-tiny.cfg")


def pictures_of(size, *sides_by_class, counts=(20, 20)):
    """Ten pictures with square objects, whose sides are in the picture's pixels."""
    rows = [[label, 0.5, 0.5, side / size[0], side / size[1]] for label, side in enumerate(sides_by_class)]
    rows = np.repeat(np.array(rows, np.float32), counts[: len(rows)], axis=0)
    return LabelledPictures.of(list("abcdefghij"), [rows] * 10, np.array([size] * 10))


@pytest.mark.parametrize(
    ("train", "situation", "size", "crop"),
    [
        (pictures_of((640, 640), 300), Situation(), (416, 416), (288, 288)),
        (pictures_of((640, 640), 400), Situation(is_short=True), (256, 256), (256, 256)),
        (pictures_of((640, 320), 14), Situation(), (1280, 640), (192, 192)),
        (pictures_of((640, 320), 14, 56, counts=(1, 50)), Situation(), (1280, 640), (192, 192)),  # a rare class counts
        (pictures_of((640, 640), 2), Situation(), (1600, 1600), (192, 192)),
        (pictures_of((640, 320), 14), Situation(size=(96, 64)), (96, 64), (96, 64)),
        (pictures_of((640, 320), 50), Situation(keeps_old_classes=True), (416, 416), (192, 192)),
    ],
)
def test_the_objects_decide_the_size_and_the_crop(train, situation, size, crop):
    plan = make_plan(TINY, train, ["a cat", "dog"], situation)
    assert (plan.graph.size, plan.crop) == (size, crop)


def test_only_huge_pictures_of_small_objects_get_tiles():
    sets = pictures_of((6000, 4000), 14), pictures_of((6000, 4000), 140), pictures_of((2000, 2000), 7)
    assert [tile_side(TINY, train) for train in sets] == [640, None, None]


@pytest.mark.parametrize(
    ("names", "flips"),
    [
        ("cat dog", True), ("t-shirt coat shoe", True), ("copyright bright", True), ("0", True), ("猫 狗", True),
        ("turn_left stop", False), ("RightHand face", False), ("A B C", False), ("one two", False), ("7 8", False),
    ],
)  # fmt: skip
def test_what_a_mirror_changes_is_not_mirrored(names, flips):
    assert make_plan(TINY, pictures_of((64, 64), 32), names.split(), Situation()).graph.net.flip == flips


def test_a_model_whose_heads_were_copied_gains_two_more_and_not_four():
    graph = TINY
    for _ in range(2):
        graph = make_plan(graph, pictures_of((416, 416), 64), ["a", "b"], Situation(keeps_old_classes=True)).graph
    assert len(graph.box_heads) == 6


def test_only_layers_that_have_weights_to_keep_are_frozen():
    situations = Situation(), Situation(is_pretrained=False), Situation(keeps_old_classes=True)
    assert [make_plan(TINY, pictures_of((64, 64), 32), ["cat"], each).freeze for each in situations] == [10, 0, 38]
