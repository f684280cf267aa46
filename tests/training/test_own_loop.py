"""The pieces for people who train in their own way."""

from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import darknet_py as dn


def test_without_augmentation_item_i_is_picture_i_with_its_labels(data, recipe):
    samples = dn.Dataset(data, recipe("flip=0", head="jitter=0"))
    x, truth = samples.collate([samples[0], samples[-1]])
    assert (len(samples), x.shape, x.dtype) == (16, (2, 3, 32, 32), torch.float32)
    listed = (data.parent / "train.txt").read_text().split()
    for number, picture in enumerate([listed[0], listed[-1]]):
        labels = np.loadtxt(Path(picture).with_suffix(".txt"), ndmin=2)
        assert sorted(truth[truth[:, 0] == number, 1:].tolist()) == pytest.approx(
            np.array(sorted(labels.tolist())), abs=1e-3
        )


@pytest.mark.parametrize("workers", [0, 1])
def test_each_epoch_is_augmented_anew_and_a_seed_repeats_it(workers, data, recipe):
    def two_epochs():
        torch.manual_seed(0)
        samples = dn.Dataset(data, dn.load(recipe("mosaic=1"), device="cpu"), seed=3)
        loader = DataLoader(samples, batch_size=16, num_workers=workers, collate_fn=samples.collate)
        return [x for _ in range(2) for x, _ in loader]

    first, second = two_epochs()
    assert not torch.equal(first, second)
    assert torch.equal(two_epochs()[1], second)


def test_partial_loads_weights_for_other_classes(model, recipe):
    with pytest.warns(dn.DarknetWarning, match="trained for 2 classes"):
        net = dn.load(recipe(), model[1], partial=True, device="cpu")
    assert torch.equal(net.layers[0].weight, dn.load(*model, device="cpu").layers[0].weight)
    assert (net.seen, net.training, len(net.layers[1].weight)) == (0, False, 16)


def test_a_network_trains_as_its_files_do_and_is_left_as_it_was(data, recipe):
    net = dn.load(recipe(), device="cpu")
    net.save_weights("start.weights")
    runs = [
        dn.train(data, *model, seed=0, backup=str(len(model)), device="cpu")
        for model in ([net], [recipe(), "start.weights"])
    ]
    assert runs[0].weights.read_bytes() == runs[1].weights.read_bytes()
    assert net.seen == 0


@pytest.mark.parametrize("options", [{}, {"old_names": ["circle", "square", "triangle"]}])
def test_what_the_user_froze_stays_frozen(options, data, recipe):
    net = dn.load(recipe(), device="cpu")
    net.layers[0].weight.requires_grad_(False)
    trained = dn.train(data, net, device="cpu", **options).network
    assert torch.equal(trained.layers[0].weight, net.layers[0].weight)
    assert not torch.equal(trained.layers[0].scale, net.layers[0].scale)


class WithAnotherLoss(dn.Network):
    def loss(self, *arguments, **options):
        return 2 * super().loss(*arguments, **options)


@pytest.mark.parametrize(("name", "value"), [("loss", torch.nn.functional.mse_loss), ("__class__", WithAnotherLoss)])
def test_a_replaced_loss_is_refused_and_not_ignored(name, value, data, recipe):
    net = dn.load(recipe(), device="cpu")
    setattr(net, name, value)
    with pytest.raises(dn.DarknetError, match="not this network's own"):
        dn.train(data, net, device="cpu")
