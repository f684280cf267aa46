"""Batch norm's statistics are refreshed while they are young, and training never sees that."""

import pytest
import torch
import torch.nn.functional as F

import darknet_py as dn
from darknet_py.training import update


def first_layer(cfg, weights):
    return dn.load(cfg, weights, device="cpu").layers[0]


def test_final_has_the_statistics_of_its_weights_and_last_the_running_ones(data, recipe):
    cfg = recipe("batch=16\nsubdivisions=1\nmax_batches=2\nflip=0", head="jitter=0")
    run = dn.train(data, cfg, seed=0, map=True, device="cpu")
    final, last = first_layer(cfg, run.weights), first_layer(cfg, run.weights.with_name("toy_last.weights"))
    samples = dn.Dataset(data, cfg)
    with torch.no_grad():
        outputs = F.conv2d(samples.collate(list(samples))[0], final.weight, stride=2, padding=1)
    variance = outputs.var((0, 2, 3))
    assert final.variance.tolist() == pytest.approx(variance.tolist(), rel=0.5)
    assert last.variance.tolist() == pytest.approx((variance * (1 - 0.99**2)).tolist(), rel=0.5)
    assert torch.equal(final.weight, last.weight)
    assert torch.equal(run.network.layers[0].variance, final.variance)
    assert run.best.read_bytes() == run.weights.read_bytes()


def test_a_run_goes_on_from_final_as_if_it_had_never_stopped(data, recipe):
    whole = dn.train(data, recipe(), seed=0, backup="whole", device="cpu").weights
    part = dn.train(data, recipe(), seed=0, max_batches=2, backup="parts", device="cpu").weights
    with pytest.warns(dn.DarknetWarning, match="are kept in"):
        dn.train(data, recipe(), part, backup="parts", device="cpu")
    for label in ("last", "final"):
        assert len({each.with_name(f"toy_{label}.weights").read_bytes() for each in (whole, part)}) == 1


def test_settled_statistics_are_left_alone(data, recipe, monkeypatch):
    monkeypatch.setattr(update, "YOUNG_UNDER", 8)
    final = dn.train(data, recipe(), device="cpu").weights
    assert final.read_bytes() == final.with_name("toy_last.weights").read_bytes()
