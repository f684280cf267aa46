"""The stand-in for cv2.dnn, against recordings of OpenCV 4."""

import cv2
import numpy as np
import pytest
from support import DEMO, DETECTOR, RECORDINGS, noise, python, shared, tolerates_warnings, trained, weights_bytes, write

from darknet_py import DarknetError, DarknetWarning, dnn

MODELS = {"demo": DEMO[:2]} | {
    name: [RECORDINGS / "steps" / f"{name}.{suffix}" for suffix in ("cfg", "after5.weights")]
    for name in ("yolov4-like", "region")
}
OPENCV = np.load(RECORDINGS / "opencv4.npz")
PICTURE = cv2.imread(DEMO[2])
BLOB = dnn.blobFromImage(PICTURE, 1 / 255, (96, 64), swapRB=True)


@pytest.mark.parametrize("name", MODELS)
def test_rows_and_names_are_opencvs(name):
    net = dnn.readNetFromDarknet(*map(str, MODELS[name]))
    assert net.getLayerNames() == tuple(OPENCV[f"{name}/layers"])
    np.testing.assert_array_equal(net.getUnconnectedOutLayers(), OPENCV[f"{name}/outputs"])
    net.setInput(BLOB)
    outputs = net.forward([net.getLayerNames()[index - 1] for index in net.getUnconnectedOutLayers()])
    np.testing.assert_allclose(np.vstack(outputs), OPENCV[f"{name}/rows"], atol=1e-3)
    np.testing.assert_array_equal(net.forward(), outputs[-1])
    np.testing.assert_array_equal(net.forward(outputName=net.getUnconnectedOutLayersNames()[0]), outputs[0])
    assert net.getPerfProfile()[0] > 0


@pytest.mark.parametrize("nms", [0, 0.4])
@pytest.mark.parametrize("name", MODELS)
def test_detection_model_is_opencvs(name, nms):
    model = dnn.DetectionModel(*map(str, MODELS[name]))
    model.setInputParams(size=(96, 64), scale=1 / 255, swapRB=True)
    found = np.column_stack(model.detect(PICTURE, 0.25, nms)).reshape(-1, 6)
    np.testing.assert_allclose(found, OPENCV[f"{name}/detect{nms}"], atol=1e-3)


def test_every_way_to_read_gives_the_same_network():
    cfg, weights = map(str, DEMO[:2])
    buffers = np.fromfile(cfg, np.uint8), bytearray(DEMO[1].read_bytes())
    nets = (
        dnn.readNet(weights, cfg),
        dnn.readNet(cfg, weights),
        dnn.readNetFromDarknet(*buffers),
        dnn.readNet("darknet", *buffers[::-1]),
    )
    for net in nets:
        net.setInput(np.concatenate([BLOB, BLOB]) * 255, scalefactor=1 / 255)
        np.testing.assert_allclose(net.forward(), [OPENCV["demo/rows"]] * 2, atol=1e-3)


def test_bad_input_gets_the_usual_errors(model):
    with pytest.raises(DarknetError, match="bytes of weights"):
        dnn.readNet(str(model[1]), str(DEMO[0]))
    net = dnn.readNetFromDarknet(*DEMO[:2])
    with pytest.raises(DarknetError, match="setInput"):
        net.forward()
    with pytest.raises(DarknetError, match="blobFromImage"):
        net.setInput(PICTURE)
    with pytest.warns(DarknetWarning, match="CPU is used"):
        net.setPreferableTarget(dnn.DNN_TARGET_OPENCL)


def test_a_region_head_suppresses_by_itself_except_in_a_detection_model(tmp_path):
    text = "[net]\nwidth=1\nheight=1\nchannels=3\n[conv]\nfilters=12\nactivation=linear\n"
    cfg = write(tmp_path / "a.cfg", text + "[region]\nclasses=1\nnum=2\nanchors=1,1,1,1\nsoftmax=1")
    twins = [0, 0, 0, 0, np.log(3), 0, 0, 0, 0, 0, 0, 0]  # one box twice, with objectness 3/4 and 1/2
    net = dnn.readNetFromDarknet(cfg, write(tmp_path / "a.weights", weights_bytes(twins + [0] * 36)))
    net.setInput(np.zeros((1, 3, 1, 1), np.float32))
    assert net.forward()[:, 5] == pytest.approx([0.75, 0])
    dnn.DetectionModel(net)
    assert net.forward()[:, 5] == pytest.approx([0.75, 0.5])


def test_the_stand_in_can_take_the_place_of_cv2_dnn(monkeypatch):
    monkeypatch.setattr(cv2, "dnn", dnn)
    model = cv2.dnn.DetectionModel(*map(str, DEMO[:2])).setPreferableTarget(cv2.dnn.DNN_TARGET_CPU)
    model.setInputParams(size=(96, 64), scale=1 / 255, swapRB=True)
    np.testing.assert_allclose(np.column_stack(model.detect(PICTURE, 0.25, 0.4)), OPENCV["demo/detect0.4"], atol=1e-3)


