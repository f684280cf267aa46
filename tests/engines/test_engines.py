import importlib.metadata
import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from engine_names import USUAL_ENGINES
from support import (
    DEMO,
    SPECS,
    assert_same,
    example_cfg,
    noise,
    python,
    shapes,
    skip_if_a_gpu_emulates,
    tolerates_warnings,
    write,
)

import darknet_py as dn
from darknet_py.engines.choice import ENGINES
from darknet_py.engines.onnxruntime import OnnxRuntime
from darknet_py.engines.openvino import OpenVino


@pytest.mark.parametrize("engine", USUAL_ENGINES)
def test_a_detector_is_safe_to_share_between_threads(engine):
    detector, pictures = dn.Detector(*DEMO[:2], engine=engine, device="cpu"), shapes(8) * 6
    with ThreadPoolExecutor(4) as pool:
        for picture, found in zip(pictures, pool.map(detector, pictures), strict=True):
            assert_same(found, detector(picture))


@tolerates_warnings
@pytest.mark.parametrize(
    ("engine", "precision"), [(name, precision) for name in USUAL_ENGINES for precision in ENGINES[name].precisions[1:]]
)
def test_lower_precisions_find_the_same_shapes(engine, precision, device):
    if device not in ENGINES[engine].devices or (precision == "tf32" and device != "cuda"):
        pytest.skip(f"{engine} does not run on {device} in {precision}")
    skip_if_a_gpu_emulates(precision, device)
    if (engine, precision) == ("openvino", "bf16") and not OpenVino().has_bf16():
        pytest.skip("needs a processor with bf16 instructions")
    options = {"calibrate": shapes(20) if precision == "int8" else None, "device": device}
    found = dn.Detector(*DEMO[:2], engine=engine, precision=precision, thresh=0.5, **options)(DEMO[2])
    expected = dn.Detector(*DEMO[:2], engine="torch", device="cpu", thresh=0.5)(DEMO[2])
    assert_same(found, expected, score=0.1, pixels=15)
    assert not np.allclose(found.xyxy, expected.xyxy, rtol=0, atol=1e-3)


def test_convert_writes_int8_which_runs_with_no_more_calibration():
    result = dn.convert(*DEMO[:2], out="a.onnx", precision="int8", calibrate=shapes(10))
    assert 1e-4 < result.difference < 0.2
    assert Path("a.onnx").stat().st_size < DEMO[1].stat().st_size / 2
    assert len(dn.Detector("a.onnx", precision="int8", thresh=0.5)(DEMO[2])) == 3
    with pytest.raises(dn.DarknetError, match="runs in int8, the precision that it was written in"):
        dn.Detector("a.onnx", precision="fp16")
    with pytest.raises(dn.DarknetError, match="leave out calibrate"):
        dn.Detector("a.onnx", precision="int8", calibrate=shapes(1))


@pytest.mark.skipif(sys.platform == "win32", reason="needs fork")
@pytest.mark.parametrize("engine", ["openvino", "onnxruntime"])
def test_a_runtime_survives_a_fork_in_the_middle_of_another_threads_call(engine):
    code = """
import os, signal, sys, threading, time
import cv2, darknet_py
detector, picture = darknet_py.Detector(*sys.argv[1:3], engine=sys.argv[4]), cv2.imread(sys.argv[3])
def keep_busy():
    while True:
        detector(picture)
detector(picture)
threading.Thread(target=keep_busy, daemon=True).start()
for _ in range(10):
    time.sleep(0.003)
    if not (child := os.fork()):
        signal.alarm(20)
        os._exit(len(detector(picture)))
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), end="", flush=True)
os._exit(0)
"""
    dn.Detector(*DEMO[:2], engine=engine)  # so that the other process finds it built
    assert python(code, *DEMO, engine).stdout == "3" * 10


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"precision": "int8"}, "give calibrate a folder"),
        ({"precision": "int8", "engine": "torch", "calibrate": [noise()]}, "needs the engine"),
        ({"precision": "fp16", "engine": "onnxruntime"}, "has no fp16"),
        ({"precision": "tf32", "device": "cpu"}, "tf32 is for CUDA"),
        ({"precision": "fp8"}, "no precision 'fp8'"),
        ({"engine": "openvino"}, "pip install openvino"),
    ],
)
def test_what_is_not_available_says_why(options, message, model, monkeypatch):
    monkeypatch.setattr("darknet_py.base.machine.find_spec", lambda name: name != "openvino" and find_spec(name))
    with pytest.raises(dn.DarknetError, match=message):
        dn.Detector(*model, **options)


