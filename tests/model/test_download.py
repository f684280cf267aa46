import hashlib
import shutil
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import cv2
import numpy as np
import pytest
from support import shared, weights_bytes, write

import darknet_py as dn
from darknet_py.model import catalogue, download
from darknet_py.model.catalogue import PUBLISHED, Published
from darknet_py.model.model import open_model, open_trained_model, published_weights

CONTENT = weights_bytes(range(50_000))
SHA256 = hashlib.sha256(CONTENT).hexdigest()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        mishap = self.server.mishaps.pop(0) if self.server.mishaps else None
        start = int(self.headers.get("Range", "bytes=0-")[6:-1])
        self.server.starts.append(start)
        if mishap == "stall":
            self.server.done.wait(5)
        elif mishap in ("text/html", "text/plain"):
            self.send_response(200)
            self.send_header("Content-Type", mishap)
            self.end_headers()
            self.wfile.write(b"<!DOCTYPE html>")
        elif isinstance(mishap, int):
            self.send_error(mishap)
        else:
            self.send_response(206 if start else 200)
            self.send_header("Content-Length", str(len(self.server.content) - start))
            self.end_headers()
            self.wfile.write(self.server.content[start : start + 65536 if mishap == "cut" else None])

    def log_message(self, *_):
        pass


@pytest.fixture
def publish(monkeypatch):
    monkeypatch.setattr(download, "_RETRY_WAITS_SECONDS", (0, 0, 0))
    monkeypatch.setattr(download, "_TIMEOUT_SECONDS", 1)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.starts, server.done = [], threading.Event()
        threading.Thread(target=server.serve_forever, args=[0.01]).start()

        def publish(*mishaps, content=CONTENT, **facts):
            server.content = content
            server.mishaps = list(mishaps)
            url = f"http://127.0.0.1:{server.server_port}/toy.weights"
            monkeypatch.setitem(PUBLISHED, "toy.weights", Published(url, **facts))
            return server

        yield publish
        server.done.set()
        server.shutdown()


def test_it_retries_and_resumes(publish, cli, tmp_path):
    server = publish(503, "cut", "stall", sha256=("another upload", SHA256))
    (tmp_path / "weights").mkdir()
    cli("download", "toy")
    assert (tmp_path / "weights" / "toy.weights").read_bytes() == CONTENT
    assert server.starts == [0, 0, 65536, 65536]


@pytest.mark.parametrize(
    ("mishaps", "sha256", "message"),
    [([404], SHA256, "404"), (["cut"] + [503] * 3, SHA256, "resume"), ([], "0", "checksum")],
)
def test_a_failure_never_leaves_the_final_name(mishaps, sha256, message, publish, cli, tmp_path):
    publish(*mishaps, sha256=(sha256,))
    assert message in cli("download", "toy", status=1).stderr
    assert not (tmp_path / "toy.weights").exists()


@pytest.mark.parametrize(
    ("facts", "message"),
    [({}, "no checksum is published"), ({"sha256": ("0",), "seen_on_mirror_only": True}, "mirror")],
)
def test_an_unverified_file_is_kept_with_a_warning(facts, message, publish, cli, tmp_path):
    publish(**facts)
    assert message in cli("download", "toy.weights", "--to", "new").stderr
    assert (tmp_path / "new" / "toy.weights").read_bytes() == CONTENT


@pytest.mark.parametrize("mishap", [404, "text/html", "text/plain"])
def test_the_next_address_is_tried_after_an_error_or_a_web_page(mishap, publish, cli, tmp_path, monkeypatch):
    server = publish(mishap, sha256=(SHA256,))
    monkeypatch.setattr(catalogue, "_PJREDDIE", here := f"http://127.0.0.1:{server.server_port}")
    monkeypatch.setattr(catalogue, "_PJREDDIE_BEFORE", f"{here}/before")
    cli("download", "toy")
    assert (tmp_path / "toy.weights").read_bytes() == CONTENT


def test_pjreddies_files_are_sought_at_their_new_address_first():
    assert PUBLISHED["yolov3.weights"].urls == [
        "https://data.pjreddie.com/files/yolov3.weights",
        "https://pjreddie.com/media/files/yolov3.weights",
    ]


