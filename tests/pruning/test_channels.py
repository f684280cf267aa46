"""Which channels go together, and what removing them does."""

import random
from pathlib import Path

import numpy as np
import pytest
import torch
from support import ROOT, SPECS, example_cfg, long_but, shared, tolerates_warnings, write

import darknet_py as dn
from darknet_py.pruning.channels import by_loss, by_scale, channel_means, choose, slimmed
from darknet_py.pruning.groups import WHOLE, find_groups, without_groups
from darknet_py.training.loader import MiniBatch

pytestmark = tolerates_warnings

X = torch.rand(2, 3, 8, 8, generator=torch.Generator().manual_seed(0))
HEAD = "[conv]\nfilters=6\nactivation=linear\n[yolo]\nclasses=1\nnum=1\nanchors=4,4\n"


def conv(filters, size=1, activation="leaky", **keys):
    keys = {"filters": filters, "size": size, "pad": 1, "activation": activation, "batch_normalize": 1} | keys
    return section("conv", **keys)


def section(name, **keys):
    return f"[{name}]\n" + "".join(f"{key.rstrip('_')}={value}\n" for key, value in keys.items())


@torch.no_grad()
def loaded(cfg):
    net = dn.load(cfg, device="cpu")
    for name, tensor in net.state_dict().items():
        if not name.endswith("weight") or tensor.dim() < 4:
            tensor.uniform_(*((-0.5, 0.5) if name.endswith(("bias", "mean")) else (0.5, 1.5)))
    return net


def network(*layers):
    return loaded(write(Path("m.cfg"), "[net]\nwidth=8\nheight=8\nchannels=3\n" + "".join(layers) + HEAD))


def random_layers(seed):
    """Blocks of every kind that has ties, and some that have none. All of their activations keep a 0 at 0."""
    draw = random.Random(seed)
    layers, widths = [conv(8, 3)], [8]

    def add(layer, width):
        layers.append(layer)
        widths.append(width)

    for _ in range(draw.randint(4, 12)):
        width, other, fresh = widths[-1], draw.randrange(len(widths)), 4 * draw.randint(1, 4)
        activation = draw.choice(["leaky", "mish", "linear", "relu", "swish"])
        source = len(layers) - 1
        match draw.choice(
            ["conv", "grouped", "depthwise", "shortcut", "route", "half", "sam", "excite", "pool", "plain", "whole"]
        ):
            case "conv":
                add(conv(fresh, draw.choice([1, 3]), activation, batch_normalize=draw.randint(0, 1)), fresh)
            case "grouped" if width % 2 == 0:
                add(conv(fresh, 3, activation, groups=2), fresh)
            case "depthwise":
                add(conv(filters := width * draw.randint(1, 2), 3, activation, groups=width), filters)
            case "shortcut" if widths[other] > 0:
                weights = draw.choice(["none", "per_feature", "per_channel"])
                add(section("shortcut", from_=other, weights_type=weights, weights_normalization="relu"), width)
            case "route" if widths[other] > 0:
                add(section("route", layers=f"-1,{other}"), width + widths[other])
            case "half" if width % 2 == 0 == widths[other] % 2 and widths[other] > 0:
                add(
                    section("route", layers=f"{other},-1", groups=2, group_id=draw.randint(0, 1)),
                    (width + widths[other]) // 2,
                )
            case "sam":
                add(conv(width, 1, "logistic"), -1)  # nothing else may read it, as its 0 becomes 0.5
                add(section("sam", from_=source), width)
            case "excite":
                add(section("avgpool"), -1)  # nothing else may read a map of this size
                add(conv(4, batch_normalize=0), -1)
                add(conv(width, 1, "logistic", batch_normalize=0), -1)
                add(section("scale_channels", from_=source), width)
            case "pool":
                add(section(draw.choice(["maxpool", "local_avgpool"]), size=2, stride=2), -1)
                add(section("upsample", stride=2), width)
            case "plain":
                add(section(draw.choice(["dropout", "empty", "batchnorm", "activation"])), width)
            case "whole":
                add(section("lrn", size=1), width)
    return layers


@torch.no_grad()
def silence(net, groups, stays, bias=0):
    for index in by_scale(net):
        layer, gone = net.layers[index], ~stays[groups.of_layer[index]]
        layer.bias[gone] = bias
        (layer.scale if hasattr(layer, "scale") else layer.weight)[gone] = 0


def random_choice(groups, seed):
    """About half of the groups, but each layer keeps its first channel."""
    stays = np.random.default_rng(seed).random(len(groups)) < 0.5
    stays[[WHOLE, *(own[0] for own in groups.of_layer.values())]] = True
    return stays


@pytest.mark.parametrize("seeds", long_but([30, 300], 30, slow=[300]))
def test_removing_silent_channels_changes_no_output(seeds):
    removed = 0
    for seed in range(seeds):
        torch.manual_seed(seed)
        net = network(*random_layers(seed))
        groups = find_groups(net.graph, by_scale(net))
        silence(net, groups, stays := random_choice(groups, seed))
        smaller = without_groups(net, groups, stays, channel_means(net, [X]))
        torch.testing.assert_close(smaller(X), net(X), atol=1e-4, rtol=1e-4, msg=f"seed {seed}")
        removed += smaller.graph.flops < net.graph.flops
    assert removed > 0.8 * seeds


