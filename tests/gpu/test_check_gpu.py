"""The command that checks a real GPU, run on the simulated one."""

import math
import re
import time
from pathlib import Path

import check_gpu
import pytest
import torch
from support import ROOT, write

import darknet_py as dn

TESTS = "import pytest\n@pytest.mark.{kind}\ndef test_it():\n    {body}\n"


@pytest.fixture
def check(recipe, monkeypatch):
    """Runs the command at a toy's size, with one test of this body. Gives its status, its verdicts and its report."""

    def run(*options, kind="cuda", body="pass"):
        tests = write(Path("test_one.py"), TESTS.format(kind=kind, body=body)).absolute()
        small = f"--side 32 --batch 2 --seconds 0 --model {recipe()}"
        status = check_gpu.main([*small.split(), "--tests", str(tests), *options])
        report = Path("gpu-report.md").read_text()
        return status, re.findall(r"^## .*: (passed|FAILED) in", report, re.MULTILINE), report

    for name, value in {"TUTORIAL_CFG": recipe(), "TUTORIAL_PICTURES": 10, "LEAST_MAP": 0}.items():
        monkeypatch.setattr(check_gpu, name, value)
    return run


@pytest.mark.long
@pytest.mark.parametrize("gpu", ["cuda", "mps"], indirect=True)
def test_a_sound_device_passes_every_part(gpu, check):
    status, verdicts, report = check(kind=gpu.kind)
    assert (status, verdicts) == (0, ["passed"] * 5), report
    assert gpu.name in report
    assert "1 passed" in report
    assert re.search(
        r"fp16: \S+ times the plain forward pass.*fp16: \d+ ms, \S+ times the plain update", report, re.DOTALL
    )


@pytest.mark.long
def test_each_failure_is_reported_and_the_rest_goes_on(gpu, check):
    gpu.most_pictures, gpu.can_capture = 4, False
    status, verdicts, report = check(body="assert 1 == 2")
    assert (status, verdicts) == (1, ["passed", "FAILED", "FAILED", "FAILED", "passed"]), report
    for cause in ("assert 1 == 2", "without a CUDA graph", "update of 2 x 4"):
        assert cause in report
    assert str(ROOT) not in report


def test_skipped_tests_and_a_low_map_are_no_pass(gpu, check, monkeypatch):
    tests = write(Path("test_one.py"), TESTS.format(kind="cuda", body="pytest.skip()")).absolute()
    with pytest.raises(check_gpu.CheckError, match="none ran"):
        list(check_gpu.run_tests(gpu.device, [str(tests)], time.monotonic() + 300))
    monkeypatch.setattr(check_gpu, "LEAST_MAP", 0.9)
    with pytest.raises(check_gpu.CheckError, match=r"below 90\.0%"):
        list(check_gpu.train_the_tutorial(gpu.device, math.inf))


def test_it_stops_when_the_time_is_up(gpu, check):
    status, verdicts, report = check("--minutes", "0.002")
    assert (status, verdicts[1:]) == (1, ["FAILED"] * 4)
    assert report.count("no time left") >= 3


def test_with_no_gpu_the_report_says_why(check):
    assert check("--device", "cuda:99")[:2] == check("--device", "cpu")[:2] == (1, ["FAILED"])


def test_the_baseline_runs_at_torchs_defaults(gpu, recipe):
    def watch(name, args, result):
        if name == "batch_norm":  # which our own inference has folded away
            seen.add(
                (torch.backends.cudnn.conv.fp32_precision, torch.backends.cudnn.benchmark, args[0].is_contiguous())
            )
        return result

    seen, gpu.kernel = set(), watch
    next(check_gpu.Benchmark(gpu.device, str(recipe()), 32, 2, 0).inference())
    assert seen == {("tf32", False, True)}


def test_one_wrong_precision_fails_the_benchmark(gpu, recipe):
    gpu.kernel = lambda name, args, result: result * 2 if name == "conv2d" and result.dtype == torch.half else result
    with pytest.raises(dn.DarknetError, match="is wrong on cuda:0 in fp16"):
        list(check_gpu.Benchmark(gpu.device, str(recipe()), 32, 2, 0).inference())
