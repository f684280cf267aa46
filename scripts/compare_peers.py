"""Time darknet-py beside other programs that open the same files, and print the tables of docs/speed.md.

Each contender runs in a process of its own, and sleeps while another is timed. They take turns in short bursts, so that
a busy machine slows them all alike. A peer that is not given is left out, and so is a table whose files are not.
"""

import argparse
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import llvmlite.binding as llvm

import darknet_py as dn
from darknet_py.base.flags import read_size
from darknet_py.model.model import open_model
from darknet_py.predict.bench import with_some_weights

WORKER = Path(__file__).parent / "peers" / "worker.py"
SETTLE_SECONDS = 0.25  # idle threads of the last contender spin for a while
# ONNX Runtime and ncnn have no such switch.
ONLY_AVX2 = {"DARKNET_PY_TARGET": "avx2", "ONEDNN_MAX_CPU_ISA": "AVX2", "OPENCV_CPU_DISABLE": "AVX512-SKX"}

Contenders = Mapping[str, Sequence[object]]  # by name: an interpreter, a function of the worker, and its arguments


class Files(NamedTuple):
    name: str
    cfg: Path
    weights: Path


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", metavar="CFG[,WEIGHTS][@WxH]", help="weights are generated if left out")
    parser.add_argument("--picture", type=Path, required=True)
    parser.add_argument("--work", type=Path, required=True, help="a folder for the exports, which later runs reuse")
    parser.add_argument("--darknet", type=Path, help="the folder with AlexeyAB's darknet and libdarknet.so")
    parser.add_argument("--opencv4", metavar="PYTHON", help="the interpreter of an environment with OpenCV 4")
    parser.add_argument("--pnnx", metavar="PROGRAM", help="ncnn's converter. ncnn itself must be importable")
    parser.add_argument("--start", metavar="MODEL", help="time a whole process with this model")
    parser.add_argument("--video", nargs=2, metavar=("MODEL", "FILE"))
    parser.add_argument("--train", nargs=2, metavar=("DATA", "CFG"), action="append", default=[])
    parser.add_argument("--avx2", action="store_true", help="hold those that can be held to AVX2, and omit the others")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=0.5, help="the length of a burst")
    return parser.parse_args()


def files_of(given: str) -> Files:
    """Write the model into the folder for work, at its size, so that every peer opens the same two files."""
    files, _, size = given.partition("@")
    cfg, _, weights = files.partition(",")
    model = open_model(cfg, weights or None)
    model = model.resized(read_size(size)) if size else model
    name = "{} at {}x{}".format(Path(cfg).stem, *model.graph.size)
    stem = OPTIONS.work / name.replace(" ", "-").replace(".", "-")
    if not stem.with_suffix(".cfg").exists():
        stem.with_suffix(".weights").write_bytes(bytes(with_some_weights(model).weights.content or b""))
        model.graph.write_cfg(stem.with_suffix(".cfg"), batch=1, subdivisions=1)
        stem.with_suffix(".names").write_text("".join(f"class {number}\n" for number in range(model.graph.classes)))
    return Files(name, stem.with_suffix(".cfg"), stem.with_suffix(".weights"))


def medians(contenders: Contenders) -> dict[str, float]:
    """Each one's milliseconds. One that cannot start is left out."""

    def ask(worker: "subprocess.Popen[str]") -> str:
        assert worker.stdin and worker.stdout
        print(OPTIONS.seconds, file=worker.stdin, flush=True)
        return str(worker.stdout.readline())

    with ExitStack() as stack:
        workers = {}
        for name, (python, *arguments) in contenders.items():
            command = list(map(str, [python, WORKER, *arguments]))
            worker = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
            if ask(stack.enter_context(worker)):  # which loads it and warms it up
                workers[name] = worker
        times: dict[str, list[float]] = {name: [] for name in workers}
        for _ in range(OPTIONS.rounds):
            for name, worker in workers.items():
                time.sleep(SETTLE_SECONDS)
                times[name].append(float(ask(worker)))
    return {name: 1000 * statistics.median(bursts) for name, bursts in times.items()}


