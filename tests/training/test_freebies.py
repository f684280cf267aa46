"""The training methods that only C's CUDA source has. With no recordings, these go by hand and by properties."""

from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from support import DEMO, example_cfg, write

import darknet_py as dn
from darknet_py.base.process_group import ProcessGroup
from darknet_py.sections.registry import SECTIONS
from darknet_py.training.loader import MiniBatch
from darknet_py.training.optimizer import Optimizer
from darknet_py.training.update import Updater, attacked

LEARNERS = ["convolutional", "connected", "local", "batchnorm", "implicit", "shortcut", "sam", "scale_channels"]


def network(layers, shape=(1, 1, 1), net="", device="cpu"):
    channels, height, width = shape
    text = f"[net]\nwidth={width}\nheight={height}\nchannels={channels}\nmomentum=0\ndecay=0\nmax_batches=100\n{net}\n"
    return dn.load(write(Path("a.cfg"), text + layers), device=device).train()


def stepped(net, layer, gradient, n=1):
    """How that layer's weights change in update n, at rate 1."""
    weight = net.layers[layer].weight
    before, weight.grad = weight.detach().clone(), torch.as_tensor(gradient).view_as(weight).to(weight)
    Optimizer(net).step(n, 1)
    return (weight - before).flatten().tolist()


@pytest.mark.parametrize(("seen", "side"), [(1, 0), (51, 2), (100, 4)])
def test_dropblock_grows_and_keeps_the_mean(seen, side, device):
    net = network("[dropout]\ndropblock=1\ndropblock_size_abs=4\nprobability=0.1", (500, 8, 10), device=device)
    net.seen, x = seen, torch.ones(2, 500, 8, 10, device=device)
    [y] = net(x)
    gaps = (y == 0).flatten(0, 1)
    sizes = {(int(gap.any(0).sum()), int(gap.any(1).sum()), int(gap.sum())) for gap in gaps}
    assert sizes == {(0, 0, 0), (side, side, side**2)}
    torch.testing.assert_close(y.mean((1, 2, 3)), x.mean((1, 2, 3)))
    if side == 4:  # any of the 80 places starts a block with a chance of 0.1 / 16
        assert gaps.flatten(1).any(1).float().mean().item() == pytest.approx(1 - (1 - 0.1 / 16) ** 80, abs=0.05)
    assert torch.equal(net.eval()(x)[0], x)


def test_cmbn_normalises_by_the_updates_mini_batches_so_far(device):
    net = network("[conv]\nbatch_normalize=2\nactivation=linear", (1, 1, 2), device=device).requires_grad_(False)
    net.layers[0].weight.fill_(1)
    # The means are 1 and 3, and the sums of squares over N - 1 are 4 and 20.
    for part, values, mean, variance in [(0, [0.0, 2], 1, 4 - 1), (1, [2.0, 4], 2, 12 - 4), (0, [2.0, 4], 3, 20 - 9)]:
        net.mini_batch_index, x = part, torch.tensor(values, device=device).view(1, 1, 1, 2)
        torch.testing.assert_close(net(x)[0], (x - mean) / variance**0.5)
    assert net.layers[0].mean.item() == pytest.approx(0.01 * (0.99**2 * 1 + 0.99 * 2 + 3))


def test_an_attack_hides_the_objects_and_changes_only_the_picture(device):
    net = dn.load(*DEMO[:2], device=device).train()
    picture = cv2.cvtColor(cv2.resize(cv2.imread(DEMO[2]), net.size), cv2.COLOR_BGR2RGB)
    x = torch.from_numpy(picture).permute(2, 0, 1)[None].to(device) / 255
    before = {name: tensor.clone() for name, tensor in net.state_dict().items()}
    hidden = attacked(net, x, 0.5)
    assert net.training
    assert all(tensor.grad is None for tensor in net.parameters())
    torch.testing.assert_close(net.state_dict(), before, rtol=0, atol=0)
    assert 0 <= hidden.min() <= hidden.max() <= 1
    scores, after = (net.eval().decode(net(each))[1] for each in (x, hidden))
    assert (scores > 0.9).sum() >= 3
    assert (after < scores)[scores > 0.9].all()


def test_attacks_start_after_burn_in_on_half_of_the_mini_batches():
    net = network("[conv]", net="batch=20\nsubdivisions=20\nburn_in=10\nadversarial_lr=2")
    rates = np.reshape(
        [Updater(net, torch.device("cpu"), ProcessGroup(), 0, "fp32")._attack_rate(n) for n in range(1020)], (51, 20)
    )
    assert not rates[:11].any()
    assert set(rates[50]) == {0, 1}
    assert (rates[11:] > 0).mean() == pytest.approx(0.5, abs=0.06)


