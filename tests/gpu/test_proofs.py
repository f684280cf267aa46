"""A device proves itself against the CPU."""

import os
from pathlib import Path

import pytest
import torch
from support import DEMO, write

import darknet_py as dn
from darknet_py.network import devices, proof


def wrong(*names, factor=1.5):
    """A kernel in which these operations give every other channel too large."""

    def kernel(name, args, result):
        if name in names:
            for tensor in result if isinstance(result, tuple) else [result]:
                if tensor is not None:
                    tensor[(slice(None),) * (tensor.dim() > 1) + (slice(None, None, 2),)] *= factor
        return result

    return kernel


def is_checked(caplog, job):
    caplog.clear()
    with caplog.at_level("INFO"):
        job()
    return "against the CPU" in caplog.text


@pytest.mark.parametrize("gpu", ["cuda", "mps"], indirect=True)
def test_load_gives_way_or_says_what_differed(gpu, monkeypatch):
    gpu.kernel = wrong("convolution", factor=1.001)
    with pytest.warns(dn.DarknetWarning, match="^the CPU is used, since the forward pass of .*shapes.cfg is wrong on"):
        assert dn.load(*DEMO[:2]).layers[0].weight.is_cpu
    with pytest.raises(dn.DarknetError, match=r"the output of layer 7 .* differs from the CPU's by 0\.\d+%"):
        dn.load(*DEMO[:2], device=gpu.kind)
    monkeypatch.setenv("DARKNET_PY_TRUST_DEVICE", "1")
    assert dn.load(*DEMO[:2]).layers[0].weight.device == gpu.device


def test_load_draws_the_same_values_as_on_a_cpu(gpu):
    drawn = []
    for device in ("cuda", "cpu"):
        torch.manual_seed(1)
        drawn.append((dn.load(DEMO[0], device=device).cpu().state_dict(), torch.get_rng_state()))
    torch.testing.assert_close(*drawn, rtol=0, atol=0)


def test_a_pass_is_remembered_for_the_model_the_device_the_driver_and_torch(gpu, model, caplog, monkeypatch):
    def load():
        proof._passed.clear()  # as in a new process
        dn.load(*model)

    driver = write(Path("bin/nvidia-smi"), "#!/bin/sh\necho 999.1")
    driver.chmod(0o755)
    changes = [
        lambda: None,
        lambda: dn.load(model[0], device="cpu").save_weights(model[1]),
        lambda: write(model[0], model[0].read_text().replace("leaky", "relu")),
        lambda: setattr(gpu, "name", f"{gpu.name} Ti"),
        lambda: monkeypatch.setenv("PATH", f"{driver.parent.absolute()}{os.pathsep}{os.environ['PATH']}"),
        lambda: monkeypatch.setattr(torch, "__version__", "9.9"),
    ]
    for change in changes:
        change()
        devices._nvidia_driver.cache_clear()
        assert [is_checked(caplog, load) for _ in range(2)] == [True, False]
    devices._nvidia_driver.cache_clear()
