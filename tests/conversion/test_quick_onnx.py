"""The engines that build on ONNX outlive torch's older exporter."""

import sys

import pytest
import torch
from support import STORED, tolerates_warnings

import darknet_py as dn

pytestmark = tolerates_warnings


@pytest.fixture(autouse=True)
def without_the_older_exporter(monkeypatch, tmp_path):
    """Take `dynamo` out of the arguments of torch.onnx.export, and start with an empty cache."""
    real = torch.onnx.export

    def export(*arguments, **options):
        if "dynamo" in options:
            raise TypeError("export() got an unexpected keyword argument 'dynamo'")
        return real(*arguments, **options)

    monkeypatch.setattr(torch.onnx, "export", export)
    monkeypatch.setenv("DARKNET_PY_CACHE", str(tmp_path / "cache"))


@pytest.mark.parametrize("engine", ["onnxruntime", "openvino"])
def test_the_newer_exporter_takes_over(engine, capfd):
    files = STORED / "spp.cfg", STORED / "spp.weights"
    assert dn.verify(*files, against=STORED / "spp-plain-v1.npz", engine=engine).verdict == "equal"
    assert capfd.readouterr() == ("", "")


def test_without_onnxscript_an_engine_says_so_and_auto_takes_torch(model, monkeypatch):
    monkeypatch.setattr("darknet_py.conversion.tracing.find_spec", lambda name: None)
    with pytest.raises(dn.DarknetError, match=r"Install it with: .* -m pip install onnxscript"):
        dn.Detector(*model, engine="onnxruntime")
    monkeypatch.setitem(sys.modules, "llvmlite.binding", None)  # The native engine would come first.
    assert dn.Detector(*model, device="cpu").engine == "torch"
