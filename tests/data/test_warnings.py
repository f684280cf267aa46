"""`check` and `train` say what would keep a run from learning."""

from pathlib import Path

import pytest
from support import write, write_pictures

USUAL = "0 0.5 0.5 0.5 0.5\n1 0.3 0.3 0.4 0.5\n2 0.7 0.7 0.5 0.4\n"


@pytest.fixture
def said(recipe, cli):
    """What `check` says of a set whose second picture has these further labels. `train` must say the same."""

    def run(labels="", usual=USUAL, valid="c.png", change=("", ""), trains=False, **keys):
        write_pictures("a.png", "b.png", "c.png"), write(Path("copy.png"), Path("a.png").read_bytes())
        for name, text in {"a": usual, "b": usual + labels, "c": USUAL, "copy": USUAL}.items():
            write(Path(f"{name}.txt"), text)
        write(Path("train.txt"), "a.png\nb.png"), write(Path("valid.txt"), valid), write(Path("a.names"), "x\ny\nz")
        data = write(Path("a.data"), "train=train.txt\nvalid=valid.txt\nnames=a.names")
        cfg = write(recipe(**keys), recipe(**keys).read_text().replace(*change))
        *warnings, _ = cli("check", data, cfg).stdout.splitlines()
        if trains:
            lines = cli("train", data, cfg).stderr.splitlines()
            assert [line for line in lines if line.startswith("warning")] == warnings
        return "\n".join(warnings)

    return run


def test_a_sound_set_gets_no_warning(said):
    assert said(trains=True) == ""


def test_train_gives_the_warnings_that_check_does(said):
    text = said("2 0.5 0.5 0.05 0.5\n" * 2, valid="copy.png", net="burn_in=3", head="max=4", trains=True)
    assert len(text.splitlines()) == 5


@pytest.mark.parametrize(
    ("setup", "parts"),
    [
        ({"labels": "1 0.2 0.2 0.3 0.3\n1 0.8 0.8 0.3 0.3", "head": "max=4"}, ["1 of 8 boxes are dropped", "max=5"]),
        ({"labels": "1 0.30000001 0.3 0.4 0.5"}, ["1 of 7 boxes repeat another", "first in b.png"]),
        ({"labels": "2 0.5 0.5 0.05 0.5"}, ["1 of 7 boxes are under 2 pixels", "at 32x32", "1 of the 3 of z"]),
        ({"usual": "1 0.5 0.5 0.5 0.5\n"}, ["2 of 3 classes have no example", "x, z"]),
        ({"valid": "c.png\ncopy.png\n./b.png"}, ["valid.txt: 2 of its 3 pictures are trained on too"]),
        ({"net": "burn_in=3"}, ["the warm-up takes 3 of the 4 updates", "burn_in=0"]),
        ({"net": "subdivisions=8"}, ["subdivisions=8 is more than batch=4", "subdivisions=1"]),
    ],
)
def test_each_warning_has_its_count_and_its_fix(setup, parts, said):
    text = said(**setup)
    assert all(part in text for part in parts), text


@pytest.mark.parametrize(("head", "is_lost"), [("", True), ("iou_thresh=0.01", False)])
def test_a_box_whose_best_anchor_is_in_no_mask(head, is_lost, said):
    change = "0,1\nanchors=8,8,16,12\nclasses=3\nnum=2", "1,2\nanchors=3,3,8,8,16,12\nclasses=3\nnum=3"
    text = said("2 0.5 0.5 0.1 0.1", change=change, head=head)
    assert ("1 of 7 boxes are never learned" in text and "write mask=0,1,2 in layer 2" in text) == is_lost