def detection_row(model: Files) -> list[str]:
    python, files = sys.executable, (model.cfg, model.weights, OPTIONS.picture)
    onnx, param = model.cfg.with_suffix(".onnx"), model.cfg.with_suffix(".ncnn.param")
    if not onnx.exists():
        dn.convert(model.cfg, model.weights, out=onnx, raw=True)
        if OPTIONS.pnnx:
            subprocess.run([OPTIONS.pnnx, onnx.name, "fp16=0", f"ncnnparam={param.name}", f"ncnnbin={param.stem}.bin"],
                           cwd=OPTIONS.work, capture_output=True)  # fmt: skip
    contenders = {
        "call": [python, "detector", *files],
        "pass": [python, "our_pass", *files],
        "OpenVINO": [python, "openvino_pass", onnx, model.cfg, OPTIONS.picture],
    }
    if not OPTIONS.avx2:
        contenders["ONNX Runtime"] = [python, "onnxruntime_pass", onnx, model.cfg, OPTIONS.picture]
        if OPTIONS.pnnx:
            contenders["ncnn"] = [python, "ncnn_pass", param, model.cfg, OPTIONS.picture]
    if OPTIONS.opencv4:
        contenders["OpenCV"] = [OPTIONS.opencv4, "opencv", *files]
    if OPTIONS.darknet:
        contenders["C"] = [python, "c_darknet", OPTIONS.darknet / "libdarknet.so", *files]
    ms = medians(contenders)
    pairs = [("OpenVINO", "call"), ("ONNX Runtime", "call"), ("ncnn", "pass"), ("OpenCV", "call"), ("C", "call")]
    ratios = [f"{ms[peer] / ms[ours]:.2f}" if peer in ms else "" for peer, ours in pairs]
    return [model.name, f"{ms['call']:.3g}", f"{ms['pass']:.3g}", *ratios]


def start_rows(model: Files) -> Iterable[list[str]]:
    """Both programs save an annotated picture. Python's bytecode is cached, as it is after `pip install`."""
    data = model.cfg.with_suffix(".data")
    names = model.cfg.with_suffix(".names")
    data.write_text(f"classes={len(names.read_text().splitlines())}\nnames={names}\n")
    files = [model.cfg, model.weights, OPTIONS.picture]
    commands = {"darknet-py detect": [sys.executable, "-m", "darknet_py", "detect", *files]}
    if OPTIONS.darknet:
        commands["darknet detector test"] = [
            OPTIONS.darknet / "darknet",
            "detector",
            "test",
            data,
            *files,
            "-dont_show",
        ]
    ms = medians({name: [sys.executable, "process", OPTIONS.work, *command] for name, command in commands.items()})
    for name, command in commands.items():
        ask = list(map(str, [sys.executable, WORKER, "peak_memory", OPTIONS.work, *command]))
        yield [name, f"{ms[name] / 1000:.2f}", subprocess.check_output(ask, text=True).strip()]


def video_rows(model: Files, video: Path) -> Iterable[list[str]]:
    python, files = sys.executable, (model.cfg, model.weights)
    ms = medians({
        "Decoding alone": [python, "decoding", video],
        "The pass alone": [python, "our_pass", *files, OPTIONS.picture],
        "Encoding alone": [python, "encoding", video, OPTIONS.work],
        "`detect --no-save`": [python, "detecting", *files, video, ""],
        "`detect`": [python, "detecting", *files, video, OPTIONS.work / "annotated.mp4"],
    })  # fmt: skip
    decoding, forward, encoding, *_ = ms.values()
    parts = {"`detect --no-save`": decoding + forward, "`detect`": decoding + forward + encoding}
    for name, each in ms.items():
        yield [
            name,
            f"{1000 / each:.0f}",
            f"{decoding / each:.2f}",
            f"{each / parts[name]:.2f}" if name in parts else "",
        ]


def training_row(data: str, cfg: str) -> list[str]:
    python = sys.executable
    ms = medians({"ours": [python, "update", data, cfg], "plain": [python, "plain_update", cfg]})
    return [Path(cfg).stem, f"{ms['ours']:.0f}", f"{ms['plain'] / ms['ours']:.2f}"]


def print_table(titles: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    print(f"\n| {' | '.join(titles)} |\n|{'---|' * len(titles)}")
    for row in rows:
        print(f"| {' | '.join(row)} |", flush=True)


def main() -> None:
    OPTIONS.work = OPTIONS.work.resolve()
    OPTIONS.picture = OPTIONS.picture.resolve()
    OPTIONS.work.mkdir(exist_ok=True)
    os.environ.update(ONLY_AVX2 if OPTIONS.avx2 else {})
    print(f"{len(os.sched_getaffinity(0))} cores of {llvm.get_host_cpu_name()}{', held to AVX2' * OPTIONS.avx2}")
    if OPTIONS.models:
        titles = ["Model", "Call, ms", "Pass, ms", "OpenVINO", "ONNX Runtime", "ncnn", "OpenCV 4", "C"]
        print_table(titles, (detection_row(files_of(model)) for model in OPTIONS.models))
    if OPTIONS.start:
        print_table(["One picture", "Seconds", "Peak memory, MB"], start_rows(files_of(OPTIONS.start)))
    if OPTIONS.video:
        titles = ["Video", "Frames a second", "Share of decoding's rate", "Time over that of its parts"]
        print_table(titles, video_rows(files_of(OPTIONS.video[0]), Path(OPTIONS.video[1])))
    if OPTIONS.train:
        print_table(["Training", "Update, ms", "Times as fast"], (training_row(*pair) for pair in OPTIONS.train))


if __name__ == "__main__":
    OPTIONS = parse_arguments()
    main()
