"""Data sets as people have them: labels, lists, `check`, `init` and `anchors`."""

import shlex
from pathlib import Path

import cv2
import numpy as np
import pytest
from support import noise, tolerates_warnings, write

import darknet_py as dn
from darknet_py.base.errors import Report
from darknet_py.data.dataset import open_dataset
from darknet_py.formats.labels import find_labels, read_labels
from darknet_py.model.graph import open_graph

ROWS = [[0, 0.5, 0.5, 0.25, 0.25], [2, 0.25, 0.75, 0.5, 0.125]]
LABELS = "0 0.5 0.5 0.25 0.25\n2 0.25 0.75 0.5 0.125\n"


def picture(path):
    return write(Path(path), cv2.imencode(".png", noise())[1].tobytes())


@pytest.mark.parametrize(
    "content",
    [
        LABELS.replace("\n", "\r\n\r\n"),
        LABELS.replace(" ", "\t"),
        LABELS.replace("2 ", "2.0 ").strip(),
        LABELS.replace(".", ","),
        LABELS.encode("utf-16"),
        LABELS.encode("utf-8-sig"),
        LABELS.replace("0.125", "1.25e-1"),
    ],
)
def test_labels_as_people_save_them(content):
    report = Report()
    assert read_labels(write(Path("a.txt"), content), 3, report).tolist() == ROWS
    assert not report.problems


@pytest.mark.parametrize(
    ("image", "labels"),
    [
        ("a/x.v2.JpG", "a/x.v2.txt"),
        ("a/JPEGImages/x.jpg", "a/labels/x.txt"),
        ("a/images/val2017/x.jpg", "a/labels/val2017/x.txt"),
        ("images/a/images/train/x.webp", "images/a/labels/train/x.txt"),
        ("a/photos/x.png", "a/labels/x.txt"),
    ],
)
def test_where_labels_are_found(image, labels, tmp_path):
    write(tmp_path / labels, LABELS)
    assert find_labels(Path(image)) == tmp_path / labels


def test_paths_resolve_from_the_data_file_and_the_list(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "set"))
    picture("set/lists/a b/x.png"), write(Path("set/lists/a b/x.txt"), LABELS)
    write(Path("set/lists/train.txt"), "a b\\x.png\r\n\r\nlists/a b/x.png\n~/lists/a b/x.png")
    report = Report()
    dataset = open_dataset(write(Path("set/a.data"), "train = lists\\train.txt"), report).read_boxes(
        "train", 3, check_pictures=True
    )
    assert [dataset.labels(index).tolist() for index in range(len(dataset))] == [ROWS] * 3


def test_every_fault_is_found_at_once(data, recipe, cli):
    faults = {
        "3 0.5 0.5 0.1 0.1": "class 3 is out of range",
        "0 120 80 30 30": "pixel coordinates",
        "0 0.5 0.5 0.1 0.1 0.9": "6 columns",
        "0, 0.5, 0.5, 0.1, 0.1": "commas",
        "dog 0.5 0.5 0.1 0.1": "'dog' is not a number",
    }
    labels = write(data.parent / "pictures" / "00010.txt", "\n".join(faults))
    write(data.parent / "pictures" / "00011.jpg", (data.parent / "pictures" / "00011.jpg").read_bytes()[:-300])
    (data.parent / "pictures" / "00012.jpg").unlink()
    for text in (cli("check", data, recipe(), status=1).stdout, cli("train", data, recipe(), status=1).stderr):
        for line, cause in enumerate(faults.values(), start=1):
            assert f"{labels}:{line}: {cause}" in text
        assert "00011.jpg: cannot decode it" in text
        assert "00012.jpg does not exist" in text


def test_background_pictures_are_counted_and_cannot_be_all(data, recipe, cli):
    labels = sorted(data.parent.glob("pictures/*.txt"))
    labels[-1].unlink(), labels[-2].write_text("")
    assert "2 of 16 pictures are background" in cli("check", data, recipe()).stdout
    for path in labels[:-1]:
        path.unlink()
    with pytest.raises(dn.DarknetError, match="none of its 16 pictures has a label"):
        dn.train(data, recipe())


@tolerates_warnings
def test_init(data, cli):
    arguments = "init", "yolov4-csp", data.parent / "pictures", "--names", data.parent / "shapes.names"
    cli(*arguments), cli(*arguments, "--out", "again")
    graph = open_graph(Path("project/yolov4-csp-custom.cfg"))
    assert [(head.spec.classes, head.shape.channels) for head in graph.box_heads] == [(3, 24)] * 3
    assert not graph.net.mosaic  # which C refuses with this cfg's letter_box
    train, valid = (set(Path(f"project/{name}.txt").read_text().splitlines()) for name in ("train", "valid"))
    assert (len(train), len(valid), len(train | valid)) == (16, 4, 20)
    assert Path("again/valid.txt").read_text() == Path("project/valid.txt").read_text()
    Path("project/obj.names").write_text("mine")
    assert "already has" in cli(*arguments, status=1).stderr
    assert Path("project/obj.names").read_text() == "mine"


