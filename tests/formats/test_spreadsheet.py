"""Numbers as spreadsheets format them."""

from pathlib import Path

import pytest
from support import write

from darknet_py.training.logs import read_numbers


@pytest.mark.parametrize("row", ['"2,000","1,234.5",2.125', "2.000;1.234,5;2,125", "2\xa0000;1 234,5;2,125"])
def test_thousands_are_not_taken_for_decimals(row):
    path = write(Path("log.csv"), f"seen,loss,seconds\n{row}\n")
    expected = [{"seen": 2000, "loss": 1234.5, "seconds": 2.125}]
    assert read_numbers(path, ["seen", "loss", "seconds"], counts=["seen"]) == (expected, True)
