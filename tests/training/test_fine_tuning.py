"""The options that stand in for editing a cfg."""

from pathlib import Path

import numpy as np
import pytest
import torch
from support import DEMO, ROOT, tolerates_warnings, write

import darknet_py as dn
from darknet_py.base.files import sha256_of
from darknet_py.model.graph import open_graph
from darknet_py.model.transfer import backbone_length
from darknet_py.native.program import Program
from darknet_py.training.checkpoints import read_state


def used(folder="backup"):
    return open_graph(Path(folder, "toy_used.cfg"))


def stop_at(iteration):
    def on_update(update):
        if update.iteration == iteration:
            raise dn.StopTraining

    return on_update


def test_the_used_cfg_has_the_options_and_gives_the_same_run(data, recipe, cli):
    cfg = recipe("max_batches=100\nburn_in=20\npolicy=steps\nsteps=80,90\nscales=.1,.1")
    flags = "--epochs", 5, "--batch", 8, "--lr", 0.002, "--set", "Momentum=0.5", "--set", "scales=.5, .5", "--size", 64
    cli("train", data, cfg, *flags, "--seed", 0, "--backup", "backup", "--device", "cpu")
    net = used().net  # 5 epochs of 16 pictures are 10 updates
    assert (net.max_batches, net.burn_in, net.steps, net.scales) == (10, 2, (8, 9), (0.5, 0.5))
    assert (net.batch, net.learning_rate, net.momentum, net.width) == (8, 0.002, 0.5, 64)
    again = dn.train(data, "backup/toy_used.cfg", seed=0, backup="again", device="cpu")
    assert again.weights.read_bytes() == Path("backup/toy_final.weights").read_bytes()


def test_a_trained_network_keeps_its_overrides_however_it_is_saved(data, recipe):
    overrides = {"letter_box": 1, "B1": 0.5, "scales": (0.5, 0.25)}  # B1 is in the cfg, and has a capital
    network = dn.train(data, recipe("B1=0.8"), set=overrides, lr=0.002, size=(64, 64), seed=0, device="cpu").network
    torch.save(network, "pickled.pt")
    dn.convert(network, out="whole.safetensors")
    dn.convert(network, out="pair.weights")
    reopened = [
        torch.load("pickled.pt", weights_only=False),
        dn.load("whole.safetensors", device="cpu"),
        dn.load("pair.cfg", "pair.weights", device="cpu"),
    ]
    for each in reopened:
        net = each.graph.net
        assert each.graph.fit(None) == "letterbox"
        assert (net.B1, net.scales, net.learning_rate, each.size) == (0.5, (0.5, 0.25), 0.002, (64, 64))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"set": {"momentun": 1}}, "did you mean momentum"),
        ({"set": ["momentum"]}, "takes KEY=VALUE"),
        ({"set": {"burn_in": "1e3"}}, "one whole number"),
        ({"set": {"channels": 1}}, "leave the layers as they are"),
        ({"set": {"track": True}}, "cannot train with track"),
        ({"epochs": 1, "max_batches": 1}, "give one"),
        ({"lr": 0}, "above 0"),
        ({"freeze": 2}, "nothing to learn"),
        ({"freeze": 1}, "would keep its random values"),
        ({"resume": True}, "to resume from"),
        ({"old_names": ["a"]}, "give those"),
    ],
)
def test_a_bad_option_is_named(options, message, data, recipe):
    with pytest.raises(dn.DarknetError, match=message):
        dn.train(data, recipe(), **options)


def test_frozen_layers_keep_their_weights_and_statistics_and_the_next_one_learns(data):
    before = dn.load(*DEMO[:2], device="cpu")
    run = dn.train(data, *DEMO[:2], clear=True, freeze=2, max_batches=1, batch=2, set={"burn_in": 0}, device="cpu")
    after = dn.load(DEMO[0], run.weights, device="cpu").state_dict()
    changed = {name for name, tensor in before.state_dict().items() if not torch.equal(tensor, after[name])}
    assert min(int(name.split(".")[1]) for name in changed) == 2
    assert {"layers.2.weight", "layers.2.mean"} <= changed


