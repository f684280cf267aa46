"""Labels that are valid as files, and that mean something else than they seem to."""

import json
from pathlib import Path

import cv2
import layouts
import numpy as np
import PIL.Image
import PIL.ImageOps
import pillow_heif
import pytest
from layouts import project_of
from support import DEMO, write, write_pictures

ROW = [0, 0.375, 0.5, 0.25, 0.5]
LINE = "0 0.375 0.5 0.25 0.5\n"
BOX = ("ant", 16, 12, 32, 36)  # the same, in a picture of 64 by 48
SIZE = (64, 48)
CORNERS = "0 0.1 0.1 0.3 0.4\n"
MASK = {"iscrowd": 1, "segmentation": {"counts": [1, 2], "size": [48, 64]}}


@pytest.fixture
def init(recipe, cli):
    return lambda *arguments, **options: cli("init", recipe(), "set", *arguments, **options).stderr


@pytest.fixture
def check(cli):
    """Checks the pictures under set/, without `init`."""

    def run(status=0):
        write(Path("train.txt"), "\n".join(map(str, sorted(Path("set").rglob("[a-e].png")))))
        return cli("check", write(Path("a.data"), "train=train.txt\nnames=set/classes.txt"), status=status).stdout

    return run


def rows():
    return {stem: rows for part in project_of()[1].values() for stem, rows in part.items()}


def write_txt(**labels):
    write(Path("set/classes.txt"), "ant\n")
    write_pictures(*(f"set/{stem}.png" for stem in labels))
    for stem, text in labels.items():
        write(Path(f"set/{stem}.txt"), text)


def write_xml(**boxes):
    write_pictures(*(f"set/{stem}.png" for stem in boxes))
    for stem, each in boxes.items():
        write(Path(f"set/{stem}.xml"), layouts.xml(Path(f"{stem}.png"), SIZE, each))


def write_coco(*changes):
    """A picture with BOX for each of these changes to its annotation."""
    pictures = write_pictures(*(f"set/{stem}.png" for stem in "abcde"[: len(changes)]))
    items = [(Path(picture), SIZE, [BOX]) for picture in pictures]
    content = json.loads(layouts.coco_json(items, [{"id": 1, "name": "ant"}]))
    for entry, change in zip(content["annotations"], changes, strict=True):
        entry.update(change)
    write(Path("set/instances.json"), json.dumps(content))


@pytest.mark.parametrize("form", ["coco", "voc"])
@pytest.mark.parametrize(
    ("degrees", "size"), [(0, (16, 24)), (90, (24, 16)), (180, (16, 24)), (330, (25.8564, 28.7846))]
)
def test_a_rotated_box_becomes_the_box_around_it(form, degrees, size, init):
    if form == "coco":
        write_coco({"attributes": {"rotation": degrees}, "segmentation": []}, {})
    else:
        write_xml(a=[BOX], b=[BOX])
        rotation = f"<attributes><attribute><name>rotation</name><value>{degrees}</value></attribute></attributes>"
        write(Path("set/a.xml"), Path("set/a.xml").read_text().replace("</object>", f"{rotation}</object>"))
    init()
    assert rows()["a"] == [pytest.approx([0, 0.375, 0.5, size[0] / 64, size[1] / 48], abs=1e-5)]


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        (MASK, MASK, [ROW]),
        (MASK | {"attributes": {"occluded": False, "rotation": 90}}, {}, [ROW]),
        (MASK, {"segmentation": [[16, 12, 32, 12, 32, 36]]}, []),
        ({"iscrowd": 1, "attributes": {"occluded": False}}, {}, []),
    ],
    ids=["only masks", "CVAT's mask among boxes", "COCO's crowd", "a crowd that is a box"],
)
def test_masks_are_objects_and_crowds_are_not(first, second, expected, init):
    write_coco(first, second)
    init()
    assert rows() == {"a": expected, "b": [ROW]}


