"""Every kind of file that the package parses, with what a user does with it.

A target makes its good files in the working directory. It returns a function that damages one of them, as a
`random.Random` says, and uses it. That must give a result or a DarknetError. The function says whether it was a result,
since trials that are all refused at once would prove little.
"""

import io
import os
import re
import shutil
from contextlib import suppress
from functools import partial
from pathlib import Path

import layouts
import mutators
import numpy as np
import PIL.Image
import torch
from click.testing import CliRunner
from draw_shapes import write_data_set
from support import DETECTOR, RECORDINGS, ROOT, SPECS, STORED, example_cfg, noise, write
from videos import write_video

import darknet_py as dn
from darknet_py.cli.main import main
from darknet_py.model.graph import open_graph

MODEL = ("m.cfg", "m.weights")
TORCH = ("--engine", "torch", "--device", "cpu")
MAP = ("map", "set/shapes.data", *MODEL, *TORCH)
CHECK = ("check", "set/shapes.data", "m.cfg")
TRAIN = ("train", "set/shapes.data", "m.cfg", "--device", "cpu", "--backup", "run", "--workers", 0, "--seed", 0)


def run(*arguments):
    """Run a command, which prints a DarknetError and lets any other exception through."""
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code in (0, 1), result.output
    assert "too little memory" not in result.output, "these jobs are small"
    return result.exit_code


def project():
    write_data_set(Path("set"), 5, size=(32, 32))
    cfg = DETECTOR.replace("classes=2", "classes=3").replace("filters=14", "filters=16")
    write(Path("m.cfg"), cfg.replace("[net]", "[net]\nbatch=2\nmax_batches=2"))
    torch.manual_seed(0)
    dn.load("m.cfg", device="cpu").save_weights("m.weights")
    PIL.Image.fromarray(noise()).save("p.png")


def damaging(path, mutate, *commands, restored=None):
    """The usual trial: damage the file and run the commands. Before each, the folder `run` is as `restored` is."""
    path = Path(path)
    good = path.read_bytes()

    def run_on(content):
        for command in commands:
            shutil.rmtree("run", ignore_errors=True)
            if restored:
                shutil.copytree(restored, "run")
            write(path, content)
            yield run(*command)

    assert not any(run_on(good)), "the good file must work, or the damage would prove nothing"
    return lambda random: 0 in list(run_on(mutate(good, random)))


def cfg():
    project()
    cfgs = [path.read_bytes() for path in sorted(RECORDINGS.glob("*/*.cfg"))]
    cfgs += [example_cfg(spec, Path()).read_bytes() for spec in SPECS]
    spare_lines = sorted({line for content in cfgs for line in content.decode().splitlines()})

    def trial(random):
        path = write(Path("any.cfg"), mutators.text(random.choice(cfgs), random, spare_lines))
        run("check", path)
        if run("info", path) or not _is_small(open_graph(path)):
            return False
        network = dn.load(path, device="cpu")
        network(torch.rand(1, *network.graph.input_shape))
        predictor = dn.Detector if network.graph.box_heads else dn.Classifier
        with suppress(dn.DarknetError):  # many of these have no head
            predictor(network, engine=random.choice(["torch", "auto"]))(noise())
        return True

    return trial


def training_cfg():
    project()
    recipes = [*ROOT.glob("cfg/*.cfg")]
    recipes += [
        path for name in ("mixed-keys", "rates", "sequences", "steps") for path in RECORDINGS.glob(f"{name}/*.cfg")
    ]
    spare_lines = sorted({line for path in recipes for line in path.read_text().splitlines() if "=" in line})
    good = Path("m.cfg").read_bytes()

    def trial(random):
        shutil.rmtree("run", ignore_errors=True)
        write(Path("m.cfg"), mutators.text(good, random, spare_lines))
        graph = open_graph(Path("m.cfg"))
        return _is_small(graph) and graph.net.batch_size < 100 and not run(*TRAIN, "--max-batches", 2)

    return trial


