"""The network, Detector and Detections from Python."""

import copy
import itertools
from pathlib import Path

import cv2
import numpy as np
import PIL.Image
import pytest
import torch
from support import noise, tolerates_warnings, weights_bytes, write

import darknet_py as dn


@pytest.fixture
def detector(model):
    return dn.Detector(*model, names=["cat", "dog"])


def test_a_box_worked_by_hand(tmp_path):
    layers = "[conv]\nfilters=6\nsize=8\nstride=8\nactivation=linear\n[yolo]\nclasses=1\nanchors=4,2"
    cfg = write(tmp_path / "a.cfg", f"[net]\nwidth=8\nheight=8\nchannels=1\n{layers}")
    weights = write(tmp_path / "a.weights", weights_bytes([0, 0, np.log(3), 0, 0, np.log(4)] + [0] * 6 * 64))
    found = dn.Detector(cfg, weights)(noise(40, 100))
    np.testing.assert_allclose(found.xyxy, [[-25, 15, 125, 25]], atol=1e-4)
    np.testing.assert_allclose(found.clipped().xyxy, [[0, 15, 100, 25]], atol=1e-4)
    np.testing.assert_allclose(found.score, [0.5 * 0.8], atol=1e-6)


def test_any_batch_and_size(model):
    net = dn.load(*model, device="cpu")
    outputs = net(torch.rand(3, 3, 40, 64))
    boxes, scores = net.decode(outputs, size=(64, 40))
    assert (outputs[0].shape, boxes.shape, scores.shape) == ((3, 14, 5, 8), (3, 80, 4), (3, 80, 2))
    with pytest.raises(dn.DarknetError, match="size="):
        net.decode(outputs)
    with pytest.raises(dn.DarknetError, match="cannot run at 100x100"):
        dn.load("yolov4-tiny", size=(100, 100))


def test_seen_is_settable_and_saved(model):
    net = dn.load(*model)
    net.seen += 2**40
    net.save_weights("new.weights")
    assert dn.load(model[0], "new.weights").seen == 640 + 2**40


@tolerates_warnings
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda net: setattr(net.layers[0], "weight", torch.nn.Parameter(net.layers[0].weight[:2])), r"shape \(2, 3"),
        (lambda net: net.layers.__setitem__(0, torch.nn.Identity()), "has no "),
        (lambda net: net.layers.append(torch.nn.Identity()), "layers, and its cfg"),
    ],
)
def test_a_network_that_no_longer_fits_its_cfg_is_not_saved(change, message, model):
    net, before = dn.load(*model), model[1].read_bytes()
    change(net)
    with pytest.raises(dn.DarknetError, match=f"could not read it back.*{message}"):
        net.save_weights(model[1])
    assert model[1].read_bytes() == before


def test_every_form_of_a_picture_gives_the_same_boxes(detector):
    bgr = noise()
    cv2.imwrite("a.png", bgr)
    exif = PIL.Image.Exif()
    exif[0x0112] = 3  # upside down
    PIL.Image.fromarray(bgr[::-1, ::-1, ::-1]).save("turned.png", exif=exif)
    expected = detector(bgr)
    assert len(expected)
    for picture in ("a.png", "turned.png", PIL.Image.open("turned.png"), cv2.cvtColor(bgr, cv2.COLOR_BGR2BGRA)):
        np.testing.assert_array_equal(detector(picture).xyxy, expected.xyxy)
    content = Path("turned.png").read_bytes()
    for found in (detector(content), *detector.stream([content, bytearray(content)])):
        assert (found.source, found.xyxy.tolist()) == (None, expected.xyxy.tolist())
    np.testing.assert_array_equal(detector(bgr[..., 0]).xyxy, detector(bgr[..., [0, 0, 0]]).xyxy)


@pytest.mark.parametrize("picture", [np.zeros((8, 8, 3)), np.zeros((3, 8, 8), np.uint8), torch.zeros(8, 8, 3), None])
def test_anything_else_is_refused(detector, picture):
    with pytest.raises(dn.DarknetError, match="uint8"):
        detector(picture)


@pytest.mark.parametrize(("content", "message"), [(b"", "it is empty"), (b"<html>", "an HTML page")])
def test_bytes_that_are_no_picture_are_refused(detector, content, message):
    with pytest.raises(dn.DarknetError, match=f"the picture's bytes: .*{message}"):
        detector(content)


def test_a_truncated_jpeg_is_refused(detector, tmp_path):
    encoded = cv2.imencode(".jpg", noise(200, 200))[1].tobytes()
    with pytest.raises(dn.DarknetError, match="cut short"):
        detector(write(tmp_path / "half.jpg", encoded[: len(encoded) // 2]))


def test_thresholds_can_be_set(detector, model):
    untouched = copy.copy(detector)
    detector.thresh, detector.nms = 0.05, 0.9
    expected = dn.Detector(*model, names=detector.names, thresh=0.05, nms=0.9)(noise())
    np.testing.assert_array_equal(detector(noise()).xyxy, expected.xyxy)
    assert len(untouched(noise())) < len(expected)
    assert (untouched.thresh, untouched.nms, detector.thresh, detector.size) == (0.25, 0.45, 0.05, (32, 32))
    with pytest.raises(dn.DarknetError, match="from 0 to 1"):
        detector.thresh = 25


def test_detections_are_indexed_as_a_whole(detector):
    found = detector(noise())
    assert (np.diff(found.score) <= 0).all()
    assert (found.xyxy.dtype, found.score.dtype, found.class_id.dtype) == (np.float32, np.float32, np.int64)
    assert set(found[found.class_id == 1].name) == {"dog"}
    assert (found[:0].xyxy.shape, len(found[:0])) == ((0, 4), 0)
    assert np.array_equal(found[:0].draw(), noise())
    assert not np.array_equal(found.draw(), found.image)


def test_stream_is_lazy_and_in_order(detector):
    endless = (noise(seed=seed) for seed in itertools.count())
    for seed, found in enumerate(itertools.islice(detector.stream(endless, batch=3), 5)):
        np.testing.assert_allclose(found.xyxy, detector(noise(seed=seed)).xyxy, atol=1e-3)


def test_stream_raises_or_hands_over_an_unreadable_item(detector):
    errors, items = [], [noise(), "absent.jpg", noise()]
    assert len(list(detector.stream(items, on_error=errors.append))) == 2
    assert ["absent.jpg" in str(error) for error in errors] == [True]
    with pytest.raises(dn.DarknetError, match="absent"):
        list(detector.stream(items))


@pytest.mark.parametrize(
    ("options", "message"),
    [({"thresh": 25}, "0 to 1"), ({"engine": "warp"}, "warp"), ({"device": "tpu"}, "tpu"), ({"size": 416}, "width")],
)
def test_bad_options_are_refused(model, options, message):
    with pytest.raises(dn.DarknetError, match=message):
        dn.Detector(*model, **options)


def test_a_model_must_suit_its_use(model):
    with pytest.raises(dn.DarknetError, match="needs its weights"):
        dn.Detector(model[0])
    with pytest.raises(dn.DarknetError, match="it is a detector"):
        dn.Classifier(*model)


def test_comparing_the_list_of_names_is_no_mask(detector):
    found = detector(noise())
    with pytest.raises(dn.DarknetError, match=r'found\["dog"\]'):
        found[found.name == "dog"]
