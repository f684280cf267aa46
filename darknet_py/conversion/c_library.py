"""Writing a model as an object file for C programs, and checking that file by calling it as they would."""

import ctypes
import sys
from ctypes import CFUNCTYPE, c_float, c_int, c_void_p
from pathlib import Path
from typing import Any

import llvmlite.binding as llvm
import numpy as np
from numpy.typing import NDArray

from ..base.boxes import as_xyxy
from ..base.errors import DarknetError, UnsuitedError
from ..base.machine import allowed_threads
from ..base.types import Fit, Floats, Pixels
from ..media.pictures import CHANNEL_COUNTS, seeded_picture
from ..media.resize import without_letterbox
from ..model.graph import Graph
from ..native.c_library.linking import c_name, header_text, write_object
from ..native.detection import DETECTION, Failure
from ..native.self_test import self_tested
from ..native.targets import TARGETS, Target, host_target, host_targets, target_machine
from ..network.load import NetworkWeights
from ..network.network import Network
from .export import Check, Export, errors, plain_decoding, require_finite

HOST = "host"
_USUAL_THREADS = 4  # on a machine that we know nothing of
_COMPARED = 100  # of the best detections
_INSTRUCTIONS = {"avx2": "AVX2", "avx512": "AVX-512", "aarch64": "NEON"}


def write_library(export: Export) -> Check:
    """Write the object file, and its header beside it.

    Code for another processor cannot run here. Then the same library is built for this one too, and that is checked.
    """
    graph, path = export.graph, export.path
    weights = NetworkWeights(export.network)
    _require_possible(graph, weights, export.options.target)
    target = host_target() if export.options.target == HOST else TARGETS[export.options.target]
    names = export.class_names()
    name = c_name(path.stem)
    own = target if target in host_targets() else host_target()
    threads = allowed_threads() if export.options.target == HOST else _USUAL_THREADS
    trial = path if own == target else path.with_name(f"{path.name}.trial")
    try:
        with self_tested(own):
            for place, each in {path: target, trial: own}.items():
                write_object(place, name, graph, weights.complete_layers(graph), names, export.fit, each, threads)
    except UnsuitedError as error:
        raise DarknetError(f"a C library is made of the native engine's code, and {error}") from None
    library = LoadedLibrary(trial, name, own, "detect" if graph.box_heads else "classify")
    difference = _difference(library, export.network, export.fit)
    path.with_suffix(".h").write_text(header_text(name, graph, _INSTRUCTIONS[target.name]), newline="\n")
    if trial == path:
        return Check("the library", difference)
    trial.unlink()
    return Check(f"the same library for {own.name}, as this machine cannot run {target.name}", difference)


def _require_possible(graph: Graph, weights: NetworkWeights, target: str) -> None:
    if target != HOST and target not in TARGETS:
        raise DarknetError(f"there is no target {target!r}; use {', '.join([HOST, *TARGETS])}")
    if sys.platform != "linux":
        raise DarknetError("a C library is for Linux, and must be made there so that it can be checked")
    if not graph.heads or graph.input_shape.channels not in CHANNEL_COUNTS:
        raise DarknetError(f"a C library takes pictures and gives boxes or classes, which {graph.file} does not")
    if alteration := weights.alteration:
        raise DarknetError(f"a C library runs only what a cfg describes, and {alteration}")
    graph.require("decoding", "detection")


def _difference(library: "LoadedLibrary", network: Network, fit: Fit) -> float:
    """Compare the two on a picture of another size and shape than the input, so that the resize is checked too."""
    graph = network.graph
    size = graph.size[0] * 5 // 4 + 3, graph.size[1] + 5
    picture = seeded_picture(size, graph.input_shape.channels, 0)
    expected = plain_decoding(network, picture, fit)
    require_finite(expected)
    if not graph.box_heads:
        return float(np.abs(library.classify(picture, graph.classes) - expected[0]).max())

    boxes, scores, objectness = expected
    boxes = without_letterbox(boxes, size, graph.size) if fit == "letterbox" else boxes
    corners = as_xyxy(boxes)
    scores = np.where(objectness > 0, scores, 0) if graph.needs_objectness else scores
    best = -np.sort(-scores, axis=None)[:_COMPARED].clip(max=0)
    # A tree's scores do not include the objectness, which must pass the threshold too.
    found = library.detect(picture, 0 if graph.word_tree else min(best[-1] / 2, 1), 0, len(best))
    differences = [errors(np.pad(found["score"], (0, len(best) - len(found))), best)]
    for xyxy, score, label in found:  # near ties may come in another order, so each is sought among all boxes
        detection = np.append(np.divide(xyxy, size * 2), score)
        candidates = np.column_stack([corners, scores[:, label]])
        differences.append(errors(detection, candidates).max(1).min(keepdims=True))
    return float(np.concatenate(differences).max())


class LoadedLibrary:
    """An object file, loaded into this process. Each call opens and closes a handle of its own."""

    def __init__(self, path: Path, name: str, target: Target, verb: str) -> None:
        """`verb` is the function that it has besides open and close: detect or classify."""
        self._name = name
        # The code reaches its data by 32-bit offsets, and only JITLink loads the two side by side.
        self._loader = llvm.create_lljit_compiler(target_machine(target), use_jit_link=True)
        library = llvm.JITLibraryBuilder().add_object_img(path.read_bytes()).add_current_process()
        for each in ("open", verb, "close"):
            library.export_symbol(f"{name}_{each}")
        self._addresses = library.link(self._loader, name)

    def detect(self, picture: Pixels, thresh: float, nms: float, capacity: int) -> NDArray[np.void]:
        found = np.zeros(capacity, DETECTION)
        arguments = c_float(thresh), c_float(nms), c_void_p(found.ctypes.data), c_int(capacity)
        return found[: self._run("detect", picture, *arguments)]

    def classify(self, picture: Pixels, classes: int) -> Floats:
        probabilities = np.zeros(classes, np.float32)
        self._run("classify", picture, c_void_p(probabilities.ctypes.data))
        return probabilities

    def _run(self, verb: str, picture: Pixels, *others: Any) -> int:
        handle = c_void_p(self._call("open", c_void_p, c_int(2)))
        if not handle:
            raise DarknetError("the library cannot be opened here, perhaps for lack of memory")
        picture = np.ascontiguousarray(picture)
        sizes = map(c_int, (picture.shape[1], len(picture), picture[0].nbytes))
        status = self._call(verb, c_int, handle, c_void_p(picture.ctypes.data), *sizes, *others)
        self._call("close", None, handle)
        if status < 0:
            raise DarknetError(
                f"the library fails on a trial picture: {Failure(status).name.lower().replace('_', ' ')}"
            )
        return int(status)

    def _call(self, verb: str, result: Any, *arguments: "ctypes._SimpleCData[Any]") -> Any:
        address = self._addresses[f"{self._name}_{verb}"]
        return CFUNCTYPE(result, *map(type, arguments))(address)(*arguments)
