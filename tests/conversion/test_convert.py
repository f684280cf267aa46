"""`convert`: each format is run in its own runtime, and compared with what C computed."""

import cProfile
import json
import pickle
import runpy
import subprocess
import sys
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import cv2
import numpy as np
import pytest
import synth
import torch
from support import (
    PICTURES,
    ROOT,
    SPECS,
    TRAINED,
    noise,
    python,
    recorded,
    recording,
    shared,
    tolerates_warnings,
    trained,
    write,
)
from torch.export.passes import move_to_device_pass
from torch.nn.utils import prune

import darknet_py as dn
from darknet_py.base.machine import quietly_import
from darknet_py.conversion import tracing as traced
from darknet_py.media.resize import fitted

pytestmark = tolerates_warnings

SUFFIXES = [".onnx", ".pt2", ".py", ".safetensors", ".weights"]


def session(path):
    return quietly_import("onnxruntime").InferenceSession(path)


def lively(cfg):
    """Make a network whose batch norm and biases are not the identity."""
    net = dn.load(cfg, device="cpu")
    for name, tensor in net.state_dict().items():
        if not name.endswith("weight"):
            tensor += torch.rand_like(tensor) / 4
    return net


def passes_ruff(path):
    return subprocess.run([sys.executable, "-m", "ruff", "check", "--isolated", path]).returncode == 0


def opened(path, raw):
    """Open a converted file as its user would. The result takes pictures and any state, and gives a list of arrays."""
    if path.suffix == ".onnx":
        model = session(path)
        names = [given.name for given in model.get_inputs()]
        return lambda *inputs: model.run(None, dict(zip(names, inputs, strict=True)))
    if path.suffix == ".pt2":
        model = torch.export.load(path).module()
    elif path.suffix == ".py":
        model = runpy.run_path(path)["load"]()
    else:
        net, state = dn.load(*([path.with_suffix(".cfg")] if path.suffix == ".weights" else []), path, device="cpu"), {}

        def model(x, *_):  # a Network keeps its state in a dictionary
            received = net(x, state)
            return received if raw or not net.graph.heads else net.decode(received)

    @torch.no_grad()
    def run(*inputs):
        outputs = model(*map(torch.from_numpy, inputs))
        return [output.numpy() for output in ([outputs] if torch.is_tensor(outputs) else outputs)]

    return run


def through(suffix, net, frames, raw=False):
    """Convert a network, feed the file these (C, H, W) frames in turn, and return the outputs for each."""
    dn.convert(net, out=f"out{suffix}", raw=raw and suffix in (".onnx", ".pt2", ".py"))
    run, results = opened(Path(f"out{suffix}"), raw), []
    state = [np.zeros((1, *shape), np.float32) for node in net.graph.recurrent for shape in node.state_shapes]
    for frame in frames:
        results.append(run(np.ascontiguousarray(frame, np.float32).reshape(1, *net.graph.input_shape), *state))
        state = results[-1][len(results[-1]) - len(state) :]
    return results


def check_layers(suffix, name, appended=""):
    """Compare the network's last output with a recording in layers/ or sequences/."""
    cfg, weights, c = recording("sequences" if name in recorded("sequences") else "layers", name)
    net = dn.load(write(Path("in.cfg"), f"{cfg.read_text()}\n{appended}"), weights, device="cpu")
    last = max(node.index for node in net.graph.nodes if node.spec.names[0] not in ("cost", "contrastive"))
    for outputs, expected in zip(through(suffix, net, c["input"]), c[f"layer{last}"], strict=True):
        np.testing.assert_allclose(outputs[0].ravel(), expected, rtol=1e-4, atol=1e-4)
    return net


