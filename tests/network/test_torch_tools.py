"""Tools that were written for any PyTorch model do their real work on a network."""

import copy
import pickle
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from support import DEMO, ROOT, SPECS, example_cfg, write
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.optim.swa_utils import update_bn

import darknet_py as dn

TINY, SIZE = ROOT / "cfg" / "yolov4-tiny.cfg", (64, 64)


@pytest.fixture(scope="module")
def trained_tiny():
    """Random weights, with statistics that keep the values alive through all the layers."""
    torch.manual_seed(0)
    net = dn.load(TINY, device="cpu", size=SIZE)
    update_bn([torch.rand(8, 3, *SIZE)], net)
    return net


@pytest.fixture
def net(trained_tiny):
    return copy.deepcopy(trained_tiny)


@pytest.fixture
def x():
    return torch.rand(2, 3, *SIZE)


@pytest.fixture
def demo():
    return dn.load(*DEMO[:2], device="cpu")


def modules_of(net, kind):
    return [module for module in net.modules() if isinstance(module, kind)]


def saved_and_loaded(net):
    net.save_weights("saved.weights")
    return dn.load(TINY, "saved.weights", device="cpu", size=SIZE)


def assert_detector_runs_it(net):
    """The best box of a Detector is the one that calling the network gives, for a picture of the network's size."""
    picture = np.random.default_rng(0).integers(0, 256, (*SIZE, 3), np.uint8)
    with torch.no_grad():
        _, scores = net.decode(net(torch.from_numpy(picture).flip(2).permute(2, 0, 1)[None] / 255))
    found = dn.Detector(net, thresh=0.9 * float(scores.max()))(picture)
    assert found.score[0] == pytest.approx(float(scores.max()), abs=1e-4)


def test_hooks_count_the_work_that_darknet_prints(x):
    """C prints 6.910 BFLOPS for yolov4-tiny at 416x416, of which its three [maxpool] layers are 0.002."""
    net, called, products = dn.load(TINY, device="cpu", size=SIZE), Counter(), []
    for module in net.modules():
        module.register_forward_hook(lambda module, *_: called.update([type(module)]))
    for conv in modules_of(net, nn.Conv2d):
        conv.register_forward_hook(lambda conv, _, y: products.append(conv.weight.numel() * y[0, 0].numel()))
    net(x)
    kinds = nn.Conv2d, nn.BatchNorm2d, nn.LeakyReLU, nn.MaxPool2d, nn.Upsample
    assert [called[kind] for kind in kinds] == [21, 19, 19, 3, 1]
    assert 2 * sum(products) * (416 / 64) ** 2 == pytest.approx(6.908e9, abs=1e6)


def test_freezing_all_but_batch_norm_leaves_that_to_train(net, x):
    net.requires_grad_(False)
    for norm in modules_of(net, nn.BatchNorm2d):
        norm.requires_grad_(True)
    net.loss(net.train()(x), torch.tensor([[0, 1, 0.5, 0.5, 0.4, 0.4]])).backward()
    learned = Counter(name.split(".")[2] for name, tensor in net.named_parameters() if tensor.grad is not None)
    assert learned == {"scale": 19, "bias": 19}


def test_update_bn_measures_the_statistics(net):
    batches = [2 * torch.rand(2, 3, *SIZE), torch.rand(2, 3, *SIZE)]
    update_bn(batches, net)
    convolved = [nn.functional.conv2d(batch, net.layers[0].weight, stride=2, padding=1) for batch in batches]
    torch.testing.assert_close(net.layers[0].mean, torch.cat(convolved).mean((0, 2, 3)))
    torch.testing.assert_close(net.layers[0].variance, sum(y.var((0, 2, 3)) for y in convolved) / 2)


def test_update_bn_measures_those_of_cross_mini_batch_norm_too(tmp_path):
    net = dn.load(write(tmp_path / "a.cfg", "[net]\nwidth=1\nheight=1\nchannels=1\n[conv]\ncbn=1"), device="cpu")
    nn.init.ones_(net.layers[0].weight)
    update_bn([torch.full((2, 1, 1, 1), 1.0), torch.full((2, 1, 1, 1), 5.0)], net)
    assert net.layers[0].mean.item() == 3


def test_sync_batch_norm_takes_over_and_the_network_still_saves(net, x):
    expected, keys = net(x), list(net.state_dict())
    synced = nn.SyncBatchNorm.convert_sync_batchnorm(net)
    assert (len(modules_of(synced, nn.SyncBatchNorm)), modules_of(synced, nn.BatchNorm2d)) == (19, [])
    assert list(synced.state_dict()) == keys
    synced.load_state_dict(synced.state_dict())
    torch.testing.assert_close(saved_and_loaded(synced)(x), expected, rtol=0, atol=0)
    assert_detector_runs_it(synced)


