"""Class names in VOC's and COCO's files."""

import json
from pathlib import Path

import pytest
from support import write

from darknet_py import DarknetError
from darknet_py.data.coco import read_coco


def test_an_accent_is_one_name_however_it_is_stored():
    categories = [{"id": 1, "name": "cafe\u0301"}, {"id": 2, "name": " caf\u00e9"}, {"id": 3, "name": None}]
    file = read_coco(write(Path("a.json"), json.dumps({"images": [], "categories": categories})))
    assert file.categories == {1: "café", 2: "café", 3: ""}


def test_an_empty_export_is_not_passed_over():
    assert read_coco(write(Path("notes.json"), "")) is None
    with pytest.raises(DarknetError, match="it is empty"):
        read_coco(write(Path("_annotations.coco.json"), ""))
