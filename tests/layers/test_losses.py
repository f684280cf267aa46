"""The parts of the heads' losses, against values worked by hand."""

import math

import pytest
import torch

from darknet_py.layers import region
from darknet_py.layers import yolo_loss as yolo
from darknet_py.layers.box_losses import overlap_delta
from darknet_py.layers.head import Grid, Predictions
from darknet_py.layers.truth import Pairs, Truth
from darknet_py.layers.yolo_loss import adversarial_delta, assign
from darknet_py.sections.heads import Region, Yolo

CENTRES = [(0.25, 0.25), (0.75, 0.25), (0.25, 0.75), (0.75, 0.75)]


def head(**keys):
    """It has the first of two anchors, which covers one cell of its 2x2 grid."""
    return Yolo(classes=2, num=2, mask=(0,), anchors=(8, 8, 16, 16), **keys)


def predictions(size=(16, 16), anchor=8.0, entries=(0.5, 0.5, 0, 0), classes=(0.6, 0.1)):
    """Four predictions with an objectness of 0.8, whose boxes are their cells."""
    activated = torch.tensor([*entries, 0.8, *classes]).expand(1, 4, 7)
    boxes = torch.tensor([[[x, y, 0.5, 0.5] for x, y in CENTRES]])
    return Predictions.split(activated, boxes, [Grid((2, 2), torch.full((1, 2), anchor))], size, classes=2)


def truths(*rows):
    return Truth.from_rows([[0, *row] for row in rows], 1, 2, torch.device("cpu"))


def assigned(spec, given, *rows):
    truth = truths(*rows)
    return assign(spec, given, truth, truth.boxes[..., :2])


def assert_values(tensor, expected):
    assert tensor.flatten().tolist() == pytest.approx(expected, abs=1e-6)


def test_pairs_that_share_a_prediction_keep_their_order():
    truth = truths(*[[0, 0.5, 0.5, 0.1, 0.1]] * 4).where(torch.tensor([[False, True, True, True]]))
    pairs, values = Pairs(truth, torch.tensor([[2, 2, 0, 2]]), 3), torch.tensor([[[1.0], [2], [4], [8]]])
    assert_values(pairs.sum(values), [4, 0, 10])
    assert_values(pairs.first(values), [4, 0, 2])
    assert_values(pairs.overwrite(-1, values), [4, -1, 8])
    assert_values(pairs.overwrite(-1, values, is_written=values < 3), [-1, -1, 2])


@pytest.mark.parametrize(("iou_thresh", "positives"), [(1, [0, 1, 0, 0]), (0.3, [0, 1, 1, 0]), (0.4, [0, 1, 0, 0])])
def test_a_truth_goes_to_its_best_anchor_and_those_above_iou_thresh(iou_thresh, positives):
    # The second truth has a shape IoU of 0.25 / 0.64 = 0.39 with this head's anchor, and of 0.64 with the other.
    assignment = assigned(head(iou_thresh=iou_thresh), predictions(), [0, 0.7, 0.2, 0.4, 0.4], [0, 0.4, 0.6, 0.8, 0.8])
    assert_values(assignment.positives.is_paired.float(), positives)


@pytest.mark.parametrize(("classes", "overlapping"), [((0.6, 0.1), 0), ((0.2, 0.1), -0.8)])
def test_objectness_of_a_positive_an_ignored_prediction_and_negatives(classes, overlapping):
    # The truth's centre is in cell 1, and its IoU with box 0 is 0.12 / 0.38 = 0.32.
    spec, given = head(ignore_thresh=0.3), predictions(classes=classes)
    assignment = assigned(spec, given, [0, 0.51, 0.25, 0.5, 0.5])
    assert_values(yolo.objectness_delta(spec, given.objectness, assignment), [overlapping, 0.2, -0.8, -0.8])


@pytest.mark.parametrize(("labels", "expected"), [([1], [-0.5, 0.8]), ([1, 1], [-0.5, 0.8]), ([1, 0], [0.3, 0.8])])
def test_a_positive_learns_the_smoothed_class_of_each_of_its_truths(labels, expected):
    spec, given = head(label_smooth_eps=0.2), predictions()
    assignment = assigned(spec, given, *[[label, 0.25, 0.25, 0.5, 0.5] for label in labels])
    assert_values(yolo.class_delta(spec, given.classes, assignment.positives), expected + [0] * 6)


def test_the_squared_error_of_a_box():
    # The offsets are (0.2, 0.6), the truth is (1/2, 1) times the anchor, and 2 - w * h is 1.875.
    spec, given = head(iou_normalizer=1), predictions()
    delta = yolo.box_delta(spec, given, assigned(spec, given, [0, 0.1, 0.3, 0.25, 0.5]).positives)
    assert_values(delta, [1.875 * error for error in (-0.3, 0.1, math.log(0.5), 0)] + [0] * 12)


def test_the_size_terms_of_the_iou_delta_are_twice_the_gradient():
    # Inside the truth, IoU = w * h / 0.16, whose gradient is (0, 0, h, w) / 0.16.
    delta = overlap_delta(torch.tensor([0.5, 0.5, 0.2, 0.1]), torch.tensor([0.5, 0.5, 0.4, 0.4]), "iou")
    assert_values(delta, [0, 0, 2 * 0.625, 2 * 1.25])


@pytest.mark.parametrize(
    ("misleads", "expected"), [(True, [-0.25, -0.25, 0, 0, -0.4, -0.3, 0.45]), (False, [0, 0, 0, 0, -0.4, -0.3, 0])]
)
def test_the_adversarial_delta(misleads, expected):
    # Class 0 is found, as 0.8 * 0.6 > 0.25, and sqrt(w * h) is 0.5.
    assert_values(adversarial_delta(head(), predictions(), misleads)[0, 0], expected)


def test_region_has_the_slope_of_the_logistic_and_keeps_the_later_truth():
    spec, given = Region(classes=2, object_scale=5), predictions(size=(2, 2), anchor=1.0, entries=(0, 0, 0, 0))
    truth = truths([0, 0.2, 0.2, 0.5, 0.5], [1, 0.1, 0.3, 0.25, 0.5])
    delta, _ = region.region_loss(spec, given, truth, None, seen=12_800)
    assert_values(delta[0, 0], [-0.3 * 0.25, 0.1 * 0.25, math.log(0.5), 0, 5 * 0.2 * 0.16, -0.6, 0.9])
    assert_values(delta[0, 3], [0, 0, 0, 0, -0.8 * 0.16, 0, 0])


@pytest.mark.parametrize(("score", "factor"), [(-0.4, 0.5), (0.5, 0.25 * (0.5 + math.log(2)))])
def test_focal_loss_without_a_softmax_takes_a_negative_score_for_0(score, factor):
    spec = Region(classes=2, num=1, anchors=(1, 1), focal_loss=True)
    given = predictions(size=(2, 2), anchor=1.0, classes=(score, -0.2))
    delta = region.class_delta(spec, given, region.assign(spec, given, truths([0, 0.25, 0.25, 0.5, 0.5])), None)
    assert_values(delta, [factor * (1 - score), factor * 0.2, *[0] * 6])
