"""Labels, crops and blurring. The boxes of `fixed_boxes` in a 64x48 picture are worked out by hand."""

import json
from pathlib import Path
from xml.etree import ElementTree

import cv2
import numpy as np
import pytest
from support import fixed_boxes, json_lines, noise, write, write_pictures
from videos import network_camera, read_by_opencv, write_video

# A cat that may also be a dog, from (16, 12) to (48, 36), and a "0" that reaches past the picture.
BOXES = (0.5, 0.9, 0.4, 0.01), (1.5, 0.01, 0.01, 0.7)

LISTS = "classes.txt", "obj.names"


@pytest.fixture
def detect(cli):
    return lambda *arguments, **options: cli("detect", *fixed_boxes(*BOXES), *arguments, **options)


def files_in(folder):
    return sorted(path.relative_to(folder).as_posix() for path in Path(folder).rglob("[!.]*") if path.is_file())


def test_yolo_labels_are_clipped_and_have_one_class_for_a_box(detect):
    write_pictures("in/a.png", "in/sub/b.c.png")
    detect("in", "--save-labels", "labels")
    assert files_in("labels") == ["a.txt", "classes.txt", "obj.names", "sub/b.c.txt"]
    assert np.loadtxt("labels/a.txt").tolist() == [[0, 0.5, 0.5, 0.5, 0.5], [2, 0.5, 0.5, 1, 1]]
    assert Path("labels/obj.names").read_text() == Path("labels/classes.txt").read_text() == "cat\ndog\n0\n"


def test_a_picture_with_no_objects_gets_an_empty_label(detect):
    detect(*write_pictures("a.png"), "--save-labels", ".", "--thresh", 0.99)
    assert Path("a.txt").read_text() == ""


def test_voc_labels(detect):
    write(Path("odd.names"), "<cat> & é\ndog\n0")
    detect(*write_pictures("a.png"), "--save-labels", "labels", "--label-format", "voc", "--names", "odd.names")
    root = ElementTree.parse("labels/a.xml")
    assert [root.findtext(path) for path in ("filename", "size/width", "size/height")] == ["a.png", "64", "48"]
    objects = [
        (each.findtext("name"), [int(side.text) for side in each.find("bndbox")]) for each in root.iter("object")
    ]
    assert objects == [("<cat> & é", [16, 12, 48, 36]), ("0", [0, 0, 64, 48])]


@pytest.mark.parametrize("form", ["yolo", "voc", "coco"])
def test_our_labels_read_back_in_place(form, detect, cli):
    write_pictures("in/a.png", "in/b.png")
    detect("in", "--no-save", "--save-labels", "in", "--label-format", form)
    cli("init", "yolov4-tiny", "in")
    assert Path("project/pictures/a.txt").read_text() == "0 0.5 0.5 0.5 0.5\n2 0.5 0.5 1.0 1.0\n"


def test_coco_labels(detect):
    write_pictures("in/a.png", "in/sub/b.png")
    detect("in", "--save-labels", "labels", "--label-format", "coco")
    coco = json.loads(Path("labels/annotations.json").read_text())
    assert coco["categories"] == [{"id": 1, "name": "cat"}, {"id": 2, "name": "dog"}, {"id": 3, "name": "0"}]
    assert coco["images"][1] == {"id": 2, "file_name": "sub/b.png", "width": 64, "height": 48}
    assert coco["annotations"][2:] == [
        {"id": 3, "image_id": 2, "category_id": 1, "bbox": [16, 12, 32, 24], "area": 768, "iscrowd": 0},
        {"id": 4, "image_id": 2, "category_id": 3, "bbox": [0, 0, 64, 48], "area": 3072, "iscrowd": 0},
    ]


@pytest.mark.parametrize(("form", "suffix"), [("yolo", "txt"), ("voc", "xml")])
def test_a_label_that_is_there_is_never_replaced(form, suffix, detect):
    write_pictures("in/a.png", "in/b.png")
    corrected = write(Path(f"in/a.{suffix}"), "")
    said = detect("in", "--save-labels", "in", "--label-format", form).stderr
    assert "labelled 1 picture under in, and left the 1 that had labels" in said
    assert corrected.read_text() == ""
    assert Path(f"in/b.{suffix}").read_text()


