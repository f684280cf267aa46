"""TF32, and the precisions that a card only emulates."""

import numpy as np
import pytest
from support import DEMO

import darknet_py as dn


def test_tf32_is_used_only_when_it_is_asked_for(gpu):
    exact = dn.Detector(*DEMO[:2], engine="torch", device="cpu")(DEMO[2]).xyxy
    errors = [np.abs(dn.Detector(*DEMO[:2], precision=name)(DEMO[2]).xyxy - exact).max() for name in ("fp32", "tf32")]
    assert errors[0] < 1e-3 < errors[1] < 1


def test_training_in_tf32(gpu, data, recipe):
    runs = [dn.train(data, recipe(), seed=0, precision=name, backup=name, workers=0) for name in ("fp32", "tf32")]
    assert 1e-6 < abs(runs[1].loss / runs[0].loss - 1) < 1e-2
    with pytest.raises(dn.DarknetError, match="tf32 is for CUDA"):
        dn.train(data, recipe(), precision="tf32", device="cpu")


@pytest.mark.parametrize("precision", ["tf32", "bf16"])
def test_a_t4_is_told_to_use_fp16(precision, gpu):
    gpu.capability = (7, 5)
    with pytest.warns(dn.DarknetWarning, match=f"has no {precision}, so that is emulated; fp16 is faster"):
        dn.Detector(*DEMO[:2], precision=precision)