def write_turned(stem, orientation, is_labelled_upright=False, states_upright=False):
    """A picture with one white box. Gives the item for `layouts`, and the row that Pillow's upright picture has."""
    stored = PIL.Image.new("L", SIZE)
    stored.paste(255, (40, 4, 60, 16))
    exif = PIL.Image.Exif()
    exif[0x0112] = orientation
    path = write(Path(f"originals/{stem}.png"), "")
    stored.save(path, exif=exif)
    with PIL.Image.open(path) as opened:
        upright = PIL.ImageOps.exif_transpose(opened)
    low, high = np.reshape(upright.getbbox(), (2, 2)) / upright.size
    box = ("ant", *(upright if is_labelled_upright else stored).getbbox())
    return (path, upright.size if states_upright else SIZE, [box]), [0, *(low + high) / 2, *(high - low)]


@pytest.mark.parametrize("layout", [layouts.labelimg, layouts.coco])
@pytest.mark.parametrize(
    ("is_labelled_upright", "states_upright"),
    [(False, False), (True, True), (True, False)],
    ids=["as stored", "upright", "upright with the stored size"],
)
def test_boxes_meet_their_objects_in_every_exif_orientation(layout, is_labelled_upright, states_upright, init):
    written = {str(each): write_turned(each, each, is_labelled_upright, states_upright) for each in range(1, 9)}
    layout(Path("set"), {"train": [item for item, _ in written.values()]}, ["ant"])
    said = init()
    assert rows() == {stem: [pytest.approx(row, abs=1e-6)] for stem, (_, row) in written.items()}
    assert "stretched" not in said
    assert ("must have been drawn on the upright" in said) == is_labelled_upright


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("0 0.1 0.1 0.3 0.4", "look like two corners"),
        ("0 0.05 0.1 0.3 0.4\n0 0.5 0.6 0.3 0.4", "look like a top left corner and a size"),
        ("0 16 12 32 36", "write the centre and the size, not corners"),
    ],
)
def test_corners_are_an_error(line, cause, init, check):
    write_txt(**dict.fromkeys("abcde", line))
    assert cause in init(status=1)
    assert cause in check(status=1)


@pytest.mark.parametrize(
    "labels",
    [["0 0.1 0.1 0.3 0.4", "", ""], ["0 0.5 0.5 0.8 0.9"] * 5, ["0 0.1 0.1 0.3 0.4"] * 4 + ["0 0.9 0.5 0.4 0.2"]],
    ids=["one box", "close-ups", "boxes that leave on both sides"],
)
def test_centres_are_not_taken_for_corners(labels, check):
    write_txt(**dict(zip("abcde", labels, strict=False)))
    assert "look like" not in check()


def test_one_odd_line_does_not_hide_corners(check):
    write_txt(**dict.fromkeys("bcde", CORNERS * 2), a=f"{CORNERS}0 0.5 0.5 0.5 0.9\n")
    assert "look like two corners, not a centre and a size: 9 of 10" in check(status=1)


@pytest.mark.parametrize(("overhanging", "is_doubted"), [(3, False), (20, True)])
def test_right_labels_that_overhang_one_edge_are_no_error(overhanging, is_doubted, init):
    lines = ["0 0.4 0.05 0.15 0.2\n"] * overhanging + ["0 0.4 0.5 0.15 0.2\n"] * (20 - overhanging)
    write_txt(a="".join(lines[:10]), b="".join(lines[10:]))
    assert ("may be a top left corner and a size" in init()) == is_doubted


def test_cs_commands_go_on_with_corners(data, recipe, cli):
    for file in (data.parent / "pictures").glob("*.txt"):
        write(file, CORNERS * 5)
    assert "look like two corners" in cli("map", data, *DEMO[:2], status=1).stderr
    for command in (["map", data, *DEMO[:2]], ["train", data, recipe("max_batches=1")]):
        assert "look like two corners" in cli("detector", *command).stderr


def test_corners_in_a_coco_bbox_are_an_error(init):
    write_coco(*[{"bbox": [30, 20, 50, 40]}] * 5)
    assert "look like two corners, not a top left corner and a size: 5 of 5" in init(status=1)


