"""ONNX files as their readers take them. Each decoder here is written to its program's own parsing code."""

import json
import runpy
from pathlib import Path

import cv2
import numpy as np
import onnx
import pytest
from support import (
    DEMO,
    RECORDINGS,
    ROOT,
    STORED,
    assert_same,
    long_but,
    noise,
    shared,
    tolerates_warnings,
    trained,
    write,
)

import darknet_py as dn
from darknet_py.base.machine import quietly_import
from darknet_py.media.resize import fitted

pytestmark = tolerates_warnings


def run(path, x):
    [output] = quietly_import("onnxruntime").InferenceSession(path).run(None, {"images": x})
    return output


def suppressed(corners, scores, labels):
    boxes = np.hstack([corners[:, :2], corners[:, 2:] - corners[:, :2]])
    kept = cv2.dnn.NMSBoxesBatched(boxes.tolist(), scores.tolist(), labels.tolist(), 0.25, 0.45)
    return np.column_stack([corners, scores, labels])[list(kept)]


def corners_of(boxes):
    return np.hstack([boxes[:, :2] - boxes[:, 2:4] / 2, boxes[:, :2] + boxes[:, 2:4] / 2])


def as_the_old_loop(path, x):
    net = cv2.dnn.readNetFromONNX(path)
    net.setInput(x)
    rows = np.vstack(net.forward([net.getLayerNames()[index - 1] for index in net.getUnconnectedOutLayers()]))
    return suppressed(corners_of(rows) * (x.shape[:1:-1] * 2), rows[:, 5:].max(1), rows[:, 5:].argmax(1))


def as_frigate(path, x):
    rows = np.squeeze(run(path, x))
    rows = rows.T if rows.shape[0] < rows.shape[1] else rows
    return suppressed(corners_of(rows), rows[:, 4:].max(1), rows[:, 4:].argmax(1))


def as_deepstream(path, x):
    rows = run(path, x)[0].ravel().reshape(-1, 6)
    return suppressed(rows[:, :4], rows[:, 4], rows[:, 5].astype(int))


def as_it_is(path, x):
    [rows] = run(path, x)
    assert rows.shape == (300, 6) and not rows[rows[:, 4] == 0].any()
    return rows[rows[:, 4] > 0]


READERS = {"opencv": as_the_old_loop, "yolov8": as_frigate, "deepstream": as_deepstream, "nms": as_it_is}


@pytest.mark.long
@pytest.mark.parametrize("layout", READERS)
def test_the_dog_gives_cs_boxes_through_each_layout(layout):
    dn.convert(*trained("yolov4-tiny"), out="a.onnx", layout=layout, opset=13)
    x = fitted(cv2.imread(str(shared("images/dog.jpg"))), (416, 416), "stretch").transpose(2, 0, 1)[None].copy()
    [entry, *_] = json.loads(shared("reference/trained/yolov4-tiny.json").read_text())
    theirs = sorted(
        (each for each in entry["objects"] if each["confidence"] > 0.25), key=lambda each: -each["confidence"]
    )
    boxes = corners_of(np.array([list(each["relative_coordinates"].values()) for each in theirs])) * 416
    expected = np.column_stack([boxes, [(each["confidence"], each["class_id"]) for each in theirs]])
    found = READERS[layout]("a.onnx", x)
    # C's fourth, the car, is the truck's box under a second class. Three of the readers take only a box's best.
    assert found[np.argsort(-found[:, 4])] == pytest.approx(expected[: 4 if layout == "nms" else 3], abs=0.01)
    if layout in ("opencv", "yolov8"):
        cars = run("a.onnx", x)[:, 5 + 2] if layout == "opencv" else run("a.onnx", x)[0, 4 + 2]
        assert cars.max() == pytest.approx(expected[3, 4], abs=1e-3)


@pytest.mark.parametrize("layout", long_but(READERS, "nms"))
def test_each_layout_takes_any_batch_and_size(layout):
    opset = 14 + list(READERS).index(layout)
    dn.convert(*DEMO[:2], out="a.onnx", layout=layout, opset=opset, dynamic_batch=True, dynamic_size=True)
    assert [each.version for each in onnx.load("a.onnx").opset_import] == [opset]
    x = fitted(cv2.imread(str(DEMO[2])), (128, 96), "stretch").transpose(2, 0, 1)
    outputs = run("a.onnx", np.stack([0 * x, x]))
    assert len(outputs) == 2
    if layout == "nms":
        assert (sorted(outputs[1, outputs[1, :, 4] > 0, 5]), outputs[0].any()) == ([0, 1, 2], False)


