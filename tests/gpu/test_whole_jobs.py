"""Whole jobs on the simulated GPU: their results are the CPU's, and they copy and wait no more than they must."""

import json
from pathlib import Path
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
from support import DEMO, assert_same, noise, shapes, write

import darknet_py as dn
from darknet_py import dnn

every_kind = pytest.mark.parametrize("gpu", ["cuda", "mps"], indirect=True)


@every_kind
def test_detect(gpu, cli):
    cli("detect", *DEMO, "--json", "cpu.json", "--device", "cpu")
    assert not gpu.counts
    cli("detect", *DEMO, "--json", "gpu.json")
    assert gpu.counts["downloads"]
    ours, theirs = (json.loads(Path(name).read_text())[0]["objects"] for name in ("gpu.json", "cpu.json"))
    assert len(theirs) == 3
    for one, other in zip(ours, theirs, strict=True):
        assert one["relative_coordinates"] == pytest.approx(other["relative_coordinates"], abs=1e-5)
        assert one["confidence"] == pytest.approx(other["confidence"], abs=1e-5)


@every_kind
@pytest.mark.parametrize("letterbox", [False, True])
def test_a_batch_is_one_transfer_each_way(letterbox, gpu):
    pictures = [picture[:, : picture.shape[1] - index // 2 * 3] for index, picture in enumerate(shapes(12))]
    detector, on_cpu = (dn.Detector(*DEMO[:2], letterbox=letterbox, device=device) for device in (None, "cpu"))
    gpu.counts.clear()
    for picture, found in zip(pictures, list(detector.stream(pictures, batch=4)), strict=True):
        assert_same(found, on_cpu(picture))
    assert (gpu.counts["uploads"], gpu.counts["downloads"]) == (3, 3)
    if gpu.kind == "cuda":  # the host waits to count the head's candidates, and for them to come back
        assert (gpu.counts["waits"], gpu.counts["replays"]) == (3 * 2, 2)


def test_nms_runs_while_the_gpu_has_the_next_batch(gpu, monkeypatch):
    pictures = shapes(5)
    detector, on_cpu = (dn.Detector(*DEMO[:2], device=device) for device in ("cuda", "cpu"))
    engine, events = detector._pipeline.engine, []
    monkeypatch.setattr(engine, "batch", 2)

    def noting(letter, step):
        return lambda *given: (events.append(letter), step(*given))[1]

    for letter, name in {"F": "forward", "C": "candidates", "N": "_survivors"}.items():
        monkeypatch.setattr(engine, name, noting(letter, getattr(engine, name)))
    results = []
    with pytest.raises(dn.DarknetError, match="no such file"):
        results.extend(detector.stream([*pictures, "absent.png"]))
    assert "".join(events) == "FC" + "FNNC" * 2 + "N"
    for picture, found in zip(pictures, results, strict=True):
        assert_same(found, on_cpu(picture))


@pytest.mark.parametrize("channels", [1, 3, 4])
def test_a_classifier_of_any_channels(channels, gpu, tmp_path):
    text = f"[net]\nwidth=9\nheight=7\nchannels={channels}\n[connected]\noutput=5\nactivation=linear\n[softmax]"
    net, names = dn.load(write(tmp_path / "a.cfg", text), device="cpu"), list("abcde")
    pictures = [noise(), noise(5, 31)]
    ours, theirs = (dn.Classifier(net, names=names, device=device).stream(pictures) for device in ("cuda", "cpu"))
    np.testing.assert_allclose([each.score for each in ours], [each.score for each in theirs], atol=1e-5)


@every_kind
def test_map(gpu, data):
    ours, theirs = (dn.evaluate(data, *DEMO[:2], device=device).map for device in (None, "cpu"))
    assert gpu.counts["downloads"]
    assert ours == pytest.approx(theirs, abs=1e-4)
    assert theirs > 0.2


@every_kind
def test_training_scoring_and_resuming(gpu, data, recipe):
    options = {"seed": 1, "map": True, "workers": 0}
    on_cpu = dn.train(data, recipe(), backup="cpu", device="cpu", **options)
    half = dn.train(data, recipe(), backup="gpu", max_batches=2, **options)
    whole = dn.train(data, recipe(), half.weights, backup="resumed", **options)
    assert whole.network.layers[0].weight.device == gpu.device
    assert whole.loss == pytest.approx(on_cpu.loss, rel=1e-5)
    np.testing.assert_allclose(*(np.fromfile(run.weights, "<f4", offset=20) for run in (whole, on_cpu)), atol=1e-5)


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("keys", ["", "adam=1\nema_alpha=0.9\ntry_fix_nan=1"])
def test_an_update_waits_once(keys, precision, gpu, data, recipe):
    counts = []

    def take_counts(_):
        counts.append(dict(gpu.counts))
        gpu.counts.clear()

    dn.train(data, recipe(keys, head="iou_loss=ciou"), precision=precision, workers=0, on_update=take_counts)
    # Each of the two mini-batches sends its pixels and its truths. The first update also sends the constants.
    assert counts[1:] == [{"uploads": 4, "downloads": 1, "waits": 1}] * 3


@pytest.mark.parametrize(("wrap", "batch", "taken"), [(iter, None, 1), (lambda each: [each], None, 1), (iter, 4, 4)])
def test_a_generators_first_result_comes_at_once(wrap, batch, taken, gpu, model):
    pictures = iter([noise()] * 20)
    next(dn.Detector(*model).stream(wrap(pictures), batch))
    assert len(list(pictures)) == 20 - taken


def test_dnns_profile_lasts_until_the_results_are_back(gpu, model, monkeypatch):
    net = dnn.readNetFromDarknet(*model)
    net.setPreferableTarget(dnn.DNN_TARGET_CUDA)
    net.setInput(dnn.blobFromImage(noise(), 1 / 255, (32, 32)))
    clock = SimpleNamespace(perf_counter=lambda: gpu.counts["waits"])  # time passes only while the host waits
    monkeypatch.setattr("darknet_py.compat.opencv_net.time", clock)
    net.forward()
    before = gpu.counts["waits"]
    net.forward()
    assert net.getPerfProfile()[0] == (gpu.counts["waits"] - before) * cv2.getTickFrequency() > 0


@pytest.mark.parametrize(("device", "said"), [("cpu", "continuing exactly, from"), ("cuda", "continuing from")])
def test_only_a_cpu_promises_to_resume_exactly(device, said, gpu, data, recipe, cli):
    data.write_text(f"{data.read_text()}saveweights = 2\n")
    arguments, options = ("train", data, recipe()), ("--workers", 0, "--device", device, "--backup")
    cli(*arguments, *options, "first")
    assert said in cli(*arguments, "first/toy_2.weights", *options, "second").stderr
