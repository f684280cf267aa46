"""Install the wheel as a newcomer does, with no pins and no compiler: first slim, and then whole, to run each command.

    scripts/run python scripts/check_fresh_install.py PYTHON

PYTHON should be the newest one at hand, since it gets the newest libraries. A deprecation warning is an error.
This downloads torch.
"""

import os
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import cv2
from check_wheel import ROOT, build_wheel, run
from draw_shapes import write_data_set

MODEL = "shapes.cfg shapes.weights"
COMMANDS = f"""
demo
info {MODEL}
detect {MODEL} set/pictures/00000.jpg --jsonl rows.jsonl --csv rows.csv
detect {MODEL} video.avi --track
detect {MODEL} SERVER/video.avi --no-save
detector test set/shapes.data {MODEL} set/pictures/00000.jpg -dont_show
init shapes.cfg set/pictures --out project
check shapes.cfg set/shapes.data
anchors set/shapes.data --clusters 3 --size 128x96
train set/shapes.data {MODEL} --clear --max-batches 2 --batch 4 --subdivisions 1
train set/pictures {MODEL} --names shapes.names --max-batches 2
map set/shapes.data {MODEL} --report map.html
prune {MODEL} --classes circle --out pruned
convert {MODEL} shapes.safetensors
convert {MODEL} shapes.py
convert {MODEL} shapes.o
bench {MODEL} --engine native --seconds 0.1
verify spp.cfg spp.weights --against spp-plain-v1.npz
"""


@contextmanager
def serving(folder: Path) -> Iterator[str]:
    """The URL of a folder on loopback."""
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def write_inputs(folder: Path) -> None:
    """Write a model, a data set and a video."""
    for file in [*ROOT.glob("darknet_py/_demo/shapes.*"), *ROOT.glob("tests/stored/spp*")]:
        (folder / file.name).write_bytes(file.read_bytes())
    write_data_set(folder / "set", count=20)
    pixels = cv2.imread(str(folder / "set/pictures/00000.jpg"))
    assert pixels is not None
    video = cv2.VideoWriter(str(folder / "video.avi"), cv2.VideoWriter.fourcc(*"MJPG"), 10, pixels.shape[1::-1])
    for _ in range(5):
        video.write(pixels)
    video.release()


def install(python: str, scratch: Path) -> Path:
    """Install the wheel and every extra in a new environment, and return its command."""
    uv = [sys.executable, "-m", "uv", "--quiet"]
    run(*uv, "venv", "--python", python, "venv", cwd=scratch)
    pip_install = [*uv, "pip", "install", "--python", "venv", "--only-binary", ":all:"]
    wheel = build_wheel(scratch)
    program = scratch / "venv/bin/darknet-py"
    run(*pip_install, "--requirement", ROOT / "requirements-slim.txt", cwd=scratch)
    run(*pip_install, "--no-deps", wheel, cwd=scratch)
    run(program, "demo", cwd=scratch)
    run(*pip_install, f"{wheel}[all]", cwd=scratch)
    run(*pip_install, "--no-deps", "--reinstall", "opencv-python-headless", cwd=scratch)  # a server has no libGL
    return program


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name).resolve()
        program = install(sys.argv[1], scratch)
        write_inputs(scratch)
        os.environ["PYTHONWARNINGS"] = "error::DeprecationWarning,error::FutureWarning"
        with serving(scratch) as url:
            for command in COMMANDS.strip().splitlines():
                print("darknet-py", command, flush=True)
                run(program, *command.replace("SERVER", url).split(), cwd=scratch)


if __name__ == "__main__":
    main()
