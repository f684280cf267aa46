"""`verify` gets C's side from a build or a recording, compares each picture with it, and reports the verdict."""

import hashlib
import json as jsonlib
import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ..base.errors import DarknetError, option, warn
from ..base.files import StrPath, as_path, recording_inputs, sha256_of
from ..base.ledger import Outputs, marked_by
from ..base.outputs import write_text
from ..base.types import Device, Fit, Pixels, Size
from ..engines.spec import InferenceOptions
from ..media.pictures import Reading, seeded_picture
from ..media.sources import Item, Source, expand, frames_of
from ..network.load import build
from ..network.network import Network
from ..network.resolve import ModelArgument, resolve_model
from ..predict.pipeline import DetectionPipeline, Pipeline, unnamed_pipeline
from ..predict.results import survivors_of
from .c_darknet import CDarknet
from .comparison import Results, compare, comparison_thresh, explain, match
from .recording import Observation, read_recording, write_recording
from .report import PictureReport, Verification, as_json

_SEEDED_SIZE = (640, 360)

Pictures = Iterable[tuple[str, Pixels]]  # each with its name


@recording_inputs()
def verify(
    model: ModelArgument,
    weights: StrPath | None = None,
    images: Source | None = None,
    *,
    darknet: StrPath | None = None,
    against: StrPath | None = None,
    save: StrPath | None = None,
    json: StrPath | None = None,
    timeout: float = 600,
    device: Device | None = None,
    size: Size | None = None,
    engine: str = "auto",
    precision: str = "fp32",
    letterbox: bool | None = None,
    calibrate: Source | None = None,
) -> Verification:
    """Compare a model with the user's own C Darknet, or with a recording of it. See `darknet-py verify`."""
    if (darknet is None) == (against is None):
        raise DarknetError(
            f"give either {option('darknet')}, your own build of C Darknet, or {option('against')}, a recording of one"
        )
    about, recorded = read_recording(as_path(against)) if against is not None else ({}, [])
    for name, given in (("size", size and list(size)), ("letterbox", letterbox)):
        if about and given is not None and given != about[name]:
            raise DarknetError(f"{against} was recorded with {name} {about[name]}, and holds that; give none")
    opened = resolve_model(model, weights, size or about.get("size"), like_c=True)
    graph = opened.graph
    network = build(opened)
    fit = graph.fit(about.get("letterbox") if letterbox is None else letterbox)
    letterbox = fit == "letterbox"
    inference = InferenceOptions(
        engine=engine, precision=precision, device=device, letterbox=letterbox, calibrate=calibrate, pixels="darknet"
    )
    pipeline = unnamed_pipeline(opened, inference) if graph.heads else None

    items = [] if images is None else list(expand(images, None))
    if images is not None and not items:
        raise DarknetError("there are no pictures to compare; give some, or None for a seeded one")
    for name, path, mark in (("save", save, rb"about\.npy"), ("json", json, rb'\A{\s+"verdict": ')):
        if path is not None:
            Outputs(name, None).report_path(path, marked_by(mark), [darknet, against, *items])

    with tempfile.TemporaryDirectory() as scratch:
        c_weights = Path(scratch, "model.weights")
        network.save_weights(c_weights)
        cfg = Path(graph.file).read_bytes() if Path(graph.file).is_file() else graph.cfg_text().encode()
        hashes = {"cfg": hashlib.sha256(cfg).hexdigest(), "weights": sha256_of(c_weights)}
        for kind, checksum in about.get("hashes", {}).items():
            if checksum != hashes[kind]:
                warn(f"{against} was recorded with another {kind} file")
        pictures = _pictures(items, graph.input_shape.channels)
        if darknet is None:
            observations = _as_recorded(recorded, pictures if items else [], graph.input_shape.channels)
        else:
            c_darknet = CDarknet(as_path(darknet), timeout, graph, fit)
            observations = _observations(c_darknet, network, c_weights, pictures, fit)
        reports = []
        kept = []
        for observed in observations:
            reports.append(_report(network, pipeline, observed, fit, precision))
            if save is not None:
                kept.append(observed.sampled())
            fork = observed.fork

    result = Verification(fork, pipeline.engine.name if pipeline else "torch", precision, hashes, graph, reports)
    if save is not None:
        write_recording(as_path(save), {"hashes": hashes, "size": graph.size, "letterbox": letterbox}, kept)
    if json is not None:
        write_text(as_path(json), jsonlib.dumps(as_json(result), indent=1) + "\n")
    return result


def _report(
    network: Network, pipeline: Pipeline[Any] | None, observed: Observation, fit: Fit, precision: str
) -> PictureReport:
    """Compare the plain network with C on one picture, and then the chosen engine."""
    plain, closest, causes = explain(network, observed, fit)
    matched = None
    if pipeline:
        expected = observed.found
        if expected is None or not plain.agrees:  # C is no measure then, so the engine is held to the plain network
            expected = compare(network, replace(observed, layers={}), fit, []).found
        matched = match(_engine_results(pipeline, observed), expected, observed.thresh, observed.tolerance(precision))
    return PictureReport(observed.name, plain, closest, [cause.name for cause in causes], matched)


def _engine_results(pipeline: Pipeline[Any], observed: Observation) -> Results:
    """The results as `detect` or `classify` gives them, with the chosen engine and precision."""
    if isinstance(pipeline, DetectionPipeline):
        (boxes, scores, _), *kept, _, _ = survivors_of(pipeline.with_options(observed.thresh)(observed.pixels))
        return Results.of(boxes, scores, kept, observed.thresh, pipeline.nms_options.exponent)
    ranked = pipeline(observed.pixels)
    return Results.of_ranking(ranked.class_id, ranked.score)


def _observations(
    darknet: CDarknet, network: Network, weights: Path, pictures: Pictures, fit: Fit
) -> Iterable[Observation]:
    """Run C on each picture, in a fresh folder beside `weights`."""
    for name, pixels in pictures:
        with tempfile.TemporaryDirectory(dir=weights.parent, ignore_cleanup_errors=True) as folder:
            Path(folder, "model.weights").hardlink_to(weights)
            yield darknet.observe(Path(folder), name, pixels, comparison_thresh(network, pixels, fit))


def _as_recorded(recorded: list[Observation], pictures: Pictures, channels: int) -> Iterable[Observation]:
    """Give the recorded observations, after checking that they hold any pictures named and suit the model."""
    for name, pixels in pictures:
        same_size = [each.pixels for each in recorded if each.pixels.shape == pixels.shape]
        if not any(np.abs(other - pixels.astype(int)).mean() < 1 for other in same_size):  # decoders differ
            raise DarknetError(f"{name} is not in the recording, which holds its own pictures; give none")
    if recorded[0].pixels.shape[2] != channels:
        raise DarknetError("the recording is of a model with other input channels")
    return recorded


def _pictures(items: Sequence[Item], channels: int) -> Pictures:
    """The pictures to compare. With no `items`, there is one, made from a fixed seed."""
    if not items:
        yield "a seeded picture", seeded_picture(_SEEDED_SIZE, channels, 0)
    for item in items:
        frame = next(frames_of(item, Reading(channels, as_darknet=True), None))  # of a video, the first
        yield frame.source or "a picture", frame.pixels
