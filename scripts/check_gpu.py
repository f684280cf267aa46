"""Check darknet-py on this machine's CUDA or MPS device, and write a report that can be sent with an issue.

It runs the device's tests, trains the tutorial's model, and times inference and training against plain PyTorch. It
needs the repository alone and no network, since weights and pictures are generated.
"""

import argparse
import os
import platform
import re
import subprocess
import sys
import tempfile
import time
import traceback
import warnings
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path

import torch
from draw_shapes import write_data_set
from gpu_benchmark import Benchmark

import darknet_py as dn
from darknet_py.base.outputs import atomic
from darknet_py.network.devices import describe, pick_device

ROOT = Path(__file__).resolve().parent.parent
TUTORIAL_CFG = ROOT / "darknet_py" / "_demo" / "shapes.cfg"
TUTORIAL_PICTURES = 1000
LEAST_MAP = 0.985  # which rounds to the tutorial's 99%
_VISIBLE = "CUDA_VISIBLE_DEVICES"

Part = Callable[[float], Iterable[str]]  # from the `time.monotonic()` by which it must end, to lines of the report


class CheckError(Exception):
    """A part ran, and its result is not good enough."""


def run_tests(device: torch.device, paths: list[str], deadline: float) -> Iterator[str]:
    """The tests that are marked for this type of device. If all were skipped, pytest would call that a success."""
    marks = f"{device.type} and not long and not slow"  # a long one needs torch.compile, which many machines lack
    command = [sys.executable, "-m", "pytest", "-q", "-rfE", "--tb=short", "-m", marks, *paths]
    environment = dict(os.environ)
    if device.index:  # the tests use the first card that they see
        visible = environment.get(_VISIBLE)
        environment[_VISIBLE] = visible.split(",")[device.index] if visible else str(device.index)
    try:
        seconds = deadline - time.monotonic()
        run = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=seconds)
    except subprocess.TimeoutExpired as error:
        yield (error.stdout or b"").decode(errors="replace")
        raise CheckError("out of time") from None
    lines = (run.stdout + run.stderr).strip().splitlines()
    yield from lines if run.returncode else lines[-1:]
    if run.returncode or not re.search(r"\d+ passed", run.stdout):
        raise CheckError("some tests failed, or none ran")


def train_the_tutorial(device: torch.device, deadline: float) -> Iterator[str]:
    """The first run of docs/training.md. Its best weights are scored again on the CPU."""

    def watch_the_clock(update: object) -> None:
        if time.monotonic() > deadline:
            raise CheckError(f"out of time at {update}")

    with tempfile.TemporaryDirectory() as folder:
        data = write_data_set(Path(folder), TUTORIAL_PICTURES)
        run = dn.train(data, TUTORIAL_CFG, map=True, seed=0, device=device, on_update=watch_the_clock)
        on_cpu = dn.evaluate(data, TUTORIAL_CFG, run.best, device="cpu")
    assert isinstance(on_cpu, dn.Evaluation)
    yield f"mAP after {run.iterations} updates: {run.best_score:.2%}, and {on_cpu.map:.2%} when the CPU scores it"
    if on_cpu.map < LEAST_MAP:
        raise CheckError(f"the mAP is below {LEAST_MAP:.1%}")


def until(lines: Callable[[], Iterable[str]], deadline: float) -> Iterator[str]:
    """The lines of a benchmark, which stops after the one that comes too late."""
    for line in lines():
        yield line
        if time.monotonic() > deadline:
            raise CheckError("out of time")


def run_part(title: str, part: Part, deadline: float) -> tuple[bool, str]:
    """Whether it passed, and its section of the report. A warning fails it too: each means that something gave way."""
    print(f"{title}...", flush=True)
    started, lines, has_passed = time.monotonic(), [], False
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always", dn.DarknetWarning)
        try:
            if started > deadline:
                raise CheckError("there was no time left for it")
            for line in part(deadline):
                lines.append(line)
            has_passed = True
        except (CheckError, dn.DarknetError) as error:
            lines.append(f"error: {error}")
        except Exception:
            lines.append(traceback.format_exc())
    ours = dict.fromkeys(f"warning: {each.message}" for each in warned if each.category is dn.DarknetWarning)
    has_passed &= not ours
    heading = f"## {title}: {'passed' if has_passed else 'FAILED'} in {time.monotonic() - started:.0f} s"
    return has_passed, "\n".join([heading, "", "```text", *lines, *ours, "```", ""])


def parse(words: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--report", type=Path, default="gpu-report.md", help="where the report goes")
    parser.add_argument("--device", help="cuda, cuda:N or mps, if not the usual one")
    parser.add_argument("--minutes", type=float, default=9, help="what is unfinished by then is reported as such")
    parser.add_argument("--tests", nargs="*", default=[], help="only these files of tests")
    parser.add_argument("--model", default="yolov4", help="to time")
    parser.add_argument("--side", type=int, default=608, help="of its input")
    parser.add_argument("--batch", type=int, default=16, help="for inference")
    parser.add_argument("--seconds", type=float, default=2, help="for each figure")
    parser.add_argument("--compile", action="store_true", help="time torch.compile too, which needs more --minutes")
    return parser.parse_args(words)


def main(words: list[str] | None = None) -> int:
    given = parse(words)
    deadline = time.monotonic() + 60 * given.minutes
    sections = [
        f"# darknet-py {dn.__version__} on a GPU\n\nPython {platform.python_version()}, torch {torch.__version__}\n"
    ]

    def add(title: str, part: Part) -> bool:
        """The report is written after each part, so that a crash leaves the earlier ones."""
        has_passed, section = run_part(title, part, deadline)
        sections.append(section.replace(str(ROOT), ".").replace(str(Path.home()), "~"))
        print(sections[-1], flush=True)
        with atomic(given.report) as scratch:
            scratch.write_text("\n".join(sections), encoding="utf-8")
        return has_passed

    name = given.device or ("mps" if torch.backends.mps.is_available() else "cuda")
    if is_good := add("The device", lambda _: [describe(a_gpu(name))]):
        device = a_gpu(name)
        benchmark = Benchmark(device, given.model, given.side, given.batch, given.seconds)
        timed = f"{Path(given.model).stem} at {given.side}"
        parts: dict[str, Part] = {
            "Tests": partial(run_tests, device, given.tests),
            "The tutorial's training": partial(train_the_tutorial, device),
            f"Inference, {timed}": partial(until, benchmark.inference),
            f"Training, {timed}": partial(until, benchmark.training),
        }
        if given.compile:
            parts[f"Compiled inference, {timed}"] = partial(until, partial(benchmark.inference, "compile", "fp16"))
        for title, part in parts.items():
            is_good &= add(title, part)
    print(f"{'Everything passed' if is_good else 'Something FAILED'}. The report is {given.report}")
    return int(not is_good)


def a_gpu(name: str) -> torch.device:
    if (device := pick_device(name)).type == "cpu":
        raise CheckError("this checks a GPU; `pytest` and `darknet-py bench` are for the CPU")
    return device


if __name__ == "__main__":
    sys.exit(main())
