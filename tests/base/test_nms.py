import numpy as np
import pytest

from darknet_py.base.boxes import non_max_suppression


def overlap(a, b, exponent):
    low, high = np.array([a[:2] - a[2:] / 2, b[:2] - b[2:] / 2]), np.array([a[:2] + a[2:] / 2, b[:2] + b[2:] / 2])
    shared = (high.min(0) - low.max(0)).clip(0).prod()
    iou = shared / (a[2:].prod() + b[2:].prod() - shared)
    distance = ((a[:2] - b[:2]) ** 2).sum() / ((high.max(0) - low.min(0)) ** 2).sum()
    return iou if exponent is None else iou - distance**exponent


@pytest.mark.parametrize("exponent", [None, 0.6])
@pytest.mark.parametrize("seed", range(3))
def test_nms_is_the_greedy_pass(seed, exponent):
    random = np.random.default_rng(seed)
    boxes = np.hstack([random.uniform(0, 1, (200, 2)), random.uniform(0.1, 0.5, (200, 2))]).astype(np.float32)
    scores = random.uniform(0, 1, (200, 2)).astype(np.float32)
    expected = set()
    for label in range(2):
        kept = []
        for box in np.argsort(-scores[:, label]):
            if scores[box, label] > 0.25 and all(overlap(boxes[box], boxes[k], exponent) <= 0.3 for k in kept):
                kept.append(box)
        expected |= {(box, label) for box in kept}
    assert set(zip(*non_max_suppression(boxes, scores, 0.25, 0.3, exponent), strict=True)) == expected
