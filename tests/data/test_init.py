"""`init` on data sets as other tools leave them."""

import csv
import json
import shlex
import shutil
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import layouts
import numpy as np
import pytest
from draw_shapes import write_data_set
from layouts import LAYOUTS, project_of
from support import DEMO, shared, tolerates_warnings, write, write_pictures

import darknet_py as dn
from darknet_py.data import importing
from darknet_py.data.dataset_format import Annotation, NamedBox, SidecarFormat
from darknet_py.model.graph import open_graph

NAMES = ["ant", "bee", "cow"]
BOXES = [("cow", 16, 12, 48, 36), ("ant", 0, 0, 16, 24), ("bee", 32, 24, 64, 48)]
ROWS = [[2, 0.5, 0.5, 0.5, 0.5], [0, 0.125, 0.25, 0.25, 0.5], [1, 0.75, 0.75, 0.5, 0.5]]
SPLIT = {"train": "abc", "valid": "de", "test": "f"}


@pytest.fixture
def parts():
    write_pictures(*(f"originals/{name}.png" for name in "abcdef"))
    return {part: [(Path(f"originals/{name}.png"), (64, 48), BOXES) for name in names] for part, names in SPLIT.items()}


@pytest.fixture
def init(recipe, cli):
    return lambda *arguments, **options: cli("init", recipe(), *arguments, **options)


