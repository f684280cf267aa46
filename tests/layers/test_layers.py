"""Each section against what C computed, and through the checks that every registered section gets."""

import weakref

import numpy as np
import pytest
import torch
from support import RECORDINGS, ROOT, SPECS, example_cfg, recorded, recording, tolerates_warnings, write

import darknet_py as dn
from darknet_py.engines.pytorch import TorchEngine
from darknet_py.engines.spec import InferenceOptions
from darknet_py.layers.backends import computing_in
from darknet_py.media.resize import fitted

LAYERS = recorded("layers")


@tolerates_warnings
@pytest.mark.parametrize("name", [name for name in LAYERS if name != "conv-xnor"])
def test_layers_match_c(name, device):
    cfg, weights, c = recording("layers", name)
    net = dn.load(cfg, weights, device=device)
    x = torch.from_numpy(c["input"]).to(device)
    with torch.no_grad():
        outputs = net.layer_outputs(torch.cat([x.flip(3), x]))
        fused = TorchEngine(net, x.device, InferenceOptions(), compiled=False).forward(x)
    assert len(outputs) == len(c["shapes"])
    for node, output in zip(net.graph.nodes, outputs, strict=True):
        assert output.shape[1:] == node.shape
        if node.spec.names[0] != "cost":  # C writes nothing there
            np.testing.assert_allclose(output[1].flatten().cpu(), c[f"layer{node.index}"][0], rtol=1e-4, atol=1e-4)
    for index, output in zip(net.graph.outputs, fused, strict=True):
        expected = c[f"layer{index}"][0] if index >= 0 else c["input"].ravel()
        np.testing.assert_allclose(output.flatten().cpu(), expected, rtol=1e-4, atol=1e-4)


def test_xnor_matches_c():
    files = (ROOT / "tests" / "stored" / name for name in ("xnor.cfg", "xnor.weights"))
    assert dn.verify(*files, against=ROOT / "tests" / "stored" / "xnor-plain-v1.npz").verdict == "equal"


def test_the_xnor_recording_is_of_weights_packed_for_a_gpu():
    """It was made through the library with gpu_index left at 0, so C inverted the bits (binary_align_weights)."""
    cfg, weights, c = recording("layers", "conv-xnor")
    net = dn.load(cfg, weights, device="cpu").requires_grad_(False)
    weight, bias = net.layers[0].folded()

    def agreement(output):
        linear = output.where(output > 0, 10 * output).view(8, -1)
        return (linear - bias[:, None]) / weight.abs().mean((1, 2, 3))[:, None]

    ours, theirs = agreement(net(torch.from_numpy(c["input"]))[0]), agreement(torch.from_numpy(c["layer0"]))
    assert theirs.max() < -32  # which no sum of 32 signs can be
    torch.testing.assert_close(theirs, -ours - 64, rtol=0, atol=1e-3)


def test_an_xnor_layer_that_c_cannot_run_is_refused(tmp_path):
    with pytest.raises(dn.DarknetError, match="multiple of 32"):
        dn.load(write(tmp_path / "a.cfg", "[net]\nwidth=4\nheight=4\nchannels=16\n[conv]\nxnor=1"))


@tolerates_warnings
@pytest.mark.parametrize("name", LAYERS)
def test_weights_are_saved_as_they_were_loaded(name, tmp_path):
    cfg, weights, _ = recording("layers", name)
    dn.load(cfg, weights).save_weights("saved.weights")
    assert (tmp_path / "saved.weights").read_bytes() == weights.read_bytes()


@pytest.mark.parametrize("spec", SPECS, ids=lambda spec: spec.names[0])
def test_every_section_runs_saves_and_has_the_shape_it_states(spec, tmp_path):
    cfg = example_cfg(spec, tmp_path)
    net, x = dn.load(cfg, device="cpu"), torch.rand(2, 4, 8, 12)
    assert type(net.graph.nodes[-1].spec) is spec
    net.save_weights("example.weights")
    again = dn.load(cfg, "example.weights", device="cpu")
    for node, first, second in zip(net.graph.nodes, net.layer_outputs(x), again.layer_outputs(x), strict=True):
        assert first.shape == (2, *node.shape)
        assert torch.equal(first, second)


@pytest.mark.parametrize("remap_scale", [0, 1000])
def test_resizing_matches_c(remap_scale, monkeypatch):
    monkeypatch.setattr("darknet_py.media.resize._REMAP_SCALE", remap_scale)
    c = np.load(RECORDINGS / "resize.npz")
    cases = [name.removeprefix("input") for name in c if name.startswith("input")]
    assert cases
    for case in cases:
        pixels = np.ascontiguousarray(c[f"input{case}"][::-1].transpose(1, 2, 0))
        for fit in ("stretch", "letterbox"):
            expected = c[f"{fit}{case}"].transpose(1, 2, 0)
            np.testing.assert_allclose(fitted(pixels, expected.shape[1::-1], fit), expected, rtol=0, atol=1e-5)


def test_an_activation_is_freed_after_its_last_reader(tmp_path):
    layers = "[conv]\n" * 4 + "[shortcut]\nfrom=0\n[conv]\n"
    net = dn.load(write(tmp_path / "a.cfg", f"[net]\nwidth=4\nheight=4\nchannels=1\n{layers}"), device="cpu")
    made, alive = [], []
    for layer in net.layers:
        layer.register_forward_pre_hook(lambda *_: alive.append([i for i, ref in enumerate(made) if ref() is not None]))
        layer.register_forward_hook(lambda _, __, output: made.append(weakref.ref(output)))
    with torch.no_grad():
        net(torch.rand(1, 1, 4, 4))
    assert alive == [[], [0], [0, 1], [0, 2], [0, 3], [4]]


@pytest.mark.parametrize("users", ["highest", "high", "medium"])
def test_tf32_and_bf16_are_off_inside_our_calls_alone(users, model):
    def settings():
        newer = torch.backends.mkldnn.conv.fp32_precision, torch.backends.mkldnn.matmul.fp32_precision
        return torch.backends.cuda.matmul.allow_tf32, torch.get_float32_matmul_precision(), *newer

    net, inside = dn.load(*model, device="cpu"), []
    net.layers[0].register_forward_hook(lambda *_: inside.append(settings()))
    torch.set_float32_matmul_precision(users)
    try:
        before = settings()
        with computing_in("fp32", torch.device("cpu")):  # as in training, where the calls nest
            net(torch.rand(1, 3, 32, 32))
            inside.append(settings())
        net(torch.rand(1, 3, 32, 32))
        assert settings() == before
    finally:
        torch.set_float32_matmul_precision("highest")
    assert inside == [(False, "highest", "ieee", "ieee")] * 3
