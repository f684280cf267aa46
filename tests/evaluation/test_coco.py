"""COCO's figures and ids."""

import json
import shutil
from pathlib import Path

import layouts
import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from support import DEMO, long_but, shared, tolerates_warnings, trained, write

import darknet_py as dn
from darknet_py.base.errors import Report
from darknet_py.data.dataset import open_dataset
from darknet_py.media.pictures import read_pixels


def annotations_of(data, names, ids):
    """The validation labels as a COCO file, whose images have ids of their own."""
    items = []
    for picture in open_dataset(data, Report()).pictures("valid"):
        size = read_pixels(picture, 3).shape[1::-1]
        file = picture.parent.with_name("labels") / f"{picture.stem}.txt"
        text = (file if file.exists() else picture.with_suffix(".txt")).read_text()
        rows = np.array(text.split(), float).reshape(-1, 5)
        corners = np.hstack([rows[:, 1:3] - rows[:, 3:] / 2, rows[:, 1:3] + rows[:, 3:] / 2]) * (size * 2)
        items.append(
            (
                picture,
                size,
                [(names[int(label)], *box) for label, box in zip(rows[:, 0], corners.tolist(), strict=True)],
            )
        )
    categories = [{"id": number, "name": name} for number, name in zip(ids, names, strict=True)]
    return write(Path("truth.json"), layouts.coco_json(items, categories))


def by_pycocotools(truth, results):
    evaluation = COCOeval(known := COCO(truth), known.loadRes(results), "bbox")
    evaluation.evaluate(), evaluation.accumulate(), evaluation.summarize()
    return evaluation.stats


@tolerates_warnings
@pytest.mark.parametrize("which", long_but(["shapes", "coco-val128"], "shapes"))
def test_the_figures_are_those_of_pycocotools(which, data):
    data, model = (
        (data, DEMO[:2]) if which == "shapes" else (shared("data/coco-val128/coco.data"), trained("yolov4-tiny"))
    )
    names = open_dataset(data, Report()).names().read_text().splitlines()
    truth = annotations_of(data, names, range(3 * len(names), 0, -3))
    stated = dn.evaluate(data, *model, annotations=truth, json="results.json")
    expected = by_pycocotools(truth, "results.json")
    assert expected[0] > 0.1
    assert list(stated.coco.values()) == pytest.approx(expected, abs=1e-4)
    assert list(dn.evaluate(data, *model, coco=True).coco.values()) == pytest.approx(expected, abs=1e-3)


def test_the_twelve_are_printed_after_cs_report(data, cli):
    plain, lines = cli("map", data, *DEMO[:2]).stdout, cli("map", data, *DEMO[:2], "--coco").stdout
    assert lines.startswith(plain)
    names = [line.split()[0] for line in lines.splitlines()[-12:]]
    assert names == ["AP", "AP50", "AP75", "APs", "APm", "APl", "AR1", "AR10", "AR100", "ARs", "ARm", "ARl"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (("00001.jpg", "other.jpg"), "no one image in it is"),
        (("circle", "zoo"), None),
        (('"categories": [', '"categories": [{"id": 9, "name": "x"}], "z": ['), "not sound as COCO JSON"),
    ],
)
def test_annotations_must_be_of_these_pictures(change, message, data):
    truth = annotations_of(data, ["circle", "square", "triangle"], [1, 2, 3])
    write(truth, truth.read_text().replace(*change))
    if message is None:  # another spelling in the same place, as motorbike is for motorcycle
        assert dn.evaluate(data, *DEMO[:2], annotations=truth).coco["AP50"] > 0.5
        return
    with pytest.raises(dn.DarknetError, match=message):
        dn.evaluate(data, *DEMO[:2], annotations=truth)


def test_ids_are_unique_and_stay_where_they_were(data):
    names = ["a_7", "b_7", "c_3", "d_12"]
    for name in names:
        for suffix in (".jpg", ".txt"):
            shutil.copy(data.parent / "pictures" / f"00000{suffix}", f"{name}{suffix}")
    listed = write(Path("list.txt"), "\n".join(f"{name}.jpg" for name in names))
    with pytest.warns(dn.DarknetWarning, match="2 pictures would share an image_id"):
        dn.evaluate(data, *DEMO[:2], list=listed, json="results.json")
    assert list(dict.fromkeys(entry["image_id"] for entry in json.loads(Path("results.json").read_text()))) == [
        13,
        14,
        3,
        12,
    ]


def test_annotations_may_be_of_larger_originals(data):
    truth = annotations_of(data, ["circle", "square", "triangle"], [1, 2, 3])
    expected, content = dn.evaluate(data, *DEMO[:2], annotations=truth).coco["AP"], json.loads(truth.read_text())
    for image in content["images"]:
        image |= {"width": 128, "height": 96}
    for entry in content["annotations"]:
        entry["bbox"] = [2 * value for value in entry["bbox"]]
    assert dn.evaluate(data, *DEMO[:2], annotations=write(truth, json.dumps(content))).coco["AP"] == expected > 0
