"""The processes that load pictures."""

import multiprocessing
import sys
from functools import partial
from types import SimpleNamespace

import cv2
import pytest
import torch
from torch.utils.data import DataLoader

import darknet_py as dn
from darknet_py.training import loader as workers
from darknet_py.training.loader import MiniBatch


def start_workers_by(method, monkeypatch):
    """A mini-batch that never comes is then an error, and not a hang."""
    context = multiprocessing.get_context(method)
    monkeypatch.setattr(workers, "DataLoader", partial(DataLoader, multiprocessing_context=context, timeout=60))


def fill_shared_memory(free, monkeypatch):
    def refuse(*_):
        raise RuntimeError("unable to allocate shared memory: No space left on device")

    start_workers_by("fork", monkeypatch)  # so that they inherit these
    monkeypatch.setattr(torch.UntypedStorage, "_share_fd_cpu_", refuse)
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=free))


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has /dev/shm")
@pytest.mark.parametrize("free", [4096, 2**40], ids=["small", "taken meanwhile"])
def test_a_full_dev_shm_changes_nothing(free, data, recipe, monkeypatch):
    alone = dn.train(data, recipe(), seed=1, workers=0, backup="alone", device="cpu")
    fill_shared_memory(free, monkeypatch)
    run = dn.train(data, recipe(), seed=1, workers=2, backup="full", device="cpu")
    assert run.weights.read_bytes() == alone.weights.read_bytes()


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has /dev/shm")
def test_with_no_room_anywhere_the_run_ends_and_says_why(data, recipe, monkeypatch):
    fill_shared_memory(4096, monkeypatch)
    monkeypatch.setattr(workers, "tempfile", SimpleNamespace(TemporaryFile=partial(open, "/dev/full", "wb")))
    with pytest.raises(dn.DarknetError, match=r"No space left on device.*workers=0"):
        dn.train(data, recipe(), workers=1, device="cpu")


class CountingThreads:
    def __getitem__(self, number):
        return MiniBatch(cv2.getNumThreads(), torch.zeros(1), torch.zeros(1), [])


@pytest.mark.long
def test_a_spawned_worker_has_one_opencv_thread_and_uses_shared_memory(monkeypatch):
    monkeypatch.setenv("OPENCV_FOR_THREADS_NUM", "4")
    start_workers_by("spawn", monkeypatch)
    [mini_batch] = workers.load(CountingThreads(), iter([0]), 1, torch.device("cpu"))
    assert mini_batch.number == 1
    assert mini_batch.pixels.is_shared()


def test_the_share_of_time_spent_waiting_for_pictures_is_told(monkeypatch, caplog):
    clock = SimpleNamespace(now=0, perf_counter=lambda: clock.now)
    monkeypatch.setattr(workers, "time", clock)

    def slowly():
        for number in range(101):
            clock.now += 1
            yield number

    with caplog.at_level("INFO", "darknet_py"):
        for _ in workers._reporting_the_wait(slowly(), 2):
            clock.now += 3
    assert caplog.messages == ["25% of the time has gone on waiting for pictures, with workers=2"]
