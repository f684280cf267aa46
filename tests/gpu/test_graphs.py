"""CUDA graphs and cuDNN's tuning."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import DEMO, assert_same, noise, shapes

import darknet_py as dn


def assert_right(detector, pictures):
    on_cpu = dn.Detector(*DEMO[:2], device="cpu")
    for picture, found in zip(pictures, detector.stream(pictures, batch=len(pictures)), strict=True):
        assert_same(found, on_cpu(picture))


def test_the_batch_sizes_share_a_pool_that_the_largest_started(gpu):
    detector, pictures = dn.Detector(*DEMO[:2]), shapes(6)
    for start, size in enumerate([1, 3, 2, 1, 3, 2, 1, 3, 2]):
        assert_right(detector, pictures[start % 4 :][:size])
    assert len(gpu.graphs) == 3
    assert len({graph.pool() for graph in gpu.graphs}) == 1
    del detector
    assert not gpu.graphs


def test_two_cameras_with_a_detector_each(gpu):
    def slowly(name, args, result):  # so that the other thread gets its turn during a capture
        threading.Event().wait(0.002 if gpu.capturing else 0)
        return result

    def watch(detector):
        for size in (1, 1, 2, 2, 3, 3):
            both_are_ready.wait(timeout=60)
            assert_right(detector, shapes(size))

    detectors, both_are_ready = [dn.Detector(*DEMO[:2]) for _ in range(2)], threading.Barrier(2)
    gpu.kernel = slowly
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(watch, detectors))
    assert len(gpu.graphs) == 2


def test_threads_share_one_detector(gpu):
    detector = dn.Detector(*DEMO[:2])
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda picture: assert_right(detector, [picture]), shapes(9)))
    assert gpu.counts["replays"] >= 8


def test_after_a_failed_capture_it_runs_eagerly(gpu):
    detector, gpu.can_capture = dn.Detector(*DEMO[:2]), False
    with pytest.warns(dn.DarknetWarning, match="without a CUDA graph.*previous error during capture") as warned:
        for _ in range(4):
            assert_right(detector, shapes(3))
    assert len(warned) == 1
    assert not gpu.graphs


@pytest.mark.parametrize(
    ("job", "is_deterministic", "expected"),
    [("detect", False, True), ("detect", True, False), ("train", False, True), ("train at random sizes", False, False)],
)
def test_cudnn_tunes_where_the_size_is_fixed(job, is_deterministic, expected, gpu, model, data, recipe, monkeypatch):
    def watch(name, args, result):
        seen.extend([torch.backends.cudnn.benchmark] * ("conv" in name))
        return result

    monkeypatch.setattr(torch.backends.cudnn, "deterministic", is_deterministic)
    seen, gpu.kernel = [], watch
    if job == "detect":
        list(dn.Detector(*model).stream([noise()] * 3))  # a batch size that the proof has not captured
    else:
        cfg = recipe(head="random=1" * ("random" in job))
        dn.train(data, cfg, max_batches=1, workers=0, on_update=lambda _: setattr(gpu, "kernel", lambda *call: call[2]))
    assert seen[-1] == expected
    assert not torch.backends.cudnn.benchmark


def test_lack_of_memory_in_a_capture_halves_the_batch_and_keeps_the_graphs(gpu):
    def too_large_for_a_pool(name, args, result):
        if gpu.capturing and name == "conv2d" and len(result) > 3:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return result

    detector, gpu.kernel = dn.Detector(*DEMO[:2]), too_large_for_a_pool
    for _ in range(3):
        assert_right(detector, shapes(6))
    assert gpu.graphs
