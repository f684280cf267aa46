"""The tests that need the shared files are skipped without them, unless a variable asks for those files."""

import os
import shutil

import pytest
from support import ROOT, python, write

OURS = "reference/zoo/alexeyab/yolov4-tiny.npz"
ASK = """
import runpy, sys, pytest
try:
    print(runpy.run_path(sys.argv[1])["shared"]().name)
except (pytest.skip.Exception, pytest.fail.Exception) as outcome:
    print(type(outcome).__name__)
"""


@pytest.mark.parametrize(
    ("beside", "variables", "outcome"),
    [
        (None, {"CI": "true"}, "Skipped"),
        ("images/holiday.jpg", {}, "Skipped"),
        ("images/holiday.jpg", {"DARKNET_PY_TEST_ALL": "1"}, "Failed"),
        (OURS, {}, "shared"),
    ],
)
def test_only_our_shared_folder_is_used(beside, variables, outcome, tmp_path):
    (tmp_path / "clone" / "tests").mkdir(parents=True)
    support = shutil.copy(ROOT / "tests" / "support.py", tmp_path / "clone" / "tests")
    if beside:
        write(tmp_path / "shared" / beside, "")
    usual = {"DARKNET_PY_TEST_ALL": "", "PYTHONPATH": str(ROOT / "scripts")}
    assert python(ASK, support, env=os.environ | usual | variables).stdout == f"{outcome}\n"
