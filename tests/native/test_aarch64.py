"""The code for 64-bit Arm against the same recordings, under qemu-user."""

import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from native_support import SUPPORTED, assert_matches_c
from support import NO_SKIPPING, tolerates_warnings

from darknet_py.native import self_test
from darknet_py.native.plan import make_plan, write_module
from darknet_py.native.program import Buffers, Picture
from darknet_py.native.scheduler import COUNTER_WORDS
from darknet_py.native.targets import TARGETS, machine_code

TARGET, THREADS = TARGETS["aarch64"], 2
COMPILER, LINKER, EMULATOR = "aarch64-linux-gnu-gcc", "aarch64-linux-gnu-ld", "qemu-aarch64"

pytestmark = [
    tolerates_warnings,
    pytest.mark.skipif(
        not NO_SKIPPING and not (shutil.which(COMPILER) and shutil.which(EMULATOR)),
        reason="needs Debian's qemu-user, gcc-aarch64-linux-gnu and libc6-dev-arm64-cross",
    ),
]


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    path = tmp_path_factory.mktemp("aarch64") / "emulated"
    subprocess.run([COMPILER, "-o", path, Path(__file__).with_name("emulated.c"), "-pthread", "-ldl"], check=True)
    return path


class Emulation:
    """Memory that is shared with emulated.c through a file, and the commands for it."""

    def __init__(self):
        self.memory, self.used, self.commands = np.memmap("memory", np.uint8, "w+", shape=2**25), 0, []

    def copy(self, values):
        start, self.used = self.used, self.used + values.nbytes // 64 * 64 + 64
        array = self.memory[start : start + values.nbytes].view(values.dtype).reshape(values.shape)
        array[...] = values
        return array

    def allocate(self, lengths):
        return [self.copy(np.zeros(length + 1, np.float32))[:length] for length in lengths]

    def table(self, *words):
        """A word is a number, the name of a function, an array in this memory, or an array and an index into it."""
        table = self.copy(np.array([word if isinstance(word, int) else 0 for word in words], np.int64))
        for number, word in enumerate(words):
            at = self.offset(table) + 8 * number
            if isinstance(word, str):
                self.commands.append(f"symbol {at} {word}")
            elif not isinstance(word, int):
                array, index = word if isinstance(word, tuple) else (word, 0)
                self.commands.append(f"address {at} {self.offset(array) + index * array.itemsize}")
        return table

    def thread(self, function, *arguments):
        self.commands.append(f"thread {self.offset(self.table(function, *arguments, *[0] * 11))} -")

    def offset(self, array):
        return array.ctypes.data - self.memory.ctypes.data

    def run(self, program, module):
        Path("code.o").write_bytes(machine_code(str(module), TARGET, "aarch64-unknown-linux-gnu"))
        subprocess.run([LINKER, "-shared", "-o", "code.so", "code.o"], check=True)
        command = [EMULATOR, "-L", "/usr/aarch64-linux-gnu", program, "./code.so", "memory"]
        subprocess.run(command, input="\n".join(self.commands), text=True, check=True, timeout=100)


def emulated_pass(program, graph, layers, x):
    """What Program does, with the tables that scheduler.py describes."""
    plan, emulation = make_plan(graph, TARGET, THREADS), Emulation()
    buffers = Buffers(plan, emulation.allocate)
    buffers.fill(layers)
    if isinstance(x, Picture):
        pixels = buffers.point_to(x._replace(pixels=emulation.copy(x.pixels)))
        emulation.commands.append(f"address {emulation.offset(buffers.source)} {emulation.offset(pixels)}")
        rows = plan.stage_table
    else:
        buffers.input[...] = x
        rows = plan.stage_table[1:]
    stages = emulation.copy(np.array(rows, np.int64))
    counters = emulation.copy(np.zeros((len(rows), THREADS + 1, COUNTER_WORDS), np.int64))
    for thread, arrays in enumerate(buffers.arrays):
        words = []
        for call in plan.calls:
            words += [
                f"kernel{call.function}",
                emulation.table(*((arrays[buffer], at) for buffer, at in call.arguments)),
            ]
        emulation.thread("run", stages, len(rows), emulation.table(*words), counters, thread, THREADS, "sched_yield", 0)
    emulation.run(program, write_module(plan))
    return buffers.outputs


@pytest.mark.parametrize("name", SUPPORTED)
def test_layers_match_c(name, program):
    assert_matches_c(
        name, lambda model, x: emulated_pass(program, model.graph, model.weights.complete_layers(model.graph), x)
    )


def test_the_self_tests_picture_and_network_match_c(program):
    [output] = emulated_pass(program, self_test.graph(), self_test.layers(), Picture(self_test.picture(), "stretch"))
    np.testing.assert_allclose(output.ravel(), self_test.EXPECTED, atol=1e-5)
