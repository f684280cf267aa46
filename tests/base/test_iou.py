import numpy as np
import pytest
import torch

from darknet_py.base.boxes import distance_penalty, iou, shape_iou


@pytest.mark.parametrize("array", [np.float32, torch.tensor])
def test_overlaps_worked_by_hand(array):
    box, others = array([1.0, 1, 2, 2]), array([[2.0, 2, 2, 2], [9, 1, 2, 2], [1, 1, 0, 0]])
    assert iou(box, others).tolist() == pytest.approx([1 / 7, 0, 0])
    assert iou(others[2:], others[2:]).tolist() == [0]
    assert distance_penalty(box, others).tolist() == pytest.approx([2 / 18, 64 / 104, 0])
    assert shape_iou(array([[1.0, 4]]), array([[2.0, 2], [1, 8]])).tolist() == pytest.approx([2 / 6, 4 / 8])
