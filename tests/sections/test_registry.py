"""A section is one class in sections/, one in layers/, and a line in the table of layers."""

from collections import Counter
from dataclasses import replace

import pytest
import torch
from support import weights_bytes, write

import darknet_py as dn
from darknet_py.formats.weights import Param
from darknet_py.layers.layer import Layer
from darknet_py.layers.registry import LAYERS
from darknet_py.sections import registry
from darknet_py.sections.spec import Spec


def test_the_two_tables_agree():
    assert sorted(LAYERS) == sorted(spec.names[0] for spec in registry.SECTIONS)


def test_no_name_is_taken_twice():
    counts = Counter(name.lower() for spec in registry.SECTIONS for name in spec.names)
    assert [name for name, count in counts.items() if count > 1] == []


def test_every_class_with_a_name_is_in_the_table():
    def descendants(base):
        return {each for child in base.__subclasses__() for each in (child, *descendants(child))}

    ours = {spec for spec in descendants(Spec) if spec.__module__.startswith("darknet_py")}
    assert {spec for spec in ours if "names" in vars(spec)} == set(registry.SECTIONS)


class GainSpec(Spec):
    names = ("gain",)

    start: float = 1

    def params(self, *inputs):
        yield Param("weight", (inputs[0].channels,), initial=self.start, is_weight=True, decays=True)


def test_a_spec_is_frozen_and_compares_by_its_keys():
    spec = GainSpec(start=2)
    assert spec == replace(GainSpec(), start=2) != GainSpec()
    assert Spec() != registry._BY_NAME["empty"]()
    with pytest.raises(AttributeError, match="frozen"):
        spec.start = 3
    with pytest.raises(TypeError, match="strat"):
        replace(spec, strat=3)


class Gain(Layer[GainSpec]):
    def forward(self, x):
        return x * self.weight[:, None, None]


def test_a_new_section_runs_and_saves_once_it_is_in_both_tables(tmp_path, monkeypatch):
    cfg = write(tmp_path / "a.cfg", "[net]\nwidth=1\nheight=1\nchannels=2\n[gain]\nstart=3")
    with pytest.raises(dn.DarknetError, match=r"\[gain\] is not a section"):
        dn.load(cfg)
    monkeypatch.setitem(registry._BY_NAME, "gain", GainSpec)
    with pytest.raises(NotImplementedError, match="enter its class in LAYERS"):
        dn.load(cfg)
    monkeypatch.setitem(LAYERS, "gain", Gain)
    net = dn.load(cfg, device="cpu")
    assert net(torch.full((1, 2, 1, 1), 2.0))[0].flatten().tolist() == [6, 6]
    net.save_weights("a.weights")
    assert (tmp_path / "a.weights").read_bytes() == weights_bytes([3, 3], 0)
