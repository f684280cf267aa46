"""Which files a folder, a glob or a list stands for."""

import os
import threading
from pathlib import Path

import cv2
import PIL.Image
import pytest
from support import noise, write

import darknet_py as dn
from darknet_py.base.files import files_matching, files_under
from darknet_py.media.pictures import Reading, as_frame
from darknet_py.media.sources import frames_of


@pytest.fixture
def sources_of(model):
    detector = dn.Detector(*model, names=["cat", "dog"])
    return lambda source: [Path(found.source).as_posix() for found in detector.stream(source)]


def pictures(*names):
    for name in names:
        write(Path(name), cv2.imencode(".png", noise())[1].tobytes())


@pytest.mark.parametrize("source", ["in", "in/**", "in/**/*.png", "in/**/**/*.png"])
def test_links_are_followed_but_not_in_a_circle(sources_of, source):
    pictures("in/a.png", "in/sub/b.png", "in/.hidden/x.png", "elsewhere/c.png", "beside.png")
    for link, target in {"in/self": ".", "in/again": "sub", "in/up": "..", "in/far": "../elsewhere"}.items():
        Path(link).symlink_to(target)
    assert sources_of(source) == ["in/a.png", "in/far/c.png", "in/sub/b.png"]


@pytest.mark.parametrize("source", ["in", "in/**/*.png"])
def test_numbers_are_in_the_order_of_their_values(sources_of, source):
    names = ["in/9/a.png", "in/10/a.png", "in/a.png", "in/a0.png", "in/a2.png", "in/a003.png", "in/a10.png", "in/b.png"]
    pictures(*names)
    assert sources_of(source) == names


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_a_pipe_is_not_among_the_files_but_a_broken_link_is():
    pictures("in/a.png")
    os.mkfifo("in/p.png")
    Path("in/to-the-pipe.png").symlink_to("p.png")
    Path("in/broken.png").symlink_to("nowhere")
    for files in (files_under(Path("in")), files_matching(Path("in/*.png"))):
        assert sorted(files) == ["in/a.png", "in/broken.png"]


def test_brackets_in_a_folders_name_are_no_pattern(sources_of):
    pictures("x[1]/a.png", "x1/b.png", "x2/c.png")
    assert sources_of("x[1]/*.png") == ["x[1]/a.png"]
    assert sources_of("x[12]/*.png") == ["x1/b.png", "x2/c.png"]
    assert sources_of(str(Path.cwd() / "x[1]" / "*.png")) == [(Path.cwd() / "x[1]" / "a.png").as_posix()]


def test_pictures_that_cannot_be_read_are_counted(sources_of):
    pictures("in/a.png", "in/IMG_1.CR2", "in/IMG_2.cr2", "in/b.NEF", "in/notes.txt")
    with pytest.warns(dn.DarknetWarning, match=r"in: skipped .* \(2 .cr2, 1 .nef\); convert pictures to JPEG"):
        assert sources_of("in") == ["in/a.png"]


def test_an_animated_gif_in_a_data_set_counts_as_its_first_frame(model):
    frames = [PIL.Image.fromarray(noise(seed=seed) & 0xC0) for seed in range(3)]
    frames[0].save("moving.gif", save_all=True, append_images=frames[1:])
    frames[0].save("still.png")
    best = dn.Detector(*model, names=["cat", "dog"])("still.png")[:1]
    x1, y1, x2, y2 = best.xyxy[0] / [64, 48, 64, 48]
    write(Path("moving.txt"), f"{best.class_id[0]} {(x1 + x2) / 2} {(y1 + y2) / 2} {x2 - x1} {y2 - y1}")
    write(Path("still.txt"), Path("moving.txt").read_text())
    write(Path("two.names"), "cat\ndog\n")
    scores = []
    for picture in ("moving.gif", "still.png"):
        write(Path("list.txt"), f"{picture}\n")
        data = write(Path("one.data"), "classes=2\nnames=two.names\nvalid=list.txt\n")
        scores.append(dn.evaluate(data, *model).map)
    assert scores == [1, 1]  # one class is found at once, and the other has no labels


def test_a_batch_of_pictures_is_decoded_on_several_threads_and_comes_in_order(monkeypatch):
    def meet_another_thread(path, *reading):
        both.wait(timeout=30)
        return as_frame(path, *reading)

    names, both, errors = [f"{index}.png" for index in range(6)], threading.Barrier(2), []
    for name in names:
        cv2.imwrite(name, noise())
    write(Path(names[2]), "no picture")
    monkeypatch.setattr("darknet_py.media.sources.allowed_cpus", lambda: 2)
    monkeypatch.setattr("darknet_py.media.sources.as_frame", meet_another_thread)
    assert [frame.source for frame in frames_of(names, Reading(3), errors.append, ahead=4)] == names[:2] + names[3:]
    assert [str(error)[:5] for error in errors] == [names[2]]