def check_head(suffix, name):
    """Compare boxes and scores with a recording in heads/.

    Those start at the head's input. So the picture is that input enlarged, and a [maxpool] shrinks it back.
    """
    cfg, _, c = recording("heads", name)
    graph, text = dn.load(cfg, device="cpu").graph, cfg.read_text()
    shape = graph.nodes[0].shape
    stride = graph.size[0] // shape.width
    front = f"[net]\nwidth={graph.size[0]}\nheight={graph.size[1]}\nchannels={shape.channels}\n"
    front += f"[maxpool]\nsize={stride}\nstride={stride}\npadding=0\n"
    net = dn.load(write(Path("in.cfg"), front + text[text.rindex("[") :]), device="cpu")
    picture = c["logits"][0].reshape(shape).repeat(stride, 1).repeat(stride, 2)
    [([boxes], [scores])] = through(suffix, net, [picture])
    if "boxes" in c:
        found, labels = np.nonzero(scores > 0.25)
        rows = np.column_stack([labels, scores[found, labels], boxes[found]])
        np.testing.assert_allclose(sorted(rows.tolist()), sorted(c["boxes"].tolist()), rtol=1e-3, atol=1e-4)
    else:
        for ours, theirs in zip((boxes, scores), v1_detections(c["output"].ravel()), strict=True):
            np.testing.assert_allclose(ours, theirs, rtol=1e-3, atol=1e-4)
    return net


def v1_detections(output, side=5, num=2, classes=4):
    """Decode C's output for heads/detection-v1 as its get_detection_detections does, since no boxes were recorded."""
    cells = side * side
    probabilities, confidences, coordinates = np.split(output, [cells * classes, cells * (classes + num)])
    (x, y, w, h), (row, column) = coordinates.reshape(-1, 4).T, np.divmod(np.arange(cells).repeat(num), side)
    boxes = np.column_stack([(x + column) / side, (y + row) / side, w**2, h**2])
    return boxes, confidences[:, None] * probabilities.reshape(cells, classes).repeat(num, 0)


def check_history(suffix):
    """Work it out by hand, because C has no recording: at inference it leaves the older frames 0."""
    net = dn.load(
        write(Path("in.cfg"), "[net]\nwidth=1\nheight=1\nchannels=1\n[history]\nhistory_size=2"), device="cpu"
    )
    assert [outputs[0].ravel().tolist() for outputs in through(suffix, net, [1, 2, 3])] == [[1, 0], [2, 1], [3, 2]]
    return net


# A section that is not listed is checked against the recording of its own name in layers/ or sequences/.
CHECKS = {
    "Gaussian_yolo": partial(check_head, name="gaussian-yolo"),
    "activation": partial(check_layers, name="activation-section"),
    "contrastive": partial(check_layers, name="activation-mish", appended="[contrastive]"),  # it only trains
    "conv_lstm": partial(check_layers, name="conv-lstm-peephole"),
    "convolutional": partial(check_layers, name="conv-batchnorm"),
    "cost": partial(check_layers, name="softmax"),
    "detection": partial(check_head, name="detection-v1"),
    "history": check_history,
    "local_avgpool": partial(check_layers, name="local-avgpool"),
    "maxpool": partial(check_layers, name="maxpool-2x2-odd"),
    "region": partial(check_head, name="region-v2"),
    "route": partial(check_layers, name="route-groups"),
    "scale_channels": partial(check_layers, name="scale-channels"),
    "shortcut": partial(check_layers, name="shortcut-per-channel-relu"),
    "softmax": partial(check_layers, name="softmax-groups-temperature"),
    "yolo": partial(check_head, name="yolo-v4"),
}


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("spec", SPECS, ids=lambda spec: spec.names[0])
def test_every_section_converts(spec, suffix):
    name = spec.names[0]
    net = CHECKS.get(name, partial(check_layers, name=name))(suffix)
    assert spec in {type(node.spec) for node in net.graph.nodes}
    if suffix == ".py":
        assert passes_ruff("out.py")
    if suffix == ".onnx":
        assert b"Scatter" not in Path("out.onnx").read_bytes()


