"""The programs in examples/, run as a user runs them."""

import subprocess
import sys

import pytest
from support import ROOT, shared, trained


@pytest.mark.long
def test_four_cars_cross_the_line():
    script = ROOT / "examples" / "count_cars.py"
    command = [sys.executable, script, *trained("yolov4-tiny"), shared("data/car-detection.mp4")]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stdout == "4\n"
