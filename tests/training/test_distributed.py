"""Training in the processes that torchrun starts."""

import os
import socket
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import torch.distributed as dist
from support import torchrun, write

import darknet_py as dn
from darknet_py.training.train import joining_the_run

FAILING = """
import itertools, os, sys
import darknet_py as dn
from darknet_py.cli.main import main
from darknet_py.training import update

calls, loss = itertools.count(), update.summed_loss

def fail_in_the_third_update(*arguments, **options):
    if next(calls) == 2 and os.environ["RANK"] == sys.argv[1]:
        raise dn.DarknetError("this one fails")
    return loss(*arguments, **options)

update.summed_loss = fail_in_the_third_update
main(sys.argv[2:])
"""


@pytest.mark.long
def test_two_processes_train_as_one_and_only_the_first_prints(data, recipe):
    cfg = recipe("batch=8\nsubdivisions=4\nlearning_rate=0.01\nunheard_of=1", first="stopbackward=2")
    with pytest.warns(dn.DarknetWarning, match="unheard_of"):
        alone = dn.train(data, cfg, seed=5, backup="alone", device="cpu")
    run = torchrun("-m", "darknet_py", "train", data, cfg, "--seed=5", "--backup=two", "--device=cpu")
    assert run.returncode == 0, run.stderr
    two, one = (np.fromfile(path, "<f4", offset=20) for path in ("two/toy_final.weights", alone.weights))
    np.testing.assert_allclose(two, one, rtol=0, atol=1e-5)
    assert run.stdout == "two/toy_final.weights\n"
    assert [run.stderr.count(text) for text in ("unheard_of", "class names", "4/4", "deprecated")] == [1, 1, 1, 0]


@pytest.mark.long
@pytest.mark.parametrize("failing", [0, 1])
def test_an_error_in_one_process_ends_both(failing, data, recipe):
    """They are started by hand, as on two machines, so that no torchrun ends the second for them."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(server.getsockname()[1]), "GLOO_SOCKET_IFNAME": "lo"}
    command = [sys.executable, write(Path("fail.py"), FAILING), str(failing), "train", data, recipe(), "--device=cpu"]
    runs = [
        subprocess.Popen(
            command, stderr=subprocess.PIPE, text=True, env=os.environ | shared | {"WORLD_SIZE": "2", "RANK": rank}
        )
        for rank in "01"
    ]
    try:
        assert runs[failing].communicate(timeout=120)[1].endswith("error: this one fails\n")
        assert f"error: process {1 - failing} stops, as another has" in runs[1 - failing].communicate(timeout=20)[1]
    finally:
        for run in runs:
            run.kill()
    assert [run.returncode for run in runs] == [1, 1]
    assert dn.load(recipe(), data.parent / "backup/toy_last.weights").seen == 8


@pytest.fixture
def mocked_group(monkeypatch):
    """The first of two processes, with nothing behind torch.distributed."""
    calls = Mock()
    monkeypatch.setenv("WORLD_SIZE", "2")
    for name in ("init_process_group", "destroy_process_group", "get_rank", "get_world_size"):
        monkeypatch.setattr(dist, name, getattr(calls, name))
    return calls


@pytest.mark.parametrize(("has_nccl", "backend"), [(True, "nccl"), (False, "gloo")])
def test_cuda_uses_nccl_only_if_torch_has_it(has_nccl, backend, gpu, mocked_group, monkeypatch):
    monkeypatch.setattr(dist, "is_nccl_available", lambda: has_nccl)
    with joining_the_run(None) as (_, device):
        assert device == gpu.device
    assert mocked_group.init_process_group.call_args.args == (backend,)
    assert mocked_group.destroy_process_group.called


def test_after_an_error_no_process_waits_for_the_others(mocked_group):
    with pytest.raises(ZeroDivisionError), joining_the_run("cpu"):
        raise ZeroDivisionError
    assert not mocked_group.destroy_process_group.called


@pytest.mark.parametrize(("gpu", "message"), [("cuda", "cuda:1 is not available"), ("mps", "on MPS")], indirect=["gpu"])
def test_each_process_needs_a_gpu_of_its_own(message, gpu, mocked_group, monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "1")
    with pytest.raises(dn.DarknetError, match=message), joining_the_run(gpu.kind):
        pass
