"""Small models that learn drawn shapes by the methods of the YOLO papers. docs/how-yolo-works.md has their figures."""

import argparse
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from architectures.builder import Network, Options
from draw_shapes import NAMES, Label, draw, write_data, write_data_set, write_labelled
from make_tree import tree_files

import darknet_py as dn

SIDE = 64
BACKBONE = ((16, 2), (32, 2), (32, 1), (48, 2), (48, 1))  # filters and stride
KINDS = {"circle": ["shape"], "triangle": ["shape"], "square": ["four-sided"], "diamond": ["four-sided"]}
Figures = dict[str, float]


@dataclass(frozen=True)
class Lab:
    folder: Path
    length: float = 1  # the share of the usual updates

    def backbone(self, updates: int, side: int = SIDE, cbn: int = 0, **recipe: float | str) -> Network:
        count = round(updates * self.length)
        usual = {"batch": 32, "learning_rate": 0.01, "decay": 0.0005, "burn_in": count // 20, "policy": "sgdr"}
        shape = {"width": side, "height": side, "channels": 3, "max_batches": count}
        net = Network("A small model", {"Training": usual | shape | recipe})  # type: ignore[dict-item]
        net.stage("Backbone")
        for filters, stride in BACKBONE:
            geometry = {"filters": filters, "size": 3, "stride": stride, "pad": 1}
            net.add("convolutional", {"batch_normalize": 1 + cbn, **geometry, "activation": "leaky"})
        return net

    def train(self, name: str, data: Path, net: Network, weights: Path | None = None) -> dn.Training:
        (cfg := self.folder / f"{name}.cfg").write_text(net.render())
        return dn.train(data, cfg, weights, clear=True, seed=0, backup=self.folder / name)

    def boxed_shapes(self) -> Path:
        return write_data_set(self.folder / "boxed", 3000, size=(SIDE, SIDE))


def with_yolo_head(net: Network) -> Network:
    net.output_conv(5 + len(NAMES), note="")
    net.add("yolo", {"classes": len(NAMES), "anchors": (20, 20), "scale_x_y": 1.1, "jitter": 0.1})
    return net


def score(data: Path, run: dn.Training) -> float:
    result = dn.evaluate(data, run.network)
    return result.top1 if isinstance(result, dn.Accuracy) else result.map


def yolov1(lab: Lab) -> Figures:
    """[local], [dropout], [connected] and [detection], as in the paper."""
    data, side = lab.boxed_shapes(), 4
    net = lab.backbone(2000, learning_rate=0.01)
    net.conv(48, 3, stride=2)
    net.add("local", {"filters": 32, "size": 3, "pad": 1, "activation": "leaky"})
    net.add("dropout", {"probability": 0.1})
    net.add("connected", {"output": side**2 * (len(NAMES) + 2 * 5), "activation": "linear"})
    grid: Options = {"classes": len(NAMES), "side": side, "num": 2, "coords": 4, "sqrt": 1}
    net.add("detection", {**grid, "rescore": 1, "coord_scale": 5, "noobject_scale": 0.5, "jitter": 0.1})
    return {"mAP": score(data, lab.train("yolov1", data, net))}


def pretraining(lab: Lab) -> Figures:
    """A classifier, the same at twice the resolution, its backbone, and a detector from that and from nothing."""
    random, pictures = np.random.default_rng(1), []
    for number in range(1500):
        name = NAMES[number % len(NAMES)]
        picture, _ = draw(random, [name], (SIDE, SIDE), sides=(0.25, 0.7))
        pictures.append(write_labelled(lab.folder / "sorted" / name / f"{number}.jpg", picture, []))
    data, figures, weights = write_data(lab.folder / "sorted", NAMES, pictures, "labels"), {}, None
    for side, updates in ((SIDE // 2, 600), (SIDE, 300)):
        net = lab.backbone(updates, side, learning_rate=0.1, max_crop=side * 5 // 4, angle=7, aspect=0.9, hue=0.1)
        net.output_conv(len(NAMES), note="")
        net.add("avgpool", {})
        net.add("softmax", {})
        run = lab.train(f"classifier{side}", data, net, weights)
        figures[f"top-1 at {side}"], weights = score(data, run), run.weights
    [backbone] = dn.convert(run.network, out=lab.folder / f"shapes.conv.{len(BACKBONE)}", layers=len(BACKBONE)).files
    data = lab.boxed_shapes()
    for name, start in (("backbone", backbone), ("nothing", None)):
        figures[f"mAP from {name}"] = score(data, lab.train(name, data, with_yolo_head(lab.backbone(400)), start))
    return figures


def wordtree(lab: Lab) -> Figures:
    """No diamond has a box in training. Some pictures say only that they hold one."""
    random, files = np.random.default_rng(2), tree_files(list(KINDS), KINDS | {"four-sided": ["shape"]})
    classes = files[".names"].split()
    (tree := lab.folder / "shapes.tree").write_text(files[".tree"])

    def drawn(path: str, choice: Sequence[str], has_boxes: bool) -> Path:
        shapes = [str(shape) for shape in random.choice(choice, random.integers(1, 4) if has_boxes else 1)]
        picture, labels = draw(random, shapes, (SIDE, SIDE), sides=(0.25, 0.45))
        rows: list[Label] = [(classes.index(shapes[at]), *(box if has_boxes else [0] * 4)) for at, *box in labels]  # type: ignore[misc]
        return write_labelled(lab.folder / "joint" / path, picture, rows)

    # write_data keeps the first fifth for validation.
    pictures = [drawn(f"valid/{number}.jpg", list(KINDS), True) for number in range(400)]
    pictures += [drawn(f"boxed/{number}.jpg", NAMES, True) for number in range(1000)]
    pictures += [drawn(f"whole/{number}.jpg", list(KINDS), False) for number in range(600)]
    data, figures = write_data(lab.folder / "joint", classes, pictures), {}
    usual = data.read_text()
    for title, share in (("", 0.4), (" with boxed pictures alone", 0)):
        data.write_text(f"{usual}classification_share = {share}\n")
        net = lab.backbone(1500)
        net.output_conv(5 + len(classes), note="")
        head: Options = {"classes": len(classes), "anchors": (3, 3), "tree": tree.name, "jitter": 0.1}
        net.add("region", {**head, "object_scale": 5, "thresh": 0.6, "rescore": 1})
        result = dn.evaluate(data, lab.train(f"wordtree-{100 * share:.0f}", data, net).network)
        assert isinstance(result, dn.Evaluation)
        figures[f"diamond AP{title}"] = result.ap[classes.index("diamond")]
        figures[f"the others' mAP{title}"] = result.ap[list(map(classes.index, NAMES))].mean()
    return figures


def freebies(lab: Lab) -> Figures:
    """DropBlock, cross mini-batch normalisation and self-adversarial training, all on and all off."""
    data, figures = lab.boxed_shapes(), {}
    for name, is_on in (("all", 1), ("none", 0)):
        net = lab.backbone(1000, cbn=is_on, subdivisions=2, adversarial_lr=0.05 * is_on)
        net.add("dropout", {"dropblock": 1, "dropblock_size_abs": 3, "probability": 0.1 * is_on})
        figures[f"mAP with {name}"] = score(data, lab.train(name, data, with_yolo_head(net)))
    return figures


EXPERIMENTS: dict[str, Callable[[Lab], Figures]] = {
    function.__name__: function for function in (yolov1, pretraining, wordtree, freebies)
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=EXPERIMENTS)
    parser.add_argument("--length", type=float, default=1, help="the share of the usual updates")
    arguments = parser.parse_args()
    started = time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        for title, figure in EXPERIMENTS[arguments.name](Lab(Path(folder), arguments.length)).items():
            print(f"{title}: {figure:.1%}")
    print(f"{time.perf_counter() - started:.0f} s")


if __name__ == "__main__":
    main()
