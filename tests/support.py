"""Where the test data is, and small models that tests build for themselves."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from draw_shapes import NAMES, draw

from darknet_py.sections.registry import SECTIONS

ROOT = Path(__file__).resolve().parent.parent
RECORDINGS = ROOT / "tests" / "recordings"
FAULTS = ROOT / "tests" / "faults"
STORED = ROOT / "tests" / "stored"
# .ci/run sets this variable. A test then fails, and is not skipped, without the shared files or Debian's Darknet.
NO_SKIPPING = os.environ.get("DARKNET_PY_TEST_ALL") == "1"
SHARED = ROOT.parent / "shared"
# Many folders have that name. Ours is the one with the recordings of whole networks.
HAS_SHARED = (SHARED / "reference" / "zoo" / "alexeyab" / "yolov4-tiny.npz").is_file()
DEMO = [ROOT / "darknet_py" / "_demo" / f"shapes.{suffix}" for suffix in ("cfg", "weights", "png")]
PICTURES = ["dog", "eagle", "giraffe", "horses", "person"]
TRAINED = {
    "yolov4-tiny": "yolov4-tiny/yolov4-tiny",
    "yolo-fastest": "yolo-fastest/yolo-fastest-1.1",
    "yolo-lite": "yolo-lite/tiny-yolov2-trial3",
    "tiny-darknet": "tiny-darknet/tiny",
    "nao-ball": "nao-ball/yolov4-tiny-custom",
}

SPECS = sorted(SECTIONS, key=lambda spec: spec.names)

tolerates_warnings = pytest.mark.filterwarnings("ignore::darknet_py.DarknetWarning")

DETECTOR = """\
[net]
width=32
height=32
channels=3

[convolutional]
batch_normalize=1
filters=4
size=3
stride=2
pad=1
activation=leaky

[convolutional]
filters=14
size=4
stride=4
activation=linear

[yolo]
mask=0,1
anchors=8,8,16,12
classes=2
num=2
"""
DETECTOR_FLOATS = (4 * 4 + 4 * 3 * 9) + (14 + 14 * 4 * 16)


def shared(path=""):
    """Find a file among other people's models and data, which lie beside the checkout, or else skip the test."""
    if not HAS_SHARED:
        if NO_SKIPPING:
            pytest.fail(f"DARKNET_PY_TEST_ALL is set, but {SHARED} does not hold this project's models and data")
        pytest.skip("needs the real models and data of ../shared")
    return SHARED / path


def program(name):
    """The path of a program that a clone does not bring. Without it the test is skipped, or in CI fails."""
    if not (path := shutil.which(name)):
        (pytest.fail if NO_SKIPPING else pytest.skip)(f"needs the program {name}")
    return path


def eventually(condition, seconds=30):
    """Wait until `condition` gives something true, and return that."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return value


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listening:
        return listening.getsockname()[1]


def long_but(values, *quick, slow=()):
    """The values as a test's parameters, all marked `long` but for the quick ones and the `slow` ones."""
    marks = dict.fromkeys(quick, ()) | dict.fromkeys(slow, pytest.mark.slow)
    return [pytest.param(value, marks=marks.get(value, pytest.mark.long)) for value in values]


def trained(name):
    """Find the cfg and weights of a published model among the shared files."""
    return shared(f"models/{TRAINED[name]}.cfg"), shared(f"models/{TRAINED[name]}.weights")


def recorded(folder):
    """List the names of the recordings in one folder of tests/recordings."""
    return sorted(path.stem for path in (RECORDINGS / folder).glob("*.npz"))


def recording(folder, name):
    """Return the cfg of a recording, its weights file and the arrays that C computed."""
    folder = RECORDINGS / folder
    return folder / f"{name}.cfg", folder / f"{name}.weights", np.load(folder / f"{name}.npz")


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def weights_bytes(floats, seen=0):
    return np.array([0, 2, 5, seen, 0], "<i4").tobytes() + np.asarray(floats, "<f4").tobytes()


def noise(height=48, width=64, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)


def python(code, *arguments, **options):
    command = [sys.executable, "-c", code, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, **options)


def start(*arguments, **options):
    """Start the command line in a process of its own."""
    command = [sys.executable, "-m", "darknet_py", *map(str, arguments)]
    # A background job would ignore the first of these, and one under nohup the second.
    options["preexec_fn"] = lambda: [signal.signal(each, signal.SIG_DFL) for each in (signal.SIGINT, signal.SIGHUP)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options)


def example_cfg(spec, folder):
    return write(folder / "example.cfg", f"[net]\nwidth=12\nheight=8\nchannels=4\n{spec.example}")


def fault(name):
    """The cfg, the weights and the picture of one folder of tests/faults."""
    return [FAULTS / name / file for file in ("m.cfg", "m.weights", "p.png")]


def shapes(count):
    return [draw(np.random.default_rng(seed), NAMES)[0] for seed in range(count)]


def assert_same(found, expected, score=1e-4, pixels=0.01):
    ours, theirs = (each[np.argsort(each.class_id, kind="stable")] for each in (found, expected))
    assert len(theirs)
    np.testing.assert_array_equal(ours.class_id, theirs.class_id)
    np.testing.assert_allclose(ours.score, theirs.score, atol=score)
    np.testing.assert_allclose(ours.xyxy, theirs.xyxy, atol=pixels)


def torchrun(*arguments):
    """Run Python with these arguments in two processes that talk over loopback."""
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", *rendezvous, *map(str, arguments)]
    return subprocess.run(
        command, capture_output=True, text=True, timeout=200, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    )


def skip_if_a_gpu_emulates(precision, device):
    if device == "cuda" and precision in ("tf32", "bf16") and torch.cuda.get_device_capability() < (8, 0):
        pytest.skip(f"this card has no {precision}")


def fixed_boxes(*rows):
    """A detector of the classes cat, dog and 0 that finds the same boxes in any picture, all around its centre.

    A row is a box's side, as a share of the picture's, and its score for each class.
    """
    outputs, anchors = 8 * len(rows), ",".join(["8,8"] * len(rows))
    layer = f"[conv]\nfilters={outputs}\nsize=8\nstride=8\nactivation=linear"
    cfg = f"[net]\nwidth=8\nheight=8\nchannels=3\n{layer}\n[yolo]\nclasses=3\nnum={len(rows)}\nanchors={anchors}"
    biases = [[0, 0, np.log(side), np.log(side), 30, *(np.log(p / (1 - p)) for p in scores)] for side, *scores in rows]
    write(Path("fixed.names"), "cat\ndog\n0\n")
    floats = [*np.ravel(biases), *np.zeros(outputs * 8 * 8 * 3)]
    return write(Path("fixed.cfg"), cfg), write(Path("fixed.weights"), weights_bytes(floats))


def write_pictures(*names):
    """A picture of noise, 64 by 48, under each name."""
    for seed, name in enumerate(names):
        write(Path(name), cv2.imencode(Path(name).suffix, noise(seed=seed))[1].tobytes())
    return names


def json_lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]