def _is_small(graph):
    """A valid cfg may be a long job, which is no fault."""
    floats = sum(node.shape.size + sum(param.size for param in node.params) for node in graph.nodes)
    return graph.flops < 1e8 and floats + graph.input_shape.size < 1e6


def weights():
    project()
    return damaging("m.weights", mutators.raw, ("check", *MODEL), ("detect", *MODEL, "p.png", *TORCH))


def safetensors():
    project()
    dn.convert(*MODEL, out="m.safetensors", names="set/shapes.names")
    commands = ("detect", "m.safetensors", "p.png", *TORCH), ("convert", "m.safetensors", "run/m.weights")
    return damaging("m.safetensors", mutators.safetensors, *commands)


def onnx():
    project()
    shutil.copy(STORED / "metadata-v1.onnx", "m.onnx")
    return damaging("m.onnx", mutators.raw, ("detect", "m.onnx", "p.png", "--no-save"))


def checkpoint():
    project()
    dn.convert(*MODEL, out="m.py")
    return damaging("m.pt", mutators.raw, ("convert", "m.cfg", "m.pt", "run/m.weights", "--dialect", "darknet-py"))


def data():
    project()
    Path("set/shapes.data").write_text("classes=3\ntrain=train.txt\nvalid=valid.txt\nnames=shapes.names\nsavelast=1")
    return damaging("set/shapes.data", mutators.text, CHECK, MAP, TRAIN)


def names():
    project()
    detect = ("detect", *MODEL, "p.png", "--names", "set/shapes.names", "--out", "run", "--json", "-", *TORCH)
    return damaging("set/shapes.names", mutators.text, CHECK, detect)


def picture_list():
    project()
    write(Path("set/train.txt"), "".join(f"pictures/{number:05}.jpg\n" for number in range(1, 5)))
    detect = ("detect", *MODEL, "set/train.txt", *TORCH)

    def within_the_folder(content, random):
        """A line such as "/" or "~" is valid, and would have `detect` go through the whole machine."""
        while re.search(rb"(?m)^[\0\s\"]*[/\\~.]", damaged := mutators.text(content, random)):
            pass
        return damaged

    return damaging("set/train.txt", within_the_folder, CHECK, detect, TRAIN)


def labels():
    project()
    for name in ("train", "valid"):
        write(Path(f"set/{name}.txt"), "pictures/00000.jpg")
    write(Path("set/pictures/00000.txt"), "0 0.5 0.5 0.2 0.2\n1 0.2 0.3 0.1 0.4\n2 0.7 0.7 0.5 0.3")
    anchors = ("anchors", "set/shapes.data", "--clusters", 2, "--size", "32x32")
    return damaging("set/pictures/00000.txt", mutators.text, CHECK, MAP, TRAIN, anchors)


def tree():
    project()
    for path in STORED.glob("tree.*"):
        shutil.copy(path, ".")
    return damaging("tree.tree", mutators.text, ("detect", "tree.cfg", "tree.weights", "p.png", *TORCH))


def class_map():
    tree()
    write(Path("tree.cfg"), Path("tree.cfg").read_text() + "\nmap=tree.map\n")
    write(Path("tree.map"), "1\n2\n0")
    return damaging("tree.map", mutators.text, ("detect", "tree.cfg", "tree.weights", "p.png", *TORCH))


def picture():
    project()
    detector, good = dn.Detector(*MODEL, engine="torch", device="cpu"), []
    exif = PIL.Image.Exif()
    exif[0x0112] = 6  # turned by a quarter
    for form in ("JPEG", "PNG", "BMP", "PPM", "TIFF", "WEBP", "JPEG2000", "AVIF", "GIF"):
        for image in (PIL.Image.fromarray(noise(16, 24)), PIL.Image.fromarray(noise(16, 24)[..., 0])):
            image.save(file := io.BytesIO(), form, exif=exif)
            good.append(file.getvalue())
    PIL.Image.fromarray(noise(16, 24)[..., 0] * np.uint16(257)).save(file := io.BytesIO(), "PNG")
    good.append(file.getvalue())

    def trial(random):
        path = write(Path("set/pictures/00000.jpg"), mutators.raw(random.choice(good), random))
        run(*CHECK)
        return detector(path) is not None

    return trial


