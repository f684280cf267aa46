"""After any augmentation, the boxes still enclose what was drawn."""

from pathlib import Path

import cv2
import numpy as np
import pytest

from darknet_py.data.dataset import LabelledPictures
from darknet_py.model.graph import open_graph
from darknet_py.training.augmentation import DetectionSamples

SIZE = np.array([160, 128])
AUGMENTATIONS = {
    "flip": ("flip=1", ""),
    "jitter": ("", "jitter=0.4"),
    "zoom": ("", "resize=1.5"),
    "zoom out": ("", "resize=0.6"),
    "colour": ("hue=0.1\nsaturation=1.5\nexposure=1.5", ""),
    "letterbox": ("letter_box=1", ""),
    "mosaic": ("mosaic=1", ""),
    "bounded mosaic": ("mosaic=1\nmosaic_bound=1", "jitter=0.3"),
    "mixup": ("mixup=1\nflip=1", ""),
    "blur": ("blur=5", ""),
    "noise": ("gaussian_noise=8", ""),
    "all": (
        "flip=1\nhue=0.1\nexposure=1.5\nletter_box=1\nmosaic=1\nblur=5\ngaussian_noise=8",
        "jitter=0.3\nresize=1.5",
    ),
}


def samples(recipe, net, head, count=40):
    picture = np.zeros((90, 200, 3), np.uint8)
    picture[9:36, 20:60] = picture[54:81, 110:170] = 255
    cv2.imwrite("a.png", picture)
    dataset = LabelledPictures.of([Path("a.png")], [np.float32([[0, 0.2, 0.25, 0.2, 0.3], [1, 0.7, 0.75, 0.3, 0.3]])])
    cfg = recipe(net + ("" if "flip" in net else "\nflip=0"), head=head + ("" if "jitter" in head else "\njitter=0"))
    draw = DetectionSamples(open_graph(cfg, tuple(SIZE.tolist())), dataset)
    return [draw(tuple(SIZE.tolist()), np.random.default_rng(seed)) for seed in range(count)]


@pytest.mark.parametrize("name", AUGMENTATIONS)
def test_boxes_enclose_the_shapes(name, recipe):
    [plain] = samples(recipe, "", "", 1)
    augmented = samples(recipe, *AUGMENTATIONS[name])
    assert any(not np.array_equal(sample.pixels, plain.pixels) for sample in augmented)
    for pixels, truth, _ in augmented:
        is_shape, is_boxed = pixels.max(2) > 110, np.zeros(SIZE[::-1], np.uint8)
        for _, *box in truth:
            (left, top), (right, bottom) = ((box[:2] + side * np.array(box[2:])) * SIZE for side in (-0.5, 0.5))
            area = np.s_[round(top) : round(bottom), round(left) : round(right)]
            is_boxed[area] = 1
            if min(right - left, bottom - top) > 8:
                assert is_shape[area].mean() > (0.1 if name == "mosaic" else 0.7)
        thick = cv2.erode(is_shape.astype(np.uint8), np.ones((3, 3)), borderValue=0)
        assert not (thick > is_boxed).any()


@pytest.mark.parametrize(("as_darknet", "kept"), [(False, (64, 128)), (True, (400, 800))])
def test_a_large_picture_is_decoded_once_and_kept_at_twice_the_inputs_size(as_darknet, kept, recipe):
    cv2.imwrite("red.png", np.full((400, 800, 3), (0, 0, 255), np.uint8))
    rows = np.float32([[2, 0.25, 0.5, 0.5, 0.25]])
    graph = open_graph(recipe("flip=0", head="jitter=0"), (32, 32))
    draw = DetectionSamples(graph, LabelledPictures.of([Path("red.png")], [rows]), as_darknet)
    assert draw._picture(0).shape[:2] == kept
    Path("red.png").unlink()
    sample = draw((32, 32), np.random.default_rng(0))
    assert (sample.pixels == (255, 0, 0)).all()
    np.testing.assert_allclose(sample.truth, rows)


def test_kept_pictures_of_mixed_sizes_stay_within_their_room(recipe, monkeypatch):
    monkeypatch.setattr("darknet_py.training.augmentation._MOST_KEPT_BYTES", 1500)
    for name, side in ("a.png", 20), ("b.png", 12), ("c.png", 8):  # which take 1,200, 432 and 192 bytes
        cv2.imwrite(name, np.zeros((side, side, 3), np.uint8))
    pictures = LabelledPictures.of(["a.png", "b.png", "c.png"], [np.zeros((0, 5), np.float32)] * 3)
    draw = DetectionSamples(open_graph(recipe()), pictures)
    assert [draw._picture(index) is draw._picture(index) for index in range(3)] == [True, False, True]


def test_a_plain_sample_is_the_stretched_picture_in_rgb(recipe):
    cv2.imwrite("red.png", np.full((8, 8, 3), (0, 0, 255), np.uint8))
    rows = np.float32([[2, 0.25, 0.5, 0.5, 0.25]])
    draw = DetectionSamples(
        open_graph(recipe("flip=0", head="jitter=0")), LabelledPictures.of([Path("red.png")], [rows])
    )
    sample = draw((32, 16), np.random.default_rng(0))
    assert (sample.pixels.shape, sample.pixels[5, 5].tolist()) == ((16, 32, 3), [255, 0, 0])
    np.testing.assert_allclose(sample.truth, rows)


def test_max_limits_the_boxes(recipe):
    assert max(len(sample.truth) for sample in samples(recipe, "mixup=1", "max=3")) == 3
