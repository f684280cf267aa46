"""Whole networks under synthetic weights, and the cfgs that people have."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import synth
import torch
from engine_names import USUAL_ENGINES
from support import ROOT, SHARED, long_but, shared, tolerates_warnings

import darknet_py as dn
from darknet_py.base.errors import Report
from darknet_py.engines.choice import start_engine
from darknet_py.engines.spec import InferenceOptions
from darknet_py.formats.weights import Header
from darknet_py.model.graph import open_graph, read_graph
from darknet_py.network.resolve import resolve_model

pytestmark = tolerates_warnings

FAMILIES = [
    "alexeyab/yolov2", "alexeyab/yolov3-spp", "alexeyab/yolov3-tiny-prn", "alexeyab/yolov4", "alexeyab/yolov4-tiny",
    "alexeyab/yolov4-csp-s-mish", "alexeyab/yolov7-tiny", "alexeyab/Gaussian_yolov3_BDD", "alexeyab/enet-coco",
    "alexeyab/darknet19", "alexeyab/resnet50", "alexeyab/densenet201", "alexeyab/efficientnet-lite3",
    "pjreddie/yolov1-tiny", "alexeyab/yolo9000", "wild/dog-qiuqiu__MobileNet-Yolo__yoloface-50k",
]  # fmt: skip
SMALL_FAMILIES = [name for name in FAMILIES if "tiny" in name or "50k" in name]
OTHERS = sorted({f"{path.parent.name}/{path.stem}" for path in SHARED.glob("reference/zoo/*/*.npz")} - set(FAMILIES))
NOT_NATIVE = ["alexeyab/yolov3-tiny_occlusion_track"]  # it is recurrent
BUNDLED = sorted(path.stem for path in (ROOT / "cfg").glob("*.cfg"))


@pytest.mark.parametrize(
    "name", [*long_but(FAMILIES, *SMALL_FAMILIES), *(pytest.param(name, marks=pytest.mark.slow) for name in OTHERS)]
)
def test_network_matches_c(name, tmp_path):
    cfg, c = shared(f"cfg/{name}.cfg"), np.load(shared(f"reference/zoo/{name}.npz"))
    graph = open_graph(cfg)
    for node, shape in zip(graph.nodes, c["native_shapes"], strict=True):
        assert node.shape == tuple(shape[:3]) or node.shape.size == shape[3] or not shape[3]
    assert sum(node.spec.flops(*node.input_shapes) for node in graph.nodes) / 1e9 == pytest.approx(c["bflops"], 1e-3)

    weights = tmp_path / "synthetic.weights"
    synth.write_weights(c["recipe"], weights)
    net = dn.load(cfg, weights)
    weights.unlink()
    x = torch.from_numpy(synth.picture(*c["input_shape"]))[None].to(next(net.parameters()).device)
    with torch.no_grad():
        outputs = net.layer_outputs(x)
    for index, (output, size, rms) in enumerate(zip(outputs, c["sizes"], c["rms"], strict=True)):
        if rms:
            assert output.numel() == size
            samples = output.flatten().cpu().numpy()[synth.positions(index, size)]
            assert np.abs(samples - c["samples"][index]).max() <= 1e-3 * rms, f"layer {index}"
    check_engines(USUAL_ENGINES if name in FAMILIES else [] if name in NOT_NATIVE else ["native"], net, x, c)


def check_engines(names, net, x, c):
    size = x.shape[3], x.shape[2]
    for name in names:
        engine = start_engine(resolve_model(net, None, size), InferenceOptions(engine=name, device="cpu"))
        outputs = engine.forward(engine.as_input(x.permute(0, 2, 3, 1).contiguous().cpu().numpy()))
        for index, output in zip(net.graph.outputs, engine.head_inputs(outputs), strict=True):
            samples = output.ravel()[synth.positions(index, c["sizes"][index])]
            assert np.abs(samples - c["samples"][index]).max() <= 1e-3 * c["rms"][index], f"{name}, layer {index}"


def test_the_generator_writes_the_bundled_cfgs(tmp_path):
    subprocess.run([sys.executable, ROOT / "scripts" / "make_cfgs.py", tmp_path], check=True)
    assert {path.stem: path.read_text() for path in tmp_path.glob("*.cfg")} == {
        name: (ROOT / "cfg" / f"{name}.cfg").read_text() for name in BUNDLED
    }


@pytest.mark.parametrize("name", BUNDLED)
def test_a_bundled_cfg_has_the_settings_of_its_namesake(name, monkeypatch):
    folders = {"yolov1": "cfg/pjreddie", "yolov1-tiny": "cfg/pjreddie", "yolo-fastest-1.1": "models/yolo-fastest"}
    monkeypatch.chdir(shared(folders.get(name, "cfg/alexeyab")))
    ours, theirs = open_graph(ROOT / "cfg" / f"{name}.cfg"), open_graph(Path(f"{name}.cfg"))
    assert ours.net == theirs.net
    assert [node.spec for node in ours.nodes] == [node.spec for node in theirs.nodes]


@pytest.mark.parametrize("fork", long_but(["alexeyab", "pjreddie"], "pjreddie"))
def test_every_cfg_of_darknets_opens(fork, monkeypatch):
    monkeypatch.chdir(shared("cfg/alexeyab"))
    refused = {}
    for cfg in shared(f"cfg/{fork}").glob("*.cfg"):
        if graph := read_graph(cfg, report := Report()):
            values = (
                {param.name: torch.empty(param.shape, device="meta") for param in node.params} for node in graph.nodes
            )
            net = dn.Network(graph, values, Header(), None).to("meta").eval()
            outputs = net.layer_outputs(torch.empty(1, *graph.input_shape, device="meta"))
            assert [output.shape[1:] for output in outputs] == [node.shape for node in graph.nodes], cfg
        else:
            refused[cfg.stem] = report.stopping("loading")[0].message
    assert refused.keys() == FAULTY[fork].keys()
    assert all(FAULTY[fork][name] in message for name, message in refused.items())


FAULTY = {"alexeyab": {}, "pjreddie": {}}
REFUSED = {
    "yolov4-paspp-mcmot": "[deconvolutional] belongs to pjreddie's Darknet",
    "mobilenet_v1_yolov3": "--dialect hjimce",
    "yolov3-asff": "filters=258 does not fit",
    "yolov3-mobilenet-UAV": "activation=h_swish",
    "yolov4-tiny": "[route_lhalf]",
    "yolor_p6": "[implicit_add] belongs to YOLOR",
    "yolov3_576x320": "'$embedding_dim' is not a whole number",
    "yoeo-rev-6": "[seg]",
    "yolov3-quantize-hand": "[quantize_convolutional] is not a section",
    "complex_yolov4_tiny": "filters=30 does not fit",
    "yolov3-spp-matrix": "needs weights of shape",
}


def test_wild_cfgs_open_or_are_refused_for_their_fault():
    refused = {}
    for cfg in shared("cfg/wild").glob("*.cfg"):
        if read_graph(cfg, report := Report()) is None:
            refused[cfg.stem.rpartition("__")[2]] = report.stopping("loading")[0].message
    assert refused.keys() == REFUSED.keys()
    assert all(REFUSED[name] in message for name, message in refused.items())