def test_the_catalogue_has_every_published_fact():
    table = shared("models/published.tsv").read_text()
    assert set(PUBLISHED) == {line.split("\t")[0] for line in table.splitlines()[1:]}
    for entry in PUBLISHED.values():
        assert all(fact in table for fact in (entry.urls[-1].partition("://")[2], str(entry.size or ""), *entry.hashes))


@pytest.fixture
def toy(publish, model, tmp_path, monkeypatch):
    """The server of `model`, published under the name toy. The cache is empty, and a.png is a picture."""
    content = model[1].read_bytes()
    monkeypatch.setenv("DARKNET_PY_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(catalogue, "bundled_cfgs", lambda: {"toy": model[0]})
    cv2.imwrite("a.png", np.random.default_rng(0).integers(0, 255, (40, 40, 3), np.uint8))
    return publish(content=content, sha256=(hashlib.sha256(content).hexdigest(),))


def test_a_name_is_fetched_once_and_again_if_the_cache_is_damaged(toy, model, cli):
    expected = cli("detect", *model, "a.png").stdout
    first = cli("detect", "toy", "a.png")
    assert first.stdout == expected
    assert "fetching http://127.0.0.1" in first.stderr
    assert "fetching" not in cli("convert", "toy", "out.weights").stderr
    Path("cache/weights/toy.weights").write_bytes(CONTENT)
    assert len(dn.Detector("toy")("a.png")) == len(dn.Detector(*model)("a.png"))
    assert toy.starts == [0, 0]


def test_only_a_file_with_the_checksum_is_taken_for_the_published_one(toy, model, caplog):
    write(Path("toy.weights"), CONTENT)
    assert published_weights("toy", fetch=False) is None
    assert "toy.weights is not used" in caplog.text
    write(Path("weights/toy.weights"), model[1].read_bytes())
    assert published_weights("toy", fetch=True) == Path("weights/toy.weights")
    assert published_weights("other", fetch=True) is None
    assert not toy.starts


def test_nothing_is_fetched_where_weights_are_optional_or_for_a_stand_in(toy, cli):
    assert open_model("toy", None).weights.path is None
    cli("info", "toy")
    cli("check", "toy")
    with pytest.raises(dn.DarknetError, match="needs its weights"):
        open_trained_model("toy", None, like_c=True)
    assert not toy.starts


@pytest.mark.parametrize("rest", ["my.wieghts a.png", "best a.png", "*_best* a.png", ". a.png", "small.weights"])
def test_mistyped_weights_never_run_the_published_model(rest, toy, cli):
    assert not cli("detect", "toy", *rest.split(), status=1 if " " in rest else 2).stdout
    assert not toy.starts


@pytest.mark.parametrize("source", ["a.png", "in", "in/*", "list.txt"])
def test_a_source_may_follow_a_name(source, toy, cli):
    write(Path("in/b.png"), Path("a.png").read_bytes())
    write(Path("list.txt"), "in/b.png")
    assert cli("detect", "toy", source, "a.png", "--no-save").stdout.count(".png: ") == 2


def test_offline_the_error_comes_at_once_and_says_where_the_file_goes(toy, cli, monkeypatch):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{deaf.getsockname()[1]}/toy.weights"
        monkeypatch.setitem(PUBLISHED, "toy.weights", Published(url, sha256=(SHA256,)))
        said = cli("detect", "toy", "a.png", status=1).stderr
    assert "toy.weights in the working folder or in weights/" in said
    assert "trying again" not in said


def test_a_folder_stands_for_its_model(toy, model, cli):
    Path("toy").mkdir()
    for file in model:
        shutil.copy(file, "toy")
    assert cli("detect", "toy", "a.png").stdout == cli("detect", *model, "a.png").stdout
    assert not toy.starts
    assert open_model("toy", None).weights.path is None
    folder = Path("toy").rename("mine")
    assert "the weights fit" in cli("info", folder).stdout
    cli("check", folder)
    assert "is an input" in cli("convert", folder, "mine/small.weights", "--force", status=1).stderr
    for file in model:
        shutil.copy(file, folder / f"other{file.suffix}")
    assert "other.cfg, small.cfg; and other.weights, small.weights" in cli("info", folder, status=1).stderr
    for file in model:
        shutil.copy(file, folder / f"model{file.suffix}")
    assert open_trained_model(folder, None).weights.path == folder / "model.weights"
