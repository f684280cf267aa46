"""What can be done with Detections, on boxes that are made by hand."""

import dataclasses
import json

import cv2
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


def test_a_label_grows_with_its_box_but_more_slowly():
    small, medium, large = (one_box(side)[: 90 if side > 60 else 98].any(axis=0).sum() for side in (60, 200, 500))
    assert 30 < small < medium < large
    assert small < 1.2 * 60
    assert large < 500 / 3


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


def test_crops_are_copies_of_every_pixel_that_a_box_touches():
    found = made()
    first, second = found.crops()
    assert np.array_equal(first, noise()[10:30, :21])
    assert np.array_equal(second, noise()[8:, 40:])
    assert not np.shares_memory(first, found.image)
    assert [crop.shape for crop in made(xyxy=[[90, 90, 99, 99], [5, 5, 5, 5]]).crops()] == [(1, 1, 3)] * 2


def test_saving():
    made().save("new/a.png")
    assert np.array_equal(cv2.imread("new/a.png"), made().draw())
    with pytest.raises(dn.DarknetError, match="is an input"):
        made(image="new/a.png").save("new/a.png")
    with pytest.raises(dn.DarknetError, match=r"cannot encode this picture as '.json'"):
        made().save("a.json")


def test_a_notebook_gets_a_picture_that_fits_it():
    def shown(found):
        return cv2.imdecode(np.frombuffer(found._repr_png_(), np.uint8), cv2.IMREAD_COLOR)

    assert np.array_equal(shown(made()), made().draw())
    large = shown(made(xyxy=[[2048, 1000, 3000, 1800]] * 2, image=np.zeros((2048, 4096), np.uint8)))
    assert large.shape == (512, 1024, 3)
    assert abs(np.flatnonzero(large[400].any(axis=1))[0] - 512) <= 1


@pytest.mark.long
def test_pandas_and_supervision_take_them():
    import pandas

    assert pandas.DataFrame(made().to_dicts()).x2.tolist() == [20.25, 64]
    theirs = made().to_supervision()
    assert (theirs.area.tolist(), theirs["class_name"].tolist()) == ([505, 1260], ["dog", "cat"])
    assert len(made()[:0].to_supervision()) == 0
