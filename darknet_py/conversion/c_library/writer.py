"""Writing the object file and its header, and checking the result against the network."""

import sys
from pathlib import Path

import numpy as np
import torch

from ...base.errors import DarknetError
from ...base.machine import allowed_threads
from ...base.types import Fit
from ...engines.builtin.native.self_test import self_tested
from ...engines.builtin.native.targets import TARGETS, Target, host_target, host_targets
from ...engines.spec import UnsuitedError
from ...media.pictures import CHANNEL_COUNTS, seeded_picture
from ...media.resize import fitted, without_letterbox
from ...network.in_memory import NetworkWeights
from ...network.network import Network, decode, head_layers
from .header import c_name, header_text
from .linking import write_object
from .trial import LoadedLibrary

HOST = "host"
_USUAL_THREADS = 4  # on a machine that we know nothing of
_COMPARED = 100  # of the best detections
_INSTRUCTIONS = {"avx2": "AVX2", "avx512": "AVX-512", "aarch64": "NEON"}


def write_library(path: Path, network: Network, names: list[str], fit: Fit, target_name: str) -> tuple[float, str]:
    """Gives the largest difference from the network, and what was run to find it.

    Code for another processor cannot run here. Then the same library is built for this one too, and that is checked.
    """
    graph, weights, target = network.graph, NetworkWeights(network), _target(target_name)
    _require_possible(network)
    name, own = c_name(path.stem), target if target in host_targets() else host_target()
    threads = allowed_threads() if target_name == HOST else _USUAL_THREADS
    trial = path if own == target else path.with_name(f"{path.name}.trial")
    try:
        with self_tested(own):
            for place, each in {path: target, trial: own}.items():
                write_object(place, name, graph, weights.checked_layers(graph), names, fit, each, threads)
    except UnsuitedError as error:
        raise DarknetError(f"a C library is made of the native engine's code, and {error}") from None
    difference = _difference(LoadedLibrary(trial, name, own), network, fit)
    path.with_suffix(".h").write_text(header_text(name, graph, _INSTRUCTIONS[target.name]), newline="\n")
    if trial == path:
        return difference, "the library"
    trial.unlink()
    return difference, f"the same library for {own.name}, as this machine cannot run {target.name}"


def _target(name: str) -> Target:
    if name != HOST and name not in TARGETS:
        raise DarknetError(f"there is no target {name!r}; use {', '.join([HOST, *TARGETS])}")
    return host_target() if name == HOST else TARGETS[name]


def _require_possible(network: Network) -> None:
    graph = network.graph
    if sys.platform != "linux":
        raise DarknetError("a C library is for Linux, and must be made there so that it can be checked")
    if not graph.heads or graph.input_shape.channels not in CHANNEL_COUNTS:
        raise DarknetError(f"a C library takes pictures and gives boxes or classes, which {graph.file} does not")
    if alteration := NetworkWeights(network).alteration:
        raise DarknetError(f"a C library runs only what a cfg describes, and {alteration}")
    graph.require("decoding", "detection")


@torch.no_grad()
def _difference(library: LoadedLibrary, network: Network, fit: Fit) -> float:
    """On a picture of another size and shape than the input, so that the resize is checked too."""
    graph = network.graph
    size = graph.size[0] * 5 // 4 + 3, graph.size[1] + 5
    picture = seeded_picture(size, graph.input_shape.channels, 0)
    x = torch.from_numpy(fitted(picture, graph.size, fit)).permute(2, 0, 1)[None]
    expected = [part[0].numpy() for part in decode(head_layers(network), network(x), graph.size, as_c=True)]
    if not all(np.isfinite(part).all() for part in expected):
        raise DarknetError("the network overflows: its weights are damaged, barely trained, or for another cfg")
    if not graph.box_heads:
        return float(np.abs(library.classify(picture, graph.classes) - expected[0]).max())

    boxes, scores, objectness = expected
    boxes = without_letterbox(boxes, size, graph.size) if fit == "letterbox" else boxes
    corners = np.hstack([boxes[:, :2] - boxes[:, 2:] / 2, boxes[:, :2] + boxes[:, 2:] / 2])
    scores = scores * (objectness > 0) if graph.needs_objectness else scores
    best = -np.sort(-scores, axis=None)[:_COMPARED].clip(max=0)
    # A tree's scores do not include the objectness, which must pass the threshold too.
    found = library.detect(picture, 0 if graph.word_tree else min(best[-1] / 2, 1), 0, len(best))
    differences = [np.abs(np.pad(found["score"], (0, len(best) - len(found))) - best) / best.clip(min=1)]
    for (*xyxy,), score, label in found:  # near ties may come in another order, so each is sought among all boxes
        misses = np.column_stack([corners - np.divide(xyxy, size * 2), scores[:, label] - score])
        units = np.abs(np.column_stack([corners, scores[:, label]])).clip(min=1)
        differences.append(np.abs(misses / units).max(1).min(keepdims=True))
    return float(np.concatenate(differences).max())
