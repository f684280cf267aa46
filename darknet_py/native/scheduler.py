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

The helper threads, which all engines of a process share. They sleep until there is a pass to help with.
"""

import ctypes
import os
import sys
import threading
from collections.abc import Callable, Sequence
from functools import cache
from queue import SimpleQueue

from .targets import Target

COUNTER_WORDS = 16  # two cache lines, since they are fetched in pairs
_SPINS = 200

_RUN = """
define void @run(i64* %stages, i64 %stage_count, i64* %calls, i64* %counters, i64 %thread, i64 %threads,
                 void ()* %yield, void ()* %after_stage) nounwind {{
entry:
  {enter}
  %lines = add i64 %threads, 1
  br label %stage

stage:
  %number = phi i64 [0, %entry], [%next_number, %stage_end]
  %row = mul i64 %number, 3
  %tasks_at = getelementptr i64, i64* %stages, i64 %row
  %first_call_at = getelementptr i64, i64* %tasks_at, i64 1
  %end_call_at = getelementptr i64, i64* %tasks_at, i64 2
  %tasks = load i64, i64* %tasks_at
  %first_call = load i64, i64* %first_call_at
  %end_call = load i64, i64* %end_call_at
  %first_line = mul i64 %number, %lines
  br label %share

share:
  %visited = phi i64 [0, %stage], [%next_visited, %share_end]
  %previous_before = phi i64 [%tasks, %stage], [%previous, %share_end]
  %done_before = phi i64 [0, %stage], [%done, %share_end]
  %unwrapped = add i64 %thread, %visited
  %owner = urem i64 %unwrapped, %threads
  %scaled_start = mul i64 %owner, %tasks
  %scaled_end = add i64 %scaled_start, %tasks
  %start = udiv i64 %scaled_start, %threads
  %end = udiv i64 %scaled_end, %threads
  %line = add i64 %first_line, %owner
  %word = mul i64 %line, {words}
  %taken_at = getelementptr i64, i64* %counters, i64 %word
  br label %take

take:
  %previous = phi i64 [%previous_before, %share], [%task, %task_end]
  %done = phi i64 [%done_before, %share], [%next_done, %task_end]
  %taken = atomicrmw add i64* %taken_at, i64 1 monotonic
  %task = add i64 %start, %taken
  %is_left = icmp slt i64 %task, %end
  br i1 %is_left, label %call, label %share_end

call:
  %call_number = phi i64 [%first_call, %take], [%next_call, %call]
  %call_row = mul i64 %call_number, 2
  %function_at = getelementptr i64, i64* %calls, i64 %call_row
  %arguments_at = getelementptr i64, i64* %function_at, i64 1
  %function_address = load i64, i64* %function_at
  %arguments_address = load i64, i64* %arguments_at
  %function = inttoptr i64 %function_address to void (float**, i64, i64)*
  %arguments = inttoptr i64 %arguments_address to float**
  call void %function(float** %arguments, i64 %task, i64 %previous)
  %next_call = add i64 %call_number, 1
  %has_call = icmp slt i64 %next_call, %end_call
  br i1 %has_call, label %call, label %task_end

task_end:
  %next_done = add i64 %done, 1
  br label %take

share_end:
  %next_visited = add i64 %visited, 1
  %has_share = icmp slt i64 %next_visited, %threads
  br i1 %has_share, label %share, label %report

report:
  %done_line = add i64 %first_line, %threads
  %done_word = mul i64 %done_line, {words}
  %done_at = getelementptr i64, i64* %counters, i64 %done_word
  atomicrmw add i64* %done_at, i64 %done release
  br label %wait

wait:
  %spins = phi i64 [0, %report], [%next_spins, %spin], [%spins, %give_way]
  %all_done = load atomic i64, i64* %done_at acquire, align 8
  %is_over = icmp sge i64 %all_done, %tasks
  br i1 %is_over, label %tell, label %idle

idle:
  %is_long = icmp sge i64 %spins, {spins}
  br i1 %is_long, label %give_way, label %spin

spin:
  {pause}
  %next_spins = add i64 %spins, 1
  br label %wait

give_way:
  call void %yield()
  br label %wait

tell:
  %is_timed = icmp ne void ()* %after_stage, null
  br i1 %is_timed, label %time, label %stage_end

time:
  call void %after_stage()
  br label %stage_end

stage_end:
  %next_number = add i64 %number, 1
  %has_stage = icmp slt i64 %next_number, %stage_count
  br i1 %has_stage, label %stage, label %exit

exit:
  {leave}
  ret void
}}
{declarations}
"""

# On x86 a denormal float takes a hundred times as long, and trained weights have many. So they count as 0 during a
# pass, as in C Darknet, which is built with -Ofast. The caller's own setting is then restored.
_X86 = {
    "enter": """%saved = alloca i32
  %ours = alloca i32
  %saved_at = bitcast i32* %saved to i8*
  %ours_at = bitcast i32* %ours to i8*
  call void @llvm.x86.sse.stmxcsr(i8* %saved_at)
  store i32 40896, i32* %ours  ; 0x9FC0: round to nearest, mask exceptions, and flush denormals in and out
  call void @llvm.x86.sse.ldmxcsr(i8* %ours_at)""",
    "leave": "call void @llvm.x86.sse.ldmxcsr(i8* %saved_at)",
    "pause": "call void @llvm.x86.sse2.pause()",
    "declarations": """declare void @llvm.x86.sse.stmxcsr(i8*)
declare void @llvm.x86.sse.ldmxcsr(i8*)
declare void @llvm.x86.sse2.pause()""",
}
_ARM = {
    "enter": "",
    "leave": "",
    "pause": "call void @llvm.aarch64.hint(i32 1)",
    "declarations": "declare void @llvm.aarch64.hint(i32)",
}


def write_scheduler(target: Target) -> str:
    return _RUN.format(words=COUNTER_WORDS, spins=_SPINS, **(_X86 if target.is_x86 else _ARM))


Job = Callable[[], object]


class _Helpers:
    def __init__(self) -> None:
        self._jobs: SimpleQueue[Job] = SimpleQueue()
        self._lock, self._started = threading.Lock(), 0

    def offer(self, jobs: Sequence[Job]) -> None:
        with self._lock:
            while self._started < len(jobs):
                try:
                    threading.Thread(target=self._serve, name="darknet-py native", daemon=True).start()
                except RuntimeError:  # the system allows no more, or Python is shutting down
                    break
                self._started += 1
        for job in jobs[: self._started]:
            self._jobs.put(job)

    def _serve(self) -> None:
        while True:
            self._jobs.get()()


@cache
def _helpers(process: int) -> _Helpers:
    """Threads do not survive a fork, so the child gets new ones."""
    return _Helpers()


def offer_to_helpers(jobs: Sequence[Job]) -> None:
    """Nobody waits for these jobs. One that starts late finds that its pass is over, and does nothing."""
    _helpers(os.getpid()).offer(jobs)


@cache
def yield_address() -> int:
    """The system's function that lets another thread have this core."""
    if sys.platform == "win32":
        function = ctypes.windll.kernel32.SwitchToThread
    else:
        function = ctypes.CDLL(None).sched_yield
    return ctypes.cast(function, ctypes.c_void_p).value or 0
