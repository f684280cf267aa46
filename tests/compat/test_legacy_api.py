"""The stand-ins for the legacy API of AlexeyAB's darknet.py, and for pjreddie's."""

import json
from pathlib import Path

import cv2
import numpy as np
import pytest
from support import DEMO, shared, tolerates_warnings, trained, write

from darknet_py import DarknetError, DarknetWarning, darknet
from darknet_py.darknet import pjreddie


@pytest.fixture(autouse=True)
def nothing_loaded(monkeypatch):
    for name in ("netMain", "metaMain", "altNames"):
        monkeypatch.setattr(darknet, name, None)


def numbered(classes):
    write(Path("a.names"), "\n".join(map(str, range(classes))))
    return write(Path("a.data"), "names=a.names")


@tolerates_warnings
def test_detect_gives_cs_boxes_with_bytes_and_floats_best_first():
    net = darknet.load_net_custom(*map(bytes, trained("yolov4-tiny")), 0, 1)
    meta, dog = darknet.load_meta(shared("data/coco-val128/coco.data")), shared("images/dog.jpg")
    [entry, *_] = json.loads(shared("reference/trained/yolov4-tiny.json").read_text())
    theirs = sorted(entry["objects"], key=lambda each: -each["confidence"])[:4]
    image, _ = darknet.array_to_image(cv2.imread(str(dog))[..., ::-1])
    for found in darknet.detect(net, meta, bytes(dog), 0.25), darknet.detect_image(net, meta, image, thresh=0.25):
        assert [name for name, _, _ in found] == [each["name"].encode() for each in theirs]
        np.testing.assert_allclose(
            [[score, *np.divide(box, (768, 576) * 2)] for _, score, box in found],
            [[each["confidence"], *each["relative_coordinates"].values()] for each in theirs],
            atol=1e-3,
        )


@tolerates_warnings
def test_pjreddies_detect_letterboxes_and_suppresses_by_objectness():
    """The figures are from his darknet.py, on Debian's build of his library."""
    net = pjreddie.load_net(*map(bytes, trained("yolo-lite")), 0)
    found = pjreddie.detect(net, pjreddie.load_meta(numbered(20)), bytes(shared("images/horses.jpg")), 0.2)
    assert [int(name) for name, _, _ in found] == [12, 9, 12, 9, 9, 9, 12, 9, 12, 12]
    assert [score for _, score, _ in found[:3]] == pytest.approx([0.74816, 0.41929, 0.40063], abs=2e-4)
    assert found[0][2] == pytest.approx((180.528, 278.587, 342.770, 220.137), abs=0.05)


@tolerates_warnings
def test_one_classify_letterboxes_and_the_other_stretches():
    net, meta = pjreddie.load_net(*trained("tiny-darknet")), pjreddie.load_meta(numbered(1000))
    image = pjreddie.load_image(shared("images/dog.jpg"), 0, 0)
    his = {b"14": 0.14180, b"59": 0.06127, b"252": 0.05482}
    assert dict(pjreddie.classify(net, meta, image)[:3]) == pytest.approx(his, abs=2e-4)
    stretched = darknet.load_image(shared("images/dog.jpg"), 224, 224)
    assert darknet.classify(net, meta, image) == pjreddie.classify(net, meta, stretched)


def test_perform_detect_keeps_its_first_network_and_says_so(model, capsys):
    assert darknet.performDetect("", 0.25, *DEMO[:2], numbered(3), initOnly=True) is None
    found = darknet.performDetect(DEMO[2], showImage=False)
    assert sorted(name for name, _, _ in found) == ["0", "1", "2"]
    with pytest.warns(DarknetWarning, match="keeps its first network"):
        shown = darknet.performDetect(DEMO[2], 0.25, *model, makeImageOnly=True)
    assert shown["detections"] == found
    assert shown["caption"].split("\n<br/>") == capsys.readouterr().out.splitlines()[2:]
    assert 0 < (shown["image"] != cv2.imread(DEMO[2])[..., ::-1]).any(2).mean() < 0.1


def test_mistakes_are_named():
    with pytest.raises(ValueError, match=r"yolov4\.cfg: no such file"):
        darknet.performDetect()
    with pytest.raises(ValueError, match="array_to_image"):
        darknet.performDetect(np.zeros((4, 4, 3)), 0.25, *DEMO[:2], numbered(3))
    with pytest.raises(DarknetError, match="array_to_image"):
        pjreddie.detect(darknet.netMain, darknet.metaMain, np.zeros((4, 4, 3)))
    with pytest.raises(DarknetError, match="is a detector"):
        darknet.classify(darknet.netMain, darknet.metaMain, darknet.make_image(8, 8, 3))
    with pytest.raises(DarknetError, match="only 2 names"):
        pjreddie.detect(darknet.netMain, darknet.load_meta(numbered(2)), DEMO[2])


def test_an_image_may_be_made_from_a_c_array():
    image = pjreddie.IMAGE(1, 1, 3, pjreddie.c_array(pjreddie.c_float, np.float32([0, 0.5, 1])))
    pjreddie.rgbgr_image(image)
    assert image.data[:3] == [1, 0.5, 0]