@tolerates_warnings
def test_without_native_auto_takes_what_is_installed(model, monkeypatch):
    assert dn.Detector(*model, device="cpu").engine == "native"
    monkeypatch.setitem(sys.modules, "llvmlite.binding", None)
    for missing, expected in [((), "openvino"), (("openvino",), "onnxruntime"), (("onnx",), "torch")]:
        monkeypatch.setattr(
            "darknet_py.base.machine.find_spec", lambda name, missing=missing: name not in missing and find_spec(name)
        )
        detector = dn.Detector(*model, device="cpu")
        assert detector.engine == expected
        assert len(detector(noise()))


@pytest.mark.parametrize("runtime", [OnnxRuntime, OpenVino])
def test_a_wrong_build_is_refused_and_not_cached(runtime, model, monkeypatch):
    def build_with_a_wrong_bias(self, file, *options):
        proto = onnx.load_from_string(file)
        bias = [each for each in proto.graph.initializer if len(each.dims) == 1][-1]
        bias.raw_data = (onnx.numpy_helper.to_array(bias) + np.float32(0.02)).tobytes()
        return build(self, proto.SerializeToString(), *options)

    build = runtime.build
    monkeypatch.setattr(runtime, "build", build_with_a_wrong_bias)
    monkeypatch.setenv("DARKNET_PY_CACHE", "cache")
    for _ in range(2):
        with pytest.raises(dn.DarknetError, match="other numbers than torch"):
            dn.Detector(*model, engine=runtime.name)


@tolerates_warnings
def test_auto_takes_torch_if_nothing_can_be_compiled_or_exported(model, monkeypatch):
    monkeypatch.setitem(sys.modules, "llvmlite.binding", None)
    monkeypatch.delattr(torch.onnx, "export")
    monkeypatch.setenv("DARKNET_PY_CACHE", "cache")
    assert dn.Detector(*model, device="cpu").engine == "torch"


def test_a_cached_model_starts_without_torch_or_telemetry(model):
    dn.Detector(*model, engine="openvino")
    code = """
import sys, numpy, darknet_py
detector = darknet_py.Detector(*sys.argv[1:], engine="openvino")
detector(numpy.zeros((9, 9), "uint8"))
print(detector.engine, [name for name in ("torch", "openvino_telemetry") if sys.modules.get(name)])
"""
    assert python(code, *model).stdout == "openvino []\n"


