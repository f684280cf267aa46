"""The sections that carry a state."""

from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from support import noise, recorded, recording, tolerates_warnings, weights_bytes, write
from videos import network_camera

import darknet_py as dn
from darknet_py.conversion.tracing import onnx_runner


@tolerates_warnings
@pytest.mark.parametrize("name", recorded("sequences"))
def test_sequences_match_c(name, device):
    cfg, weights, c = recording("sequences", name)
    net, state = dn.load(cfg, weights, device=device).requires_grad_(False), {}
    for call, x in enumerate(torch.from_numpy(c["input"]).to(device)):
        for index, output in enumerate(net.layer_outputs(x.view(1, *net.graph.input_shape), state)):
            np.testing.assert_allclose(output.flatten().cpu(), c[f"layer{index}"][call], rtol=1e-4, atol=1e-4)
    assert call == 2


@pytest.fixture
def counter(tmp_path):
    """A classifier whose first class leads by the number of frames so far, in logits."""
    text = "[net]\nwidth=1\nheight=1\nchannels=1\n[rnn]\noutput=2\nhidden=1\nactivation=linear\n[softmax]"
    inward, inner, outward = [1, 0], [0, 1], [0, 0, 1, 0]  # biases, then weights
    return write(tmp_path / "a.cfg", text), write(tmp_path / "a.weights", weights_bytes(inward + inner + outward))


def counts(results):
    return [round(float(np.log(ranked.score[0] / ranked.score[1]))) for ranked in results]


def test_the_state_lasts_for_one_source(counter, device):
    video = cv2.VideoWriter("a.avi", cv2.VideoWriter.fourcc(*"MJPG"), 10, (64, 48))
    for seed in range(3):
        video.write(noise(seed=seed))
    video.release()
    cv2.imwrite("a.png", noise())
    classifier = dn.Classifier(*counter, device=device)
    assert counts(classifier.stream(["a.avi", "a.avi", "a.png", "a.png"], batch=2)) == [1, 2, 3, 1, 2, 3, 1, 1]
    assert counts(classifier.stream([noise()] * 2)) == [1, 2]
    assert counts(classifier(noise()) for _ in range(2)) == [1, 1]


def test_each_camera_has_a_state_of_its_own(counter):
    with network_camera(range(40)) as first, network_camera(range(40)) as second:
        results = list(dn.Classifier(*counter).stream([first, second], on_error=lambda _: None))
    assert first in {ranked.source for ranked in results[40:]}  # so they did come mixed
    assert counts(results) == [ranked.frame + 1 for ranked in results]


def test_an_export_takes_and_gives_the_state(counter):
    dn.convert(*counter, out="a.onnx", raw=True)
    logits, state = onnx_runner(Path("a.onnx"))(
        np.zeros((1, 1, 1, 1), np.float32), np.full((1, 1, 1, 1), 4, np.float32)
    )
    assert (logits.ravel().tolist(), state.item()) == ([5, 0], 5)


def test_an_engine_with_no_state_is_refused(counter):
    with pytest.raises(dn.DarknetError, match="carries a state"):
        dn.Classifier(*counter, engine="openvino")


def test_history_holds_the_newest_frame_first(tmp_path):
    cfg = write(tmp_path / "a.cfg", "[net]\nwidth=1\nheight=1\nchannels=1\n[history]\nhistory_size=2")
    net, state = dn.load(cfg, device="cpu"), {}
    outputs = [net(torch.full((1, 1, 1, 1), value), state)[0].flatten().tolist() for value in (1.0, 2.0, 3.0)]
    assert outputs == [[1, 0], [2, 1], [3, 2]]
