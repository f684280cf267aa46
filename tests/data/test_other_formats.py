"""Labelling tools' own formats, folders of classes, and commands that take a data set in place of a .data file."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from support import tolerates_warnings, weights_bytes, write, write_pictures

import darknet_py as dn
from darknet_py.base.errors import Report
from darknet_py.data.importing import import_dataset


def read(path="set"):
    return import_dataset(Path(path), None, None, None, Report())


def boxes(path="set"):
    """Each picture's boxes as a name and the corners in pixels. The pictures are 64 by 48."""
    imported = read(path)
    return {
        picture.stem: [
            (
                imported.names[int(label)],
                *np.round([64 * x - 32 * w, 48 * y - 24 * h, 64 * x + 32 * w, 48 * y + 24 * h]),
            )
            for label, x, y, w, h in labels.rows
        ]
        for picture, labels in imported.labels.items()
    }


def test_labelme():
    def shape(label, kind, *points, group=None):
        return {"label": label, "shape_type": kind, "points": points, "group_id": group}

    shapes = [
        shape("box", "rectangle", (30, 20), (10, 5)),
        shape("ball", "circle", (20, 20), (23, 24)),
        shape("cat", "polygon", (1, 2), (5, 2), (3, 9), group=0),
        shape("cat", "polygon", (20, 4), (25, 4), (22, 7), group=0),
        shape("nose", "point", (3, 3)),
    ]
    write_pictures("set/a.png", "set/b.png")
    content = {"shapes": shapes, "imagePath": "..\\old.png", "imageWidth": 64, "imageHeight": 48}
    write(Path("set/json/a.json"), json.dumps(content))
    assert boxes() == {"a": [("box", 10, 5, 30, 20), ("ball", 15, 15, 25, 25), ("cat", 1, 2, 25, 9)], "b": []}


@pytest.mark.parametrize("given", ["set", "set/labels/annotations.xml"])
def test_cvat_for_images(given):
    write_pictures("set/images/Train/a.png", "set/images/Test/b.png")
    xml = """<annotations><version>1.1</version><image name="a.png" subset="Train" width="64" height="48">
        <box label="box" xtl="10" ytl="20" xbr="30" ybr="24" rotation="90.00"/><tag label="day"/>
        <ellipse label="egg" cx="30" cy="20" rx="10" ry="4" rotation="90"/>
        <mask label="blob" rle="0, 6" left="1" top="2" width="3" height="2"/>
        <polygon label="cat" points="1.00,2.00;5.00,2.00;3.00,9.00"/></image>
        <image name="b.png" subset="Test" width="64" height="48"><box label="box" xtl="1" ytl="2" xbr="3" ybr="4"/>
        </image></annotations>"""
    write(Path("set/labels/annotations.xml"), xml)
    expected = [("box", 18, 12, 22, 32), ("egg", 26, 10, 34, 30), ("blob", 1, 2, 4, 4), ("cat", 1, 2, 5, 9)]
    assert boxes(given)["a"] == expected
    assert [picture.stem for picture in read(given).parts["valid"]] == ["b"]


def test_cvat_for_video():
    shapes = "".join(f'<box frame="{at}" outside="{at}" xtl="2" ytl="4" xbr="20" ybr="40"/>' for at in (0, 1))
    meta = "<meta><task><original_size><width>128</width><height>96</height></original_size></task></meta>"
    write(Path("set/annotations.xml"), f'<annotations>{meta}<track label="car">{shapes}</track></annotations>')
    with pytest.raises(dn.DarknetError, match="CVAT for images"):
        read()
    write_pictures(*(f"set/images/frame_00000{frame}.png" for frame in range(3)))
    assert list(boxes().values()) == [[("car", 1, 2, 10, 20)], [], []]


def test_label_studio():
    def result(key, kind, **value):
        return {"id": key, "type": kind, "original_width": 64, "original_height": 48, "value": value}

    def task(address, *results):
        skipped = {"was_cancelled": True, "created_at": "2025", "result": []}
        return {"data": {"photo": address}, "annotations": [skipped, {"created_at": "2024", "result": results}]}

    box = {"x": 50, "y": 25, "width": 25, "height": 25}
    egg = result("c", "ellipselabels", x=50, y=50, radiusX=25, radiusY=12.5, ellipselabels=["egg"])
    tasks = [
        task("/data/upload/3/0a1b2c3d-my_a1.png", result("a", "rectanglelabels", **box, rotation=90, labels=["box"])),
        task(
            "/data/local-files/?d=x/b%20b.png",
            result("b", "rectangle", **box),
            result("b", "labels", **box, labels=["box"]),
            egg,
        ),
        {"data": {"photo": "c.png"}, "annotations": []},
    ]
    write_pictures("set/my a(1).png", "set/b b.png", "set/c.png")
    write(Path("set/export.json"), json.dumps(tasks))
    expected = {"my a(1)": [("box", 20, 12, 32, 28)], "b b": [("box", 32, 12, 48, 24), ("egg", 16, 18, 48, 30)]}
    assert boxes() == boxes("set/export.json") == expected


def test_labels_in_a_folder_of_any_name():
    for label, day in enumerate(["day1", "day2"]):
        write_pictures(f"set/{day}_photos/1.png")
        write(Path(f"set/{day}_yolo/1.txt"), f"{label} 0.5 0.5 0.5 0.5")
    assert {picture.parent.name: each.rows[0, 0] for picture, each in read().labels.items()} == {
        "day1_photos": 0,
        "day2_photos": 1,
    }
    shutil.copytree("set/day1_yolo", "set/day1_old")
    with pytest.raises(dn.DarknetError, match="could be labelled by"):
        read()