def video():
    project()
    names = ["a.mp4", "a.mkv", "a.avi", "a.ts"]
    good = {name: write_video(name, 6, sound=0.6).read_bytes() for name in names}

    def trial(random):
        name = random.choice(names)
        return not run("detect", *MODEL, write(Path(name), mutators.raw(good[name], random)), *TORCH)

    return trial


def _resuming(name):
    project()
    outputs = "--jsonl", "run/a.jsonl", "--csv", "run/a.csv", "--save-labels", "run", "--label-format", "coco"
    detect = "detect", *MODEL, "set/pictures", *outputs, "--resume", "--no-save", "--thresh", 0.26, *TORCH
    for label in Path("set/pictures").glob("*.txt"):  # or the pictures would get no others
        label.unlink()
    run(*detect)
    shutil.copytree("run", "saved")
    return damaging(f"run/{name}", mutators.text, detect, restored="saved")


def _continuing(name, mutate):
    project()
    dn.train("set/shapes.data", "m.cfg", max_batches=1, backup="run", device="cpu", seed=0)
    shutil.copytree("run", "saved")
    commands = (*TRAIN[:3], "run/m_last.weights", *TRAIN[3:]), (*TRAIN, "--resume", "--max-batches", 2)
    return damaging(f"run/{name}", mutate, *commands, restored="saved")


def recording():
    shutil.copy(STORED / "spp-plain-v1.npz", "c.npz")
    verify = ("verify", STORED / "spp.cfg", STORED / "spp.weights", "--against", "c.npz", "--device", "cpu")
    return damaging("c.npz", mutators.archive, verify)


def cache():
    """A damaged entry must not even be an error, nor change a result."""
    project()
    os.environ["DARKNET_PY_CACHE"] = str(Path("cache").absolute())

    def scores():
        return dn.Detector(*MODEL, engine="native", thresh=0.1)(noise()).score.tolist()

    expected, entries = scores(), sorted(Path("cache").rglob("*.engine"))
    assert expected

    def trial(random):
        entry = random.choice(entries)
        entry.write_bytes(mutators.raw(entry.read_bytes(), random))
        try:
            assert scores() == expected
        except dn.DarknetError as error:
            raise AssertionError(error) from error
        return True

    return trial


def _importing(layout, name):
    project()
    items = [(picture, (32, 32), [("a", 1, 2, 9, 20), ("b", 8, 8, 30, 30)]) for picture in Path("set").glob("*/*.jpg")]
    layout(Path("foreign"), {"train": items[:3], "valid": items[3:]}, ["a", "b"])

    def within_the_folder(content, random):
        """A path of "/" is valid, and would have `init` go through the whole machine."""
        while re.search(rb":[\0\s\"'\[]*(/|~|\.\.(?!/[tv]))", damaged := mutators.text(content, random)):
            pass
        return damaged

    return damaging(f"foreign/{name}", within_the_folder, ("init", "m.cfg", "foreign", "--out", "run"))


TARGETS = {
    **{target.__name__: target for target in (cfg, training_cfg, weights, safetensors, data, names, picture_list)},
    **{target.__name__: target for target in (labels, tree, class_map, picture, video, recording, cache, onnx)},
    "checkpoint": checkpoint,
    "data_yaml": partial(_importing, layouts.roboflow_yaml, "data.yaml"),
    "voc": partial(_importing, layouts.voc, "Annotations/00000.xml"),
    "image_set": partial(_importing, layouts.voc, "ImageSets/Main/val.txt"),
    "coco": partial(_importing, layouts.roboflow_coco, "valid/_annotations.coco.json"),
    "rows": partial(_resuming, "a.jsonl"),
    "run": partial(_resuming, "a.jsonl.run.json"),
    "coco_labels": partial(_resuming, "annotations.json"),
    "state": partial(_continuing, "m_last.state", mutators.archive),
    "log": partial(_continuing, "m.csv", mutators.text),
}
