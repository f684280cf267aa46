"""The object file, linked into C programs and called as they would."""

import json
import platform
import shutil
import subprocess
from pathlib import Path

import cv2
import numpy as np
import pytest
from support import DEMO, NO_SKIPPING, ROOT, SPECS, STORED, long_but, noise, shared, tolerates_warnings, trained, write

import darknet_py as dn
from darknet_py.conversion.c_library import LoadedLibrary
from darknet_py.native.targets import host_target

CLASSIFIER = "[net]\nwidth=16\nheight=12\nchannels=3\n[conv]\nfilters=5\nsize=3\nactivation=leaky\n[avgpool]\n[softmax]"
COMPILERS = {"host": ["cc"], "aarch64": ["aarch64-linux-gnu-gcc"]}
RUNNERS = {"host": [], "aarch64": ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu"]}

pytestmark = [
    tolerates_warnings,
    pytest.mark.skipif(
        not NO_SKIPPING and not all(map(shutil.which, ["cc", "c++", "aarch64-linux-gnu-gcc", "qemu-aarch64"])),
        reason="needs Debian's g++, qemu-user, gcc-aarch64-linux-gnu and libc6-dev-arm64-cross",
    ),
]


def run(*command, **options):
    return subprocess.run(list(map(str, command)), check=True, stdout=subprocess.PIPE, timeout=200, **options).stdout


def by_the_example(model, picture, target, **options):
    dn.convert(*model, out="tiny.o", target=target, **options)
    run(*COMPILERS[target], "-Wall", "-Werror", "-I.", ROOT / "examples" / "detect.c", "tiny.o", "-lm", "-lpthread")
    lines = run(*RUNNERS[target], "./a.out", input=cv2.imencode(".ppm", picture)[1].tobytes()).decode().splitlines()
    return [line.split(maxsplit=5)[5] for line in lines], np.array([line.split()[:5] for line in lines], float)


@pytest.mark.long
@pytest.mark.parametrize(("target", "letterbox"), [("host", False), ("host", True), ("aarch64", False)])
def test_the_dog_gives_cs_boxes(target, letterbox):
    model, picture = trained("yolov4-tiny"), cv2.imread(str(shared("images/dog.jpg")))
    names, rows = by_the_example(model, picture, target, letterbox=letterbox)
    [entry, *_] = json.loads(shared(f"reference/trained/yolov4-tiny{'.letterbox' * letterbox}.json").read_text())
    theirs = sorted(
        (each for each in entry["objects"] if each["confidence"] > 0.25), key=lambda each: -each["confidence"]
    )
    assert names == [each["name"] for each in theirs] and len(names) >= 3
    for row, each in zip(rows, theirs, strict=True):
        centre, size = np.reshape(list(each["relative_coordinates"].values()), (2, 2)) * picture.shape[1::-1]
        assert row[0] == pytest.approx(each["confidence"], abs=2e-4)
        assert row[1:] == pytest.approx([*centre - size / 2, *centre + size / 2], abs=0.05)
    assert Path("tiny.o").stat().st_size < 1.1 * model[1].stat().st_size


def test_the_demo_under_emulation():
    names, _ = by_the_example(DEMO[:2], cv2.imread(str(DEMO[2])), "aarch64")
    assert sorted(names) == ["circle", "square", "triangle"]


@pytest.fixture
def two_models(model):
    dn.convert(*model, out="one.o", names=['"; */ %s\\', "猫"])
    dn.convert(dn.load(write(Path("two.cfg"), CLASSIFIER), device="cpu"), out="two-2.o")
    return "-I.", Path(__file__).with_name("guards.c")


def test_two_models_in_a_shared_library_take_threads_and_bad_arguments_and_leak_nothing(two_models):
    run("cc", "-shared", "-Wl,--fatal-warnings,-z,text", "one.o", "two-2.o", "-lm", "-lpthread", "-o", "both.so")
    run("cc", "-std=c99", "-Wall", "-Werror", *two_models, "./both.so", "-lm", "-lpthread")
    assert run("./a.out").decode() == '"; */ %s\\|猫'
    run(
        "c++",
        "-x",
        "c++",
        "-",
        "-x",
        "none",
        "one.o",
        "-I.",
        "-lpthread",
        input=b'#include "one.h"\nint main() { one_close(0); }',
    )


@pytest.mark.skipif(platform.machine() != "x86_64", reason="it emulates older x86 processors")
def test_a_processor_without_the_instructions_gets_null(two_models):
    run("cc", *two_models, "one.o", "two-2.o", "-lm", "-lpthread")
    for processor in ("Nehalem", "SandyBridge"):
        assert run("qemu-x86_64", "-cpu", processor, "./a.out", stderr=subprocess.DEVNULL) == b"no processor\n"


HEADS = {
    "yolo": "", "yolo greedy": "nms_kind=greedynms\nscale_x_y=1.2", "yolo new": "new_coords=1\nnms_kind=diounms",
    "Gaussian_yolo": "yolo_point=left_top", "region": "", "region fixed": "classfix=-1", "detection": "",
    "softmax": "temperature=2",
}  # fmt: skip


@pytest.mark.parametrize("head", long_but(HEADS, "yolo greedy", "region", "softmax"))
@pytest.mark.parametrize("channels", long_but([3, 1], 3))
def test_every_head_and_every_kind_of_nms_agree_with_the_detector(head, channels):
    """`Detector` is held to C's recordings of each of these."""
    section, keys = head.split()[0], HEADS[head]
    example = next(spec.example for spec in SPECS if spec.names[0] == section)
    example = example.replace("linear", "logistic") if "new_coords" in keys else example
    text = f"[net]\nwidth=12\nheight=8\nchannels={channels}\n{example}\n{keys}"
    net = dn.load(write(Path("a.cfg"), text), device="cpu")
    dn.convert(net, out="a.o")
    library, picture = (
        LoadedLibrary(Path("a.o"), "a", host_target(), "detect" if net.graph.box_heads else "classify"),
        noise()[..., :channels],
    )
    if not net.graph.box_heads:
        ranked = dn.Classifier(net)(picture)
        assert library.classify(picture, len(ranked.score))[ranked.class_id] == pytest.approx(ranked.score, abs=1e-5)
        return
    found, expected = library.detect(picture, 0.1, 0.3, 10_000), dn.Detector(net, thresh=0.1, nms=0.3)(picture)
    assert len(found) and found["score"] == pytest.approx(expected.score, rel=1e-4)
    assert np.sort(found["xyxy"], 0) == pytest.approx(np.sort(expected.xyxy, 0), rel=1e-3, abs=0.01)


@pytest.mark.parametrize("letterbox", [False, True])
def test_pictures_of_any_shape(letterbox, model):
    dn.convert(*model, out="a.o", letterbox=letterbox)
    library, detector = (
        LoadedLibrary(Path("a.o"), "a", host_target(), "detect"),
        dn.Detector(*model, letterbox=letterbox, nms=0),
    )
    for shape in [(1, 1), (1, 300), (300, 1), (7, 5), (32, 32), (97, 211)]:
        assert library.detect(noise(*shape), 0.25, 0, 1000)["score"] == pytest.approx(
            detector(noise(*shape)).score, abs=1e-5
        )


def test_a_word_tree():
    assert dn.convert(STORED / "tree.cfg", STORED / "tree.weights", out="tree.o").difference < 1e-5


@pytest.mark.parametrize(
    ("out", "options", "message"),
    [
        ("sem.o", {}, "sem_open"),
        ("a.o", {"target": "arm"}, "use host, avx512"),
        ("a.onnx", {"target": "avx2"}, "does not apply"),
        ("mine.o", {}, "mine.h exists"),
    ],
)
def test_what_cannot_be_is_refused(out, options, message, model):
    write(Path("mine.h"), "int mine;")
    with pytest.raises(dn.DarknetError, match=message):
        dn.convert(*model, out=out, **options)
    assert not Path(out).exists()
