"""The learning rate and the optimiser, against C's recordings and cases worked by hand."""

import numpy as np
import pytest
import torch
from support import RECORDINGS, recorded, recording, write

import darknet_py as dn
from darknet_py.base.process_group import ProcessGroup
from darknet_py.model.graph import open_graph
from darknet_py.training.checkpoints import TrainerState
from darknet_py.training.loader import MiniBatch
from darknet_py.training.optimizer import Optimizer
from darknet_py.training.schedule import SizeSchedule, learning_rate
from darknet_py.training.update import Updater


@pytest.mark.parametrize("name", recorded("rates"))
def test_rates_match_c(name):
    cfg, _, c = recording("rates", name)
    net = open_graph(cfg).net
    np.testing.assert_allclose([learning_rate(net, n) for n in range(len(c["rate"]))], c["rate"], rtol=1e-4)


@pytest.mark.parametrize("name", recorded("steps"))
def test_updates_match_c(name, device, tmp_path):
    cfg, _, c = recording("steps", name)
    net = dn.load(cfg, RECORDINGS / "steps" / f"{name}.start.weights", device=device)
    updater = Updater(net, torch.device(device), ProcessGroup(), seed=0, precision="fp32")
    for done, (pixels, truth) in enumerate(zip(torch.tensor(c["pixels"]), torch.tensor(c["truth"]), strict=True)):
        halves = []
        for half in range(2):
            rows = truth[truth[:, 0] // 2 == half] - torch.tensor([2 * half, 0, 0, 0, 0, 0])
            halves.append(MiniBatch(2 * done + half, pixels[2 * half : 2 * half + 2].permute(0, 2, 3, 1), rows, []))
        assert updater(done, iter(halves)) == pytest.approx(c["loss"][done], rel=1e-3)
        if done + 1 in (1, 5):
            net.save_weights("ours.weights")
            theirs = RECORDINGS / "steps" / f"{name}.after{done + 1}.weights"
            assert (tmp_path / "ours.weights").read_bytes()[:20] == theirs.read_bytes()[:20]
            floats = [np.fromfile(path, "<f4", offset=20) for path in ("ours.weights", theirs)]
            np.testing.assert_allclose(*floats, rtol=0, atol=1e-5)


def one_weight(tmp_path, net="", layer="", gradients=(1, 1, 1), first=1):
    """A weight and a bias that start at 1, after updates at rate 0.1 with these mean gradients."""
    text = f"[net]\nwidth=1\nheight=1\nchannels=1\nbatch=2\n{net}\n[conv]\n{layer}"
    network = dn.load(write(tmp_path / "one.cfg", text), device="cpu")
    torch.nn.utils.vector_to_parameters(torch.ones(2), network.parameters())
    optimizer = Optimizer(network)
    for n, gradient in enumerate(gradients, start=first):
        for tensor in network.parameters():
            tensor.grad = torch.full_like(tensor, gradient)
        optimizer.step(n, 0.1)
    return network.layers[0].weight.item(), network.layers[0].bias.item()


PLAIN = "momentum=0\ndecay=0"


@pytest.mark.parametrize(
    ("net", "layer", "gradients", "expected"),
    [
        ("momentum=0.5\ndecay=0", "", (1, 1), (0.75, 0.75)),
        ("momentum=0\ndecay=0.5", "", (0,), (0.95, 1)),
        (PLAIN, "learning_rate=2", (1,), (0.8, 0.8)),
        (PLAIN, "clip=0.5", (1,), (0.5, 0.9)),
        (PLAIN, "dont_update=2", (1, 2), (1, 1)),
        (PLAIN, "dont_update=2", (1, 2, 3), (0.4, 0.4)),
        (f"{PLAIN}\nburn_in=1", "burnin_update=2", (1,), (1, 1)),
        (f"{PLAIN}\nburn_in=1", "burnin_update=2", (1, 1), (0.8, 0.8)),
        (PLAIN, "train_only_bn=1", (1,), (1, 1)),
        # The summed step is 2 * (1 + 0.5), for the bias too, and epsilon stands beside it: 0.1 * 3 / (3 + 1).
        ("adam=1\ndecay=0.5\neps=1", "", (1,), (0.925, 0.925)),
    ],
)
def test_updates_worked_by_hand(net, layer, gradients, expected, tmp_path):
    assert one_weight(tmp_path, net, layer, gradients) == pytest.approx(expected)


def test_adam_corrects_by_the_iteration(tmp_path):
    step = (0.1 / (1 - 0.9**5)) / (0.001 / (1 - 0.999**5)) ** 0.5
    assert one_weight(tmp_path, "adam=1\ndecay=0", gradients=[1], first=5)[0] == pytest.approx(1 - 0.1 * step, 1e-4)


def test_the_average_enters_the_network_1000_updates_before_the_end(tmp_path):
    # The weight is 0.9 at 1003, where the average starts, and 0.8 and 0.7 after: the average is 0.775 at 1005.
    net = f"{PLAIN}\nema_alpha=0.5\nmax_batches=2006"
    assert one_weight(tmp_path, net, gradients=[1] * 4, first=1003)[0] == pytest.approx(0.775)


@pytest.mark.parametrize(
    ("key", "seen", "learns"),
    [
        ("stopbackward=1", 999, [False, False, True]),
        ("stopbackward=5", 5, [False, False, True]),
        ("stopbackward=5", 6, [True] * 3),
        ("onlyforward=1", 0, [False, False, True]),
    ],
)
def test_freezing_holds_in_a_plain_loop(key, seen, learns, tmp_path):
    text = f"[net]\nwidth=2\nheight=2\nchannels=1\n[conv]\nbatch_normalize=1\n[conv]\n{key}\n[conv]"
    net = dn.load(write(tmp_path / "a.cfg", text), device="cpu").train()
    net.seen = seen
    net(torch.rand(2, 1, 2, 2))[0].sum().backward()
    assert [layer.weight.grad is not None for layer in net.layers] == learns
    assert bool(net.layers[0].mean == 0) == (key == "stopbackward=1")


def test_random_sizes():
    graph = open_graph(RECORDINGS.parent.parent / "cfg" / "yolov3.cfg", (416, 416))
    sizes = [SizeSchedule(graph, 0).at(iteration) for iteration in range(3000)]
    assert set(sizes[:10]) == {(608, 608)} == {SizeSchedule(graph, 0).at(graph.net.max_batches - 1)}
    assert {width for width, _ in sizes} == set(range(320, 609, 32))
    assert all(sizes[index] == sizes[index - index % 10] for index in range(3000))


def test_dropout_is_inverted(device, tmp_path):
    cfg = write(tmp_path / "a.cfg", "[net]\nwidth=99\nheight=101\nchannels=3\n[dropout]\nprobability=0.75")
    [output] = dn.load(cfg, device=device).train()(torch.ones(1, 3, 101, 99, device=device))
    assert output.unique().tolist() == [0, 4]
    assert output.mean().item() == pytest.approx(1, abs=0.03)


def test_fp16_skips_an_overflow_and_halves_its_scale(tmp_path):
    """The gradient of the first logit is -1/2, and of its weight -100. Times 1024 that is past fp16's 65504."""
    text = "[net]\nwidth=1\nheight=1\nchannels=1\nmomentum=0\ndecay=0\n" + "[conv]\nactivation=linear\n"
    net = dn.load(write(tmp_path / "a.cfg", text + "[conv]\nfilters=2\nactivation=linear\n[softmax]"), device="cpu")
    net.layers[0].weight.data.fill_(200), net.layers[1].weight.data.zero_()
    updater, state = Updater(net, torch.device("cpu"), ProcessGroup(), 0, "fp16"), TrainerState(seed=0)
    white = MiniBatch(0, torch.full((1, 1, 1, 1), 255, dtype=torch.uint8), torch.tensor([0]), [])
    updater(0, iter([white]))
    assert (net.layers[1].weight.any(), updater.state(state).trainer.fp16_scale) == (False, 512)

    continued = Updater(net, torch.device("cpu"), ProcessGroup(), 0, "fp16")
    continued.restore(updater.state(state))
    continued(1, iter([white]))
    assert net.layers[1].weight.flatten().tolist() == pytest.approx([0.1, -0.1])
    saved = continued.state(state).trainer
    assert (saved.fp16_scale, saved.fp16_good_updates) == (512, 1)


def test_a_dynamic_mini_batch_fills_the_memory_of_the_largest_size(recipe, monkeypatch):
    """At 416 the largest size is 608. Of 4 * 608^2 / side^2, rounded down, C takes 80% if that is over 4."""
    graph = open_graph(recipe("dynamic_minibatch=1\nbatch=8", head="random=1"), (416, 416))
    for side, pictures in [(608, 4), (512, 5), (448, 5), (416, 6), (320, 11)]:
        monkeypatch.setattr(SizeSchedule, "at", lambda *_, side=side: (side, side))
        assert SizeSchedule(graph, 0).mini_batch(50) == pictures


def test_momentum_is_a_sum_over_pictures_when_the_batch_changes(tmp_path):
    """With mean gradients of 1, C's v is 2 and then 0.5 * 2 + 4, so w falls by 0.1 * 2 / 2 and by 0.1 * 5 / 4."""
    text = "[net]\nwidth=1\nheight=1\nchannels=1\nbatch=2\nmomentum=0.5\ndecay=0\n[conv]"
    network = dn.load(write(tmp_path / "one.cfg", text), device="cpu")
    optimizer, bias = Optimizer(network), network.layers[0].bias
    for n, batch in [(1, 2), (2, 4)]:
        bias.grad = torch.ones(1)
        optimizer.change_batch(2, batch), optimizer.step(n, 0.1)
    assert bias.item() == pytest.approx(-0.225)


def test_a_run_with_a_dynamic_mini_batch_takes_more_pictures_and_goes_on_exactly(data, recipe, monkeypatch):
    monkeypatch.setattr("darknet_py.training.schedule._RESIZE_EVERY", 1)
    monkeypatch.setattr("darknet_py.training.schedule._LAST_AT_LARGEST_SIZE", 0)
    data.write_text(f"{data.read_text()}saveweights = 2\n")
    cfg, counts, make = recipe("dynamic_minibatch=1\nresize_step=8", head="random=2"), set(), MiniBatch.of
    monkeypatch.setattr(MiniBatch, "of", lambda number, samples: counts.add(len(samples)) or make(number, samples))
    whole = dn.train(data, cfg, seed=0, backup="whole", device="cpu")
    rest = dn.train(data, cfg, "whole/toy_2.weights", backup="rest", device="cpu")
    assert min(counts) == 2 < max(counts) and whole.network.seen == 16
    assert whole.weights.read_bytes() == rest.weights.read_bytes()
