"""The two files of a C library: an object file for Linux, with all of the code and the weights, and its header."""

import ctypes
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

import llvmlite.binding as llvm

from ...base.errors import DarknetError
from ...base.types import Fit
from ...model.graph import Graph
from ...model.weights import Arrays
from ..ir import Module
from ..plan import make_plan, write_module
from ..targets import Target, target_machine
from .handle import Layout, StoredWeights, write_handle, write_spread
from .results import write_class_names, write_classify, write_detect

_MARK = b"the weights of darknet-py go here."
_MOST_WEIGHTS_BYTES = 1_900_000_000  # code reaches its data by 32-bit offsets
# `open` must be able to say no on any processor, so the scalar code takes no new instructions.
_PLAIN_X86 = '"target-cpu"="x86-64" "target-features"="+sse2"'

_HEADER = """\
/* A {kind} that darknet-py made. Link with: cc app.c {name}.o -lm -lpthread */
#ifndef {NAME}_DARKNET_PY_H
#define {NAME}_DARKNET_PY_H

#define {NAME}_CLASSES {classes}
#define {NAME}_CHANNELS {channels} /* bytes in a pixel: {pixel} */

#ifdef __cplusplus
extern "C" {{
#endif

typedef struct {name}_model {name}_model;

/* Gives NULL if there is too little memory, or if the processor lacks {instructions}.
   0 threads means all that are allowed. Handles are independent. Threads may share one, and then take turns. */
{name}_model *{name}_open(int threads);

{function}
/* The name in UTF-8, or NULL if there is no such class. */
const char *{name}_class_name(int class_id);

/* NULL is allowed. */
void {name}_close({name}_model *model);

#ifdef __cplusplus
}}
#endif
#endif
"""
_FAILURES = "-1 for a bad argument, -2 for a lack of memory, or -3 if the network overflows"
_DETECT = """\
typedef struct {{ float x1, y1, x2, y2, score; int class_id; }} {name}_detection; /* in the picture's pixels */

/* Writes the best `capacity` detections, best first, and returns how many there are, which may be more.
   `row_bytes` is the distance from one row to the next. `thresh` is usually 0.25, and `nms` 0.45 or 0 for none.
   On failure it returns {failures}. */
int {name}_detect({name}_model *model, const unsigned char *bgr, int width, int height, int row_bytes,
    float thresh, float nms, {name}_detection *found, int capacity);
"""
_CLASSIFY = """\
/* Writes {NAME}_CLASSES probabilities, and returns 0. `row_bytes` is the distance from one row to the next.
   On failure it returns {failures}. */
int {name}_classify({name}_model *model, const unsigned char *bgr, int width, int height, int row_bytes,
    float *probabilities);
"""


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
    plan = make_plan(graph, target, threads)
    layout = Layout(plan)
    weights = StoredWeights(layout, layers)
    if 4 * weights.floats > _MOST_WEIGHTS_BYTES:
        raise DarknetError(f"a C library can hold {_MOST_WEIGHTS_BYTES:,} bytes of weights, not {4 * weights.floats:,}")

    module = write_module(plan)
    write_spread(module)
    module.attributes = _PLAIN_X86 if target.is_x86 else ""
    # As text the weights would take three times their size, and long to parse. So LLVM only leaves room for them.
    room = max(4 * weights.floats, len(_MARK))
    mark, rest = f"[{len(_MARK)} x i8]", f"[{room - len(_MARK)} x i8]"
    module.constant("weights", f"<{{{mark}, {rest}}}>", f'<{{{mark} c"{_MARK.decode()}", {rest} zeroinitializer}}>')
    write_handle(module, name, layout, weights)
    if graph.box_heads:
        write_detect(module, name, graph, layout, fit)
    else:
        write_classify(module, name, graph, layout, fit)
    write_class_names(module, name, names)

    code = _compiled(module, name)
    start = code.index(_MARK + bytes(min(room - len(_MARK), 64)))
    with path.open("wb") as file:
        file.write(memoryview(code)[:start])
        file.writelines(part.data for part in weights.parts)
        file.write(memoryview(code)[start + 4 * weights.floats :])


def _compiled(written: Module, name: str) -> bytes:
    """Only the header's functions are visible, so that several models can link into one program."""
    triple = f"{'x86_64' if written.target.is_x86 else 'aarch64'}-unknown-linux-gnu"
    machine = target_machine(written.target, triple)
    module = llvm.parse_assembly(str(written))
    module.triple = triple
    module.data_layout = str(machine.target_data)
    public = {f"{name}_{verb}" for verb in ("open", "close", "detect", "classify", "class_name")}
    for function in module.functions:
        if not function.is_declaration and function.name not in public:
            function.linkage = "internal"
    module.verify()
    return machine.emit_object(module)


def c_name(stem: str) -> str:
    """What the functions' names start with."""
    name = re.sub(r"[^A-Za-z0-9_]|^(?=[0-9])", "_", stem)
    if any(hasattr(ctypes.CDLL(None), f"{name}_{verb}") for verb in ("open", "close")):
        raise DarknetError(f"the C library has a function {name}_open or {name}_close already; choose another name")
    return name


def header_text(name: str, graph: Graph, instructions: str) -> str:
    """It has none of the user's text. The class names are bytes in the object file."""
    names = {"name": name, "NAME": name.upper(), "failures": _FAILURES}
    return _HEADER.format(
        kind="detector" if graph.box_heads else "classifier",
        classes=graph.classes,
        channels=graph.input_shape.channels,
        pixel={1: "grey", 3: "BGR", 4: "BGRA"}[graph.input_shape.channels],
        instructions=instructions,
        function=(_DETECT if graph.box_heads else _CLASSIFY).format(**names),
        **names,
    )