@tolerates_warnings
def test_a_layer_that_starts_afresh_for_another_class_count_is_not_frozen(data, recipe):
    """Layer 1 feeds the first of two heads."""
    second_head = "[route]\nlayers=0\n[conv]\nfilters=16\nactivation=linear\n[yolo]\nclasses=3\nnum=2\nanchors=4,4,9,9"
    cfg = recipe(head=second_head)
    older = cfg.read_text().replace("classes=3", "classes=2").replace("filters=16", "filters=14")
    dn.load(write(Path("older.cfg"), older), device="cpu").save_weights("older.weights")
    with pytest.raises(dn.DarknetError, match=r"layer 1 .* would keep its random values"):
        dn.train(data, cfg, "older.weights", freeze=2, device="cpu")


@pytest.mark.parametrize(
    ("name", "layers"), [("yolov4-tiny", 29), ("yolov3-tiny", 11), ("darknet19", 23), ("csdarknet53-omega", 105)]
)
def test_the_backbone_is_that_of_the_published_conv_file(name, layers):
    assert backbone_length(open_graph(ROOT / "cfg" / f"{name}.cfg")) == layers


@tolerates_warnings
@pytest.mark.parametrize("again", [False, True], ids=["alone", "with the first line"])
def test_resume_recalls_the_options_and_the_checkpoint(again, data, recipe):
    start = dn.train(data, recipe(), backup="start").weights
    options = {"clear": True, "epochs": 2, "batch": 8, "lr": 0.01, "freeze": 1, "size": (64, 32), "seed": 1}
    options |= {"set": {"momentum": 0.5}, "map": True, "device": "cpu"}
    whole = dn.train(data, recipe(), start, backup="whole", **options)
    part = dn.train(data, recipe(), start, backup="parts", on_update=stop_at(2), **options)
    assert (part.iterations, part.weights.name, Path("parts/toy_final.weights").exists()) == (
        2,
        "toy_last.weights",
        False,
    )
    rest = dn.train(
        data, recipe(), start if again else None, backup="parts", resume=True, **options if again else {"device": "cpu"}
    )
    assert rest.weights.read_bytes() == whole.weights.read_bytes()
    assert rest.best_score == whole.best_score is not None
    with pytest.raises(dn.DarknetError, match="the run has finished"):
        dn.train(data, recipe(), backup="parts", resume=True)
    assert dn.train(data, recipe(), backup="parts", resume=True, max_batches=5).iterations == 5


@tolerates_warnings
@pytest.mark.parametrize("in_python", [False, True])
def test_on_resuming_an_option_at_its_default_value_wins_too(in_python, data, recipe, cli):
    first = {"precision": "bf16", "iou_thresh": 0.75, "map_epochs": 2, "sparsity": 0.01, "patience": 5, "lr": 0.01}
    dn.train(data, recipe(), backup="backup", device="cpu", on_update=stop_at(3), **first)
    if in_python:
        defaults = {"precision": "fp32", "iou_thresh": 0.5, "map_epochs": 4, "sparsity": 0, "map": False, "lr": None}
        dn.train(data, recipe(), backup="backup", device="cpu", resume=True, **defaults)
    else:
        defaults = "--precision", "fp32", "--iou-thresh", 0.5, "--map-epochs", 4, "--sparsity", 0
        cli("train", data, recipe(), "--backup", "backup", "--device", "cpu", "--resume", *defaults)
    last = Path("backup/toy_last.weights")
    state = read_state(last, sha256_of(last)).trainer
    assert (state.setup["precision"], state.setup["sparsity"]) == ("fp32", "0.0")
    assert state.given == ({"lr": 0.01} if in_python else {"lr": 0.01, "map": True, "patience": 5})


def test_patience_ends_a_run_that_no_longer_improves(data, recipe, monkeypatch):
    monkeypatch.setattr("darknet_py.training.trainer._MIN_UPDATES_BETWEEN_SCORES", 1)
    dn.load(cfg := recipe("learning_rate=0\nmax_batches=50")).save_weights("start.weights")
    run = dn.train(data, cfg, "start.weights", patience=2, map_epochs=0, freeze=1)
    assert (run.iterations, run.weights.name, run.best.exists()) == (3, "toy_final.weights", True)


