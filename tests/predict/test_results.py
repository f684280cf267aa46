"""What can be done with Detections, on boxes that are made by hand."""

import dataclasses
import json

import numpy as np
import pytest
from support import noise

import darknet_py as dn


def made(**changes):
    given = {"xyxy": [[-5, 10, 20.25, 30], [40, 8, 70, 50]], "score": [0.5, 0.9], "class_id": [1, 0]}
    return dn.Detections(**given | {"names": ["cat", "dog"], "image": noise()} | changes)


def one_box(side, picture=(3000, 4000), **options):
    """Which pixels are drawn for a square box."""
    box = [[100, 100, 100 + side, 100 + side]]
    return made(xyxy=box, score=[1], class_id=[0], image=np.zeros(picture, np.uint8)).draw(**options).any(axis=2)


def test_boxes_from_elsewhere_keep_their_order():
    found = made()
    assert (found.name, found[1].name, found.source) == (["dog", "cat"], ["cat"], None)
    assert (found.xyxy.dtype, found.score.dtype, found.class_id.dtype) == (np.float32, np.float32, np.int64)
    assert dataclasses.replace(found, xyxy=found.xyxy * 2).xyxy[0, 0] == -10
    assert made(xyxy=[], score=[], class_id=[]).xyxy.shape == (0, 4)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"score": [0.5]}, "shapes"),
        ({"xyxy": [[1, 2, 3], [4]]}, "arrays of numbers"),
        ({"xyxy": [[30, 30, 5, 5]] * 2}, "left, top, right and bottom"),
        ({"score": [0.5, np.nan]}, "finite"),
        ({"class_id": [0, 2]}, "from 0 to 1"),
        ({"class_id": [0, -1]}, "from 0 to 1"),
        ({"class_id": [0, 0.5]}, "whole number"),
        ({"image": None}, "image="),
    ],
)
def test_wrong_boxes_are_refused(changes, message):
    with pytest.raises(dn.DarknetError, match=message):
        made(**changes)


@pytest.mark.parametrize("side", [60, 200, 500])
def test_a_label_is_about_as_wide_as_its_box(side):
    assert side / 2 < one_box(side)[: 90 if side > 60 else 98].any(axis=0).sum() < 1.2 * side


def test_lines_and_labels_can_be_set():
    assert one_box(200, labels=False, thickness=1).sum() == 4 * 200
    assert one_box(20, font_size=50)[:98].any(axis=1).sum() > 50
    with pytest.raises(dn.DarknetError, match="font_size must be a whole number"):
        made().draw(font_size=0.5)


def test_dicts_hold_plain_values_and_clipped_boxes():
    assert json.loads(json.dumps(made().to_dicts())) == [
        {"class_id": 1, "name": "dog", "score": 0.5, "x1": 0, "y1": 10, "x2": 20.25, "y2": 30},
        {"class_id": 0, "name": "cat", "score": 0.9, "x1": 40, "y1": 8, "x2": 64, "y2": 48},
    ]
    assert made()[:0].to_dicts() == []
