"""Which names a model gets, when several files or none lie beside it."""

import shutil
from pathlib import Path

from support import DEMO, fixed_boxes, trained, write

import darknet_py as dn


def test_another_models_names_give_way_but_serve_if_they_are_the_only_ones():
    model = fixed_boxes((0.5, 0.9, 0.1, 0.1))
    Path("fixed.names").rename("obj.names")
    shutil.copy(DEMO[0], "other.cfg")
    write(Path("other.names"), "a\nb\nc\n")
    assert dn.Detector(*model).names == ["cat", "dog", "0"]
    Path("obj.names").unlink()
    assert dn.Detector(*model).names == ["a", "b", "c"]


def test_cocos_names_are_suggested_and_can_be_asked_for(cli):
    command = "detect", *trained("yolo-fastest"), DEMO[2], "--no-save"
    assert "give --names coco" in cli(*command).stderr
    assert dn.Detector(*trained("yolo-fastest"), names="coco").names[::79] == ["person", "toothbrush"]
