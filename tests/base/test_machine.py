"""What the machine allows this process: a container's quotas, and a GPU that torch's wheel cannot use."""

import os
import sys
from pathlib import Path

import proclimits
import pytest
import torch
from support import DEMO, python, write

from darknet_py.base.limits import LackOfMemoryError, require_memory
from darknet_py.base.machine import allowed_cpus

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")

# What /proc/self/cgroup says, the mounts, and the files. Each allows 2.5 CPUs and 100 MB, from above the process.
CGROUPS = {
    "v1": (
        "2:cpu,cpuacct:/pod/job\n1:memory:/pod/job\n",
        {"cpu": "cgroup cgroup rw,cpu,cpuacct", "memory": "cgroup cgroup rw,memory"},
        {
            "cpu/pod/cpu.cfs_quota_us": 250_000,
            "cpu/pod/cpu.cfs_period_us": 100_000,
            "cpu/pod/job/cpu.cfs_quota_us": -1,
            "cpu/pod/job/cpu.cfs_period_us": 100_000,
            "memory/pod/memory.limit_in_bytes": 100_000_000,
            "memory/pod/memory.usage_in_bytes": 0,
            "memory/pod/memory.stat": "total_inactive_file 0",
            "memory/pod/job/memory.limit_in_bytes": 2**63 - 4096,
            "memory/pod/job/memory.usage_in_bytes": 0,
            "memory/pod/job/memory.stat": "total_inactive_file 0",
        },
    ),
    "nested v2": (
        "0::/pod/job\n",
        {"all": "cgroup2 cgroup2 rw"},
        {
            "all/cgroup.controllers": "cpu memory",
            "all/pod/cpu.max": "250000 100000",
            "all/pod/job/cpu.max": "max 100000",
            "all/pod/memory.max": 100_000_000,
            "all/pod/memory.current": 0,
            "all/pod/memory.stat": "inactive_file 0",
            "all/pod/job/memory.max": "max",
            "all/pod/job/memory.current": 0,
            "all/pod/job/memory.stat": "inactive_file 0",
        },
    ),
}


@pytest.fixture(params=CGROUPS)
def container(request, tmp_path, monkeypatch):
    """A container on a machine with 64 CPUs."""
    groups, mounts, files = CGROUPS[request.param]
    for name, content in files.items():
        write(tmp_path / name, f"{content}\n")
    mountinfo = "".join(f"30 20 0:26 / {tmp_path / folder} rw - {kind}\n" for folder, kind in mounts.items())
    monkeypatch.setattr("proclimits._cgroup._PROC_SELF_CGROUP", write(tmp_path / "cgroup", groups))
    monkeypatch.setattr("proclimits._cgroup._PROC_SELF_MOUNTINFO", write(tmp_path / "mountinfo", mountinfo))
    monkeypatch.setattr("proclimits._cgroup._SYS_CPU_ONLINE", write(tmp_path / "online", "0-63\n"))
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    proclimits.clear_cache()
    yield
    proclimits.clear_cache()


def test_a_quota_of_cpus_counts_unless_the_affinity_is_narrower(container, monkeypatch):
    assert allowed_cpus() == 3
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1})
    assert allowed_cpus() == 2


def test_a_quota_of_memory_counts(container):
    swap = 1024 * int(Path("/proc/meminfo").read_text().partition("SwapTotal:")[2].split()[0])
    require_memory(swap + 100_000_000, "a job", "use less")
    with pytest.raises(LackOfMemoryError):
        require_memory(swap + 100_000_001, "a job", "use less")


@pytest.mark.skipif(bool(torch.version.cuda or torch.version.hip), reason="needs torch's wheel for CPUs")
class TestWheelWithoutCuda:
    @pytest.fixture(autouse=True)
    def nvidia_smi(self, tmp_path, monkeypatch):
        write(tmp_path / "bin/nvidia-smi", "#!/bin/sh\n").chmod(0o755)
        monkeypatch.setenv("PATH", str(tmp_path / "bin"), prepend=os.pathsep)

    @pytest.mark.parametrize(("flags", "notes"), [([], 1), (["--device", "cpu"], 0)])
    def test_a_command_names_the_wheel_without_importing_torch(self, flags, notes):
        code = """
import sys
from darknet_py.cli.main import main
main(["detect", *sys.argv[1:], "--no-save"], standalone_mode=False)
print("torch" in sys.modules)
"""
        result = python(code, *DEMO, *flags)
        assert result.stdout.endswith("False\n")
        assert result.stderr.count("install a wheel for CUDA from https://pytorch.org/get-started/") == notes

    def test_the_library_prints_nothing(self):
        result = python("import sys, darknet_py; darknet_py.Detector(*sys.argv[1:])", *DEMO[:2])
        assert (result.returncode, result.stdout, result.stderr) == (0, "", "")

    def test_naming_cuda_is_an_error_that_names_the_wheel(self, cli):
        assert "built without CUDA" in cli("detect", *DEMO, "--device", "cuda", status=1).stderr