@pytest.mark.parametrize("folders", [["bus", "train"], ["train/bus", "train/train", "val/train"]])
def test_a_folder_for_each_class(folders):
    write_pictures(*(f"set/{folder}/{number}.png" for folder in folders for number in range(2)))
    write(Path("set/README.txt"), "Taken in 2020.")
    imported = read()
    assert (
        imported.is_for_classifiers and imported.names == ["bus", "train"] and len(imported.parts) == len(folders) - 1
    )
    assert all(each.rows.tolist() == [[at.parent.name == "train", 0, 0, 0, 0]] for at, each in imported.labels.items())


@pytest.mark.parametrize(
    ("file", "content", "cause"),
    [
        ("via.json", '{"a": {"regions": [{"shape_attributes": {}}]}}', "VIA's JSON.*as COCO"),
        ("ml.json", '[{"image": "a.png", "annotations": [{"coordinates": {}}]}]', "CreateML"),
        ("ann/a.png.json", '{"objects": [{"classTitle": "x"}]}', "Supervisely"),
        ("train.tfrecord", "x", "TFRecord"),
        ("boxes.csv", "filename,class,xmin,ymin,xmax,ymax", "CSV"),
        ("labels/a.txt", "Car" + " 1.0" * 14, "KITTI"),
        ("home-made.txt", "a 1 2 3 4", "may hold boxes"),
    ],
)
def test_labels_that_are_not_read_are_named_and_make_no_classifier(file, content, cause):
    write_pictures("set/monday/a.png", "set/tuesday/b.png")
    write(Path("set", file), content)
    with pytest.raises(dn.DarknetError, match=cause):
        read()


@pytest.fixture
def labelled(model):
    """Four pictures whose labels are the model's own boxes, with the classes in the other order."""
    write(model[0].with_suffix(".names"), "motorbike\nbig cat"), write(Path("set/classes.txt"), "Big_Cat\nmotorcycle")
    detector = dn.Detector(*model, thresh=0.005)
    for picture in write_pictures(*(f"set/{name}.png" for name in "abcd")):
        found = detector(picture)
        corners = found.xyxy.clip(0, [64, 48, 64, 48]) / [64, 48, 64, 48]
        rows = np.column_stack(
            [1 - found.class_id, (corners[:, :2] + corners[:, 2:]) / 2, corners[:, 2:] - corners[:, :2]]
        )
        np.savetxt(Path(picture).with_suffix(".txt"), rows[::5], "%g")
        rows[:, 0] = found.class_id
        np.savetxt(write(Path("plain", Path(picture).stem + ".txt"), ""), rows[::5], "%g")
        shutil.copy(picture, "plain")
    write(Path("valid.txt"), "\n".join(f"plain/{name}.png" for name in "abcd"))
    return write(Path("plain.data"), "valid = valid.txt")


@tolerates_warnings
def test_map_matches_classes_by_name_and_writes_nothing(labelled, model):
    expected = dn.evaluate(labelled, *model).ap
    before = set(Path("set").rglob("*"))
    assert expected.any() and expected[0] != expected[1]
    assert dn.evaluate("set", *model).ap.tolist() == expected.tolist()
    assert set(Path("set").rglob("*")) == before
    write(Path("set/classes.txt"), "big cat\nbird")
    with pytest.warns(dn.DarknetWarning, match="not scored: bird"):
        assert dn.evaluate("set", *model).ap.tolist() == [expected[1]]
    write(Path("set/classes.txt"), "fish\nbird")
    with pytest.raises(dn.DarknetError, match="no name is in both"):
        dn.evaluate("set", *model)


def test_map_leaves_out_what_the_run_trained_on(labelled, model, cli):
    assert "scoring all 4 pictures" in cli("map", "set", *model).stderr
    shutil.copy("set/a.png", write(Path("pictures/renamed.png"), ""))
    (
        write(Path("model.data"), "train = train.txt"),
        write(Path("train.txt"), "pictures/renamed.png\npictures/gone/c.png"),
    )
    assert "scoring 2 pictures, without the 2" in cli("map", "set", *model).stderr


def test_check_and_anchors_take_a_data_set(model, cli):
    for picture in write_pictures("set/a.png", "set/b.png"):
        write(Path(picture).with_suffix(".txt"), "0 0.5 0.5 0.5 0.25")
    write(Path("set/classes.txt"), "ant\nbee")
    said = cli("anchors", "set", "--clusters", 1, "--size", "64x64").stdout
    assert "anchors = 32,16" in said and "counters_per_class = 2, 0" in said
    assert "cannot be learned: bee" in cli("check", "set", model[0]).stdout
    write(Path("set/a.txt"), "2 0.5 0.5 0.5 0.25")
    assert cli("check", "set", status=1).stdout.count("a.txt:1: class 2 is out of range") == 1


@tolerates_warnings
def test_map_scores_a_classifier_on_the_folders_that_it_has_a_class_for():
    cfg = "[net]\nwidth=8\nheight=8\nchannels=3\n[connected]\noutput=3\nactivation=linear\n[softmax]"
    weights = weights_bytes(np.r_[0, 0, 1, np.zeros(3 * 192)], 0)  # the biases make it say the last class
    write(Path("m.names"), "dog\nemu\ncat")
    write_pictures("set/cat/1.png", "set/cat/2.png", "set/cat/3.png", "set/dog/1.png", "set/fox/1.png")
    assert dn.evaluate("set", write(Path("m.cfg"), cfg), write(Path("m.weights"), weights)).top1 == 0.75