@pytest.mark.parametrize("name", LEARNERS)
def test_every_parameter_learns(name, tmp_path, device):
    net = dn.load(example_cfg(next(spec for spec in SECTIONS if name in spec.names), tmp_path), device=device).train()
    before = [tensor.detach().clone() for tensor in net.parameters()]
    [y] = net(torch.rand(3, 4, 8, 12, device=device))
    y.backward(torch.randn_like(y))
    Optimizer(net).step(1, 0.1)
    assert before
    assert all((old - new).abs().max() > 1e-4 for old, new in zip(before, net.parameters(), strict=True))


def test_a_shortcuts_summed_step_stays_within_1():
    shortcut = "[empty]\n[empty]\n[shortcut]\nfrom=0\nweights_type=per_feature\nweights_normalization=relu"
    assert stepped(network(shortcut, net="batch=4"), 2, [0.1, -3]) == pytest.approx([-0.1, 0.25])


def test_grad_centr_takes_the_mean_off_each_filters_step():
    net = network("[conv]\nfilters=2\nbatch_normalize=1\ngrad_centr=1", (2, 1, 1))
    assert stepped(net, 0, [1.0, 3, 5, 5]) == pytest.approx([1, -1, 0, 0], abs=1e-6)


def test_rotate_ties_the_filters_for_half_of_the_run():
    net, corner = network("[conv]\nfilters=4\nsize=3\nrotate=1", (1, 3, 3)), torch.eye(36)[0]
    net.layers[0].weight.data.zero_()
    # The top left of the first filter, shared out clockwise.
    assert stepped(net, 0, corner, n=50) == (-torch.eye(36)[[0, 9 + 2, 18 + 8, 27 + 6]].sum(0) / 4).tolist()
    assert stepped(net, 0, corner, n=51) == (-corner).tolist()


@pytest.mark.parametrize(("key", "copy", "expected"), [
    ("sway", 3, [3, 2, 1, 6, 5, 4, 9, 8, 7]),
    ("sway\nangle=90", 1, [7, 4, 1, 8, 5, 2, 9, 6, 3]),
    ("stretch_sway", 7, [3, 2, 1, 6, 5, 4, 9, 8, 7]),
    # At 0.8 the edges sample 1.25 from the centre, where 3/4 of a tap is left, and all is divided by 0.8.
    ("stretch", 2, np.outer([0.75, 1, 0.75], [0.75, 1, 0.75]).ravel() * np.arange(1, 10) / 0.8),
])  # fmt: skip
def test_the_other_filters_are_deformed_copies(key, copy, expected):
    filters = 8 if key == "stretch_sway" else 4
    net = network(f"[conv]\nfilters={filters}\nsize=3\n{key.replace(key.split()[0], key.split()[0] + '=1')}", (1, 3, 3))
    net.layers[0].weight.data[:] = torch.arange(1.0, 10).view(3, 3)
    stepped(net, 0, torch.zeros(9 * filters))
    np.testing.assert_allclose(net.layers[0].weight[copy].detach().flatten(), expected, atol=1e-5)


def test_try_fix_nan_carries_on_past_an_overflow():
    def update(key):
        net = network("[conv]\nfilters=2\nactivation=linear\n[softmax]", (2, 1, 1), key)
        net.layers[0].weight.data.fill_(3e38)
        mini_batch = MiniBatch(0, torch.full((1, 1, 1, 2), 255, dtype=torch.uint8), torch.tensor([0]), [])
        return Updater(net, torch.device("cpu"), ProcessGroup(), 0, "fp32")(0, iter([mini_batch]))

    assert update("try_fix_nan=1") == pytest.approx(np.log(2))
    with pytest.raises(dn.DarknetError, match="no longer finite"):
        update("")


def test_crop_cuts_and_flips_each_picture_on_its_own(device):
    net = network("[crop]\ncrop_width=4\ncrop_height=2\nflip=1\nnoadjust=1", (1, 2, 8), device=device)
    rows = net(torch.arange(8.0, device=device).expand(200, 1, 2, 8))[0][:, 0, 0].cpu()
    assert set(rows.diff().round(decimals=3).flatten().tolist()) == {-1, 1}
    assert (rows.amin(1).min().item(), rows.amin(1).max().item()) == pytest.approx((0, 4), abs=0.2)