def test_known_classes_keep_their_detections(data):
    """The demo's classes are circle, square and triangle."""
    text = DEMO[0].read_text().replace("classes=3", "classes=4").replace("filters=16\nsize=1", "filters=18\nsize=1")
    old = (data.parent / "shapes.names").read_text().split()
    write(data.parent / "shapes.names", "\n".join([old[2].upper(), "star", old[0], old[1]]))
    write(data.parent / "pictures" / "00010.txt", "3 0.5 0.5 0.5 0.5")
    options = {
        "max_batches": 1,
        "batch": 2,
        "set": {"learning_rate": 0, "burn_in": 0, "policy": "constant"},
        "device": "cpu",
    }
    run = dn.train(data, write(Path("four.cfg"), text), DEMO[1], old_names=old, **options)
    ours, theirs = run.network, dn.load(*DEMO[:2], device="cpu")
    for head in ours.graph.heads:
        new, known = (net.layers[head.index - 1].weight.detach().numpy() for net in (ours, theirs))
        new, known = new.reshape(2, 9, -1), known.reshape(2, 8, -1)
        np.testing.assert_array_equal(new[:, [0, 1, 2, 3, 4, 7, 8, 5]], known)
        assert ours.layers[head.index - 1].bias.view(2, 9)[:, 6].sigmoid().max() < 0.011
    with pytest.raises(dn.DarknetError, match=r"has 2 names, but .* was trained for 3 classes"):
        dn.train(data, "four.cfg", DEMO[1], old_names=old[:2], **options)


@tolerates_warnings
def test_known_classes_keep_their_boxes_under_the_anchors_that_init_fitted(data, cli):
    cli("init", DEMO[0], data.parent, "--fit-anchors", "--size", "128x96")
    options = {"max_batches": 1, "batch": 2, "subdivisions": 1, "device": "cpu"}
    options |= {"set": {"learning_rate": 0}, "old_names": data.parent / "shapes.names"}
    ours = dn.train("project/obj.data", "project/shapes-custom.cfg", DEMO[1], **options).network
    theirs, x = dn.load(*DEMO[:2], device="cpu"), torch.rand(2, 3, *ours.size[::-1])
    assert ours.graph.box_heads[0].spec.anchors != theirs.graph.box_heads[0].spec.anchors
    torch.testing.assert_close(*(net.decode(net.train()(x))[0] for net in (ours, theirs)))


@tolerates_warnings
def test_on_resuming_a_new_set_wins_over_a_recalled_flag(data, recipe):
    dn.train(data, recipe(), lr=0.01, epochs=1, backup="backup")
    dn.train(data, recipe(), resume=True, set={"learning_rate": 0.002, "max_batches": 5}, backup="backup")
    assert (used().net.learning_rate, used().net.max_batches) == (0.002, 5)


def test_epochs_count_from_0_for_weights_that_were_trained_elsewhere(data, recipe):
    net = dn.load(recipe(), device="cpu")
    net.seen = 10**6
    assert dn.train(data, net, epochs=1).iterations == 4


def test_an_unknown_keyword_is_refused(data, recipe):
    with pytest.raises(TypeError, match="epoch"):
        dn.train(data, recipe(), epoch=None)


@pytest.mark.parametrize("freeze", [3, "backbone"])
def test_frozen_layers_teach_the_same_in_the_native_engine(freeze, data, monkeypatch):
    def trained(backup):
        options = {"max_batches": 2, "batch": 4, "subdivisions": 1, "set": {"burn_in": 0}, "clear": True, "seed": 0}
        return dn.train(data, *DEMO[:2], freeze=freeze, backup=backup, device="cpu", **options)

    in_torch = trained("torch")
    passes, call = [], Program.__call__
    monkeypatch.setattr("darknet_py.training.frozen._WORTH_COMPILING", 0)
    monkeypatch.setattr(Program, "__call__", lambda *given: passes.append(1) or call(*given))
    in_native = trained("native")
    assert len(passes) == 2 * 4
    assert in_native.loss == pytest.approx(in_torch.loss, rel=1e-4)
    torch.testing.assert_close(in_native.network.state_dict(), in_torch.network.state_dict(), rtol=1e-3, atol=1e-5)