@pytest.mark.parametrize("spec", SPECS, ids=lambda spec: spec.names[0])
def test_every_section_says_how_it_prunes_or_is_left_whole(spec):
    cfg = example_cfg(spec, Path())
    net = loaded(
        write(cfg, cfg.read_text().replace("channels=4\n", "channels=4\n" + conv(4), 1).replace("-1,0", "-1,1"))
    )
    groups, x = find_groups(net.graph, by_scale(net)), torch.rand(2, 4, 8, 12)
    silence(net, groups, stays := random_choice(groups, 0))
    torch.testing.assert_close(without_groups(net, groups, stays, channel_means(net, [x]))(x), net(x))


@pytest.mark.parametrize("reader", [conv(8), conv(8, batch_normalize=0), conv(8, groups=2)])
def test_a_constant_channel_is_folded_into_its_reader(reader):
    net = network(conv(8, 3, "mish"), section("maxpool", size=2, stride=2), reader)
    groups = find_groups(net.graph, by_scale(net))
    stays = np.ones(len(groups), bool)
    stays[groups.of_layer[0][:2]] = False
    silence(net, groups, stays, bias=0.7)
    smaller = without_groups(net, groups, stays, channel_means(net, [X]))
    assert smaller.graph.nodes[0].shape.channels <= 6
    torch.testing.assert_close(smaller(X), net(X))


def test_ties_worked_by_hand():
    net = network(
        conv(4), conv(4), section("shortcut", from_=0), conv(4, 3, groups=4), conv(4), section("route", layers="-1,-2")
    )
    own = {index: each.tolist() for index, each in find_groups(net.graph, by_scale(net)).of_layer.items()}
    assert own[0] == own[1] == own[2] == own[3] == [1, 2, 3, 4]
    assert own[5] == [5, 6, 7, 8, 1, 2, 3, 4]
    assert own[-1] == [WHOLE] * 3 and own[6] == [WHOLE] * 6


def test_a_chain_of_ties_makes_one_group():
    """The route moves layer 0's channels along by one, so the shortcut ties each of them to the one before it."""
    net = network(conv(8), conv(1), section("route", layers="1,0"), section("shortcut", from_=0), conv(4))
    groups = find_groups(net.graph, {0: np.full(8, 2, np.float32), 1: np.float32([11])})
    [group] = {*groups.of_layer[0], *groups.of_layer[1]}
    assert groups.importance[group] == (8 * 2 + 11) / 9


def test_the_halves_of_a_grouped_route_lose_their_own_least():
    net = network(conv(4), section("route", layers=-1, groups=2, group_id=1))
    [a, b, c, d] = find_groups(net.graph, {0: np.float32([0.1, 5, 7, 0.2])}).of_layer[0]
    assert a == d != b == c


@pytest.mark.parametrize(
    "layers",
    [
        [conv(8), section("reorg", stride=2)],
        [conv(8), conv(8), conv(8, share_index=1)],
        [conv(8, 1, "normalize_channels")],
    ],
)
def test_what_cannot_be_cut_is_left_whole(layers):
    net = network(*layers)
    assert len(find_groups(net.graph, by_scale(net))) == 1


@torch.no_grad()
def test_the_smallest_scales_go_first_in_bundles_of_16():
    net = network(conv(64), conv(64))
    net.layers[0].scale[10:26] = torch.linspace(-0.01, 0.01, 16)
    smaller = slimmed(net, net.graph.flops - 1)
    assert [node.shape.channels for node in smaller.graph.nodes[:2]] == [48, 64]
    assert smaller.layers[0].scale.abs().min() >= 0.5


def test_by_the_loss_a_channel_that_nothing_reads_goes_first_whatever_its_scale():
    net = network(conv(16))
    with torch.no_grad():
        net.layers[0].scale[:8], net.layers[1].weight[:, :8] = 9, 0
    pixels = (255 * X).byte().permute(0, 2, 3, 1)
    groups = find_groups(
        net.graph, by_loss(net, [MiniBatch(0, pixels, torch.tensor([[0, 0, 0.5, 0.5, 0.4, 0.4]]), [])])
    )
    stays = choose(net.graph, groups, net.graph.flops - 1, weighs_work=True)
    assert stays[groups.of_layer[0]].tolist() == [False] * 8 + [True] * 8


@pytest.mark.parametrize(
    "name", long_but(sorted(path.stem for path in (ROOT / "cfg").glob("yolo*.cfg")), "yolo-fastest-1.1")
)
def test_every_bundled_detector_prunes_to_half(name, monkeypatch):
    if name == "yolo9000":
        monkeypatch.chdir(shared("cfg/alexeyab"))  # for its tree
    net = loaded(name)
    smaller = slimmed(net, net.graph.flops / 2)
    assert 0.45 < smaller.graph.flops / net.graph.flops <= 0.5
    assert [head.shape for head in smaller.graph.heads] == [head.shape for head in net.graph.heads]