def everything_in(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_form_gives_the_same_project_and_is_left_as_it_was(layout, parts, init, cli):
    dataset = layout(Path("set"), parts, NAMES)
    before = everything_in("set")
    assert "warning" not in init(dataset).stderr
    assert project_of() == (NAMES, {part: dict.fromkeys(names, ROWS) for part, names in SPLIT.items()})
    assert everything_in("set") == before


@pytest.mark.parametrize("layout", [pytest.param(layout, marks=pytest.mark.long) for layout in LAYOUTS])
def test_bccd_in_every_form(layout, init):
    bccd, names = shared("data/bccd"), ["Platelets", "RBC", "WBC"]
    stems = {
        part: [Path(line).stem for line in (bccd / file).read_text().split()]
        for part, file in [("train", "train.txt"), ("valid", "test.txt")]
    }

    def item(stem):
        objects = ElementTree.parse(bccd / "Annotations" / f"{stem}.xml").findall("object")
        boxes = [(each.findtext("name"), *(int(edge.text) for edge in each.find("bndbox"))) for each in objects]
        return bccd / "JPEGImages" / f"{stem}.jpg", (640, 480), boxes

    said = init(layout(Path("set"), {part: list(map(item, each)) for part, each in stems.items()}, names)).stderr
    assert said.count("no area") + said.count("no width") == 2
    found_names, found = project_of()
    assert (found_names, {part: sorted(each) for part, each in found.items()}) == (
        names,
        {part: sorted(each) for part, each in stems.items()},
    )
    for stem, rows in (found["train"] | found["valid"]).items():
        assert rows == pytest.approx(np.loadtxt(bccd / "labels" / f"{stem}.txt", ndmin=2), abs=1e-6)


def test_of_two_parts_the_second_is_for_validation(parts, init):
    del parts["valid"]
    init(layouts.darknet(Path("set"), parts, NAMES))
    assert {part: "".join(each) for part, each in project_of()[1].items()} == {"train": "abc", "valid": "f"}


def test_valid_splits_afresh(parts, init):
    init(layouts.voc(Path("set"), parts, NAMES), "--valid", 0.5)
    assert {part: len(each) for part, each in project_of()[1].items()} == {"train": 3, "valid": 3}


def test_parts_may_have_pictures_of_one_name(parts, init):
    for part, (picture, size, _), box in zip(parts, parts["train"], BOXES, strict=True):
        parts[part] = [(Path(shutil.copy(picture, write(Path(part, "1.png"), ""))), size, [box])]
    init(layouts.coco(Path("set"), parts, NAMES))
    assert [list(each.values()) for each in project_of()[1].values()] == [[[row]] for row in ROWS]


@pytest.mark.parametrize("seed", range(3))
def test_copies_of_a_picture_stay_together(seed, init):
    stems = [f"p{number}{added}" for number in range(4) for added in ("", "_aug1", f"_jpg.rf.{'0' * 32}")]
    write_pictures(*(f"set/{stem}.png" for stem in stems))
    for number in range(4):
        shutil.copy(f"set/p{number}.png", f"set/same{number}.png")
    for picture in Path("set").glob("*.png"):
        write(picture.with_suffix(".txt"), "0 0.5 0.5 0.5 0.5")
    init("set", "--seed", seed, "--valid", 0.4, "--names", write(Path("a.names"), "a"))
    train, valid = ({stem.lstrip("psame")[0] for stem in each} for each in project_of()[1].values())
    assert (len(train), len(valid), len(train | valid)) == (2, 2, 4)


def test_darknets_labels_win(parts, init):
    layouts.voc(Path("set"), parts, NAMES), write(Path("set/classes.txt"), "x\ny")
    for name in "abcdef":
        write(Path(f"set/labels/{name}.txt"), "1 0.5 0.5 0.25 0.25")
    assert "6 XML or JSON files are passed over" in init("set").stderr
    names, found = project_of()
    assert (names, found["test"]) == (["x", "y"], {"f": [[1, 0.5, 0.5, 0.25, 0.25]]})


def test_keypoints_are_no_polygon(parts, init):
    yaml = layouts.roboflow_yaml(Path("set"), parts, NAMES) / "data.yaml"
    write(Path("set/test/labels/f.txt"), "1 0.5 0.5 0.25 0.25 0.1 0.1 2 0.9 0.9 2")
    assert "need a data.yaml's kpt_shape" in init(yaml, status=1).stderr
    init(write(yaml, yaml.read_text() + "kpt_shape: [2, 3]"))
    assert project_of()[1]["test"] == {"f": [[1, 0.5, 0.5, 0.25, 0.25]]}


def test_polygons_get_advice_that_does_not_corrupt_them(data, recipe, cli):
    write(data.parent / "pictures" / "00010.txt", "0 0.1 0.1 0.9 0.1 0.5 0.9")
    assert "`darknet-py init` turns them into boxes" in cli("check", data, recipe(), status=1).stdout


@pytest.mark.parametrize("form", ["voc", "coco"])
def test_difficult_and_crowd_boxes_go_to_cs_second_list(form, parts, init):
    dataset = getattr(layouts, form)(Path("set"), parts, NAMES)
    for path in dataset.rglob("*.xml"):
        write(path, path.read_text().replace("cow</name>", "cow</name><difficult>1</difficult>"))
    for path in dataset.rglob("*.json"):
        content = json.loads(path.read_text())
        for entry in content["annotations"]:
            entry["iscrowd"] = int(entry["category_id"] == 17)
        write(path, json.dumps(content))
    init(dataset)
    assert project_of()[1]["train"]["a"] == ROWS[1:]
    assert Path("project/difficult.txt").read_text().split() == [f"difficult/{name}.png" for name in "def"]
    assert np.loadtxt("project/difficult/d.txt").tolist() == ROWS[0]


@pytest.mark.parametrize("size", [(0, 0), (128, 96)], ids=["not stated", "shrunk since"])
def test_boxes_are_in_the_size_that_the_file_states(size, parts, init):
    layouts.labelimg(Path("set"), parts, NAMES)
    boxes = [(name, *(value * (2 if size[0] else 1) for value in corners)) for name, *corners in BOXES]
    write(Path("set/test/f.xml"), layouts.xml(Path("renamed.png"), size, boxes).encode("utf-16"))
    init("set")
    assert project_of()[1]["test"] == {"f": ROWS}


@pytest.mark.parametrize(
    ("layout", "file", "change", "cause"),
    [
        ("voc", "Annotations/a.xml", ("</annotation>", ""), "a.xml: this is not valid XML"),
        ("voc", "Annotations/a.xml", ("<xmin>16", "<xmin>1,600"), "bndbox/xmin must be a number"),
        ("voc", "Annotations/a.xml", ("<annotation>", '<!DOCTYPE a [<!ENTITY b "c">]><annotation>'), "XML entities"),
        ("coco", "annotations/instances_val2017.json", ('"category_id": 3', '"category_id": 4'), "category_id 4"),
        ("coco", "annotations/instances_val2017.json", ("]}", ""), "this is not valid JSON"),
        ("roboflow_yaml", "data.yaml", ("nc: 3", "nc: 4"), "nc is 4"),
    ],
)
def test_a_fault_is_named_and_nothing_is_written(layout, file, change, cause, parts, init):
    path = getattr(layouts, layout)(Path("set"), parts, NAMES) / file
    write(path, path.read_text().replace(*change))
    assert cause in init("set", status=1).stderr
    assert not Path("project").exists()


def test_names_give_the_order_and_must_cover_the_labels(parts, init):
    dataset = layouts.voc(Path("set"), parts, NAMES)
    said = init(dataset, "--names", write(Path("a.names"), "cows\nbee\nant"), status=1).stderr
    assert "the class 'cow', which --names lacks; the nearest is 'cows'" in said
    init(dataset, "--names", write(Path("a.names"), "cow\nbee\nant"))
    assert [row[0] for row in project_of()[1]["test"]["f"]] == [0, 2, 1]


def test_a_project_inside_the_set_is_no_part_of_it(parts, init, monkeypatch):
    monkeypatch.chdir(layouts.darknet(Path("set"), parts, NAMES))
    init("."), init(".", "--out", "second", "--valid", 0.5)
    assert sum(map(len, project_of("second")[1].values())) == 6


@tolerates_warnings
def test_the_printed_commands_give_a_score_after_the_project_has_moved(parts, init, cli, monkeypatch):
    said = init(layouts.voc(Path("set"), parts, NAMES))
    Path("elsewhere").mkdir(), shutil.move("project", "elsewhere"), shutil.rmtree("set"), shutil.rmtree("originals")
    monkeypatch.chdir("elsewhere")
    cli(*shlex.split(said.stdout)[1:], "--max-batches", 1, "--device", "cpu")
    assert "unique_truth_count = 3" in cli(*shlex.split(said.stderr.splitlines()[-1])[1:]).stdout


@pytest.mark.skipif(not shutil.which("darknet"), reason="needs Debian's darknet")
def test_c_trains_a_project_that_has_moved(parts, init):
    init(layouts.coco(Path("set"), parts, NAMES))
    shutil.move("project", "a new place"), shutil.rmtree("set")
    cfg = Path("a new place/toy-custom.cfg")
    write(cfg, cfg.read_text().replace("max_batches=2000", "max_batches=1"))
    command = "darknet", "detector", "train", "obj.data", cfg.name
    # It gives up at a missing label file. Its status says nothing, since its loader's threads may crash as it exits.
    subprocess.run(command, cwd=cfg.parent, capture_output=True, check=False)
    assert Path("a new place/backup/toy-custom_final.weights").exists()


def test_the_cfg_gets_the_size_room_for_every_box_and_only_anchors_that_a_head_uses(parts, cli):
    parts["train"][0] = (*parts["train"][0][:2], BOXES * 100)
    said = cli("init", "yolov4-tiny", layouts.darknet(Path("set"), parts, NAMES), "--size", "128x64")
    graph = open_graph(Path("project/yolov4-tiny-custom.cfg"))
    assert (graph.size, graph.net.adam, graph.net.policy) == ((128, 64), True, "sgdr")
    assert [(head.spec.mask, head.spec.max) for head in graph.box_heads] == [((2, 3, 4), 300), ((0, 1, 2), 300)]
    assert graph.box_heads[0].spec.anchors[:2] == (23, 27)
    assert f"{graph.net.max_batches:,} updates" in said.stderr
    download, train = said.stdout.splitlines()
    assert download == "darknet-py download yolov4-tiny --to weights"
    assert "weights/yolov4-tiny.weights --old-names" in train


def test_a_project_takes_new_pictures_and_keeps_the_labels_that_were_corrected_in_it(data, cli):
    source = data.parent / "pictures"
    Path("later").mkdir()
    later = [file.rename(Path("later", file.name)) for file in sorted(source.iterdir())[-10:]]
    shutil.copy(data.with_suffix(".names"), source)
    project = dn.init(DEMO[0], source, out="project")
    before = {part: Path(f"project/{part}.txt").read_text() for part in ("train", "valid")}
    corrected = write(Path("project/pictures/00000.txt"), "")
    for file in later:
        file.rename(source / file.name)
    for gained in (5, 0):
        assert f"gains {gained} pictures" in cli("init", DEMO[0], source).stderr
    after = {part: Path(f"project/{part}.txt").read_text() for part in before}
    assert all(after[part].startswith(before[part]) for part in before)
    assert (len("".join(after.values()).split()), corrected.read_text()) == (20, "")
    cli("check", project.data, project.cfg)
    other = write_data_set(Path("other"), 5, seed=1).parent
    assert "of other pictures" in cli("init", DEMO[0], other, status=1).stderr


def test_a_fitted_anchor_that_no_mask_has_room_for_widens_a_head(parts, recipe, cli):
    parts["train"][0] = (*parts["train"][0][:2], [("ant", 0, 0, 8, 8)])
    base = write(recipe(), recipe().read_text().replace("num=2", "num=3\nmask=0,1").replace("anchors=", "anchors=1,1,"))
    cli("init", base, layouts.darknet(Path("set"), parts, NAMES), "--fit-anchors")
    [head] = open_graph(Path("project/toy-custom.cfg")).box_heads
    assert (head.spec.mask, head.shape.channels) == ((0, 1, 2), 24)


@pytest.mark.parametrize(("net", "anchors"), [("", (16, 32, 32, 32)), ("letter_box=1", (16, 24, 32, 24))])
def test_anchors_are_fitted_at_the_inputs_size(net, anchors, parts, recipe, cli):
    cli("init", recipe(net), layouts.darknet(Path("set"), parts, NAMES), "--fit-anchors", "--size", "64x64")
    assert open_graph(Path("project/toy-custom.cfg")).box_heads[0].spec.anchors == anchors


def stems_of(folder="project"):
    return {part: "".join(each) for part, each in project_of(folder)[1].items()}


def test_folders_with_their_own_class_orders_are_matched_by_name(parts, init):
    layouts.roboflow_darknet(Path("set"), parts, NAMES)
    layouts.roboflow_darknet(Path("set"), {"test": parts["test"]}, NAMES[::-1])
    init("set")
    assert project_of() == (NAMES, {part: dict.fromkeys(names, ROWS) for part, names in SPLIT.items()})


@pytest.mark.parametrize(
    ("layout", "mess"),
    [
        ("coco", lambda: Path("set/annotations/instances_val2017.json").rename("set/annotations/val.json")),
        ("darknet", lambda: write_pictures("set/samples/test.png")),
        ("darknet", lambda: [Path(f"set/{part}.txt").rename(f"set/bugs_{part}.txt") for part in SPLIT]),
        ("labelimg", lambda: [Path("set", part).rename(f"set/{part}Images") for part in SPLIT]),
        ("labelimg", lambda: write(Path("set/train/a.txt"), "0 .5 .5 .1 .1")),
        ("roboflow_darknet", lambda: write_pictures("set/runs/detect/train/batch0.jpg")),
        ("roboflow_darknet", lambda: write(Path("set/data.yaml"), "train: /gone/learn\nnames: [x]")),
    ],
    ids=["JSON names", "a test.png", "prefixed lists", "camel case", "a stray label", "results", "a stale YAML"],
)
def test_the_mess_that_people_have_changes_nothing(layout, mess, parts, init):
    getattr(layouts, layout)(Path("set"), parts, NAMES), mess()
    init("set")
    assert project_of() == (NAMES, {part: dict.fromkeys(names, ROWS) for part, names in SPLIT.items()})


def test_a_part_with_no_labels_is_left_out(parts, init):
    del parts["valid"]
    (layouts.roboflow_darknet(Path("set"), parts, NAMES) / "test" / "f.txt").unlink()
    assert "has no label, and is left out" in init("set").stderr
    assert sorted("".join(stems_of().values())) == ["a", "b", "c"]


def test_a_project_can_be_written_beside_a_folder_called_pictures(parts, init):
    init(layouts.labelimg(Path("pictures"), parts, NAMES), "--out", ".")
    assert stems_of(".") == SPLIT and not Path("pictures/a.txt").exists()


@pytest.mark.parametrize("tile", [None, 32])
@pytest.mark.parametrize("out", ["set", "set/train"])
def test_a_project_never_hides_the_data_sets_pictures(out, tile, parts, init, monkeypatch):
    monkeypatch.setattr("darknet_py.data.project.tile_side", lambda *_: tile)
    layouts.labelimg(Path("set"), parts, NAMES)
    before = everything_in("set")
    assert "holds the data set's pictures" in init("set", "--out", out, status=1).stderr
    assert everything_in("set") == before


def test_a_voc_polygon_becomes_its_box(parts, init):
    polygon = "<polygon><x1>16</x1><y1>12</y1><x2>48</x2><y2>12</y2><x3>20</x3><y3>36</y3></polygon>"
    layouts.labelimg(Path("set"), parts, NAMES)
    write(Path("set/test/f.xml"), f"<annotation><object><name>cow</name>{polygon}</object></annotation>")
    init("set")
    assert project_of()[1]["test"] == {"f": ROWS[:1]}


def test_a_new_format_is_one_class_and_one_entry(init, monkeypatch):
    class Csv(SidecarFormat):
        title = "a CSV file for each picture"
        suffix = ".csv"

        def read(self, file):
            rows = csv.reader(file.read_text().splitlines())
            boxes = [NamedBox(name, tuple(map(float, corners))) for name, *corners in rows]
            yield Annotation(file, file.stem, (0, 0), boxes)

    monkeypatch.setattr(importing, "FORMATS", [*importing.FORMATS, Csv])
    for picture in write_pictures("set/train/a.png", "set/val/b.png"):
        write(Path(picture).with_suffix(".csv"), "\n".join(",".join(map(str, box)) for box in BOXES))
    init("set")
    assert project_of() == (NAMES, {"train": {"a": ROWS}, "valid": {"b": ROWS}})
