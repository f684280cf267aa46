"""The instruction sets that code is generated for."""

import os
import platform
from dataclasses import dataclass
from functools import cache

import llvmlite.binding as llvm

from ..base.errors import DarknetError, UnsuitedError


@dataclass(frozen=True)
class Target:
    """The code depends on this and on the graph alone, so every processor with the instructions gets the same bits."""

    name: str
    lanes: int  # floats in a vector register
    registers: int
    cpu: str  # LLVM's name for the oldest processor that has the instructions
    features: tuple[str, ...]

    @property
    def is_x86(self) -> bool:
        return self.name != "aarch64"


_AVX2 = ("avx", "avx2", "fma", "bmi", "bmi2")
TARGETS = {
    target.name: target
    for target in (
        Target("avx512", 16, 32, "skylake-avx512", (*_AVX2, "avx512f", "avx512vl", "avx512bw", "avx512dq")),
        Target("avx2", 8, 16, "haswell", _AVX2),
        Target("aarch64", 4, 32, "generic", ("neon",)),
    )
}


@cache
def host_targets() -> list[Target]:
    """Those that this machine can run, best first."""
    if llvm.get_process_triple().startswith(("aarch64", "arm64")):
        return [TARGETS["aarch64"]]
    if not llvm.get_process_triple().startswith("x86_64"):
        return []
    offered = llvm.get_host_cpu_features()
    return [target for target in TARGETS.values() if all(map(offered.get, target.features))]


def host_target() -> Target:
    """The best one, or the one that the variable DARKNET_PY_TARGET names."""
    if not (targets := {target.name: target for target in host_targets()}):
        raise UnsuitedError(
            f"native needs AVX2, AVX-512 or 64-bit Arm, and this {platform.machine()} processor has none"
        )
    if (name := os.environ.get("DARKNET_PY_TARGET") or next(iter(targets))) not in targets:
        raise DarknetError(f"DARKNET_PY_TARGET is {name}, but this processor runs {' and '.join(targets)}")
    return targets[name]
