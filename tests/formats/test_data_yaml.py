"""The class names in Ultralytics' data.yaml."""

from pathlib import Path

import pytest
from support import write

import darknet_py as dn


@pytest.mark.parametrize(
    "content",
    [
        "path: .\ntrain: images/train\nnc: 2\nnames: [no, 007]\n",
        "names:\r\n  1: '007'  # the second\r\n  0: no\r\n",
        "names:\n- no\n- 007\ndownload: |\n  print(1)\n".encode("utf-16"),
    ],
)
def test_names_stay_as_they_are_typed(content, model):
    assert dn.Detector(*model, names=write(Path("data.yaml"), content)).names == ["no", "007"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("path: .", "it has no list of class names"),
        ("names: {1: a, 2: b}", "numbered from 0"),
        ("nc: 3\nnames: [a, b]", "nc is 3, but there are 2 names"),
        ("nc: 2\nnames: [a, b", "data.yaml:2: this is not valid YAML"),
        ("names: !!python/object/apply:os.getcwd []", "it has no list of class names"),
        ("a\nb", "expected a data.yaml"),
        ("names: [a]", "only 1 names for the 2 classes"),
    ],
)
def test_check_names_the_fault(content, cause, model, cli):
    assert cause in cli("check", model[0], write(Path("data.yaml"), content), status=1).stdout
