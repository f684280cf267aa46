"""The split of a data set that states none, and the files in it that are no data."""

import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest
from support import tolerates_warnings, write

from darknet_py.base.errors import Report
from darknet_py.data.file_index import FileIndex
from darknet_py.data.importing import import_dataset


def scene(seed):
    return cv2.resize(np.random.default_rng(seed).integers(0, 256, (6, 8), np.uint8), (64, 48))


def add(name, pixels, label=0):
    write(Path("set", name), cv2.imencode(Path(name).suffix, pixels)[1].tobytes())
    write(Path("set", name).with_suffix(".txt"), f"{label} 0.5 0.5 0.5 0.5")


def add_video(pattern, seed, frames):
    for frame in frames:
        pixels = scene(seed)
        pixels[:8, frame % 56 : frame % 56 + 8] = 255
        add(pattern.format(frame), pixels)


def split(seed=0):
    imported = import_dataset(Path("set"), None, None, seed, Report())
    train, valid = ({picture.stem for picture in imported.parts[part]} for part in ("train", "valid"))
    return train, valid, imported.is_optimistic


@pytest.mark.parametrize("count", [10, 23, 60])
@pytest.mark.parametrize("pattern", ["IMG_{:04}.png", "{0}x{0}.png"])
def test_a_fifth_of_unrelated_pictures_is_held_out(count, pattern):
    for number in range(count):
        add(pattern.format(number), scene(number))
    for seed in range(3):
        _, valid, is_optimistic = split(seed)
        assert 0.15 <= len(valid) / count <= 0.25 and not is_optimistic


def test_numbered_pictures_keep_their_sides_on_another_machine(monkeypatch):
    for number in range(45):
        add(f"p{number}.png", scene(number))
        if number == 39:
            train, valid, _ = split()
    monkeypatch.setenv("DARKNET_PY_CACHE", "another")
    new_train, new_valid, _ = split()
    assert train <= new_train and valid <= new_valid


def test_no_trained_picture_is_ever_held_out():
    """Among the new pictures are rare classes, and near copies that join old groups."""
    random = np.random.default_rng(0)
    trained_on = set()
    for number in range(30):
        add(f"{random.integers(1 << 40):x}.png", scene(random.integers(25)) // 2 + number, random.geometric(0.5))
        if number >= 4:
            train, valid, _ = split()
            assert valid and trained_on.isdisjoint(valid)
            trained_on |= train


@pytest.mark.parametrize("seed", range(4))
def test_every_class_is_in_both_parts_and_a_lone_picture_is_trained_on(seed):
    for number in range(20):
        add(f"p{number}.png", scene(number), {3: 1, 4: 1, 9: 2, 17: 2, 12: 3}.get(number, 0))
    train, valid, _ = split(seed)
    assert len(valid & {"p3", "p4"}) == len(valid & {"p9", "p17"}) == 1 and "p12" in train


@pytest.mark.parametrize("seed", range(3))
def test_a_video_stays_on_one_side_by_its_names_or_its_pixels(seed):
    for frame in range(6):
        add(f"a_{frame:06}.png", scene(100 + frame)), add(f"b-frame{frame}.png", scene(200 + frame))
    for number, name in enumerate("cde"):
        add_video(name + "{}.png", number, range(0, 48, 8))
    _, valid, is_optimistic = split(seed)
    assert (len(valid), len({name[0] for name in valid}), is_optimistic) == (6, 1, False)


@pytest.mark.parametrize("is_one_video", [True, False])
def test_background_is_never_held_out_alone(is_one_video):
    for number in range(12):
        add(f"empty{number}.png", scene(number))
        write(Path(f"set/empty{number}.txt"), "")
    if is_one_video:
        add_video("frame{}.png", 20, range(10))
    else:
        add("a.png", scene(20), 0), add("b.png", scene(21), 1)
    *parts, is_optimistic = split()
    assert all(any(not name.startswith("empty") for name in part) for part in parts)
    assert is_optimistic == is_one_video


def test_resized_copies_stay_with_their_originals():
    for number in range(15):
        add(f"big{number}.png", cv2.resize(scene(number), None, fx=2, fy=2)), add(f"x{number}.jpg", scene(number))
    train, valid = ({name.lstrip("bigx") for name in part} for part in split()[:2])
    assert valid and train.isdisjoint(valid)


def test_one_fixed_camera_has_its_last_stretch_held_out():
    add_video("{}.png", 0, range(0, 50, 2))
    assert split()[1:] == ({"40", "42", "44", "46", "48"}, True)


@tolerates_warnings
def test_our_outputs_are_no_data_unless_they_are_given(model, cli, monkeypatch):
    add("a.png", scene(0)), add("b.png", scene(1))
    monkeypatch.chdir("set")
    cli("detect", *model, "a.png", "--thresh", 0.01, "--out", "drawn", "--save-crops", "deep/crops")
    cli("detect", *model, "b.png", "--out", ".hidden"), cli("detect", *model, "b.png", "--out", "predictions")
    for folder in ("predictions-2", "runs/set-1/pictures", "moved/pictures"):
        shutil.copy("a.png", write(Path(folder, "c.png"), ""))
    write(Path("moved/model.data"), ""), write(Path("moved/model.cfg"), "")
    assert [picture.name for picture in FileIndex(Path()).pictures] == ["a.png", "b.png"]
    for folder in ("drawn", "deep/crops", "predictions", "moved", "runs/set-1"):
        assert FileIndex(Path(folder)).pictures
