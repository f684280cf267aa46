"""Files that earlier releases wrote keep opening. stored/README.md says how each was made."""

import json
import pickle
import runpy

import numpy as np
import pytest
import torch
from support import RECORDINGS, ROOT, STORED, python, recording

import darknet_py as dn
from darknet_py.base.files import sha256_of
from darknet_py.base.machine import quietly_import
from darknet_py.training.checkpoints import TrainerState, read_state

YOLOV4_LIKE = RECORDINGS / "steps" / "yolov4-like.cfg", RECORDINGS / "steps" / "yolov4-like.after5.weights"


def assert_same_network(net, expected, weights, tmp_path):
    net.save_weights("again.weights")
    assert (tmp_path / "again.weights").read_bytes() == weights.read_bytes()
    x = torch.rand(2, 3, *expected.size[::-1])
    torch.testing.assert_close(net.eval().decode(net(x)), expected.decode(expected(x)), rtol=0, atol=0)


def test_a_version_1_training_state():
    state = read_state(STORED / "state-v1.weights", sha256_of(STORED / "state-v1.weights"))
    assert state.trainer == TrainerState(seed=7, average_loss=1.5, best_score=0.25, last_scored=2, given={"map": True})
    assert {name: tensor.tolist() for name, tensor in state.arrays.items()} == {"momentum_buffer/0.bias": [0.5]}


def test_a_version_2_training_state():
    state = read_state(STORED / "state-v2.weights", sha256_of(STORED / "state-v1.weights"))
    setup = {"batch": "4", "momentum": "0.9", "seed": "7"}
    assert state.trainer == TrainerState(seed=7, setup=setup, given={"batch": 4, "map": False})
    assert {name: tensor.tolist() for name, tensor in state.arrays.items()} == {"momentum_buffer/0.bias": [0.5]}


def test_a_version_3_training_state():
    state = read_state(STORED / "state-v3.weights", sha256_of(STORED / "state-v1.weights"))
    given = {"epochs": 3, "size": [64, 32], "set": {"adam": "1"}}
    assert state.trainer == TrainerState(seed=7, started_at=2, scorings_since_best=1, given=given, last_sha256="0" * 64)
    assert {name: tensor.tolist() for name, tensor in state.arrays.items()} == {"statistics/0.mean": [0.25]}


def test_a_version_1_safetensors_file():
    net = dn.load(STORED / "model-v1.safetensors", device="cpu")
    assert (net.seen, net(torch.full((1, 1, 1, 1), 3.0))[0].item()) == (8, 2 * 3 + 1)


def test_version_1_onnx_metadata_is_still_written_and_read():
    dn.convert(STORED / "spp.cfg", STORED / "spp.weights", out="a.onnx", names=["class 0", "class 1"], letterbox=True)
    old, new = map(quietly_import("onnxruntime").InferenceSession, (STORED / "metadata-v1.onnx", "a.onnx"))
    stored, written = (json.loads(each.get_modelmeta().custom_metadata_map["darknet_py"]) for each in (old, new))
    assert stored.items() <= written.items()
    detect = runpy.run_path(ROOT / "examples" / "onnx_detect.py")["detect"]
    picture = np.random.default_rng(0).integers(0, 256, (40, 90, 3), np.uint8)
    expected = dn.Detector(STORED / "spp.cfg", STORED / "spp.weights", letterbox=True, engine="torch")(picture)
    assert len(expected)
    assert sorted(row[2] for row in detect(old, picture, 0.25)) == pytest.approx(sorted(expected.score), abs=1e-4)


def test_a_state_dict(tmp_path):
    net = dn.load(YOLOV4_LIKE[0], device="cpu")
    net.load_state_dict(torch.load(STORED / "state-dict-110ffd7.pt"))
    expected = dn.load(*YOLOV4_LIKE, device="cpu")
    net.seen = expected.seen
    assert_same_network(net, expected, YOLOV4_LIKE[1], tmp_path)


@pytest.mark.parametrize("name", ["network-110ffd7.pt", "network-v1.pt"])
def test_a_whole_pickled_network(name, tmp_path):
    net = torch.load(STORED / name, weights_only=False)
    assert (type(net), net.training) == (dn.Network, False)
    assert_same_network(net, dn.load(*YOLOV4_LIKE, device="cpu"), YOLOV4_LIKE[1], tmp_path)


def test_a_pickled_network_keeps_its_tree_size_mode_and_what_the_user_set(tmp_path):
    net = torch.load(STORED / "network-110ffd7-tree.pt", weights_only=False)
    assert (net.size, net.seen, net.training, net.note) == ((16, 8), 48, True, "mine")
    assert [tensor.requires_grad for tensor in (net.layers[0].weight, net.layers[0].bias)] == [False, True]
    expected = dn.load(STORED / "tree.cfg", STORED / "tree.weights", device="cpu", size=(16, 8))
    assert_same_network(net, expected, STORED / "tree.weights", tmp_path)


def test_a_pickled_network_opens_in_a_program_that_imports_only_torch():
    code = "import sys, torch; print(torch.load(sys.argv[1], weights_only=False).seen)"
    assert python(code, STORED / "network-110ffd7-tree.pt").stdout == "48\n"


def test_a_pickled_recurrent_network_has_its_inner_layers():
    *_, c = recording("sequences", "crnn")
    net = torch.load(STORED / "network-110ffd7-crnn.pt", weights_only=False).requires_grad_(False)
    output = net.layer_outputs(torch.from_numpy(c["input"][:1]).view(1, *net.graph.input_shape))[0]
    np.testing.assert_allclose(output.flatten(), c["layer0"][0], rtol=1e-4, atol=1e-4)


def test_pickled_results():
    found, evaluation = pickle.loads((STORED / "results-110ffd7.pickle").read_bytes())
    expected = dn.Detector(STORED / "spp.cfg", STORED / "spp.weights", engine="torch", thresh=0.2)(found.image)
    assert len(found) == len(expected) > 0
    np.testing.assert_allclose(found[:3].clipped().xyxy, expected[:3].clipped().xyxy, atol=1e-3)
    assert (type(evaluation), evaluation.map, evaluation.best_thresh) == (dn.Evaluation, 0.5, 0.25)


def test_results_that_were_pickled_before_their_modules_moved():
    found, accuracy, pruning = pickle.loads((STORED / "results-e041673.pickle").read_bytes())
    expected = dn.Detector(STORED / "spp.cfg", STORED / "spp.weights", engine="torch", thresh=0.2)(found.image)
    assert len(found) == len(expected) > 0
    np.testing.assert_allclose(found[:3].clipped().xyxy, expected[:3].clipped().xyxy, atol=1e-3)
    assert (accuracy.top1, accuracy.top_k, len(accuracy.names), len(accuracy.by_class)) == (0.5, 0.75, 0, 0)
    assert (type(pruning), pruning.parameters) == (dn.Pruning, (100, 50))