def test_each_channel_may_have_its_own_scale():
    model = dnn.DetectionModel(net := dnn.readNetFromDarknet(*DEMO[:2]))
    model.setInputSize(96, 64).setInputSwapRB(True).setInputScale((1 / 255, 1 / 510, 0))
    [rows] = model.predict(PICTURE)
    net.setInput(BLOB * np.float32([1, 0.5, 0])[:, None, None])
    np.testing.assert_allclose(rows, net.forward(), atol=1e-4)


@tolerates_warnings
def test_a_thresh_with_junk_after_it_is_read_up_to_the_junk(model):
    outputs = []
    for written in (".25", ".25f", ".01"):
        net = dnn.readNetFromDarknet(write(model[0], f"{DETECTOR}thresh={written}\n"), model[1])
        net.setInput(dnn.blobFromImage(noise(), 1 / 255, (32, 32)))
        outputs.append(net.forward())
    assert (outputs[0] == outputs[1]).all() and (outputs[1] != outputs[2]).any()


@pytest.mark.parametrize("read", [dnn.readNetFromDarknet, dnn.readNet, dnn.DetectionModel])
@pytest.mark.parametrize("fault", ["no such file", "NaN"])
def test_a_files_error_is_also_opencvs(read, fault, model):
    cfg, weights = model
    if fault == "NaN":
        weights.write_bytes(weights.read_bytes()[:-4] + np.float32("nan").tobytes())
    else:
        weights.unlink()
    with pytest.raises(cv2.error, match=f"(?i){fault}") as raised:
        read(str(cfg), str(weights))
    assert isinstance(raised.value, DarknetError)
    assert raised.value.err == str(raised.value)


def test_install_reaches_every_spelling():
    script = """
import sys, cv2
from cv2 import dnn as imported_before
from darknet_py import dnn
dnn.install(), dnn.install()
from cv2.dnn import readNetFromDarknet, DNN_BACKEND_HALIDE
files = sys.argv[1:]
for net in readNetFromDarknet(*files), imported_before.readNet(*files), cv2.dnn.readNet(*files):
    for make in cv2.dnn_DetectionModel, cv2.dnn.DetectionModel:
        assert make(net).setInputSize(96, 64).setInputScale(1 / 255).predict(cv2.UMat(64, 96, cv2.CV_8UC3, 0))
assert cv2.dnn_ClassificationModel is dnn.ClassificationModel
try:
    cv2.dnn_DetectionModel("missing.onnx")
except cv2.error as error:
    print(type(error).__module__)
"""
    done = python(script, *DEMO[:2])
    assert done.stdout == "cv2\n", done.stderr


def test_a_umat_frame_gives_the_same_boxes():
    model = dnn.DetectionModel(*map(str, DEMO[:2]))
    model.setInputParams(size=(96, 64), scale=1 / 255, swapRB=True)
    found = np.column_stack(model.detect(cv2.UMat(PICTURE), 0.25, 0.4))
    np.testing.assert_allclose(found, OPENCV["demo/detect0.4"], atol=1e-3)


def test_get_layer_answers_what_opencvs_sample_asks():
    net = dnn.readNetFromDarknet(*MODELS["region"])
    assert net.getLayer(net.getLayerId(net.getLayerNames()[-1])).type == "Region"
    assert net.getLayer("conv_0").type == "Convolution"
    assert net.getLayer(net.getUnconnectedOutLayers()[0]).name == "detection_out"
    assert net.getLayer(0).outputNameToIndex("im_info") == -1
    with pytest.raises(cv2.error, match="no layer 999"):
        net.getLayer(999)


@tolerates_warnings
def test_classification_model_is_opencvs():
    """The figures are OpenCV 4.14's."""
    model, dog = dnn.ClassificationModel(*map(str, trained("tiny-darknet"))), cv2.imread(shared("images/dog.jpg"))
    model.setInputParams(1 / 255, (224, 224), swapRB=True)
    assert model.classify(dog) == pytest.approx((155, 0.123157), abs=2e-4)
    assert model.setEnableSoftmaxPostProcessing(True).classify(dog) == pytest.approx((155, 0.0011299), abs=1e-6)
    with pytest.raises(cv2.error, match="not a classifier"):
        dnn.ClassificationModel(*map(str, DEMO[:2]))


def test_a_script_may_subclass_a_model():
    class Shapes(dnn.DetectionModel):
        def __init__(self, width):
            super().__init__(*map(str, DEMO[:2]))
            self.setInputParams(size=(width, 64), scale=1 / 255, swapRB=True)

    assert isinstance(dnn.DetectionModel(*DEMO[:2]), dnn.Model)
    found = np.column_stack(Shapes(96).detect(PICTURE, 0.25, 0.4))
    np.testing.assert_allclose(found, OPENCV["demo/detect0.4"], atol=1e-3)