@pytest.mark.slow
@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("name", sorted({path.stem for path in (ROOT / "cfg").glob("*.cfg")} - {"yolo-fastest-1.1"}))
def test_every_bundled_cfg_converts(name, suffix):
    c = np.load(shared(f"reference/zoo/{'pjreddie' if name.startswith('yolov1') else 'alexeyab'}/{name}.npz"))
    if name == "yolo9000":
        Path("data").symlink_to(shared("cfg/alexeyab/data"))
    synth.write_weights(c["recipe"], "in.weights")
    channels, height, width = map(int, c["input_shape"])
    net = dn.load(name, "in.weights", device="cpu", size=(width, height))
    [outputs] = through(suffix, net, [synth.picture(channels, height, width)], raw=True)
    for index, output in zip(net.graph.outputs, outputs, strict=True):
        assert output.size == c["sizes"][index]
        samples = output.ravel()[synth.positions(index, output.size)]
        assert np.abs(samples - c["samples"][index]).max() <= 1e-3 * c["rms"][index], f"layer {index}"
    for file in [Path("in.weights"), *Path().glob("out.*")]:  # they are large, and pytest keeps its folders
        file.unlink()


@pytest.mark.slow
@pytest.mark.parametrize("suffix", SUFFIXES)
def test_the_bundled_yolo_fastest_converts(suffix):
    """C's layers are not recorded for this cfg, but its detections with the real weights are."""
    net = dn.load("yolo-fastest-1.1", trained("yolo-fastest")[1], device="cpu")
    x = fitted(cv2.imread(shared("images/dog.jpg")), net.size, "stretch").transpose(2, 0, 1)
    [([boxes], [scores])] = through(suffix, net, [x])
    objects = json.loads(shared("reference/trained/yolo-fastest.json").read_text())[0]["objects"]
    assert objects
    for it in objects:
        row = np.abs(boxes - list(it["relative_coordinates"].values())).max(1).argmin()
        theirs = [it["confidence"], *it["relative_coordinates"].values()]
        np.testing.assert_allclose([scores[row, it["class_id"]], *boxes[row]], theirs, rtol=0, atol=1e-3)


@pytest.mark.parametrize("suffix", [".onnx", ".pt2"])
def test_a_dynamic_export_is_right_at_other_sizes(suffix):
    """The cfg has each of yolov3-tiny's kinds of layer once."""
    head = "[convolutional] filters=6 size=1 activation=linear [yolo] classes=1 num=1 anchors=9,7"
    text = f"""[net] width=96 height=96 channels=3 [convolutional] filters=4 size=3 pad=1 batch_normalize=1
        activation=leaky [maxpool] size=2 stride=2 [maxpool] size=2 stride=1 {head} [route] layers=2 [upsample] stride=2
        [route] layers=-1,0 {head}"""
    net = lively(write(Path("in.cfg"), "\n".join(text.split())))
    dn.convert(net, out=f"out{suffix}", dynamic_batch=True, dynamic_size=True)
    run = (traced.onnx_runner if suffix == ".onnx" else traced.pt2_runner)(Path(f"out{suffix}"))
    for batch, width, height in [(1, 160, 64), (2, 64, 128)]:
        x = torch.rand(batch, 3, height, width)
        for theirs, ours in zip(run(x.numpy()), net.decode(net(x), (width, height)), strict=True):
            np.testing.assert_allclose(theirs, ours.detach(), atol=1e-5)


def test_onnx_options(model, cli):
    cli("convert", *model, "a.onnx", "--raw", "--precision", "fp16", "--opset", 20, "--size", "64x32")
    [images], [head] = session("a.onnx").get_inputs(), session("a.onnx").get_outputs()
    assert (images.name, images.shape, images.type) == ("images", [1, 3, 32, 64], "tensor(float)")
    assert (head.name, head.shape) == ("head0", [1, 14, 4, 8])
    assert str(ROOT).encode() not in Path("a.onnx").read_bytes()


