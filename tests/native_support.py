"""What the tests of the engine native share."""

import numpy as np
import pytest
from support import recorded, recording

from darknet_py.model.model import open_model
from darknet_py.native.targets import host_targets

on_every_target = pytest.mark.parametrize("target", host_targets(), ids=lambda target: target.name)

LACKING = {
    "conv-xnor": "xnor",
    "implicit": "implicit",
    "lrn": "lrn",
}  # by recording, what the engine says that it lacks
SUPPORTED = [name for name in recorded("layers") if name not in LACKING]


def assert_matches_c(name, run):
    """`run` takes a model and an (H, W, C) picture, and gives what the heads receive, as (H, W, C)."""
    cfg, weights, c = recording("layers", name)
    model = open_model(cfg, weights)
    for index, output in zip(model.graph.outputs, run(model, c["input"][0].transpose(1, 2, 0)), strict=True):
        expected = c[f"layer{index}"][0] if index >= 0 else c["input"].ravel()
        np.testing.assert_allclose(output.transpose(2, 0, 1).ravel(), expected, rtol=1e-4, atol=1e-4)