def test_init_copies_what_c_would_not_find(cli):
    for name in "ab":
        picture(f"set/images/{name}.png"), write(Path(f"set/labels/{name}.txt"), LABELS.replace("2 ", "2.0 "))
    cli("init", "yolov4-tiny", "set", "--names", write(Path("a.names"), "a\nb\nc"))
    [listed] = Path("project/train.txt").read_text().splitlines()
    assert Path("project", listed).with_suffix(".txt").read_text() == LABELS


def test_anchors_worked_by_hand(cli):
    sizes = [(0.1, 0.1), (0.1, 0.3), (0.8, 0.6), (0.6, 0.6)]
    write(Path("a.txt"), "".join(f"{index // 3} 0.5 0.5 {w} {h}\n" for index, (w, h) in enumerate(sizes)))
    write(Path("list.txt"), str(picture("a.png")))
    lines = cli("anchors", write(Path("a.data"), "train=list.txt"), "--clusters", 2, "--size", "100x200").stdout
    average = np.mean([1 / 2, 2 / 3, 7 / 8, 6 / 7])
    assert lines == f"# average IoU {average:.2%}\nanchors = 10,40, 70,120\nnum = 2\ncounters_per_class = 3, 1\n"


def test_a_label_file_of_zero_bytes_is_not_called_weights(data, recipe, cli):
    write(data.parent / "pictures" / "00000.txt", bytes(76))
    assert "00000.txt: it holds only zero bytes" in cli("check", data, recipe(), status=1).stdout


@pytest.mark.parametrize(("valid", "errors"), [("valid.txt", 20), ("train.txt", 16)], ids=["two lists", "one twice"])
def test_labels_that_are_all_bad_are_not_called_missing(valid, errors, data, recipe, cli):
    for labels in data.parent.glob("pictures/*.txt"):
        write(labels, "7 0.5 0.5 0.1 0.1\n")
    write(data, data.read_text().replace("valid.txt", valid))
    report = cli("check", data, recipe(), status=1).stdout
    assert "has a label" not in report and f"{errors} errors" in report


def test_a_channel_count_that_no_picture_has_is_one_error(data, recipe, cli):
    cfg = write(recipe(), recipe().read_text().replace("channels=3", "channels=5"))
    assert "no picture has 5 channels" in cli("check", data, cfg, status=1).stdout
    assert "no picture has 5 channels" in cli("train", data, cfg, status=1).stderr


@pytest.mark.parametrize("line", [".", "/"])
def test_a_list_that_holds_only_a_folder_is_an_error(line, data, cli):
    write(data.parent / "train.txt", line)
    assert "none of its 1 pictures has a label" in cli("check", data, status=1).output


def test_cvats_export_works_as_unzipped(recipe, cli):
    picture("cvat/obj_train_data/a.png"), write(Path("cvat/obj_train_data/a.txt"), LABELS + "1 0.5 0.5 0.5 0.5")
    write(Path("cvat/train.txt"), "data/obj_train_data/a.png\n"), write(Path("cvat/obj.names"), "a\nb\nc\n")
    data = write(Path("cvat/obj.data"), "classes = 3\ntrain = data/train.txt\nnames = data/obj.names\nbackup = backup/")
    assert cli("check", data, recipe()).stdout == "no problems found\n"


def test_with_a_root_the_working_directory_plays_no_part():
    for folder, labels in [(".", "1 0.5 0.5 0.5 0.5"), ("project", LABELS)]:
        picture(f"{folder}/a.png"), write(Path(folder, "a.txt"), labels), write(Path(folder, "train.txt"), "a.png")
    dataset = open_dataset(write(Path("project/obj.data"), "root = .\ntrain = train.txt"), Report())
    assert dataset.read_boxes("train", 3, check_pictures=True).rows.tolist() == ROWS
    assert dataset.settings.folder("backup") == Path("project/backup")


@pytest.mark.parametrize("name", ["my data.yaml", "labels.json"])
def test_a_foreign_data_set_gets_the_init_line(name, model, cli):
    write(Path(name), '{"names": ["a", "b"]}')
    said = cli("detector", "recall", name, *model, status=1).stderr
    assert shlex.join(["darknet-py", "init", "BASE_CFG", name]) in said