def test_labels_with_no_picture_are_counted(init, check):
    write_pictures(*(f"set/images/{stem}.png" for stem in ("a", "b", "unlisted")))
    for stem in ("a", "b", "unlisted", "lost1", "lost2"):
        write(Path(f"set/labels/{stem}.txt"), LINE)
    write(Path("set/labels/empty.txt"), "")
    write(Path("set/classes.txt"), "ant\n")
    for said in (init(), check()):
        assert f"2 label files with boxes match no picture, such as {Path('set/labels/lost1.txt').absolute()}" in said


@pytest.mark.parametrize("has_empty_files", [True, False])
def test_labels_that_are_named_otherwise_are_given_as_the_cause(has_empty_files, init):
    write_pictures("set/a.png", "set/b.png")
    if has_empty_files:
        write_txt(a="", b="")
    for number in range(3):
        write(Path(f"set/frame_{number}.txt"), LINE)
    assert "3 label files with boxes match no picture" in init(status=1)


@pytest.mark.parametrize(("in_txt", "in_xml"), [("abcd", "e"), ("a", "bcde")])
def test_a_folder_may_mix_txt_and_xml(in_txt, in_xml, init):
    write_txt(**dict.fromkeys(in_txt, LINE))
    write_xml(**{stem: [BOX] for stem in in_xml})
    said = init()
    assert rows() == {stem: [ROW] for stem in "abcde"}
    assert "background" not in said and "not read" not in said


def test_xml_adds_its_classes_but_not_those_that_a_conversion_left_out(init):
    write_xml(a=[BOX, ("cow", 0, 0, 8, 8)], b=[("bee", *BOX[1:]), ("cow", 0, 0, 8, 8)])
    write_txt(a=LINE)
    init()
    assert (project_of()[0], rows()) == (["ant", "bee"], {"a": [ROW], "b": [[1, *ROW[1:]]]})


def test_a_stray_xml_file_is_named_and_changes_nothing(init):
    write_xml(b=[BOX], c=[BOX])
    write(Path("set/a.xml"), layouts.xml(Path("b.png"), SIZE, [("ant", 0, 0, 8, 8)]))
    write(Path("set/d.xml"), layouts.xml(Path("gone.png"), SIZE, [BOX]))
    said = init()
    assert "b.xml comes first, and has other boxes" in said and "such as gone.png of" in said
    assert rows() == {"b": [ROW], "c": [ROW]}


def test_two_coco_files_that_differ_on_a_picture_are_an_error(init):
    write_coco({}, {})
    Path("set/instances.json").rename("set/old.json")
    write_coco({"bbox": [0, 0, 8, 8]}, {})
    assert init(status=1).count("has other boxes") == 1


def test_numbers_and_names_are_not_matched_by_guessing(init):
    write_txt(a=LINE)
    write_xml(b=[BOX])
    Path("set/classes.txt").unlink()
    assert "give --names to say which number is which" in init(status=1)


@pytest.mark.parametrize("val", ["train", "[train, extra]"])
def test_a_yaml_that_scores_its_training_pictures(val, init):
    for picture in write_pictures("set/train/a.png", "set/train/b.png", "set/val/c.png", "set/extra/d.png"):
        write(Path(picture).with_suffix(".txt"), LINE)
    write(Path("set/data.yaml"), f"train: train\nval: {val}\ntest: extra\nnames: [ant]")
    assert f"does not name them, such as {Path('set/val/c.png').absolute()}" in init()
    parts = project_of()[1]
    assert (list(parts["train"]), list(parts["valid"])) == (["a", "b"], ["d"])


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (LINE.replace(".", ","), "a decimal comma"),
        (f"# by 1,5 tools\n{LINE}", "a comment"),
        (LINE.replace("0 ", "0.0 "), "a class written as a decimal"),
        (LINE.encode("utf-8-sig"), "the encoding utf-8-sig"),
    ],
)
def test_what_c_would_misread_is_named_by_check_and_mended_by_init(content, cause, init, check):
    write_txt(a=content, b=content, c=LINE)
    said = check()
    assert f"C Darknet would misread 2 of its label files, which have {cause}," in said
    assert said.count("would misread") == 1
    assert "warning" not in init()
    assert Path("project/pictures/a.txt").read_text() == LINE


