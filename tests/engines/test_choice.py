"""A new engine is one class and one row of the table, which `auto`, `bench` and the errors then know."""

import logging

import numpy as np
import pytest
import torch
from support import DEMO

import darknet_py as dn
from darknet_py.base.errors import UnsuitedError
from darknet_py.engines import choice
from darknet_py.engines.engine import Engine
from darknet_py.engines.spec import EngineSpec
from darknet_py.network.load import build


class PlainEngine(Engine):
    def __init__(self, model, options):
        super().__init__("plain", model.graph)
        self.network = build(model).requires_grad_(False)

    def forward(self, x, state=None):
        return self.network(torch.from_numpy(x).permute(0, 3, 1, 2))

    def head_inputs(self, outputs):
        return [output.numpy() for output in outputs]


def refuse(model, options):
    raise UnsuitedError("fussy lacks a layer")


def put_first(monkeypatch, **specs):
    monkeypatch.setattr(choice, "ENGINES", specs | choice.ENGINES)


def test_a_new_engine_detects_and_is_timed(monkeypatch, cli):
    monkeypatch.setitem(choice.ENGINES, "plain", EngineSpec(PlainEngine))
    found, expected = (dn.Detector(*DEMO[:2], engine=name, device="cpu")(DEMO[2]) for name in ("plain", "torch"))
    assert len(found) == 3
    np.testing.assert_allclose(found.xyxy, expected.xyxy, atol=0.01)
    assert "\nplain " in cli("bench", *DEMO[:2], "--engine", "plain", "--seconds", 0, "--device", "cpu").stdout
    with pytest.raises(dn.DarknetError, match="plain has no fp16, which needs the engine torch or compile"):
        dn.Detector(*DEMO[:2], engine="plain", precision="fp16")


def test_auto_takes_the_first_engine_that_is_automatic(monkeypatch, model):
    put_first(monkeypatch, named=EngineSpec(None, is_automatic=False), plain=EngineSpec(PlainEngine))
    assert dn.Detector(*model, device="cpu").engine == "plain"


def test_auto_passes_over_an_engine_that_cannot_start_and_says_why(monkeypatch, model, caplog):
    put_first(monkeypatch, fussy=EngineSpec(refuse), plain=EngineSpec(PlainEngine))
    with caplog.at_level(logging.INFO, "darknet_py"):
        assert dn.Detector(*model, device="cpu").engine == "plain"
    assert "since fussy lacks a layer" in caplog.text
    with pytest.raises(dn.DarknetError, match="fussy lacks a layer"):
        dn.Detector(*model, engine="fussy")


def test_auto_takes_torch_for_bf16_where_openvino_would_only_emulate_it(monkeypatch, model, recwarn):
    monkeypatch.setattr("darknet_py.engines.openvino.OpenVino.has_bf16", lambda self: False)
    assert dn.Detector(*model, device="cpu", precision="bf16").engine == "torch"