@pytest.mark.parametrize("twin", ["yolov4-tiny", "yolov4-tiny.letterbox"])
def test_the_onnx_example_gets_cs_boxes(twin):
    dn.convert(*trained("yolov4-tiny"), out="a.onnx", letterbox=twin.endswith("letterbox"))
    detect, model = runpy.run_path(ROOT / "examples" / "onnx_detect.py")["detect"], session("a.onnx")
    for name, entry in zip(PICTURES, json.loads(shared(f"reference/trained/{twin}.json").read_text()), strict=True):
        ours = [[label, *rest] for label, _, *rest in detect(model, cv2.imread(shared(f"images/{name}.jpg")), 0.1)]
        theirs = [[it["class_id"], it["confidence"], *it["relative_coordinates"].values()] for it in entry["objects"]]
        np.testing.assert_allclose(sorted(ours), sorted(theirs), atol=1e-3)


def test_other_runtimes_take_the_onnx_file():
    dn.convert(*trained("yolov4-tiny"), out="a.onnx")
    x = fitted(cv2.imread(shared("images/dog.jpg")), (416, 416), "stretch").transpose(2, 0, 1)[None].copy()
    opencv = cv2.dnn.readNetFromONNX("a.onnx")
    opencv.setInput(x)
    openvino = quietly_import("openvino").Core().compile_model("a.onnx", "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    for scores in (opencv.forward("scores"), openvino(x)["scores"]):
        assert scores[0, :, 16].max() == pytest.approx(0.837264, abs=1e-3)


@pytest.mark.parametrize("name", TRAINED)
def test_safetensors_and_back_is_the_same_file(name, cli):
    cfg, weights = trained(name)
    cli("convert", cfg, weights, "a.safetensors")
    cli("convert", "a.safetensors", "back.weights")
    assert Path("back.weights").read_bytes() == weights.read_bytes()
    assert Path("back.cfg").read_text().split() == cfg.read_text().split()


def test_the_names_in_a_safetensors_file_outlast_load_and_a_pickle(model):
    dn.convert(*model, out="a.safetensors", names=["cat", "dog"])
    net = pickle.loads(pickle.dumps(dn.load("a.safetensors", device="cpu")))
    dn.convert(net, out="b.safetensors")
    assert [dn.Detector(each, engine="torch").names for each in (net, "b.safetensors")] == [["cat", "dog"]] * 2


def test_a_network_that_torch_has_pruned_is_written_as_it_runs(model):
    net = dn.load(*model, device="cpu")
    prune.l1_unstructured(net.layers[0].conv, "weight", 0.5)
    dn.convert(net, out="a.py")
    assert (runpy.run_path("a.py")["load"]().conv0.weight == 0).float().mean() == 0.5


def test_a_module_is_written_under_a_profiler(model):
    result = cProfile.Profile().runcall(dn.convert, *model, out="a.py")
    assert result.difference < 1e-5


def test_one_safetensors_file_stands_for_both(model, cli):
    dn.convert(*model, out="a.safetensors", names=["cat", "dog"])
    cv2.imwrite("a.png", noise())
    assert (
        cli("detect", "a.safetensors", "a.png").stdout
        == cli("detect", *model, "a.png", "--names", write(Path("n.txt"), "cat\ndog")).stdout
    )
    assert "seen: 640" in cli("info", "a.safetensors").stdout
    assert cli("check", "a.safetensors").stdout == "no problems found\n"
    write(Path("cut.safetensors"), Path("a.safetensors").read_bytes()[:-9])
    assert "cut short" in cli("info", "cut.safetensors", status=1).stderr


def test_partial_gives_cs_backbone(cli):
    cli("convert", *trained("yolo-fastest"), "a.conv.109", "--layers", 109)
    assert (
        Path("a.conv.109").read_bytes()[20:]
        == shared("models/yolo-fastest/yolo-fastest-1.1.conv.109").read_bytes()[20:]
    )


def test_the_standalone_module_needs_nothing_of_ours_and_keeps_names_as_data(model):
    names = ['"""; raise SystemExit(9) #', "a\\' {0}"]
    dn.convert(*model, out="it's {mine}.py", names=names)
    code = """
import runpy, sys, torch
module = runpy.run_path(sys.argv[1])
print(module["NAMES"], "darknet_py" in sys.modules, module["load"]()(torch.rand(2, 3, 40, 64))[0].shape)
"""
    assert python(code, "it's {mine}.py").stdout == f"{names} False torch.Size([2, 80, 4])\n"
    assert passes_ruff("it's {mine}.py")
    assert "return boxes, scores\n\n\ndef load" in Path("it's {mine}.py").read_text()  # values are named


def test_nothing_is_lost(model, cli):
    before = model[1].read_bytes()
    assert "is an input" in cli("convert", *model, model[1], "--force", status=1).stderr
    cli("convert", *model, "a.safetensors")
    write(Path("b.cfg"), "mine")
    assert "--force" in cli("convert", "a.safetensors", "b.weights", status=1).stderr
    assert (Path("b.cfg").read_text(), Path("b.weights").exists()) == ("mine", False)
    cli("convert", "a.safetensors", "b.weights", "--force")
    cli("convert", "a.safetensors", "b.weights")
    assert Path("b.weights").read_bytes() == model[1].read_bytes() == before


def test_a_wrong_result_leaves_no_file(model, monkeypatch, tmp_path):
    real = traced.pt2_runner
    monkeypatch.setattr(traced, "pt2_runner", lambda path: lambda x: [part * 1.01 for part in real(path)(x)])
    with pytest.raises(dn.DarknetError, match="differs from the network"):
        dn.convert(*model, out="a.pt2")
    assert set(tmp_path.iterdir()) == set(model)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["a.tflite"], "suffix picks"),
        (["a.safetensors", "--raw"], "--raw does not apply"),
        (["a.onnx"], "pip install onnxscript"),
    ],
)
def test_what_cannot_be_done_is_said(arguments, message, model, cli, monkeypatch):
    monkeypatch.setattr("darknet_py.base.machine.find_spec", lambda name: name != "onnxscript" and find_spec(name))
    assert message in cli("convert", *model, *arguments, status=1).stderr


