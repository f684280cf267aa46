import compileall
import gc
import os

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from draw_shapes import write_data_set
from support import DETECTOR, DETECTOR_FLOATS, ROOT, weights_bytes, write

from darknet_py.cli.main import main

REAL_GPUS = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available()}

if "PYTEST_XDIST_WORKER" in os.environ:  # the workers have a core each
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)


def pytest_configure():
    """Under PYTHONDONTWRITEBYTECODE, each process that a test starts would compile the package again."""
    if "PYTEST_XDIST_WORKER" not in os.environ:
        compileall.compile_dir(ROOT / "darknet_py", quiet=2)


def pytest_collection_finish():
    gc.freeze()  # so that no collection of garbage walks through torch and the tests themselves


def pytest_terminal_summary(terminalreporter):
    skipped = terminalreporter.stats.get("skipped", [])
    if count := sum("../shared" in str(report.longrepr) for report in skipped):
        terminalreporter.write_line(
            f"{count} tests were skipped for want of ../shared, a folder of other people's models and pictures that "
            "cannot be in this repository. CONTRIBUTING.md says where each of them comes from.",
            yellow=True,
        )


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.setenv("DARKNET_PY_CACHE", str(tmp_path_factory.getbasetemp() / "cache"))
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


def real(kind):
    skipping = pytest.mark.skipif(not REAL_GPUS[kind], reason=f"needs a device of the type {kind}")
    return pytest.param(kind, marks=[getattr(pytest.mark, kind), skipping])


@pytest.fixture
def gpu(request):
    """A simulated GPU: CUDA, unless the test's parameter names another kind."""
    from simulated_gpu import SimulatedGpu  # it takes seconds to import

    with SimulatedGpu(getattr(request, "param", "cuda")) as simulated:
        yield simulated


@pytest.fixture(params=["cpu", *map(real, REAL_GPUS), pytest.param("simulated", marks=pytest.mark.long)])
def device(request):
    return request.getfixturevalue("gpu").kind if request.param == "simulated" else request.param


@pytest.fixture
def model(tmp_path):
    """The cfg and weights of a small detector that finds a few boxes in any picture."""
    floats = np.random.default_rng(0).uniform(-0.3, 0.3, DETECTOR_FLOATS)
    floats[4:8] = floats[12:16] = 1  # scales and variances
    return write(tmp_path / "small.cfg", DETECTOR), write(tmp_path / "small.weights", weights_bytes(floats, 640))


@pytest.fixture
def cli():
    def run(*arguments, status=0, input=None):
        result = CliRunner().invoke(main, list(map(str, arguments)), input=input, catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result

    return run


@pytest.fixture
def data(tmp_path):
    """The .data file of twenty drawn pictures."""
    return write_data_set(tmp_path / "shapes", 20, size=(64, 48))


@pytest.fixture
def recipe(tmp_path):
    """Writes a small cfg that trains on `data`, with these lines added to [net], the first layer and the head."""

    def write_cfg(net="", first="", head="", name="toy.cfg"):
        text = DETECTOR.replace("classes=2", "classes=3").replace("filters=14", "filters=16")
        text = text.replace("[net]", f"[net]\n{net}").replace("batch_normalize=1", f"{first}\nbatch_normalize=1")
        usual = {"batch": 4, "subdivisions": 2, "max_batches": 4}
        missing = "".join(f"{key}={value}\n" for key, value in usual.items() if f"\n{key}=" not in text)
        return write(tmp_path / name, text.replace("width=", f"{missing}width=") + head)

    return write_cfg


@pytest.fixture
def real_chart():
    """Ask for this in a test that looks at a run's chart."""


@pytest.fixture(autouse=True)
def blank_chart(request, monkeypatch):
    """Drawing the chart takes most of a toy run's time."""
    if "real_chart" not in request.fixturenames:
        monkeypatch.setattr("darknet_py.training.logs.TrainingLog._save_chart", lambda _, path: path.touch())
