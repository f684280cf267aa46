"""Each dialect against what its own project's code computed. tests/recordings/README.md says how."""

import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from support import DETECTOR, RECORDINGS, STORED, recording, shared, tolerates_warnings, weights_bytes, write

import darknet_py as dn

FOLDER = RECORDINGS / "dialects"
PORTS = ["eriklindernoren", "ultralytics-yolov3", "scaled-yolov4", "scaled-yolov4.yolor"]


def state_of(name):
    arrays = np.load(FOLDER / f"{name}.npz")
    return {key.removeprefix("state/"): torch.from_numpy(arrays[key]) for key in arrays if key != "output"}


def translate(name, content, **saving):
    torch.save(content, "best.pt", **saving)
    dn.convert(FOLDER / f"{name}.cfg", "best.pt", out="new.weights", dialect=name.partition(".")[0])


def recorded_input(side):
    return torch.from_numpy(np.random.default_rng(0).random((1, 3, side, side), np.float32))


@torch.no_grad()
def assert_gives_the_recorded_boxes(name, side=64):
    net = dn.load("new.cfg", "new.weights", device="cpu")
    [boxes], [scores] = net.decode(net(recorded_input(side)), size=(side, side))
    ours = np.hstack([boxes * side, scores])
    rows = np.load(FOLDER / f"{name}.npz")["output"]
    theirs = np.hstack([rows[:, :4], rows[:, 4:5] * rows[:, 5:]])
    nearest = np.abs(theirs[:, None] - ours).max(2).argmin(1)  # each project has its own order
    assert sorted(nearest) == list(range(len(ours)))
    np.testing.assert_allclose(ours[nearest], theirs, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", PORTS)
def test_a_translated_checkpoint_gives_its_ports_boxes(name):
    translate(name, state_of(name))
    assert_gives_the_recorded_boxes(name)


@pytest.mark.parametrize("is_zip", [True, False])
def test_a_training_checkpoint_may_hold_numpy_and_come_from_several_gpus(is_zip):
    name = "ultralytics-yolov3"
    state = {f"module.{key}": tensor for key, tensor in state_of(name).items()}
    content = {"epoch": 3, "best_fitness": np.array([0.5]), "best": np.float64(1), "model": state, "optimizer": None}
    translate(name, content, _use_new_zipfile_serialization=is_zip)
    assert_gives_the_recorded_boxes(name)


def test_ultralytics_of_2019_has_cs_epsilon():
    torch.save(state := state_of("ultralytics-yolov3"), "best.pt")
    dn.convert(FOLDER / "ultralytics-yolov3.cfg", "best.pt", out="new.weights", dialect="ultralytics-yolov3-2019")
    variance = dn.load("new.cfg", "new.weights", device="cpu").layers[0].variance
    assert torch.equal(variance, state["module_list.0.BatchNorm2d.running_var"])


def test_sowsons_head_gives_that_forks_boxes():
    dn.convert(FOLDER / "sowson.cfg", FOLDER / "sowson.weights", out="new.weights", dialect="sowson")
    assert_gives_the_recorded_boxes("sowson", side=32)


def test_hjimces_depthwise_convolutions_give_that_forks_numbers(cli):
    cli("convert", FOLDER / "hjimce.cfg", FOLDER / "hjimce.weights", "new.weights", "--dialect", "hjimce")
    [output] = dn.load("new.cfg", "new.weights", device="cpu")(recorded_input(32))
    np.testing.assert_allclose(output.detach(), np.load(FOLDER / "hjimce.npz")["output"], atol=1e-4)


def test_a_scaled_yolov4_box_gets_its_true_size():
    folder = shared("faults/scaled-yolov4-pytorch-decode")
    dn.convert(folder / "m.cfg", folder / "m.weights", out="new.weights", dialect="scaled-yolov4")
    found = dn.Detector("new.cfg", "new.weights", engine="torch")(folder / "p.png")
    np.testing.assert_allclose(found.xyxy, [[184, 184, 432, 432]], atol=0.6)


def test_our_own_export_comes_back_once_trained(model):
    dn.convert(*model, out="exported.py")
    module, x = runpy.run_path("exported.py")["load"]().train(), recorded_input(32)
    module(x)[1].sum().backward()
    torch.optim.SGD(module.parameters(), lr=0.01).step()
    torch.save(module.state_dict(), "trained.pt")
    dn.convert(model[0], "trained.pt", out="new.weights", dialect="darknet-py")
    old, new = dn.load(*model, device="cpu"), dn.load("new.cfg", "new.weights", device="cpu")
    torch.testing.assert_close(new.decode(new(x)), module.eval()(x))
    assert not torch.allclose(new(x)[0], old(x)[0], atol=0.01)


def test_the_checkpoint_of_a_released_export_comes_back():
    dn.convert(STORED / "members.cfg", STORED / "export-e041673.pt", out="new.weights")
    assert Path("new.weights").read_bytes()[20:] == (STORED / "members.weights").read_bytes()[20:]


@tolerates_warnings
@pytest.mark.parametrize("name", ["conv-share-index", "conv-xnor", "local", "softmax-tree"])
def test_an_export_with_unusual_members_comes_back(name):
    cfg, weights, _ = recording("layers", name)
    dn.convert(cfg, weights, out="exported.py")
    dn.convert(cfg, "exported.pt", out="new.weights")
    assert Path("new.weights").read_bytes()[20:] == weights.read_bytes()[20:]


def in_lightning(net):
    """The keys that a LightningModule with the attributes `net` and `criterion` saves."""
    module = torch.nn.ModuleDict({"net": net, "criterion": torch.nn.CrossEntropyLoss(torch.ones(2))})
    return {"epoch": 1, "state_dict": module.state_dict(), "hyper_parameters": {"cfg": Path("a.cfg")}}


@pytest.mark.parametrize(
    "saved",
    [
        lambda net: net.state_dict(),
        in_lightning,
        lambda net: {"model_state_dict": {f"module._orig_mod.{key}": each for key, each in net.state_dict().items()}},
        lambda net: net,
    ],
)
@pytest.mark.parametrize("dialect", [None, "darknet-py"])
def test_our_own_state_dict_gives_the_weights_back(model, saved, dialect):
    torch.save(saved(dn.load(*model, device="cpu")), "last.ckpt")
    files = dn.convert(model[0], "last.ckpt", out="new.weights", dialect=dialect).files
    assert files[0].read_bytes()[20:] == model[1].read_bytes()[20:]  # a state dict has no header
    assert len(files) == (2 if dialect else 1)


def test_a_checkpoint_that_is_not_plainly_ours_is_refused_with_the_cause(model):
    net = dn.load(*model, device="cpu")
    both = torch.nn.ModuleDict({"net": net, "ema": net}).state_dict()
    for content, message in [(both, "under 'ema.' and 'net.'"), (state_of(PORTS[0]), "dialect='erik")]:
        torch.save(content, "best.pt")
        with pytest.raises(dn.DarknetError, match=message):
            dn.convert(model[0], "best.pt", out="new.weights")


@pytest.mark.parametrize("heeds_groups", [True, False])
@pytest.mark.parametrize("file", ["best.pt", "best.weights"])
def test_the_weights_show_whether_a_port_heeded_groups(heeds_groups, file):
    text = "[net] width=8 height=8 channels=3 [convolutional] filters=6 size=3 groups=3 activation=linear [dropout]"
    torch.manual_seed(0)
    conv = torch.nn.Conv2d(3, 6, 3, padding=1, groups=3 if heeds_groups else 1).requires_grad_(False)
    torch.save({f"module_list.0.conv_0.{key}": each for key, each in conv.state_dict().items()}, "best.pt")
    write(Path("best.weights"), weights_bytes([*conv.bias.tolist(), *conv.weight.flatten().tolist()]))
    dn.convert(write(Path("m.cfg"), text.replace(" ", "\n")), file, out="new.weights", dialect="eriklindernoren")
    [output] = dn.load("new.cfg", "new.weights", device="cpu")(recorded_input(8))
    torch.testing.assert_close(output, conv(recorded_input(8)))


class Payload:
    def __reduce__(self):
        return Path.touch, (Path("ran"),)


def without(key):
    return {other: tensor for other, tensor in state_of("eriklindernoren").items() if other != key}


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: {"model": Payload()}, "could run any code"),
        (lambda: {"model": torch.nn.Conv2d(1, 1, 1)}, r"holds torch.nn.modules.conv.Conv2d"),
        (lambda: {"model": np.array([Payload()])}, "could run any code"),
        (lambda: [1, 2], "no state dict"),
        (lambda: without("module_list.0.conv_0.weight"), "has no module_list.0.conv_0.weight"),
        (lambda: without("") | {"module_list.99.conv_99.weight": torch.ones(1)}, "no place for its module_list.99"),
        (lambda: without("") | {"module_list.0.conv_0.weight": torch.ones(1)}, r"has the shape \(1,\)"),
        (lambda: state_of("scaled-yolov4"), "those of dialect='ultralytics-yolov3' or "),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_refused(make, message):
    with pytest.raises(dn.DarknetError, match=message):
        translate("eriklindernoren", make())
    assert [path.name for path in Path().iterdir()] == ["best.pt"]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("size=3", "size=3,5", r"m.cfg:6: .*not one whole number"),
        ("[yolo]", "[shortcut]\nfrom=-1\nweights_type=per_feature\n[yolo]", "need not add up to 1"),
        ("[yolo]", "[route]\nlayers=-1\ngroups=2\n[yolo]", "no groups in a route"),
        ("[net]", "# Translated by darknet-py\n[net]", "translated already"),
        ("[yolo]", "[deformableconvolutional]\n[yolo]", "no such section"),
    ],
)
def test_what_c_cannot_compute_is_refused(model, old, new, message):
    with pytest.raises(dn.DarknetError, match=message):
        dn.convert(
            write(Path("m.cfg"), DETECTOR.replace(old, new)), model[1], out="new.weights", dialect="scaled-yolov4"
        )


@pytest.mark.parametrize("name", ["hjimce", "sowson"])
def test_a_forks_section_names_its_dialect(name):
    with pytest.raises(dn.DarknetError, match=f"--dialect {name}"):
        dn.load(FOLDER / f"{name}.cfg", FOLDER / f"{name}.weights")


@pytest.mark.parametrize("is_zip", [True, False])
def test_a_checkpoint_given_as_weights_names_the_option(model, is_zip):
    torch.save(state_of("eriklindernoren"), "best.pt", _use_new_zipfile_serialization=is_zip)
    with pytest.raises(dn.DarknetError, match="--dialect"):
        dn.load(model[0], "best.pt")