def test_a_safetensors_file_keeps_the_letterbox(model):
    dn.convert(*model, out="a.safetensors", letterbox=True)
    found, expected = dn.Detector("a.safetensors")(noise()), dn.Detector(*model, letterbox=True)(noise())
    np.testing.assert_allclose(found.xyxy, expected.xyxy, atol=1e-3)
    with pytest.raises(dn.DarknetError, match=r"^letterbox does not apply"):
        dn.convert(*model, out="a.weights", letterbox=True)


def test_opset_17_takes_a_route_with_groups_and_a_refused_export_is_one_line(model, cli, monkeypatch):
    write(model[0], model[0].read_text().replace("[yolo]", "[route]\nlayers=-1,-1\ngroups=2\ngroup_id=1\n[yolo]"))
    cli("convert", *model, "a.onnx", "--opset", 17)
    assert quietly_import("onnx").load("a.onnx").opset_import[0].version == 17
    monkeypatch.setattr("onnx.save", lambda model, path, *_: path.write_bytes(b"no model"))
    assert "ONNX Runtime refuses" in cli("convert", *model, "b.onnx", status=1).stderr


def test_stored_names_are_never_taken_for_a_path(model):
    dn.convert(*model, out="a.safetensors", names=["a", "b"])
    content = Path("a.safetensors").read_bytes().replace(rb"[\"a\", \"b\"]", rb"\"some.names\"")
    write(Path("some.names"), "cat\ndog")
    with pytest.raises(dn.DarknetError, match="its class names are not a list"):
        dn.Detector(write(Path("a.safetensors"), content))


def test_a_pt2_moves_to_another_device_as_the_manual_shows(model):
    dn.convert(*model, out="a.pt2")
    moved = move_to_device_pass(torch.export.load("a.pt2"), "meta").module()
    assert [part.is_meta for part in moved(torch.zeros(1, 3, 32, 32, device="meta"))] == [True, True]
