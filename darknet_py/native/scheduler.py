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
"""

from collections.abc import Iterator
from contextlib import contextmanager

from .ir import Array, Code, Module, Scalar

MOST_THREADS = 32
COUNTER_WORDS = 16  # two cache lines, since they are fetched in pairs
_SPINS = 200
_FLUSHING_MXCSR = 0x9FC0  # round to nearest, mask exceptions, and flush denormals in and out


def write_scheduler(module: Module) -> None:
    """Write `run`. Its last two arguments are functions: the system's yield, and one to call after each stage or 0."""
    with module.function("run", "void", *["i64"] * 8) as code, _flushing_denormals(code):
        stages, stage_count, calls, counters, thread, threads, yield_core, after_stage = code.arguments
        for number in code.loop(stage_count):
            stage = Array(stages, "i64").after(3 * number)
            taken = Array(counters, "i64").after(number * (threads + 1) * COUNTER_WORDS)
            done = taken.after(threads * COUNTER_WORDS)
            done_here = _take_tasks(code, stage, Array(calls, "i64"), taken, thread, threads)
            code.write(f"atomicrmw add {done.pointer()}, {done_here} release")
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
            task = start + code.value("i64", f"atomicrmw add {taken.pointer(owner * COUNTER_WORDS)}, i64 1 monotonic")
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
        code.leave_if(code.value("i64", f"load atomic i64, {done.pointer()} acquire, align 8") >= tasks)
        is_long = spins[0] >= _SPINS
        with code.when(is_long):
            code.call("void", yield_core)
        with code.when(~is_long):
            if code.target.is_x86:
                code.call("void", "llvm.x86.sse2.pause")
            else:
                code.call("void", "llvm.aarch64.hint", code.number(1, "i32"))
            spins[0] += 1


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
