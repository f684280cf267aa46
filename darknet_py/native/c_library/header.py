"""The library's header."""

import ctypes
import re
from enum import IntEnum

from ...base.errors import DarknetError
from ...model.graph import Graph


class Failure(IntEnum):
    """What `detect` and `classify` return in place of a count."""

    BAD_ARGUMENT = -1
    NO_MEMORY = -2
    OVERFLOW = -3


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
