"""Runs the `sh` and `python` blocks of the README and the manual, page by page and in order.

A block that cannot run here has `<!-- not run: WHY -->` on the line before it. Each page starts in a folder with the
files that `write_inputs` makes. Trainings are cut to two updates, cameras and the server are on loopback, and what has
no end is stopped once it has answered.
"""

import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
from contextlib import ExitStack
from itertools import repeat
from pathlib import Path

import cv2
import link_docs
import pytest
from draw_shapes import write_data_set
from support import DEMO, ROOT, program, shared, start, tolerates_warnings, trained, weights_bytes, write
from videos import network_camera, write_video

import darknet_py as dn

BLOCK = re.compile(r"(?ms)^(<!-- not run: [^\n]+ -->\n)?```(sh|python)\n(.*?)^```")
SHORTENED = {
    "train": ["--max-batches", "2", "--batch", "4", "--subdivisions", "1"],
    "bench": ["--seconds", "0.01"],
    "serve": ["--port", "0"],
}


def blocks(page):
    return [(kind, code) for excuse, kind, code in BLOCK.findall(page.read_text(encoding="utf-8")) if not excuse]


def write_inputs():
    """A user's files. `my.*` is the demo's model, and `labelled/` with `obj.data` is a data set of its shapes."""
    Path("weights").mkdir()
    os.symlink(trained("yolov4-tiny")[1], "weights/yolov4-tiny.weights")
    for suffix in (".cfg", ".weights", ".names"):
        shutil.copy(DEMO[0].with_suffix(suffix), f"my{suffix}")
    for name in ("tiny.cfg", "tiny.weights", "imagenet.shortnames.list"):
        shutil.copy(shared(f"models/tiny-darknet/{name}"), name)
    layers = "[conv]\nfilters=3\nsize=1\nactivation=linear\n[avgpool]\n[softmax]\n"
    write(Path("classifier.cfg"), f"[net]\nwidth=8\nheight=8\nchannels=3\n{layers}")
    write(Path("classifier.weights"), weights_bytes(range(12)))
    shutil.copy(shared("images/dog.jpg"), "photo.jpg")
    Path("photos").mkdir()
    for name in ("dog", "person"):
        shutil.copy(shared(f"images/{name}.jpg"), "photos")
    write_video("street.mp4", [cv2.imread("photo.jpg")] * 3)
    write_data_set(Path("shapes"), 10).rename("obj.data")
    shutil.copytree("shapes/pictures", "labelled")
    shutil.copy("my.names", "labelled/classes.txt")
    for folder in ("examples", "scripts"):
        os.symlink(ROOT / folder, folder)


class Reader:
    """Types a page's blocks. Our own commands run in this process, which has imported torch already."""

    def __init__(self, cli, stack):
        self.cli, self.stack = cli, stack
        self.variables = {"dn": dn}
        self.server = None

    def python(self, code):
        exec(self.with_cameras(code), self.variables)

    def sh(self, code):
        for line in code.replace("\\\n", " ").splitlines():
            words = shlex.split(self.with_cameras(line), comments=True)
            settings = dict(word.split("=") for word in words[:1] if re.fullmatch("[A-Z_]+=.*", word))
            words = words[len(settings) :]
            if words[:1] == ["darknet-py"]:
                self.darknet_py(words[1:], settings, is_live="rtsp://" in line)
            elif words:
                line = line.replace("http://127.0.0.1:8000", str(self.server)).replace("curl ", "curl --fail ")
                subprocess.run(line, shell=True, check=True, timeout=300)

    def darknet_py(self, words, settings, is_live):
        if words[0] == "train":
            words = shlex.split(re.sub(r" --(minutes|epochs) \S+", "", shlex.join(words)))
        if words[0] == "verify" and "./darknet" in words and not os.path.exists("darknet"):
            os.symlink(program("darknet"), "darknet")
        words += SHORTENED.get(words[0], [])
        if words[0] == "train" and "--resume" in words:  # the run before it has had its two updates
            words += ["--max-batches", "3"]
        if not (is_live or words[0] == "serve"):
            self.cli(*words)
            return
        process = self.stack.enter_context(start(*words, env=os.environ | settings))
        self.stack.callback(process.kill)
        first_line = process.stdout.readline()
        assert first_line, process.communicate()
        if words[0] == "serve":
            self.server = first_line.split()[-1]
        else:
            process.send_signal(signal.SIGINT)
            assert process.communicate(timeout=60)[1].endswith("interrupted\n")

    def with_cameras(self, code):
        def camera(_):
            return self.stack.enter_context(network_camera(repeat(Path("photo.jpg").read_bytes()), pause=0.1))

        return re.sub(r"rtsp://\w+\.local/live", camera, code)


@pytest.mark.long
@tolerates_warnings
@pytest.mark.parametrize("page", [page for page in link_docs.pages() if blocks(page)], ids=lambda page: page.name)
def test_a_pages_commands_and_snippets_run(page, cli, monkeypatch):
    def train_briefly(*arguments, minutes=None, epochs=None, **options):
        return train(*arguments, **options | {"max_batches": 2, "batch": 4, "subdivisions": 1})

    train = dn.train
    monkeypatch.setitem(vars(dn), "train", train_briefly)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.syspath_prepend(Path.cwd())
    write_inputs()
    with ExitStack() as stack:
        reader = Reader(cli, stack)
        for kind, code in blocks(page):
            print(code)  # which pytest shows if it fails
            getattr(reader, kind)(code)
