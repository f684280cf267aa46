"""`detect` and `classify`, which check a C program's arguments, run the pass, and hand over its results."""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from ...base.types import Fit, Size
from ...model.graph import Graph
from ..decoding import Received, probabilities
from ..detection import DETECTION, Failure, is_finite, room_for_rows, write_find
from ..ir import Array, Code, Module, Scalar
from ..kernels.fitting import Source
from .handle import Handle, Layout


class Picture(NamedTuple):
    pixels: Scalar
    width: Scalar
    height: Scalar
    row_bytes: Scalar

    def is_bad(self, channels: int) -> Scalar:
        return self.pixels.equals(0) | (self.width < 1) | (self.height < 1) | (self.row_bytes < self.width * channels)


def _resized_size(code: Code, picture: Picture, size: Size, fit: Fit) -> tuple[Scalar, Scalar]:
    """Before any border is added or anything is cropped."""
    width, height = picture.width, picture.height
    if fit == "stretch":
        return code.number(size[0]), code.number(size[1])
    if fit == "crop":
        shorter = width.at_most(height)
        return width * size[0] // shorter, height * size[0] // shorter
    is_wide = size[0] / width < size[1] / height
    return (
        code.choose(is_wide, size[0], (width * size[1] // height).at_least(1)),
        code.choose(is_wide, (height * size[0] // width).at_least(1), size[1]),
    )


def _forward(code: Code, handle: Handle, picture: Picture, fit: Fit) -> list[Array]:
    """Run a pass on the picture, and give what each head receives."""
    layout = handle.layout
    shape, _ = layout.plan.input
    words = Array(handle.floats.after(layout.place(layout.plan.source)).address, "i64")
    resized = _resized_size(code, picture, (shape.width, shape.height), fit)
    for number, word in enumerate(Source(*picture, *resized, int(fit == "letterbox"))):
        words[number] = word
    code.call("void", "forward", handle.address)
    return [handle.floats.after(layout.place(place.address)) for _, place in layout.plan.outputs]


def write_class_names(module: Module, name: str, names: Sequence[str]) -> None:
    texts = [each.replace("\0", "?").encode(errors="replace") + b"\0" for each in names]
    module.table("names", b"".join(texts))
    module.table("name_starts", np.array(list(accumulate(map(len, texts), initial=0)), np.int64).tobytes())
    with module.function(f"{name}_class_name", "i64", "i32") as code:
        [label] = code.arguments
        code.finish_if((label < 0) | (label >= len(names)), 0)
        code.finish(code.address("names") + Array(code.address("name_starts"), "i64")[label])


def write_classify(module: Module, name: str, graph: Graph, layout: Layout, fit: Fit) -> None:
    with module.function(f"{name}_classify", "i32", "i64", "i64", "i32", "i32", "i32", "i64") as code:
        address, *given, output = code.arguments
        handle = Handle(address, layout)
        picture = Picture(*given)
        results = Array(output, "float")
        is_bad = address.equals(0) | output.equals(0) | picture.is_bad(graph.input_shape.channels)
        code.finish_if(is_bad, Failure.BAD_ARGUMENT)
        with handle.in_turn():
            [values] = _forward(code, handle, picture, fit)
            [(shape, place)] = layout.plan.outputs
            probabilities(graph.last.spec, Received(code, "head", values, shape, place.strides, graph.size), results)
        for label in code.loop(graph.classes):
            code.finish_if(~is_finite(results[label]), Failure.OVERFLOW)
        code.finish(0)


def write_detect(module: Module, name: str, graph: Graph, layout: Layout, fit: Fit) -> None:
    write_find(module, graph, [place.strides for _, place in layout.plan.outputs], DETECTION)
    parameters = "i64", "i64", "i32", "i32", "i32", "float", "float", "i64", "i32"
    with module.function(f"{name}_detect", "i32", *parameters) as code:
        address, *given, thresh, nms, found, capacity = code.arguments
        handle = Handle(address, layout)
        picture = Picture(*given)
        are_shares = (thresh >= 0) & (thresh <= 1) & (nms >= 0) & (nms <= 1)
        has_no_room = (capacity < 0) | (found.equals(0) & (capacity > 0))
        is_bad = address.equals(0) | picture.is_bad(graph.input_shape.channels) | ~are_shares | has_no_room
        code.finish_if(is_bad, Failure.BAD_ARGUMENT)
        block = code.call("i64", "malloc", 4 * (graph.classes + math.prod(room_for_rows(graph))))
        code.finish_if(block.equals(0), Failure.NO_MEMORY)
        thresholds = Array(block, "float")
        rows = thresholds.after(graph.classes).address
        for label in code.loop(graph.classes):
            thresholds[label] = thresh
        resized = _resized_size(code, picture, graph.size, fit)
        covered = [side / whole for side, whole in zip(resized, graph.size, strict=True)]
        heads = code.array("i64", len(graph.heads))
        with handle.in_turn():
            for number, values in enumerate(_forward(code, handle, picture, fit)):
                heads[number] = values.address
            places = heads.address, block, rows, code.variable(0).address, found, capacity
            status = code.call("i64", "find", *places, picture.width, picture.height, thresh, nms, *covered)
        code.call("void", "free", block)
        code.finish(status)
