"""Classes, thresholds for each class, and NMS across classes."""

import numpy as np
import pytest
from engine_names import USUAL_ENGINES
from support import fixed_boxes, long_but, noise

import darknet_py as dn

# The first two overlap with an IoU of 0.64. The third is too small to be suppressed by either.
BOXES = [(0.5, 0.9, 0.4, 0.01), (0.4, 0.01, 0.6, 0.01), (0.1, 0.2, 0.01, 0.7)]
CASES = [
    ({}, [(0, 90), (2, 70), (1, 60)]),
    ({"classes": ["dog"]}, [(1, 60)]),
    ({"classes": "dog"}, [(1, 60)]),
    ({"classes": [0]}, [(0, 90)]),
    ({"classes": ["0"]}, [(2, 70)]),
    ({"classes": np.array([1, 2])}, [(2, 70), (1, 60)]),
    ({"class_thresh": {"cat": 0.1, 1: 0.65}}, [(0, 90), (2, 70), (0, 20)]),
    ({"agnostic_nms": True}, [(0, 90), (2, 70)]),
    ({"agnostic_nms": True, "nms": 0}, [(0, 90), (2, 70), (1, 60)]),
    ({"agnostic_nms": True, "classes": ["dog"]}, [(1, 60)]),
    ({"agnostic_nms": True, "class_thresh": {"cat": 0.95}}, [(2, 70), (1, 60)]),
    ({"agnostic_nms": True, "thresh": 0.95}, []),
]


def rows(found):
    return list(zip(found.class_id.tolist(), (100 * found.score).round().tolist(), strict=True))


@pytest.mark.parametrize("engine", long_but(USUAL_ENGINES, "native", "torch"))
def test_cases_worked_by_hand(engine):
    for options, expected in CASES:
        assert rows(dn.Detector(*fixed_boxes(*BOXES), engine=engine, **options)(noise())) == expected, options


def test_a_class_may_have_a_threshold_below_the_objectness_that_the_others_need(model):
    low = dn.Detector(*model, thresh=0.1)(noise())
    found = dn.Detector(*model, thresh=0.99, class_thresh={1: 0.1})(noise())
    assert rows(found) == rows(low[low.class_id == 1]) != []


def test_keywords_hold_for_one_call():
    detector = dn.Detector(*fixed_boxes(*BOXES), classes=["cat"])
    assert rows(detector(noise(), thresh=0.1)) == [(0, 90), (0, 20)]
    assert rows(detector(noise(), nms=0, classes=["dog"])) == [(1, 60), (1, 40)]
    assert rows(detector(noise(), nms=0, classes="dog, 1")) == [(1, 60), (1, 40)]
    assert rows(detector(noise())) == [(0, 90)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"classes": ["Dogs"]}, "no class 'Dogs'; the nearest name is 'dog'"),
        ({"class_thresh": {"kat": 0.5}}, "the nearest name is 'cat'"),
        ({"classes": ["dog"], "names": ["0", "1", "2"]}, "have only numbers"),
        ({"classes": [3]}, "from 0 to 2"),
        ({"classes": [-1]}, "from 0 to 2"),
        ({"classes": [True]}, "a name or a number"),
        ({"classes": []}, "empty"),
        ({"class_thresh": {"cat": 50}}, "the threshold of cat must be a number from 0 to 1"),
        ({"class_thresh": 0.5}, "must be a dict"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(dn.DarknetError, match=message):
        dn.Detector(*fixed_boxes(*BOXES), **options)