def test_fx_traces_down_to_the_convolutions(net, x):
    traced = torch.fx.symbolic_trace(net)
    called = [traced.get_submodule(node.target) for node in traced.graph.nodes if node.op == "call_module"]
    assert sum(type(module) is nn.Conv2d for module in called) == 21
    torch.testing.assert_close(traced(x), net(x), rtol=0, atol=0)


@pytest.mark.parametrize("spec", SPECS, ids=lambda spec: spec.names[0])
def test_fx_traces_every_section(spec, tmp_path):
    net, x = dn.load(example_cfg(spec, tmp_path), device="cpu"), torch.rand(2, 4, 8, 12)
    traced = torch.fx.symbolic_trace(net, concrete_args={"state": None})
    torch.testing.assert_close(traced(x), net(x), rtol=0, atol=0)


def test_pruning_masks_reach_the_detector_and_the_file(net, x):
    for conv in modules_of(net, nn.Conv2d)[:8]:
        prune.l1_unstructured(conv, "weight", 0.5)
    assert_detector_runs_it(net)
    net(x)[0].sum().backward()
    torch.optim.SGD(net.parameters(), lr=1e-4).step()  # after which each `weight` is stale until the next call
    again = saved_and_loaded(net)
    assert (again.layers[0].weight == 0).float().mean() == 0.5
    torch.testing.assert_close(again(x), net(x), rtol=0, atol=0)


@pytest.mark.parametrize("name", ["weight", "scale"])
def test_a_layer_is_pruned_under_darknets_name_for_its_tensor(net, x, name):
    layer, keys = net.layers[0], list(net.state_dict())
    prune.l1_unstructured(layer, name, 0.5)
    assert_detector_runs_it(net)
    net(x)[0].sum().backward()
    assert getattr(layer, f"{name}_orig").grad.any()
    assert (getattr(saved_and_loaded(net).layers[0], name) == 0).float().mean() == 0.5
    prune.remove(layer, name)
    assert list(net.state_dict()) == keys
    assert (net.get_parameter(f"layers.0.{name}") == 0).float().mean() == 0.5


def test_torch_export_takes_the_network_itself(model):
    net, x = dn.load(*model, device="cpu"), torch.rand(1, 3, 32, 32)
    torch.testing.assert_close(torch.export.export(net, (x,)).module()(x), net(x))


