"""The instruction sets that code is generated for, and how it is compiled for one and loaded."""

import functools
import os
import platform
from collections.abc import Callable
from dataclasses import dataclass

import llvmlite
import llvmlite.binding as llvm

from ..base import cache
from ..base.errors import DarknetError, UnsuitedError


@dataclass(frozen=True)
class Target:
    """The code depends on this and on the graph alone, so every processor with the instructions gets the same bits."""

    name: str
    lanes: int  # floats in a vector register
    registers: int
    cache: int  # floats in a core's second-level cache, on a usual processor of this kind
    cpu: str  # LLVM's name for the oldest processor that has the instructions
    features: tuple[str, ...]

    @property
    def is_x86(self) -> bool:
        return self.name != "aarch64"


_AVX2 = ("avx", "avx2", "fma", "bmi", "bmi2")
TARGETS = {
    target.name: target
    for target in (
        Target("avx512", 16, 32, 2**18, "skylake-avx512", (*_AVX2, "avx512f", "avx512vl", "avx512bw", "avx512dq")),
        Target("avx2", 8, 16, 2**17, "haswell", _AVX2),
        Target("aarch64", 4, 32, 2**17, "generic", ("neon",)),
    )
}


@functools.cache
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
    targets = {target.name: target for target in host_targets()}
    if not targets:
        raise UnsuitedError(
            f"native needs AVX2, AVX-512 or 64-bit Arm, and this {platform.machine()} processor has none"
        )
    name = os.environ.get("DARKNET_PY_TARGET") or next(iter(targets))
    if name not in targets:
        raise DarknetError(f"DARKNET_PY_TARGET is {name}, but this processor runs {' and '.join(targets)}")
    return targets[name]


class LoadedCode:
    """Machine code in this process. It comes from the cache if it was compiled before.

    `write` gives the module's text, and `description` must tell apart everything that this text depends on.
    """

    def __init__(self, target: Target, description: str, write: Callable[[], str]) -> None:
        key = cache.cache_key("native", llvmlite.__version__, llvm.get_process_triple(), target, description)
        stored = cache.fetch(key)
        if not stored:
            stored = [machine_code(write(), target)]
            cache.store(key, stored)
        self._loader = llvm.create_mcjit_compiler(llvm.parse_assembly(""), target_machine(target))
        self._loader.add_object_file(llvm.ObjectFileRef.from_data(stored[0]))
        self._loader.finalize_object()

    def address(self, function: str) -> int:
        """It is good for as long as this object lives."""
        address = self._loader.get_function_address(function)
        if not address:
            raise LookupError(f"the compiled code has no function {function}")
        return int(address)


def machine_code(module: str, target: Target, triple: str | None = None) -> bytes:
    """An object file: for loading into this process or, with the `triple` of a system, for that system's linker."""
    return target_machine(target, triple).emit_object(llvm.parse_assembly(module))


def target_machine(target: Target, triple: str | None = None) -> llvm.TargetMachine:
    _initialise(for_any_system=triple is not None)
    system = llvm.Target.from_triple(triple or llvm.get_process_triple())
    options = {"reloc": "pic", "codemodel": "small"} if triple else {"jit": True}
    return system.create_target_machine(target.cpu, ",".join(f"+{name}" for name in target.features), opt=2, **options)


@functools.cache
def _initialise(for_any_system: bool) -> None:
    if for_any_system:
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
        llvm.initialize_native_asmparser()  # for inline assembly
    else:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
