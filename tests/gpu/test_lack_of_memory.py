"""A GPU that runs out of memory."""

import pytest
from support import DEMO, assert_same, shapes

import darknet_py as dn


def test_detection_halves_the_batch_and_goes_on(gpu, caplog):
    detector, on_cpu, pictures = dn.Detector(*DEMO[:2]), dn.Detector(*DEMO[:2], device="cpu"), shapes(35)
    gpu.most_pictures = 5
    with caplog.at_level("INFO"):
        for picture, found in zip(pictures, detector.stream(pictures), strict=True):
            assert_same(found, on_cpu(picture))
    assert [message.partition("for ")[2] for message in caplog.messages if "memory" in message] == [
        "16 pictures at a time, so 8 are taken",
        "8 pictures at a time, so 4 are taken",
    ]
    gpu.most_pictures = 0
    with pytest.raises(dn.DarknetError, match=r"too little memory .* use a smaller size"):
        list(detector.stream(pictures))


def test_scoring_during_training_halves_its_batch(gpu, data, recipe):
    dn.train(data, recipe(), workers=0, backup="first")  # the proof takes four pictures
    gpu.most_pictures = 2
    assert dn.train(data, recipe(), map=True, workers=0).best.exists()


def test_a_scoring_that_cannot_run_does_not_end_the_training(gpu, data, recipe):
    def fail_in_inference(name, args, result):
        if name == "conv2d":
            raise RuntimeError("cuDNN error: CUDNN_STATUS_ALLOC_FAILED")
        return result

    dn.train(data, recipe(), map=True, workers=0, backup="first")
    gpu.kernel = fail_in_inference
    with pytest.warns(dn.DarknetWarning, match="iteration 4 is not scored, since there is too little memory"):
        assert dn.train(data, recipe(), map=True, workers=0).weights.exists()


@pytest.mark.parametrize(("precision", "advice"), [("fp32", "size, or precision='fp16'$"), ("fp16", "smaller size$")])
def test_training_says_what_would_fit(precision, advice, gpu, data, recipe):
    gpu.most_pictures = 4
    with pytest.raises(dn.DarknetError, match=f"8 pictures at a time; raise subdivisions.*{advice}"):
        dn.train(data, recipe(), batch=16, precision=precision, workers=0)