def test_a_parametrised_weight_is_saved_as_it_is_computed(net, x):
    parametrizations.spectral_norm(net.layers[0].conv).eval()
    torch.testing.assert_close(saved_and_loaded(net)(x), net(x), rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:.*(deprecated|reduce_range)")
def test_a_quantised_network_runs_in_int8_and_is_not_saved(net, x):
    from torch.ao import quantization

    expected = net(x)
    for layer in net.layers:
        if getattr(layer, "bn", None):
            quantization.fuse_modules(layer, ["conv", "bn"], inplace=True)
            layer.conv = quantization.QuantWrapper(layer.conv)
            layer.conv.qconfig = quantization.get_default_qconfig(torch.backends.quantized.engine)
    quantization.prepare(net, inplace=True)(x)
    quantization.convert(net, inplace=True)
    assert [conv.weight().dtype for conv in modules_of(net, torch.ao.nn.quantized.Conv2d)] == [torch.qint8] * 19
    assert nn.functional.cosine_similarity(net(x)[1].flatten(), expected[1].flatten(), dim=0) > 0.9
    assert_detector_runs_it(net)
    with pytest.raises(dn.DarknetError, match=r"layer 0 .* has no bias"):
        net.save_weights("a.weights")


def silenced(_module, _inputs, output):
    return torch.full_like(output, -20)


def silence_outputs(net):
    net.register_forward_hook(lambda _net, _inputs, outputs: tuple(silenced(None, None, y) for y in outputs))


def silence_convolutions(net):
    for index in net.graph.outputs:
        net.layers[index].conv.register_forward_hook(silenced)


def wrap_layers(net):
    for index in net.graph.outputs:
        net.layers[index] = nn.Sequential(net.layers[index], nn.Hardtanh(-21, -20))


def replace_forward(net):
    net.forward = lambda x: tuple(silenced(None, None, y) for y in dn.Network.forward(net, x))


@pytest.mark.parametrize("silence", [silence_outputs, silence_convolutions, wrap_layers, replace_forward])
def test_a_change_of_results_runs_and_is_not_saved(silence, demo, data):
    assert len(dn.Detector(demo, engine="torch")(DEMO[2])) == 3
    silence(demo)
    assert len(dn.Detector(demo)(DEMO[2])) == 0
    assert dn.evaluate(data, demo).detections == 0
    for save in (demo.save_weights, lambda path: dn.convert(demo, out=path)):
        with pytest.raises(dn.DarknetError, match="weights is not written"):
            save("a.weights")
    assert not Path("a.weights").exists()


@pytest.mark.filterwarnings("ignore:.*(pickled as torch modules|emulated)")
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_pickled_detector_keeps_the_hooks(precision, demo):
    silence_convolutions(demo)
    assert len(pickle.loads(pickle.dumps(dn.Detector(demo, engine="torch", precision=precision)))(DEMO[2])) == 0


@pytest.mark.parametrize("engine", ["native", "onnxruntime"])
def test_an_engine_that_would_skip_a_hook_refuses(engine, demo):
    silence_outputs(demo)
    with pytest.raises(dn.DarknetError, match="runs only what a cfg describes, and the network has hooks"):
        dn.Detector(demo, engine=engine)


def test_other_anchors_are_not_saved(demo):
    demo.layers[-1].anchors *= 2
    with pytest.raises(dn.DarknetError, match="no longer decodes"):
        demo.save_weights("a.weights")


def test_a_hook_that_only_watches_sees_the_detector_and_does_not_stop_a_save(demo):
    class Recorder(list):
        def record(self, _module, _inputs, output):
            self.append(output)

    demo.layers[0].bn.register_forward_hook((recorder := Recorder()).record)
    assert len(dn.Detector(demo)(DEMO[2])) == 3
    assert len(recorder) == 1
    demo.save_weights("a.weights")
    assert Path("a.weights").read_bytes() == DEMO[1].read_bytes()


def test_tensors_have_darknets_names_everywhere(net):
    state = net.state_dict(keep_vars=True)
    assert list(state)[:5] == [f"layers.0.{name}" for name in ("bias", "scale", "weight", "mean", "variance")]
    named = dict(net.named_parameters()) | dict(net.named_buffers())
    assert all(named[name] is tensor for name, tensor in state.items())
    assert [name for name, _ in net.named_parameters()] == [name for name in state if state[name].requires_grad]
    assert net.get_parameter("layers.0.scale") is net.layers[0].scale is net.layers[0].bn.weight
    assert net.get_buffer("layers.0.mean") is net.layers[0].bn.running_mean


def test_a_state_dict_loads_inside_another_module_and_reports_what_it_lacks(net, x):
    other = nn.Sequential(dn.load(TINY, device="cpu"))
    state = nn.Sequential(net).state_dict()
    other.load_state_dict(state)
    torch.testing.assert_close(other(x), net(x), rtol=0, atol=0)
    del state["0.layers.1.scale"]
    assert other.load_state_dict(state, strict=False) == (["0.layers.1.scale"], [])


def test_functional_call_takes_a_state_dict(net, x):
    other = dn.load(TINY, device="cpu")
    own = list(other.parameters())
    torch.testing.assert_close(torch.func.functional_call(other, net.state_dict(), x), net(x), rtol=0, atol=0)
    assert all(before is after for before, after in zip(own, other.parameters(), strict=True))


def test_a_layer_that_shares_weights_lists_them_as_shared(tmp_path):
    layers = "[conv]\nbatch_normalize=1\n[conv]\nshare_index=0\nstride=2"
    net = dn.load(write(tmp_path / "a.cfg", f"[net]\nwidth=4\nheight=4\nchannels=1\n{layers}"), device="cpu")
    names = "bias", "scale", "weight", "mean", "variance"
    assert list(net.state_dict()) == [f"layers.{layer}.{name}" for layer in ("0", "1.shared") for name in names]
    assert len(list(net.parameters())) == 3
    net.load_state_dict(net.state_dict())


def test_a_hook_on_a_recurrent_layer_runs_with_a_state_too(tmp_path):
    net = dn.load(
        write(tmp_path / "a.cfg", "[net]\nwidth=1\nheight=1\nchannels=1\n[history]\nhistory_size=2"), device="cpu"
    )
    net.layers[0].register_forward_hook(lambda _layer, _inputs, output: 10 * output)
    state = {}
    net(torch.full((1, 1, 1, 1), 1.0), state)
    assert net(torch.full((1, 1, 1, 1), 2.0), state)[0].flatten().tolist() == [20, 10]