def test_a_coco_file_that_is_there_only_gains_new_pictures(detect):
    old = {
        "info": {"by": "someone"},
        "categories": [{"id": 7, "name": "0"}],
        "images": [{"id": 40, "file_name": "a.png"}],
        "annotations": [{"id": 9, "image_id": 40, "category_id": 7, "bbox": [1, 2, 3, 4]}],
    }
    path = write(Path("labels/annotations.json"), json.dumps(old))
    detect(*write_pictures("a.png", "b.png"), "--save-labels", "labels", "--label-format", "coco")
    new = json.loads(path.read_text())
    assert (new["info"], new["images"][0], new["annotations"][0]) == (old["info"], *old["images"], *old["annotations"])
    assert [(each["id"], each["image_id"], each["category_id"]) for each in new["annotations"][1:]] == [
        (10, 41, 8),
        (11, 41, 7),
    ]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [("obj.names", "nut\nbolt", "has other classes"), ("annotations.json", "[1]", "is not a COCO file")],
)
def test_a_folder_of_other_labels_is_refused(name, content, message, detect):
    path = write(Path("labels", name), content)
    flags = "--save-labels", "labels", "--label-format", "coco"
    assert message in detect(*write_pictures("a.png"), *flags, status=1).stderr
    assert path.read_text() == content


def test_two_pictures_cannot_share_a_label(detect):
    said = detect(*write_pictures("a.png", "a.jpg"), "--save-labels", "labels", status=1).stderr
    assert "would give a.png and a.jpg the same name" in said


def test_a_videos_labels_come_with_their_frames_which_the_next_run_passes_over(detect):
    Path("in").mkdir()
    write_video("in/a.mp4", 3)
    for _ in range(2):
        assert "2 pictures in" in detect("in", "--save-labels", "in/labels", "--every", 2, "--no-save").stderr
    assert files_in("in/labels") == ["a_000000.jpg", "a_000000.txt", "a_000002.jpg", "a_000002.txt", *LISTS]


def test_crops_go_into_a_folder_for_their_class_whatever_it_is_called(detect):
    write(Path("odd.names"), "cat\n../dog\n..")
    detect(*write_pictures("a.png"), "--save-crops", "crops", "--names", "odd.names", "--no-save")
    assert files_in("crops") == ["_._dog/a_1.jpg", "__/a_1.jpg", "cat/a_1.jpg"]
    assert cv2.imread("crops/cat/a_1.jpg").shape == pytest.approx((24, 32, 3), abs=2)


def roughness(picture):
    return np.abs(np.diff(picture.mean(axis=2))).mean()


def test_blurring_covers_its_boxes_in_all_that_is_saved_and_nothing_else(detect):
    sources = *write_pictures("a.png"), write_video("b.mp4", 1)
    detect(*sources, "--blur", "cat", "--classes", "cat", "--save-crops", "crops", "--save-labels", "labels")
    saved, inside = cv2.imread("predictions/a.png"), np.s_[12:36, 16:48]
    others = read_by_opencv("predictions/b.mp4")[0][inside], cv2.imread("labels/b_000000.jpg")[inside]
    for picture in (saved[inside], cv2.imread("crops/cat/a_1.jpg"), *others):
        assert roughness(picture) < roughness(noise()) / 8
    np.testing.assert_array_equal(saved[:11], noise()[:11])


def test_a_class_is_blurred_even_if_it_is_not_among_those_to_report(detect):
    row = json.loads(detect(*write_pictures("a.png"), "--blur", "cat", "--classes", "0", "--jsonl", "-").stdout)
    assert [found["name"] for found in row["objects"]] == ["0"]
    assert roughness(cv2.imread("predictions/a.png")[22:36, 16:48]) < roughness(noise()) / 8


def test_no_other_class_hides_one_from_blurring(detect):
    detect(*write_pictures("a.png"), "--blur", "dog", "--out", "plain", "--classes", "dog")
    detect("a.png", "--blur", "dog", "--agnostic-nms")
    inside = np.s_[22:32, 22:42]
    assert (cv2.imread("predictions/a.png")[inside] == cv2.imread("plain/a.png")[inside]).mean() > 0.5


def test_frames_beside_their_video_are_passed_over_but_a_phones_photos_are_not(detect):
    write_pictures("in/IMG_20240101_120000.jpg"), write_video("in/clip.mp4", 2)
    for _ in range(2):
        detect("in", "--no-save", "--save-labels", "in", "--jsonl", "a.jsonl")
        assert [row["source"] for row in json_lines("a.jsonl")] == ["in/IMG_20240101_120000.jpg", *["in/clip.mp4"] * 2]
    assert "a folder of its own" in detect("in", "--save-crops", "in/", status=2).stderr


def test_each_run_on_a_camera_adds_its_own_frames(detect):
    with network_camera([0, 0], [0, 0]) as url:
        for _ in range(2):
            detect(url, "--save-labels", "labels", status=1)
    frames = list(Path("labels").glob("127-0-0-1-*_00000[01].jpg"))
    assert [frame.with_suffix(".txt").exists() for frame in frames] == [True] * 4


