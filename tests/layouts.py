"""Lays a data set out as each labelling tool does.

A set is {part: [(picture, (width, height), [(class name, left, top, right, bottom), ...]), ...]}.
"""

import json
import shutil
from pathlib import Path

from support import write


def _copy(picture, target):
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(picture, target)


def _text(size, boxes, names, as_polygons=False):
    lines = []
    for name, *corners in boxes:
        left, top, right, bottom = (value / side for value, side in zip(corners, size * 2, strict=True))
        middle = (left + right) / 2
        polygon = left, top, right, top, middle, bottom
        numbers = polygon if as_polygons else (middle, (top + bottom) / 2, right - left, bottom - top)
        lines.append(" ".join(map(str, [names.index(name), *numbers])))
    return "\n".join(lines)


def xml(picture, size, boxes):
    edges = "".join(f"<{edge}>{{}}</{edge}>" for edge in ("xmin", "ymin", "xmax", "ymax"))
    box = f"<object><name>{{}}</name><bndbox>{edges}</bndbox></object>"
    size = "<size><width>{}</width><height>{}</height></size>".format(*size)
    objects = "".join(box.format(*each) for each in boxes)
    declaration = '<?xml version="1.0" encoding="utf-8"?>'
    return f"{declaration}\n<annotation><filename>{picture.name}</filename>{size}{objects}</annotation>"


def coco_json(items, categories):
    ids = {category["name"]: category["id"] for category in categories}
    images, annotations = [], []
    for number, (picture, (width, height), boxes) in enumerate(items):
        images.append({"id": number, "file_name": picture.name, "width": width, "height": height})
        for name, left, top, right, bottom in boxes:
            box, area = [left, top, right - left, bottom - top], (right - left) * (bottom - top)
            entry = {"image_id": number, "category_id": ids[name], "bbox": box, "area": area, "iscrowd": 0}
            annotations.append({"id": len(annotations) + 1, **entry})
    return json.dumps({"images": images, "annotations": annotations, "categories": categories})


def _each(parts):
    return ((part, *item) for part, items in parts.items() for item in items)


def darknet(root, parts, names):
    """With the lists of the machine that it was trained on."""
    for _, picture, size, boxes in _each(parts):
        (
            _copy(picture, root / "obj" / picture.name),
            write(root / "obj" / f"{picture.stem}.txt", _text(size, boxes, names)),
        )
    for part, items in parts.items():
        write(root / f"{part}.txt", "".join(f"C:\\darknet\\data\\obj\\{item[0].name}\r\n" for item in items))
    write(root / "obj.names", "\n".join(names))
    return root


def cvat(root, parts, names):
    subsets = {"train": "Train", "valid": "Validation", "test": "Test"}
    for part, picture, size, boxes in _each(parts):
        folder = root / f"obj_{subsets[part]}_data"
        _copy(picture, folder / picture.name), write(folder / f"{picture.stem}.txt", _text(size, boxes, names))
    for part, items in parts.items():
        write(
            root / f"{subsets[part]}.txt", "".join(f"data/obj_{subsets[part]}_data/{item[0].name}\n" for item in items)
        )
    lists = "".join(f"{subsets[part]} = data/{subsets[part]}.txt\n" for part in parts)
    write(root / "obj.data", f"classes = {len(names)}\n{lists}names = data/obj.names\nbackup = backup/\n")
    write(root / "obj.names", "\n".join(names))
    return root


def roboflow_darknet(root, parts, names):
    for part, picture, size, boxes in _each(parts):
        (
            _copy(picture, root / part / picture.name),
            write(root / part / f"{picture.stem}.txt", _text(size, boxes, names)),
        )
        write(root / part / "_darknet.labels", "\n".join(names))
    write(root / "README.roboflow.txt", "This dataset was exported")
    return root


def roboflow_yaml(root, parts, names):
    for part, picture, size, boxes in _each(parts):
        _copy(picture, root / part / "images" / picture.name)
        write(root / part / "labels" / f"{picture.stem}.txt", _text(size, boxes, names))
    places = "train: ../train/images\nval: ../valid/images\ntest: ../test/images"
    write(root / "data.yaml", f"{places}\n\nnc: {len(names)}\nnames: {names}\n\nroboflow:\n  version: 1\n")
    return root


def ultralytics_polygons(root, parts, names):
    for part, picture, size, boxes in _each(parts):
        _copy(picture, root / "images" / part / picture.name)
        write(root / "labels" / part / f"{picture.stem}.txt", _text(size, boxes, names, as_polygons=True))
    places = "".join(f"{part.removesuffix('id')}: images/{part}\n" for part in parts)
    numbered = "".join(f"  {number}: {name}\n" for number, name in enumerate(names))
    return write(root / "cells.yaml", f"path: ../datasets/elsewhere\n{places}names:\n{numbered}")


def voc(root, parts, names):
    for _, picture, size, boxes in _each(parts):
        _copy(picture, root / "JPEGImages" / picture.name)
        write(root / "Annotations" / f"{picture.stem}.xml", xml(picture, size, boxes))
    _copy(picture, root / "SegmentationClass" / f"{picture.stem}.png")
    for part, items in {**parts, "trainval": parts["train"] + parts["valid"]}.items():
        write(
            root / "ImageSets" / "Main" / f"{part.removesuffix('id')}.txt",
            "".join(f"{item[0].stem}\n" for item in items),
        )
    return root


def labelimg(root, parts, names):
    for part, picture, size, boxes in _each(parts):
        (
            _copy(picture, root / part / picture.name),
            write(root / part / f"{picture.stem}.xml", xml(picture, size, boxes)),
        )
    return root


def coco(root, parts, names):
    categories = [{"id": 7 * number + 3, "name": name} for number, name in enumerate(names)][::-1]
    for part, items in parts.items():
        part = f"{part.removesuffix('id')}2017"
        for picture, *_ in items:
            _copy(picture, root / part / picture.name)
        write(root / "annotations" / f"instances_{part}.json", coco_json(items, categories))
    write(
        root / "annotations" / "person_keypoints_train2017.json", coco_json([(*parts["train"][0][:2], [])], categories)
    )
    return root


def roboflow_coco(root, parts, names):
    categories = [{"id": 0, "name": "things", "supercategory": "none"}]
    categories += [{"id": number, "name": name, "supercategory": "things"} for number, name in enumerate(names, 1)]
    for part, items in parts.items():
        for picture, *_ in items:
            _copy(picture, root / part / picture.name)
        write(root / part / "_annotations.coco.json", coco_json(items, categories))
    return root


LAYOUTS = [darknet, cvat, roboflow_darknet, roboflow_yaml, ultralytics_polygons, voc, labelimg, coco, roboflow_coco]


def project_of(folder="project"):
    """What `init` wrote: the names, and {part: {picture's stem: rows}}."""
    parts = {}
    for path in (Path(folder, f"{part}.txt") for part in ("train", "valid", "test")):
        for line in path.read_text().splitlines() if path.exists() else ():
            rows = Path(folder, line).with_suffix(".txt").read_text().splitlines()
            parts.setdefault(path.stem, {})[Path(line).stem] = [list(map(float, row.split())) for row in rows]
    return Path(folder, "obj.names").read_text().splitlines(), parts
