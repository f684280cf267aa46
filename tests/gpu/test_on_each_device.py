"""Whole jobs on every device that is at hand. scripts/check_gpu.py runs these on a real GPU."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import DEMO, assert_same, shapes

import darknet_py as dn


@pytest.mark.parametrize("detectors", [1, 3])
def test_threads_with_one_detector_or_one_each(detectors, device):
    def watch(detector):
        for size in (1, 1, 2, 2, 4, 4, 1, 2):
            all_are_ready.wait(timeout=120)
            for found, wanted in zip(detector.stream(pictures, batch=size), expected, strict=True):
                assert_same(found, wanted)

    pictures, all_are_ready = shapes(4), threading.Barrier(3)
    expected = list(dn.Detector(*DEMO[:2], device="cpu").stream(pictures))
    made = [dn.Detector(*DEMO[:2], engine="torch", device=device) for _ in range(detectors)]
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(watch, made * (3 // detectors)))


@pytest.mark.parametrize("gpu", ["mps"], indirect=True)
def test_two_threads_never_use_mps_at_once(gpu):
    def kernel(name, args, result):
        if not in_use.acquire(blocking=False):
            overlaps.append(name)
            return result
        time.sleep(1e-4)  # which lets the other thread run
        in_use.release()
        return result

    def count(picture):
        return len(shared(picture)), len(dn.Detector(*DEMO[:2], device="mps")(picture))

    in_use, overlaps = threading.Lock(), []
    shared = dn.Detector(*DEMO[:2], device="mps")
    gpu.kernel = kernel
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(count, [DEMO[2]] * 4)) == [(3, 3)] * 4
    assert overlaps == []


def test_the_score_of_a_run_is_that_of_its_weights_on_a_cpu(data, device):
    run = dn.train(
        data, *DEMO[:2], clear=True, map=True, seed=0, max_batches=2, batch=4, set="burn_in=0", device=device
    )
    assert run.best_score > 0.2
    assert run.best_score == pytest.approx(dn.evaluate(data, DEMO[0], run.best, device="cpu").map, abs=1e-3)


def test_a_resumed_run_ends_where_a_whole_one_does(data, recipe, device):
    """The bytes are the same only on a CPU."""
    options = {"seed": 1, "device": device, "workers": 1}
    whole = dn.train(data, recipe(), backup="whole", **options)
    half = dn.train(data, recipe(), backup="half", max_batches=2, **options)
    resumed = dn.train(data, recipe(), half.weights, backup="resumed", **options)
    half.weights.with_suffix(".state").unlink()
    forgetful = dn.train(data, recipe(), half.weights, backup="forgetful", **options)
    expected, ours, other = (np.fromfile(run.weights, "<f4", offset=20) for run in (whole, resumed, forgetful))
    assert np.abs(ours - expected).max() < 1e-5 < np.abs(other - expected).max()