def test_a_decimal_comma_in_xml(init):
    write_xml(a=[("ant", "16,0", "12,00", "32,0", 36)], b=[BOX])
    init()
    assert rows()["a"] == [ROW]


def test_a_name_pasted_with_a_no_break_space_is_the_same_class(init):
    write_xml(a=[("red ant", *BOX[1:])], b=[BOX])
    write(Path("set/classes.txt"), "red\xa0ant\nant\n")
    init()
    assert project_of()[0] == ["red ant", "ant"]


@pytest.mark.parametrize(("as_stored", "upright"), [(1, 3), (3, 1), (1, 1)])
def test_half_turns_are_labelled_like_most_quarter_turns(as_stored, upright, init):
    quarter_turns = [False] * as_stored + [True] * upright
    written = {f"q{number}": write_turned(f"q{number}", 6, each, each) for number, each in enumerate(quarter_turns)}
    written["half"] = write_turned("half", 3, is_labelled_upright=upright >= as_stored)
    layouts.labelimg(Path("set"), {"train": [item for item, _ in written.values()]}, ["ant"])
    assert "The labels of 1 others do not tell" in init()
    assert rows() == {stem: [pytest.approx(row, abs=1e-6)] for stem, (_, row) in written.items()}


def test_a_rotated_heic_becomes_an_upright_jpeg_with_its_box_on_the_object(init):
    stored = PIL.Image.new("RGB", (200, 100))
    stored.paste("white", (20, 10, 60, 40))
    exif = PIL.Image.Exif()
    exif[0x0112] = 6
    for stem in "ab":
        write(Path(f"set/{stem}.xml"), layouts.xml(Path(f"{stem}.heic"), stored.size, [("ant", 20, 10, 60, 40)]))
        pillow_heif.from_pillow(stored).save(f"set/{stem}.heic", exif=exif.tobytes())
    assert "warning" not in init()
    assert rows()["a"] == [pytest.approx([0, 0.75, 0.2, 0.3, 0.2])]
    with PIL.Image.open("project/pictures/a.jpg") as written:
        assert (written.format, written.size) == ("JPEG", (100, 200))
        assert written.convert("L").point(lambda value: 255 if value > 127 else 0).getbbox() == (60, 20, 90, 60)


def test_a_project_holds_what_c_reads_under_a_true_suffix(init):
    ramp = np.tile(np.arange(256, dtype=np.uint8), (48, 1))
    pictures = {"deep.png": ramp.astype(np.uint16) * 16, "web.webp": ramp, "scan.tif": ramp}
    for name, pixels in pictures.items():
        write(Path("set", name).with_suffix(".txt"), LINE)
        PIL.Image.fromarray(pixels).save(Path("set", name), lossless=True)
    assert "2 pictures that C cannot read became JPEG or PNG" in init()
    for name, kind in [("deep.png", "PNG"), ("web.png", "PNG"), ("scan.tiff", "TIFF")]:
        with PIL.Image.open(Path("project/pictures", name)) as written:
            assert written.format == kind
        assert cv2.imread(f"project/pictures/{name}", cv2.IMREAD_GRAYSCALE) == pytest.approx(ramp, abs=3)


@pytest.mark.parametrize("folders", [("", ""), ("train/", "valid/")])
def test_an_unlabelled_file_of_several_pages_is_a_video_and_no_background(folders, init):
    first, second = folders
    write_txt(**{f"{first}t_000000": LINE, f"{second}t_000001": LINE})
    page = PIL.Image.new("RGB", SIZE)
    page.save(f"set/{first}t.tif", save_all=True, append_images=[page])
    page.save(f"set/{first}empty.tif")
    assert "1 files have several pages or frames and no labels" in init()
    assert rows() == {"t_000000": [ROW], "t_000001": [ROW], "empty": []}
