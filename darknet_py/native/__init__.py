"""A compiler from a Darknet network to machine code for a CPU. It needs neither a C compiler nor torch.

A network has a few kinds of layer and fixed shapes, so every loop bound and stride can be a constant. The steps are, in
reading order:

    lowering.py        chooses the kernels of each layer, by the table at its end
    kernels/choice.py  chooses among the kernels for a convolution: direct, depthwise or Winograd's
    operations.py      fuses neighbouring operations, and removes the copies of routes
    plan.py            groups the operations into stages, gives each tensor a buffer, and proves the bounds
    kernels/           the loops of each operation, written with ir.py
    scheduler.py       the loop in which threads share out the tasks of each stage
    targets.py         from LLVM's assembly language to machine code, which is cached
    program.py         that code with its memory, weights and threads, ready to run
    detection.py       the threshold and NMS after a pass, with each kind of head's equations in decoding.py

self_test.py tries all of this in another process before it is trusted on a new machine. c_library/ wraps the same code
into an object file for programs in C.
"""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from ..base.errors import log
from ..base.limits import SMALLER_SIZE, require_memory
from ..model.graph import Graph
from ..model.weights import Arrays

if TYPE_CHECKING:
    from .program import Program


def compiled(graph: Graph, layers: Iterable[Arrays], threads: int, outputs: Sequence[int] = ()) -> "Program":
    """The program for this machine, once that has passed the self-test. `outputs` is as for `make_plan`."""
    from . import plan, program, scheduler, self_test, targets  # only here, since llvmlite may fail to load

    target = targets.host_target()
    planned = plan.make_plan(graph, target, min(threads, scheduler.MOST_THREADS), outputs)
    require_memory(4 * planned.floats, graph.at_its_size, SMALLER_SIZE)
    with self_test.self_tested(target):
        return program.Program(planned, layers)


def try_compiling(graph: Graph, layers: Iterable[Arrays], threads: int, outputs: Sequence[int]) -> "Program | None":
    """For work that NumPy or torch can do too, only slower. It gives None whatever keeps the compiler from working."""
    try:
        return compiled(graph, layers, threads, outputs)
    except Exception as error:
        log.info("slower code stands in for the native engine's, since %s", error)
        return None
