"""Finding the user's Darknet and running it: in a child process, in a scratch folder, with a time limit."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np

from ..base.errors import DarknetError, option
from ..base.files import translating_os_errors
from ..base.types import Fit, Pixels
from ..media.pictures import as_rgb, write_picture
from ..media.resize import fitted
from ..model.graph import Graph
from . import bridge
from .recording import INPUT, Observation, Output, ResultRows

NMS = 0.45
TOP = 5  # classes that an executable is asked for

_LIBRARIES = ("libdarknet.so", "libdarknet.dylib", "darknet.so", "darknet.dll", "yolo_cpp_dll.dll")
_EXECUTABLES = ("darknet", "darknet.exe")
_SUBFOLDERS = (".", "lib", "bin", "src-lib", "src-cli", "build", "build/src-lib", "build/src-cli")
# Bytes that tell a fork's executable apart. The latest fork comes first, as it may hold an earlier one's too.
_MARKS = {"hank-ai": b"_ZN7Darknet", "AlexeyAB": b"-dont_show", "pjreddie": b"Not an option: %s"}
_LINES_SHOWN = 4


class CDarknet:
    """A build of C Darknet, set to run one graph. `timeout` is in seconds for each picture.

    `given` is the build or a folder to search. A library is preferred to an executable, since only it shows the layers.
    """

    def __init__(self, given: Path, timeout: float, graph: Graph, fit: Fit) -> None:
        names = (given / folder / name for name in (*_LIBRARIES, *_EXECUTABLES) for folder in _SUBFOLDERS)
        path = next(filter(os.path.isfile, [given, *names]), None)
        if path is None:
            what = f"it holds no {_LIBRARIES[0]} and no darknet executable" if given.is_dir() else "no such file"
            raise DarknetError(f"{given}: {what}; {option('darknet')} takes your own build of C Darknet")
        self._path = path.absolute()
        self._is_library = bool({".so", ".dylib", ".dll"} & set(path.suffixes))
        self._timeout = timeout
        self._graph = graph
        self._fit = fit

    def observe(self, scratch: Path, name: str, pixels: Pixels, thresh: float) -> Observation:
        """Run C on one picture, in the folder `scratch`, which holds model.weights.

        C gets the pixels that we decoded, since JPEG decoders differ.
        """
        # contrastive only changes how C loads training pictures, but it refuses a batch of 1 with it.
        self._graph.write_cfg(scratch / "model.cfg", batch=1, subdivisions=1, contrastive=None)
        through = self._through_library if self._is_library else self._through_executable
        return through(scratch, name, pixels, thresh)

    def _through_library(self, scratch: Path, name: str, pixels: Pixels, thresh: float) -> Observation:
        """Run `bridge.py`, which gives the layers' outputs and a detector's results."""
        graph = self._graph
        head = graph.box_heads[-1].spec if graph.box_heads else None
        request = {
            "library": str(self._path), "fit": self._fit, "layers": len(graph.nodes), "detects": bool(head),
            "classes": graph.classes, "thresh": thresh, "nms": NMS, "nms_kind": graph.nms_rule.kind,
            "beta_nms": graph.nms_rule.beta, "last_layer": graph.last.index,
            "last_size": graph.last.shape.size, "has_pixel_boxes": bool(head and head.has_pixel_boxes_in_c),
        }  # fmt: skip
        (scratch / "request.json").write_text(json.dumps(request))
        np.save(scratch / "picture.npy", np.ascontiguousarray(as_rgb(pixels).transpose(2, 0, 1)) / np.float32(255))
        np.save(scratch / "ours.npy", np.ascontiguousarray(fitted(pixels, graph.size, self._fit).transpose(2, 0, 1)))
        output = self._run([sys.executable, "-P", bridge.__file__], scratch)
        if not (scratch / "fork.txt").exists():
            raise self._failure("stopped before it was done", output)
        layers = {}
        for index in range(INPUT, len(graph.nodes)):
            if (file := scratch / f"layer{index}.npy").exists():
                values = np.load(file, mmap_mode="r").ravel()
                if index != INPUT and graph.nodes[index].spec.has_blur:  # C gives it the size from before its blur
                    values = values[: graph.nodes[index].shape.size]
                layers[index] = Output(values, values.size)
        found = np.load(scratch / "found.npy") if head else None
        return Observation(name, (scratch / "fork.txt").read_text(), pixels, thresh, layers, found)

    def _through_executable(self, scratch: Path, name: str, pixels: Pixels, thresh: float) -> Observation:
        """Run `classifier predict` or `detector test`, and read the results from what it prints or from its JSON."""
        graph = self._graph
        if graph.box_heads and graph.box_heads[-1].spec.has_pixel_boxes_in_c:
            raise DarknetError(
                f"C's `detector test` prints nothing for [detection], so give {option('darknet')} its library instead"
            )
        fork = self._fork_of_executable()
        write_picture(scratch / "picture.png", pixels)
        (scratch / "model.names").write_text("".join(f"c{index}\n" for index in range(graph.classes)))
        lists = "".join(f"{key} = model.names\n" for key in ("names", "train", "valid"))
        (scratch / "model.data").write_text(f"classes = {graph.classes}\ntop = {TOP}\n{lists}backup = .\n")
        _provide_alphabet(scratch)
        files = ["model.data", "model.cfg", "model.weights", "picture.png"]
        detect = ["detector", "test", *files, "-thresh", f"{thresh:.9f}"]
        if not graph.box_heads:
            found = self._printed_scores(["classifier", "predict", *files], scratch)
        elif fork == "pjreddie":
            found = self._printed_scores(detect, scratch)
        else:
            found = self._boxes_in_json(detect, scratch)
        rounding = 0.005 if fork == "pjreddie" and graph.box_heads else 0  # it prints whole percentages
        return Observation(name, fork, pixels, thresh, {}, found, rounding)

    def _fork_of_executable(self) -> str:
        with translating_os_errors(self._path):
            content = self._path.read_bytes()
        for fork, mark in _MARKS.items():
            if mark in content:
                return fork
        if content.startswith(b"#!"):  # a wrapper, which most likely starts the usual fork
            return "AlexeyAB"
        raise DarknetError(f"{self._path}: this is not a Darknet executable or library")

    def _printed_scores(self, arguments: list[str], scratch: Path) -> ResultRows:
        """Class n is named "cn" in model.names. The boxes are not printed, so they are NaN."""
        output = self._run([str(self._path), *arguments], scratch)
        if "Predicted in" not in output:
            raise self._failure("gave no prediction, so it may not be Darknet", output)
        pairs = [
            (int(label), float(score) / (100 if percent else 1))
            for label, score, percent in re.findall(r"(?m)^c(\d+): ([\d.]+)(%?)", output)
        ]
        pairs += [(int(label), float(score) / 100) for score, label in re.findall(r"(?m)^ *([\d.]+)%: c(\d+)", output)]
        return np.array([[*pair, *[np.nan] * 4] for pair in pairs]).reshape(-1, 6)

    def _boxes_in_json(self, arguments: list[str], scratch: Path) -> ResultRows:
        letterbox = ["-letter_box"] if self._fit == "letterbox" else []
        output = self._run([str(self._path), *arguments, "-dont_show", "-out", "found.json", *letterbox], scratch)
        try:
            [entry] = json.loads((scratch / "found.json").read_text())
            rows = [[it["class_id"], it["confidence"], *it["relative_coordinates"].values()] for it in entry["objects"]]
        except (OSError, ValueError, KeyError) as error:
            raise self._failure("wrote no valid JSON for -out, so it may not be Darknet", output) from error
        return np.array(rows, float).reshape(-1, 6)

    def _run(self, command: list[str], scratch: Path) -> str:
        """Run a command with no display, and give all that it printed. A failure or a timeout is a DarknetError."""
        headless = {key: value for key, value in os.environ.items() if not re.match("(WAYLAND_)?DISPLAY|QT_QPA", key)}
        if not self._is_library and shutil.which("stdbuf"):  # line buffering keeps what it prints before an abort
            command = ["stdbuf", "-oL", *command]
        with translating_os_errors(self._path, "run"), (scratch / "output.txt").open("w+", errors="replace") as log:
            streams: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            try:
                status = subprocess.call(command, cwd=scratch, env=headless, timeout=self._timeout, **streams)
            except subprocess.TimeoutExpired:
                message = f"{self._path} did not finish in {self._timeout:g} s; raise {option('timeout')}"
                raise DarknetError(message) from None
            log.seek(0)
            output = log.read()
        if status == bridge.NOT_DARKNET and self._is_library:
            raise self._failure("is not a Darknet library that loads here", output)
        # pjreddie's has no -dont_show, so with OpenCV and no display it fails once it has printed its results.
        if status and not re.search("(?s)Predicted in.*(open display|connect to display)", output):
            if status < 0:
                raise self._failure(f"crashed with {signal.Signals(-status).name}", output)
            raise self._failure(f"failed with exit status {status}", output)
        return output

    def _failure(self, what: str, output: str) -> DarknetError:
        last = [line.strip()[:200] for line in output.splitlines() if line.strip()][-_LINES_SHOWN:]
        heading = f"{self._path} {what}. Its last lines:" if last else f"{self._path} {what}"
        return DarknetError("\n  ".join([heading, *last]))


def _provide_alphabet(scratch: Path) -> None:
    """Write blank pictures for the letters that C draws labels with. pjreddie's fork exits without them."""
    folder = scratch / "data" / "labels"
    write_picture(folder / "blank.png", np.full((8, 8, 3), 255, np.uint8))
    blank = (folder / "blank.png").read_bytes()
    for code, size in np.ndindex(127 - 32, 8):
        (folder / f"{32 + code}_{size}.png").write_bytes(blank)
