"""A network pickles as its cfg and its tensors."""

import copy
import io
import pickle
import pickletools

import pytest
import torch
from support import SPECS, STORED, example_cfg

import darknet_py as dn


def round_trip(thing):
    return pickle.loads(pickle.dumps(thing))


@pytest.mark.parametrize("spec", SPECS, ids=lambda spec: spec.names[0])
def test_every_section_survives_a_pickle(spec, tmp_path):
    cfg = example_cfg(spec, tmp_path)
    net, x = dn.load(cfg, device="cpu"), torch.rand(2, 4, 8, 12)
    cfg.unlink()
    torch.testing.assert_close(round_trip(net).layer_outputs(x), net.layer_outputs(x), rtol=0, atol=0)


def test_a_pickle_names_only_the_public_class(model):
    content = pickle.dumps(dn.load(*model, device="cpu"), protocol=2)
    names = {argument for code, argument, _ in pickletools.genops(content) if code.name == "GLOBAL"}
    assert {name for name in names if "darknet" in name} == {"darknet_py Network"}


def test_torch_loads_it_without_running_code(model):
    torch.save(dn.load(*model, device="cpu"), file := io.BytesIO())
    file.seek(0)
    with torch.serialization.safe_globals([dn.Network]):
        assert torch.load(file, weights_only=True).seen == 640


def test_an_optimiser_pickled_with_a_network_still_holds_its_tensors(model):
    net = dn.load(*model, device="cpu")
    net, optimizer = round_trip((net, torch.optim.SGD(net.parameters())))
    assert [id(tensor) for tensor in optimizer.param_groups[0]["params"]] == list(map(id, net.parameters()))


def test_the_dtype_the_modes_and_added_attributes_are_kept():
    net = dn.load(STORED / "tree.cfg", STORED / "tree.weights", device="cpu").double().train()
    net.layers[0].eval()
    net.layers[0].conv.train()
    net.names, net.extra = ["a"], torch.nn.Linear(1, 1)
    again, x = round_trip(net), torch.rand(1, 3, 8, 8, dtype=torch.float64)
    assert [module.training for module in (again, *again.layers)] == [True, False, True, True]
    assert (again.layers[0].conv.training, again.layers[0].activation.training) == (True, False)
    assert (again.names, again.extra.weight) == (["a"], net.extra.weight)
    torch.testing.assert_close(again(x), net(x), rtol=0, atol=0)


def test_a_trained_network_keeps_the_batch_that_it_was_trained_with(data, recipe):
    assert round_trip(dn.train(data, recipe(), batch=6, max_batches=1).network).graph.net.batch_size == 6


def halved(module, inputs):
    return inputs[0] / 2


ALTERATIONS = {
    "a hook on a layer": lambda net: net.layers[1].register_forward_pre_hook(halved),
    "a hook on the network": lambda net: net.register_forward_pre_hook(halved),
    "a buffer": lambda net: net.register_buffer("extra", torch.ones(1)),
    "a wrapped layer": lambda net: net.layers.__setitem__(0, torch.nn.Sequential(net.layers[0], torch.nn.Tanh())),
    "another activation": lambda net: setattr(net.layers[0], "activation", torch.nn.ReLU()),
    "another epsilon": lambda net: setattr(net.layers[0].bn, "eps", 0.1),
    "a hook on a convolution": lambda net: net.layers[0].conv.register_forward_pre_hook(halved),
    "an added module": lambda net: net.layers[0].add_module("extra", torch.nn.Linear(1, 1)),
    "other anchors": lambda net: net.layers[2].anchors.mul_(2),
    "anchors of another type": lambda net: net.layers[2].double(),
    "one more layer": lambda net: net.layers.append(torch.nn.Identity()),
}


@pytest.mark.parametrize("name", ALTERATIONS)
def test_what_a_cfg_cannot_describe_is_kept_with_a_warning(name, model):
    net, x = dn.load(*model, device="cpu"), torch.rand(1, 3, 32, 32)
    ALTERATIONS[name](net)
    with pytest.warns(dn.DarknetWarning, match="pickled as torch modules"):
        restored = pickle.loads(pickle.dumps(net))
    for twin in (restored, copy.deepcopy(net)):
        torch.testing.assert_close(twin.decode(twin(x)), net.decode(net(x)), rtol=0, atol=0)
        assert twin.state_dict().keys() == net.state_dict().keys()


def test_a_detector_refuses_a_wrapper_that_it_would_not_call(model):
    class Flipping(torch.nn.DataParallel):
        def forward(self, x):
            return super().forward(x.flip(3))

    with pytest.raises(dn.DarknetError, match="not Flipping"):
        dn.Detector(Flipping(dn.load(*model, device="cpu")))


def test_a_later_format_is_refused(model):
    net = dn.load(*model, device="cpu")
    with pytest.raises(dn.DarknetError, match="later darknet-py"):
        net.__setstate__(net.__getstate__() | {"version": 2})
