"""A card that torch counts but cannot use."""

from unittest.mock import Mock

import pytest
from support import DEMO

import darknet_py as dn

NO_KERNEL = "CUDA error: no kernel image is available for execution on the device\nFor debugging consider passing..."
OLD_DRIVER = "The NVIDIA driver on your system is too old (found version 12040). Please update your GPU driver"


@pytest.mark.parametrize(
    ("failure", "capability", "advice"),
    [
        (NO_KERNEL, (6, 1), "on the device. The Simulated .* is older than this wheel: .*cu126"),
        (NO_KERNEL, (3, 5), "too old for any wheel"),
        (NO_KERNEL, (12, 0), "the newest CUDA"),
        (OLD_DRIVER, (8, 6), "Update NVIDIA's driver, or .*cu126"),
        ("CUDA error: out of memory", (8, 6), "out of memory$"),
    ],
)
def test_it_gives_way_if_we_picked_it_and_is_an_error_if_named(failure, capability, advice, gpu):
    gpu.kernel, gpu.capability = Mock(side_effect=RuntimeError(failure)), capability
    with pytest.warns(dn.DarknetWarning, match=f"^the CPU is used, since torch .* cannot run on cuda: .*{advice}"):
        assert dn.load(*DEMO[:2]).layers[0].weight.is_cpu
    with pytest.raises(dn.DarknetError, match=advice):
        dn.Detector(*DEMO[:2], device="cuda")


def test_the_demo_runs_beside_an_old_card(gpu, cli):
    gpu.kernel, gpu.capability = Mock(side_effect=RuntimeError(NO_KERNEL)), (7, 0)
    result = cli("demo")
    assert result.stderr.count("cu126") == 1
    assert "triangle" in result.stdout


def test_the_cpu_that_takes_over_computes_in_fp32(gpu, data, recipe):
    gpu.kernel, gpu.capability = Mock(side_effect=RuntimeError(NO_KERNEL)), (6, 1)
    with pytest.warns(dn.DarknetWarning, match="^the CPU is used, in fp32"):
        assert dn.Detector(*DEMO[:2], precision="tf32").engine == "native"
    with pytest.warns(dn.DarknetWarning, match="^the CPU is used, in fp32"):
        assert dn.train(data, recipe(), precision="tf32", workers=0).weights.exists()