def test_blurring_leaves_nothing_sharp_of_an_earlier_run(detect):
    Path("in/sub").mkdir(parents=True)
    cv2.imwrite("in/sub/a.png", noise()), write_video("in/sub/b.mp4", 2)
    outputs = "--save-labels", "labels", "--save-crops", "crops"
    detect("in/sub", *outputs)
    sharp = Path("labels/b_000001.jpg").read_bytes()
    assert "would not be blurred" in detect("in/sub", *outputs, "--blur", "cat", "--every", 2, status=1).stderr
    detect("in/sub", *outputs, "--blur", "cat", "--classes", "dog")
    assert Path("labels/b_000001.jpg").read_bytes() != sharp
    assert files_in("crops") == ["dog/a_1.jpg", "dog/b_000000_1.jpg", "dog/b_000001_1.jpg"]
    detect("in", "--blur", "cat")
    assert files_in("predictions") == ["sub/a.png", "sub/b.mp4"]
    detect(*write_pictures("other.png"))
    assert "would stay sharp; this run saves in predictions-2" in detect("in", "--blur", "cat").stderr
    write(Path("labels/b_000001.jpg"), sharp)
    assert "has been changed" in detect("in/sub", *outputs, "--blur", "cat", status=1).stderr


@pytest.mark.parametrize("label", ["ds/labels/a.txt", "ds/Annotations/a.xml"])
def test_no_label_hides_one_that_training_would_find(label, detect):
    write_pictures("ds/images/a.png", "ds/images/b.png")
    write(Path(label), "")
    detect("ds/images", "--save-labels", "ds/images", "--no-save")
    assert files_in("ds/images") == ["a.png", "b.png", "b.txt", *LISTS]


@pytest.mark.parametrize("form", ["yolo", "voc", "coco"])
def test_another_folders_labels_do_not_count_for_pictures_of_the_same_names(form, detect):
    write_pictures("day1/a.png", "day2/a.png")
    flags = "--no-save", "--label-format", form, "--save-labels"
    detect("day1", *flags, "labels")
    assert f"was made from {Path('day1/a.png').absolute()}" in detect("day2", *flags, "labels", status=1).stderr
    assert "labelled 1 picture" in detect("day2", *flags, "others").stderr


@pytest.mark.parametrize("listed", ["ds/images/classes.txt", "ds/labels/classes.txt", "ds/obj.names"])
def test_labels_take_the_numbers_of_their_folder(listed, detect):
    write_pictures("ds/images/a.png")
    write(Path(listed), "bird\ndog\ncat\n")
    assert "leave out 0" in detect("ds/images", "--save-labels", "ds/images").stderr
    assert np.loadtxt("ds/images/a.txt").tolist() == [2, 0.5, 0.5, 0.5, 0.5]
    assert Path("ds/images/classes.txt").read_text() == "bird\ndog\ncat\n"


def test_a_class_may_be_added_to_the_list_and_a_replaced_picture_is_labelled_again(detect):
    line = "in", "--save-labels", "in", "--no-save", "--jsonl", "a.jsonl", "--resume"
    write_pictures("in/a.png")
    detect(*line)
    write(Path("in/classes.txt"), "cat\ndog\n0\nbird\n")
    cv2.imwrite("in/a.png", noise(32, 32))
    assert "labelled 1 picture" in detect(*line).stderr


def test_force_labels_again_and_keeps_a_copy_of_a_persons_work(detect):
    write_pictures("in/a.png", "in/b.png")
    detect("in", "--save-labels", "in", "--no-save", "--classes", "0")
    write(Path("in/a.txt"), "corrected")
    detect("in", "--save-labels", "in", "--no-save", "--classes", "cat", "--force")
    assert [Path(f"in/{name}.txt").read_text()[:2] for name in "ab"] == ["0 ", "0 "]
    assert [path.read_text() for path in Path("in").glob("*.bak")] == ["corrected"]


def test_ids_go_into_coco_labels_and_the_names_of_crops(detect):
    arguments = "--classes", "cat", "--save-labels", "labels", "--label-format", "coco", "--save-crops", "crops"
    detect(write_video("a.mp4", 3), "--track", *arguments)
    assert json.loads(Path("labels/annotations.json").read_text())["annotations"][-1]["attributes"] == {"track_id": 0}
    assert files_in("crops")[-1] == "cat/a_000002_1_id0.jpg"


def test_a_picture_that_is_given_twice_is_labelled_once(detect):
    detect(*write_pictures("a.png"), "a.png", "--save-labels", "labels", "--label-format", "coco")
    assert len(json.loads(Path("labels/annotations.json").read_text())["images"]) == 1
