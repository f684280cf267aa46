"""No output option replaces a file that the command reads."""

import shutil
from pathlib import Path

import pytest
from support import DEMO, STORED, start, write

import darknet_py as dn
from darknet_py.base.outputs import free_path


def refused(cli, victim, *arguments):
    before = victim.read_bytes()
    return "is an input" in cli(*arguments, victim, status=1).stderr and victim.read_bytes() == before


def test_map_spares_the_labels_that_it_scores(data, cli):
    labels = (data.parent / (data.parent / "valid.txt").read_text().split()[0]).with_suffix(".txt")
    assert refused(cli, labels, "map", data, *DEMO[:2], "--json")
    with pytest.raises(dn.DarknetError, match="is an input"):
        dn.evaluate(data, *DEMO[:2], json=labels)


def test_a_chart_spares_the_training_data(data, recipe, cli):
    picture = data.parent / (data.parent / "train.txt").read_text().split()[0]
    assert refused(cli, picture, "train", data, recipe(), "--chart")
    assert refused(cli, data.parent / "train.txt", "train", data, recipe(), "--chart")
    assert refused(cli, data.parent / "pictures" / "00000.jpg", "train", data, recipe(), "--chart")  # to validate on


@pytest.mark.parametrize("name", ["yolov4.conv.137", "old.weights", "toy.csv", "clip.mp4"])
def test_a_chart_that_is_taken_for_a_switch_loses_nothing(name, data, recipe, cli, tmp_path):
    kept = write(tmp_path / name, "kept")
    said = cli("train", data, recipe(), "--chart", kept, status=1).stderr
    assert "--chart takes the name of a picture" in said or "--chart would overwrite" in said
    assert kept.read_text() == "kept"


def test_a_chart_has_the_format_of_its_suffix(data, recipe, tmp_path, real_chart):
    dn.train(data, recipe(), max_batches=1, chart="loss.svg")
    assert "<svg" in (tmp_path / "loss.svg").read_text()


def test_files_that_other_files_name_are_spared(model, cli, tmp_path):
    names = write(tmp_path / "classes.txt", "a\nb\n")
    data = write(tmp_path / "obj.data", "names=classes.txt")
    assert refused(cli, names, "detect", *model, DEMO[2], "--names", data, "--json")
    assert refused(cli, names, "detector", "test", data, *model, DEMO[2], "-out")
    tree = shutil.copy(STORED / "tree.tree", tmp_path / "tree.txt")
    cfg = write(tmp_path / "tree.cfg", (STORED / "tree.cfg").read_text().replace("tree.tree", "tree.txt"))
    assert refused(cli, tree, "bench", cfg, STORED / "tree.weights", "--json")
    assert refused(
        cli, tree, "verify", cfg, STORED / "tree.weights", "--against", STORED / "spp-plain-v1.npz", "--save"
    )


def test_a_list_that_the_command_has_no_use_for_is_spared(data, cli):
    assert refused(cli, data.parent / "train.txt", "map", data, *DEMO[:2], "--json")


@pytest.mark.long
def test_a_list_on_standard_input_is_spared(data, tmp_path):
    listed = write(tmp_path / "list.txt", f"{DEMO[2]}\n")
    with listed.open() as stdin:
        _, said = start("detector", "test", data, *DEMO[:2], "-dont_show", "-out", listed, stdin=stdin).communicate()
    assert "is an input" in said
    assert listed.read_text() == f"{DEMO[2]}\n"


def test_an_output_folder_that_is_a_file_is_called_so(cli):
    assert "notes is a file" in cli("detect", *DEMO, "--out", write(Path("notes"), "kept"), status=1).stderr


def test_a_free_name_is_the_first_that_nothing_has(tmp_path):
    wanted = tmp_path / "a.csv"
    assert free_path(wanted) == wanted
    wanted.touch()
    (tmp_path / "a-2.csv").mkdir()
    (tmp_path / "a-4.csv").touch()
    assert free_path(wanted) == tmp_path / "a-3.csv"
    assert free_path(wanted, "{stem}{suffix}.old{n}", start=1) == tmp_path / "a.csv.old1"
    assert free_path(wanted, is_taken=Path.is_file) == tmp_path / "a-2.csv"
