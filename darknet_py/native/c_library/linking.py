"""Joining the network's code, the code around it and the weights into one object file for Linux."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import llvmlite.binding as llvm

from ...base.errors import DarknetError
from ...base.types import Fit
from ...model.graph import Graph
from ...model.weights import Arrays
from ..plan import make_plan, target_machine, write_module
from ..resizing import write_resize
from ..scheduler import write_scheduler
from ..targets import Target
from .handle import Layout, StoredWeights, write_handle
from .results import write_class_names, write_classify, write_detect, write_fitting
from .scalar import Module

_MARK = b"the weights of darknet-py go here."
_MOST_WEIGHTS_BYTES = 1_900_000_000  # code reaches its data by 32-bit offsets
# `open` must be able to say no on any processor, so the scalar code takes no new instructions.
_PLAIN_X86 = '"target-cpu"="x86-64" "target-features"="+sse2"'


def triple_of(target: Target) -> str:
    return f"{'x86_64' if target.is_x86 else 'aarch64'}-unknown-linux-gnu"


def write_object(
    path: Path,
    name: str,
    graph: Graph,
    layers: Iterable[Arrays],
    names: Sequence[str],
    fit: Fit,
    target: Target,
    threads: int,
) -> None:
    """The work is cut into tasks that suit so many `threads`, though any number can run it."""
    layout = Layout(plan := make_plan(graph, target, threads))
    weights = StoredWeights(layout, layers)
    if 4 * weights.floats > _MOST_WEIGHTS_BYTES:
        raise DarknetError(f"a C library can hold {_MOST_WEIGHTS_BYTES:,} bytes of weights, not {4 * weights.floats:,}")

    # As text the weights would take three times their size, and long to parse. So LLVM only leaves room for them.
    module, room = Module(_PLAIN_X86 if target.is_x86 else ""), max(4 * weights.floats, len(_MARK))
    mark, rest = f"[{len(_MARK)} x i8]", f"[{room - len(_MARK)} x i8]"
    module.constant("weights", f"<{{{mark}, {rest}}}>", f'<{{{mark} c"{_MARK.decode()}", {rest} zeroinitializer}}>')
    write_handle(module, name, layout, weights)
    write_fitting(module, layout, fit)
    if graph.box_heads:
        write_detect(module, name, graph, layout, fit)
    else:
        write_classify(module, name, graph, layout)
    write_class_names(module, name, names)

    text = "\n".join([write_module(plan), write_scheduler(target), write_resize(target), str(module)])
    code = _compiled(text, name, target)
    start = code.index(_MARK + bytes(min(room - len(_MARK), 64)))
    with path.open("wb") as file:
        file.write(memoryview(code)[:start])
        file.writelines(part.data for part in weights.parts)
        file.write(memoryview(code)[start + 4 * weights.floats :])


def _compiled(text: str, name: str, target: Target) -> bytes:
    """Only the header's functions are visible, so that several models can link into one program."""
    machine, module = target_machine(target, triple_of(target)), llvm.parse_assembly(text)
    module.triple, module.data_layout = triple_of(target), str(machine.target_data)
    public = {f"{name}_{verb}" for verb in ("open", "close", "detect", "classify", "class_name")}
    for function in module.functions:
        if not function.is_declaration and function.name not in public:
            function.linkage = "internal"
    module.verify()
    return machine.emit_object(module)
