"""The function that runs a whole forward pass, on each of the threads that help with it.

    for each stage:
        for each thread's share of the tasks, starting with this thread's own:
            while that share has a task left: take it, and make the stage's calls
        wait until all of the stage's tasks are done

A thread gets the same rows in stage after stage, so they are in its cache. It takes over the tasks of one that is
late, so one thread alone can finish. Waiting, it spins briefly and then yields its core.

`stages` has three numbers for each stage: its tasks, its first call and the call after its last. `calls` has two: the
function, and the address of this thread's arguments. `counters` starts as zeros, and has a cache line for each stage
and share, which counts the tasks taken, and one more, which counts those done.

The caller's thread starts a pass with `lead`, and the others join it with `help`. They tell each other of it through
the words of a `Team`. Waking a thread takes as long as several layers, so `help` stays a moment for another pass.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum

from .ir import Array, Code, Int, Module, Scalar

MOST_THREADS = 32
COUNTER_WORDS = 16  # two cache lines, since they are fetched in pairs
_SPINS = 200
_YIELDS_BEFORE_SLEEP = 100  # each after _SPINS, which makes about half a millisecond
_PASSES_IN_A_ROW = 1000
_FLUSHING_MXCSR = 0x9FC0  # round to nearest, mask exceptions, and flush denormals in and out


class Team(IntEnum):
    """By their place among 64-bit words. The first three are filled in once, and the others start as 0."""

    THREADS = 0
    COUNTERS = 1  # their address
    YIELD = 2  # the address of the system's function that lets another thread have this core
    STAGES = 3  # the address and the count of those of the present pass
    STAGE_COUNT = 4
    PASSES = 5
    HELPING = 6  # how many threads are within a pass, less MOST_THREADS while the next is being set up
    WORDS = 8


def write_scheduler(module: Module) -> None:
    _write_run(module)
    with module.function("lead", "void", *["i64"] * 5) as code:
        address, calls, stages, stage_count, after_stage = code.arguments
        team = Array(address, "i64")
        _add(code, team.after(Team.HELPING), -MOST_THREADS)
        with code.forever():  # a helper that was late for the last pass may still be looking at its counters
            code.leave_if(_read(code, team.after(Team.HELPING)).equals(-MOST_THREADS))
            code.call("void", team[Team.YIELD])
        for line in code.loop(stage_count * (team[Team.THREADS] + 1)):
            Array(team[Team.COUNTERS], "i64")[line * COUNTER_WORDS] = 0
        team[Team.STAGES] = stages
        team[Team.STAGE_COUNT] = stage_count
        _add(code, team.after(Team.HELPING), MOST_THREADS)
        _add(code, team.after(Team.PASSES), 1)
        _take_part(code, team, calls, code.number(0), after_stage)

    with module.function("help", "void", *["i64"] * 3) as code:
        address, calls, thread = code.arguments
        team = Array(address, "i64")
        joined = code.variable(0)
        for _ in code.loop(_PASSES_IN_A_ROW):
            for spins in code.loop(_YIELDS_BEFORE_SLEEP * _SPINS):
                code.leave_if(_read(code, team.after(Team.PASSES)) > joined[0])
                _pause(code, (spins % _SPINS).equals(_SPINS - 1), team[Team.YIELD])
            passes = _read(code, team.after(Team.PASSES))
            code.leave_if(passes.equals(joined[0]))
            joined[0] = passes
            with code.when(_add(code, team.after(Team.HELPING), 1) >= 0):
                _take_part(code, team, calls, thread, code.number(0))
            _add(code, team.after(Team.HELPING), -1)


def _take_part(code: Code, team: Array, calls: Scalar, thread: Scalar, after_stage: Scalar) -> None:
    stages = team[Team.STAGES], team[Team.STAGE_COUNT]
    threads = thread, team[Team.THREADS], team[Team.YIELD]
    code.call("void", "run", *stages, calls, team[Team.COUNTERS], *threads, after_stage)


def _write_run(module: Module) -> None:
    """Its last two arguments are functions: the system's yield, and one to call after each stage or 0."""
    with module.function("run", "void", *["i64"] * 8) as code, _flushing_denormals(code):
        stages, stage_count, calls, counters, thread, threads, yield_core, after_stage = code.arguments
        for number in code.loop(stage_count):
            stage = Array(stages, "i64").after(3 * number)
            taken = Array(counters, "i64").after(number * (threads + 1) * COUNTER_WORDS)
            done = taken.after(threads * COUNTER_WORDS)
            done_here = _take_tasks(code, stage, Array(calls, "i64"), taken, thread, threads)
            _add(code, done, done_here)
            _wait(code, done, stage[0], yield_core)
            with code.when(after_stage.differs(0)):
                code.call("void", after_stage)


def _take_tasks(code: Code, stage: Array, calls: Array, taken: Array, thread: Scalar, threads: Scalar) -> Scalar:
    """Do tasks of one stage until none is left, and give how many this thread did."""
    tasks, first_call, end_call = stage[0], stage[1], stage[2]
    previous = code.variable(tasks)
    done = code.variable(0)
    for visited in code.loop(threads):
        owner = (thread + visited) % threads
        start = owner * tasks // threads
        end = (owner + 1) * tasks // threads
        with code.forever():
            task = start + _add(code, taken.after(owner * COUNTER_WORDS), 1)
            code.leave_if(task >= end)
            for number in code.loop(end_call - first_call):
                call = calls.after(2 * (first_call + number))
                code.call("void", call[0], call[1].to("float**"), task, previous[0])
            previous[0] = task
            done[0] += 1
    return done[0]


def _wait(code: Code, done: Array, tasks: Scalar, yield_core: Scalar) -> None:
    spins = code.variable(0)
    with code.forever():
        code.leave_if(_read(code, done) >= tasks)
        _pause(code, spins[0] >= _SPINS, yield_core)
        spins[0] += 1


def _pause(code: Code, yields: Scalar, yield_core: Scalar) -> None:
    with code.when(yields):
        code.call("void", yield_core)
    if code.target.is_x86:
        code.call("void", "llvm.x86.sse2.pause")
    else:
        code.call("void", "llvm.aarch64.hint", code.number(1, "i32"))


def _add(code: Code, word: Array, amount: Int) -> Scalar:
    """Add to a word that threads share, and give what it was before."""
    return code.value("i64", f"atomicrmw add {word.pointer()}, {code.number(amount)} acq_rel")


def _read(code: Code, word: Array) -> Scalar:
    return code.value("i64", f"load atomic i64, {word.pointer()} acquire, align 8")


@contextmanager
def _flushing_denormals(code: Code) -> Iterator[None]:
    """On x86 a denormal float takes a hundred times as long, and trained weights have many.

    So they count as 0 during a pass, as in C Darknet, which is built with -Ofast. The caller's own setting is then
    restored.
    """
    if not code.target.is_x86:
        yield
        return
    saved = code.array("i32", 1)
    ours = code.variable(code.number(_FLUSHING_MXCSR, "i32"))
    code.call("void", "llvm.x86.sse.stmxcsr", saved.address.to("i8*"))
    code.call("void", "llvm.x86.sse.ldmxcsr", ours.address.to("i8*"))
    yield
    code.call("void", "llvm.x86.sse.ldmxcsr", saved.address.to("i8*"))