def test_the_deepstream_layout_suits_an_old_tensorrt_by_default(model):
    dn.convert(*model, out="a.onnx", layout="deepstream")
    assert [each.version for each in onnx.load("a.onnx").opset_import] == [13]


def test_the_opencv_layout_has_the_rows_that_opencv_4_gave():
    recorded = np.load(RECORDINGS / "opencv4.npz")
    dn.convert(*DEMO[:2], out="a.onnx", layout="opencv", size=(96, 64))
    blob = cv2.dnn.blobFromImage(cv2.imread(str(DEMO[2])), 1 / 255, (96, 64), swapRB=True)
    np.testing.assert_allclose(run("a.onnx", blob), recorded["demo/rows"], atol=1e-3)


@pytest.mark.long
def test_every_operator_that_changed_goes_back_to_opset_13():
    layers = "[conv] filters=4 activation=mish [maxpool] size=2 stride=1 [upsample] [route] layers=-1 groups=2"
    layers += (
        " [batchnorm] [maxpool] maxpool_depth=1 out_channels=2 [avgpool] [scale_channels] from=-2 [reorg3d] stride=2"
    )
    cfg = write(Path("a.cfg"), f"[net] width=32 height=32 channels=3 {layers}".replace(" ", "\n"))
    assert dn.convert(dn.load(cfg, device="cpu"), out="a.onnx", opset=13, dynamic_size=True).difference < 1e-5
    assert onnx.load("a.onnx").ir_version == 7


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layout": "v8"}, "use opencv, yolov8"),
        ({"thresh": 0.5}, "for layout='nms'"),
        ({"layout": "nms", "raw": True}, "raw=True"),
        ({"opset": 12}, "is 13"),
    ],
)
def test_what_cannot_be_is_refused(options, message, model):
    with pytest.raises(dn.DarknetError, match=message):
        dn.convert(*model, out="a.onnx", **options)


def test_an_unknown_suffix_points_to_the_page_of_destinations(model, cli):
    assert "take the .onnx file" in cli("convert", *model, "a.tflite", status=1).stderr


def test_our_own_file_detects_as_its_cfg_does_at_any_size(data, cli):
    dn.convert(*DEMO[:2], out="a.onnx", dynamic_size=True, letterbox=True)
    for size in (None, (96, 64)):
        detector = dn.Detector("a.onnx", size=size)
        assert_same(detector(DEMO[2]), dn.Detector(*DEMO[:2], size=size, letterbox=True)(DEMO[2]))
    assert cli("map", data, "a.onnx").stdout == cli("map", data, *DEMO[:2], "--letterbox").stdout
    detect = runpy.run_path(ROOT / "examples" / "onnx_detect.py")["detect"]
    session = quietly_import("onnxruntime").InferenceSession("a.onnx")
    assert [row[1] for row in detect(session, cv2.imread(str(DEMO[2])))] == detector.names


def test_a_released_file_runs_and_serves_for_nothing_else(cli):
    old = STORED / "metadata-v1.onnx"
    assert_same(
        dn.Detector(old)(noise()), dn.Detector(STORED / "spp.cfg", STORED / "spp.weights", letterbox=True)(noise())
    )
    for arguments in [("info", old), ("convert", old, "a.weights")]:
        assert "serves only to detect" in cli(*arguments, status=1).stderr
    assert "alone" in cli("detect", old, DEMO[2], "--size", 64, status=1).stderr
    assert "damaged" in cli("detect", write(Path("cut.onnx"), old.read_bytes()[:500]), DEMO[2], status=1).stderr


@pytest.mark.long
def test_int8_says_how_far_its_detections_agree_and_can_be_scored(data, cli):
    said = cli("convert", *DEMO[:2], "a.onnx", "--precision", "int8", "--calibrate", data.parent / "valid.txt").stdout
    count = sum(map(len, dn.Detector(*DEMO[:2]).stream(data.parent / "valid.txt")))
    assert "on the 4 calibration pictures, int8 finds" in said and f"of fp32's {count} detections" in said
    assert dn.evaluate(data, "a.onnx").map == pytest.approx(dn.evaluate(data, *DEMO[:2]).map, abs=0.15)