@pytest.mark.parametrize("engine", ["onnxruntime", "openvino"])
def test_the_cache_follows_the_content_and_survives_damage(engine, model, monkeypatch):
    def detect(engine=engine):
        return dn.Detector(*model, engine=engine, device="cpu")(noise())

    monkeypatch.setenv("DARKNET_PY_CACHE", "cache")
    detect("torch")
    before = set(Path("cache").glob("built/*"))  # whatever the resize needs
    expected = detect()
    [entry] = set(Path("cache/built").iterdir()) - before
    content = entry.read_bytes()
    for damaged in (content[:100], content[:2000] + bytes(500) + content[2500:]):
        write(entry, damaged)
        assert_same(detect(), expected)
    stat, net = model[1].stat(), dn.load(*model)
    net.layers[1].bias.data += 0.5
    net.save_weights(model[1])
    os.utime(model[1], ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert_same(detect(), detect("torch"))
    monkeypatch.setenv("DARKNET_PY_CACHE", str(entry / "unwritable"))
    assert_same(detect(), detect("torch"))


def test_bf16_in_openvino_is_real_or_refused():
    if OpenVino().has_bf16():
        assert len(dn.Detector(*DEMO[:2], engine="openvino", precision="bf16", device="cpu")(DEMO[2])) == 3
    else:
        with pytest.raises(dn.DarknetError, match="no bf16 instructions"):
            dn.Detector(*DEMO[:2], engine="openvino", precision="bf16")


@pytest.mark.parametrize("letterbox", [False, True])
@pytest.mark.parametrize("nms_kind", ["default", "greedynms"])
def test_batches_on_a_device_match_single_pictures_on_the_host(letterbox, nms_kind, model, device):
    write(model[0], f"{model[0].read_text()}nms_kind={nms_kind}")
    host, other = (
        dn.Detector(*model, engine="torch", device=on, letterbox=letterbox, nms=0.1) for on in ("cpu", device)
    )
    pictures = [noise(seed=seed) for seed in range(9)] + [noise(240, 50), noise(9, 70), noise()]
    for picture, found in zip(pictures, other.stream(pictures, batch=3), strict=True):
        assert_same(found, host(picture))


@pytest.mark.parametrize("spec", SPECS, ids=lambda spec: spec.names[0])
def test_every_section_is_one_graph_and_stays_on_its_device(spec, tmp_path):
    net, x = dn.load(example_cfg(spec, tmp_path), device="cpu"), torch.rand(2, 4, 8, 12)
    torch.compiler.reset()
    torch.testing.assert_close(torch.compile(net, fullgraph=True, backend="eager")(x), net(x))
    # A tensor on the meta device mixes with no other and has no values, so neither a stray tensor nor a wait passes.
    outputs = net.to("meta").train()(x.to("meta"))
    assert all(output.is_meta for output in outputs)
    if net.graph.box_heads:
        assert net.loss(outputs, torch.tensor([[1, 0, 0.5, 0.5, 0.2, 0.2]])).is_meta
        assert all(part.is_meta for part in net.decode(outputs))


@pytest.mark.long
def test_the_compile_engine(model, device, request):
    if request.node.callspec.params["device"] == "simulated":
        pytest.skip("torch compiles nothing under the simulation's dispatch mode")
    detector = dn.Detector(*model, engine="compile", device=device)
    for seed in range(3):
        assert_same(detector(noise(seed=seed)), dn.Detector(*model, engine="torch", device="cpu")(noise(seed=seed)))


def test_bench(model, cli):
    text = cli("bench", model[0], "--seconds", 0, "--json", "out.json", "--device", "cpu").stdout
    rows = {(row["engine"], row["precision"]): row for row in json.loads(Path("out.json").read_text())}
    for engine in USUAL_ENGINES:
        assert rows[engine, "fp32"]["error"] < 1e-5
        assert rows[engine, "fp32"]["pictures_per_s"] > 0
    assert "--calibrate" in rows["openvino", "int8"]["unavailable"]
    assert len(text.splitlines()) == len(rows) + 1


def test_onnxruntime_may_come_from_a_distribution_of_another_name(model, monkeypatch):
    real = importlib.metadata.distribution
    monkeypatch.setattr(importlib.metadata, "distribution", lambda name: real(name.replace("onnxruntime", "absent")))
    assert dn.Detector(*model, engine="onnxruntime").engine == "onnxruntime"


def test_a_changed_network_passes_the_device_check_and_runs_as_changed(model, device):
    net = dn.load(*model, device="cpu")
    before = dn.Detector(net, engine="torch")(noise())
    net.layers[1].register_forward_hook(lambda layer, inputs, output: output + 1)
    found = dn.Detector(net, device=device)(noise())
    assert found.score.max() > before.score.max()
    assert_same(found, dn.Detector(net, device="cpu")(noise()))
