"""Weights are read once, and what runs is what was read."""

import os

import numpy as np
import pytest
from engine_names import USUAL_ENGINES
from support import DEMO, DETECTOR, DETECTOR_FLOATS, fault, weights_bytes, write

import darknet_py as dn
from darknet_py import dnn
from darknet_py.base import cache
from darknet_py.base import files as snapshot


@pytest.mark.parametrize("engine", USUAL_ENGINES)
def test_a_file_that_is_replaced_while_the_engine_starts_poisons_nothing(engine, tmp_path, monkeypatch):
    cfg, original, picture = DEMO
    last = write(tmp_path / "last.weights", original.read_bytes())
    real = cache.fetch

    def fetch(key):
        last.write_bytes(original.read_bytes()[:20].ljust(original.stat().st_size, b"\0"))
        return real(key)

    monkeypatch.setenv("DARKNET_PY_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(cache, "fetch", fetch)
    assert len(dn.Detector(cfg, last, engine=engine)(picture)) == 3
    assert len(dn.Detector(cfg, original, engine=engine)(picture)) == 3


@pytest.mark.parametrize("most_in_memory", [0, 10**9])
def test_the_dnn_stand_in_needs_its_files_only_while_it_reads_them(most_in_memory, model, tmp_path, monkeypatch):
    monkeypatch.setattr(snapshot, "_MOST_IN_MEMORY", most_in_memory)
    expected = dn.load(*model, device="cpu")
    net = dnn.readNetFromDarknet("small.cfg", "small.weights")
    model[1].write_bytes(b"")
    monkeypatch.chdir(tmp_path.parent)
    net.setInput(np.zeros((1, 3, 32, 32), np.float32))
    boxes, _ = expected.decode(expected(expected.layers[0].weight.new_zeros(1, 3, 32, 32)))
    np.testing.assert_allclose(net.forward()[:, :4], boxes[0].detach(), atol=1e-5)


def test_a_network_outlives_its_file(tmp_path):
    cfg = write(tmp_path / "voc.cfg", DETECTOR.replace("classes=2", "classes=20").replace("filters=14", "filters=50"))
    net = dn.load(cfg, weights := write(tmp_path / "voc.weights", weights_bytes(np.zeros(124 + 50 * 65))))
    weights.unlink()
    assert dn.Detector(net).names[19] == "19"


def test_weights_past_the_limit_are_not_read(model):
    os.truncate(model[1], 5_000_000_000)
    with pytest.raises(dn.DarknetError, match="the limit is 4,100,000,000 bytes"):
        dn.load(*model)


@pytest.mark.parametrize("engine", ["native", "torch"])
def test_a_variance_just_below_0_loads_as_in_c(engine):
    cfg, weights, picture = fault("denormal-negative-variance")
    assert len(dn.Detector(cfg, weights, engine=engine)(picture)) == 365


def test_the_header_of_pytorch_ports_is_read_with_a_warning(cli, tmp_path):
    cfg, weights, picture = fault("pytorch-zero-version-header")
    good = weights.with_name("good.weights")
    result = cli("detect", cfg, weights, picture, "--no-save")
    assert "C Darknet would take 16" in result.stderr
    assert result.stdout == cli("detect", cfg, good, picture, "--no-save").stdout
    cli("convert", cfg, weights, "mended.weights")
    mended = (tmp_path / "mended.weights").read_bytes()
    assert mended[:8] == bytes([0, 0, 0, 0, 2, 0, 0, 0]) and mended[20:] == good.read_bytes()[20:]


def test_an_old_header_before_a_bias_of_0_stays_an_old_header(model):
    floats = np.ones(DETECTOR_FLOATS, "<f4")
    floats[0] = 0
    net = dn.load(model[0], write(model[1], np.array([0, 0, 0, 7], "<i4").tobytes() + floats.tobytes()))
    assert net.seen == 7 and net.layers[0].bias.tolist() == [0, 1, 1, 1]


def test_a_file_of_zeros_is_not_taken_for_a_ports(model):
    with pytest.raises(dn.DarknetError, match="nothing but zero bytes"):
        dn.load(model[0], write(model[1], bytes(model[1].stat().st_size)))


@pytest.mark.parametrize("floats", [124, 124 + 20 * 65])
def test_partial_takes_a_backbone_or_another_class_count(floats, model, cli, tmp_path):
    write(model[1], weights_bytes(np.arange(floats), seen=640))
    cli("partial", *model, "small.conv.1", 1)
    assert (tmp_path / "small.conv.1").read_bytes() == weights_bytes(np.arange(124))
    assert "needs 4,156 bytes" in cli("partial", *model, "small.conv.2", 2, status=1).stderr
